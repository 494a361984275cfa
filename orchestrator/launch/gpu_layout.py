"""Gives the groups their GPUs, and refuses those that cannot fit. It does no I/O."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import cycle, islice

from engine_core.config.model import ModelConfig
from orchestrator.launch.gpu_defaults import GpuHost, choose_shapes, fill_gpus
from orchestrator.launch.hardware import Machine, labelled_gpu_memory
from orchestrator.launch.layout import GIB, CpuShare, Layout, RayNode, asked_tokens, build_layout
from orchestrator.launch.shapes import (
    Shape,
    asked_cpus,
    group_counts,
    group_shapes,
    pool_roles,
    total_shards,
)
from wire_protocol.config.settings import ServeSettings
from wire_protocol.errors import StartupError
from wire_protocol.ranks import Role

THREADS_PER_GPU = 2  # One schedules, and one launches kernels.


def on_own_gpus(
    settings: ServeSettings,
    config: ModelConfig | None,
    draft: ModelConfig | None,
    roles: Sequence[Role],
    machine: Machine,
) -> Layout:
    if not (cards := machine.gpus):
        raise StartupError("--device cuda needs an NVIDIA GPU and a CUDA build of torch.")
    limit, hosts = settings.gpu_memory_utilization or 1.0, [GpuHost(len(cards))]
    usable = {card: min(card.free_memory, limit * card.memory) for card in cards}
    pools = choose_shapes(settings, config, draft, roles, hosts, min(usable.values()))
    shapes = group_shapes(fill_gpus(settings, pools, hosts))
    layout = _on_gpus(settings, config, shapes, may_share=len(cards) == 1)
    needed = int(total_shards(shapes) * layout.gpus_per_shard)
    hint = ""
    if len(set(shapes)) > 1:
        hint = " With --prefill 0, the decode groups do both phases"
        hint += (
            ", which --disaggregate always forbids." if settings.disaggregate == "always" else "."
        )
    if needed > len(cards):
        raise StartupError(
            f"These pools need {needed} GPUs, one for each shard of each rank, and this machine "
            f"has {len(cards)}. Lower --prefill, --decode, --dp-size or --tp-size.{hint}"
        )
    taken = cards[:needed]
    weights = max(shape.shard.weight_bytes(config) for shape in shapes) if config else 0
    if weights > (free := layout.gpus_per_shard * min(usable[card] for card in taken)):
        limited = f" under --gpu-memory-utilization {limit:g}" if limit < 1 else ""
        raise StartupError(
            f"Not enough GPU memory: each shard needs {weights / GIB:.1f} GiB for the model, and "
            f"has {free / GIB:.1f} GiB{limited}. Use more GPUs with a larger --tp-size, or a "
            f"smaller model.{hint}"
        )
    uuids = cycle(card.uuid for card in taken)
    return replace(
        layout,
        groups=tuple(replace(g, gpus=tuple(islice(uuids, g.shards))) for g in layout.groups),
        memory_share=min(limit, *(card.free_memory / card.memory for card in taken)),
        idle_gpus=len(cards) - needed,
    )


def on_cluster_gpus(
    settings: ServeSettings,
    config: ModelConfig | None,
    draft: ModelConfig | None,
    nodes: Sequence[RayNode],
) -> Layout:
    """Lays the pools out on Ray's GPUs. Only each pool's first group may wait for busy ones."""
    roles = pool_roles(settings)
    nodes = [node for node in nodes if set(roles) & set(node.roles)]
    hosts = [GpuHost(node.gpus, node.roles) for node in nodes]
    # Ray may put a group on any of the nodes, so the smallest GPU decides.
    smallest = min((labelled_gpu_memory(node.labels) or 0 for node in nodes), default=0)
    gpu_bytes = smallest * (settings.gpu_memory_utilization or 1.0)
    pools = choose_shapes(settings, config, draft, roles, hosts, gpu_bytes)
    counts = group_counts(settings, pools, default=1)
    if nodes:  # With none, an autoscaler may yet add as many as are asked for.
        fitting = fill_gpus(settings, pools, hosts)
        counts = {pool: min(count, fitting[pool]) for pool, count in counts.items()}
    idle = 0
    if not (settings.max_prefill or settings.max_decode):  # Growth needs the free GPUs.
        threads = max(_gpu_threads(settings, role) for role in roles)
        free = [
            GpuHost(min(n.gpus - n.busy_gpus, (n.cpus - n.busy_cpus) // threads), n.roles)
            for n in nodes
        ]
        filled = fill_gpus(settings, pools, free)
        counts = filled if all(filled[pool] >= counts[pool] for pool in pools) else counts
        idle = sum(n.gpus - n.busy_gpus for n in nodes) - total_shards(group_shapes(counts))
    is_lone = [(node.gpus, node.roles) for node in nodes] == [(1, tuple(Role))]
    may_share = is_lone and settings.prefill != 0
    if settings.max_prefill:
        counts = {pool: count or 1 for pool, count in counts.items()}
    layout = _on_gpus(settings, config, group_shapes(counts), may_share)
    return replace(layout, idle_gpus=max(0, idle))


def _on_gpus(
    settings: ServeSettings, config: ModelConfig | None, shapes: list[Shape], may_share: bool
) -> Layout:
    """With `may_share`, there is only one GPU, and two groups of one shard take half of it each."""
    shares = [CpuShare(_gpu_threads(settings, s.role)) for s in shapes for _ in range(s.shards)]
    return replace(
        build_layout(settings, config, shapes, shares, asked_tokens(settings)),
        gpus_per_shard=0.5 if may_share and len(shapes) == total_shards(shapes) == 2 else 1.0,
        memory_share=settings.gpu_memory_utilization or 1.0,
    )


def _gpu_threads(settings: ServeSettings, role: Role) -> int:
    return asked_cpus(settings, role) or THREADS_PER_GPU
