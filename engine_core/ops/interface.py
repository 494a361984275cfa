"""What layers and backends hand each other. Activations are contiguous, of [rows, columns]."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torch import Tensor

from engine_core.quantization.base import Projection

# Each backend has its own form of these.
Matrix = Any  # The packed weights of a linear layer.
Experts = Any  # The packed weights of one layer's experts on this shard.
Metadata = Any  # The attention metadata, which says where a step's rows are in the KV pool.

# A segment is (page table, start, end): consecutive rows, at those positions of one sequence.
Segment = tuple[int, int, int]


class Expert(NamedTuple):
    gate: Projection
    up: Projection
    down: Projection


class Routing(NamedTuple):
    """What a layer's router has for each expert, in fp32."""

    choice_bias: Tensor | None = None  # This is added to the scores, but only to choose by.
    scales: Tensor | None = None  # This multiplies an expert's weight last.


class LogitsIndices(NamedTuple):
    """The rows whose final hidden state is wanted, and attention metadata for those alone."""

    rows: Tensor
    metadata: Metadata


@dataclass(slots=True, eq=False)
class ForwardBatch:
    """The state of one forward pass, which every layer is given."""

    residual: Tensor
    metadata: Metadata
    dp_rows: list[int]  # Each rank that shares our experts has this many rows.
    scratch: Callable[[str, int, int], Tensor]
    layer_inputs: Tensor | None = None  # Each row has its per-layer embeddings, side by side.
    logits_indices: LogitsIndices | None = None
    _buffers: dict[tuple[str, int], Tensor] = field(default_factory=dict)

    @property
    def rows(self) -> int:
        return self.residual.shape[0]

    def buffer(self, name: str, width: int, zeroed: bool = False) -> Tensor:
        """Returns memory for an activation. All layers that give the same name share it."""
        if (buffer := self._buffers.get((name, width))) is None:
            buffer = self._buffers[name, width] = self.scratch(name, self.rows, width)
            if zeroed:
                buffer.zero_()
        return buffer

    def output(self, name: str | None) -> Tensor:
        """Returns a buffer as wide as the residual stream, or with no name the stream itself."""
        return self.buffer(name, self.residual.shape[1]) if name else self.residual

    def keep_logits_rows(self) -> Tensor:
        """Drops the rows that `logits_indices` does not list, and returns its indices."""
        assert self.logits_indices
        (rows, self.metadata), self.logits_indices = self.logits_indices, None
        self.residual = self.residual[rows]
        if self.layer_inputs is not None:
            self.layer_inputs = self.layer_inputs[rows]
        self._buffers = {key: buffer[: self.rows] for key, buffer in self._buffers.items()}
        return rows
