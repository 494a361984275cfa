"""The features of the CPU that numba compiles for: this one, or that of `NUMBA_CPU_NAME`."""

from numba.core.registry import cpu_target

_TRIPLE, _, _FEATURES = cpu_target.target_context.codegen().magic_tuple()


def _has(feature: str) -> bool:
    return f"+{feature}" in _FEATURES.split(",")


HAS_WIDE_VECTORS = _has("avx512f")

# One instruction looks up this many bytes in a table of 16.
LOOKUP_BYTES = 64 if _has("avx512bw") else 32 if _has("avx2") else 0

# AVX2 multiplies and adds pairs of 16-bit integers in one instruction, 1.5x as fast as floats.
HAS_FAST_INTEGERS = _has("avx2")

# LLVM aborts on the kernels for an x86 CPU that lacks the instructions for 16-bit floats.
CAN_RUN_KERNELS = _has("f16c") or not _TRIPLE.startswith("x86")
