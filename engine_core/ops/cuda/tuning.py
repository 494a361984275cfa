"""How kernels are launched on one kind of GPU: their tile sizes, and whether launches overlap."""

import json
from pathlib import Path
from typing import Any

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

TILINGS = Path(__file__).with_name("tilings")  # The GPU check's `sweep` stage writes these.
DEPENDENT_LAUNCH_CAPABILITY = 90


class Tuning:
    """A kernel with no entry uses a default that fits the 99 KiB of the smallest supported GPUs."""

    def __init__(self, capability: int, processors: int) -> None:
        self.processors = processors
        self.path = path = TILINGS / f"sm_{capability}.json"
        self.tilings: dict[str, list[int]] = json.loads(path.read_text()) if path.exists() else {}
        # Only a kernel that calls `await_previous` may be launched with this.
        self.launch: dict[str, Any] = {"launch_pdl": capability >= DEPENDENT_LAUNCH_CAPABILITY}


@triton.jit
def await_previous():
    """Waits for the kernel before this one, and lets the next one start as far as its own wait.

    This is programmatic dependent launch. Until it returns, a program must write nothing, and
    must read nothing that the previous kernel writes.
    """
    if tl.target_info.cuda_capability_geq(9, 0):
        gdc_wait()
        gdc_launch_dependents()


@triton.jit
def prefetch(pointers):
    """Starts to bring lines into the L2 cache, which fills the wait in `await_previous`."""
    if tl.target_info.cuda_capability_geq(9, 0):
        tl.inline_asm_elementwise(
            "prefetch.global.L2 [$1]; // $0", "=r,l", [pointers], tl.int32, is_pure=False, pack=1
        )
