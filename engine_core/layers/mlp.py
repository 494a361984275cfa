"""The dense feed-forward layer."""

from torch import Tensor

from engine_core.layers.linear import RowParallelLinear, column_parallel
from engine_core.layers.scope import Scope
from engine_core.ops.interface import ForwardBatch

# The last layers cancel the first position's huge activation, which magnifies rounding. So the
# MLPs of this fraction of the layers, counted from the end, are `exact` matrices.
EXACT_FRACTION = 1 / 16


class GatedMlp:
    """Computes `down(silu(gate(x)) * up(x))`."""

    def __init__(self, scope: Scope) -> None:
        inner, bias = scope.config.intermediate_size, scope.config.mlp_bias
        exact = scope.layer + 1 > scope.config.layers * (1 - EXACT_FRACTION)
        gate, up = (column_parallel(scope / x, inner, 1, bias) for x in ("gate_proj", "up_proj"))
        self._ops, self._width = scope.ops, len(gate.weight)
        self._gate_up_proj = scope.ops.matrix(gate, up, gated=True, exact=exact)
        self._down_proj = RowParallelLinear(scope / "down_proj", inner, 1, bias, exact)

    def __call__(self, x: Tensor, batch: ForwardBatch) -> None:
        gated = batch.buffer("gated", self._width)
        self._ops.linear(x, self._gate_up_proj, gated)
        self._down_proj(gated, batch)
