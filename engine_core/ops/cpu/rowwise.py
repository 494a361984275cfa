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


class StoreJob(NamedTuple):
    qkv: Floats
    head_norms: Floats
    has_head_norms: bool
    layer: Halves  # This points to the layer's keys for the first head of the first page.
    rows: int
    slots: Ints  # For each row and cache group, this has page * PAGE_TOKENS + its place there.
    rotations: Floats  # Each row has head_dim / 2 cosines, and then as many sines.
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
def _normalize(x: Floats, weight: Floats, out: Floats, count: int, eps: float) -> None:
    whole = count - count % LANES
    squares = splat(0.0)
    for i in range(0, whole, LANES):
        squares = multiply_add(load(x + i), load(x + i), squares)
    sum_of_squares = total(squares)
    for i in range(whole, count):
        sum_of_squares += x[i] * x[i]
    scale = 1.0 / math.sqrt(sum_of_squares / count + eps)
    for i in range(0, whole, LANES):
        store(out + i, load(x + i) * splat(scale) * load(weight + i))
    for i in range(whole, count):
        out[i] = x[i] * scale * weight[i]


@task
def norm_task(address: Ints, item: int) -> None:
    job = _read_norm_job(address)
    for row in range(item * ROWS_PER_ITEM, min((item + 1) * ROWS_PER_ITEM, job.rows)):
        offset = row * job.columns
        _normalize(job.x + offset, job.weight, job.out + offset, job.columns, job.eps)


@inline
def _rotate(head: Floats, rotation: Floats, half: int) -> None:
    for i in range(half):
        first, second = head[i], head[half + i]
        cos, sin = rotation[i], rotation[half + i]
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
        for head in range(job.heads + job.kv_heads):
            vector = queries + head * dim
            if job.has_head_norms:
                weight = job.head_norms + (0 if head < job.heads else dim)
                _normalize(vector, weight, vector, dim, job.eps)
            _rotate(vector, job.rotations + row * dim, dim // 2)

        keys = queries + job.heads * dim
        values = keys + job.kv_heads * dim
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
