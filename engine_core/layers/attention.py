"""Grouped-query attention over the paged KV cache, with RoPE."""

import torch
from torch import Tensor

from engine_core.layers.linear import RowParallelLinear, column_parallel
from engine_core.layers.scope import Scope
from engine_core.ops.interface import ForwardBatch


class Attention:
    """The layer's cache spec gives its window. The config turns on biases, QK norms and sinks."""

    def __init__(self, scope: Scope) -> None:
        config, ops, spec = scope.config, scope.ops, scope.config.cache_specs[scope.layer]
        self._ops, self._layer, dim = ops, scope.layer, spec.head_dim
        self._is_last = scope.layer == config.layers - 1
        heads = {"q_proj": config.heads, "k_proj": spec.kv_heads, "v_proj": spec.kv_heads}
        parts = [column_parallel(scope / name, heads[name], dim, config.qkv_bias) for name in heads]
        self._qkv_proj = ops.matrix(*parts)
        self._q_width, self._qkv_width = len(parts[0].weight), sum(len(p.weight) for p in parts)
        self._o_proj = RowParallelLinear(scope / "o_proj", config.heads, dim, config.output_bias)
        self._head_norms = self._sinks = None
        if config.qk_norm:
            norms = [ops.activations(scope.take(f"{x}_norm.weight", dim)) for x in "qk"]
            self._head_norms = torch.stack(norms)
        if config.sinks:
            sinks = scope.take("sinks", config.heads)
            self._sinks = ops.activations(sinks[scope.own_slice(config.heads)])

    def __call__(self, x: Tensor, batch: ForwardBatch) -> None:
        qkv = batch.buffer("qkv", self._qkv_width)
        self._ops.linear(x, self._qkv_proj, qkv)
        self._ops.rotate_and_store(qkv, batch.metadata, self._layer, self._head_norms)
        if self._is_last and batch.logits_indices:
            # All the KV is now stored, so only the rows that give logits need to go on.
            if not len(rows := batch.keep_logits_rows()):
                return
            qkv = qkv[rows]
        # Rows that pad a graph attend to nothing. As zeros, they all choose the same experts.
        attended = batch.buffer("attended", self._q_width, zeroed=True)
        self._ops.attend(qkv, batch.metadata, self._layer, attended, self._sinks)
        self._o_proj(attended, batch)
