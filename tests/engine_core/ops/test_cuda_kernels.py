"""Each Triton kernel against plain torch."""

import math
import random

import pytest
import torch
from torch.nn import functional

from engine_core.batch import PAGE_TOKENS
from engine_core.model_config import ModelConfig
from engine_core.ops.cuda import sampling
from engine_core.ops.cuda.backend import CudaOps
from engine_core.ops.cuda.pool import GpuKvPool
from engine_core.ops.interface import Expert, Projection, Segment
from engine_core.rope import Rotations
from engine_core.sampling import kernels
from tests.support.tiny_models import make_tiny_model

PAGES = 40


@pytest.fixture
def make_ops(gpu, tmp_path):
    def make(family="llama", **overrides):
        torch.manual_seed(0)
        config = ModelConfig.load(make_tiny_model(family, tmp_path, **overrides))
        ops = CudaOps(config, GpuKvPool(config, PAGES, gpu))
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


def stored(ops, segment, layer):
    """A view of a layer by [page, token], and the index of the segment's whole context."""
    by_token = ops.pool.tensor[:, :, layer].unflatten(-1, (PAGE_TOKENS, -1)).permute(0, 3, 2, 1, 4)
    slots = torch.tensor([segment.slot(position) for position in range(segment.end)])
    return by_token, (slots // PAGE_TOKENS, slots % PAGE_TOKENS)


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
    segment = Segment([7] * 60 + [3, 9], 974, 978)
    qkv, norms = noise(ops, 4, 12 * 48), noise(ops, 2, 48, scale=0.5) if normed else None
    queries, keys, values = plain(qkv).view(4, 12, 48).split([6, 3, 3], 1)
    ops.rotate_and_store(qkv, ops.plan([segment]), 1, norms)

    cos, sin = Rotations(config.rope, 48).at(torch.arange(974, 978))[:, None].chunk(2, -1)

    def rotated(heads, which):
        if normed:
            heads = functional.rms_norm(heads, [48], plain(norms[which]), config.norm_eps)
        low, high = heads.chunk(2, -1)
        return torch.cat([low * cos - high * sin, high * cos + low * sin], -1)

    by_token, places = stored(ops, segment, 1)
    assert_close(qkv.view(4, 12, 48)[:, :6], rotated(queries, 0))
    assert_close(by_token[places][974:], torch.stack([rotated(keys, 1), values], 1))
    assert (~ops.pool.tensor.isnan()).sum() == 2 * keys.numel()


@pytest.mark.parametrize(
    ("heads", "kv_heads", "dim", "window", "processors"),
    [(6, 2, 48, None, 1), (4, 1, 16, 70, 4), (2, 2, 144, None, 4), (32, 1, 16, 5, 1)],
)
def test_attention(gpu, make_ops, heads, kv_heads, dim, window, processors):
    gpu.processors = processors  # with several, decode rows are split
    ops, _ = make_ops(
        "mistral",
        num_attention_heads=heads,
        num_key_value_heads=kv_heads,
        head_dim=dim,
        sliding_window=window,
    )
    free = random.Random(0).sample(range(PAGES), PAGES)
    spans = [(0, 1), (30, 80), (149, 150), (0, 3), (64, 65)]
    segments = [Segment([free.pop() for _ in range(0, e, PAGE_TOKENS)], s, e) for s, e in spans]
    rows = [end - start for start, end in spans]
    qkv = noise(ops, sum(rows), (heads + 2 * kv_heads) * dim)
    expected = []
    for segment, own in zip(segments, plain(qkv).split(rows), strict=True):
        by_token, places = stored(ops, segment, 1)
        by_token[places] = context = noise(ops, segment.end, 2, kv_heads, dim)
        queries = own[:, : heads * dim].unflatten(1, (heads, dim)).transpose(0, 1)
        distance = torch.arange(segment.start, segment.end)[:, None] - torch.arange(segment.end)
        visible = (distance >= 0) & (distance < (window or math.inf))
        mixed = functional.scaled_dot_product_attention(
            queries, *plain(context).permute(1, 2, 0, 3), visible, enable_gqa=True
        )
        expected.append(mixed.transpose(0, 1).flatten(1))
    out = ops.empty(sum(rows), heads * dim)
    ops.attend(qkv, ops.plan(segments), 1, out)
    assert_close(out, torch.cat(expected))


@pytest.mark.parametrize("rows", [1, 12, 90])
def test_the_grouped_product_skips_other_shards_experts(make_ops, rows):
    ops, _ = make_ops()
    shapes = [(70, 80), (70, 80), (80, 70)]
    experts = [Expert(*(Projection(noise(ops, *s, scale=0.1)) for s in shapes)) for _ in range(3)]
    x, scores = noise(ops, rows, 80), torch.rand(rows, 6)
    scores[:, 2] += 1  # every row chooses this one
    weights, chosen = scores.topk(3)
    mixed = ops.mix(x, ops.experts(experts), (chosen - 2).to(x.device), weights.to(x.device))
    expected = torch.zeros(rows, 80)
    for index, expert in enumerate(experts, 2):
        gate, up, down = (plain(part.weight).T for part in expert)
        share = (weights * (chosen == index)).sum(1, keepdim=True)
        expected += share * (functional.silu(plain(x) @ gate) * (plain(x) @ up) @ down)
    assert_close(mixed, expected)


def test_draws_are_those_of_the_cpu(gpu, monkeypatch):
    monkeypatch.setattr(kernels, "_on_gpu", lambda logits: False)
    torch.manual_seed(0)
    logits = torch.randn(4, 2500) * 2
    logits[1, [2400, 7, 2100]] = 50.0
    logits[3] = -math.inf
    bounds = torch.tensor([[-math.inf, math.inf]] * 4)
    bounds[2] = torch.tensor([0.5, 1.0])
    rows = [0, 1, 2, 3] * 10
    temperatures = [0.0] * 4 + [1.0, 0.7, 2.0, 1.0] * 9
    keys = [kernels.noise_key(seed, 3) for seed in range(len(rows))]
    expected = kernels.gumbel_max(logits, bounds, rows, temperatures, keys)
    on_gpu = logits.to(gpu.device), bounds.to(gpu.device)
    found = sampling.best_tokens(*on_gpu, rows, temperatures, keys)
    assert found == [None if token == kernels.NO_TOKEN else token for token in expected]
    assert found[1] == 7 and len(set(found)) > 15


def test_bitmasks(gpu):
    masks = {row: random.Random(row).randbytes(316) for row in (2, 0)}
    logits = torch.ones(3, 2501, device=gpu.device)
    sampling.apply_bitmasks(logits, masks)
    for row, found in enumerate(logits.isfinite().tolist()):
        bits = int.from_bytes(masks.get(row, b"\xff" * 316), "little")
        assert found == [bool(bits >> token & 1) for token in range(2501)]
