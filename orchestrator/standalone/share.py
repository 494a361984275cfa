"""Decides which part of its machine a worker takes."""

import re
from dataclasses import replace
from functools import partial

from engine_core.config.model import ModelConfig
from orchestrator.launch.hardware import Machine
from orchestrator.launch.layout import Layout
from orchestrator.launch.plan import plan_machine
from wire_protocol.config.settings import EngineOptions, ServeSettings, WorkerSettings, options_of
from wire_protocol.errors import StartupError
from wire_protocol.ranks import Role


def takes_half(settings: WorkerSettings, machine: Machine) -> bool:
    """Whether the worker leaves room for one of the other role, as no option gives its share."""
    return not (settings.cores or (settings.gpu_memory_utilization and len(machine.gpus) == 1))


def plan_worker(
    settings: WorkerSettings,
    config: ModelConfig,
    machine: Machine,
    draft: ModelConfig | None = None,
) -> Layout:
    """Returns the layout. By default it is one pool's under `serve`, so a pair fits on a host."""
    role = Role(settings.role)
    shared = {name: getattr(settings, name) for name in options_of(EngineOptions)}
    pair = ServeSettings(prefill=1, decode=1, **shared)
    plan = partial(plan_machine, pair, config, draft=draft)
    if not takes_half(settings, machine):
        return plan(machine, roles=[role])
    # The other worker may hold its half of a GPU already.
    gpus = tuple(replace(gpu, free_memory=gpu.memory) for gpu in machine.gpus)
    try:
        layout = plan(replace(machine, gpus=gpus))
    except StartupError:
        plan(machine, roles=[role])  # This raises if sharing is not the cause.
        problem = "This worker does not fit in half of the machine."
        raise StartupError(f"{problem} Take all of it with --cores all.") from None
    return replace(layout, groups=tuple(group for group in layout.groups if group.role is role))


def parse_cores(listed: str, allowed: set[int]) -> set[int]:
    chosen: set[int] = set()
    for part in listed.split(","):
        match = re.fullmatch(r" *([0-9]{1,5})(?:-([0-9]{1,5}))? *", part)
        if not match or not (cpus := range(int(match[1]), int(match[2] or match[1]) + 1)):
            raise StartupError("Bad value for --cores. Give CPUs such as 0-3,8, or all.")
        chosen.update(cpus)
    if missing := chosen - allowed:
        raise StartupError(f"Bad value for --cores. This process may not use CPU {min(missing)}.")
    return chosen
