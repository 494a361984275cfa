"""The weights of a linear layer, and the method for those that are 16-bit floats."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from wire_protocol.errors import StartupError


class LinearMethod:
    """Other formats override what differs. With these alone, a format runs in plain torch."""

    def inputs(self, part: "Projection") -> int:
        return part.weight.shape[-1]

    def select_inputs(self, part: "Projection", inputs: slice) -> "Projection":
        """Returns a row-parallel shard's share of the weights."""
        return part._replace(weight=part.weight[:, inputs], whole=part.weight)

    def quantize(
        self, part: "Projection", outputs: slice, device: torch.device | None = None
    ) -> "Projection":
        """Returns what is held in memory of some outputs' weights."""
        piece = part._replace(bias=None, whole=None).select(outputs)
        return Projection(*(x.to(device) if isinstance(x, Tensor) else x for x in piece))  # type: ignore[arg-type]

    def dequantize(self, piece: "Projection") -> Tensor:
        """Returns what `quantize` gave as floats of [outputs, inputs]."""
        return piece.weight


FLOATS = LinearMethod()


class Projection(NamedTuple):
    """The weights of one linear layer as the checkpoint has them, before a backend packs them."""

    weight: Tensor  # [outputs, inputs], unless the method packs several inputs together
    bias: Tensor | None = None
    method: LinearMethod = FLOATS
    scales: Tensor | None = None  # A quantized checkpoint has these, with outputs outermost.
    whole: Tensor | None = None  # If `weight` has only a shard's inputs, this has them all.
    zeros: Tensor | None = None  # These are int8, and have the shape of `scales`.
    factors: Tensor | None = None  # [outputs]

    def select(self, outputs: slice | int) -> "Projection":
        """Indexes the outermost dimension: a column-parallel shard's outputs, or one expert."""
        return Projection(*(x[outputs] if isinstance(x, Tensor) else x for x in self))  # type: ignore[arg-type]


def shared_method(parts: Sequence[Projection]) -> LinearMethod:
    """Returns the method of matrices that are packed as one."""
    if any(part.method != parts[0].method for part in parts):
        raise StartupError(
            "The checkpoint mixes weight formats within one layer's q, k and v, its gate and up, "
            "or its experts. Those are multiplied together, so they must be quantized alike."
        )
    return parts[0].method
