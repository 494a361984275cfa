"""What the options say of each pool: how its groups are sharded, and how many there are."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from engine_core.config.model import ModelConfig
from engine_core.distributed.sharding import Shard
from wire_protocol.config.settings import ServeSettings
from wire_protocol.ranks import Role


@dataclass(frozen=True)
class Shape:
    """How one group is sharded."""

    role: Role
    dp_size: int
    shard: Shard  # This is the first shard of the group.
    leader_bytes: int  # A rank's fullest shard has these bytes of weights, with the draft model's.
    token_bytes: int  # One token's KV takes these bytes on that shard.
    node_count: int = 1  # Only another engine's group may need several nodes to step together.

    @property
    def together(self) -> int:
        """The number of shards that must be on one node."""
        return self.shard.count // self.node_count

    @property
    def shards(self) -> int:
        return self.dp_size * self.shard.tp_size


def asked_groups(settings: ServeSettings, role: Role) -> int | None:
    return settings.prefill if role is Role.PREFILL else settings.decode


def asked_tp_size(settings: ServeSettings, role: Role) -> int | None:
    own = settings.prefill_tp_size if role is Role.PREFILL else settings.decode_tp_size
    return own or settings.tp_size


def asked_cpus(settings: ServeSettings, role: Role) -> int | None:
    return settings.prefill_cpus if role is Role.PREFILL else settings.decode_cpus


def pool_roles(settings: ServeSettings) -> list[Role]:
    """Returns the pools that may ever have a group."""
    return [Role.DECODE] if settings.prefill == 0 and not settings.max_prefill else list(Role)


def pool_shapes(
    settings: ServeSettings,
    config: ModelConfig | None,
    draft: ModelConfig | None,
    roles: Sequence[Role],
    default_tp_size: int = 1,
) -> list[Shape]:
    """Returns one shape for each of `roles`, or raises if the model cannot be split that way."""
    shapes = []
    for role in roles:
        own_dp_size = settings.prefill_dp_size if role is Role.PREFILL else settings.decode_dp_size
        dp_size = own_dp_size or settings.dp_size
        tp_size = asked_tp_size(settings, role) or default_tp_size
        if not config:  # Another engine runs a whole group as one server, and checks its sizes.
            shapes.append(Shape(role, dp_size, Shard(tp_size=tp_size, dp_size=dp_size), 0, 0))
            continue
        shard = Shard(tp_size=tp_size, dp_size=dp_size if config.experts else 1)
        shard.check(config)
        weight_bytes = shard.weight_bytes(config) + (draft.weight_bytes if draft else 0)
        token_bytes = shard.kv_bytes_per_token(config, draft)
        shapes.append(Shape(role, dp_size, shard, weight_bytes, token_bytes))
    return shapes


def over_nodes(shape: Shape, room: int) -> Shape:
    """Splits another engine's group evenly over the fewest nodes that have `room` shards each.

    A node holds whole ranks, or an equal part of one. With no node in sight, nothing is split.
    """
    tp_size = shape.shard.tp_size
    for each in range(min(room, shape.shards), 0, -1):
        if shape.shards % each == 0 and (each % tp_size == 0 or tp_size % each == 0):
            return replace(shape, node_count=shape.shards // each)
    return shape


def group_counts(settings: ServeSettings, pools: Sequence[Shape], default: int) -> dict[Shape, int]:
    asked = {pool: asked_groups(settings, pool.role) for pool in pools}
    return {pool: default if count is None else count for pool, count in asked.items()}


def group_shapes(counts: Mapping[Shape, int]) -> list[Shape]:
    return [pool for pool, count in counts.items() for _ in range(count)]


def total_shards(shapes: Sequence[Shape]) -> int:
    return sum(shape.shards for shape in shapes)
