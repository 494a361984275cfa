"""Decides the groups, each rank's cores and the size of the KV pools. Free of I/O."""

from collections.abc import Sequence
from dataclasses import dataclass

from engine_core.batch import PAGE_TOKENS
from engine_core.model_config import ModelConfig
from orchestrator.cluster.hardware import Core, Machine
from wire_protocol.errors import StartupError
from wire_protocol.ranks import Role
from wire_protocol.settings import ServeSettings

GIB = 1 << 30
CORES_PER_RANK = 16  # a machine with more gets more groups rather than wider ones
RANK_OVERHEAD = GIB // 4  # Python, torch and one step's activations
# A pool that nobody asked for stays modest, since the machine may be someone's laptop.
DEFAULT_POOL_BYTES = 4 * GIB
DEFAULT_POOL_TOKENS = 65_536
SMALLEST_DEFAULT_POOL = 512


@dataclass(frozen=True)
class CpuShare:
    threads: int
    cores: tuple[int, ...] = ()  # none where the rank cannot have cores of its own


@dataclass(frozen=True)
class Group:
    id: str
    role: Role
    ranks: tuple[CpuShare, ...]


@dataclass(frozen=True)
class Layout:
    groups: tuple[Group, ...]
    kv_cache_tokens: int
    context_length: int

    @property
    def ranks(self) -> int:
        return sum(len(group.ranks) for group in self.groups)


@dataclass(frozen=True)
class Node:
    """What one node of a shared Ray cluster offers."""

    cpus: int
    memory: int


@dataclass(frozen=True)
class _Shape:
    id: str
    role: Role
    dp_size: int


def plan_machine(
    settings: ServeSettings,
    config: ModelConfig,
    machine: Machine,
    roles: Sequence[Role] = tuple(Role),
) -> Layout:
    """The layout for a machine that the deployment has to itself."""
    ranks_in_a_pair = sum(_dp_size(settings, role) for role in Role)
    by_cores = int(min(len(machine.cores), machine.cpu_quota)) // CORES_PER_RANK
    by_memory = machine.free_memory // (config.weight_bytes + RANK_OVERHEAD + DEFAULT_POOL_BYTES)
    shapes = _shapes(settings, default_groups=max(1, min(by_cores, by_memory) // ranks_in_a_pair))
    shapes = [shape for shape in shapes if shape.role in roles]
    ranks = sum(shape.dp_size for shape in shapes)
    return _layout(
        settings, config, shapes, _share_cpus(machine, ranks), machine.free_memory // ranks
    )


def plan_cluster(settings: ServeSettings, config: ModelConfig, nodes: Sequence[Node]) -> Layout:
    """The layout for a shared cluster, where Ray counts CPUs but assigns no cores."""
    shapes = _shapes(settings, default_groups=1)
    widest = max(shape.dp_size for shape in shapes)
    threads = next(
        (
            count
            for count in range(CORES_PER_RANK, 1, -1)
            if sum(node.cpus // (count * widest) for node in nodes) >= len(shapes)
        ),
        1,
    )
    memory = min(
        (node.memory * threads // node.cpus for node in nodes if node.cpus >= threads),
        default=None,  # the autoscaler has yet to add a node
    )
    shares = [CpuShare(threads)] * sum(shape.dp_size for shape in shapes)
    return _layout(settings, config, shapes, shares, memory)


def _dp_size(settings: ServeSettings, role: Role) -> int:
    own = settings.prefill_dp_size if role is Role.PREFILL else settings.decode_dp_size
    return own or settings.dp_size


def _shapes(settings: ServeSettings, default_groups: int) -> list[_Shape]:
    return [
        _Shape(f"{role}-{index}", role, _dp_size(settings, role))
        for role, groups in ((Role.PREFILL, settings.prefill), (Role.DECODE, settings.decode))
        for index in range(groups or default_groups)
    ]


def _layout(
    settings: ServeSettings,
    config: ModelConfig,
    shapes: list[_Shape],
    shares: list[CpuShare],
    rank_memory: int | None,
) -> Layout:
    wanted = settings.max_model_len
    if wanted and wanted > config.max_positions:
        raise StartupError(
            f"--max-model-len {wanted} is more than the model's {config.max_positions} positions."
        )
    tokens = _pool_tokens(settings, config, rank_memory)
    if wanted and wanted > tokens:
        raise StartupError(
            f"--max-model-len {wanted} does not fit in a KV pool of {tokens} tokens. "
            "Lower it, or raise --kv-cache-tokens."
        )
    unclaimed = iter(shares)
    groups = tuple(
        Group(shape.id, shape.role, tuple(next(unclaimed) for _ in range(shape.dp_size)))
        for shape in shapes
    )
    return Layout(groups, tokens, wanted or min(config.max_positions, tokens))


def _share_cpus(machine: Machine, ranks: int) -> list[CpuShare]:
    if machine.cpu_quota < len(machine.cores):
        # Other containers see the same cores, and would all pin themselves to the first few.
        return [CpuShare(max(1, int(machine.cpu_quota) // ranks))] * ranks
    return [CpuShare(len(cores), cores) for cores in _split_cores(machine.cores, ranks)]


def _split_cores(cores: Sequence[Core], ranks: int) -> list[tuple[int, ...]]:
    """One thread for each physical core: SMT siblings are used only when cores run out."""
    if len(cores) < ranks:
        depth = max(map(len, cores))
        cpus = [core[level] for level in range(depth) for core in cores if level < len(core)]
        return [(cpus[rank % len(cpus)],) for rank in range(ranks)]
    cpus = [core[0] for core in cores]
    if len(cpus) >= 4 * ranks and all(len(core) == 1 for core in cores):
        cpus.pop()  # for the router, since one interrupted thread holds up a whole step
    size, extra = divmod(len(cpus), ranks)
    starts = [rank * size + min(rank, extra) for rank in range(ranks + 1)]
    return [tuple(cpus[starts[rank] : starts[rank + 1]]) for rank in range(ranks)]


def _pool_tokens(settings: ServeSettings, config: ModelConfig, rank_memory: int | None) -> int:
    token_bytes, fixed = config.kv_bytes_per_token, config.weight_bytes + RANK_OVERHEAD
    if settings.kv_cache_tokens:
        tokens = _whole_pages(settings.kv_cache_tokens)
        if not tokens:
            raise StartupError(f"--kv-cache-tokens must be at least one page of {PAGE_TOKENS}.")
    else:
        tokens = min(DEFAULT_POOL_TOKENS, DEFAULT_POOL_BYTES // token_bytes)
        if rank_memory is not None:
            tokens = min(tokens, (rank_memory - fixed) // 2 // token_bytes)
        one_sequence = (settings.max_model_len or SMALLEST_DEFAULT_POOL) + PAGE_TOKENS - 1
        tokens = _whole_pages(max(tokens, one_sequence))
    pool = tokens * token_bytes
    if rank_memory is not None and fixed + pool > rank_memory:
        raise StartupError(
            f"Not enough memory: each rank needs {fixed / GIB:.1f} GiB for the model "
            f"and {pool / GIB:.1f} GiB for {tokens} tokens of KV, and has "
            f"{rank_memory / GIB:.1f} GiB. Use fewer ranks, a smaller model or a smaller "
            "--kv-cache-tokens."
        )
    return tokens


def _whole_pages(tokens: int) -> int:
    return tokens - tokens % PAGE_TOKENS
