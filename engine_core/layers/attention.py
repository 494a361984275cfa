"""Grouped-query attention over the paged KV cache, with RoPE."""

import torch
from torch import Tensor

from engine_core.layers.linear import RowParallelLinear, column_parallel, fused_parallel
from engine_core.layers.scope import Scope
from engine_core.ops.interface import ForwardBatch


class Attention:
    """The layer's cache spec gives its window. The config turns on biases, QK norms and sinks.

    `fused` names one matrix that holds Q, K and V.
    """

    def __init__(self, scope: Scope, fused: str | None = None) -> None:
        config, ops, spec = scope.config, scope.ops, scope.config.cache_specs[scope.layer]
        self._ops, self._layer, dim = ops, scope.layer, spec.head_dim
        self._is_last = scope.layer == config.last_storing_layer
        if fused:
            parts = fused_parallel(scope / fused, [config.heads, spec.kv_heads, spec.kv_heads], dim)
        else:
            value = "k" if config.keys_as_values and not spec.window else "v"
            heads = [("q", config.heads), ("k", spec.kv_heads), (value, spec.kv_heads)]
            heads = heads if spec.stored_heads else heads[:1]
            parts = [
                column_parallel(scope / f"{x}_proj", n, dim, config.qkv_bias) for x, n in heads
            ]
        self._qkv_proj = ops.matrix(*parts)
        self._q_width, self._qkv_width = len(parts[0].weight), sum(len(p.weight) for p in parts)
        self._o_proj = RowParallelLinear(scope / "o_proj", config.heads, dim, config.output_bias)
        self._joint_norm = JointQkNorm(scope) if config.joint_qk_norm else None
        self._head_norms = self._sinks = None
        if config.qk_norm:
            names = "q_norm", "k_norm" if spec.stored_heads else "q_norm"
            self._head_norms = torch.stack([(scope / name).norm_weight(dim) for name in names])
        if config.sinks:
            sinks = scope.take("sinks", config.heads)
            self._sinks = ops.activations(sinks[scope.own_slice(config.heads)])

    def __call__(self, x: Tensor, batch: ForwardBatch, into: str | None = None) -> None:
        qkv = batch.buffer("qkv", self._qkv_width)
        self._ops.linear(x, self._qkv_proj, qkv)
        if self._joint_norm:
            self._ops.call(self._joint_norm, qkv)
        self._ops.rotate_and_store(qkv, batch.metadata, self._layer, self._head_norms)
        if self._is_last and batch.logits_indices:
            # All the KV is now stored, so only the rows that give logits need to go on.
            if not len(rows := batch.keep_logits_rows()):
                return
            qkv = qkv[rows]
        # Rows that pad a graph attend to nothing. As zeros, they all choose the same experts.
        attended = batch.buffer("attended", self._q_width, zeroed=True)
        self._ops.attend(qkv, batch.metadata, self._layer, attended, self._sinks)
        self._o_proj(attended, batch, into)


class JointQkNorm:
    """Norms Q, and then K, over all their heads together, whichever shards hold them."""

    def __init__(self, scope: Scope) -> None:
        config, spec = scope.config, scope.config.cache_specs[scope.layer]
        self._process_groups, self._eps = scope.process_groups, config.norm_eps
        self._weights = [
            (scope / name).norm_weight(heads * spec.head_dim)[scope.own_slice(heads, spec.head_dim)]
            for name, heads in (("q_norm", config.heads), ("k_norm", spec.kv_heads))
        ]

    def __call__(self, qkv: Tensor) -> None:
        widths = [*map(len, self._weights)]
        parts = qkv[:, : sum(widths)].split_with_sizes(widths, 1)
        floats = [part.float() for part in parts]
        # Every head is on as many shards as any other, so the mean of their means is the whole's.
        means = torch.stack([each.square().mean(1, keepdim=True) for each in floats])
        self._process_groups.tp_all_reduce(means)
        scales = (means / self._process_groups.shard.tp_size + self._eps).rsqrt()
        for part, values, scale, weight in zip(parts, floats, scales, self._weights, strict=True):
            torch.mul(values * scale, weight, out=part)
