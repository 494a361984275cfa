"""The few operations that a decoder needs from a device."""
