"""Decides the groups on CPUs, each rank's cores, and the size of the KV pools. It does no I/O."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from engine_core.batch import PAGE_TOKENS
from engine_core.config.model import ModelConfig
from orchestrator.launch.hardware import Core, Machine
from orchestrator.launch.layout import (
    GIB,
    CpuShare,
    Layout,
    RayNode,
    asked_tokens,
    build_layout,
    whole_pages,
)
from orchestrator.launch.shapes import (
    Shape,
    asked_cpus,
    group_counts,
    group_shapes,
    over_nodes,
    pool_roles,
    pool_shapes,
    total_shards,
)
from wire_protocol.config.settings import ServeSettings
from wire_protocol.errors import StartupError
from wire_protocol.ranks import Role

CORES_PER_RANK = 16  # A machine with more gets more groups, and not wider ones.
RANK_OVERHEAD_BYTES = GIB // 4  # This holds Python, torch and one step's activations.
# A pool that nobody asked for stays modest, since the machine may be someone's laptop.
DEFAULT_POOL_BYTES = 4 * GIB
DEFAULT_POOL_TOKENS = 65_536
SMALLEST_POOL_TOKENS = 512
# The size of another engine's weights is unknown, so its pool takes only this share of the memory.
ENGINE_POOL_SHARE = 0.25


def on_own_cpus(
    settings: ServeSettings,
    config: ModelConfig | None,
    draft: ModelConfig | None,
    roles: Sequence[Role],
    machine: Machine,
) -> Layout:
    by_cores = int(min(len(machine.cores), machine.cpu_quota)) // CORES_PER_RANK
    rank_bytes = config and config.weight_bytes + RANK_OVERHEAD_BYTES + DEFAULT_POOL_BYTES
    by_memory = machine.free_memory // rank_bytes if rank_bytes else 1
    pools = pool_shapes(settings, config, draft, roles)
    default = max(1, min(by_cores, by_memory) // total_shards(pools))
    shapes = group_shapes(group_counts(settings, pools, default))
    shards = total_shards(shapes)
    memory = dict.fromkeys(roles, machine.free_memory // shards)
    return _on_cpus(settings, config, shapes, _share_cpus(machine, shards), memory)


def on_cluster_cpus(
    settings: ServeSettings,
    config: ModelConfig | None,
    draft: ModelConfig | None,
    nodes: Sequence[RayNode],
) -> Layout:
    roles = pool_roles(settings)
    counts = group_counts(settings, pool_shapes(settings, config, draft, roles), default=1)
    shapes = group_shapes({pool: count or 1 for pool, count in counts.items()})
    threads = {
        role: asked_cpus(settings, role) or _most_threads(role, shapes, nodes) for role in roles
    }
    memory = {role: _shard_memory(settings, role, threads[role], nodes) for role in roles}
    shares = [CpuShare(threads[shape.role]) for shape in shapes for _ in range(shape.shards)]
    if not config:
        widest = {r: max((n.cpus for n in nodes if r in n.roles), default=0) for r in roles}
        shapes = [over_nodes(s, widest[s.role] // threads[s.role]) for s in shapes]
    return _on_cpus(settings, config, shapes, shares, memory)


def _on_cpus(
    settings: ServeSettings,
    config: ModelConfig | None,
    shapes: list[Shape],
    shares: list[CpuShare],
    memory: Mapping[Role, int | None],
) -> Layout:
    if config:
        return build_layout(
            settings, config, shapes, shares, _pool_tokens(settings, shapes, memory)
        )
    limits = [int(each * ENGINE_POOL_SHARE) for each in memory.values() if each]
    layout = build_layout(settings, None, shapes, shares, None)
    return replace(layout, kv_cache_bytes=min([DEFAULT_POOL_BYTES, *limits]))


def _shard_memory(
    settings: ServeSettings, role: Role, threads: int, nodes: Sequence[RayNode]
) -> int | None:
    """Returns the bytes for each shard, or None if neither a node nor an option tells them."""
    if gib := settings.prefill_memory_gib if role is Role.PREFILL else settings.decode_memory_gib:
        return int(gib * GIB)
    usable = [node for node in nodes if role in node.roles and node.cpus >= threads]
    return min((node.memory * threads // node.cpus for node in usable), default=None)


def _most_threads(role: Role, shapes: list[Shape], nodes: Sequence[RayNode]) -> int:
    """Returns the most threads a shard can have while the pool's nodes hold all their groups."""
    nodes = [node for node in nodes if role in node.roles]
    roles = {role}.union(*(node.roles for node in nodes if node.cpus))
    shapes = [shape for shape in shapes if shape.role in roles]
    widest = max(shape.shards for shape in shapes)
    for threads in range(CORES_PER_RANK, 1, -1):
        if sum(node.cpus // (threads * widest) for node in nodes) >= len(shapes):
            return threads
    return 1


def _share_cpus(machine: Machine, ranks: int) -> list[CpuShare]:
    if machine.cpu_quota < len(machine.cores):
        # Other containers see the same cores, and would all pin themselves to the first few.
        return [CpuShare(max(1, int(machine.cpu_quota) // ranks))] * ranks
    return [CpuShare(len(cores), cores) for cores in _split_cores(machine.cores, ranks)]


def _split_cores(cores: Sequence[Core], ranks: int) -> list[tuple[int, ...]]:
    """Returns each rank's CPUs, one for each core. SMT siblings are used only if cores run out."""
    if len(cores) < ranks:
        depth = max(map(len, cores))
        cpus = [core[level] for level in range(depth) for core in cores if level < len(core)]
        return [(cpus[rank % len(cpus)],) for rank in range(ranks)]
    cpus = [core[0] for core in cores]
    if len(cpus) >= 4 * ranks and all(len(core) == 1 for core in cores):
        cpus.pop()  # The router gets one, since an interrupted thread holds up a whole step.
    size, extra = divmod(len(cpus), ranks)
    starts = [rank * size + min(rank, extra) for rank in range(ranks + 1)]
    return [tuple(cpus[starts[rank] : starts[rank + 1]]) for rank in range(ranks)]


def _pool_tokens(
    settings: ServeSettings, shapes: list[Shape], memory: Mapping[Role, int | None]
) -> int:
    """Returns the one size of every rank's KV pool, which must fit each role's `memory`.

    By default it is `(memory - weights - overhead) / 2`, up to the `DEFAULT_POOL` limits.
    """
    sizes = {shape.role: (shape.leader_bytes, shape.token_bytes) for shape in shapes}
    limits = [
        (available, weights + RANK_OVERHEAD_BYTES, token_bytes)
        for role, (weights, token_bytes) in sizes.items()
        if (available := memory[role]) is not None
    ]
    if not (tokens := asked_tokens(settings)):
        tokens = min(
            DEFAULT_POOL_TOKENS,
            *(DEFAULT_POOL_BYTES // token_bytes for _, token_bytes in sizes.values()),
            *((available - fixed) // 2 // token_bytes for available, fixed, token_bytes in limits),
        )
        one_sequence = (settings.max_model_len or SMALLEST_POOL_TOKENS) + PAGE_TOKENS - 1
        tokens = whole_pages(max(tokens, one_sequence))
    for available, fixed, token_bytes in limits:
        if fixed + (pool := tokens * token_bytes) > available:
            raise StartupError(
                f"Not enough memory: each rank needs {fixed / GIB:.1f} GiB for the model "
                f"and {pool / GIB:.1f} GiB for {tokens} tokens of KV, and has "
                f"{available / GIB:.1f} GiB. Use fewer ranks, a smaller model or a smaller "
                "--kv-cache-tokens."
            )
    return tokens
