"""Linear layers in any weight format, divided among a rank's shards."""

from itertools import accumulate, pairwise

from torch import Tensor

from engine_core.config.quantization import INPUT_ALIGNMENT, UNQUANTIZED, WeightFormat
from engine_core.layers.scope import Scope
from engine_core.ops.interface import ForwardBatch
from engine_core.quantization.base import FLOATS, Projection
from engine_core.quantization.layouts import is_quantized, load_quantized
from engine_core.quantization.rounded import FP8, INT8
from wire_protocol.errors import StartupError

# These hold a matrix that the checkpoint has as floats.
LINEAR_METHODS = {UNQUANTIZED: FLOATS, "int8": INT8, "fp8": FP8}
EVEN_RUNS = 16  # With this many runs for each shard, one more unbalances them little.


def load_projection(
    scope: Scope, outputs: int, inputs: int, bias: bool = False, weight_format: str | None = None
) -> Projection:
    """Reads a whole matrix. Floats are held in `weight_format`, or as other linear layers are."""
    if form := _quantized_format(scope, by_config=weight_format is None):
        part = load_quantized(scope.checkpoint, scope.name, form, outputs, inputs)
        # AutoGPTQ wrote a bias of zeros for each matrix that has none.
        has_stray_bias = not bias and f"{scope.name}.bias" in scope.checkpoint
        if has_stray_bias and scope.take("bias", outputs).any():
            raise StartupError(f"{scope.name}.bias is not zero, but the config asks for no bias.")
    else:
        method = LINEAR_METHODS[weight_format or scope.config.linear_format]
        part = Projection(scope.take("weight", outputs, inputs), method=method)
    return part._replace(bias=scope.take("bias", outputs)) if bias else part


def _quantized_format(scope: Scope, by_config: bool) -> WeightFormat | None:
    """The tensors decide, if there are any, as configs list only some of what they left alone."""
    quantization = scope.config.checkpoint_quantization
    if is_quantized(scope.checkpoint, scope.name):
        if not (form := quantization and quantization.target_format(scope.name)):
            raise StartupError(
                f"{scope.name} is quantized, but `quantization_config` does not say how."
            )
        return form
    if quantization and by_config and f"{scope.name}.weight" not in scope.checkpoint:
        return quantization.format_of(scope.name)
    return None


def _share(scope: Scope, count: int, width: int) -> slice:
    """A quantized MLP is divided in the longest runs that leave the shares nearly even.

    Long runs keep groups whole, and a shard that splits a group holds its scale several times.
    """
    shards = scope.process_groups.shard.tp_size
    if width == 1 and scope.config.checkpoint_quantization:
        for run in (128, 64, 32, INPUT_ALIGNMENT):
            runs, rest = divmod(count, run)
            is_even = runs % shards == 0 or runs >= EVEN_RUNS * shards or run == INPUT_ALIGNMENT
            if not rest and runs >= shards and is_even:
                return scope.own_slice(runs, run)
    return scope.own_slice(count, width)


def column_parallel(scope: Scope, count: int, width: int, bias: bool) -> Projection:
    """Reads this shard's outputs of a matrix from the hidden size to `count` units of `width`."""
    whole = load_projection(scope, count * width, scope.config.hidden_size, bias)
    return whole.select(_share(scope, count, width))


def fused_parallel(scope: Scope, counts: list[int], width: int) -> list[Projection]:
    """Is `column_parallel` for each of several matrices that are stored one after the other."""
    whole = load_projection(scope, sum(counts) * width, scope.config.hidden_size)
    starts = accumulate(counts, initial=0)
    parts = (whole.select(slice(a * width, b * width)) for a, b in pairwise(starts))
    return [part.select(_share(scope, n, width)) for part, n in zip(parts, counts, strict=True)]


class RowParallelLinear:
    """Takes this shard's share of `count` units of `width`, and adds to the residual stream."""

    def __init__(
        self, scope: Scope, count: int, width: int, bias: bool, exact: bool = False
    ) -> None:
        self._ops, self._process_groups = scope.ops, scope.process_groups
        self._leads = scope.process_groups.shard.leads
        whole = load_projection(scope, scope.config.hidden_size, count * width, bias)
        own = whole.method.select_inputs(whole, _share(scope, count, width))
        own = own if self._leads else own._replace(bias=None)
        self._matrix = scope.ops.matrix(own, exact=exact)

    def __call__(self, x: Tensor, batch: ForwardBatch, into: str | None = None) -> None:
        self.partial(x, batch, into)
        if self._process_groups.shard.tp_size > 1:
            self._ops.call(self._process_groups.tp_all_reduce, batch.output(into))

    def partial(self, x: Tensor, batch: ForwardBatch, into: str | None) -> None:
        """Leaves this shard's term of the result, which the caller sums over the shards."""
        # Only the leader keeps the residual and the bias, so that the sum counts them once.
        self._ops.linear(x, self._matrix, batch.output(into), self._leads and not into)
