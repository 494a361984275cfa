"""Causal attention straight over the pool's pages, for prefill and decode alike.

A page's keys are stored as [head_dim][16], which is one panel of a matrix product, and its values
as [16][head_dim]. The queries that share a KV head are the rows of both products. The softmax runs
over blocks at fixed positions, so that a query's result does not depend on how it was batched.
"""

import math
from typing import NamedTuple

from engine_core.batch import PAGE_TOKENS
from engine_core.model_config import MAX_HEAD_DIM
from engine_core.ops.cpu.jit import Floats, Halves, Ints, inline, job_reader, task
from engine_core.ops.cpu.simd import (
    LANES,
    LOG2_E,
    exp2,
    largest,
    load,
    maximum,
    scratch,
    splat,
    store,
    total,
)
from engine_core.ops.cpu.tile import TILE_ROWS, multiply

ITEM_QUERIES = 4 * TILE_ROWS
BLOCK_PAGES = 4
BLOCK_TOKENS = BLOCK_PAGES * PAGE_TOKENS
LOWEST = -1e30  # finite, so that subtracting it from itself gives 0


class AttentionJob(NamedTuple):
    qkv: Floats
    out: Floats
    layer: Halves  # this layer's keys for the first head of the first page
    window: int
    page_tables: Ints
    runs: Ints  # `Run`s
    items: int  # one for each run and KV head
    heads: int
    kv_heads: int
    head_dim: int
    page_stride: int
    head_stride: int


class Run(NamedTuple):
    """Up to `ITEM_QUERIES` queries of a segment, counted by token and then by head of the group."""

    row: int  # of the segment's first token
    start: int  # that token's position
    page_table: int  # where the sequence's pages begin in `page_tables`
    first_query: int
    queries: int


RUN_WORDS = len(Run._fields)

_read_job = job_reader(AttentionJob)
_read_run = job_reader(Run)
_head_for_each_query = scratch(ITEM_QUERIES * MAX_HEAD_DIM)
_block_for_each_query = scratch(ITEM_QUERIES * BLOCK_TOKENS)
_vector_for_each_query = scratch(ITEM_QUERIES * LANES)


@inline
def _locate(job: AttentionJob, item: int) -> tuple[Run, Halves, int, int]:
    """An item's run, its head's keys in page 0, and the range of positions that it sees."""
    run = _read_run(job.runs + item // job.kv_heads * RUN_WORDS)
    group = job.heads // job.kv_heads
    first = max(run.start + run.first_query // group + 1 - job.window, 0)
    end = run.start + (run.first_query + run.queries - 1) // group + 1
    return run, job.layer + item % job.kv_heads * job.head_stride, first, end


@inline
def _keys(job: AttentionJob, run: Run, head: Halves, position: int) -> Halves:
    return head + job.page_tables[run.page_table + position // PAGE_TOKENS] * job.page_stride


@inline
def _softmax_block(
    scores: Floats, count: int, peak: Floats, mass: Floats, mixed: Floats, dim: int
) -> None:
    """Turns one query's scores into weights, and rescales its sums if the peak has risen."""
    highest = load(peak)
    for i in range(0, count, LANES):
        highest = maximum(load(scores + i), highest)
    top = largest(highest)
    sums = load(mass)
    if top > peak[0]:
        shrink = exp2(load(peak) - splat(top))
        store(peak, splat(top))
        sums = sums * shrink
        for i in range(0, dim, LANES):
            store(mixed + i, load(mixed + i) * shrink)
    for i in range(0, count, LANES):
        weights = exp2(load(scores + i) - splat(top))
        store(scores + i, weights)
        sums = sums + weights
    store(mass, sums)


@task
def attention_task(address: Ints, item: int) -> None:
    job = _read_job(address)
    run, head, first, end = _locate(job, item)
    next_run, next_head, next_first, next_end = _locate(job, min(item + 1, job.items - 1))
    dim, group = job.head_dim, job.heads // job.kv_heads
    first_head = item % job.kv_heads * group
    tiles = (run.queries + TILE_ROWS - 1) // TILE_ROWS
    tile_size = PAGE_TOKENS * dim
    ahead_step = (LANES + tiles - 1) // tiles

    queries, mixed, scores = _head_for_each_query(), _head_for_each_query(), _block_for_each_query()
    peaks, masses = _vector_for_each_query(), _vector_for_each_query()
    scale = splat(LOG2_E / math.sqrt(dim))
    for query in range(run.queries):
        token, member = divmod(run.first_query + query, group)
        row = job.qkv + (run.row + token) * (job.heads + 2 * job.kv_heads) * dim
        for i in range(0, dim, LANES):
            store(
                queries + (query * dim + i), load(row + ((first_head + member) * dim + i)) * scale
            )
            store(mixed + (query * dim + i), splat(0.0))
        store(peaks + query * LANES, splat(LOWEST))
        store(masses + query * LANES, splat(0.0))

    for block in range(first - first % BLOCK_TOKENS, end, BLOCK_TOKENS):
        low = max(block, first - first % PAGE_TOKENS)
        high = min(block + BLOCK_TOKENS, end)

        for position in range(low, high, PAGE_TOKENS):
            keys = _keys(job, run, head, position)
            for tile in range(tiles):
                query = tile * TILE_ROWS
                multiply(
                    min(TILE_ROWS, run.queries - query), 1, dim,
                    queries + query * dim, dim,
                    keys, PAGE_TOKENS, 0,
                    scores + (query * BLOCK_TOKENS + position - low), BLOCK_TOKENS, False,
                    keys + (tile_size + tile * dim * ahead_step), ahead_step,
                )  # fmt: skip

        count = (high - low + PAGE_TOKENS - 1) // PAGE_TOKENS * PAGE_TOKENS
        for query in range(run.queries):
            own = scores + query * BLOCK_TOKENS
            seen_end = run.start + (run.first_query + query) // group + 1 - low
            for i in range(min(seen_end - job.window, count)):
                own[i] = -math.inf
            for i in range(max(seen_end, 0), count):
                own[i] = -math.inf
            state = query * LANES
            _softmax_block(own, count, peaks + state, masses + state, mixed + query * dim, dim)

        for position in range(low, high, PAGE_TOKENS):
            # Prefetch the keys that come a block later, in this item or else in the next.
            if position + BLOCK_TOKENS < end:
                ahead = _keys(job, run, head, position + BLOCK_TOKENS)
            else:
                later = min(next_first + position % BLOCK_TOKENS, next_end - 1)
                ahead = _keys(job, next_run, next_head, later)
            values = _keys(job, run, head, position) + tile_size
            for tile in range(tiles):
                query = tile * TILE_ROWS
                # Stops at `high`, since the slots past it may hold NaN.
                multiply(
                    min(TILE_ROWS, run.queries - query), dim // LANES,
                    min(PAGE_TOKENS, high - position),
                    scores + (query * BLOCK_TOKENS + position - low), BLOCK_TOKENS,
                    values, dim, LANES,
                    mixed + query * dim, dim, True,
                    ahead + tile * PAGE_TOKENS * ahead_step, ahead_step,
                )  # fmt: skip

    for query in range(run.queries):
        token, member = divmod(run.first_query + query, group)
        out = job.out + ((run.row + token) * job.heads + first_head + member) * dim
        share = splat(1.0 / total(load(masses + query * LANES)))
        for i in range(0, dim, LANES):
            store(out + i, load(mixed + (query * dim + i)) * share)
