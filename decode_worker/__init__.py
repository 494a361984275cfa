"""The decode phase: scheduling, the receiver's half of a handoff, and speculative decoding."""
