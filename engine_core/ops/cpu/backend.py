"""The operations of `Ops` as jobs for the CPU kernels."""

from contextlib import AbstractContextManager
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from engine_core.batch import PAGE_TOKENS
from engine_core.kv_pool import KvPool
from engine_core.model_config import ModelConfig
from engine_core.ops.cpu.attention import ITEM_QUERIES, AttentionJob, Run, attention_task
from engine_core.ops.cpu.linear import LinearJob, linear_task
from engine_core.ops.cpu.packing import PackedMatrix, Packer
from engine_core.ops.cpu.rowwise import ROWS_PER_ITEM, NormJob, StoreJob, norm_task, store_task
from engine_core.ops.cpu.simd import LANES
from engine_core.ops.cpu.team import Team
from engine_core.ops.cpu.tile import TILE_ROWS
from engine_core.ops.interface import Expert, Projection, Segment
from engine_core.rope import Rotations

ITEMS_PER_THREAD = 4
NO_WINDOW = 1 << 40


@dataclass(frozen=True, slots=True)
class CpuPlan:
    rows: int
    owners: list[int]  # for each row, the index of its segment
    slots: Tensor
    rotations: Tensor
    overflowed: Tensor
    page_tables: Tensor
    runs: Tensor
    attention_items: int


class CpuOps:
    chunk_tokens = 48  # whole tiles and whole pages

    def __init__(self, config: ModelConfig, pool: KvPool) -> None:
        # What is left to torch is small, and its threads would compete with the team's.
        torch.set_num_threads(1)
        self._config = config
        self._pool = pool
        self._rotations = Rotations(config.rope, config.head_dim)
        self._packer = Packer()
        self._team = Team()
        self._layers = [layer.data_ptr() for layer in pool.tensor[0, 0]]
        page_stride, head_stride = pool.tensor.stride()[:2]
        self._geometry = (config.heads, config.kv_heads, config.head_dim, page_stride, head_stride)

    def matrix(self, *parts: Projection) -> PackedMatrix:
        return self._packer.side_by_side(parts)

    def gated_matrix(self, gate: Projection, up: Projection) -> PackedMatrix:
        return self._packer.gated(gate, up)

    def experts(self, experts: list[Expert]) -> list[tuple[PackedMatrix, PackedMatrix]]:
        return [(self.gated_matrix(gate, up), self.matrix(down)) for gate, up, down in experts]

    def activations(self, values: Tensor) -> Tensor:
        return values.to(torch.float32, copy=True, memory_format=torch.contiguous_format)

    def empty(self, *shape: int) -> Tensor:
        return torch.empty(shape, dtype=torch.float32)

    def indices(self, values: list[int]) -> Tensor:
        return _integers(values)

    def wait(self) -> None:
        pass

    def step(self, threads: int) -> AbstractContextManager[None]:
        return self._team.working(threads)

    def plan(self, segments: list[Segment]) -> CpuPlan:
        group = self._config.heads // self._config.kv_heads
        owners: list[int] = []
        positions: list[int] = []
        slots: list[int] = []
        page_tables: list[int] = []
        runs: list[Run] = []
        for index, segment in enumerate(segments):
            pages, start, end = segment
            queries = (end - start) * group
            runs += [
                Run(len(owners), start, len(page_tables), first, min(ITEM_QUERIES, queries - first))
                for first in range(0, queries, ITEM_QUERIES)
            ]
            owners += [index] * (end - start)
            positions += range(start, end)
            slots += map(segment.slot, range(start, end))
            page_tables += pages[: -(-end // PAGE_TOKENS)]
        # The kernels check no bounds.
        if min(page_tables) < 0 or max(page_tables) >= self._pool.pages:
            raise IndexError("A sequence names a page outside the pool.")
        return CpuPlan(
            rows=len(owners),
            owners=owners,
            slots=_integers(slots),
            rotations=self._rotations.at(_integers(positions)),
            overflowed=torch.zeros(len(owners), dtype=torch.int64),
            page_tables=_integers(page_tables),
            runs=_integers(runs),
            attention_items=len(runs) * self._config.kv_heads,
        )

    def embed(self, table: PackedMatrix, token_ids: list[int]) -> Tensor:
        panel, lane = np.divmod(token_ids, LANES)
        return torch.from_numpy(table.panels.numpy()[panel, :, lane]).float().contiguous()

    def rms_norm(self, x: Tensor, weight: Tensor, out: Tensor) -> None:
        rows, columns = x.shape
        eps = self._config.norm_eps
        job = NormJob(x.data_ptr(), weight.data_ptr(), out.data_ptr(), rows, columns, eps)
        self._team.run(norm_task, job, -(-rows // ROWS_PER_ITEM))

    def linear(self, x: Tensor, matrix: PackedMatrix, out: Tensor, add: bool = False) -> None:
        rows = x.shape[0]
        # Small items balance the threads, but each begins with weights that were not prefetched.
        items = self._team.threads * (ITEMS_PER_THREAD if rows > TILE_ROWS else 1)
        groups_per_item = -(-matrix.groups // items)
        job = LinearJob(
            x.data_ptr(),
            out.data_ptr(),
            rows,
            add,
            groups_per_item,
            matrix.panels.data_ptr(),
            _address(matrix.bias),
            matrix.bias is not None,
            matrix.gated,
            matrix.inputs,
            matrix.outputs,
            matrix.groups,
        )
        self._team.run(linear_task, job, -(-matrix.groups // groups_per_item))

    def mix(
        self,
        x: Tensor,
        experts: list[tuple[PackedMatrix, PackedMatrix]],
        chosen: Tensor,
        weights: Tensor,
    ) -> Tensor:
        mixed = torch.zeros_like(x)
        for index in sorted(set(chosen.flatten().tolist()).intersection(range(len(experts)))):
            gate_up, down = experts[index]
            rows, choices = (chosen == index).nonzero(as_tuple=True)
            inputs, gated = x[rows], x.new_empty(len(rows), down.inputs)
            outputs = torch.empty_like(inputs)
            self.linear(inputs, gate_up, gated)
            self.linear(gated, down, outputs)
            mixed.index_add_(0, rows, outputs * weights[rows, choices, None])
        return mixed

    def rotate_and_store(
        self, qkv: Tensor, plan: CpuPlan, layer: int, head_norms: Tensor | None
    ) -> None:
        job = StoreJob(
            qkv.data_ptr(),
            _address(head_norms),
            head_norms is not None,
            self._layers[layer],
            plan.rows,
            plan.slots.data_ptr(),
            plan.rotations.data_ptr(),
            plan.overflowed.data_ptr(),
            self._config.norm_eps,
            *self._geometry,
        )
        self._team.run(store_task, job, -(-plan.rows // ROWS_PER_ITEM))

    def attend(self, qkv: Tensor, plan: CpuPlan, layer: int, out: Tensor) -> None:
        job = AttentionJob(
            qkv.data_ptr(),
            out.data_ptr(),
            self._layers[layer],
            self._config.windows[layer] or NO_WINDOW,
            plan.page_tables.data_ptr(),
            plan.runs.data_ptr(),
            plan.attention_items,
            *self._geometry,
        )
        self._team.run(attention_task, job, plan.attention_items)

    def overflowed(self, plan: CpuPlan) -> set[int]:
        return {plan.owners[row] for row in np.flatnonzero(plan.overflowed.numpy())}


def _address(tensor: Tensor | None) -> int:
    return 0 if tensor is None else tensor.data_ptr()


def _integers(values: list[int] | list[Run]) -> Tensor:
    return torch.from_numpy(np.array(values, np.int64))
