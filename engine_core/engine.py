"""One process's part of a model, on its device: weights, KV pool, and the steps that use them."""

import functools
import hashlib
import operator
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

import msgspec
import torch
from torch import Tensor

from engine_core.batch import PAGE_TOKENS
from engine_core.decoder import Decoder
from engine_core.inputs.embedder import Embedder
from engine_core.kv_pool import HostKvPool, KvPool
from engine_core.mesh import Mesh
from engine_core.model_config import ModelConfig
from engine_core.ops.interface import Ops, Segment
from engine_core.quantization import check_quantization
from engine_core.sharding import Shard
from engine_core.weights import FileCheckpoint, RandomCheckpoint
from wire_protocol.errors import StartupError

if TYPE_CHECKING:
    from engine_core.ops.cuda.graphs import DecodeGraphs

SAMPLER_TABLES = 4  # of a batch's logits in fp32, that sampling may hold at once

# Given the embedded rows, returns the wanted final states and the segments whose KV overflowed.
Finish = Callable[[Tensor], tuple[Tensor, set[int]]]


class Step(msgspec.Struct, array_like=True, kw_only=True):
    """What every shard of a rank does next, in this order."""

    copies: list[tuple[int, int]] = []  # (source, target) pages
    kept: list[tuple[int, int]] = []  # (row of the last step ahead, the slot for its KV)
    segments: list[Segment] = []
    wanted: list[int] = []  # for each segment, how many of its last rows
    rows: list[int] = []  # of each rank that shares our experts. With none, nothing is computed
    decoding: bool = False  # on each of those ranks, every segment is one wanted row
    ahead: bool = False  # KV goes to scratch slots, and nobody waits for the step to end


class Engine:
    """All the shards of a group must be made together. `pages` of None fills a GPU's share.

    That leaves room for a `draft` model with as many pages, whose own `gpu_share` is then None.
    """

    def __init__(
        self,
        folder: Path,
        config: ModelConfig,
        pages: int | None,
        device: str = "cpu",
        *,
        shard: Shard = Shard(),  # noqa: B008 (frozen)
        meeting: str = "",
        dummy: bool = False,
        gpu_share: float | None = 1.0,
        gpu: int | None = None,  # its index, if not that of the shard
        draft: ModelConfig | None = None,
    ) -> None:
        shard.check(config)
        check_quantization(config.quantization, config, on_gpu=device == "cuda")
        self.folder = folder
        self.config = config
        index = shard.index if gpu is None else gpu
        self.pool, self.ops = _backend(shard.narrow(config), pages, device, index)
        place = self.pool.tensor.device
        self.mesh = Mesh(shard, meeting, on_gpu=place.type == "cuda")
        checkpoint = RandomCheckpoint(place) if dummy else FileCheckpoint(folder)
        self.decoder = Decoder(config, checkpoint, self.ops, self.mesh)
        if shard.leads:
            self.embedder = Embedder(config, checkpoint, self.decoder.embed)
            checkpoint.refuse_the_rest()
        digests = self.mesh.compare("weights", checkpoint.digest(shard.index, shard.count))
        weights = functools.reduce(operator.xor, digests)
        identity = f"{config.computation} {weights} {self.pool.layout}"
        self.fingerprint = hashlib.sha256(identity.encode()).hexdigest()[:32]
        self.graphs: DecodeGraphs | None = None
        if device == "cuda":
            with torch.inference_mode():
                fitting = self._pages_that_fit(gpu_share, draft) if gpu_share else pages or 0
            if fitting < (pages or 1):
                room = max(fitting, 0) * PAGE_TOKENS
                raise StartupError(
                    f"Beside the model, the GPU has room for {room} tokens of KV. "
                    "Use a larger --tp-size, a smaller model or a smaller --kv-cache-tokens."
                )
            self.pool.resize(pages or fitting)
            self.graphs = self._capture()

    def begin(self, step: Step) -> Finish:
        """Does all of the step that needs no input yet."""
        for source, target in step.copies:
            self.pool.copy_page(source, target)
        if step.kept:
            assert self.graphs
            self.graphs.keep(step.kept)
        own_rows = sum(segment.end - segment.start for segment in step.segments)
        replay = plan = tails = None
        if self.graphs and step.decoding and max(step.rows) <= self.graphs.max_rows:
            replay = self.graphs.stage(step.segments, max(step.rows), step.ahead)
        elif own_rows:
            plan = self.ops.plan(step.segments)
            if sum(step.wanted) < own_rows:
                tails = self.decoder.tails(step.segments, step.wanted)

        def finish(x: Tensor) -> tuple[Tensor, set[int]]:
            if own_rows:
                self.mesh.copy_from_leader(x)
            if replay:
                return replay(x), set()
            if own_rows:
                return self.decoder.forward(x, plan, step.rows, tails), self.ops.overflowed(plan)
            if step.rows:
                self.decoder.serve_experts(x, step.rows)
            return x, set()

        return finish

    @torch.inference_mode()
    def follow(self, step: Step, threads: int) -> None:
        """A step on a shard that gets its input from the leader, and whose output nobody reads."""
        rows = step.rows[self.mesh.shard.dp_rank] if step.rows else 0
        with self.ops.step(threads):
            self.begin(step)(self.ops.empty(rows, self.config.hidden_size))
        if not step.ahead:
            self.ops.wait()

    def _pages_that_fit(self, share: float, draft: ModelConfig | None) -> int:
        """Runs the largest step over a single page, and measures what memory is left."""
        from engine_core.ops.cuda.pool import SCRATCH_ROWS, GpuKvPool

        assert isinstance(self.pool, GpuKvPool)
        rows = self.ops.chunk_tokens + SCRATCH_ROWS
        plan = self.ops.plan([Segment([0] * rows, 0, rows)])
        x = self.ops.empty(rows, self.config.hidden_size).zero_()
        self.decoder.forward(x, plan, [rows] * self.mesh.shard.dp_size)
        sampling = SAMPLER_TABLES * SCRATCH_ROWS * self.config.vocab_size * 4
        spare = self.pool.gpu.spare_bytes(share) - sampling
        page_bytes = self.pool.page_bytes
        if draft:
            spare -= draft.weight_bytes
            page_bytes += PAGE_TOKENS * draft.kv_bytes_per_token
        return min(self.mesh.compare("pages", spare // page_bytes))

    @torch.inference_mode()
    def _capture(self) -> "DecodeGraphs":
        from engine_core.ops.cuda.backend import CudaOps
        from engine_core.ops.cuda.graphs import DecodeGraphs

        assert isinstance(self.ops, CudaOps)
        ranks = self.mesh.shard.dp_size
        return DecodeGraphs(
            self.config, self.ops, lambda x, plan: self.decoder.forward(x, plan, [len(x)] * ranks)
        )


def _backend(config: ModelConfig, pages: int | None, device: str, index: int) -> tuple[KvPool, Ops]:
    """Each backend needs a compiler that the other does not, so they are imported late."""
    if device == "cpu":
        from engine_core.ops.cpu.target import check_cpu

        check_cpu()
        from engine_core.ops.cpu.backend import CpuOps

        assert pages
        pool = HostKvPool(config, pages)
        return pool, CpuOps(config, pool)
    if device == "cuda":
        from engine_core.ops.cuda.device import Gpu

        gpu = Gpu(index)  # first, as it explains a torch that has neither CUDA nor Triton
        from engine_core.ops.cuda.backend import CudaOps
        from engine_core.ops.cuda.pool import GpuKvPool

        gpu_pool = GpuKvPool(config, 1, gpu)
        return gpu_pool, CudaOps(config, gpu_pool)
    raise StartupError(f"The device {device} is not supported. Use --device cpu or cuda.")
