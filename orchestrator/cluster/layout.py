"""Decides the groups, each rank's cores or GPUs, and the size of the KV pools. Free of I/O."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import cycle, islice

from engine_core.batch import PAGE_TOKENS
from engine_core.model_config import ModelConfig
from engine_core.quantization import check_quantization
from engine_core.sharding import Shard
from orchestrator.cluster.hardware import Core, Machine
from wire_protocol.errors import StartupError
from wire_protocol.ranks import Role
from wire_protocol.settings import ServeSettings

GIB = 1 << 30
CORES_PER_RANK = 16  # a machine with more gets more groups rather than wider ones
THREADS_PER_GPU = 2  # one decides, and one launches kernels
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
    ranks: tuple[CpuShare, ...]  # each is for all the shards of its rank
    tp_size: int = 1
    gpus: tuple[str, ...] = ()  # for each shard, where Ray is not the one to choose

    @property
    def shards(self) -> int:
        return len(self.ranks) * self.tp_size


@dataclass(frozen=True)
class Layout:
    groups: tuple[Group, ...]
    kv_cache_tokens: int | None  # None: each rank measures what its GPUs have room for
    context_length: int  # at most; a smaller pool lowers it
    shares_experts: bool = False
    gpus_per_shard: float = 0.0
    free_share: float = 1.0  # of each GPU's memory, which other programs have left

    @property
    def ranks(self) -> int:
        return sum(len(group.ranks) for group in self.groups)


@dataclass(frozen=True)
class Node:
    """What one node of a shared Ray cluster offers."""

    cpus: int
    memory: int
    gpus: int = 0
    labels: dict[str, str] = field(default_factory=dict, kw_only=True)
    roles: tuple[Role, ...] = field(default=tuple(Role), kw_only=True)  # the pools that may use it


@dataclass(frozen=True)
class _Shape:
    id: str
    role: Role
    dp_size: int
    shard: Shard  # the first of its group

    @property
    def shards(self) -> int:
        return self.dp_size * self.shard.tp_size


def plan_machine(
    settings: ServeSettings,
    config: ModelConfig,
    machine: Machine,
    roles: Sequence[Role] = tuple(Role),
    draft: ModelConfig | None = None,
) -> Layout:
    """The layout for a machine that the deployment has to itself."""
    on_gpus = _wants_gpus(settings, len(machine.gpus))
    check_quantization(settings.quantization, config, on_gpus)
    by_cores = int(min(len(machine.cores), machine.cpu_quota)) // CORES_PER_RANK
    by_memory = machine.free_memory // (config.weight_bytes + RANK_OVERHEAD + DEFAULT_POOL_BYTES)
    room = len(machine.gpus) if on_gpus else min(by_cores, by_memory)
    pair = _shapes(replace(settings, prefill=1, decode=1), config, default_groups=1)
    shapes = _shapes(settings, config, default_groups=max(1, room // _shards(pair)))
    shapes = [shape for shape in shapes if shape.role in roles]
    if on_gpus:
        return _on_own_gpus(settings, config, shapes, machine)
    shards = _shards(shapes)
    tokens = _pool_tokens(settings, config, shapes, machine.free_memory // shards, draft)
    return _layout(settings, config, shapes, _share_cpus(machine, shards), tokens)


def plan_cluster(
    settings: ServeSettings,
    config: ModelConfig,
    nodes: Sequence[Node],
    draft: ModelConfig | None = None,
) -> Layout:
    """The layout for a shared cluster, where Ray counts CPUs but assigns no cores."""
    shapes = _shapes(settings, config, default_groups=1)
    gpus = sum(node.gpus for node in nodes)
    on_gpus = _wants_gpus(settings, gpus)
    check_quantization(settings.quantization, config, on_gpus)
    if on_gpus:
        kept_apart = any(len(node.roles) < len(Role) for node in nodes)  # so they share no GPU
        return _on_gpus(settings, config, shapes, 0 if kept_apart else gpus)
    threads = {
        role: _asked_cpus(settings, role) or _most_threads(role, shapes, nodes) for role in Role
    }
    memory = min(
        (
            node.memory * threads[role] // node.cpus
            for node in nodes
            for role in node.roles
            if node.cpus >= threads[role]
        ),
        default=None,  # the autoscaler has yet to add a node
    )
    shares = [CpuShare(threads[shape.role]) for shape in shapes for _ in range(shape.shards)]
    tokens = _pool_tokens(settings, config, shapes, memory, draft)
    return _layout(settings, config, shapes, shares, tokens)


def _most_threads(role: Role, shapes: list[_Shape], nodes: Sequence[Node]) -> int:
    """For each shard, such that the pool's nodes hold every group that may land on them."""
    nodes = [node for node in nodes if role in node.roles]
    roles = {role}.union(*(node.roles for node in nodes if node.cpus))
    shapes = [shape for shape in shapes if shape.role in roles]
    widest = max(shape.shards for shape in shapes)
    return next(
        (
            count
            for count in range(CORES_PER_RANK, 1, -1)
            if sum(node.cpus // (count * widest) for node in nodes) >= len(shapes)
        ),
        1,
    )


def _asked_cpus(settings: ServeSettings, role: Role) -> int | None:
    return settings.prefill_cpus if role is Role.PREFILL else settings.decode_cpus


def _wants_gpus(settings: ServeSettings, present: int) -> bool:
    return settings.device == "cuda" or (settings.device == "auto" and present > 0)


def _on_gpus(
    settings: ServeSettings, config: ModelConfig, shapes: list[_Shape], gpus: int
) -> Layout:
    shards = _shards(shapes)
    threads = {role: _asked_cpus(settings, role) or THREADS_PER_GPU for role in Role}
    shares = [CpuShare(threads[shape.role]) for shape in shapes for _ in range(shape.shards)]
    layout = _layout(settings, config, shapes, shares, _asked_tokens(settings))
    both_on_one = gpus == 1 and len(shapes) == shards == 2
    return replace(layout, gpus_per_shard=0.5 if both_on_one else 1.0)


def _on_own_gpus(
    settings: ServeSettings, config: ModelConfig, shapes: list[_Shape], machine: Machine
) -> Layout:
    cards = machine.gpus
    if not cards:
        raise StartupError("--device cuda needs an NVIDIA GPU and a CUDA build of torch.")
    layout = _on_gpus(settings, config, shapes, len(cards))
    if (needed := _shards(shapes) * layout.gpus_per_shard) > len(cards):
        raise StartupError(
            f"These pools need {needed:g} GPUs, one for each shard of each rank, and this machine "
            f"has {len(cards)}. Lower --prefill, --decode, --dp-size or --tp-size."
        )
    weights = max(shape.shard.weight_bytes(config) for shape in shapes)
    if weights > (free := layout.gpus_per_shard * min(card.free_memory for card in cards)):
        raise StartupError(
            f"Not enough GPU memory: each shard needs {weights / GIB:.1f} GiB for the model, and "
            f"has {free / GIB:.1f} GiB. Use more GPUs with a larger --tp-size, or a smaller model."
        )
    uuids = cycle(card.uuid for card in cards)
    return replace(
        layout,
        groups=tuple(replace(g, gpus=tuple(islice(uuids, g.shards))) for g in layout.groups),
        free_share=min(card.free_memory / card.memory for card in cards),
    )


def _shapes(settings: ServeSettings, config: ModelConfig, default_groups: int) -> list[_Shape]:
    shapes = []
    for role, groups, own_dp_size, own_tp_size in (
        (Role.PREFILL, settings.prefill, settings.prefill_dp_size, settings.prefill_tp_size),
        (Role.DECODE, settings.decode, settings.decode_dp_size, settings.decode_tp_size),
    ):
        dp_size, tp_size = own_dp_size or settings.dp_size, own_tp_size or settings.tp_size
        shard = Shard(tp_size=tp_size, dp_size=dp_size if config.experts else 1)
        shard.check(config)
        shapes += [
            _Shape(f"{role}-{index}", role, dp_size, shard)
            for index in range(groups or default_groups)
        ]
    return shapes


def _shards(shapes: list[_Shape]) -> int:
    return sum(shape.shards for shape in shapes)


def _layout(
    settings: ServeSettings,
    config: ModelConfig,
    shapes: list[_Shape],
    shares: list[CpuShare],
    tokens: int | None,
) -> Layout:
    """`shares` has one for each shard."""
    wanted = settings.max_model_len
    if wanted and wanted > config.max_positions:
        raise StartupError(
            f"--max-model-len {wanted} is more than the model's {config.max_positions} positions."
        )
    if wanted and tokens and wanted > tokens:
        raise StartupError(
            f"--max-model-len {wanted} does not fit in a KV pool of {tokens} tokens. "
            "Lower it, or raise --kv-cache-tokens."
        )
    unclaimed = iter(shares)

    def claim(shards: int) -> CpuShare:
        claimed = list(islice(unclaimed, shards))
        cores = tuple(core for share in claimed for core in share.cores)
        return CpuShare(sum(share.threads for share in claimed), cores)

    groups = []
    for shape in shapes:
        ranks = tuple(claim(shape.shard.tp_size) for _ in range(shape.dp_size))
        groups.append(Group(shape.id, shape.role, ranks, shape.shard.tp_size))
    return Layout(
        tuple(groups),
        tokens,
        context_length=wanted or min(config.max_positions, tokens or config.max_positions),
        shares_experts=config.experts is not None,
    )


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


def _asked_tokens(settings: ServeSettings) -> int | None:
    if settings.kv_cache_tokens and settings.kv_cache_tokens < PAGE_TOKENS:
        raise StartupError(f"--kv-cache-tokens must be at least one page of {PAGE_TOKENS}.")
    return settings.kv_cache_tokens and _whole_pages(settings.kv_cache_tokens)


def _pool_tokens(
    settings: ServeSettings,
    config: ModelConfig,
    shapes: list[_Shape],
    rank_memory: int | None,
    draft: ModelConfig | None,
) -> int:
    token_bytes = max(shape.shard.kv_bytes_per_token(config) for shape in shapes)
    fixed = max(shape.shard.weight_bytes(config) for shape in shapes) + RANK_OVERHEAD
    if draft:
        token_bytes, fixed = token_bytes + draft.kv_bytes_per_token, fixed + draft.weight_bytes
    if not (tokens := _asked_tokens(settings)):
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
