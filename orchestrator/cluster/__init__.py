"""Worker pools on Ray."""
