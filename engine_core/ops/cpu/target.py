"""What the CPU can do that numba compiles for: this one, unless `NUMBA_CPU_NAME` names another."""

from numba.core.registry import cpu_target

from wire_protocol.errors import StartupError

_TRIPLE, _, _FEATURES = cpu_target.target_context.codegen().magic_tuple()


def _has(feature: str) -> bool:
    return f"+{feature}" in _FEATURES.split(",")


HAS_WIDE_VECTORS = _has("avx512f")

# Where one instruction multiplies and adds pairs of 16-bit integers, they beat floats by half.
HAS_FAST_INTEGERS = _has("avx2")


def check_cpu() -> None:
    """Call it before importing the kernels, as LLVM aborts on those that it cannot compile."""
    if _TRIPLE.startswith("x86") and not _has("f16c"):
        raise StartupError(
            "This CPU lacks F16C, the instructions for 16-bit floats. In a virtual machine, choose "
            "the CPU type host or x86-64-v3. Also leave NUMBA_CPU_NAME unset."
        )
