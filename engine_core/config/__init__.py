"""This package reads a checkpoint's config.json. It needs no tensor library."""
