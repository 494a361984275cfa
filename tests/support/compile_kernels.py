"""Compiles the launches of the CUDA path at real models' widths, with no GPU.

Its tensors are on torch's meta device, which holds no data and does not mix with the host's. Run
as a module with a compute capability, it prints each kernel's name, shared memory and spills.
"""

import re
import subprocess
import sys
import tempfile
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import torch
import triton
from triton.backends.compiler import GPUTarget

from benchmarks.gpu.models import MODELS, write_config
from benchmarks.gpu.parity.families import FAMILIES
from engine_core.batch import Batch, Span
from engine_core.config.model import ModelConfig
from engine_core.config.quantization import WeightFormat
from engine_core.loading.weights import Checkpoint
from engine_core.ops.cuda import device, graphs, linear, sampling, thresholds
from engine_core.ops.cuda.tuning import Tuning
from engine_core.ops.transfers import upload
from engine_core.quantization.base import Projection
from engine_core.quantization.layouts import load_quantized
from engine_core.runner import engine
from engine_core.runner.model_runner import Runner
from tests.support.emulated_gpu import EmulatedGpu, scaled_mm
from tests.support.sequences import make_sequence


class MetaGpu(EmulatedGpu):
    dtype = torch.bfloat16
    device = torch.device("meta")
    processors = 132
    memory = 80 << 30

    def upload(self, values):
        return upload(values, self.device)

    def capture(self, work):
        work()
        return lambda: None


class MetaCheckpoint(Checkpoint):
    def __init__(self, device):
        super().__init__([])

    def take(self, name, *shape):
        if shape == (1,):  # The host reads a scalar.
            return torch.full(shape, 0.5)
        return self.take_packed(name, shape, [torch.bfloat16])

    def take_packed(self, name, shape, dtypes, dummy=None):
        return torch.empty(shape, dtype=dtypes[0], device="meta")


def compile_instead_of_launching(capability, on_kernel=lambda name, kernel: None):
    """Changes this process for good."""
    driver = SimpleNamespace(
        get_current_device=lambda: 0,
        get_current_stream=lambda device: 0,
        get_current_target=lambda: GPUTarget("cuda", capability, 32),
    )
    triton.runtime.driver.set_active(driver)
    run = triton.JITFunction.run

    def compile_only(self, *args, warmup, **kwargs):
        tensors = [x for x in (*args, *kwargs.values()) if isinstance(x, torch.Tensor)]
        assert all(tensor.is_meta for tensor in tensors), f"{self.__name__} reads host memory"
        on_kernel(self.__name__, run(self, *args, warmup=True, **kwargs))

    triton.JITFunction.run = compile_only
    torch.Tensor.pin_memory = lambda self: self
    torch._scaled_mm = scaled_mm
    MetaGpu.capability, device.Gpu, engine.RandomCheckpoint = capability, MetaGpu, MetaCheckpoint


def spilled_bytes(kernel):
    with tempfile.NamedTemporaryFile() as file:
        Path(file.name).write_bytes(kernel.asm["cubin"])
        command = [triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", file.name]
        return int(re.search(r"STACK:(\d+)", subprocess.check_output(command, text=True))[1])


def launch_model(keys, folder, quantization=None, **overrides):
    """A graph, then a long prompt beside a stream."""
    keys = keys | {"num_hidden_layers": 2, "tie_word_embeddings": True} | overrides
    config = ModelConfig.load(write_config(keys, folder, toy=False), quantization)
    model = engine.Engine(folder, config, 200, "cuda", dummy=True)
    spans = [
        Span(make_sequence([1] * end), start, end, 1) for start, end in ((0, 600), (999, 1000))
    ]
    for span in spans:
        span.sequence.pages = [*range(64 * len(model.pool.groups))]
    model.decoder.logits(Runner(model).launch(Batch(spans, [(0, 1)]), None).hidden)
    return model


def launch_the_rest(model):
    logits = torch.empty(1, model.config.vocab_size, device="meta")
    rows = torch.empty(1, dtype=torch.int64, device="meta")
    sampling.apply_bitmasks(logits, {0: bytes(model.config.vocab_size)})
    thresholds.find_lowest_survivors(logits, rows, logits[:, :6], logits[:, :2])
    sampling.best_tokens(logits, logits[:, :2], np.zeros(1), np.ones(1), np.ones(1, np.uint64), -1)
    tuning, x = Tuning(MetaGpu.capability, 132), model.ops.empty(1, model.config.hidden_size)
    matrix = model.ops.matrix(Projection(model.ops.empty(len(x.T), len(x.T))))
    tuning.tilings = {linear.tiling_name("bf16", *x.shape): [16, 32, 256, 4, 4, 4]}
    linear.multiply(x, matrix, x, True, tuning)
    model.pool.pull([0], [0], model.pool.page_bytes)


def launch_routing_and_rope(folder):
    """GLM's sigmoid router and partial RoPE, and Ministral's queries, which grow with position."""
    launch_model(FAMILIES["glm4_moe"], folder)
    keys = MODELS["Llama-3.1-8B"] | {"architectures": None, "model_type": "ministral3"}
    launch_model(keys, folder)


def launch_quantized(ops):
    """The kinds of codes and scales that AWQ lacks, for few rows and for many."""
    for form in (
        WeightFormat("fp8", "e4m3", 128, 128),
        WeightFormat("int-quantized", "int8"),
        WeightFormat("mxfp4-pack-quantized", "e2m1", 32),
        WeightFormat("modelopt-nvfp4", "e2m1", 16),
    ):
        matrix = ops.matrix(load_quantized(MetaCheckpoint(None), "m", form, 4096, 4096))
        for rows in (1, 600):
            ops.linear(ops.empty(rows, 4096), matrix, ops.empty(rows, 4096))


def main(capability, folder):
    kernels = {}
    compile_instead_of_launching(capability, lambda name, kernel: kernels.update({kernel: name}))
    graphs.SIZES = (1,)
    for keys in MODELS.values():
        model = launch_model(keys, folder)
    launch_the_rest(model)
    # Both of Gemma 4's shapes store KV in two layers, and only read it in two more.
    sharing = {"layer_types": ["sliding_attention", "full_attention"] * 2, "num_hidden_layers": 4}
    sharing |= {"num_kv_shared_layers": 2, "hidden_size_per_layer_input": 256, "num_experts": 16}
    launch_model(FAMILIES["gemma4_text"], folder, **sharing)
    launch_routing_and_rope(folder)
    launch_quantized(model.ops)
    awq = {"num_experts": 16, "quantization_config": {"quant_method": "awq"}}
    launch_model(MODELS["Qwen3-30B-A3B"] | awq, folder)
    if capability >= 89:
        launch_model(MODELS["Qwen3-30B-A3B"] | {"num_experts": 16}, folder, "fp8")
    for kernel, name in kernels.items():
        print(name, kernel.metadata.shared, spilled_bytes(kernel))


if __name__ == "__main__":
    main(int(sys.argv[1]), Path(sys.argv[2]))
