"""The dense feed-forward layer."""

from torch import Tensor

from engine_core.layers.linear import RowParallelLinear, column_parallel, fused_parallel
from engine_core.layers.scope import Scope
from engine_core.ops.interface import ForwardBatch

# The last layers cancel the first position's huge activation, which magnifies rounding. So the
# MLPs of this fraction of the layers, counted from the end, are `exact` matrices.
EXACT_FRACTION = 1 / 16


class GatedMlp:
    """Computes `down(activation(gate(x)) * up(x))`.

    `fused` names one matrix that holds the gate and then `up`.
    """

    def __init__(self, scope: Scope, fused: str | None = None, down: str = "down_proj") -> None:
        inner, bias = scope.config.mlp_size(scope.layer), scope.config.mlp_bias
        exact = scope.layer + 1 > scope.config.layers * (1 - EXACT_FRACTION)
        if fused:
            parts = fused_parallel(scope / fused, [inner, inner], 1)
        else:
            parts = [column_parallel(scope / x, inner, 1, bias) for x in ("gate_proj", "up_proj")]
        self._ops, self._width = scope.ops, len(parts[0].weight)
        self._gate_up_proj = scope.ops.matrix(*parts, gated=True, exact=exact)
        self._down_proj = RowParallelLinear(scope / down, inner, 1, bias, exact)

    def __call__(self, x: Tensor, batch: ForwardBatch, into: str | None = None) -> None:
        self._down_proj(self._gated(x, batch), batch, into)

    def partial(self, x: Tensor, batch: ForwardBatch, into: str | None) -> None:
        """Leaves this shard's term of the result, which the caller sums over the shards."""
        self._down_proj.partial(self._gated(x, batch), batch, into)

    def _gated(self, x: Tensor, batch: ForwardBatch) -> Tensor:
        gated = batch.buffer("gated", self._width)
        self._ops.linear(x, self._gate_up_proj, gated)
        return gated
