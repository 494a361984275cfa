"""A decoder is a list of blocks, each of which reads the residual stream and adds to it."""

from typing import Protocol

from torch import Tensor

from engine_core.layers.scope import Scope
from engine_core.ops.interface import ForwardBatch


class Sublayer(Protocol):
    def __call__(self, x: Tensor, batch: ForwardBatch, into: str | None = None) -> None:
        """Adds its output to the residual stream, or else writes it to the buffer `into`."""


class Block(Protocol):
    @property
    def sublayer(self) -> Sublayer: ...

    def __call__(self, batch: ForwardBatch) -> None: ...


class Norm:
    """An RMS norm of the hidden size."""

    def __init__(self, scope: Scope, scale: float = 1.0) -> None:
        self._ops, self._weight = scope.ops, scope.norm_weight(scope.config.hidden_size, scale)

    def __call__(self, x: Tensor, out: Tensor, kept: float = 0.0) -> Tensor:
        """Returns `out`, as the normed `x` plus `kept` times what it held."""
        self._ops.rms_norm(x, self._weight, out, kept)
        return out


class PreNormBlock:
    """Computes `residual += sublayer(norm(residual))`."""

    def __init__(self, norm: Scope, sublayer: Sublayer) -> None:
        self.sublayer, self._norm = sublayer, Norm(norm)

    def __call__(self, batch: ForwardBatch) -> None:
        self.sublayer(self._norm(batch.residual, batch.output("normed")), batch)


class SandwichBlock:
    """Computes `residual = scale * (residual + after(sublayer(before(residual))))`."""

    def __init__(
        self, before: Scope | None, sublayer: Sublayer, after: Scope, scale: float = 1.0
    ) -> None:
        self.sublayer, self._scale = sublayer, scale
        self._before, self._after = before and Norm(before), Norm(after, scale)

    def __call__(self, batch: ForwardBatch) -> None:
        x = self._before(batch.residual, batch.output("normed")) if self._before else batch.residual
        self.sublayer(x, batch, "branch")
        if batch.rows:  # Attention may have dropped every row.
            self._after(batch.output("branch"), batch.residual, kept=self._scale)
