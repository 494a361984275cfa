"""The operations on an NVIDIA GPU: torch's matrix products, and Triton kernels for the rest."""
