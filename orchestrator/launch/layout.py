"""A deployment's groups, with what each rank is given, on either device. It does no I/O."""

from collections import Counter
from dataclasses import dataclass, field
from itertools import islice

from engine_core.batch import PAGE_TOKENS
from engine_core.config.model import ModelConfig
from orchestrator.launch.shapes import Shape
from wire_protocol.config.settings import ServeSettings
from wire_protocol.errors import StartupError
from wire_protocol.ranks import Role

GIB = 1 << 30


@dataclass(frozen=True)
class CpuShare:
    threads: int
    cores: tuple[int, ...] = ()  # It is empty if the rank cannot have cores of its own.


@dataclass(frozen=True)
class GroupLayout:
    id: str
    role: Role
    ranks: tuple[CpuShare, ...]  # Each share is for all the shards of one rank.
    tp_size: int = 1
    gpus: tuple[str, ...] = ()  # There is one for each shard, unless Ray chooses them.
    node_count: int = 1  # Another engine's group is split evenly over this many nodes.

    @property
    def shards(self) -> int:
        return len(self.ranks) * self.tp_size


@dataclass(frozen=True)
class Layout:
    groups: tuple[GroupLayout, ...]
    kv_cache_tokens: int | None  # With None, each rank measures what its GPUs have room for.
    context_length: int  # A smaller KV pool lowers this. It is 0 if another engine will say.
    kv_cache_bytes: int | None = None  # Another engine on CPUs gets this for each shard.
    shares_experts: bool = False
    gpus_per_shard: float = 0.0
    memory_share: float = 1.0  # All the shards on a GPU may use this share of it together.
    idle_gpus: int = 0  # These are free, and no group will take them.

    @property
    def ranks(self) -> int:
        return sum(len(group.ranks) for group in self.groups)


@dataclass(frozen=True)
class RayNode:
    """What one node of a shared Ray cluster offers."""

    cpus: int
    memory: int
    gpus: int = 0
    labels: dict[str, str] = field(default_factory=dict, kw_only=True)
    roles: tuple[Role, ...] = field(default=tuple(Role), kw_only=True)  # These pools may use it.
    busy_cpus: int = field(default=0, kw_only=True)  # Other jobs hold these.
    busy_gpus: int = field(default=0, kw_only=True)


def build_layout(
    settings: ServeSettings,
    config: ModelConfig | None,
    shapes: list[Shape],
    shares: list[CpuShare],
    tokens: int | None,
) -> Layout:
    """Names the groups and deals out `shares`, of which there is one for each shard."""
    unclaimed = iter(shares)

    def claim(shards: int) -> CpuShare:
        claimed = list(islice(unclaimed, shards))
        cores = tuple(core for share in claimed for core in share.cores)
        return CpuShare(sum(share.threads for share in claimed), cores)

    groups = []
    for shape, count in Counter(shapes).items():
        for index in range(count):
            ranks = tuple(claim(shape.shard.tp_size) for _ in range(shape.dp_size))
            name, tp_size = f"{shape.role}-{index}", shape.shard.tp_size
            groups.append(
                GroupLayout(name, shape.role, ranks, tp_size, node_count=shape.node_count)
            )
    if not config:
        return Layout(tuple(groups), None, context_length=0)
    return Layout(
        tuple(groups),
        tokens,
        context_length=_context_length(settings.max_model_len, config, tokens),
        shares_experts=config.experts is not None,
    )


def _context_length(wanted: int | None, config: ModelConfig, tokens: int | None) -> int:
    if wanted and wanted > config.max_positions:
        raise StartupError(
            f"--max-model-len {wanted} is more than the model's {config.max_positions} positions."
        )
    # With sliding windows a pool holds longer sequences, and each rank says how long.
    longest = None if any(config.sliding_windows) else tokens
    if wanted and longest and wanted > longest:
        raise StartupError(
            f"--max-model-len {wanted} does not fit in a KV pool of {tokens} tokens. "
            "Lower it, or raise --kv-cache-tokens."
        )
    return wanted or min(config.max_positions, longest or config.max_positions)


def asked_tokens(settings: ServeSettings) -> int | None:
    if settings.kv_cache_tokens and settings.kv_cache_tokens < PAGE_TOKENS:
        raise StartupError(f"--kv-cache-tokens must be at least one page of {PAGE_TOKENS}.")
    return settings.kv_cache_tokens and whole_pages(settings.kv_cache_tokens)


def whole_pages(tokens: int) -> int:
    return tokens - tokens % PAGE_TOKENS
