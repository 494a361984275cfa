"""Every operation in plain torch, on any device. A CPU computes in fp32."""

import functools
from collections import defaultdict
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple, TypeVar, cast

import torch
from torch import Tensor
from torch.nn import functional

from engine_core.batch import PAGE_TOKENS
from engine_core.config.activation import GELU_TANH, SILU, Activation
from engine_core.config.decoder import LEAST_TOTAL
from engine_core.config.model import ModelConfig
from engine_core.kv_cache.kv_pool import KvPool
from engine_core.kv_cache.page_tables import TableWrite
from engine_core.ops.interface import (
    Expert,
    Experts,
    ForwardBatch,
    Matrix,
    Metadata,
    Routing,
    Segment,
)
from engine_core.ops.reference.metadata import locate_rows
from engine_core.ops.rope import Rotations
from engine_core.quantization.base import LinearMethod, Projection, shared_method

F = TypeVar("F", bound=Callable[..., None])

PIECE_OUTPUTS = 4096  # This many are dequantized at a time, which bounds the spare memory.


def operation(function: F) -> F:
    """Marks a method that layers call in a pass, so that a backend which lacks it can replay it."""

    @functools.wraps(function)
    def through_call(ops: "Ops", *arguments: Any, **options: Any) -> None:
        ops.call(functools.partial(function, ops, **options), *arguments)

    return cast(F, through_call)


class PlainMatrix(NamedTuple):
    method: LinearMethod
    pieces: list[Projection]  # Each has some of the outputs.
    bias: Tensor
    gated: bool


class PlainExperts(NamedTuple):
    gate_ups: list[Matrix]
    downs: list[Matrix]
    own: range
    routing: Routing


class Ops:
    """A tuned backend is a subclass, and whatever it does not override runs as it is here."""

    chunk_tokens = 48  # This is the smallest prefill chunk that runs at nearly full speed.
    step_tokens = 48  # By default, a step has at most this many prompt tokens.

    def __init__(self, config: ModelConfig, pool: KvPool) -> None:
        """`config` has the widths of this shard."""
        self._config, self._pool, self._device = config, pool, pool.tensor.device
        self._dtype = torch.float32 if self._device.type == "cpu" else pool.tensor.dtype
        self._rotations = Rotations(config, self._device)
        self._page_tables: dict[int, list[int]] = defaultdict(list)

    def matrix(self, *parts: Projection, gated: bool = False, exact: bool = False) -> Matrix:
        """Packs a layer with the outputs of `parts` side by side, which share one linear method.

        A `gated` layer has two parts, which the model's activation joins. With `exact`,
        unquantized weights must be multiplied as floats.
        """
        pieces = [
            part.method.quantize(part, slice(first, first + PIECE_OUTPUTS), self._device)
            for part in parts
            for first in range(0, len(part.weight), PIECE_OUTPUTS)
        ]
        biases = (torch.zeros(len(p.weight)) if p.bias is None else p.bias for p in parts)
        bias = torch.cat([self.activations(each) for each in biases])
        return PlainMatrix(shared_method(parts), pieces, bias, gated)

    def router(self, part: Projection) -> Matrix:
        """Packs the matrix that `scores` takes."""
        return self.matrix(part, exact=True)

    def experts(self, experts: list[Expert], own: range, routing: Routing) -> Experts:
        """Packs this shard's experts. `own` has their indices among all of the layer's."""
        gate_ups = [self.matrix(gate, up, gated=True) for gate, up, _ in experts]
        return PlainExperts(gate_ups, [self.matrix(each.down) for each in experts], own, routing)

    def activations(self, values: Tensor) -> Tensor:
        """Returns a copy of `values` on the device, in the type of activations."""
        return self.empty(*values.shape).copy_(values)

    def floats(self, values: Tensor) -> Tensor:
        """Returns a copy of `values` on the device, in fp32."""
        return values.to(self._device, torch.float32, copy=True)

    def empty(self, *shape: int) -> Tensor:
        return torch.empty(shape, dtype=self._dtype, device=self._device)

    def scratch(self, name: str, rows: int, width: int) -> Tensor:
        """Returns the memory behind `ForwardBatch.buffer`, which lasts for one pass."""
        return self.empty(rows, width)

    def mark(self) -> Callable[[], None]:
        """Returns a function that waits until the device has ended every operation so far."""
        return functools.partial(torch.get_device_module(self._device).synchronize, self._device)

    def step(self, threads: int) -> AbstractContextManager[None]:
        """Surrounds the operations of one step."""
        return nullcontext()

    def write_tables(self, writes: list[TableWrite]) -> None:
        for table, first, pages in writes:
            self._page_tables[table][first:] = pages

    def plan(self, segments: list[Segment], rewinds: Tensor | None = None) -> Metadata:
        """Builds a step's attention metadata. Row i lies `rewinds[i]` short of its position."""
        groups = len(self._pool.groups)
        return locate_rows(segments, rewinds, self._page_tables, groups, self._rotations)

    def repeat(self, work: Callable[[ForwardBatch], None], batch: ForwardBatch) -> None:
        """Has the effect of `work(batch)`, but a backend may replay an earlier call's operations.

        So `work` may compute only by operations and `call`, and only in the batch's buffers.
        """
        work(batch)

    def call(self, function: Callable[..., None], *arguments: Any) -> None:
        """Runs torch code or a collective inside a pass.

        A replay runs it again, with the current batch and metadata in place of any in `arguments`.
        """
        function(*arguments)

    def embed(self, table: Matrix, token_ids: Tensor) -> Tensor:
        out = self.empty(len(token_ids), table.method.inputs(table.pieces[0]))
        for index in set((token_ids // PIECE_OUTPUTS).tolist()):
            rows = token_ids // PIECE_OUTPUTS == index
            weights = table.method.dequantize(table.pieces[index])
            out[rows] = weights[token_ids[rows] % PIECE_OUTPUTS].to(out.dtype)
        return out

    @operation
    def rms_norm(self, x: Tensor, weight: Tensor, out: Tensor, kept: float = 0.0) -> None:
        """Writes the normed `x`, plus `kept` times what `out` held. `x` may be `out`."""
        normed = self._normed(x, weight)
        out.copy_(normed.add_(out, alpha=kept) if kept else normed)

    @operation
    def linear(self, x: Tensor, matrix: Matrix, out: Tensor, add: bool = False) -> None:
        """Writes the layer's output to `out`, or adds it."""
        weights = (matrix.method.dequantize(piece).to(x.dtype) for piece in matrix.pieces)
        product = torch.cat([x @ weight.T for weight in weights], 1) + matrix.bias
        if matrix.gated:
            product = activate(self._config.activation, *product.chunk(2, 1))
        (out.add_ if add else out.copy_)(product)

    def scores(self, x: Tensor, router: Matrix) -> Tensor:
        """Returns each row's logit for each expert, which the next call may overwrite."""
        assert self._config.experts
        scores = self.scratch("scores", len(x), self._config.experts.count)
        self.linear(x, router, scores)
        return scores

    @operation
    def mix(self, x: Tensor, scores: Tensor, experts: Experts, out: Tensor, add: bool) -> None:
        """Routes each row by its `scores`, and writes or adds the weighted sum of its experts.

        Experts on other shards add nothing.
        """
        config = self._config.experts
        assert config
        bias, scales = experts.routing
        shares = scores.float().sigmoid() if config.sigmoid else scores.float().softmax(1)
        chosen = (shares if bias is None else shares + bias).topk(config.chosen).indices
        weights = shares.gather(1, chosen)
        if config.normalized:
            weights /= weights.sum(1, keepdim=True) + LEAST_TOTAL
        weights *= config.scale if scales is None else config.scale * scales[chosen]
        mixed = torch.zeros_like(x, dtype=torch.float32)
        for index in sorted(set(chosen.flatten().tolist()).intersection(experts.own)):
            gate_up, down = (each[index - experts.own.start] for each in experts[:2])
            rows, choices = (chosen == index).nonzero(as_tuple=True)
            inputs, gated = x[rows], x.new_empty(len(rows), config.inner_size)
            self.linear(inputs, gate_up, gated)
            outputs = torch.empty_like(inputs)
            self.linear(gated, down, outputs)
            mixed.index_add_(0, rows, outputs * weights[rows, choices, None])
        (out.add_ if add else out.copy_)(mixed)

    @operation
    def rotate_and_store(
        self, qkv: Tensor, metadata: Metadata, layer: int, head_norms: Tensor | None
    ) -> None:
        """Applies RoPE to Q in place and to K, and writes K and V to the pool.

        `head_norms` is [2, head_dim]: the weights of an RMS norm of each head of Q and of K.
        Q also takes whatever the model's softmax scales it by, beyond `head_dim ** -0.5`.
        """
        queries, keys, values = self._split_heads(qkv, layer)
        first, pairs, query_scale = self._rotations.of_layer[layer]
        rotations = metadata.rotations[:, None]
        cos, sin = (rotations.narrow(-1, first + i * self._rotations.angles, pairs) for i in (0, 1))
        for index, heads in enumerate((queries, keys)):
            if head_norms is not None:
                heads.copy_(self._normed(heads, head_norms[index]))
            turning = heads[..., : 2 * pairs]
            low, high = turning[..., :pairs], turning[..., pairs:]
            turning.copy_(torch.cat([low * cos - high * sin, high * cos + low * sin], -1))
        queries *= query_scale * rotations[..., -1:] if self._rotations.growth else query_scale
        if self._config.cache_specs[layer].source is not None:
            return
        if self._config.value_norm:
            values = self._normed(values, None)
        slots = metadata.slots[self._pool.group_of[layer] :: len(self._pool.groups)]
        places = slots // PAGE_TOKENS, slots % PAGE_TOKENS
        caches, scales = self._pool.keys_and_values(layer), self._pool.scales(layer).tolist()
        for cache, heads, scale in zip(caches, (keys, values), scales, strict=True):
            cache[places] = stored = (heads * scale).to(cache.dtype)
            metadata.overflowed.bitwise_or_(~stored.isfinite().flatten(1).all(1))

    @operation
    def attend(
        self, qkv: Tensor, metadata: Metadata, layer: int, out: Tensor, sinks: Tensor | None
    ) -> None:
        """Computes causal attention of the rotated Q over the pool, within the layer's window.

        `sinks` has a logit for each head, which joins its softmax but has no value.
        """
        spec, row = self._config.cache_specs[layer], 0
        queries = torch.unflatten(self._split_heads(qkv, layer)[0], 1, (spec.kv_heads, -1)).float()
        caches, scales = self._pool.keys_and_values(layer), self._pool.scales(layer).tolist()
        for cells, start, end in metadata.sequences:
            pages = cells[self._pool.group_of[layer] :: len(self._pool.groups)]
            first = max(start + 1 - (spec.window or end), 0)
            keys, values = (
                cache[pages].flatten(0, 1)[first:end].float() / scale
                for cache, scale in zip(caches, scales, strict=True)
            )
            rows, row = slice(row, row + end - start), row + end - start
            # q is a query, t a cached token, h a KV head, and g a query head in its group.
            scores = torch.einsum("qhgd,thd->hgqt", queries[rows], keys) / spec.head_dim**0.5
            positions = torch.arange(end, device=out.device)
            distance = positions[start:, None] - positions[first:]
            scores.masked_fill_((distance < 0) | (distance >= (spec.window or end)), -torch.inf)
            total = scores.logsumexp(-1, keepdim=True)
            if sinks is not None:
                total = total.logaddexp(sinks.view(spec.kv_heads, -1, 1, 1).float())
            out[rows] = torch.einsum("hgqt,thd->qhgd", (scores - total).exp(), values).flatten(1)

    def overflowed(self, metadata: Metadata) -> set[int]:
        """Returns the segments that stored a key or value which the pool's type cannot hold."""
        return {metadata.owners[row] for (row,) in metadata.overflowed.nonzero().tolist()}

    def _normed(self, x: Tensor, weight: Tensor | None) -> Tensor:
        weight = None if weight is None else weight.float()
        return functional.rms_norm(x.float(), x.shape[-1:], weight, self._config.norm_eps)

    def _split_heads(self, qkv: Tensor, layer: int) -> tuple[Tensor, ...]:
        """Returns views of Q, K and V, each of [rows, heads, head_dim]."""
        spec = self._config.cache_specs[layer]
        heads = [self._config.heads, spec.stored_heads, spec.stored_heads]
        return qkv.view(len(qkv), -1, spec.head_dim).split_with_sizes(heads, 1)


def activate(activation: Activation, gate: Tensor, up: Tensor) -> Tensor:
    if activation == SILU:
        return functional.silu(gate) * up
    if activation == GELU_TANH:
        return functional.gelu(gate, approximate="tanh") * up
    slope, cubic, limit = activation
    if limit:
        gate, up = gate.clamp(max=limit), up.clamp(-limit, limit) + 1
    return gate * (gate * (slope + cubic * gate * gate)).sigmoid() * up
