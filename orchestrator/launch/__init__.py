"""This package decides which worker groups there are, and starts their processes."""
