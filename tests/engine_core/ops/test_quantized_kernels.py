"""Both tuned backends' products of codes, against the quantizer's own weights."""

import pytest
import torch

from engine_core.config.model import ModelConfig
from engine_core.kv_cache.kv_pool import HostKvPool
from engine_core.ops.cpu.backend import CpuOps
from engine_core.ops.cuda.backend import CudaOps
from engine_core.ops.cuda.pool import GpuKvPool
from tests.support.quantizers import load_matrix
from tests.support.tiny_models import make_tiny_model

each_kind = pytest.mark.parametrize(
    "form", ["fp8-blocks", "gptq-v2-int8", "ct-int8", "ct-int4", "awq", "ct-mxfp4", "ct-nvfp4"]
)
# The second starts and ends inside a group, and the third is narrower than any.
SHARES = [slice(0, 320), slice(48, 224), slice(32, 48)]


@pytest.fixture(scope="module")
def config(tmp_path_factory):
    return ModelConfig.load(make_tiny_model("llama", tmp_path_factory.mktemp("model")))


def shares(form, folder):
    """Yields a gated layer's two parts, inputs for it, and its outputs."""
    whole, exact = load_matrix(form, 144, 320, folder)
    whole = whole._replace(bias=torch.randn(144).bfloat16())
    for inputs in SHARES:
        own = whole.method.select_inputs(whole, inputs)
        x = torch.randn(70, inputs.stop - inputs.start).bfloat16().float()
        gate, up = (x @ exact[:, inputs].T + whole.bias).chunk(2, 1)
        parts = own.select(slice(72)), own.select(slice(72, None))
        yield parts, x, torch.nn.functional.silu(gate) * up


@each_kind
def test_on_a_cpu_whatever_the_batch_and_threads(config, form, tmp_path):
    ops = CpuOps(config, HostKvPool(config.cache_specs, 1))
    for parts, x, expected in shares(form, tmp_path):
        matrix, whole = ops.matrix(*parts, gated=True), torch.empty_like(expected)
        assert matrix.panels.nbytes == 192 * x.shape[1] * parts[0].method.bits // 8
        ops.linear(x, matrix, whole)
        torch.testing.assert_close(whole, expected, atol=1e-3, rtol=1e-3)
        for rows in range(1, 9):
            out = torch.full((rows + 1, 72), torch.nan)
            with ops.step(1 + rows % 2):
                ops.linear(x[:rows], matrix, out[:-1])
            assert torch.equal(out[:-1], whole[:rows]) and out[-1].isnan().all()


@each_kind
def test_on_a_gpu(gpu, config, form, tmp_path):
    ops = CudaOps(config, GpuKvPool(config.cache_specs, 1, gpu), 1)
    for (parts, x, expected), rows in zip(shares(form, tmp_path), (3, 70, 20), strict=True):
        out = ops.empty(rows, 72)
        ops.linear(ops.activations(x[:rows]), ops.matrix(*parts, gated=True), out)
        tolerance = 8 * torch.finfo(gpu.dtype).eps
        torch.testing.assert_close(
            out.float().cpu(), expected[:rows], atol=tolerance, rtol=tolerance
        )


def test_a_gpu_rounds_the_inputs_of_fp8_that_was_made_for_that_if_it_can(gpu, config, tmp_path):
    ops = CudaOps(config, GpuKvPool(config.cache_specs, 1, gpu), 1)
    whole, exact = load_matrix("ct-fp8-channels", 70, 64, tmp_path)
    x, out = torch.randn(70, 64), ops.empty(70, 70)
    for has_fp8 in {gpu.has_fp8, False}:
        gpu.has_fp8 = has_fp8
        ops.linear(ops.activations(x), matrix := ops.matrix(whole), out)
        assert matrix.format == ("fp8" if has_fp8 else "e4m3")
        assert (out.float().cpu() - x @ exact.T).abs().max() < (0.2 if has_fp8 else 0.04)
