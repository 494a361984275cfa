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
    failure: str | None = None


class EngineActors(PlacedGroups):
    def __init__(
        self, layout: Layout, site: Site, launcher: EngineLauncher, starts: GroupStarts
    ) -> None:
        self._launcher, self._starts = launcher, starts
        self._runs: dict[GroupLayout, _Run] = {}
        self._is_starting = True  # Until every group has been up, a failure ends the server.
        super().__init__(layout, site)

    def tend(self) -> dict[GroupLayout, RunningEngine]:
        """Restarts failed groups, which keep their place, and returns the engines that are up."""
        for group, run in list(self._runs.items()):
            if run.failure:
                if not self._is_starting and time.monotonic() > run.started + RESTART_SECONDS:
                    self._actors[group] = self._start(group)
            elif failure := self._poll(run):
                run.failure = f"{self._launcher.name} in {group.id} {failure}"
                run.engine = None
                self._stop(group)
                if not self._is_starting:
                    log.warning("%s It will be restarted", run.failure)
        engines = {group: run.engine for group, run in self._runs.items() if run.engine}
        self._is_starting &= len(engines) < len(self._runs)
        return engines

    def remove(self, group: GroupLayout) -> None:
        self._runs.pop(group, None)
        super().remove(group)

    def check_start(self) -> str | None:
        for run in self._runs.values():
            if run.failure and self._is_starting:
                raise StartupError(run.failure)
        return super().check_start()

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
