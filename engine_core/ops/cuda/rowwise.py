"""The kernels that work on one row at a time. They compute in fp32 and round once."""

import triton
import triton.language as tl
from torch import Tensor

from engine_core.batch import PAGE_TOKENS
from engine_core.config.decoder import SWIGLU_ALPHA
from engine_core.ops.cuda.tuning import Tuning, await_previous

PAGE = tl.constexpr(PAGE_TOKENS)
ALPHA = tl.constexpr(SWIGLU_ALPHA)
NO_TABLE = -1  # This marks a row that only pads a graph's batch, and so stores no KV.
GATE_COLUMNS = 1024


def rms_norm(x: Tensor, weight: Tensor, out: Tensor, eps: float, tuning: Tuning) -> None:
    rows, columns = x.shape
    block = triton.next_power_of_2(columns)
    warps = 8 if block > 2048 else 4
    _rms_norm[(rows,)](x, weight, out, eps, columns, block, num_warps=warps, **tuning.launch)


def silu_gate(gate_up: Tensor, out: Tensor, tuning: Tuning) -> None:
    rows, columns = out.shape
    grid = rows, triton.cdiv(columns, GATE_COLUMNS)
    _silu_gate[grid](gate_up, out, columns, GATE_COLUMNS, **tuning.launch)


def locate(
    positions: Tensor, tables: Tensor, page_tables: Tensor, frequencies: Tensor, magnitude: float
) -> tuple[Tensor, Tensor]:
    """Returns each row's slot in each cache group, and the cosines and sines to turn it by."""
    half, groups = len(frequencies), page_tables.shape[2]
    slots = positions.new_empty(len(positions), groups)
    rotations = frequencies.new_empty(len(positions), 2 * half)
    _locate[(len(positions),)](
        positions,
        tables,
        page_tables,
        frequencies,
        slots,
        rotations,
        page_tables.stride(0),
        magnitude,
        groups,
        half,
        triton.next_power_of_2(half),
        num_warps=1,
    )
    return slots, rotations


def rotate_and_store(
    qkv: Tensor,
    slots: Tensor,
    group: int,
    rotations: Tensor,
    layer: Tensor,
    kv_heads: int,
    head_norms: Tensor | None,
    eps: float,
    tuning: Tuning,
) -> None:
    """Does `Ops.rotate_and_store`. `layer` is `KvPool.layer_pages`, and `kv_heads` may be 0."""
    dim = layer.shape[3] // PAGE_TOKENS
    heads = qkv.shape[1] // dim - 2 * kv_heads
    _rotate_and_store[(len(qkv),)](
        qkv,
        slots,
        rotations,
        layer,
        head_norms,
        eps,
        layer.stride(0),
        layer.stride(1),
        group,
        GROUPS=slots.shape[1],
        HEADS=heads,
        KV_HEADS=kv_heads,
        DIM=dim,
        HEADS_BLOCK=triton.next_power_of_2(heads),
        KV_BLOCK=triton.next_power_of_2(max(kv_heads, 1)),
        HALF_BLOCK=triton.next_power_of_2(dim // 2),
        NORMED=head_norms is not None,
        **tuning.launch,
    )


@triton.jit
def _rms_norm(x, weight, out, eps, COLUMNS: tl.constexpr, BLOCK: tl.constexpr):
    columns = tl.arange(0, BLOCK)
    inside = columns < COLUMNS
    weights = tl.load(weight + columns, inside, 0.0).to(tl.float32)
    await_previous()
    places = tl.program_id(0).to(tl.int64) * COLUMNS + columns
    values = tl.load(x + places, inside, 0.0).to(tl.float32)
    scale = tl.rsqrt(tl.sum(values * values, 0) / COLUMNS + eps)
    tl.store(out + places, values * scale * weights, inside)


@triton.jit
def _silu_gate(gate_up, out, COLUMNS: tl.constexpr, BLOCK: tl.constexpr):
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside = columns < COLUMNS
    gates = gate_up + row * 2 * COLUMNS + columns
    await_previous()
    gate = tl.load(gates, inside, 0.0).to(tl.float32)
    up = tl.load(gates + COLUMNS, inside, 0.0).to(tl.float32)
    tl.store(out + row * COLUMNS + columns, gated_activation(gate, up, None), inside)


@triton.jit
def gated_activation(gate, up, LIMIT: tl.constexpr):
    """Computes SwiGLU, or with a limit the clamped form that gpt-oss uses."""
    if LIMIT is None:
        activated = gate * tl.sigmoid(gate) * up
    else:
        gate = tl.minimum(gate, LIMIT)
        activated = gate * tl.sigmoid(ALPHA * gate) * (tl.clamp(up, -LIMIT, LIMIT) + 1)
    return activated


@triton.jit(do_not_specialize=["table_stride"])
def _locate(
    positions,
    tables,
    page_tables,
    frequencies,
    slots,
    rotations,
    table_stride,
    magnitude,
    GROUPS: tl.constexpr,
    HALF: tl.constexpr,
    HALF_BLOCK: tl.constexpr,
):
    row = tl.program_id(0)
    position, table = tl.load(positions + row), tl.load(tables + row).to(tl.int64)
    cells = page_tables + table * table_stride + position // PAGE * GROUPS
    for group in tl.static_range(GROUPS):
        page = tl.load(cells + group, table >= 0, -1)
        tl.store(slots + row * GROUPS + group, page * PAGE + position % PAGE)
    pairs = tl.arange(0, HALF_BLOCK)
    angles = position.to(tl.float32) * tl.load(frequencies + pairs, pairs < HALF, 0.0)
    cosines = rotations + row * 2 * HALF + pairs
    tl.store(cosines, tl.cos(angles) * magnitude, pairs < HALF)
    tl.store(cosines + HALF, tl.sin(angles) * magnitude, pairs < HALF)


@triton.jit(do_not_specialize=["group"])
def _rotate_and_store(
    qkv,
    slots,
    rotations,
    layer,
    head_norms,
    eps,
    page_stride,
    head_stride,
    group,
    GROUPS: tl.constexpr,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    HEADS_BLOCK: tl.constexpr,
    KV_BLOCK: tl.constexpr,
    HALF_BLOCK: tl.constexpr,
    NORMED: tl.constexpr,
):
    HALF: tl.constexpr = DIM // 2
    row, pairs = tl.program_id(0).to(tl.int64), tl.arange(0, HALF_BLOCK)[None, :]
    # `_locate` lets no kernel start before it has ended, so its results may be read at once.
    slot = tl.load(slots + row * GROUPS + group)
    cos = tl.load(rotations + row * DIM + pairs, pairs < HALF)
    sin = tl.load(rotations + row * DIM + HALF + pairs, pairs < HALF)
    await_previous()
    start = qkv + row * ((HEADS + 2 * KV_HEADS) * DIM)

    # Every load comes before the first store, so that their latencies overlap.
    heads, kv_heads = tl.arange(0, HEADS_BLOCK)[:, None], tl.arange(0, KV_BLOCK)[:, None]
    inside = (heads < HEADS) & (pairs < HALF)
    stored = (kv_heads < KV_HEADS) & (pairs < HALF) & (slot >= 0)
    queries, keys = start + heads * DIM + pairs, start + (HEADS + kv_heads) * DIM + pairs
    values = keys + KV_HEADS * DIM
    value_low, value_high = tl.load(values, stored), tl.load(values + HALF, stored)
    key = tl.load(keys, stored, 0.0), tl.load(keys + HALF, stored, 0.0)
    query = tl.load(queries, inside, 0.0), tl.load(queries + HALF, inside, 0.0)

    low, high = _rotated(query, pairs, cos, sin, head_norms, 0, eps, HALF, NORMED)
    tl.debug_barrier()  # Several warps load a small tile, and Q is about to be overwritten.
    tl.store(queries, low, inside)
    tl.store(queries + HALF, high, inside)
    low, high = _rotated(key, pairs, cos, sin, head_norms, DIM, eps, HALF, NORMED)
    token = layer + (slot // PAGE).to(tl.int64) * page_stride + (slot % PAGE) * DIM
    targets = token + kv_heads * head_stride + pairs
    tl.store(targets, low, stored)
    tl.store(targets + HALF, high, stored)
    tl.store(targets + PAGE * DIM, value_low, stored)
    tl.store(targets + PAGE * DIM + HALF, value_high, stored)


@triton.jit
def _rotated(halves, pairs, cos, sin, norms, first, eps, HALF: tl.constexpr, NORMED: tl.constexpr):
    low, high = halves[0].to(tl.float32), halves[1].to(tl.float32)
    if NORMED:
        scale = tl.rsqrt(tl.sum(low * low + high * high, 1) / (2 * HALF) + eps)[:, None]
        low *= scale * tl.load(norms + first + pairs, pairs < HALF, 0.0).to(tl.float32)
        high *= scale * tl.load(norms + first + HALF + pairs, pairs < HALF, 0.0).to(tl.float32)
    return low * cos - high * sin, high * cos + low * sin
