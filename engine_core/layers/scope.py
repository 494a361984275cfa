"""What a layer is built from."""

from dataclasses import dataclass, replace
from typing import Self

from torch import Tensor

from engine_core.config.model import ModelConfig
from engine_core.distributed.process_groups import ProcessGroups
from engine_core.loading.weights import Checkpoint
from engine_core.ops.reference.backend import Ops


@dataclass(frozen=True)
class Scope:
    """A place in the checkpoint's tree of names. `scope / "mlp"` is one level further down."""

    config: ModelConfig  # This has the whole model's widths, and not one shard's.
    checkpoint: Checkpoint
    ops: Ops
    process_groups: ProcessGroups
    name: str
    layer: int = 0

    def __truediv__(self, child: str) -> Self:
        return replace(self, name=f"{self.name}.{child}")

    def take(self, child: str, *shape: int) -> Tensor:
        return self.checkpoint.take(f"{self.name}.{child}", *shape)

    def norm_weight(self, size: int, scale: float = 1.0) -> Tensor:
        """Returns what the norm of this name multiplies by, times `scale`, on the device."""
        weight, offset = self.take("weight", size), self.config.norm_offset
        if not offset and scale == 1:
            return self.ops.activations(weight)
        return self.ops.floats((weight.float() + offset) * scale)  # 16 bits would round these.

    def own_slice(self, count: int, width: int = 1) -> slice:
        """Returns this shard's share of `count` units, such as heads, of `width` values each."""
        units = self.process_groups.shard.of_rank(count)
        return slice(units.start * width, units.stop * width)
