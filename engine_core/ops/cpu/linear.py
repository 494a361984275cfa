"""Linear layers over packed weights, with the bias, the gate or the residual applied in place.

Weights are packed in panels of 16 outputs, each laid out as [input][16], so that the inner loop
reads memory in order. In a gated layer, panels of the gate and of `up` alternate. An item is one
tile of rows times one group of panels.
"""

from typing import NamedTuple

from engine_core.ops.cpu.jit import Floats, Halves, Ints, inline, job_reader, task
from engine_core.ops.cpu.products import GROUP_COLUMNS, multiply_floats
from engine_core.ops.cpu.simd import (
    LANES,
    LOG2_E,
    Vector,
    exp2,
    load,
    maximum,
    scratch,
    splat,
    store,
)
from engine_core.ops.cpu.tile import TILE_ROWS


class LinearJob(NamedTuple):
    x: Floats
    out: Floats
    rows: int
    add: bool
    weights: Halves
    bias: Floats
    has_bias: bool
    gated: bool
    depth: int  # of a panel
    outputs: int
    row_scales: Floats  # these two are for int8 weights only
    column_scales: Floats


read_linear_job = job_reader(LinearJob)
tile_of_sums = scratch(TILE_ROWS * GROUP_COLUMNS)


@inline
def _silu(x: Vector) -> Vector:
    return x / (splat(1.0) + exp2(maximum(x, splat(-80.0)) * splat(-LOG2_E)))


@inline
def finish_row(job: LinearJob, sums: Floats, row: int, group: int) -> None:
    if job.has_bias:
        for i in range(0, GROUP_COLUMNS, LANES):
            store(sums + i, load(sums + i) + load(job.bias + (group * GROUP_COLUMNS + i)))
    width = GROUP_COLUMNS
    if job.gated:
        width = GROUP_COLUMNS // 2
        for i in range(0, GROUP_COLUMNS // 2, LANES):
            store(sums + i, _silu(load(sums + 2 * i)) * load(sums + (2 * i + LANES)))

    out = job.out + (row * job.outputs + group * width)
    count = min(width, job.outputs - group * width)
    whole = count - count % LANES
    for i in range(0, whole, LANES):
        store(out + i, load(out + i) + load(sums + i) if job.add else load(sums + i))
    for i in range(whole, count):
        out[i] = out[i] + sums[i] if job.add else sums[i]


@inline
def locate_tile(job: LinearJob, item: int) -> tuple[int, int, int, Halves, Halves, int]:
    """An item's group, first row, rows and weights, and its share of the next group to prefetch."""
    tiles = (job.rows + TILE_ROWS - 1) // TILE_ROWS
    group, tile = divmod(item, tiles)
    row = job.rows * tile // tiles  # even tiles, as a thin one is slow
    rows = job.rows * (tile + 1) // tiles - row
    weights = job.weights + group * GROUP_COLUMNS * job.depth
    ahead = weights + (GROUP_COLUMNS * job.depth + tile * LANES * job.depth // tiles)
    return group, row, rows, weights, ahead, (LANES + tiles - 1) // tiles


@task
def linear_task(address: Ints, item: int) -> None:
    job = read_linear_job(address)
    group, row, rows, weights, ahead, ahead_step = locate_tile(job, item)
    sums = tile_of_sums()
    multiply_floats(job.x + row * job.depth, rows, job.depth, weights, sums, ahead, ahead_step)
    for i in range(rows):
        finish_row(job, sums + i * GROUP_COLUMNS, row + i, group)
