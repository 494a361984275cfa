"""The `twinpool` command line. `main.py` lists its commands."""
