"""The operations of `Ops` on a GPU. They only launch work, and never wait for it."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext

import torch
from torch import Tensor

from engine_core.config.model import ModelConfig
from engine_core.kv_cache.page_tables import TableWrite
from engine_core.ops.cuda import fp8, linear, mxfp4, rowwise
from engine_core.ops.cuda.attention import Attention
from engine_core.ops.cuda.experts import ExpertMixer, StackedExperts
from engine_core.ops.cuda.linear import CudaMatrix
from engine_core.ops.cuda.plan import CudaPlan, Planner, rewind
from engine_core.ops.cuda.pool import GpuKvPool
from engine_core.ops.cuda.tuning import Tuning
from engine_core.ops.interface import Buffers, Expert, Projection, Segment
from wire_protocol.costs import GPU_CHUNK_TOKENS
from wire_protocol.errors import StartupError

GPU_STEP_TOKENS = 8192


class CudaOps:
    chunk_tokens = GPU_CHUNK_TOKENS
    step_tokens = GPU_STEP_TOKENS

    def __init__(
        self, config: ModelConfig, pool: GpuKvPool, tables: int, tuning: Tuning | None = None
    ) -> None:
        """`tables` is the most sequences in a step."""
        self._config = config
        self.pool = pool
        self._gpu = gpu = pool.gpu
        if config.quantization and not gpu.has_fp8:
            raise StartupError(
                "--quantization fp8 needs an Ada or Hopper GPU, or a later one. Leave it out."
            )
        self._tuning = tuning = tuning or Tuning(gpu.capability, gpu.processors)
        heads = config.heads, config.kv_heads, config.head_dim
        self._attention = Attention(*heads, tuning, gpu.device)
        self.planner = Planner(config, self._attention, gpu, tables)
        self._mixer = config.experts and ExpertMixer(config.experts, tuning, gpu.device)

    def matrix(self, *parts: Projection, exact: bool = False) -> CudaMatrix:
        biases = [part.bias for part in parts if part.bias is not None]
        bias = self._joined(biases) if biases else None
        weights = [part.weight for part in parts]
        if scales := [part.scales for part in parts if part.scales is not None]:
            return CudaMatrix(*mxfp4.lay_out(self._joined(weights), self._joined(scales)), bias)
        if self._config.quantization and not exact:
            return CudaMatrix(*fp8.round_weight(parts, self._gpu.device), bias)
        return CudaMatrix(self._joined(weights), None, bias)

    def gated_matrix(self, gate: Projection, up: Projection, exact: bool = False) -> CudaMatrix:
        return self.matrix(gate, up, exact=exact)._replace(gated=True)

    def vocabulary(self, weight: Tensor) -> CudaMatrix:
        return self.matrix(Projection(weight), exact=True)

    def experts(self, experts: list[Expert], own: range) -> StackedExperts:
        gate_up = self.matrix(*(part for each in experts for part in (each.gate, each.up)))
        down = self.matrix(*(each.down for each in experts))
        return StackedExperts(gate_up._replace(gated=True), down, own)

    def activations(self, values: Tensor) -> Tensor:
        return self._joined([values])

    def empty(self, *shape: int) -> Tensor:
        return torch.empty(shape, dtype=self._gpu.dtype, device=self._gpu.device)

    def step(self, threads: int) -> AbstractContextManager[None]:
        return nullcontext()

    def mark(self) -> Callable[[], None]:
        return self._gpu.mark()

    def write_tables(self, writes: list[TableWrite]) -> None:
        self.planner.write_tables(writes)

    def plan(self, segments: list[Segment], rewinds: Tensor | None = None) -> CudaPlan:
        arrays = self.planner.arrays(segments)
        lengths = [*map(len, arrays)]
        packed = self.planner.pack(arrays, lengths)
        rewind(packed, rewinds)
        return self.planner.unpack(packed, lengths)

    def repeat(
        self, work: Callable[[CudaPlan, Buffers], None], plan: CudaPlan, buffers: Buffers
    ) -> None:
        work(plan, buffers)  # `StepGraphs` replays whole steps instead

    def embed(self, table: CudaMatrix, token_ids: Tensor) -> Tensor:
        return table.values.index_select(0, token_ids)

    def rms_norm(self, x: Tensor, weight: Tensor, out: Tensor) -> None:
        rowwise.rms_norm(x, weight, out, self._config.norm_eps, self._tuning)

    def linear(self, x: Tensor, matrix: CudaMatrix, out: Tensor, add: bool = False) -> None:
        if linear.multiply(x, matrix, out, add, self._tuning):
            return
        weight, scales, bias, gated = matrix
        if scales is not None:
            product = fp8.product(x, weight, scales, out.shape[1] * (1 + gated))
            if bias is not None:
                product += bias
            if gated:
                rowwise.silu_gate(product, out, self._tuning)
            elif add:
                out += product
            else:
                out.copy_(product)
        elif gated:
            rowwise.silu_gate(torch.nn.functional.linear(x, weight, bias), out, self._tuning)
        elif add:
            out.addmm_(x, weight.T)
            if bias is not None:
                out += bias
        elif bias is None:
            torch.mm(x, weight.T, out=out)
        else:
            torch.addmm(bias, x, weight.T, out=out)

    def mix(
        self, x: Tensor, scores: Tensor, experts: StackedExperts, out: Tensor, add: bool
    ) -> None:
        assert self._mixer
        self._mixer(x, scores, experts, out, add)

    def rotate_and_store(
        self, qkv: Tensor, plan: CudaPlan, layer: int, head_norms: Tensor | None
    ) -> None:
        pages, eps = self.pool.tensor[:, :, layer], self._config.norm_eps
        rowwise.rotate_and_store(
            qkv, plan.slots, plan.rotations, pages, head_norms, eps, self._tuning
        )

    def attend(
        self, qkv: Tensor, plan: CudaPlan, layer: int, out: Tensor, sinks: Tensor | None = None
    ) -> None:
        pages, window = self.pool.tensor[:, :, layer], self._config.windows[layer]
        tables, work_lists = self.planner.page_tables, plan.work_lists[window]
        self._attention(qkv, pages, tables, plan.positions, work_lists, window, sinks, out)

    def overflowed(self, plan: CudaPlan) -> set[int]:
        return set()  # the pool's type is that of the activations

    def _joined(self, parts: list[Tensor]) -> Tensor:
        first, lengths = parts[0], [*map(len, parts)]
        dtype = self._gpu.dtype if first.is_floating_point() else first.dtype
        joined = torch.empty(sum(lengths), *first.shape[1:], dtype=dtype, device=self._gpu.device)
        for target, part in zip(joined.split(lengths), parts, strict=True):
            target.copy_(part)
        return joined
