"""Linear layers over int8 weights, which have a scale for each output.

Each row of inputs is first rounded to 16-bit integers, with a scale of its own. Eight bits would
be no faster on AVX2, and lose too much beside a model's few very large activations.
"""

from typing import NamedTuple

import torch

from engine_core.ops.cpu.jit import Floats, Halves, Ints, inline, job_reader, task
from engine_core.ops.cpu.jobs import Job
from engine_core.ops.cpu.linear import (
    LinearJob,
    finish_row,
    locate_tile,
    read_linear_job,
    tile_of_sums,
)
from engine_core.ops.cpu.products import GROUP_COLUMNS, multiply_integers
from engine_core.ops.cpu.rowwise import ROWS_PER_ITEM
from engine_core.ops.cpu.simd import (
    LANES,
    Vector,
    largest,
    load,
    magnitude,
    maximum,
    scratch,
    splat,
    store,
    store_rounded,
    total,
)

LARGEST_INPUT = 32767
LARGEST_ROW_SUM = 16_000_000  # of magnitudes, so that no weights can overflow a 32-bit sum
LEAST_SCALE = 1e-30


class RoundingJob(NamedTuple):
    x: Floats
    rounded: Halves
    scales: Floats
    rows: int
    columns: int
    padded_columns: int  # of `rounded`: whole vectors


class Int8Layers:
    def __init__(self) -> None:
        # Each is twice the last or more. None is freed, since recorded jobs may point into it.
        self._scratch = [torch.empty(0, dtype=torch.float32)]

    def jobs(self, layer: LinearJob, inputs: int, items: int) -> tuple[Job, Job]:
        """The two jobs that stand for one of `linear_task`."""
        rows, size = layer.rows, layer.rows * (layer.depth + 1)
        if size > len(self._scratch[-1]):
            self._scratch.append(torch.empty(2 * size, dtype=torch.float32))
        rounded = self._scratch[-1].data_ptr()
        scales = rounded + 4 * rows * layer.depth
        rounding = RoundingJob(layer.x, rounded, scales, rows, inputs, 2 * layer.depth)
        return (
            Job(rounding_task, rounding, -(-rows // ROWS_PER_ITEM)),
            Job(int8_linear_task, layer._replace(x=rounded, row_scales=scales), items),
        )


_read_job = job_reader(RoundingJob)
_vector = scratch(LANES)


@inline
def _padded_load(row: Floats, first: int, columns: int) -> Vector:
    if first + LANES <= columns:
        return load(row + first)
    last = _vector()
    for i in range(LANES):
        last[i] = row[first + i] if first + i < columns else 0.0
    return load(last)


@task
def rounding_task(address: Ints, item: int) -> None:
    job = _read_job(address)
    for row in range(item * ROWS_PER_ITEM, min((item + 1) * ROWS_PER_ITEM, job.rows)):
        x, rounded = job.x + row * job.columns, job.rounded + row * job.padded_columns
        peaks = sums = splat(0.0)
        for i in range(0, job.columns, LANES):
            sizes = magnitude(_padded_load(x, i, job.columns))
            peaks, sums = maximum(sizes, peaks), sums + sizes
        scale = total(sums) / LARGEST_ROW_SUM + LEAST_SCALE  # NaN passes on to the outputs
        if scale < largest(peaks) / LARGEST_INPUT:
            scale = largest(peaks) / LARGEST_INPUT
        job.scales[row] = scale
        for i in range(0, job.columns, LANES):
            store_rounded(rounded + i, _padded_load(x, i, job.columns) * splat(1.0 / scale))


@task
def int8_linear_task(address: Ints, item: int) -> None:
    job = read_linear_job(address)
    group, row, rows, weights, ahead, ahead_step = locate_tile(job, item)
    sums = tile_of_sums()
    multiply_integers(job.x + row * job.depth, rows, job.depth, weights, sums, ahead, ahead_step)
    column_scales = job.column_scales + group * GROUP_COLUMNS
    for i in range(rows):
        own, row_scale = sums + i * GROUP_COLUMNS, splat(job.row_scales[row + i])
        for column in range(0, GROUP_COLUMNS, LANES):
            store(own + column, load(own + column) * load(column_scales + column) * row_scale)
        finish_row(job, own, row + i, group)
