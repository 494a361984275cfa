"""The operations that have CPU kernels, and the recording that replays a pass without Python."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from itertools import groupby
from typing import Any, NamedTuple

import torch
from torch import Tensor

from engine_core.config.model import ModelConfig
from engine_core.kv_cache.kv_pool import KvPool
from engine_core.ops.cpu.attention import AttentionJob, attention_task, merge_task
from engine_core.ops.cpu.jobs import JobTable, KernelJob, Recording
from engine_core.ops.cpu.linear import FP16, INT8, INT16, QUANTIZED
from engine_core.ops.cpu.metadata import CpuMetadata, HeadShape, with_runs
from engine_core.ops.cpu.mixer import ExpertMixer, GroupedMatrices, PackedExperts
from engine_core.ops.cpu.packing import PackedMatrix, Packer, address, suits_int16
from engine_core.ops.cpu.products import BLOCK_INPUTS
from engine_core.ops.cpu.rounding import RoundingJob, rounding_task
from engine_core.ops.cpu.rowwise import ROWS_PER_ITEM, NormJob, StoreJob, norm_task, store_task
from engine_core.ops.cpu.target import HAS_FAST_INTEGERS
from engine_core.ops.cpu.team import Team
from engine_core.ops.cpu.tile import TILE_ROWS
from engine_core.ops.interface import Expert, Experts, ForwardBatch, Matrix, Routing, Segment
from engine_core.ops.reference.backend import Ops, PlainExperts, PlainMatrix
from engine_core.quantization import rounded
from engine_core.quantization.base import FLOATS, Projection, shared_method
from engine_core.quantization.grouped import GroupedMethod

NO_WINDOW = 1 << 40
RECORDINGS = 256  # This many passes are kept, and each takes about 2 KiB a layer.


class _TorchCall(NamedTuple):
    """Python code between a recorded pass's kernels."""

    function: Callable[..., None]
    arguments: list[Any]  # The classes of the batch and its metadata stand for the current ones.

    def replay(self, batch: ForwardBatch) -> None:
        current = {id(ForwardBatch): batch, id(CpuMetadata): batch.metadata}
        self.function(*(current.get(id(argument), argument) for argument in self.arguments))


class _LayerCache(NamedTuple):
    address: int
    geometry: tuple[int, int, int, int, int]  # The jobs that touch the pool end with these fields.

    @classmethod
    def of(cls, pool: KvPool, layer: int) -> "_LayerCache":
        pages, scales = pool.layer_pages(layer), pool.scales(layer).data_ptr()
        group = pool.group_of[layer], len(pool.groups)
        return cls(pages.data_ptr(), (pages.stride(0), pages.stride(1), *group, scales))


class CpuOps(Ops):
    def __init__(self, config: ModelConfig, pool: KvPool) -> None:
        super().__init__(config, pool)
        # What is left to torch is small, and its threads would compete with the team's.
        torch.set_num_threads(1)
        self._packer = Packer()
        self._team = Team()
        self._one_job = JobTable(1)
        self._recorded: list[Any] | None = None  # While recording, this gathers jobs and calls.
        self._recordings: dict[Any, list[Recording | _TorchCall]] = {}  # The last one used is last.
        self._scratch: dict[tuple[str, int], Tensor] = {}
        self._shapes = [HeadShape(config.heads, s.kv_heads, s.head_dim) for s in config.cache_specs]
        self._layers = [_LayerCache.of(pool, layer) for layer in range(config.layers)]
        # Each is twice the last or more. None is freed, since recorded jobs may point into it.
        self._rounded = [self.empty(0)]
        experts = config.experts
        self._mixer = experts and ExpertMixer(experts, self.scratch, self._round, self._run)

    def matrix(self, *parts: Projection, gated: bool = False, exact: bool = False) -> Matrix:
        method = shared_method(parts)
        if isinstance(method, GroupedMethod):
            kind = QUANTIZED
        elif method is rounded.INT8:
            kind = INT8
        elif method is FLOATS:
            as_integers = HAS_FAST_INTEGERS and not exact and all(map(suits_int16, parts))
            kind = INT16 if as_integers else FP16
        else:
            return super().matrix(*parts, gated=gated)
        return self._packer.pack(parts, kind, gated)

    def experts(self, experts: list[Expert], own: range, routing: Routing) -> Experts:
        plain = super().experts(experts, own, routing)
        if any(isinstance(each, PlainMatrix) for each in plain.gate_ups + plain.downs):
            return plain
        activation = self._config.activation
        gate_up, down = (
            GroupedMatrices(each, activation) for each in (plain.gate_ups, plain.downs)
        )
        return PackedExperts(gate_up, down, own, routing)

    def scratch(self, name: str, rows: int, width: int) -> Tensor:
        """The same memory serves every pass, so that recordings can point into it."""
        memory = self._scratch.get((name, width))
        if memory is None or memory.shape[0] < rows:
            memory = self._scratch[name, width] = self.empty(2 * rows, width)
            self._recordings.clear()
        return memory[:rows]

    def step(self, threads: int) -> AbstractContextManager[None]:
        return self._team.working(threads)

    def plan(self, segments: list[Segment], rewinds: Tensor | None = None) -> CpuMetadata:
        return with_runs(super().plan(segments, rewinds), self._shapes, self._team.threads)

    def repeat(self, work: Callable[[ForwardBatch], None], batch: ForwardBatch) -> None:
        batch.residual = self.scratch("residual", *batch.residual.shape).copy_(batch.residual)
        metadata, addresses = batch.metadata, batch.metadata.addresses
        counts = ((len(each.runs), len(each.shared_runs)) for each in metadata.work.values())
        key = work, batch.rows, *counts
        stages = self._recordings.pop(key, None) or self._record(work, batch)
        self._recordings[key] = stages
        if len(self._recordings) > RECORDINGS:
            del self._recordings[next(iter(self._recordings))]
        for stage in stages:
            if isinstance(stage, _TorchCall):
                stage.replay(batch)
            else:
                stage.move_to(addresses)
                self._team.run(stage)

    def call(self, function: Callable[..., None], *arguments: Any) -> None:
        if self._recorded is None:
            function(*arguments)
        else:
            kept = [type(x) if isinstance(x, ForwardBatch | CpuMetadata) else x for x in arguments]
            self._recorded.append(_TorchCall(function, kept))

    def embed(self, table: PackedMatrix, token_ids: Tensor) -> Tensor:
        return table.rows(token_ids.tolist())

    def rms_norm(self, x: Tensor, weight: Tensor, out: Tensor, kept: float = 0.0) -> None:
        rows, columns = x.shape
        eps = self._config.norm_eps
        job = NormJob(x.data_ptr(), weight.data_ptr(), out.data_ptr(), rows, columns, eps, kept)
        self._run(KernelJob(norm_task, job, -(-rows // ROWS_PER_ITEM)))

    def linear(self, x: Tensor, matrix: Matrix, out: Tensor, add: bool = False) -> None:
        if isinstance(matrix, PlainMatrix):
            super().linear(x, matrix, out, add)
            return
        rows = x.shape[0]
        inputs = self._round(x, matrix.depth) if matrix.takes_integers else (x.data_ptr(), 0)
        job = matrix.job(*inputs, out.data_ptr(), rows, add, self._config.activation)
        self._run(KernelJob(matrix.task, job, matrix.groups * -(-rows // TILE_ROWS)))

    def mix(self, x: Tensor, scores: Tensor, experts: Experts, out: Tensor, add: bool) -> None:
        assert self._mixer
        mix = super().mix if isinstance(experts, PlainExperts) else self._mixer
        mix(x, scores, experts, out, add)

    def rotate_and_store(
        self, qkv: Tensor, metadata: CpuMetadata, layer: int, head_norms: Tensor | None
    ) -> None:
        rows, spec = len(metadata.owners), self._config.cache_specs[layer]
        job = StoreJob(
            qkv.data_ptr(),
            address(head_norms),
            head_norms is not None,
            self._layers[layer].address,
            rows,
            metadata.slots.data_ptr(),
            metadata.rotations.data_ptr(),
            self._rotations.angles,
            bool(self._rotations.growth),
            *self._rotations.of_layer[layer],
            self._config.value_norm,
            metadata.overflowed.data_ptr(),
            self._config.norm_eps,
            self._config.heads,
            spec.stored_heads,
            spec.head_dim,
            *self._layers[layer].geometry,
        )
        self._run(KernelJob(store_task, job, -(-rows // ROWS_PER_ITEM)))

    def attend(
        self, qkv: Tensor, metadata: CpuMetadata, layer: int, out: Tensor, sinks: Tensor | None
    ) -> None:
        spec, work = self._config.cache_specs[layer], metadata.work[self._shapes[layer]]
        for task, runs in ((attention_task, work.runs), (merge_task, work.shared_runs)):
            if count := len(runs):
                job = AttentionJob(
                    qkv.data_ptr(),
                    out.data_ptr(),
                    self._layers[layer].address,
                    spec.window or NO_WINDOW,
                    address(sinks),
                    sinks is not None,
                    metadata.page_tables.data_ptr(),
                    work.shares.data_ptr(),
                    runs.data_ptr(),
                    count,
                    qkv.stride(0),
                    *self._shapes[layer],
                    *self._layers[layer].geometry,
                )
                self._run(KernelJob(task, job, count * spec.kv_heads))

    def _round(self, x: Tensor, pairs: int) -> tuple[int, int]:
        """Rounds `x`, and returns the addresses of its integers and scales, until the next call."""
        rows, columns = x.shape
        size = rows * (pairs + -(-columns // BLOCK_INPUTS))
        if size > self._rounded[-1].shape[0]:
            self._rounded.append(self.empty(2 * size))
        integers = self._rounded[-1].data_ptr()
        scales = integers + 4 * rows * pairs
        job = RoundingJob(x.data_ptr(), integers, scales, rows, columns, 2 * pairs)
        self._run(KernelJob(rounding_task, job, -(-rows // ROWS_PER_ITEM)))
        return integers, scales

    def _run(self, job: KernelJob) -> None:
        if self._recorded is None:
            self._one_job.write(0, job)
            self._team.run(self._one_job)
        else:
            self._recorded.append(job)

    def _record(
        self, work: Callable[..., None], batch: ForwardBatch
    ) -> list[Recording | _TorchCall]:
        """Returns the calls that `work` makes, and a recording of each run of jobs between them."""
        recorded: list[Any] = []
        self._recorded = recorded
        try:
            work(batch)
        finally:
            self._recorded = None
        stages: list[Recording | _TorchCall] = []
        for kind, group in groupby(recorded, type):
            run = [*group]
            stages += run if kind is _TorchCall else [Recording(run, batch.metadata.addresses)]
        return stages
