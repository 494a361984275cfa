"""Each Triton kernel against the reference backend, which runs in fp32 on the host."""

import math
import random

import numpy as np
import pytest
import torch

from engine_core.batch import PAGE_TOKENS
from engine_core.config.model import ModelConfig
from engine_core.kv_cache.kv_pool import HostKvPool
from engine_core.kv_cache.page_tables import TableWrite
from engine_core.layers.linear import LINEAR_METHODS
from engine_core.ops.cuda import linear, sampling
from engine_core.ops.cuda.backend import CudaOps
from engine_core.ops.cuda.pool import GpuKvPool
from engine_core.ops.cuda.tuning import Tuning
from engine_core.ops.interface import Expert, Routing
from engine_core.ops.reference.backend import Ops
from engine_core.quantization.base import FLOATS, Projection
from engine_core.quantization.grouped import MXFP4
from engine_core.sampling import kernels
from engine_core.sampling.filters import filters_of, survivor_bounds
from tests.support.tiny_models import make_tiny_model
from wire_protocol.request import SamplingParams

PAGES = 44


@pytest.fixture
def make_ops(gpu, tmp_path):
    def make(family="llama", quantization=None, tilings=None, **overrides):
        torch.manual_seed(0)
        config = ModelConfig.load(make_tiny_model(family, tmp_path, **overrides), quantization)
        tuning = Tuning(gpu.capability, gpu.processors)
        tuning.tilings |= tilings or {}
        ops = CudaOps(config, GpuKvPool(config.cache_specs, PAGES, gpu), 8, tuning)
        ops.pool.tensor.fill_(torch.nan)
        pool = HostKvPool(config.cache_specs, PAGES)
        pool.tensor = torch.full(pool.tensor.shape, torch.nan)  # fp32 holds a GPU's KV exactly.
        return ops, Ops(config, pool), pool

    return make


def noise(ops, *shape, scale=1.0):
    return ops.activations(torch.randn(shape) * scale)


def plain(tensor):
    return tensor.float().cpu()


def assert_close(found, expected):
    tolerance = 4 * torch.finfo(found.dtype).eps
    torch.testing.assert_close(plain(found), expected, atol=tolerance, rtol=tolerance)


def assert_same_output(ops, reference, compute, *tensors):
    """`compute(backend, *tensors)` writes to the last tensor."""
    expected = [None if tensor is None else plain(tensor).clone() for tensor in tensors]
    compute(reference, *expected)
    compute(ops, *tensors)
    assert_close(tensors[-1], expected[-1])


@pytest.mark.parametrize("columns", [52, 4096])
def test_norm_and_gate(make_ops, columns):
    ops, reference, _ = make_ops()
    x, weight, out = noise(ops, 3, columns), noise(ops, columns), ops.empty(3, columns)
    assert_same_output(
        ops, reference, lambda each, *tensors: each.rms_norm(*tensors), x, weight, out
    )

    parts = [Projection(noise(ops, columns, 1)) for _ in range(2)]

    def gate(each, x, out):
        each.linear(x, each.matrix(*parts, gated=True), out)

    assert_same_output(ops, reference, gate, ops.empty(3, 1).fill_(1), out)


@pytest.mark.parametrize("normed", [False, True])
def test_rotate_and_store(make_ops, normed):
    ops, reference, pool = make_ops(num_attention_heads=6, num_key_value_heads=3, head_dim=48)
    qkv, norms = noise(ops, 4, 12 * 48), noise(ops, 2, 48, scale=0.5) if normed else None
    expected = plain(qkv).clone()
    for each, *tensors in (
        (reference, expected, plain(norms) if normed else None),
        (ops, qkv, norms),
    ):
        each.write_tables([TableWrite(5, 0, [7] * 60 + [3, 9])])
        each.rotate_and_store(tensors[0], each.plan([(5, 974, 978)]), 1, tensors[1])
    assert_close(qkv[:, : 6 * 48], expected[:, : 6 * 48])
    for found, wanted in zip(ops.pool.keys_and_values(1), pool.keys_and_values(1), strict=True):
        assert_close(found.nan_to_num(9), wanted.nan_to_num(9))
    assert (~ops.pool.tensor.isnan()).sum() == 2 * 4 * 3 * 48


@pytest.mark.parametrize(
    ("heads", "kv_heads", "dim", "window", "processors", "has_sinks"),
    [
        (6, 2, 48, None, 1, False),
        (4, 1, 16, 70, 4, True),
        (2, 2, 144, None, 4, True),
        (32, 1, 16, 5, 1, False),
        (4, 1, 128, None, 16, False),
        (8, 1, 64, 200, 16, True),
        (2, 1, 512, None, 4, False),
    ],
)
def test_attention(gpu, make_ops, monkeypatch, heads, kv_heads, dim, window, processors, has_sinks):
    gpu.processors = processors  # with several, contexts are cut into pieces
    monkeypatch.setattr("engine_core.ops.cuda.attention.LEAST_WIDE_KEYS", 128)
    monkeypatch.setattr("engine_core.ops.cuda.attention.JOINED_PARTS", 2)
    widths = {"num_attention_heads": heads, "num_key_value_heads": kv_heads, "head_dim": dim}
    ops, reference, pool = make_ops("mistral", sliding_window=window, **widths)
    free = random.Random(0).sample(range(PAGES), PAGES)
    # The third and fourth are planned further on than they turn out to be.
    spans = [(0, 1, 0), (30, 80, 0), (125, 131, 7), (63, 64, 2), (0, 3, 0), (270, 290, 0)]
    rows = [end - start for start, end, _ in spans]
    qkv = noise(ops, sum(rows), (heads + 2 * kv_heads) * dim)
    sinks = noise(ops, heads, scale=3) if has_sinks else None
    writes, segments = [], []
    for table, (start, end, back) in enumerate(spans):
        pages = [free.pop() for _ in range(0, end + back, PAGE_TOKENS)]
        positions = torch.arange(end)
        places = torch.tensor(pages)[positions // PAGE_TOKENS], positions % PAGE_TOKENS
        for cache, twin in zip(ops.pool.keys_and_values(1), pool.keys_and_values(1), strict=True):
            cache[places] = context = noise(ops, end, kv_heads, dim)
            twin[places] = plain(context)
            if window:  # The pages behind it have been freed, and may hold anything.
                cache[pages[: max(start + 1 - window, 0) // PAGE_TOKENS]] = torch.nan
        writes.append(TableWrite(table, 0, pages))
        segments.append((table, start + back, end + back))
    rewinds = torch.tensor([back for _, _, back in spans]).repeat_interleave(torch.tensor(rows))

    def attend(each, qkv, sinks, out):
        each.write_tables(writes)
        each.attend(qkv, each.plan(segments, rewinds.to(qkv.device)), 1, out, sinks)

    assert_same_output(ops, reference, attend, qkv, sinks, ops.empty(sum(rows), heads * dim))


def random_projection(ops, outputs, inputs, form):
    bias = noise(ops, outputs, scale=0.3)
    if form == "mxfp4":
        packed = torch.randint(256, (outputs, inputs // 2), dtype=torch.uint8)
        scales = torch.randint(120, 124, (outputs, inputs // 32), dtype=torch.uint8)
        return Projection(packed, bias, MXFP4, scales)
    return Projection(
        noise(ops, outputs, inputs, scale=0.1), bias, LINEAR_METHODS.get(form, FLOATS)
    )


@pytest.mark.parametrize(
    ("form", "gated", "add"), [("bf16", True, False), ("fp8", False, True), ("int8", False, False)]
)
def test_our_own_product(make_ops, form, gated, add):
    """int8 has no kernel here, so it falls to the reference backend on the device."""
    tilings = {f"linear, {form}, 16 x 256": linear.ProductTiling(16, 32, 64, 4, 3, 2)}
    ops, reference, _ = make_ops(tilings=tilings)
    parts = [random_projection(ops, 70, 208, form) for _ in range(1 + gated)]

    def multiply(each, x, out):
        each.linear(x, each.matrix(*parts, gated=gated), out, add)

    assert_same_output(ops, reference, multiply, noise(ops, 3, 208), noise(ops, 3, 70))


@pytest.mark.parametrize(
    ("family", "form", "rows"),
    [
        ("qwen3_moe", "bf16", 1),
        ("qwen3_moe", "bf16", 90),
        ("qwen3_moe", "fp8", 12),
        ("gpt_oss", "mxfp4", 12),
    ],
)
def test_routing_and_the_grouped_products_skip_other_shards_experts(make_ops, family, form, rows):
    widths = {"num_experts": 6, "moe_intermediate_size": 96}
    if family == "gpt_oss":
        widths = {"num_local_experts": 6}
    ops, reference, _ = make_ops(family, num_experts_per_tok=3, **widths)
    shapes = [(96, 160), (96, 160), (160, 96)]
    experts = [Expert(*(random_projection(ops, *s, form) for s in shapes)) for _ in range(3)]
    stacked = ops.experts(experts, range(2, 5), Routing())
    x, out = noise(ops, rows + 1, 160), noise(ops, rows + 1, 160)
    scores = ops.activations(torch.rand(rows + 1, 6).argsort(1) / 2.0)
    scores[:, 2] += 5  # every row chooses this one
    x[-1] = scores[-1] = math.nan  # which must harm no other row
    expected = plain(out).clone()
    reference.mix(
        plain(x), plain(scores), reference.experts(experts, range(2, 5), Routing()), expected, True
    )
    ops.mix(x, scores, stacked, out.clone(), False)  # which must leave nothing for the next call
    ops.mix(x, scores, stacked, out, True)
    tolerance = 0.06 if form == "mxfp4" or out.dtype == torch.bfloat16 else 0.01
    torch.testing.assert_close(plain(out[:-1]), expected[:-1], atol=tolerance, rtol=tolerance)


def test_draws_are_those_of_the_cpu(gpu, monkeypatch):
    monkeypatch.setattr(kernels, "on_gpu", lambda logits: False)
    torch.manual_seed(0)
    logits = torch.randn(4, 2500) * 2
    logits[1, [2400, 7, 2100]] = 50.0
    logits[3] = -math.inf
    bounds = torch.tensor([[-math.inf, math.inf]] * 4)
    bounds[2] = torch.tensor([0.5, 1.0])
    rows = np.array([0, 1, 2, 3] * 10)
    temperatures = np.array([0.0] * 4 + [1.0, 0.7, 2.0, 1.0] * 9)
    keys = kernels.noise_keys(np.arange(40, dtype=np.uint64), np.full(40, 3, np.uint64))
    expected = kernels.gumbel_max(logits, bounds, rows, temperatures, keys).tolist()
    on_gpu = logits.to(gpu.device), bounds.to(gpu.device)
    found = sampling.best_tokens(*on_gpu, rows, temperatures, keys, kernels.NO_TOKEN).tolist()
    assert found == expected
    assert found[1] == 7 and found[3] == kernels.NO_TOKEN and len(set(found)) > 15


@pytest.mark.parametrize("rounded", [False, True], ids=["distinct", "tied"])
def test_bisection_keeps_the_tokens_that_sorting_keeps(gpu, monkeypatch, rounded):
    monkeypatch.setattr("engine_core.ops.cuda.thresholds.MOST_BLOCK", 1024)
    rng, torch_rng = random.Random(0), torch.Generator().manual_seed(0)
    options = {
        "temperature": [0.5, 1.0, 1.7],
        "top_k": [-1, -1, 2, 40, 2000],
        "top_p": [1.0, 0.1, 0.9],
        "min_p": [0.0, 0.0, 0.05],
        "min_keep": [0, 0, 7],
        "typical_p": [1.0] * 5 + [0.8],
    }
    params = [SamplingParams(**{k: rng.choice(v) for k, v in options.items()}) for _ in range(24)]
    filters = {row: own for row, each in enumerate(params) if (own := filters_of(each, 1500))}
    logits = 3 * torch.randn(24, 1500, generator=torch_rng)
    logits = logits.bfloat16().float() if rounded else logits
    logits[::5, 4:-3], logits[1], logits[2, 9] = -math.inf, -math.inf, math.nan
    found = survivor_bounds(logits.to(gpu.device), filters).cpu()
    monkeypatch.setattr(kernels, "on_gpu", lambda logits: False)
    expected = survivor_bounds(
        logits[3:], {row - 3: own for row, own in filters.items() if row >= 3}
    )

    def kept(bounds):
        return (logits[3:] >= bounds[:, :1]) & (logits[3:] <= bounds[:, 1:]) & logits[3:].isfinite()

    assert torch.equal(kept(found[3:]), kept(expected))


def test_bitmasks(gpu):
    masks = {row: random.Random(row).randbytes(316) for row in (2, 0)}
    logits = torch.ones(3, 2501, device=gpu.device)
    sampling.apply_bitmasks(logits, masks)
    for row, found in enumerate(logits.isfinite().tolist()):
        bits = int.from_bytes(masks.get(row, b"\xff" * 316), "little")
        assert found == [bool(bits >> token & 1) for token in range(2501)]
