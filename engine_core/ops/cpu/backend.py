"""The operations of `Ops` as jobs for the CPU kernels."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from engine_core.config.model import SWIGLU_ALPHA, ModelConfig
from engine_core.kv_cache.kv_pool import KvPool
from engine_core.kv_cache.page_tables import TableWrite
from engine_core.ops.cpu.attention import AttentionJob, attention_task, merge_task
from engine_core.ops.cpu.jobs import Job, JobTable, Recording
from engine_core.ops.cpu.linear import FP16, INT8, INT16, LinearJob, linear_task
from engine_core.ops.cpu.packing import PackedMatrix, Packer, suits_int16
from engine_core.ops.cpu.plan import CpuPlan, Planner
from engine_core.ops.cpu.products import BLOCK_INPUTS
from engine_core.ops.cpu.rounding import RoundingJob, rounding_task
from engine_core.ops.cpu.rowwise import ROWS_PER_ITEM, NormJob, StoreJob, norm_task, store_task
from engine_core.ops.cpu.target import HAS_FAST_INTEGERS
from engine_core.ops.cpu.team import Team
from engine_core.ops.cpu.tile import TILE_ROWS
from engine_core.ops.interface import Buffers, Expert, Projection, Segment

NO_WINDOW = 1 << 40
RECORDINGS = 256  # each takes about 2 KiB a layer


class PackedExpert(NamedTuple):
    gate_up: tuple[PackedMatrix, ...]  # apart, if the activation is not the kernel's own
    down: PackedMatrix


class CpuOps:
    chunk_tokens = step_tokens = 48  # whole tiles and whole pages

    def __init__(self, config: ModelConfig, pool: KvPool) -> None:
        # What is left to torch is small, and its threads would compete with the team's.
        torch.set_num_threads(1)
        self._config = config
        self._pool = pool  # whose memory the jobs point into
        self._planner = Planner(config)
        self._packer = Packer()
        self._team = Team()
        self._one_job = JobTable(1)
        self._recorded: list[Job] | None = None
        self._recordings: dict[tuple[Any, ...], Recording] = {}  # the last used is last
        self._layers = [layer.data_ptr() for layer in pool.tensor[0, 0]]
        page_stride, head_stride = pool.tensor.stride()[:2]
        self._geometry = (config.heads, config.kv_heads, config.head_dim, page_stride, head_stride)
        # Each is twice the last or more. None is freed, since recorded jobs may point into it.
        self._rounded = [self.empty(0)]

    def matrix(self, *parts: Projection, exact: bool = False) -> PackedMatrix:
        return self._packer.side_by_side(parts, FP16 if exact else self._kind(*parts))

    def gated_matrix(self, gate: Projection, up: Projection, exact: bool = False) -> PackedMatrix:
        return self._packer.gated(gate, up, FP16 if exact else self._kind(gate, up))

    def vocabulary(self, weight: Tensor) -> PackedMatrix:
        return self.matrix(Projection(weight), exact=not self._config.quantization)

    def experts(self, experts: list[Expert], own: range) -> dict[int, PackedExpert]:
        assert self._config.experts
        apart = self._config.experts.swiglu_limit is not None
        return {
            index: PackedExpert(
                (self.matrix(gate), self.matrix(up)) if apart else (self.gated_matrix(gate, up),),
                self.matrix(down),
            )
            for index, (gate, up, down) in zip(own, experts, strict=True)
        }

    def activations(self, values: Tensor) -> Tensor:
        return values.to(torch.float32, copy=True, memory_format=torch.contiguous_format)

    def empty(self, *shape: int) -> Tensor:
        return torch.empty(shape, dtype=torch.float32)

    def mark(self) -> Callable[[], None]:
        return lambda: None

    def step(self, threads: int) -> AbstractContextManager[None]:
        return self._team.working(threads)

    def write_tables(self, writes: list[TableWrite]) -> None:
        for table, first, pages in writes:
            self._planner.page_tables[table][first:] = pages

    def plan(self, segments: list[Segment], rewinds: Tensor | None = None) -> CpuPlan:
        return self._planner.plan(segments, rewinds, self._team.threads)

    def repeat(
        self, work: Callable[[CpuPlan, Buffers], None], plan: CpuPlan, buffers: Buffers
    ) -> None:
        key = work, len(plan.owners), plan.run_count, plan.shared_run_count
        addresses = [tensor.data_ptr() for tensor in (*plan.tables, *buffers)]
        if recording := self._recordings.pop(key, None):
            recording.move_to(addresses)
        else:
            recording = Recording(self._jobs_of(work, plan, buffers), addresses)
        self._recordings[key] = recording
        if len(self._recordings) > RECORDINGS:
            del self._recordings[next(iter(self._recordings))]
        self._team.run(recording)

    def embed(self, table: PackedMatrix, token_ids: Tensor) -> Tensor:
        return table.rows(token_ids.tolist())

    def rms_norm(self, x: Tensor, weight: Tensor, out: Tensor) -> None:
        rows, columns = x.shape
        eps = self._config.norm_eps
        job = NormJob(x.data_ptr(), weight.data_ptr(), out.data_ptr(), rows, columns, eps)
        self._run(Job(norm_task, job, -(-rows // ROWS_PER_ITEM)))

    def linear(self, x: Tensor, matrix: PackedMatrix, out: Tensor, add: bool = False) -> None:
        rows = x.shape[0]
        inputs, scales = (x.data_ptr(), 0) if matrix.kind == FP16 else self._round(x, matrix.depth)
        job = LinearJob(
            inputs,
            out.data_ptr(),
            rows,
            add,
            matrix.panels.data_ptr(),
            matrix.kind,
            _address(matrix.bias),
            matrix.bias is not None,
            matrix.gated,
            matrix.depth,
            matrix.outputs,
            scales,
            _address(matrix.scales),
        )
        self._run(Job(linear_task, job, matrix.groups * -(-rows // TILE_ROWS)))

    def mix(
        self, x: Tensor, scores: Tensor, experts: dict[int, PackedExpert], out: Tensor, add: bool
    ) -> None:
        config = self._config.experts
        assert config
        weights, chosen = scores.softmax(1).topk(config.chosen)
        if config.normalized:
            weights /= weights.sum(1, keepdim=True)
        mixed = torch.zeros_like(x)
        for index in sorted(set(chosen.flatten().tolist()).intersection(experts)):
            gate_up, down = experts[index]
            rows, choices = (chosen == index).nonzero(as_tuple=True)
            inputs, products = x[rows], x.new_empty(len(gate_up), len(rows), down.inputs)
            for matrix, product in zip(gate_up, products, strict=True):
                self.linear(inputs, matrix, product)
            gated = products[0]
            if limit := config.swiglu_limit:
                gate, up = products[0].clamp(max=limit), products[1].clamp(-limit, limit)
                gated = gate * (SWIGLU_ALPHA * gate).sigmoid() * (up + 1)
            outputs = torch.empty_like(inputs)
            self.linear(gated, down, outputs)
            mixed.index_add_(0, rows, outputs * weights[rows, choices, None])
        if add:
            out += mixed
        else:
            out.copy_(mixed)

    def rotate_and_store(
        self, qkv: Tensor, plan: CpuPlan, layer: int, head_norms: Tensor | None
    ) -> None:
        rows, tables = len(plan.owners), plan.tables
        job = StoreJob(
            qkv.data_ptr(),
            _address(head_norms),
            head_norms is not None,
            self._layers[layer],
            rows,
            tables.slots.data_ptr(),
            tables.rotations.data_ptr(),
            tables.overflowed.data_ptr(),
            self._config.norm_eps,
            *self._geometry,
        )
        self._run(Job(store_task, job, -(-rows // ROWS_PER_ITEM)))

    def attend(
        self, qkv: Tensor, plan: CpuPlan, layer: int, out: Tensor, sinks: Tensor | None = None
    ) -> None:
        tables = plan.tables
        for task, runs, count in (
            (attention_task, tables.runs, plan.run_count),
            (merge_task, tables.shared_runs, plan.shared_run_count),
        ):
            if count:
                job = AttentionJob(
                    qkv.data_ptr(),
                    out.data_ptr(),
                    self._layers[layer],
                    self._config.windows[layer] or NO_WINDOW,
                    _address(sinks),
                    sinks is not None,
                    tables.page_tables.data_ptr(),
                    tables.shares.data_ptr(),
                    runs.data_ptr(),
                    count,
                    *self._geometry,
                )
                self._run(Job(task, job, count * self._config.kv_heads))

    def overflowed(self, plan: CpuPlan) -> set[int]:
        return {plan.owners[row] for row in np.flatnonzero(plan.tables.overflowed.numpy())}

    def _kind(self, *parts: Projection) -> int:
        if self._config.quantization:
            return INT8
        return INT16 if HAS_FAST_INTEGERS and all(map(suits_int16, parts)) else FP16

    def _round(self, x: Tensor, pairs: int) -> tuple[int, int]:
        """The addresses of its rows as integers and of their scales, until the next call."""
        rows, columns = x.shape
        size = rows * (pairs + -(-columns // BLOCK_INPUTS))
        if size > self._rounded[-1].shape[0]:
            self._rounded.append(self.empty(2 * size))
        rounded = self._rounded[-1].data_ptr()
        scales = rounded + 4 * rows * pairs
        job = RoundingJob(x.data_ptr(), rounded, scales, rows, columns, 2 * pairs)
        self._run(Job(rounding_task, job, -(-rows // ROWS_PER_ITEM)))
        return rounded, scales

    def _run(self, job: Job) -> None:
        if self._recorded is None:
            self._one_job.write(0, job)
            self._team.run(self._one_job)
        else:
            self._recorded.append(job)

    def _jobs_of(self, work: Callable[..., None], *arguments: Any) -> list[Job]:
        self._recorded = []
        try:
            work(*arguments)
            return self._recorded
        finally:
            self._recorded = None


def _address(tensor: Tensor | None) -> int:
    return 0 if tensor is None else tensor.data_ptr()
