"""Gives each worker group a placement group on Ray, whichever engine it runs."""

import time
from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from typing import Any

import ray
from ray.util.placement_group import placement_group, remove_placement_group
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from orchestrator.launch.layout import GroupLayout, Layout
from orchestrator.launch.ray.labels import Selector, describe
from wire_protocol.errors import StartupError
from wire_protocol.ranks import Heartbeat, Role

Bundle = dict[str, float]


@dataclass(frozen=True, kw_only=True)
class Site:
    """What differs between a private cluster and a shared one."""

    environment: dict[str, str] = field(default_factory=dict)
    # A private cluster has one logical CPU for each rank, so that Ray starts no spare workers.
    reserve_threads: bool
    selectors: dict[Role, Selector] = field(default_factory=dict)
    placement_seconds: float  # The start waits this long for resources.


class PlacedGroups(ABC):
    """The running groups. A subclass says what their bundles are, and starts an actor in each."""

    def __init__(self, layout: Layout, site: Site) -> None:
        self._layout = layout
        self._site = site
        self._deadline = time.monotonic() + site.placement_seconds
        self._placements: dict[GroupLayout, Any] = {}
        self._actors: dict[GroupLayout, list[Any]] = {}  # Ray ends an actor with no handle.
        # Narrow groups that went first could leave no node with room for a wide one.
        for group in sorted(layout.groups, key=lambda g: len(self._bundles(g)) / g.shards):
            self.add(group)

    def add(self, group: GroupLayout) -> None:
        """Starts a group. While Ray has no room for it, Ray's autoscaler looks for a node."""
        bundles, selector = self._bundles(group), self._site.selectors.get(group.role, {})
        self._placements[group] = placement_group(
            bundles, strategy="PACK", bundle_label_selector=[selector] * len(bundles)
        )
        self._actors[group] = self._start(group)

    def remove(self, group: GroupLayout) -> None:
        """Stops a group, even after an `add` or a `remove` that failed halfway."""
        self._stop(group)
        if group in self._placements:
            remove_placement_group(self._placements[group])
            del self._placements[group]

    def is_abandoned(self, group: GroupLayout) -> bool:
        """Whether nothing will bring the group back but a new placement."""
        return False

    def restart_frozen(self, group: GroupLayout, beat: Heartbeat) -> None:
        """Restarts a rank that the router has long not heard from, if nothing else watches it."""
        return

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
        unplaced = [
            f"{self._amounts(*self._bundles(group))} for {group.id}"
            + describe(self._site.selectors.get(group.role, {}))
            for group, placement in self._placements.items()
            if ray.util.placement_group_table(placement)["state"] != "CREATED"
        ]
        if unplaced and time.monotonic() > self._deadline:
            raise StartupError(
                f"After {self._site.placement_seconds:g} s, Ray has not found "
                f"{', '.join(unplaced)}. The cluster has {self._amounts(ray.cluster_resources())}, "
                f"of which {self._amounts(ray.available_resources())} are free."
            )
        return ", ".join(unplaced) or None

    def close(self) -> None:
        for group in list(self._placements):
            self.remove(group)

    @abstractmethod
    def _bundles(self, group: GroupLayout) -> list[Bundle]: ...

    @abstractmethod
    def _start(self, group: GroupLayout) -> list[Any]:
        """Returns the group's new actors."""

    def _stop(self, group: GroupLayout) -> None:
        for actor in self._actors.pop(group, ()):
            ray.kill(actor)

    def _bundle(self, threads: int | None, shards: int) -> Bundle:
        cpus = threads if self._site.reserve_threads else None
        gpus = self._layout.gpus_per_shard * shards
        return {"CPU": cpus or 1} | ({"GPU": gpus} if gpus else {})

    def _place(self, group: GroupLayout, index: int) -> dict[str, Any]:
        """Returns the options of an actor that takes one of the group's bundles."""
        bundle = self._bundles(group)[index]
        where = PlacementGroupSchedulingStrategy(self._placements[group], index)
        gpus = bundle.get("GPU", 0)
        return {"num_cpus": bundle["CPU"], "num_gpus": gpus, "scheduling_strategy": where}

    def _amounts(self, *resources: Bundle) -> str:
        kinds = ("GPU", "CPU") if self._layout.gpus_per_shard else ("CPU",)
        return " and ".join(f"{sum(r.get(kind, 0) for r in resources):g} {kind}" for kind in kinds)
