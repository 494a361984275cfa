"""Linear layers over packed weights, with the bias, the gate or the residual applied in place.

Weights are packed in panels of 16 outputs, each laid out as [input][16], so that the inner loop
reads memory in order. In a gated layer, panels of the gate and of `up` alternate. An item is one
tile of rows times one group of panels.
"""

from typing import NamedTuple

from engine_core.ops.cpu.jit import Floats, Halves, Ints, inline, job_reader, task
from engine_core.ops.cpu.products import (
    BLOCK_INPUTS,
    GROUP_COLUMNS,
    GROUP_PANELS,
    multiply_fp16,
    multiply_int8,
    multiply_int16,
)
from engine_core.ops.cpu.simd import (
    LANES,
    LOG2_E,
    Vector,
    exp2,
    load,
    maximum,
    minimum,
    scratch,
    splat,
    store,
)
from engine_core.ops.cpu.tile import TILE_ROWS

FP16, INT16, INT8, QUANTIZED = range(4)  # Weights are held as one of these kinds.


class LinearJob(NamedTuple):
    x: Floats  # For integer weights, this holds pairs of 16-bit integers.
    out: Floats
    rows: int
    add: bool
    weights: Halves
    kind: int
    bias: Floats
    has_bias: bool
    gated: bool
    slope: float  # These three are the `Activation` of a gated layer.
    cubic: float
    limit: float
    depth: int  # A panel has this many rows.
    outputs: int
    x_scales: Floats  # This and the next are for integer weights only.
    column_scales: Floats
    group_scales: Halves  # The rest are for a quantized checkpoint only.
    zeros: Halves
    group_inputs: int
    input_groups: int


read_job = job_reader(LinearJob)
tile_of_sums = scratch(TILE_ROWS * GROUP_COLUMNS)


@inline
def _activate(job: LinearJob, gate: Vector, up: Vector) -> Vector:
    if job.limit:
        gate = minimum(splat(job.limit), gate)
        up = minimum(splat(job.limit), maximum(splat(-job.limit), up)) + splat(1.0)
    logit = gate * (splat(job.slope) + splat(job.cubic) * gate * gate)
    return gate / (splat(1.0) + exp2(maximum(logit, splat(-80.0)) * splat(-LOG2_E))) * up


@inline
def finish_row(job: LinearJob, sums: Floats, row: int, group: int) -> None:
    if job.kind != FP16:
        scales = job.column_scales + group * GROUP_COLUMNS
        for i in range(0, GROUP_COLUMNS, LANES):
            store(sums + i, load(sums + i) * load(scales + i))
    if job.has_bias:
        for i in range(0, GROUP_COLUMNS, LANES):
            store(sums + i, load(sums + i) + load(job.bias + (group * GROUP_COLUMNS + i)))
    width = GROUP_COLUMNS
    if job.gated:
        width = GROUP_COLUMNS // 2
        for i in range(0, GROUP_COLUMNS // 2, LANES):
            store(sums + i, _activate(job, load(sums + 2 * i), load(sums + (2 * i + LANES))))

    out = job.out + (row * job.outputs + group * width)
    count = min(width, job.outputs - group * width)
    whole = count - count % LANES
    for i in range(0, whole, LANES):
        store(out + i, load(out + i) + load(sums + i) if job.add else load(sums + i))
    for i in range(whole, count):
        out[i] = out[i] + sums[i] if job.add else sums[i]


@inline
def tile_rows(job: LinearJob, item: int) -> tuple[int, int, int, int, int]:
    """Returns an item's group and tile, the number of tiles, and its first row and its rows."""
    tiles = (job.rows + TILE_ROWS - 1) // TILE_ROWS
    group, tile = divmod(item, tiles)
    row = job.rows * tile // tiles  # Tiles are of even size, as a thin one is slow.
    return group, tile, tiles, row, job.rows * (tile + 1) // tiles - row


@task
def linear_task(address: Ints, item: int) -> None:
    job = read_job(address)
    group, tile, tiles, row, rows = tile_rows(job, item)
    depth, width = job.depth, 2 * LANES if job.kind == INT16 else LANES
    x, sums = job.x + row * depth, tile_of_sums()
    weights = job.weights + group * GROUP_PANELS * depth * width
    # Each tile of rows prefetches its share of the next group.
    ahead = weights + (GROUP_PANELS * depth * width + tile * depth * width // tiles)
    ahead_step = (width + tiles - 1) // tiles
    if job.kind == FP16:
        multiply_fp16(x, rows, depth, weights, sums, ahead, ahead_step)
    else:
        for i in range(0, TILE_ROWS * GROUP_COLUMNS, LANES):
            store(sums + i, splat(0.0))
        scales = job.x_scales + row * ((2 * depth + BLOCK_INPUTS - 1) // BLOCK_INPUTS)
        if job.kind == INT16:
            multiply_int16(x, rows, depth, weights, sums, ahead, ahead_step, scales)
        else:
            multiply_int8(x, rows, depth, weights, sums, ahead, ahead_step, scales)
    for i in range(rows):
        finish_row(job, sums + i * GROUP_COLUMNS, row + i, group)
