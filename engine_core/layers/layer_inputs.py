"""Per-layer embeddings: each token has a small input of its own for every layer."""

import torch
from torch import Tensor

from engine_core.layers.linear import LINEAR_METHODS, load_projection
from engine_core.layers.scope import Scope
from engine_core.ops.interface import ForwardBatch
from engine_core.ops.reference.backend import activate
from engine_core.quantization.base import Projection


class LayerInputEmbedding:
    """Mixes a table's row for each token with a projection of the token's main embedding."""

    def __init__(self, model: Scope) -> None:
        config, ops = model.config, model.ops
        self._ops, self._size = ops, config.layer_input_size
        width = config.layers * self._size
        table = model.take("embed_tokens_per_layer.weight", config.vocab_size, width)
        method = LINEAR_METHODS[config.vocabulary_format]
        self._table = ops.matrix(Projection(table, method=method), exact=True)
        projection = load_projection(
            model / "per_layer_model_projection", width, config.hidden_size
        )
        self._projection = ops.matrix(projection)
        self._norm = (model / "per_layer_projection_norm").norm_weight(self._size, 0.5**0.5)

    def __call__(self, token_ids: Tensor, embedded: Tensor) -> Tensor:
        """Returns the rows of `embedded`, each followed by its inputs for every layer."""
        inputs = self._ops.embed(self._table, token_ids).contiguous()
        projected = torch.empty_like(inputs)
        self._ops.linear(embedded * embedded.shape[1] ** -0.5, self._projection, projected)
        each = projected.view(-1, self._size), inputs.view(-1, self._size)
        self._ops.rms_norm(each[0], self._norm, each[1], kept=(self._size / 2) ** 0.5)
        return torch.cat([embedded, inputs], 1)


class LayerInputGate:
    """A small MLP, in which the layer's own input stands for `up`. Every shard has all of it."""

    def __init__(self, layer: Scope) -> None:
        config, ops = layer.config, layer.ops
        self._ops, self._activation, self._size = ops, config.activation, config.layer_input_size
        self._own = slice(layer.layer * self._size, (layer.layer + 1) * self._size)
        shape = self._size, config.hidden_size
        self._gate = ops.matrix(load_projection(layer / "per_layer_input_gate", *shape))
        self._down = ops.matrix(load_projection(layer / "per_layer_projection", *shape[::-1]))

    def __call__(self, x: Tensor, batch: ForwardBatch, into: str | None = None) -> None:
        gated = batch.buffer("gated input", self._size)
        self._ops.linear(x, self._gate, gated)
        self._ops.call(self._activate, gated, batch)
        self._ops.linear(gated, self._down, batch.output(into), not into)

    def _activate(self, gate: Tensor, batch: ForwardBatch) -> None:
        assert batch.layer_inputs is not None
        gate.copy_(activate(self._activation, gate, batch.layer_inputs[:, self._own]))
