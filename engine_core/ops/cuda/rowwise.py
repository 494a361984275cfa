"""The kernels that work on one row at a time. They compute in fp32 and round once."""

import triton
import triton.language as tl
from torch import Tensor

from engine_core.batch import PAGE_TOKENS
from engine_core.config.activation import Activation
from engine_core.ops.cuda.tuning import Tuning, await_previous
from engine_core.ops.rope import Rotations

PAGE = tl.constexpr(PAGE_TOKENS)
NO_TABLE = -1  # This marks a row that only pads a graph's batch, and so stores no KV.
GATE_COLUMNS = 1024


def rms_norm(
    x: Tensor, weight: Tensor, out: Tensor, eps: float, kept: float, tuning: Tuning
) -> None:
    rows, columns = x.shape
    block = triton.next_power_of_2(columns)
    warps = 8 if block > 2048 else 4
    _rms_norm[(rows,)](
        x, weight, out, eps, kept, columns, block, bool(kept), num_warps=warps, **tuning.launch
    )


def activate(gate_up: Tensor, out: Tensor, activation: Activation, tuning: Tuning) -> None:
    rows, columns = out.shape
    grid = rows, triton.cdiv(columns, GATE_COLUMNS)
    _activate[grid](gate_up, out, columns, GATE_COLUMNS, tuple(activation), **tuning.launch)


def locate(
    positions: Tensor, tables: Tensor, page_tables: Tensor, rope: Rotations
) -> tuple[Tensor, Tensor]:
    """Returns each row's slot in each cache group, and what `rope.at` gives for its position."""
    groups = page_tables.shape[2]
    slots = positions.new_empty(len(positions), groups)
    rotations = rope.frequencies.new_empty(len(positions), rope.width)
    _locate[(len(positions),)](
        positions,
        tables,
        page_tables,
        rope.frequencies,
        rope.magnitudes,
        slots,
        rotations,
        page_tables.stride(0),
        groups,
        rope.angles,
        triton.next_power_of_2(max(rope.angles, 1)),
        rope.width,
        rope.growth,
        num_warps=1,
    )
    return slots, rotations


def rotate_and_store(
    qkv: Tensor,
    slots: Tensor,
    group: int,
    rotations: Tensor,
    rope: Rotations,
    index: int,
    layer: Tensor,
    kv_heads: int,
    head_norms: Tensor | None,
    norms_values: bool,
    eps: float,
    tuning: Tuning,
) -> None:
    """Does `Ops.rotate_and_store` for layer `index`, whose `KvPool.layer_pages` are `layer`."""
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
        NORMS_VALUES=norms_values,
        ROTATION=tuple(rope.of_layer[index]),
        ANGLES=rope.angles,
        WIDTH=rope.width,
        **tuning.launch,
    )


@triton.jit
def _rms_norm(
    x, weight, out, eps, kept, COLUMNS: tl.constexpr, BLOCK: tl.constexpr, ADD: tl.constexpr
):
    columns = tl.arange(0, BLOCK)
    inside = columns < COLUMNS
    weights = tl.load(weight + columns, inside, 0.0).to(tl.float32)
    await_previous()
    places = tl.program_id(0).to(tl.int64) * COLUMNS + columns
    values = tl.load(x + places, inside, 0.0).to(tl.float32)
    scale = tl.rsqrt(tl.sum(values * values, 0) / COLUMNS + eps)
    normed = values * scale * weights
    if ADD:
        normed += kept * tl.load(out + places, inside, 0.0).to(tl.float32)
    tl.store(out + places, normed, inside)


@triton.jit
def _activate(gate_up, out, COLUMNS: tl.constexpr, BLOCK: tl.constexpr, ACTIVATION: tl.constexpr):
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside = columns < COLUMNS
    gates = gate_up + row * 2 * COLUMNS + columns
    await_previous()
    gate = tl.load(gates, inside, 0.0).to(tl.float32)
    up = tl.load(gates + COLUMNS, inside, 0.0).to(tl.float32)
    tl.store(out + row * COLUMNS + columns, gated_activation(gate, up, ACTIVATION), inside)


@triton.jit
def gated_activation(gate, up, ACTIVATION: tl.constexpr):
    """Computes an `Activation`, which is given as a plain tuple."""
    LIMIT: tl.constexpr = ACTIVATION[2]
    if LIMIT > 0:
        gate, up = tl.minimum(gate, LIMIT), tl.clamp(up, -LIMIT, LIMIT) + 1
    logit = gate * ACTIVATION[0]
    if ACTIVATION[1] > 0:
        logit += ACTIVATION[1] * gate * gate * gate
    return gate * tl.sigmoid(logit) * up


@triton.jit(do_not_specialize=["table_stride"])
def _locate(
    positions,
    tables,
    page_tables,
    frequencies,
    magnitudes,
    slots,
    rotations,
    table_stride,
    GROUPS: tl.constexpr,
    ANGLES: tl.constexpr,
    ANGLES_BLOCK: tl.constexpr,
    WIDTH: tl.constexpr,
    GROWTH: tl.constexpr,
):
    row = tl.program_id(0)
    position, table = tl.load(positions + row), tl.load(tables + row).to(tl.int64)
    cells = page_tables + table * table_stride + position // PAGE * GROUPS
    for group in tl.static_range(GROUPS):
        page = tl.load(cells + group, table >= 0, -1)
        tl.store(slots + row * GROUPS + group, page * PAGE + position % PAGE)
    pairs = tl.arange(0, ANGLES_BLOCK)
    inside, cosines = pairs < ANGLES, rotations + row * WIDTH + pairs
    angles = position.to(tl.float32) * tl.load(frequencies + pairs, inside, 0.0)
    magnitude = tl.load(magnitudes + pairs, inside, 0.0)
    tl.store(cosines, tl.cos(angles) * magnitude, inside)
    tl.store(cosines + ANGLES, tl.sin(angles) * magnitude, inside)
    if GROWTH is not None:
        growth = 1 + GROWTH[0] * tl.log((1 + position // GROWTH[1]).to(tl.float32))
        tl.store(rotations + row * WIDTH + 2 * ANGLES, growth)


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
    NORMS_VALUES: tl.constexpr,
    ROTATION: tl.constexpr,
    ANGLES: tl.constexpr,
    WIDTH: tl.constexpr,
):
    HALF: tl.constexpr = DIM // 2
    row, pairs = tl.program_id(0).to(tl.int64), tl.arange(0, HALF_BLOCK)[None, :]
    # `_locate` lets no kernel start before it has ended, so its results may be read at once.
    slot = tl.load(slots + row * GROUPS + group)
    TURNED: tl.constexpr = ROTATION[1]
    cosines = rotations + row * WIDTH + ROTATION[0] + pairs
    cos, sin = tl.load(cosines, pairs < TURNED, 1.0), tl.load(cosines + ANGLES, pairs < TURNED, 0.0)
    query_scale = ROTATION[2]
    if WIDTH > 2 * ANGLES:
        query_scale *= tl.load(rotations + row * WIDTH + 2 * ANGLES)
    lows, highs = pairs, pairs + HALF
    if TURNED < HALF:  # The values that do not turn are paired too, with an angle of 0.
        lows = tl.where(pairs < TURNED, pairs, pairs + TURNED)
        highs = tl.where(pairs < TURNED, pairs + TURNED, pairs + HALF)
    await_previous()
    start = qkv + row * ((HEADS + 2 * KV_HEADS) * DIM)

    # Every load comes before the first store, so that their latencies overlap.
    heads, kv_heads = tl.arange(0, HEADS_BLOCK)[:, None], tl.arange(0, KV_BLOCK)[:, None]
    inside = (heads < HEADS) & (pairs < HALF)
    stored = (kv_heads < KV_HEADS) & (pairs < HALF) & (slot >= 0)
    queries, keys = start + heads * DIM, start + (HEADS + kv_heads) * DIM
    values = keys + KV_HEADS * DIM + pairs
    value = tl.load(values, stored, 0.0), tl.load(values + HALF, stored, 0.0)
    key = tl.load(keys + lows, stored, 0.0), tl.load(keys + highs, stored, 0.0)
    query = tl.load(queries + lows, inside, 0.0), tl.load(queries + highs, inside, 0.0)

    if NORMED:
        query = _weighted(_normed(query, eps, DIM), head_norms, lows, highs, pairs < HALF)
        key = _weighted(_normed(key, eps, DIM), head_norms + DIM, lows, highs, pairs < HALF)
    if NORMS_VALUES:
        value = _normed(value, eps, DIM)
    low, high = _rotated(query, cos * query_scale, sin * query_scale)
    tl.debug_barrier()  # Several warps load a small tile, and Q is about to be overwritten.
    tl.store(queries + lows, low, inside)
    tl.store(queries + highs, high, inside)
    low, high = _rotated(key, cos, sin)
    token = layer + (slot // PAGE).to(tl.int64) * page_stride + (slot % PAGE) * DIM
    targets = token + kv_heads * head_stride
    tl.store(targets + lows, low, stored)
    tl.store(targets + highs, high, stored)
    tl.store(targets + PAGE * DIM + pairs, value[0], stored)
    tl.store(targets + PAGE * DIM + HALF + pairs, value[1], stored)


@triton.jit
def _normed(halves, eps, DIM: tl.constexpr):
    low, high = halves[0].to(tl.float32), halves[1].to(tl.float32)
    scale = tl.rsqrt(tl.sum(low * low + high * high, 1) / DIM + eps)[:, None]
    return low * scale, high * scale


@triton.jit
def _weighted(halves, weights, lows, highs, inside):
    low, high = tl.load(weights + lows, inside, 0.0), tl.load(weights + highs, inside, 0.0)
    return halves[0] * low.to(tl.float32), halves[1] * high.to(tl.float32)


@triton.jit
def _rotated(halves, cos, sin):
    low, high = halves[0].to(tl.float32), halves[1].to(tl.float32)
    return low * cos - high * sin, high * cos + low * sin
