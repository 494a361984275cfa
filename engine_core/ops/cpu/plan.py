"""Where a step's rows are in the pool, and how its attention is cut into items."""

from collections import defaultdict
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from engine_core.batch import PAGE_TOKENS
from engine_core.config.model import ModelConfig
from engine_core.ops.cpu.attention import BLOCK_TOKENS, MIXED, RUN_QUERIES, Run
from engine_core.ops.interface import Segment
from engine_core.ops.rope import Rotations

ITEMS_PER_THREAD = 4  # with fewer, threads would often wait for the last one


class Tables(NamedTuple):
    slots: Tensor
    rotations: Tensor
    overflowed: Tensor
    page_tables: Tensor
    runs: Tensor
    shared_runs: Tensor  # those of which `runs` has each block apart
    shares: Tensor


@dataclass(frozen=True, slots=True)
class CpuPlan:
    owners: list[int]  # for each row, the index of its segment
    run_count: int
    shared_run_count: int
    tables: Tables


class Planner:
    def __init__(self, config: ModelConfig) -> None:
        self._config = config
        self._rotations = Rotations(config.rope, config.head_dim)
        self.page_tables: dict[int, list[int]] = defaultdict(list)

    def plan(self, segments: list[Segment], rewinds: Tensor | None, threads: int) -> CpuPlan:
        config = self._config
        owners: list[int] = []
        positions: list[int] = []
        slots: list[int] = []
        page_tables: list[int] = []
        runs_by_segment = []
        for index, (table, start, end) in enumerate(segments):
            back = 0 if rewinds is None else int(rewinds[len(owners)])
            pages, start, end = self.page_tables[table], start - back, end - back
            runs_by_segment.append(self._runs(start, end, len(owners), len(page_tables)))
            owners += [index] * (end - start)
            positions += range(start, end)
            slots += (
                pages[p // PAGE_TOKENS] * PAGE_TOKENS + p % PAGE_TOKENS for p in range(start, end)
            )
            page_tables += pages[: -(-end // PAGE_TOKENS)]
        runs, shared_runs, softmaxes = self._share_long_runs(runs_by_segment, threads)
        tables = Tables(
            slots=integers(slots),
            rotations=self._rotations.at(integers(positions)),
            overflowed=torch.zeros(len(owners), dtype=torch.int64),
            page_tables=integers(page_tables),
            runs=integers(runs),
            shared_runs=integers(shared_runs),
            shares=torch.empty(softmaxes, MIXED + config.head_dim, dtype=torch.float32),
        )
        return CpuPlan(owners, len(runs), len(shared_runs), tables)

    def _runs(self, start: int, end: int, row: int, page_table: int) -> list[Run]:
        queries = (end - start) * self._config.heads // self._config.kv_heads
        blocks = -(-end // BLOCK_TOKENS)
        return [
            Run(row, start, page_table, first, min(RUN_QUERIES, queries - first), 0, blocks)
            for first in range(0, queries, RUN_QUERIES)
        ]

    def _share_long_runs(
        self, runs_by_segment: list[list[Run]], threads: int
    ) -> tuple[list[Run], list[Run], int]:
        """Cuts a few tokens over a long context into blocks, if it would keep one thread busy.

        Returns every run, those that were cut, and the number of softmaxes that they leave.
        """
        kv_heads = self._config.kv_heads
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


def integers(values: list[int] | list[Run]) -> Tensor:
    return torch.from_numpy(np.array(values, np.int64))
