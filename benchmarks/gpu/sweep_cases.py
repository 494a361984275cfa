"""The work that each tiling is timed on: one operation of a real model, over several layers."""

import random
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

from engine_core.batch import PAGE_TOKENS
from engine_core.config.model import ModelConfig
from engine_core.config.quantization import MX_GROUP
from engine_core.kv_cache.page_tables import TableWrite
from engine_core.ops.cuda import mxfp4
from engine_core.ops.cuda.backend import CudaOps
from engine_core.ops.cuda.experts import StackedExperts
from engine_core.ops.cuda.linear import CudaMatrix
from engine_core.ops.cuda.pool import GpuKvPool
from engine_core.ops.cuda.tuning import Tuning
from engine_core.quantization.grouped import GroupedMethod
from engine_core.quantization.rounded import FP8

Work = Callable[[], Tensor]

# These are what AWQ and FP8 in blocks load as.
GROUPED_METHODS = {
    "int4": GroupedMethod("int4", 128, torch.float16, has_zeros=True),
    "e4m3": GroupedMethod("e4m3", 128, torch.float32),
}


@dataclass
class Case(ABC):
    """Its data is made on first use, so that a case can be sent to a process that compiles."""

    label: str
    config: ModelConfig
    layers: int  # Each has its own data, so that none is found in the L2 cache.
    gpu: Any = None

    @abstractmethod
    def work(self, tuning: Tuning) -> Work: ...

    def yardstick(self) -> tuple[str, Work] | None:
        """Returns the same work as done by a library that comes with torch."""
        return None

    def _noise(self, *shape: int, scale: float = 1.0) -> Tensor:
        return torch.empty(shape, dtype=self.gpu.dtype, device=self.gpu.device).normal_(0, scale)

    def _matrix(self, outputs: int, inputs: int, form: str, gated: bool) -> CudaMatrix:
        device = self.gpu.device
        gate = gated, self.config.activation
        if form == "mxfp4":
            values = torch.randint(256, (outputs, inputs // 2), dtype=torch.uint8, device=device)
            scales = values.new_full((outputs, inputs // MX_GROUP), 120)
            return CudaMatrix(*mxfp4.lay_out(values, scales), None, *gate)
        if method := GROUPED_METHODS.get(form):
            shape = outputs, inputs * method.bits // 8
            codes = torch.randint(256, shape, dtype=torch.uint8, device=device) & 0xBF  # No NaN.
            scales = self._noise(outputs, -(-inputs // method.group), scale=inputs**-0.5)
            zeros = torch.ones_like(scales, dtype=torch.int8) if method.has_zeros else None
            codes = codes.view(torch.int16) if method.bits == 4 else codes
            return CudaMatrix(codes, scales.to(method.scale_type), None, *gate, method, zeros)
        values = self._noise(outputs, inputs, scale=inputs**-0.5)
        if form == "fp8":
            return CudaMatrix(
                values.to(FP8.dtype), torch.ones(1, outputs, device=device), None, *gate
            )
        return CudaMatrix(values, None, None, *gate)

    def _ops(self, tuning: Tuning) -> CudaOps:
        config = replace(
            self.config, cache_specs=self.config.cache_specs[:1], max_positions=PAGE_TOKENS
        )
        return CudaOps(config, GpuKvPool(config.cache_specs, 1, self.gpu), 1, tuning)


@dataclass
class AttentionCase(Case):
    spans: tuple[tuple[int, int], ...] = ()  # Each sequence computes these positions.

    @cached_property
    def _data(self) -> tuple[GpuKvPool, list[TableWrite], Tensor]:
        counts = [-(-end // PAGE_TOKENS) for _, end in self.spans]
        counts = [count * len(self.config.sliding_windows) for count in counts]
        pool = GpuKvPool(self.config.cache_specs, sum(counts), self.gpu)
        for layer in self._full_layers:
            pool.layer_pages(layer).normal_()
        pages = random.Random(0).sample(range(pool.pages), pool.pages)
        writes = [TableWrite(i, 0, [pages.pop() for _ in range(n)]) for i, n in enumerate(counts)]
        width = (self.config.heads + 2 * self.config.kv_heads) * self.config.head_dim
        return pool, writes, self._noise(sum(end - start for start, end in self.spans), width)

    @property
    def _full_layers(self) -> list[int]:
        return [i for i, s in enumerate(self.config.cache_specs) if not s.window][: self.layers]

    def work(self, tuning: Tuning) -> Work:
        pool, writes, qkv = self._data
        ops = CudaOps(self.config, pool, len(writes), tuning)
        ops.write_tables(writes)
        metadata = ops.plan([(i, *span) for i, span in enumerate(self.spans)])
        out = ops.empty(len(qkv), self.config.heads * self.config.head_dim).fill_(torch.nan)
        sinks = ops.empty(self.config.heads).zero_() if self.config.sinks else None

        def attend() -> Tensor:
            for layer in self._full_layers:
                ops.attend(qkv, metadata, layer, out, sinks)
            return out

        return attend

    def yardstick(self) -> tuple[str, Work] | None:
        (start, end), config = self.spans[0], self.config
        if len(set(self.spans)) > 1 or 0 < start < end - 1 or self.gpu.device.type != "cuda":
            return None
        queries = self._noise(len(self.spans), config.heads, end - start, config.head_dim)
        kv = self._noise(self.layers, 2, len(self.spans), config.kv_heads, end, config.head_dim)

        def attend() -> Tensor:
            with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
                for keys, values in kv:
                    out = functional.scaled_dot_product_attention(
                        queries, keys, values, is_causal=not start, enable_gqa=True
                    )
            return out

        return "cuDNN SDPA, with no pages", attend


@dataclass
class LinearCase(Case):
    """A norm comes before each product, as in a model, since the two overlap."""

    rows: int = 1
    shape: tuple[int, int] = (0, 0)  # outputs and inputs
    form: str = "bf16"
    gated: bool = False
    add: bool = False

    @cached_property
    def _data(self) -> tuple[Tensor, list[CudaMatrix]]:
        matrices = [self._matrix(*self.shape, self.form, self.gated) for _ in range(self.layers)]
        return self._noise(self.rows, self.shape[1]), matrices

    def work(self, tuning: Tuning) -> Work:
        ops, (x, matrices) = self._ops(tuning), self._data
        normed, out = torch.empty_like(x), ops.empty(self.rows, self.shape[0] // (1 + self.gated))

        def multiply() -> Tensor:
            out.zero_()
            for matrix in matrices:
                ops.rms_norm(x, x[0], normed)
                ops.linear(normed, matrix, out, self.add)
            return out

        return multiply


@dataclass
class ExpertsCase(Case):
    """The layers share their weights, but each routes its rows differently."""

    rows: int = 1
    form: str = "bf16"

    @cached_property
    def _data(self) -> tuple[Tensor, Tensor, StackedExperts]:
        assert self.config.experts
        count, inner = self.config.experts.count, self.config.experts.inner_size
        hidden = self.config.hidden_size
        gate_up = self._matrix(count * 2 * inner, hidden, self.form, gated=True)
        down = self._matrix(count * hidden, inner, self.form, gated=False)
        scores = self._noise(self.layers, self.rows, count)
        return self._noise(self.rows, hidden), scores, StackedExperts(gate_up, down, range(count))

    def work(self, tuning: Tuning) -> Work:
        ops, (x, scores, experts) = self._ops(tuning), self._data
        out = torch.full_like(x, torch.nan)

        def mix() -> Tensor:
            for own in scores:
                ops.mix(x, own, experts, out, False)
            return out

        return mix

    def yardstick(self) -> tuple[str, Work] | None:
        if self.form != "bf16" or self.gpu.device.type != "cuda":
            return None
        (x, scores, experts), config = self._data, self.config.experts
        assert config
        gate_up, down = (each.values.unflatten(0, (config.count, -1)).mT for each in experts[:2])
        chosen = scores.topk(config.chosen).indices.flatten(1)
        ends = [each.bincount(minlength=config.count).cumsum(0).int() for each in chosen]
        pairs = x.repeat(config.chosen, 1)
        gated = self._noise(len(pairs), config.inner_size)

        def multiply() -> Tensor:
            for own in ends:
                torch._grouped_mm(pairs, gate_up, own)
                out = torch._grouped_mm(gated, down, own)
            return out

        return "grouped_mm, the two products alone", multiply
