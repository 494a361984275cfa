"""Compiles every launch that the CUDA path makes at an 8B model's widths, with no GPU.

Run as a module with a compute capability. It prints each kernel's name and shared memory.
"""

import sys
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

from engine_core.model_config import ModelConfig
from engine_core.ops.cuda import fp8, sampling
from engine_core.ops.cuda.backend import CudaOps
from engine_core.ops.cuda.experts import StackedExperts
from engine_core.ops.cuda.pool import GpuKvPool
from engine_core.ops.cuda.rowwise import silu_gate
from engine_core.ops.interface import Projection, Segment
from tests.support.emulated_gpu import EmulatedGpu, scaled_mm


def compile_instead_of_launching(capability):
    driver = SimpleNamespace(
        get_current_device=lambda: 0,
        get_current_stream=lambda device: 0,
        get_current_target=lambda: GPUTarget("cuda", capability, 32),
    )
    triton.runtime.driver.set_active(driver)
    run = triton.JITFunction.run

    def compile_only(self, *args, warmup, **kwargs):
        kernel = run(self, *args, warmup=True, **kwargs)
        assert kernel.asm["cubin"]
        print(self.__name__, kernel.metadata.shared)

    triton.JITFunction.run = compile_only


def launch_everything(config):
    gpu = EmulatedGpu(0)
    gpu.dtype, gpu.processors = torch.bfloat16, 132
    config = replace(config, heads=32, kv_heads=8, head_dim=128)
    ops = CudaOps(config, GpuKvPool(config, 1, gpu))
    x, qkv = ops.empty(128, 4096), ops.empty(128, 48 * 128)
    ops.rms_norm(x, x[0], x)
    silu_gate(ops.empty(1, 2 * 14336), ops.empty(1, 14336))
    plan = ops.plan([Segment([0], 0, 2), Segment([0], 0, 1)])
    ops.rotate_and_store(qkv, plan, 1, ops.empty(2, 128))
    ops.attend(qkv, plan, 1, x)
    ops.attend(qkv, ops.plan([Segment([0], 0, 1)] * 128), 1, x)
    experts = StackedExperts(ops.empty(4, 2 * 768, 4096), ops.empty(4, 4096, 768))
    ops.mix(x, experts, torch.zeros(128, 2, dtype=torch.int64), torch.ones(128, 2))
    logits = torch.zeros(1, 128256)
    sampling.apply_bitmasks(logits, {0: bytes(16032)})
    sampling.best_tokens(logits, torch.zeros(1, 2), [0], [1.0], [0])
    ops.pool.pull([ops.pool.tensor.data_ptr()], [0], ops.pool.page_bytes)


def launch_fp8():
    torch._scaled_mm = scaled_mm
    weight = fp8.round_weight((Projection(torch.ones(16, 14336)),), torch.device("cpu"))
    fp8.product(torch.ones(1, 14336, dtype=torch.bfloat16), weight)


if __name__ == "__main__":
    compile_instead_of_launching(int(sys.argv[1]))
    launch_everything(ModelConfig.load(Path(sys.argv[2])))
    if int(sys.argv[1]) >= 89:
        launch_fp8()
