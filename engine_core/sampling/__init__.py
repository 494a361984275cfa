"""Turns logits into tokens, in `sampler`. The router's `checks` need neither torch nor numba."""
