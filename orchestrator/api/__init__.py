"""One module per dialect, each translating to the one internal request."""
