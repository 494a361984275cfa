"""Turns logits into tokens. `checks` and what it imports stay free of torch and numba."""
