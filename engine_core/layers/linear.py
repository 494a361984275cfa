"""Linear layers in any weight format, divided among a rank's shards."""

from torch import Tensor

from engine_core.config.quantization import UNQUANTIZED
from engine_core.layers.scope import Scope
from engine_core.ops.interface import ForwardBatch
from engine_core.quantization.base import FLOATS, Projection
from engine_core.quantization.mxfp4 import MXFP4
from engine_core.quantization.rounded import FP8, INT8

LINEAR_METHODS = {UNQUANTIZED: FLOATS, "int8": INT8, "fp8": FP8, "mxfp4": MXFP4}


def load_projection(
    scope: Scope, outputs: int, inputs: int, bias: bool = False, weight_format: str | None = None
) -> Projection:
    """Reads a whole matrix, by default in the format of the model's linear layers."""
    method = LINEAR_METHODS[weight_format or scope.config.linear_format]
    part = method.load(scope.checkpoint, scope.name, outputs, inputs)
    return part._replace(bias=scope.take("bias", outputs)) if bias else part


def column_parallel(scope: Scope, count: int, width: int, bias: bool) -> Projection:
    """Reads this shard's outputs of a matrix from the hidden size to `count` units of `width`."""
    whole = load_projection(scope, count * width, scope.config.hidden_size, bias)
    return whole.select(scope.own_slice(count, width))


class RowParallelLinear:
    """Takes this shard's share of `count` units of `width`, and adds to the residual stream."""

    def __init__(
        self, scope: Scope, count: int, width: int, bias: bool, exact: bool = False
    ) -> None:
        self._ops, self._process_groups = scope.ops, scope.process_groups
        self._leads = scope.process_groups.shard.leads
        whole = load_projection(scope, scope.config.hidden_size, count * width, bias)
        own = whole.method.select_inputs(whole, scope.own_slice(count, width))
        own = own if self._leads else own._replace(bias=None)
        self._matrix = scope.ops.matrix(own, exact=exact)

    def __call__(self, x: Tensor, batch: ForwardBatch) -> None:
        # Only the leader keeps the residual and the bias, so that the sum counts them once.
        self._ops.linear(x, self._matrix, batch.residual, self._leads)
        if self._process_groups.shard.tp_size > 1:
            self._ops.call(self._process_groups.tp_all_reduce, batch.residual)
