"""The operations of `Ops` on a GPU. They only launch work, and never wait for it."""

from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

from engine_core.config.model import ModelConfig
from engine_core.kv_cache.page_tables import TableWrite
from engine_core.ops.cuda import fp8, linear, mxfp4, quantized, rowwise
from engine_core.ops.cuda.attention import PagedAttention
from engine_core.ops.cuda.experts import ExpertMixer, StackedExperts
from engine_core.ops.cuda.linear import CudaMatrix
from engine_core.ops.cuda.metadata import CudaMetadata, MetadataBuilder, rewind
from engine_core.ops.cuda.pool import GpuKvPool
from engine_core.ops.cuda.tuning import Tuning
from engine_core.ops.interface import Expert, Matrix, Routing, Segment
from engine_core.ops.reference.backend import Ops, PlainMatrix
from engine_core.quantization.base import FLOATS, Projection, shared_method
from engine_core.quantization.grouped import MXFP4, WHOLE_ROW, GroupedMethod
from engine_core.quantization.rounded import FP8
from wire_protocol.costs import GPU_CHUNK_TOKENS
from wire_protocol.errors import StartupError

GPU_STEP_TOKENS = 8192


class CudaOps(Ops):
    chunk_tokens = GPU_CHUNK_TOKENS
    step_tokens = GPU_STEP_TOKENS

    def __init__(
        self, config: ModelConfig, pool: GpuKvPool, tables: int, tuning: Tuning | None = None
    ) -> None:
        """`tables` is the most sequences in a step."""
        super().__init__(config, pool)
        self.pool = pool
        self._gpu = gpu = pool.gpu
        self._dtype = gpu.dtype
        if config.quantization and not gpu.has_fp8:
            raise StartupError(
                "--quantization fp8 needs an Ada or Hopper GPU, or a later one. Leave it out."
            )
        self._tuning = tuning = tuning or Tuning(gpu.capability, gpu.processors)
        self._specs = [replace(spec, source=None) for spec in config.cache_specs]
        self._attention = {
            spec: PagedAttention(config.heads, spec.kv_heads, spec.head_dim, tuning, gpu.device)
            for spec in dict.fromkeys(self._specs)
        }
        self.builder = MetadataBuilder(config, self._attention, self._rotations, pool, tables)
        self._mixer = config.experts and ExpertMixer(config.experts, tuning, gpu.device)

    def matrix(self, *parts: Projection, gated: bool = False, exact: bool = False) -> Matrix:
        biases = [part.bias for part in parts if part.bias is not None]
        bias = self._joined(biases) if biases else None
        method, weights = shared_method(parts), [part.weight for part in parts]
        activation = self._config.activation
        if method is FLOATS:
            return CudaMatrix(self._joined(weights), None, bias, gated, activation)
        if method is FP8:
            return CudaMatrix(*fp8.round_weight(parts, self._device), bias, gated, activation)
        if isinstance(method, GroupedMethod):
            return self._quantized(parts, method)._replace(
                bias=bias, gated=gated, activation=activation
            )
        return super().matrix(*parts, gated=gated)

    def router(self, part: Projection) -> Matrix:
        """Models with sigmoid scores are trained to route in fp32, as close calls are common."""
        assert self._config.experts
        in_fp32 = self._config.experts.sigmoid and part.scales is None
        return self.floats(part.weight) if in_fp32 else super().router(part)

    def scores(self, x: Tensor, router: Matrix) -> Tensor:
        return x.float() @ router.T if isinstance(router, Tensor) else super().scores(x, router)

    def experts(self, experts: list[Expert], own: range, routing: Routing) -> StackedExperts:
        gate_ups = (part for each in experts for part in (each.gate, each.up))
        downs = (each.down for each in experts)
        return StackedExperts(self.matrix(*gate_ups, gated=True), self.matrix(*downs), own, routing)

    def mark(self) -> Callable[[], None]:
        return self._gpu.mark()

    def write_tables(self, writes: list[TableWrite]) -> None:
        self.builder.write_tables(writes)

    def plan(self, segments: list[Segment], rewinds: Tensor | None = None) -> CudaMetadata:
        arrays = self.builder.arrays(segments)
        lengths = [*map(len, arrays)]
        packed = self.builder.pack(arrays, lengths)
        rewind(packed, rewinds)
        return self.builder.unpack(packed, lengths)

    def embed(self, table: CudaMatrix, token_ids: Tensor) -> Tensor:
        return table.values.index_select(0, token_ids)

    def rms_norm(self, x: Tensor, weight: Tensor, out: Tensor, kept: float = 0.0) -> None:
        rowwise.rms_norm(x, weight, out, self._config.norm_eps, kept, self._tuning)

    def linear(self, x: Tensor, matrix: Matrix, out: Tensor, add: bool = False) -> None:
        if isinstance(matrix, PlainMatrix):
            super().linear(x, matrix, out, add)
            return
        if linear.multiply(x, matrix, out, add, self._tuning):
            return
        weight, scales, bias, gated, activation = matrix[:5]
        if scales is not None:
            product = fp8.product(x, weight, scales, out.shape[1] * (1 + gated))
            if bias is not None:
                product += bias
            if gated:
                rowwise.activate(product, out, activation, self._tuning)
            elif add:
                out += product
            else:
                out.copy_(product)
        elif gated:
            product = torch.nn.functional.linear(x, weight, bias)
            rowwise.activate(product, out, activation, self._tuning)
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
        self, qkv: Tensor, metadata: CudaMetadata, layer: int, head_norms: Tensor | None
    ) -> None:
        pages, eps = self.pool.layer_pages(layer), self._config.norm_eps
        group, stored = self.pool.group_of[layer], self._config.cache_specs[layer].stored_heads
        rowwise.rotate_and_store(
            qkv,
            metadata.slots,
            group,
            metadata.rotations,
            self._rotations,
            layer,
            pages,
            stored,
            head_norms,
            self._config.value_norm,
            eps,
            self._tuning,
        )

    def attend(
        self, qkv: Tensor, metadata: CudaMetadata, layer: int, out: Tensor, sinks: Tensor | None
    ) -> None:
        spec, lists = self._specs[layer], metadata.work_lists[self._specs[layer]]
        cache = self.pool.layer_pages(layer), self.builder.page_tables, self.pool.group_of[layer]
        self._attention[spec](qkv, *cache, metadata.positions, lists, spec.window, sinks, out)

    def overflowed(self, metadata: CudaMetadata) -> set[int]:
        return set()  # The pool has the type of the activations, so nothing overflows.

    def _quantized(self, parts: tuple[Projection, ...], method: GroupedMethod) -> CudaMatrix:
        codes = quantized.join_codes(parts, self._device)
        by_kind = zip(*((part.scales, part.zeros, part.factors) for part in parts), strict=True)
        scales, zeros, factors = (quantized.join(each, self._device) for each in by_kind)
        assert scales is not None
        if method == MXFP4:
            return CudaMatrix(*mxfp4.lay_out(codes, scales), None)
        if method.fp8_inputs and method.group == WHOLE_ROW and self._gpu.has_fp8:
            return CudaMatrix(*fp8.lay_out(codes, scales), None)
        values = mxfp4.lay_out_codes(codes) if method.bits == 4 else codes
        return CudaMatrix(values, scales, None, method=method, zeros=zeros, factors=factors)

    def _joined(self, parts: list[Tensor]) -> Tensor:
        first, lengths = parts[0], [*map(len, parts)]
        joined = self.empty(sum(lengths), *first.shape[1:])
        for target, part in zip(joined.split(lengths), parts, strict=True):
            target.copy_(part)
        return joined
