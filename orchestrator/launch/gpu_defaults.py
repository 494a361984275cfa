"""Chooses the TP size and the number of groups on GPUs, where no option does. It does no I/O."""

import contextlib
import math
from collections.abc import Sequence
from dataclasses import dataclass

from engine_core.config.model import ModelConfig
from orchestrator.launch.shapes import (
    Shape,
    asked_groups,
    asked_tp_size,
    group_counts,
    group_shapes,
    over_nodes,
    pool_shapes,
)
from wire_protocol.config.settings import ServeSettings
from wire_protocol.errors import StartupError
from wire_protocol.ranks import Role

# A rank measures what it has left for KV. Until then, it is taken to need this beside its weights.
OVERHEAD_BYTES, OVERHEAD_SHARE = 3 << 30, 0.04
# A KV pool is useful once it reaches either size. A smaller one keeps decode batches small, which
# costs more than a further split does.
USEFUL_POOL_TOKENS, USEFUL_POOL_SHARE = 131_072, 0.25


@dataclass(frozen=True)
class GpuHost:
    gpus: int
    roles: tuple[Role, ...] = tuple(Role)  # These pools may use it.


class _FreeGpus:
    """Places groups first-fit. The shards that step together must be on one host."""

    def __init__(self, hosts: Sequence[GpuHost]) -> None:
        self._hosts = hosts
        self._free = [host.gpus for host in hosts]

    def take(self, shape: Shape) -> bool:
        """Takes the GPUs for one group, or none if it does not fit."""
        free, wanted, together = list(self._free), shape.shards, shape.together
        for index, host in enumerate(self._hosts):
            if shape.role in host.roles:
                taken = min(wanted, free[index] // together * together)
                free[index] -= taken
                wanted -= taken
        if not wanted:
            self._free = free
        return not wanted

    def take_all(self, counts: dict[Shape, int]) -> bool:
        widest_first = sorted(group_shapes(counts), key=lambda shape: -shape.together)
        return all(map(self.take, widest_first))


def choose_shapes(
    settings: ServeSettings,
    config: ModelConfig | None,
    draft: ModelConfig | None,
    roles: Sequence[Role],
    hosts: Sequence[GpuHost],
    gpu_bytes: float | None,
) -> list[Shape]:
    """Returns each pool's shape, at the smallest TP size that leaves a useful KV pool.

    If none does, it is the size that leaves the most. `gpu_bytes` is what a shard may use of its
    GPU, and with that unknown, nothing is split.
    """
    options = [pool_shapes(settings, config, draft, roles)]
    if not config:

        def room(role: Role) -> int:
            return max((host.gpus for host in hosts if role in host.roles), default=0)

        return [over_nodes(pool, room(pool.role)) for pool in options[0]]
    if not gpu_bytes:
        return options[0]
    for tp_size in range(2, max(host.gpus for host in hosts) + 1):
        with contextlib.suppress(StartupError):  # The model may not divide by this size.
            options.append(pool_shapes(settings, config, draft, roles, tp_size))

    def hold_weights(pools: list[Shape]) -> bool:
        return all(pool.shard.weight_bytes(config) <= gpu_bytes for pool in pools)

    def find_gpus(pools: list[Shape]) -> bool:
        return _FreeGpus(hosts).take_all(_fewest_groups(settings, pools))

    def usefulness(pools: list[Shape]) -> float:
        ours = [pool for pool in pools if not asked_tp_size(settings, pool.role)]
        return min([1.0, *(_pool_ratio(settings, pool, gpu_bytes) for pool in ours)])

    # A test that no size passes is left to the start, which refuses with its cause, or waits.
    for test in (hold_weights, find_gpus):
        options = list(filter(test, options)) or options
    return max(options, key=usefulness)


def fill_gpus(
    settings: ServeSettings, pools: Sequence[Shape], hosts: Sequence[GpuHost]
) -> dict[Shape, int]:
    """Counts each pool's groups. Pools that no option sizes grow in turn while a group fits."""
    counts, free = _fewest_groups(settings, pools), _FreeGpus(hosts)
    if not free.take_all(counts):
        return counts
    growing = [pool for pool in pools if asked_groups(settings, pool.role) is None]
    while growing:
        pool = min(growing, key=lambda pool: (counts[pool], pool.role is Role.PREFILL))
        if free.take(pool):
            counts[pool] += 1
        else:
            growing.remove(pool)
    return counts


def _fewest_groups(settings: ServeSettings, pools: Sequence[Shape]) -> dict[Shape, int]:
    """Returns each pool's least count. That of prefill is 0, unless some option needs it."""
    needs_prefill = settings.disaggregate == "always" or any(
        (
            settings.prefill is not None,
            settings.max_prefill,
            settings.prefill_dp_size,
            settings.prefill_tp_size,
            settings.prefill_cpus,
            settings.prefill_engine_args,
            settings.pool_label,
        )
    )
    return {
        pool: count if needs_prefill or pool.role is Role.DECODE else 0
        for pool, count in group_counts(settings, pools, default=1).items()
    }


def _pool_ratio(settings: ServeSettings, shape: Shape, gpu_bytes: float) -> float:
    """Returns the tokens of KV that a rank would have room for, over those that it should have."""
    weight_bytes, token_bytes = shape.leader_bytes, shape.token_bytes
    room = (gpu_bytes * (1 - OVERHEAD_SHARE) - OVERHEAD_BYTES - weight_bytes) / token_bytes
    useful = min(USEFUL_POOL_TOKENS, math.ceil(USEFUL_POOL_SHARE * gpu_bytes / token_bytes))
    return room / (settings.kv_cache_tokens or max(useful, settings.max_model_len or 0))
