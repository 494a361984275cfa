"""Speculative decoding proposes draft tokens, which the next step verifies."""
