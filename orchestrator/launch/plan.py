"""Chooses the device, and lays the deployment out on it. It does no I/O.

Here and below, a `config` of None means that another engine will read the model.
"""

from collections.abc import Sequence

from engine_core.config.model import ModelConfig
from engine_core.config.quantization import check_quantization
from orchestrator.launch.cpu_layout import on_cluster_cpus, on_own_cpus
from orchestrator.launch.gpu_layout import on_cluster_gpus, on_own_gpus
from orchestrator.launch.hardware import Machine
from orchestrator.launch.layout import Layout, RayNode
from orchestrator.launch.shapes import pool_roles
from wire_protocol.config.settings import ServeSettings
from wire_protocol.errors import StartupError
from wire_protocol.ranks import Role


def plan_machine(
    settings: ServeSettings,
    config: ModelConfig | None,
    machine: Machine,
    roles: Sequence[Role] | None = None,
    draft: ModelConfig | None = None,
) -> Layout:
    """Returns the layout for a machine that the deployment has to itself."""
    roles = roles or pool_roles(settings)
    if _uses_gpus(settings, config, len(machine.gpus)):
        return on_own_gpus(settings, config, draft, roles, machine)
    return on_own_cpus(settings, config, draft, roles, machine)


def plan_cluster(
    settings: ServeSettings,
    config: ModelConfig | None,
    nodes: Sequence[RayNode],
    draft: ModelConfig | None = None,
) -> Layout:
    """Returns the layout for a shared cluster, where Ray counts CPUs but assigns no cores.

    A pool that starts empty and may grow is given one group, as the pattern for those to come.
    """
    if _uses_gpus(settings, config, sum(node.gpus for node in nodes)):
        return on_cluster_gpus(settings, config, draft, [node for node in nodes if node.gpus])
    return on_cluster_cpus(settings, config, draft, nodes)


def _uses_gpus(settings: ServeSettings, config: ModelConfig | None, present: int) -> bool:
    """Chooses the device, and refuses the options that need the other one."""
    on_gpus = settings.device == "cuda" or (settings.device == "auto" and present > 0)
    if config:
        check_quantization(settings.quantization, on_gpus)
    if settings.gpu_memory_utilization and not on_gpus:
        raise StartupError(
            "--gpu-memory-utilization applies only to GPUs, and the model would run on CPUs. "
            f"Size the KV pool with {'--kv-cache-tokens' if config else '--engine-args'} instead."
        )
    if on_gpus and (settings.prefill_memory_gib or settings.decode_memory_gib):
        raise StartupError(
            "--prefill-memory-gib and --decode-memory-gib apply only to CPUs, and the model would "
            "run on GPUs. Use --gpu-memory-utilization instead."
        )
    return on_gpus
