"""The operations on a CPU: numba kernels over 16-bit weights and KV, with 32-bit sums."""
