"""Causal attention straight over the pool's pages, for prefill and decode alike.

A page's keys are stored as [head_dim][16], which is one panel of a matrix product, and its values
as [16][head_dim]. The queries that share a KV head are the rows of both products.

The context is cut into blocks at fixed positions. Each gives a query a softmax of its own, and
those are merged in order. So a query's result does not depend on how it was batched, or on whether
threads shared its blocks.
"""

import math
from typing import NamedTuple

from engine_core.batch import PAGE_TOKENS
from engine_core.config.decoder import MAX_HEAD_DIM
from engine_core.ops.cpu.jit import INTS, Floats, Halves, Ints, inline, job_reader, task
from engine_core.ops.cpu.products import multiply_keys, multiply_values
from engine_core.ops.cpu.simd import (
    LANES,
    LOG2_E,
    exp2,
    largest,
    load,
    maximum,
    multiply_add,
    prefetch,
    scratch,
    splat,
    store,
    total,
)
from engine_core.ops.cpu.tile import TILE_ROWS

RUN_QUERIES = 6 * TILE_ROWS
BLOCK_PAGES = 8
BLOCK_TOKENS = BLOCK_PAGES * PAGE_TOKENS
LOWEST = -1e30  # This is finite, so that subtracting it from itself gives 0.
UNSHARED = -1

# Where the parts of a softmax are: its peak score in every lane, lanes that add up to the sum of
# its weights, and its weighted sum of values.
PEAK, MASS, MIXED = 0, LANES, 2 * LANES


class AttentionJob(NamedTuple):
    qkv: Floats
    out: Floats
    layer: Halves  # This points to the layer's keys for the first head of the first page.
    window: int
    sinks: Floats
    has_sinks: bool
    page_tables: Ints
    shares: Floats  # These are the softmaxes of shared runs, as [block][KV head][query].
    runs: Ints  # These are `Run`s. An item is one of them for one KV head.
    run_count: int
    qkv_stride: int
    heads: int
    kv_heads: int
    head_dim: int
    page_stride: int
    head_stride: int
    group: int  # The layer is in this cache group.
    groups: int
    kv_scales: Floats


class Run(NamedTuple):
    """Up to `RUN_QUERIES` queries of a segment, counted by token and then by head of the group."""

    row: int  # This is the row of the segment's first token.
    start: int  # This is that token's position.
    page_table: int  # The sequence's pages begin here in `page_tables`.
    first_query: int
    queries: int
    first_block: int
    end_block: int
    share: int = UNSHARED  # The softmaxes of its first block begin here in `shares`.


RUN_WORDS = len(Run._fields)

_read_job = job_reader(AttentionJob)
_read_run = job_reader(Run)
_head_for_each_query = scratch(RUN_QUERIES * MAX_HEAD_DIM)
_softmax_for_each_query = scratch(RUN_QUERIES * (MIXED + MAX_HEAD_DIM))
_tile_of_softmaxes = scratch(TILE_ROWS * (MIXED + MAX_HEAD_DIM))
_tile_of_scores = scratch(TILE_ROWS * BLOCK_TOKENS)
_block_of_pages = scratch(BLOCK_PAGES, INTS)


@inline
def _run_and_head(job: AttentionJob, item: int) -> tuple[Run, int]:
    head, index = divmod(item, job.run_count)
    return _read_run(job.runs + index * RUN_WORDS), head


@inline
def _position(job: AttentionJob, run: Run, query: int) -> int:
    return run.start + (run.first_query + query) // (job.heads // job.kv_heads)


@inline
def _row_and_head(job: AttentionJob, run: Run, kv_head: int, query: int) -> tuple[int, int]:
    group = job.heads // job.kv_heads
    token, member = divmod(run.first_query + query, group)
    return run.row + token, kv_head * group + member


@inline
def _seen_pages(job: AttentionJob, run: Run) -> tuple[int, int]:
    """Returns the range of its sequence's pages that a run reads. A window may leave it empty."""
    first = max(_position(job, run, 0) + 1 - job.window, 0) // PAGE_TOKENS
    end = _position(job, run, run.queries - 1) // PAGE_TOKENS + 1
    return max(first, run.first_block * BLOCK_PAGES), min(end, run.end_block * BLOCK_PAGES)


@inline
def _offset(job: AttentionJob, run: Run, head: int, page: int) -> int:
    cell = run.page_table + page * job.groups + job.group
    offset: int = job.page_tables[cell] * job.page_stride + head * job.head_stride
    return offset


@inline
def _clear(softmax: Floats, dim: int) -> None:
    store(softmax + PEAK, splat(LOWEST))
    for i in range(MASS, MIXED + dim, LANES):
        store(softmax + i, splat(0.0))


@inline
def _hide_unseen(scores: Floats, count: int, seen_end: int, window: int) -> None:
    for i in range(min(seen_end - window, count)):
        scores[i] = -math.inf
    for i in range(max(seen_end, 0), count):
        scores[i] = -math.inf


@inline
def _find_peak(scores: Floats, count: int, softmax: Floats) -> None:
    highest = splat(LOWEST)
    for i in range(0, count, LANES):
        highest = maximum(load(scores + i), highest)
    store(softmax + PEAK, splat(largest(highest)))


@inline
def _weigh(scores: Floats, count: int, softmax: Floats) -> None:
    """Turns one query's scores into weights."""
    peak, mass = load(softmax + PEAK), splat(0.0)
    for i in range(0, count, LANES):
        weights = exp2(load(scores + i) - peak)
        store(scores + i, weights)
        mass = mass + weights
    store(softmax + MASS, mass)


@inline
def _merge(whole: Floats, part: Floats, dim: int) -> None:
    """Merges the softmax `part` into `whole`. A part whose weights are all 0 changes no bit."""
    peak = maximum(load(whole + PEAK), load(part + PEAK))
    kept, added = exp2(load(whole + PEAK) - peak), exp2(load(part + PEAK) - peak)
    for i in range(MASS, MIXED + dim, LANES):
        store(whole + i, multiply_add(load(part + i), added, load(whole + i) * kept))
    store(whole + PEAK, peak)  # This comes last, or LLVM would make it a slow masked store.


@inline
def _write(job: AttentionJob, run: Run, kv_head: int, query: int, softmax: Floats) -> None:
    row, head = _row_and_head(job, run, kv_head, query)
    out = job.out + (row * job.heads + head) * job.head_dim
    mass = total(load(softmax + MASS))
    if job.has_sinks:
        mass += 2.0 ** (job.sinks[head] * LOG2_E - softmax[PEAK])
    scale = splat(1.0 / mass / job.kv_scales[1])
    for i in range(0, job.head_dim, LANES):
        store(out + i, load(softmax + (MIXED + i)) * scale)


@inline
def _attend_to_block(
    job: AttentionJob, run: Run, queries: Floats, low: int, pages: Ints, later: Ints, wholes: Floats
) -> None:
    """Merges into `wholes` the positions from `low` to the end of its block."""
    dim, size = job.head_dim, MIXED + job.head_dim
    scores, parts = _tile_of_scores(), _tile_of_softmaxes()
    keys, values = job.layer, job.layer + PAGE_TOKENS * dim
    tiles = (run.queries + TILE_ROWS - 1) // TILE_ROWS
    ahead_step = (LANES + tiles - 1) // tiles  # Each tile prefetches its share of `later`.
    for tile in range(tiles):
        first = run.queries * tile // tiles
        rows = run.queries * (tile + 1) // tiles - first
        seen = _position(job, run, first + rows - 1) + 1 - low
        tokens = min(seen, BLOCK_TOKENS - low % BLOCK_TOKENS)
        if tokens <= 0:
            continue
        multiply_keys(
            queries + first * dim, dim, rows, dim, tokens, keys, pages,
            scores, BLOCK_TOKENS, keys + tile * dim * LANES // tiles, later, ahead_step,
        )  # fmt: skip
        count = (tokens + PAGE_TOKENS - 1) // PAGE_TOKENS * PAGE_TOKENS
        if _position(job, run, first) + 1 - low < count or seen > job.window:
            for i in range(rows):
                seen_end = _position(job, run, first + i) + 1 - low
                _hide_unseen(scores + i * BLOCK_TOKENS, count, seen_end, job.window)
        for i in range(rows):
            _find_peak(scores + i * BLOCK_TOKENS, count, parts + i * size)
        for i in range(rows):  # This loop is apart, so that no row waits for its peak.
            _weigh(scores + i * BLOCK_TOKENS, count, parts + i * size)
        multiply_values(
            scores, BLOCK_TOKENS, rows, dim, tokens, values, pages, parts + MIXED, size,
            values + tile * PAGE_TOKENS * LANES // tiles, later, ahead_step,
        )  # fmt: skip
        for i in range(rows):
            _merge(wholes + (first + i) * size, parts + i * size, dim)


@task
def attention_task(address: Ints, item: int) -> None:
    job = _read_job(address)
    run, kv_head = _run_and_head(job, item)
    dim, size = job.head_dim, MIXED + job.head_dim
    queries, wholes = _head_for_each_query(), _softmax_for_each_query()
    if run.share != UNSHARED:
        wholes = job.shares + (run.share + kv_head * run.queries) * size
    scale = splat(LOG2_E / math.sqrt(dim) / job.kv_scales[0])
    for query in range(run.queries):
        row, head = _row_and_head(job, run, kv_head, query)
        source = job.qkv + (row * job.qkv_stride + head * dim)
        for i in range(0, dim, LANES):
            store(queries + (query * dim + i), load(source + i) * scale)
        _clear(wholes + query * size, dim)

    first, end = _seen_pages(job, run)
    next_run, next_head = _run_and_head(job, min(item + 1, job.run_count * job.kv_heads - 1))
    next_first, next_end = _seen_pages(job, next_run)
    lead = min(BLOCK_PAGES, end - first)  # Prefetches lead by this, even into the next item.
    pages, later = _block_of_pages(), _block_of_pages()
    while first < end:
        count = min(BLOCK_PAGES - first % BLOCK_PAGES, end - first)
        for i in range(count):
            pages[i] = _offset(job, run, kv_head, first + i)
            past_end = first + i + lead - end
            if past_end < 0:
                later[i] = _offset(job, run, kv_head, end + past_end)
            else:
                page = min(next_first + past_end, next_end - 1)
                later[i] = _offset(job, next_run, next_head, page)
            prefetch(job.layer + later[i])  # The CPU can then translate their addresses at once.
        _attend_to_block(job, run, queries, first * PAGE_TOKENS, pages, later, wholes)
        first += count

    if run.share == UNSHARED:
        for query in range(run.queries):
            _write(job, run, kv_head, query, wholes + query * size)


@task
def merge_task(address: Ints, item: int) -> None:
    """Finishes the runs whose blocks were shared among threads."""
    job = _read_job(address)
    run, kv_head = _run_and_head(job, item)
    size, whole = MIXED + job.head_dim, _tile_of_softmaxes()
    for query in range(run.queries):
        _clear(whole, job.head_dim)
        for block in range(run.end_block):
            share = run.share + (block * job.kv_heads + kv_head) * run.queries + query
            _merge(whole, job.shares + share * size, job.head_dim)
        _write(job, run, kv_head, query, whole)
