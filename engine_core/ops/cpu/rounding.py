"""Rounds a linear layer's inputs to 16-bit integers, with a scale for each block of each row.

Eight bits would be no faster on AVX2, and lose too much beside a model's few huge activations.
"""

import math
from typing import NamedTuple

from engine_core.ops.cpu.jit import Floats, Halves, Ints, inline, job_reader, task
from engine_core.ops.cpu.products import BLOCK_INPUTS
from engine_core.ops.cpu.rowwise import ROWS_PER_ITEM
from engine_core.ops.cpu.simd import (
    LANES,
    Vector,
    largest,
    load,
    magnitude,
    maximum,
    multiply_add,
    scratch,
    splat,
    store_rounded,
    total,
)

LARGEST_INT16 = 32767
# A block's sum is at most its inputs' Euclidean length times its weights'. With the first up to
# this, and the second up to `LARGEST_INT16`, it fits 32 bits.
LONGEST_BLOCK = 65000
LEAST_SCALE = 1e-20  # The squares of smaller values would be lost.


class RoundingJob(NamedTuple):
    x: Floats
    rounded: Halves
    scales: Floats  # [row][block]
    rows: int
    columns: int
    padded_columns: int  # A row of `rounded` is padded to whole vectors.


_read_job = job_reader(RoundingJob)
_vector = scratch(LANES)


@inline
def _padded_load(values: Floats, first: int, count: int) -> Vector:
    if first + LANES <= count:
        return load(values + first)
    last = _vector()
    for i in range(LANES):
        last[i] = values[first + i] if first + i < count else 0.0
    return load(last)


@inline
def _round_block(x: Floats, count: int, rounded: Halves) -> float:
    peaks = squares = splat(0.0)
    for i in range(0, count, LANES):
        values = _padded_load(x, i, count)
        peaks, squares = maximum(magnitude(values), peaks), multiply_add(values, values, squares)
    scale = math.sqrt(total(squares)) / LONGEST_BLOCK + LEAST_SCALE  # NaN goes on to the outputs
    if scale < largest(peaks) / LARGEST_INT16:
        scale = largest(peaks) / LARGEST_INT16
    for i in range(0, count, LANES):
        store_rounded(rounded + i, _padded_load(x, i, count) * splat(1.0 / scale))
    return scale


@task
def rounding_task(address: Ints, item: int) -> None:
    job = _read_job(address)
    blocks = (job.columns + BLOCK_INPUTS - 1) // BLOCK_INPUTS
    for row in range(item * ROWS_PER_ITEM, min((item + 1) * ROWS_PER_ITEM, job.rows)):
        x, rounded = job.x + row * job.columns, job.rounded + row * job.padded_columns
        for block in range(blocks):
            first = block * BLOCK_INPUTS
            count = min(BLOCK_INPUTS, job.columns - first)
            job.scales[row * blocks + block] = _round_block(x + first, count, rounded + first)
