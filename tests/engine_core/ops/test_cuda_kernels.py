"""Each Triton kernel against plain torch."""

import math
import random

import numpy as np
import pytest
import torch
from torch.nn import functional

from engine_core.batch import PAGE_TOKENS
from engine_core.config.model import ModelConfig
from engine_core.kv_cache.page_tables import TableWrite
from engine_core.ops.cuda import linear, sampling
from engine_core.ops.cuda.backend import CudaOps
from engine_core.ops.cuda.pool import GpuKvPool
from engine_core.ops.cuda.tuning import Tuning
from engine_core.ops.interface import Expert, Projection
from engine_core.ops.rope import Rotations
from engine_core.sampling import kernels
from engine_core.sampling.filters import filters_of, survivor_bounds
from tests.support.tiny_models import make_tiny_model, unpack_mxfp4
from wire_protocol.request import SamplingParams

PAGES = 44


@pytest.fixture
def make_ops(gpu, tmp_path):
    def make(family="llama", quantization=None, tilings=None, **overrides):
        torch.manual_seed(0)
        config = ModelConfig.load(make_tiny_model(family, tmp_path, **overrides), quantization)
        tuning = Tuning(gpu.capability, gpu.processors)
        tuning.tilings |= tilings or {}
        ops = CudaOps(config, GpuKvPool(config, PAGES, gpu), 8, tuning)
        ops.pool.tensor.fill_(torch.nan)
        return ops, config

    return make


def noise(ops, *shape, scale=1.0):
    return ops.activations(torch.randn(shape) * scale)


def plain(tensor):
    return tensor.float().cpu()


def assert_close(found, expected):
    tolerance = 4 * torch.finfo(found.dtype).eps
    torch.testing.assert_close(plain(found), expected, atol=tolerance, rtol=tolerance)


def stored(ops, table, pages, end, layer):
    """Writes a page table. Returns a layer by [page, token], and the index of `end` positions."""
    ops.write_tables([TableWrite(table, 0, pages)])
    by_token = ops.pool.tensor[:, :, layer].unflatten(-1, (PAGE_TOKENS, -1)).permute(0, 3, 2, 1, 4)
    positions = torch.arange(end)
    return by_token, (torch.tensor(pages)[positions // PAGE_TOKENS], positions % PAGE_TOKENS)


@pytest.mark.parametrize("columns", [52, 4096])
def test_norm_and_gate(make_ops, columns):
    ops, config = make_ops()
    x, weight, out = noise(ops, 3, columns), noise(ops, columns), ops.empty(3, columns)
    ops.rms_norm(x, weight, out)
    assert_close(out, functional.rms_norm(plain(x), [columns], plain(weight), config.norm_eps))

    gate, up = (Projection(noise(ops, columns, 1), None) for _ in range(2))
    ops.linear(ops.empty(3, 1).fill_(1), ops.gated_matrix(gate, up), out)
    assert_close(out, (functional.silu(plain(gate.weight)) * plain(up.weight)).T.expand(3, -1))


@pytest.mark.parametrize("normed", [False, True])
def test_rotate_and_store(make_ops, normed):
    ops, config = make_ops(num_attention_heads=6, num_key_value_heads=3, head_dim=48)
    by_token, places = stored(ops, 5, [7] * 60 + [3, 9], 978, 1)
    qkv, norms = noise(ops, 4, 12 * 48), noise(ops, 2, 48, scale=0.5) if normed else None
    queries, keys, values = plain(qkv).view(4, 12, 48).split([6, 3, 3], 1)
    ops.rotate_and_store(qkv, ops.plan([(5, 974, 978)]), 1, norms)

    cos, sin = Rotations(config.rope, 48).at(torch.arange(974, 978))[:, None].chunk(2, -1)

    def rotated(heads, which):
        if normed:
            heads = functional.rms_norm(heads, [48], plain(norms[which]), config.norm_eps)
        low, high = heads.chunk(2, -1)
        return torch.cat([low * cos - high * sin, high * cos + low * sin], -1)

    assert_close(qkv.view(4, 12, 48)[:, :6], rotated(queries, 0))
    assert_close(by_token[places][974:], torch.stack([rotated(keys, 1), values], 1))
    assert (~ops.pool.tensor.isnan()).sum() == 2 * keys.numel()


@pytest.mark.parametrize(
    ("heads", "kv_heads", "dim", "window", "processors", "has_sinks"),
    [
        (6, 2, 48, None, 1, False),
        (4, 1, 16, 70, 4, True),
        (2, 2, 144, None, 4, True),
        (32, 1, 16, 5, 1, False),
        (4, 1, 128, None, 16, False),
        (8, 1, 64, 200, 16, True),
    ],
)
def test_attention(gpu, make_ops, monkeypatch, heads, kv_heads, dim, window, processors, has_sinks):
    gpu.processors = processors  # with several, contexts are cut into pieces
    monkeypatch.setattr("engine_core.ops.cuda.attention.LEAST_WIDE_KEYS", 128)
    monkeypatch.setattr("engine_core.ops.cuda.attention.JOINED_PARTS", 2)
    widths = {"num_attention_heads": heads, "num_key_value_heads": kv_heads, "head_dim": dim}
    ops, _ = make_ops("mistral", sliding_window=window, **widths)
    free = random.Random(0).sample(range(PAGES), PAGES)
    # The third and fourth are planned further on than they turn out to be.
    spans = [(0, 1, 0), (30, 80, 0), (125, 131, 7), (63, 64, 2), (0, 3, 0), (270, 290, 0)]
    rows = [end - start for start, end, _ in spans]
    qkv = noise(ops, sum(rows), (heads + 2 * kv_heads) * dim)
    sinks = noise(ops, heads, scale=3) if has_sinks else None
    segments, expected = [], []
    for table, ((start, end, back), own) in enumerate(
        zip(spans, plain(qkv).split(rows), strict=True)
    ):
        pages = [free.pop() for _ in range(0, end + back, PAGE_TOKENS)]
        by_token, places = stored(ops, table, pages, end, 1)
        by_token[places] = context = noise(ops, end, 2, kv_heads, dim)
        keys, values = plain(context).permute(1, 2, 0, 3).repeat_interleave(heads // kv_heads, 1)
        queries = own[:, : heads * dim].unflatten(1, (heads, dim)).transpose(0, 1)
        distance = torch.arange(start, end)[:, None] - torch.arange(end)
        hidden = (distance < 0) | (distance >= (window or math.inf))
        scores = (queries @ keys.mT / dim**0.5).masked_fill(hidden, -math.inf)
        sink = plain(sinks) if has_sinks else torch.full([heads], -math.inf)
        scores = torch.cat([scores, sink[:, None, None].expand(-1, end - start, 1)], 2)
        expected.append((scores.softmax(2)[..., :-1] @ values).transpose(0, 1).flatten(1))
        segments.append((table, start + back, end + back))
    rewinds = torch.tensor([back for _, _, back in spans]).repeat_interleave(torch.tensor(rows))
    out = ops.empty(sum(rows), heads * dim)
    ops.attend(qkv, ops.plan(segments, rewinds.to(gpu.device)), 1, out, sinks)
    assert_close(out, torch.cat(expected))


def random_projection(ops, outputs, inputs, form):
    """Returns it, and its weights in fp32 as the kernels should see them."""
    bias = noise(ops, outputs, scale=0.3)
    if form == "mxfp4":
        packed = torch.randint(256, (outputs, inputs // 2), dtype=torch.uint8)
        scales = torch.randint(120, 124, (outputs, inputs // 32), dtype=torch.uint8)
        return Projection(packed, bias, scales=scales), unpack_mxfp4(packed, scales)
    part = Projection(noise(ops, outputs, inputs, scale=0.1), bias)
    if form == "fp8":
        scaled, scales = part.scaled(448.0, slice(None))
        return part, plain(scaled.to(torch.float8_e4m3fn)) * plain(scales)[:, None]
    return part, plain(part.weight)


@pytest.mark.parametrize(("form", "gated", "add"), [("bf16", True, False), ("fp8", False, True)])
def test_our_own_product(make_ops, form, gated, add):
    tilings = {f"linear, {form}, 16 x 256": linear.ProductTiling(16, 32, 64, 4, 3, 2)}
    ops, _ = make_ops(quantization="fp8" if form == "fp8" else None, tilings=tilings)
    (first, gate), (second, up) = (random_projection(ops, 70, 208, form) for _ in range(2))
    x, out = noise(ops, 3, 208), noise(ops, 3, 70)
    expected = plain(x) @ gate.T + plain(first.bias) + add * plain(out)
    if gated:
        expected = functional.silu(expected) * (plain(x) @ up.T + plain(second.bias))
    ops.linear(x, ops.gated_matrix(first, second) if gated else ops.matrix(first), out, add)
    assert_close(out, expected)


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
    quantization = "fp8" if form == "fp8" else None
    ops, config = make_ops(family, quantization, num_experts_per_tok=3, **widths)
    shapes = [(96, 160), (96, 160), (160, 96)]
    experts = [[random_projection(ops, *shape, form) for shape in shapes] for _ in range(3)]
    stacked = ops.experts([Expert(*(part for part, _ in each)) for each in experts], range(2, 5))
    x, out = noise(ops, rows + 1, 160), noise(ops, rows + 1, 160)
    scores = ops.activations(torch.rand(rows + 1, 6).argsort(1) / 2.0)
    scores[:, 2] += 5  # every row chooses this one
    x[-1] = scores[-1] = math.nan  # which must harm no other row
    expected = plain(out)
    weights, chosen = plain(scores).softmax(1).topk(3)
    if config.experts.normalized:
        weights /= weights.sum(1, keepdim=True)
    for index, each in enumerate(experts, 2):
        gate, up = (plain(x) @ weight.T + plain(part.bias) for part, weight in each[:2])
        gated = functional.silu(gate) * up
        if limit := config.experts.swiglu_limit:
            gate = gate.clamp(max=limit)
            gated = gate * (1.702 * gate).sigmoid() * (up.clamp(-limit, limit) + 1)
        share = (weights * (chosen == index)).sum(1, keepdim=True)
        expected = expected + share * (gated @ each[2][1].T + plain(each[2][0].bias))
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
