"""Places each worker group on Ray, with an actor for each set of processes that step together."""

import logging
import time
from dataclasses import dataclass, field, replace
from typing import Any

import ray
from ray.util.placement_group import placement_group, remove_placement_group
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from orchestrator.launch.layout import GroupLayout, Layout
from orchestrator.launch.rank_settings import rank_settings
from orchestrator.launch.ray.labels import Selector, describe
from wire_protocol.config.settings import EngineOptions
from wire_protocol.errors import StartupError
from wire_protocol.ranks import Heartbeat, RankSettings, Role
from wire_protocol.request import Address
from worker_host.actor import RankActor

log = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class Launch:
    """The settings that all ranks share."""

    options: EngineOptions
    router: Address
    secret: bytes = field(repr=False)
    environment: dict[str, str]
    # A private cluster has one logical CPU for each rank, so that Ray starts no spare workers.
    reserve_threads: bool
    selectors: dict[Role, Selector] = field(default_factory=dict)


class RankActors:
    """The actors of every rank. Ray restarts one that dies, and it then rejoins the router."""

    def __init__(self, layout: Layout, launch: Launch, placement_seconds: float) -> None:
        self._layout = layout
        self._launch = launch
        self._placement_seconds = placement_seconds
        self._deadline = time.monotonic() + placement_seconds
        self._placements: dict[GroupLayout, Any] = {}
        self._actors: dict[GroupLayout, list[Any]] = {}  # Ray ends an actor with no handle.
        self._failures: dict[Any, str] = {}  # Each call returns when the named rank fails.
        self._ended: dict[tuple[str, int], str] = {}  # These incarnations were ended as frozen.
        # Narrow groups that went first could leave no node with room for a wide one.
        for group in sorted(
            layout.groups, key=lambda group: len(self._starts(group)) / group.shards
        ):
            self.add(group)
            for actor, settings in zip(self._actors[group], self._starts(group), strict=True):
                self._failures[actor.failure.remote()] = f"Rank {settings.dp_rank} of {group.id}"

    def add(self, group: GroupLayout) -> None:
        """Starts a group. While Ray has no room for it, Ray's autoscaler looks for a node."""
        starts, selector = self._starts(group), self._launch.selectors.get(group.role)
        placement = self._placements[group] = placement_group(
            [self._bundle(settings) for settings in starts],
            strategy="PACK",
            bundle_label_selector=[selector or {}] * len(starts),
        )
        self._actors[group] = [
            self._start(settings, PlacementGroupSchedulingStrategy(placement, index))
            for index, settings in enumerate(starts)
        ]

    def remove(self, group: GroupLayout) -> None:
        """Stops a group, even after an `add` or a `remove` that failed halfway."""
        for actor in self._actors.pop(group, ()):
            ray.kill(actor)
        if group in self._placements:
            remove_placement_group(self._placements[group])
            del self._placements[group]

    def is_abandoned(self, group: GroupLayout) -> bool:
        """Whether Ray has given up on one of its actors, as it does when a creation fails."""
        return any(_record(actor).get("State") == "DEAD" for actor in self._actors.get(group, ()))

    def restart_frozen(self, group: GroupLayout, beat: Heartbeat) -> None:
        """Restarts the process that sent `beat`, and never a successor that is still loading."""
        rank = group.id, beat.dp_rank
        if self._ended.get(rank) == beat.peer.incarnation:
            return
        silent = "ALIVE", beat.peer.address.host, beat.leader_pid
        for actor in self._actors.get(group, ()):
            record = _record(actor)
            found = record and (record["State"], record["Address"]["IPAddress"], record["Pid"])
            if found == silent:
                log.warning("restarting %s rank %d, which is frozen", *rank)
                ray.kill(actor, no_restart=False)
        self._ended[rank] = beat.peer.incarnation

    def evicted(self) -> list[str]:
        """Returns the groups on nodes that Ray is draining, as it does when their pods must end."""
        leaving = ray._private.state.state.get_draining_nodes().keys()  # No public call has it.
        table = ray.util.placement_group_table
        return [
            group.id
            for group, placement in self._placements.items()
            if leaving and leaving & set(table(placement)["bundles_to_node_id"].values())
        ]

    def check_start(self) -> str | None:
        """Names what the start is waiting for from Ray, if anything. Raises if it has failed."""
        failed, _ = ray.wait(list(self._failures), timeout=0)
        if failed:
            raise StartupError(self._explain(failed[0]))
        unplaced = [
            f"{self._amounts(*map(self._bundle, self._starts(group)))} for {group.id}"
            + describe(self._launch.selectors.get(group.role, {}))
            for group, placement in self._placements.items()
            if ray.util.placement_group_table(placement)["state"] != "CREATED"
        ]
        if unplaced and time.monotonic() > self._deadline:
            raise StartupError(
                f"After {self._placement_seconds:g} s, Ray has not found {', '.join(unplaced)}. "
                f"The cluster has {self._amounts(ray.cluster_resources())}, of which "
                f"{self._amounts(ray.available_resources())} are free."
            )
        return ", ".join(unplaced) or None

    def close(self) -> None:
        for group in list(self._placements):
            self.remove(group)

    def _starts(self, group: GroupLayout) -> list[RankSettings]:
        group = replace(group, gpus=())  # Ray chooses the GPUs.
        return rank_settings(self._launch.options, self._layout, group, self._launch.router)

    def _bundle(self, settings: RankSettings) -> dict[str, float]:
        cpus = settings.threads if self._launch.reserve_threads else None
        gpus = self._layout.gpus_per_shard * settings.dp_size * settings.tp_size
        return {"CPU": cpus or 1} | ({"GPU": gpus} if gpus else {})

    def _amounts(self, *resources: dict[str, float]) -> str:
        kinds = ("GPU", "CPU") if self._layout.gpus_per_shard else ("CPU",)
        return " and ".join(f"{sum(r.get(kind, 0) for r in resources):g} {kind}" for kind in kinds)

    def _start(self, settings: RankSettings, where: PlacementGroupSchedulingStrategy) -> Any:
        launch, bundle = self._launch, self._bundle(settings)
        each = str((settings.threads or 1) // (settings.dp_size * settings.tp_size) or 1)
        threads = dict.fromkeys(("OMP_NUM_THREADS", "NUMBA_NUM_THREADS"), each)
        return _RemoteRank.options(
            num_cpus=bundle["CPU"], num_gpus=bundle.get("GPU", 0), scheduling_strategy=where
        ).remote(settings, launch.secret, launch.environment | threads)

    def _explain(self, failure: Any) -> str:
        rank = self._failures[failure]
        try:
            return f"{rank} could not start. {ray.get(failure)}"
        except ray.exceptions.RayError:
            return f"{rank} died while starting. It may have run out of memory."


def _record(actor: Any) -> dict[str, Any]:
    """Reads Ray's actor table. The public API needs the dashboard, which may not be running."""
    return dict(ray._private.state.state.actor_table(actor._actor_id.hex()))


_RemoteRank = ray.remote(max_restarts=-1)(RankActor)
