"""Causal attention over pages, by online softmax.

A program takes one item of `work_list`, with all the query heads of one KV head. Decode rows and
their drafts go in narrow tiles, which are bound by memory. Prompts go in wide tiles.
"""

import math
from typing import NamedTuple

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from engine_core.ops.cuda import work_list
from engine_core.ops.cuda.rowwise import PAGE
from engine_core.ops.cuda.tuning import Tuning, await_previous
from engine_core.ops.cuda.work_list import Cutter, Ints, cut

NO_WINDOW = 1 << 30
NARROW_TOKENS = 9  # A longer segment goes in wide tiles.
LEAST_WIDE_KEYS = 512  # With fewer keys, a piece's partial results would cost more than its keys.
JOINED_PARTS = 32  # This many partial results are joined at a time.

ITEM_FIELDS, JOIN_FIELDS = tl.constexpr(work_list.ITEM_FIELDS), tl.constexpr(work_list.JOIN_FIELDS)
LOG2_E = tl.constexpr(math.log2(math.e))


class AttentionTiling(NamedTuple):
    queries: int
    keys: int
    warps: int
    stages: int
    programs: int  # Long contexts are cut into this many programs for each processor.


def tiling_name(phase: str, dim: int) -> str:
    return f"{phase} attention, heads of {dim}"


class PagedAttention:
    def __init__(
        self, heads: int, kv_heads: int, dim: int, tuning: Tuning, device: torch.device
    ) -> None:
        self._heads, self._kv_heads, self._dim, self._launch = heads, kv_heads, dim, tuning.launch
        group, keys = heads // kv_heads, 64 if dim <= 128 else 32 if dim <= 256 else 16
        self._tilings, self._cutters = [], []
        for phase, default, least_keys, lengths in (
            ("decode", AttentionTiling(16, keys, 4, 3, 8), 1, (1, NARROW_TOKENS)),
            (
                "prefill",
                AttentionTiling(2 * keys, max(keys // 2, 16), 8, 3, 1),
                LEAST_WIDE_KEYS,
                (NARROW_TOKENS + 1, NO_WINDOW),
            ),
        ):
            tiling = AttentionTiling(*tuning.tilings.get(tiling_name(phase, dim), default))
            tiling = tiling._replace(queries=max(tiling.queries, triton.next_power_of_2(group)))
            wanted = max(tiling.programs * tuning.processors // kv_heads, 1)
            least = triton.cdiv(least_keys, tiling.keys)
            self._tilings.append(tiling)
            self._cutters.append(
                Cutter(*lengths, tiling.queries // group, tiling.keys, least, wanted)
            )
        parts = sum(cutter.most_parts for cutter in self._cutters)
        self._parts = torch.empty(parts, heads, dim, dtype=torch.float32, device=device)
        self._log_sums = self._parts.new_empty(parts, heads)

    def work_lists(self, segments: Ints, window: int | None) -> list[Ints]:
        """Returns the narrow items, the wide items and the joins."""
        narrow, wide = self._cutters
        window = window or NO_WINDOW
        narrow_items, narrow_joins = cut(narrow, segments, window, 0)
        wide_items, wide_joins = cut(wide, segments, window, narrow.most_parts)
        return [narrow_items, wide_items, np.concatenate([narrow_joins, wide_joins])]

    def longest_lists(self, rows: int, wide: bool) -> list[int]:
        """Bounds the lengths of `work_lists`, for steps of that many rows."""
        narrow, prompts = self._cutters
        wide_tiles = rows // (NARROW_TOKENS + 1) + rows // prompts.tile_tokens
        return [rows + narrow.wanted_items, wide_tiles + prompts.wanted_items if wide else 0, rows]

    def __call__(
        self,
        qkv: Tensor,
        layer: Tensor,
        page_tables: Tensor,
        cache_group: int,
        positions: Tensor,
        work_lists: list[Tensor],
        window: int | None,
        sinks: Tensor | None,
        out: Tensor,
    ) -> None:
        """`page_tables` is [table, page, cache group], and `layer` from `KvPool.layer_pages`."""
        dim, (narrow, wide, joins) = self._dim, work_lists
        shape = {"HEADS": self._heads, "DIM": dim, "DIM_BLOCK": triton.next_power_of_2(dim)}
        for items, tiling in zip((narrow, wide), self._tilings, strict=True):
            if not len(items):
                continue
            _attend[(len(items) * self._kv_heads,)](
                qkv,
                layer,
                page_tables,
                positions,
                items,
                sinks,
                out,
                self._parts,
                self._log_sums,
                page_tables.stride(0),
                layer.stride(0),
                layer.stride(1),
                cache_group,
                CACHE_GROUPS=page_tables.shape[2],
                QKV_STRIDE=qkv.stride(0),
                SCALE=math.log2(math.e) / math.sqrt(dim),
                WINDOW=window,
                KV_HEADS=self._kv_heads,
                QUERIES=tiling.queries,
                KEYS=tiling.keys,
                WIDE=items is wide,
                num_warps=tiling.warps,
                num_stages=tiling.stages,
                **shape,
                **self._launch,
            )
        if len(joins):
            _join[(len(joins), self._heads)](
                self._parts, self._log_sums, joins, out, JOINED_PARTS, **shape, **self._launch
            )


@triton.jit(do_not_specialize=["table_stride", "cache_group"])
def _attend(
    qkv,
    layer,
    page_tables,
    positions,
    items,
    sinks,
    out,
    parts,
    log_sums,
    table_stride,
    page_stride,
    head_stride,
    cache_group,
    CACHE_GROUPS: tl.constexpr,
    QKV_STRIDE: tl.constexpr,
    SCALE: tl.constexpr,
    WINDOW: tl.constexpr,
    KV_HEADS: tl.constexpr,
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
    WIDE: tl.constexpr,
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
    DIM_BLOCK: tl.constexpr,
):
    GROUP: tl.constexpr = HEADS // KV_HEADS
    item, kv_head = items + tl.program_id(0) // KV_HEADS * ITEM_FIELDS, tl.program_id(0) % KV_HEADS
    first_row, tokens = tl.load(item), tl.load(item + 1)
    table = page_tables + tl.load(item + 2).to(tl.int64) * table_stride + cache_group
    first_key, end_key, part = tl.load(item + 3), tl.load(item + 4), tl.load(item + 5)
    position = tl.load(positions + first_row)
    await_previous()
    if tokens == 0:
        return

    token = tl.arange(0, QUERIES) // GROUP
    head = kv_head * GROUP + tl.arange(0, QUERIES) % GROUP
    row = (first_row + token).to(tl.int64)
    dims = tl.arange(0, DIM_BLOCK)[None, :]
    asked = (token < tokens)[:, None] & (dims < DIM)
    query_starts = row * QKV_STRIDE + head * DIM
    queries = tl.load(qkv + query_starts[:, None] + dims, asked, 0.0)

    # The peak's floor is finite, so that a query which sees nothing of a block makes no NaN.
    peak = tl.full([QUERIES], -1e30, tl.float32)
    total = tl.zeros([QUERIES], tl.float32)
    if sinks is not None:
        peak = tl.where(first_key == 0, tl.load(sinks + head).to(tl.float32) * LOG2_E, peak)
        total = tl.where(first_key == 0, 1.0, total)
    softmax = peak, total, tl.zeros([QUERIES, DIM_BLOCK], tl.float32)

    start, end = first_key, tl.minimum(end_key, position + tokens)
    if WINDOW is not None:
        start = tl.maximum(start, tl.maximum(position - WINDOW + 1, 0) // KEYS * KEYS)
    tile = queries, position, position + token, layer + kv_head * head_stride, table, page_stride
    if WIDE:
        # Every query of the tile sees all of the blocks between these two, so they need no mask.
        clear = start
        clear_end = tl.maximum(tl.minimum(end, position + 1) // KEYS * KEYS, start)
        if WINDOW is not None:
            clear = tl.cdiv(tl.maximum(position + tokens - WINDOW, start), KEYS) * KEYS
            clear = tl.minimum(clear, clear_end)
            softmax = _over_keys(
                softmax, tile, start, clear, SCALE, WINDOW, KEYS, DIM, CACHE_GROUPS, True
            )
        softmax = _over_keys(
            softmax, tile, clear, clear_end, SCALE, WINDOW, KEYS, DIM, CACHE_GROUPS, False
        )
        start = clear_end
    peak, total, mixed = _over_keys(
        softmax, tile, start, end, SCALE, WINDOW, KEYS, DIM, CACHE_GROUPS, True
    )

    total = tl.where(total == 0, 1.0, total)
    mixed *= (1 / total)[:, None]
    if part < 0:
        tl.store(out + ((row * HEADS + head) * DIM)[:, None] + dims, mixed, asked)
    else:
        own = (part + token) * HEADS + head
        tl.store(parts + own[:, None] * DIM + dims, mixed, asked)
        tl.store(log_sums + own, peak + tl.log2(total), token < tokens)


@triton.jit
def _over_keys(
    softmax,
    tile,
    start,
    end,
    SCALE: tl.constexpr,
    WINDOW: tl.constexpr,
    KEYS: tl.constexpr,
    DIM: tl.constexpr,
    CACHE_GROUPS: tl.constexpr,
    MASKED: tl.constexpr,
):
    peak, total, mixed = softmax
    queries, first_position, positions, head, table, page_stride = tile
    offsets, dims = tl.arange(0, KEYS), tl.arange(0, queries.shape[1])[None, :]
    within_page = (offsets % PAGE * DIM)[:, None] + dims
    # Pages are looked up one block early, or the lookup would use up a stage of the pipeline.
    pages = tl.load(
        table + (start // PAGE + offsets // PAGE) * CACHE_GROUPS, start + offsets < end, 0
    )
    for block in range(start, end, KEYS):
        seen = block + offsets
        places = head + (pages.to(tl.int64) * page_stride)[:, None] + within_page
        following = (block + KEYS) // PAGE + offsets // PAGE
        pages = tl.load(table + following * CACHE_GROUPS, seen + KEYS < end, 0)
        present = dims < DIM
        if MASKED:  # Pages are never cleared, so what lies beyond may be NaN.
            present &= (seen < end)[:, None]
            if WINDOW is not None:  # A page behind the window may be another sequence's by now.
                present &= (seen > first_position - WINDOW)[:, None]
        keys = tl.load(places, present, 0.0)
        values = tl.load(places + PAGE * DIM, present, 0.0)

        scores = tl.dot(queries, tl.trans(keys))
        if MASKED:
            distance = positions[:, None] - seen[None, :]
            visible = distance >= 0
            if WINDOW is not None:
                visible &= distance < WINDOW
            scores = tl.where(visible, scores, -float("inf"))
        new_peak = tl.maximum(peak, tl.max(scores, 1) * SCALE)
        weights, kept = tl.exp2(scores * SCALE - new_peak[:, None]), tl.exp2(peak - new_peak)
        total = total * kept + tl.sum(weights, 1)
        mixed = tl.dot(weights.to(values.dtype), values, mixed * kept[:, None])
        peak = new_peak
    return peak, total, mixed


@triton.jit
def _join(
    parts,
    log_sums,
    joins,
    out,
    PARTS: tl.constexpr,
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
    DIM_BLOCK: tl.constexpr,
):
    join, head = joins + tl.program_id(0) * JOIN_FIELDS, tl.program_id(1)
    row, first_part = tl.load(join).to(tl.int64), tl.load(join + 1)
    stride, count = tl.load(join + 2), tl.load(join + 3)
    await_previous()
    if count == 0:
        return
    dims = tl.arange(0, DIM_BLOCK)
    peak, total = tl.full([], -1e30, tl.float32), tl.zeros([], tl.float32)
    mixed = tl.zeros([DIM_BLOCK], tl.float32)
    for first in range(0, count, PARTS):
        piece = first + tl.arange(0, PARTS)
        own = (first_part + piece * stride) * HEADS + head
        logs = tl.load(log_sums + own, piece < count, -float("inf"))
        present = (piece < count)[:, None] & (dims < DIM)[None, :]
        pieces = tl.load(parts + own[:, None] * DIM + dims[None, :], present, 0.0)
        new_peak = tl.maximum(peak, tl.max(logs, 0))
        weights, kept = tl.exp2(logs - new_peak), tl.exp2(peak - new_peak)
        total = total * kept + tl.sum(weights, 0)
        mixed = mixed * kept + tl.sum(pieces * weights[:, None], 0)
        peak = new_peak
    tl.store(out + (row * HEADS + head) * DIM + dims, mixed / total, dims < DIM)
