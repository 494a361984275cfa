"""Runs Twinpool's own groups on Ray, with an actor for each set of processes that step together."""

import logging
from dataclasses import replace
from typing import Any

import ray

from orchestrator.launch.layout import GroupLayout, Layout
from orchestrator.launch.rank_settings import rank_settings
from orchestrator.launch.ray.placement import Bundle, PlacedGroups, Site
from wire_protocol.config.settings import EngineOptions
from wire_protocol.errors import StartupError
from wire_protocol.ranks import Heartbeat, RankSettings
from wire_protocol.request import Address
from worker_host.actor import RankActor

log = logging.getLogger(__name__)


class RankActors(PlacedGroups):
    """The actors of every rank. Ray restarts one that dies, and it then rejoins the router."""

    def __init__(
        self, layout: Layout, site: Site, options: EngineOptions, router: Address, secret: bytes
    ) -> None:
        self._options, self._router, self._secret = options, router, secret
        self._ended: dict[tuple[str, int], str] = {}  # These incarnations were ended as frozen.
        super().__init__(layout, site)
        # Each of these calls returns when the named rank fails.
        self._failures = {
            actor.failure.remote(): f"Rank {settings.dp_rank} of {group.id}"
            for group, actors in self._actors.items()
            for actor, settings in zip(actors, self._starts(group), strict=True)
        }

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

    def check_start(self) -> str | None:
        failed, _ = ray.wait(list(self._failures), timeout=0)
        if failed:
            raise StartupError(self._explain(failed[0]))
        return super().check_start()

    def _bundles(self, group: GroupLayout) -> list[Bundle]:
        return [self._bundle(s.threads, s.dp_size * s.tp_size) for s in self._starts(group)]

    def _start(self, group: GroupLayout) -> list[Any]:
        actors = []
        for index, settings in enumerate(self._starts(group)):
            each = str((settings.threads or 1) // (settings.dp_size * settings.tp_size) or 1)
            threads = dict.fromkeys(("OMP_NUM_THREADS", "NUMBA_NUM_THREADS"), each)
            placed = _RemoteRank.options(**self._place(group, index))
            actors.append(placed.remote(settings, self._secret, self._site.environment | threads))
        return actors

    def _starts(self, group: GroupLayout) -> list[RankSettings]:
        group = replace(group, gpus=())  # Ray chooses the GPUs.
        return rank_settings(self._options, self._layout, group, self._router)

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
