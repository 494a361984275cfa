"""One process's part of a model, on its device: weights, KV pool, and the steps that use them."""

import functools
import hashlib
import logging
import operator
from pathlib import Path
from typing import TYPE_CHECKING

import msgspec
import torch
from torch import Tensor

from engine_core.batch import MAX_ROWS_WITH_DRAFTS, PAGE_TOKENS
from engine_core.config.cache_spec import group_layers
from engine_core.config.model import ModelConfig
from engine_core.config.quantization import check_quantization
from engine_core.distributed.process_groups import ProcessGroups
from engine_core.distributed.sharding import Shard
from engine_core.inputs.embedder import Embedder
from engine_core.kv_cache.kv_pool import HostKvPool, KvPool
from engine_core.kv_cache.page_tables import TableWrite
from engine_core.loading.model_files import weight_files
from engine_core.loading.weights import Checkpoint, RandomCheckpoint
from engine_core.models.decoder import Decoder
from engine_core.ops.interface import Segment
from engine_core.ops.reference.backend import Ops
from engine_core.runner.kv_scales import fit_kv_scales
from wire_protocol.errors import StartupError

if TYPE_CHECKING:
    from engine_core.ops.cuda.graphs import StepGraphs

log = logging.getLogger(__name__)

SAMPLER_TABLES = 4  # Sampling may hold this many fp32 copies of a batch's logits at once.


class Step(msgspec.Struct, array_like=True, kw_only=True):
    """What every shard of a rank does next, in this order."""

    copies: list[tuple[int, int]] = []  # These are (source, target) pages.
    table_writes: list[TableWrite] = []
    segments: list[Segment] = []
    wanted: list[int] = []  # This many last rows of each segment give logits.
    rows: list[int] = []  # Each DP rank has this many. If it is empty, nothing is computed.
    rewinds: bool = False  # Some rows lie further back, and only the leader's device knows how far.


class Engine:
    """One shard's engine. All the shards of a group must be made at the same time.

    The pool has `pages` for each cache group, or with None it fills `gpu_share` of the GPU.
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
        gpu: int | None = None,  # This is the GPU's index, if it is not the shard's.
        draft: ModelConfig | None = None,
        max_num_seqs: int = 0,
        max_num_batched_tokens: int | None = None,
        reference: bool = False,  # The plain torch backend then runs everything, in given `pages`.
    ) -> None:
        shard.check(config)
        if not reference:
            check_quantization(config.quantization, on_gpu=device == "cuda")
        self.folder = folder
        self.config = config
        index = shard.index if gpu is None else gpu
        # A step has up to this many rows of streams and their drafts, and as many prompts.
        self._streams = max(max_num_seqs, MAX_ROWS_WITH_DRAFTS)
        self.pool, self.ops = _backend(
            config, shard, pages, device, index, 2 * self._streams, reference
        )
        self.step_tokens = max_num_batched_tokens or self.ops.step_tokens
        place = self.pool.tensor.device
        self.process_groups = ProcessGroups(shard, rendezvous, on_gpu=place.type == "cuda")
        unused = config.unused_tensors
        checkpoint = RandomCheckpoint(place) if dummy else Checkpoint(weight_files(folder), unused)
        self.decoder = Decoder(config, checkpoint, self.ops, self.process_groups)
        if shard.leads:
            self.embedder = Embedder(config, checkpoint, self.decoder)
            checkpoint.refuse_the_rest()
        if device == "cpu":
            fit_kv_scales(self.pool, self.process_groups, self._probe)
        digest = checkpoint.digest(shard.index, shard.count)
        weights = functools.reduce(operator.xor, self.process_groups.compare("weights", digest))
        identity = f"{config.computation} {weights} {self.pool.layout}"
        self.fingerprint = hashlib.sha256(identity.encode()).hexdigest()[:32]
        self.graphs: StepGraphs | None = None
        if device == "cuda" and not reference:
            with torch.inference_mode():
                fitting = self._pages_that_fit(gpu_share, draft) if gpu_share else pages or 0
            if fitting < (pages or 1):
                room = max(fitting, 0) * PAGE_TOKENS
                raise StartupError(
                    f"Beside the model, the GPU has room for {room} tokens of KV. "
                    "Use a larger --tp-size or --gpu-memory-utilization, or a smaller model, "
                    "--kv-cache-tokens, --max-num-seqs or --max-num-batched-tokens."
                )
            self.pool.resize((pages or fitting) * len(self.pool.groups))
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
            if not wants_all:
                hidden = hidden[self.decoder.last_rows(segments, step.wanted)]
            return hidden, set()
        if not segments:
            self.decoder.serve_experts(x, step.rows)
            return x, set()
        metadata = self.ops.plan(segments, rewinds)
        wanted = None if wants_all else self.decoder.logits_indices(segments, step.wanted, rewinds)
        return self.decoder.forward(x, metadata, step.rows, wanted), self.ops.overflowed(metadata)

    @torch.inference_mode()
    def follow(self, step: Step, threads: int) -> None:
        """Launches a step on a shard that gets its input from the leader, and keeps no output."""
        rows = step.rows[self.process_groups.shard.dp_rank] if step.rows else 0
        x = self.ops.empty(rows, self.config.input_width)
        rewinds = x.new_empty(len(x), dtype=torch.int64) if step.rewinds else None
        with self.ops.step(threads):
            self.forward(step, x, rewinds)

    @torch.inference_mode()
    def _probe(self, rows: int) -> None:
        """Stores the KV of that many rows of noise, the same on every shard, in the first pages."""
        noise = torch.Generator().manual_seed(0)
        x = self.ops.activations(torch.randn(rows, self.config.input_width, generator=noise))
        self.ops.write_tables([TableWrite(0, 0, [*range(len(self.pool.groups))])])
        with self.ops.step(1):
            dp_rows = [rows] * self.process_groups.shard.dp_size
            self.decoder.forward(x, self.ops.plan([(0, 0, rows)]), dp_rows)

    def _pages_that_fit(self, share: float, draft: ModelConfig | None) -> int:
        """Runs the largest step over a single page, and measures what memory is left."""
        from engine_core.ops.cuda.pool import GpuKvPool

        assert isinstance(self.pool, GpuKvPool)
        rows, length = self.step_tokens + self._streams, self.config.max_positions
        # Page tables start as zeros, so every position is in page 0.
        segments = [(0, 0, min(rows - done, length)) for done in range(0, rows, length)]
        x = self.ops.empty(rows, self.config.input_width).zero_()
        self.decoder.forward(x, self.ops.plan(segments), [rows] * self.process_groups.shard.dp_size)
        sampling = SAMPLER_TABLES * self._streams * self.config.vocab_size * 4
        spare = self.pool.gpu.spare_bytes(share) - sampling
        spare -= draft.weight_bytes if draft else 0
        page_bytes = PAGE_TOKENS * self.process_groups.shard.kv_bytes_per_token(self.config, draft)
        return min(self.process_groups.compare("pages", spare // page_bytes))

    @torch.inference_mode()
    def _capture(self) -> "StepGraphs":
        from engine_core.ops.cuda.backend import CudaOps
        from engine_core.ops.cuda.graphs import StepGraphs

        assert isinstance(self.ops, CudaOps)
        ranks = self.process_groups.shard.dp_size
        return StepGraphs(
            self.ops,
            self.config,
            lambda x, metadata: self.decoder.forward(x, metadata, [len(x)] * ranks),
        )


def _backend(
    model: ModelConfig,
    shard: Shard,
    pages: int | None,
    device: str,
    index: int,
    tables: int,
    reference: bool,
) -> tuple[KvPool, Ops]:
    """Makes the pool and the backend. Imports are late, as each backend has its own compiler."""
    config, groups = shard.narrow(model), len(group_layers(model.cache_specs))
    if device == "cpu":
        from engine_core.ops.cpu.target import CAN_RUN_KERNELS

        assert pages
        pool = HostKvPool(model.cache_specs, pages * groups, shard.tp_size)
        if not CAN_RUN_KERNELS:
            log.warning(
                "this CPU lacks F16C, so the model runs in plain torch, which is much slower. In a "
                "virtual machine, choose the CPU type host or x86-64-v3. Leave NUMBA_CPU_NAME unset"
            )
        if reference or not CAN_RUN_KERNELS:
            return pool, Ops(config, pool)
        from engine_core.ops.cpu.backend import CpuOps

        return pool, CpuOps(config, pool)
    if device == "cuda":
        from engine_core.ops.cuda.device import Gpu

        gpu = Gpu(index)  # This comes first, as it explains a torch with no CUDA or Triton.
        from engine_core.ops.cuda.backend import CudaOps
        from engine_core.ops.cuda.pool import GpuKvPool

        if reference:
            assert pages
            gpu_pool = GpuKvPool(model.cache_specs, pages * groups, gpu, shard.tp_size)
            return gpu_pool, Ops(config, gpu_pool)
        # It grows once the weights are in.
        gpu_pool = GpuKvPool(model.cache_specs, 1, gpu, shard.tp_size)
        return gpu_pool, CudaOps(config, gpu_pool, tables)
    raise StartupError(f"The device {device} is not supported. Use --device cpu or cuda.")
