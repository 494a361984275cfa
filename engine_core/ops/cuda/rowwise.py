"""The kernels that work on one row at a time. They compute in fp32 and round once."""

import triton
import triton.language as tl
from torch import Tensor

from engine_core.batch import PAGE_TOKENS

PAGE = tl.constexpr(PAGE_TOKENS)
NO_SLOT = -1  # of a row that only pads a graph's batch
GATE_COLUMNS = 1024


def rms_norm(x: Tensor, weight: Tensor, out: Tensor, eps: float) -> None:
    rows, columns = x.shape
    block = triton.next_power_of_2(columns)
    _rms_norm[(rows,)](x, weight, out, eps, columns, block, num_warps=8 if block > 2048 else 4)


def silu_gate(gate_up: Tensor, out: Tensor) -> None:
    rows, columns = out.shape
    _silu_gate[(rows, triton.cdiv(columns, GATE_COLUMNS))](gate_up, out, columns, GATE_COLUMNS)


def rotate_and_store(
    qkv: Tensor,
    places: Tensor,
    layer: Tensor,
    frequencies: Tensor,
    magnitude: float,
    head_norms: Tensor | None,
    eps: float,
) -> None:
    """`places` has each row's position and slot. `layer` is the pool's [page, head, 2, ...]."""
    kv_heads, dim = layer.shape[1], 2 * len(frequencies)
    heads = qkv.shape[1] // dim - 2 * kv_heads
    _rotate_and_store[(len(qkv),)](
        qkv,
        places,
        layer,
        frequencies,
        head_norms,
        magnitude,
        eps,
        PAGE_STRIDE=layer.stride(0),
        HEAD_STRIDE=layer.stride(1),
        HEADS=heads,
        KV_HEADS=kv_heads,
        DIM=dim,
        HEADS_BLOCK=triton.next_power_of_2(heads),
        KV_BLOCK=triton.next_power_of_2(kv_heads),
        HALF_BLOCK=triton.next_power_of_2(dim // 2),
        NORMED=head_norms is not None,
    )


@triton.jit
def _rms_norm(x, weight, out, eps, COLUMNS: tl.constexpr, BLOCK: tl.constexpr):
    columns = tl.arange(0, BLOCK)
    inside = columns < COLUMNS
    places = tl.program_id(0).to(tl.int64) * COLUMNS + columns
    values = tl.load(x + places, inside, 0.0).to(tl.float32)
    scale = tl.rsqrt(tl.sum(values * values, 0) / COLUMNS + eps)
    weights = tl.load(weight + columns, inside, 0.0).to(tl.float32)
    tl.store(out + places, values * scale * weights, inside)


@triton.jit
def _silu_gate(gate_up, out, COLUMNS: tl.constexpr, BLOCK: tl.constexpr):
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside = columns < COLUMNS
    gates = gate_up + row * 2 * COLUMNS + columns
    gate = tl.load(gates, inside, 0.0).to(tl.float32)
    up = tl.load(gates + COLUMNS, inside, 0.0).to(tl.float32)
    tl.store(out + row * COLUMNS + columns, gate * tl.sigmoid(gate) * up, inside)


@triton.jit
def _rotate_and_store(
    qkv,
    places,
    layer,
    frequencies,
    head_norms,
    magnitude,
    eps,
    PAGE_STRIDE: tl.constexpr,
    HEAD_STRIDE: tl.constexpr,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    HEADS_BLOCK: tl.constexpr,
    KV_BLOCK: tl.constexpr,
    HALF_BLOCK: tl.constexpr,
    NORMED: tl.constexpr,
):
    HALF: tl.constexpr = DIM // 2
    row = tl.program_id(0).to(tl.int64)
    position, slot = tl.load(places + 2 * row), tl.load(places + 2 * row + 1)
    pairs = tl.arange(0, HALF_BLOCK)[None, :]
    angles = position.to(tl.float32) * tl.load(frequencies + pairs, pairs < HALF, 0.0)
    cos, sin = tl.cos(angles) * magnitude, tl.sin(angles) * magnitude
    start = qkv + row * ((HEADS + 2 * KV_HEADS) * DIM)

    heads = tl.arange(0, HEADS_BLOCK)[:, None]
    inside = (heads < HEADS) & (pairs < HALF)
    queries = start + heads * DIM + pairs
    low, high = _rotated(queries, inside, pairs, cos, sin, head_norms, 0, eps, HALF, NORMED)
    tl.debug_barrier()  # a small tile is loaded by several warps, and Q is overwritten
    tl.store(queries, low, inside)
    tl.store(queries + HALF, high, inside)

    kv_heads = tl.arange(0, KV_BLOCK)[:, None]
    stored = (kv_heads < KV_HEADS) & (pairs < HALF) & (slot >= 0)
    keys = start + (HEADS + kv_heads) * DIM + pairs
    values = keys + KV_HEADS * DIM
    low, high = _rotated(keys, stored, pairs, cos, sin, head_norms, DIM, eps, HALF, NORMED)
    token = layer + (slot // PAGE).to(tl.int64) * PAGE_STRIDE + (slot % PAGE) * DIM
    targets = token + kv_heads * HEAD_STRIDE + pairs
    tl.store(targets, low, stored)
    tl.store(targets + HALF, high, stored)
    tl.store(targets + PAGE * DIM, tl.load(values, stored), stored)
    tl.store(targets + PAGE * DIM + HALF, tl.load(values + HALF, stored), stored)


@triton.jit
def _rotated(
    heads, inside, pairs, cos, sin, norms, first, eps, HALF: tl.constexpr, NORMED: tl.constexpr
):
    low = tl.load(heads, inside, 0.0).to(tl.float32)
    high = tl.load(heads + HALF, inside, 0.0).to(tl.float32)
    if NORMED:
        scale = tl.rsqrt(tl.sum(low * low + high * high, 1) / (2 * HALF) + eps)[:, None]
        low *= scale * tl.load(norms + first + pairs, pairs < HALF, 0.0).to(tl.float32)
        high *= scale * tl.load(norms + first + HALF + pairs, pairs < HALF, 0.0).to(tl.float32)
    return low * cos - high * sin, high * cos + low * sin
