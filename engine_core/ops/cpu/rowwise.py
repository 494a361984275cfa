"""Kernels that treat each row by itself: RMS norm, and RoPE with the store to the KV pool."""

import math
from typing import NamedTuple

from engine_core.batch import PAGE_TOKENS
from engine_core.ops.cpu.jit import Floats, Halves, Ints, inline, job_reader, task
from engine_core.ops.cpu.simd import LANES, load, multiply_add, splat, store, store_halves, total

ROWS_PER_ITEM = 4
FP16_MAX = 65504.0


class NormJob(NamedTuple):
    x: Floats
    weight: Floats
    out: Floats
    rows: int
    columns: int
    eps: float
    kept: float


class StoreJob(NamedTuple):
    qkv: Floats
    head_norms: Floats
    has_head_norms: bool
    layer: Halves  # This points to the layer's keys for the first head of the first page.
    rows: int
    slots: Ints  # For each row and cache group, this has page * PAGE_TOKENS + its place there.
    rotations: Floats  # Each row has `angles` cosines, as many sines, and any growth of queries.
    angles: int
    queries_grow: bool
    first_angle: int  # These three are the layer's `LayerRotation`.
    pairs: int
    query_scale: float
    norms_values: bool
    overflowed: Ints  # A row's entry is set to 1 if its KV does not fit fp16.
    eps: float
    heads: int
    kv_heads: int  # This is 0 in a layer that stores no KV.
    head_dim: int
    page_stride: int
    head_stride: int
    group: int
    groups: int
    kv_scales: Floats


_read_norm_job = job_reader(NormJob)
_read_store_job = job_reader(StoreJob)


@inline
def _inverse_rms(x: Floats, count: int, eps: float) -> float:
    whole = count - count % LANES
    squares = splat(0.0)
    for i in range(0, whole, LANES):
        squares = multiply_add(load(x + i), load(x + i), squares)
    sum_of_squares = total(squares)
    for i in range(whole, count):
        sum_of_squares += x[i] * x[i]
    return 1.0 / math.sqrt(sum_of_squares / count + eps)


@inline
def _normalize(x: Floats, weight: Floats, out: Floats, count: int, eps: float, kept: float) -> None:
    whole, scale = count - count % LANES, _inverse_rms(x, count, eps)
    for i in range(0, whole, LANES):
        normed = load(x + i) * splat(scale) * load(weight + i)
        store(out + i, multiply_add(load(out + i), splat(kept), normed) if kept else normed)
    for i in range(whole, count):
        out[i] = x[i] * scale * weight[i] + (out[i] * kept if kept else 0.0)


@inline
def _scale(values: Floats, count: int, scale: float) -> None:
    for i in range(0, count, LANES):
        store(values + i, load(values + i) * splat(scale))


@task
def norm_task(address: Ints, item: int) -> None:
    job = _read_norm_job(address)
    for row in range(item * ROWS_PER_ITEM, min((item + 1) * ROWS_PER_ITEM, job.rows)):
        offset = row * job.columns
        _normalize(job.x + offset, job.weight, job.out + offset, job.columns, job.eps, job.kept)


@inline
def _rotate(head: Floats, cosines: Floats, sines: Floats, half: int) -> None:
    for i in range(half):
        first, second = head[i], head[half + i]
        cos, sin = cosines[i], sines[i]
        head[i] = first * cos - second * sin
        head[half + i] = second * cos + first * sin


@inline
def _fits_fp16(values: Floats, count: int, scale: float) -> bool:
    fits = True
    for i in range(count):
        fits &= abs(values[i] * scale) <= FP16_MAX  # This is false for NaN too.
    return fits


@task
def store_task(address: Ints, item: int) -> None:
    job = _read_store_job(address)
    dim = job.head_dim
    for row in range(item * ROWS_PER_ITEM, min((item + 1) * ROWS_PER_ITEM, job.rows)):
        queries = job.qkv + row * (job.heads + 2 * job.kv_heads) * dim
        rotations = job.rotations + row * (2 * job.angles + job.queries_grow)
        cosines = rotations + job.first_angle
        for head in range(job.heads + job.kv_heads):
            vector = queries + head * dim
            if job.has_head_norms:
                weight = job.head_norms + (0 if head < job.heads else dim)
                _normalize(vector, weight, vector, dim, job.eps, 0.0)
            _rotate(vector, cosines, cosines + job.angles, job.pairs)
        scale = job.query_scale * (rotations[2 * job.angles] if job.queries_grow else 1.0)
        if scale != 1:
            _scale(queries, job.heads * dim, scale)

        keys = queries + job.heads * dim
        values = keys + job.kv_heads * dim
        for head in range(job.kv_heads if job.norms_values else 0):
            _scale(values + head * dim, dim, _inverse_rms(values + head * dim, dim, job.eps))
        count, key_scale, value_scale = job.kv_heads * dim, job.kv_scales[0], job.kv_scales[1]
        if not (_fits_fp16(keys, count, key_scale) and _fits_fp16(values, count, value_scale)):
            job.overflowed[row] = 1
        page, place = divmod(job.slots[row * job.groups + job.group], PAGE_TOKENS)
        for head in range(job.kv_heads):
            key_tile = job.layer + (page * job.page_stride + head * job.head_stride)
            value_tile = key_tile + PAGE_TOKENS * dim
            for i in range(0, dim, LANES):
                key = load(keys + (head * dim + i)) * splat(key_scale)
                value = load(values + (head * dim + i)) * splat(value_scale)
                store_halves(key_tile + (i * PAGE_TOKENS + place), PAGE_TOKENS, key)
                store_halves(value_tile + (place * dim + i), 1, value)
