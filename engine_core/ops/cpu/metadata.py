"""Cuts a step's attention into items for the CPU's threads."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from engine_core.ops.cpu.attention import BLOCK_TOKENS, MIXED, RUN_QUERIES, Run
from engine_core.ops.reference.metadata import AttentionMetadata

ITEMS_PER_THREAD = 4  # With fewer, threads would often wait for the last item.


class HeadShape(NamedTuple):
    heads: int
    kv_heads: int
    head_dim: int


class AttentionWork(NamedTuple):
    runs: Tensor
    shared_runs: Tensor  # `runs` has each block of these apart, so their softmaxes need merging.
    shares: Tensor  # The blocks of shared runs leave their partial softmaxes here.


@dataclass(frozen=True, slots=True)
class CpuMetadata(AttentionMetadata):
    page_tables: Tensor  # This has the pages of all the sequences, end to end.
    work: dict[HeadShape, AttentionWork]

    @property
    def addresses(self) -> list[int]:
        """The addresses that jobs may hold, which differ from step to step."""
        rows = self.slots, self.rotations, self.overflowed
        work = (tensor for each in self.work.values() for tensor in each)
        return [tensor.data_ptr() for tensor in (*rows, self.page_tables, *work)]


def with_runs(rows: AttentionMetadata, shapes: list[HeadShape], threads: int) -> CpuMetadata:
    page_tables: list[int] = []
    for pages, _, _ in rows.sequences:
        page_tables += pages
    return CpuMetadata(
        *(rows.sequences, rows.owners, rows.slots, rows.rotations, rows.overflowed),
        page_tables=_integers(page_tables),
        work={shape: _work(rows, shape, threads) for shape in dict.fromkeys(shapes)},
    )


def _work(rows: AttentionMetadata, shape: HeadShape, threads: int) -> AttentionWork:
    runs_by_segment = []
    row, table, group = 0, 0, shape.heads // shape.kv_heads
    for pages, start, end in rows.sequences:
        queries, blocks = (end - start) * group, -(-end // BLOCK_TOKENS)
        own = [
            Run(row, start, table, first, min(RUN_QUERIES, queries - first), 0, blocks)
            for first in range(0, queries, RUN_QUERIES)
        ]
        runs_by_segment.append(own)
        row, table = row + end - start, table + len(pages)
    runs, shared_runs, softmaxes = _share_long_runs(runs_by_segment, shape.kv_heads, threads)
    shares = torch.empty(softmaxes, MIXED + shape.head_dim, dtype=torch.float32)
    return AttentionWork(_integers(runs), _integers(shared_runs), shares)


def _share_long_runs(
    runs_by_segment: list[list[Run]], kv_heads: int, threads: int
) -> tuple[list[Run], list[Run], int]:
    """Cuts a segment's only run into blocks if it exceeds `work / (threads * ITEMS_PER_THREAD)`.

    Returns every run, those that were cut, and the number of softmaxes that they leave.
    """
    work = kv_heads * sum(run.queries * run.end_block for own in runs_by_segment for run in own)
    most = work / (threads * ITEMS_PER_THREAD) if threads > 1 else work
    runs: list[Run] = []
    shared_runs = []
    share = 0
    for own in runs_by_segment:
        run = own[0]
        if len(own) > 1 or run.end_block == 1 or run.queries * run.end_block <= most:
            runs += own
            continue
        shared_runs.append(run._replace(share=share))
        for block in range(run.end_block):
            runs.append(Run(*run[:5], first_block=block, end_block=block + 1, share=share))
            share += kv_heads * run.queries
    return runs, shared_runs, share


def _integers(values: list[int] | list[Run]) -> Tensor:
    return torch.from_numpy(np.array(values, np.int64))
