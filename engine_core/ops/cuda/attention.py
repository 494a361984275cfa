"""Causal attention over pages, by online softmax.

A program takes one KV head and one tile: consecutive tokens of a sequence, each with all the query
heads of that KV head. A decode row is a tile of one token, whose context is split among several
programs when the batch alone would leave processors idle.
"""

import math
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from engine_core.ops.cuda.rowwise import PAGE

MAX_SPLITS = 32
PROGRAMS_PER_PROCESSOR = 6
NO_WINDOW = 1 << 30


class Tile(NamedTuple):
    row: int  # of its first token
    position: int
    tokens: int  # none in a tile that only pads a graph's batch
    table: int  # where its sequence starts in the page table


TILE_FIELDS = tl.constexpr(len(Tile._fields))


class Attention:
    def __init__(self, heads: int, kv_heads: int, dim: int, processors: int) -> None:
        self._heads, self._kv_heads, self._dim = heads, kv_heads, dim
        self._processors = processors
        group = triton.next_power_of_2(heads // kv_heads)
        # Sized for the 99 KiB of shared memory that the smallest supported GPUs have.
        self._keys = 64 if dim <= 128 else 32
        self._decode_queries = max(16, group)
        self._prefill_queries = max(2 * self._keys, group)
        self.tile_tokens = self._prefill_queries // (heads // kv_heads)

    def __call__(
        self,
        qkv: Tensor,
        layer: Tensor,
        page_table: Tensor,
        tiles: Tensor,
        newest: Tensor | None,
        window: int | None,
        out: Tensor,
    ) -> None:
        """For decode tiles, `newest` has each row's position and the slot of its own KV."""
        heads, dim, decoding = self._heads, self._dim, newest is not None
        splits = 1
        if decoding:
            wanted = PROGRAMS_PER_PROCESSOR * self._processors
            splits = min(triton.cdiv(wanted, len(tiles) * self._kv_heads), MAX_SPLITS)
        parts = log_sums = None
        if splits > 1:
            parts = qkv.new_empty(len(tiles), heads, splits, dim, dtype=torch.float32)
            log_sums = parts.new_empty(len(tiles), heads, splits)
        shape = {"HEADS": heads, "DIM": dim, "DIM_BLOCK": triton.next_power_of_2(dim)}
        _attend[(len(tiles) * self._kv_heads, splits)](
            qkv,
            layer,
            page_table,
            tiles,
            newest,
            out,
            parts,
            log_sums,
            window or NO_WINDOW,
            math.log2(math.e) / math.sqrt(dim),
            PAGE_STRIDE=layer.stride(0),
            HEAD_STRIDE=layer.stride(1),
            KV_HEADS=self._kv_heads,
            QUERIES=self._decode_queries if decoding else self._prefill_queries,
            KEYS=self._keys,
            DECODING=decoding,
            SPLIT=splits > 1,
            num_warps=4 if decoding else 8,
            num_stages=3,
            **shape,
        )
        if splits > 1:
            _join[(len(tiles), heads)](
                parts, log_sums, tiles, out, splits, SPLITS_BLOCK=MAX_SPLITS, **shape
            )


@triton.jit(do_not_specialize=["window"])
def _attend(
    qkv,
    layer,
    page_table,
    tiles,
    newest,
    out,
    parts,
    log_sums,
    window,
    scale,
    PAGE_STRIDE: tl.constexpr,
    HEAD_STRIDE: tl.constexpr,
    KV_HEADS: tl.constexpr,
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
    DECODING: tl.constexpr,
    SPLIT: tl.constexpr,
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
    DIM_BLOCK: tl.constexpr,
):
    GROUP: tl.constexpr = HEADS // KV_HEADS
    index, kv_head = tl.program_id(0) // KV_HEADS, tl.program_id(0) % KV_HEADS
    tile = tiles + index * TILE_FIELDS
    first_row, position, tokens = tl.load(tile), tl.load(tile + 1), tl.load(tile + 2)
    table = page_table + tl.load(tile + 3)

    token = tl.arange(0, QUERIES) // GROUP
    head = kv_head * GROUP + tl.arange(0, QUERIES) % GROUP
    row = (first_row + token).to(tl.int64)
    dims = tl.arange(0, DIM_BLOCK)[None, :]
    asked = (token < tokens)[:, None] & (dims < DIM)
    query_starts = (row * (HEADS + 2 * KV_HEADS) + head) * DIM
    queries = tl.load(qkv + query_starts[:, None] + dims, asked, 0.0)

    start, end = tl.maximum(position - window + 1, 0), position + tokens
    if SPLIT:
        length = tl.cdiv(tl.cdiv(end - start, tl.num_programs(1)), KEYS) * KEYS
        start += tl.program_id(1) * length
        end = tl.minimum(end, start + length)
    if DECODING:
        own_slot = tl.load(newest + 2 * first_row + 1)

    # A finite floor, so that a query which sees nothing of a block makes no NaN.
    peak = tl.full([QUERIES], -1e30, tl.float32)
    total = tl.zeros([QUERIES], tl.float32)
    mixed = tl.zeros([QUERIES, DIM_BLOCK], tl.float32)
    for block in range(start, end, KEYS):
        seen = block + tl.arange(0, KEYS)
        exists = seen < end  # pages are never cleared, so what lies beyond may be NaN
        if DECODING:
            pages = tl.load(table + seen // PAGE, exists & (seen < position), 0)
            slots = tl.where(seen < position, pages * PAGE + seen % PAGE, own_slot)
        else:
            slots = tl.load(table + seen // PAGE, exists, 0) * PAGE + seen % PAGE
        starts = (slots // PAGE).to(tl.int64) * PAGE_STRIDE + (slots % PAGE) * DIM
        places = layer + kv_head * HEAD_STRIDE + starts[:, None] + dims
        present = exists[:, None] & (dims < DIM)
        keys = tl.load(places, present, 0.0)
        values = tl.load(places + PAGE * DIM, present, 0.0)

        distance = (position + token)[:, None] - seen[None, :]
        visible = (distance >= 0) & (distance < window) & exists[None, :]
        scores = tl.where(visible, tl.dot(queries, tl.trans(keys)) * scale, -float("inf"))
        new_peak = tl.maximum(peak, tl.max(scores, 1))
        weights, kept = tl.exp2(scores - new_peak[:, None]), tl.exp2(peak - new_peak)
        total = total * kept + tl.sum(weights, 1)
        mixed = tl.dot(weights.to(values.dtype), values, mixed * kept[:, None])
        peak = new_peak

    total = tl.where(total == 0, 1.0, total)
    mixed /= total[:, None]
    if SPLIT:
        part = (index * HEADS + head) * tl.num_programs(1) + tl.program_id(1)
        tl.store(parts + part[:, None] * DIM + dims, mixed, asked)
        tl.store(log_sums + part, peak + tl.log2(total), token < tokens)
    else:
        tl.store(out + ((row * HEADS + head) * DIM)[:, None] + dims, mixed, asked)


@triton.jit(do_not_specialize=["splits"])
def _join(
    parts,
    log_sums,
    tiles,
    out,
    splits,
    SPLITS_BLOCK: tl.constexpr,
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
    DIM_BLOCK: tl.constexpr,
):
    index, head = tl.program_id(0), tl.program_id(1)
    tile = tiles + index * TILE_FIELDS
    if tl.load(tile + 2) > 0:
        split, dims = tl.arange(0, SPLITS_BLOCK), tl.arange(0, DIM_BLOCK)
        part = (index * HEADS + head) * splits + split
        logs = tl.load(log_sums + part, split < splits, -float("inf"))
        weights = tl.exp2(logs - tl.max(logs, 0))
        present = (split < splits)[:, None] & (dims < DIM)[None, :]
        pieces = tl.load(parts + part[:, None] * DIM + dims[None, :], present, 0.0)
        mixed = tl.sum(pieces * weights[:, None], 0) / tl.sum(weights, 0)
        tl.store(out + (tl.load(tile).to(tl.int64) * HEADS + head) * DIM + dims, mixed, dims < DIM)
