"""Runs another engine's groups on Ray, with an actor on each of a group's nodes."""

import logging
import os
import time
from dataclasses import dataclass
from typing import Any

import ray

from orchestrator.launch.engines.contract import EngineLauncher, EngineStart, Node
from orchestrator.launch.engines.process import EngineProcess, RunningEngine
from orchestrator.launch.engines.starts import GroupStarts
from orchestrator.launch.layout import GroupLayout, Layout
from orchestrator.launch.ray.placement import Bundle, PlacedGroups, Site
from wire_protocol.errors import StartupError

log = logging.getLogger(__name__)

RESTART_SECONDS = 10.0  # A group's starts are this far apart, which paces one that keeps failing.


class EngineActor:
    """Owns one start of an engine on one node. The engine ends with it."""

    def __init__(
        self, launcher: EngineLauncher, start: EngineStart, environment: dict[str, str]
    ) -> None:
        os.environ.update(environment)
        self._name = start.group + f" node {start.node_rank}" * (start.node_count > 1)
        self._process = EngineProcess(launcher, start, ray.util.get_node_ip_address())

    def __repr__(self) -> str:
        return self._name  # Ray puts this before each line of the log.

    def node(self) -> Node:
        return self._process.node

    def run(self, leader: Node) -> str:
        return self._process.run(leader)

    def until_up(self) -> RunningEngine:
        return self._process.up.result()


@dataclass
class _Run:
    """One start of a group. Its nodes hold each other's addresses, so they restart together."""

    started: float
    ends: list[Any]  # Each of these calls returns when a node's part has failed.
    until_up: Any
    engine: RunningEngine | None = None
    has_failed: bool = False


class EngineActors(PlacedGroups):
    def __init__(
        self, layout: Layout, site: Site, launcher: EngineLauncher, starts: GroupStarts
    ) -> None:
        self._launcher, self._starts = launcher, starts
        self._runs: dict[GroupLayout, _Run] = {}
        super().__init__(layout, site)

    def tend(self, is_starting: bool) -> dict[GroupLayout, RunningEngine]:
        """Returns the engines that are up. One that fails restarts in place, or ends the start."""
        for group, run in list(self._runs.items()):
            if run.has_failed:
                if time.monotonic() > run.started + RESTART_SECONDS:
                    self._actors[group] = self._start(group)
            elif failure := self._poll(run):
                failure = f"{self._launcher.name} in {group.id} {failure}"
                if is_starting:
                    raise StartupError(failure)
                log.warning("%s It will be restarted", failure)
                run.engine, run.has_failed = None, True
                self._stop(group)
        return {group: run.engine for group, run in self._runs.items() if run.engine}

    def remove(self, group: GroupLayout) -> None:
        self._runs.pop(group, None)
        super().remove(group)

    def _poll(self, run: _Run) -> str | None:
        """Notes the engine's address once it is up, and returns how it failed, if it has."""
        calls = run.ends if run.engine else [*run.ends, run.until_up]
        done, _ = ray.wait(calls, num_returns=len(calls), timeout=0)
        try:
            for call in done:
                if call in run.ends:
                    return str(ray.get(call))
                run.engine = ray.get(call)
        except ray.exceptions.RayError as error:
            return f"lost its Ray actor. {str(error).strip().splitlines()[-1]}"
        return None

    def _bundles(self, group: GroupLayout) -> list[Bundle]:
        return [
            self._bundle(sum(shard.threads for shard in start.shards), len(start.shards))
            for start in self._starts(group)
        ]

    def _start(self, group: GroupLayout) -> list[Any]:
        actors = [
            _RemoteEngine.options(**self._place(group, start.node_rank), max_concurrency=3).remote(
                self._launcher, start, self._site.environment
            )
            for start in self._starts(group)
        ]
        leader = actors[0].node.remote()
        ends = [actor.run.remote(leader) for actor in actors]
        self._runs[group] = _Run(time.monotonic(), ends, actors[0].until_up.remote())
        return actors


_RemoteEngine: Any = ray.remote(EngineActor)
