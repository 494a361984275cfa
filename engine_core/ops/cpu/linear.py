"""Linear layers over packed fp16 weights, with the bias, the gate or the residual applied in place.

Weights are packed in panels of 16 outputs, each laid out as [input][16], so that the inner loop
reads memory in order. In a gated layer, panels of the gate and of `up` alternate.
"""

from typing import NamedTuple

from engine_core.ops.cpu.jit import Floats, Halves, Ints, inline, job_reader, task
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
from engine_core.ops.cpu.tile import TILE_ROWS, multiply

GROUP_PANELS = 4  # a group of panels stays in the cache while every row passes over it
GROUP_COLUMNS = GROUP_PANELS * LANES


class LinearJob(NamedTuple):
    x: Floats
    out: Floats
    rows: int
    add: bool
    groups_per_item: int
    weights: Halves
    bias: Floats
    has_bias: bool
    gated: bool
    inputs: int
    outputs: int
    groups: int


_read_job = job_reader(LinearJob)
_tile_of_sums = scratch(TILE_ROWS * GROUP_COLUMNS)


@inline
def _silu(x: Vector) -> Vector:
    return x / (splat(1.0) + exp2(maximum(x, splat(-80.0)) * splat(-LOG2_E)))


@inline
def _finish_row(job: LinearJob, sums: Floats, row: int, group: int) -> None:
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


@task
def linear_task(address: Ints, item: int) -> None:
    job = _read_job(address)
    sums = _tile_of_sums()
    depth = job.inputs
    group_size = GROUP_COLUMNS * depth
    tiles = (job.rows + TILE_ROWS - 1) // TILE_ROWS
    # Each tile of rows prefetches its share of the next group.
    ahead_step = (LANES + tiles - 1) // tiles
    first_group = item * job.groups_per_item
    for group in range(first_group, min(first_group + job.groups_per_item, job.groups)):
        weights = job.weights + group * group_size
        row = 0
        for tile in range(tiles):
            rows = (job.rows - row) // (tiles - tile)  # even tiles, as a thin one is slow
            ahead = weights + (group_size + tile * depth * ahead_step)
            multiply(
                rows, GROUP_PANELS, depth,
                job.x + row * depth, depth,
                weights, LANES, LANES * depth,
                sums, GROUP_COLUMNS, False,
                ahead, ahead_step,
            )  # fmt: skip
            for i in range(rows):
                _finish_row(job, sums + i * GROUP_COLUMNS, row + i, group)
            row += rows
