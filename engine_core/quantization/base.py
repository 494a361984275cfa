"""The weights of a linear layer, and the method for those that are 16-bit floats."""

from typing import NamedTuple

import torch
from torch import Tensor

from engine_core.loading.weights import Checkpoint


class LinearMethod:
    """Other formats override what differs. With these alone, a format runs in plain torch."""

    def load(self, checkpoint: Checkpoint, name: str, outputs: int, inputs: int) -> "Projection":
        return Projection(checkpoint.take(f"{name}.weight", outputs, inputs), method=self)

    def load_stacked(
        self, checkpoint: Checkpoint, name: str, experts: int, outputs: int, inputs: int
    ) -> "Projection":
        """Reads one tensor that holds every expert's matrix. The result has experts outermost."""
        return Projection(checkpoint.take(name, experts, inputs, outputs).mT, method=self)

    def select_inputs(self, part: "Projection", inputs: slice) -> "Projection":
        """Returns a row-parallel shard's share of the weights."""
        return part._replace(weight=part.weight[:, inputs], whole=part.weight)

    def quantize(
        self, part: "Projection", outputs: slice, device: torch.device | None = None
    ) -> tuple[Tensor, Tensor | None]:
        """Returns the values and the scales that are held in memory for some outputs."""
        part = part.select(outputs)
        return part.weight.to(device), None if part.scales is None else part.scales.to(device)

    def dequantize(self, values: Tensor, scales: Tensor | None) -> Tensor:
        """Returns what `quantize` gave as floats of [outputs, inputs]."""
        return values


FLOATS = LinearMethod()


class Projection(NamedTuple):
    """The weights of one linear layer as the checkpoint has them, before a backend packs them."""

    weight: Tensor  # [outputs, inputs], unless the method packs several inputs together
    bias: Tensor | None = None
    method: LinearMethod = FLOATS
    scales: Tensor | None = None  # A quantized checkpoint has these, with outputs outermost.
    whole: Tensor | None = None  # If `weight` has only a shard's inputs, this has them all.

    def select(self, outputs: slice | int) -> "Projection":
        """Indexes the outermost dimension: a column-parallel shard's outputs, or one expert."""
        return Projection(*(x[outputs] if isinstance(x, Tensor) else x for x in self))  # type: ignore[arg-type]
