"""Places each worker group on Ray and starts an actor for each of its ranks."""

import time
from dataclasses import dataclass
from typing import Any

import ray
from ray.util.placement_group import placement_group, remove_placement_group
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from orchestrator.cluster.layout import CpuShare, Group, Layout
from wire_protocol.errors import StartupError
from wire_protocol.ranks import RankSettings
from wire_protocol.request import Address
from worker_host.actor import RankActor

PLACEMENT_SECONDS = 300.0  # long enough for an autoscaler to add a node


@dataclass(frozen=True, kw_only=True)
class Launch:
    """What every rank is told."""

    model: str
    transport: str
    router: Address
    secret: bytes
    environment: dict[str, str]
    # A private cluster has one logical CPU for each rank, so that Ray starts no spare workers.
    reserve_threads: bool

    def __repr__(self) -> str:
        return f"Launch(model={self.model!r}, ...)"  # never the secret


class RankActors:
    """Ray restarts a rank that dies, and the rank then rejoins the router by itself."""

    def __init__(
        self, layout: Layout, launch: Launch, placement_seconds: float = PLACEMENT_SECONDS
    ) -> None:
        self._layout = layout
        self._launch = launch
        self._placement_seconds = placement_seconds
        self._deadline = time.monotonic() + placement_seconds
        self._placements = {
            group: placement_group(
                [{"CPU": self._cpus(share)} for share in group.ranks], strategy="PACK"
            )
            for group in layout.groups
        }
        self._actors: list[Any] = []  # Ray ends an actor whose handle is dropped
        self._failures: dict[Any, str] = {}  # the rank's name, by a call that ends when it fails
        for group in layout.groups:
            for dp_rank in range(len(group.ranks)):
                self._start(group, dp_rank)

    def check_start(self) -> str | None:
        """Names what the start is waiting for from Ray, if anything. Raises if it has failed."""
        failed, _ = ray.wait(list(self._failures), timeout=0)
        if failed:
            raise StartupError(self._explain(failed[0]))
        unplaced = [
            f"{sum(map(self._cpus, group.ranks))} CPU for {group.id}"
            for group, placement in self._placements.items()
            if ray.util.placement_group_table(placement)["state"] != "CREATED"
        ]
        if unplaced and time.monotonic() > self._deadline:
            raise StartupError(
                f"After {self._placement_seconds:g} s, Ray has not found {', '.join(unplaced)}. "
                f"The cluster has {ray.cluster_resources().get('CPU', 0):g} CPU, of which "
                f"{ray.available_resources().get('CPU', 0):g} are free."
            )
        return ", ".join(unplaced) or None

    def close(self) -> None:
        for actor in self._actors:
            ray.kill(actor)
        for placement in self._placements.values():
            remove_placement_group(placement)

    def _cpus(self, share: CpuShare) -> int:
        return share.threads if self._launch.reserve_threads else 1

    def _start(self, group: Group, dp_rank: int) -> None:
        launch, share = self._launch, group.ranks[dp_rank]
        settings = RankSettings(
            model=launch.model,
            group=group.id,
            dp_rank=dp_rank,
            role=group.role,
            router=launch.router,
            cores=share.cores,
            threads=share.threads,
            kv_cache_tokens=self._layout.kv_cache_tokens,
            transport=launch.transport,
        )
        threads = dict.fromkeys(("OMP_NUM_THREADS", "NUMBA_NUM_THREADS"), str(share.threads))
        actor: Any = _RemoteRank.options(
            num_cpus=self._cpus(share),
            scheduling_strategy=PlacementGroupSchedulingStrategy(self._placements[group], dp_rank),
        ).remote(settings, launch.secret, launch.environment | threads)
        self._actors.append(actor)
        self._failures[actor.failure.remote()] = f"Rank {dp_rank} of {group.id}"

    def _explain(self, failure: Any) -> str:
        rank = self._failures[failure]
        try:
            return f"{rank} could not start. {ray.get(failure)}"
        except ray.exceptions.RayError:
            return f"{rank} died while starting. It may have run out of memory."


_RemoteRank = ray.remote(max_restarts=-1)(RankActor)
