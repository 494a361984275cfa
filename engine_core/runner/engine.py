"""One process's part of a model, on its device: weights, KV pool, and the steps that use them."""

import functools
import hashlib
import operator
from pathlib import Path
from typing import TYPE_CHECKING

import msgspec
import torch
from torch import Tensor

from engine_core.batch import PAGE_TOKENS
from engine_core.config.model import ModelConfig
from engine_core.config.quantization import check_quantization
from engine_core.distributed.process_groups import ProcessGroups
from engine_core.distributed.sharding import Shard
from engine_core.inputs.embedder import Embedder
from engine_core.kv_cache.kv_pool import HostKvPool, KvPool
from engine_core.kv_cache.page_tables import TableWrite
from engine_core.loading.weights import FileCheckpoint, RandomCheckpoint
from engine_core.models.decoder import Decoder
from engine_core.ops.interface import Ops, Segment
from wire_protocol.config.settings import MAX_NUM_SEQS
from wire_protocol.errors import StartupError

if TYPE_CHECKING:
    from engine_core.ops.cuda.graphs import StepGraphs

SAMPLER_TABLES = 4  # of a batch's logits in fp32, that sampling may hold at once


class Step(msgspec.Struct, array_like=True, kw_only=True):
    """What every shard of a rank does next, in this order."""

    copies: list[tuple[int, int]] = []  # (source, target) pages
    table_writes: list[TableWrite] = []
    segments: list[Segment] = []
    wanted: list[int] = []  # for each segment, how many of its last rows
    rows: list[int] = []  # of each rank that shares our experts. With none, nothing is computed
    rewinds: bool = False  # only the leader's device knows how far back some rows really are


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
        rendezvous: str = "",
        dummy: bool = False,
        gpu_share: float | None = 1.0,
        gpu: int | None = None,  # its index, if not that of the shard
        draft: ModelConfig | None = None,
        max_num_seqs: int = 0,
        max_num_batched_tokens: int | None = None,
    ) -> None:
        shard.check(config)
        check_quantization(config.quantization, config, on_gpu=device == "cuda")
        self.folder = folder
        self.config = config
        index = shard.index if gpu is None else gpu
        # A step has up to this many streams with their drafts, and as many prompts.
        self._streams = max(max_num_seqs, MAX_NUM_SEQS)
        self.pool, self.ops = _backend(
            shard.narrow(config), pages, device, index, 2 * self._streams
        )
        self.step_tokens = max_num_batched_tokens or self.ops.step_tokens
        place = self.pool.tensor.device
        self.process_groups = ProcessGroups(shard, rendezvous, on_gpu=place.type == "cuda")
        checkpoint = RandomCheckpoint(place) if dummy else FileCheckpoint(folder)
        self.decoder = Decoder(config, checkpoint, self.ops, self.process_groups)
        if shard.leads:
            self.embedder = Embedder(config, checkpoint, self.decoder)
            checkpoint.refuse_the_rest()
        digests = self.process_groups.compare(
            "weights", checkpoint.digest(shard.index, shard.count)
        )
        weights = functools.reduce(operator.xor, digests)
        identity = f"{config.computation} {weights} {self.pool.layout}"
        self.fingerprint = hashlib.sha256(identity.encode()).hexdigest()[:32]
        self.graphs: StepGraphs | None = None
        if device == "cuda":
            with torch.inference_mode():
                fitting = self._pages_that_fit(gpu_share, draft) if gpu_share else pages or 0
            if fitting < (pages or 1):
                room = max(fitting, 0) * PAGE_TOKENS
                raise StartupError(
                    f"Beside the model, the GPU has room for {room} tokens of KV. "
                    "Use a larger --tp-size or --gpu-memory-utilization, or a smaller model, "
                    "--kv-cache-tokens, --max-num-seqs or --max-num-batched-tokens."
                )
            self.pool.resize(pages or fitting)
            self.graphs = self._capture()

    def forward(self, step: Step, x: Tensor, rewinds: Tensor | None) -> tuple[Tensor, set[int]]:
        """Launches the step on its embedded rows.

        Returns the wanted final states, which the next step may overwrite, and the segments whose
        KV overflowed.
        """
        for source, target in step.copies:
            self.pool.copy_page(source, target)
        if step.table_writes:
            self.ops.write_tables(step.table_writes)
        if not step.rows:
            return x, set()
        if step.segments:
            self.process_groups.copy_from_leader(x)
        if rewinds is not None:
            self.process_groups.copy_from_leader(rewinds)
        segments, wants_all = step.segments, sum(step.wanted) == len(x)
        if self.graphs and max(step.rows) <= self.graphs.max_rows:
            hidden = self.graphs.replay(x, segments, rewinds, max(step.rows))
            return hidden if wants_all else hidden[
                self.decoder.tail_rows(segments, step.wanted)
            ], set()
        if not segments:
            self.decoder.serve_experts(x, step.rows)
            return x, set()
        plan = self.ops.plan(segments, rewinds)
        logits_indices = (
            None if wants_all else self.decoder.logits_indices(segments, step.wanted, rewinds)
        )
        return self.decoder.forward(x, plan, step.rows, logits_indices), self.ops.overflowed(plan)

    @torch.inference_mode()
    def follow(self, step: Step, threads: int) -> None:
        """Launches a step on a shard that gets its input from the leader, and keeps no output."""
        x = self.ops.empty(
            step.rows[self.process_groups.shard.dp_rank] if step.rows else 0,
            self.config.hidden_size,
        )
        rewinds = x.new_empty(len(x), dtype=torch.int64) if step.rewinds else None
        with self.ops.step(threads):
            self.forward(step, x, rewinds)

    def _pages_that_fit(self, share: float, draft: ModelConfig | None) -> int:
        """Runs the largest step over a single page, and measures what memory is left."""
        from engine_core.ops.cuda.pool import GpuKvPool

        assert isinstance(self.pool, GpuKvPool)
        rows, length = self.step_tokens + self._streams, self.config.max_positions
        # Page tables start as zeros, so every position is in page 0.
        plan = self.ops.plan([(0, 0, min(rows - done, length)) for done in range(0, rows, length)])
        x = self.ops.empty(rows, self.config.hidden_size).zero_()
        self.decoder.forward(x, plan, [rows] * self.process_groups.shard.dp_size)
        sampling = SAMPLER_TABLES * self._streams * self.config.vocab_size * 4
        spare = self.pool.gpu.spare_bytes(share) - sampling
        page_bytes = self.pool.page_bytes
        if draft:
            spare -= draft.weight_bytes
            page_bytes += PAGE_TOKENS * draft.kv_bytes_per_token
        return min(self.process_groups.compare("pages", spare // page_bytes))

    @torch.inference_mode()
    def _capture(self) -> "StepGraphs":
        from engine_core.ops.cuda.backend import CudaOps
        from engine_core.ops.cuda.graphs import StepGraphs

        assert isinstance(self.ops, CudaOps)
        ranks = self.process_groups.shard.dp_size
        return StepGraphs(
            self.ops,
            self.config.hidden_size,
            lambda x, plan: self.decoder.forward(x, plan, [len(x)] * ranks),
        )


def _backend(
    config: ModelConfig, pages: int | None, device: str, index: int, tables: int
) -> tuple[KvPool, Ops]:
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
        return gpu_pool, CudaOps(config, gpu_pool, tables)
    raise StartupError(f"The device {device} is not supported. Use --device cpu or cuda.")
