"""What each layer keeps in the KV cache, and which layers share a page."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

KV_VALUE_BYTES = 2
# Each cache group adds bookkeeping to every sequence, so it must save this share of the padding.
GROUP_COST_SHARE = 0.02


@dataclass(frozen=True)
class CacheSpec:
    """An attention layer, full or windowed, caches a key and a value for each token and head."""

    kv_heads: int
    head_dim: int
    window: int | None = None  # A query sees this many tokens, or all of them if it is None.
    source: int | None = None  # The layer stores nothing, and reads this earlier layer's KV.

    @property
    def stored_heads(self) -> int:
        return self.kv_heads if self.source is None else 0

    @property
    def bytes_per_token(self) -> int:
        return 2 * self.stored_heads * self.head_dim * KV_VALUE_BYTES


class LayerGroup(NamedTuple):
    """The layers of a cache group, which have one spec, and whose KV lies in the same pages."""

    spec: CacheSpec
    layers: tuple[int, ...]

    @property
    def bytes_per_token(self) -> int:
        return len(self.layers) * self.spec.bytes_per_token

    def shard_heads(self, tp_size: int) -> int:
        return max(self.spec.kv_heads // tp_size, 1)


def group_layers(specs: Sequence[CacheSpec]) -> list[LayerGroup]:
    """Cuts the layers into groups of about equal bytes, those that see the furthest first.

    Pages have one size, so that any can serve any group, and a smaller group pads its own. The
    size minimizes the worst spec's padded / real bytes + GROUP_COST_SHARE * groups. `specs` are the
    whole model's, so that ranks agree on the groups however they are sharded.
    """
    alike = defaultdict(list)
    for layer, spec in sorted(enumerate(specs), key=lambda pair: -(pair[1].window or math.inf)):
        if spec.source is None:
            alike[spec].append(layer)
    kinds = [LayerGroup(spec, tuple(layers)) for spec, layers in alike.items()]

    def count(kind: LayerGroup, size: int) -> int:
        return -(-len(kind.layers) // (size // kind.spec.bytes_per_token))

    def cost(size: int) -> float:
        padding = max(count(kind, size) * size / kind.bytes_per_token for kind in kinds)
        return padding + GROUP_COST_SHARE * sum(count(kind, size) for kind in kinds)

    least = max(spec.bytes_per_token for spec in alike)
    sizes = {n * spec.bytes_per_token for spec in alike for n in range(1, len(alike[spec]) + 1)}
    size = min(sorted(size for size in sizes if size >= least), key=cost)
    return [
        LayerGroup(kind.spec, kind.layers[index :: count(kind, size)])
        for kind in kinds
        for index in range(count(kind, size))
    ]


def page_bytes_per_token(groups: Sequence[LayerGroup], tp_size: int) -> int:
    """Returns what one token takes of a page, on each of a rank's `tp_size` shards."""
    return max(g.bytes_per_token // g.spec.kv_heads * g.shard_heads(tp_size) for g in groups)
