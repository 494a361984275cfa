"""A decoder is a list of blocks, each of which reads the residual stream and adds to it."""

from collections.abc import Callable

from torch import Tensor

from engine_core.layers.scope import Scope
from engine_core.ops.interface import ForwardBatch

# Given the normed residual stream, a sublayer adds its output to `batch.residual`.
Sublayer = Callable[[Tensor, ForwardBatch], None]


class PreNormBlock:
    """Computes `residual += sublayer(rms_norm(residual))`."""

    def __init__(self, norm: Scope, sublayer: Sublayer) -> None:
        self.sublayer = sublayer
        self._ops = norm.ops
        self._width = norm.config.hidden_size
        self._weight = norm.ops.activations(norm.take("weight", self._width))

    def __call__(self, batch: ForwardBatch) -> None:
        normed = batch.buffer("normed", self._width)
        self._ops.rms_norm(batch.residual, self._weight, normed)
        self.sublayer(normed, batch)
