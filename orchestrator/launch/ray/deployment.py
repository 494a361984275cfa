"""Starts, resizes and repairs both pools on Ray, without blocking the router's event loop."""

import asyncio
import contextlib
import logging
import math
import time
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self, TypeVar

from engine_core.config.model import ModelConfig
from orchestrator.launch.autoscaler import Changes
from orchestrator.launch.bounds import Bounds, at_maximum
from orchestrator.launch.engines.contract import EngineLauncher
from orchestrator.launch.engines.process import RunningEngine
from orchestrator.launch.engines.starts import GroupStarts
from orchestrator.launch.hardware import detect_machine
from orchestrator.launch.layout import GroupLayout, Layout
from orchestrator.launch.plan import plan_cluster, plan_machine
from orchestrator.launch.ray.connection import (
    joined_cluster,
    private_cluster,
    submitted_as_job,
)
from orchestrator.launch.ray.labels import Selector, select_nodes
from orchestrator.launch.ray.liveness import RayLost, take_over_gcs_timeout, until_ray_is_lost
from wire_protocol.config.settings import EngineOptions, ServeSettings, flag
from wire_protocol.errors import StartupError
from wire_protocol.loopback import LOOPBACK
from wire_protocol.ranks import Heartbeat, Role
from wire_protocol.request import Address

if TYPE_CHECKING:
    from orchestrator.launch.ray.engine_actors import EngineActors
    from orchestrator.launch.ray.placement import PlacedGroups, Site

log = logging.getLogger(__name__)

T = TypeVar("T")

RESOURCE_SECONDS = 300.0  # This is long enough for an autoscaler to add a node.
RETRY_SECONDS = 10.0
CLEAN_UP_SECONDS = 60.0
JOB_OPTIONS = (
    *("prefill_cpus", "decode_cpus", "prefill_memory_gib", "decode_memory_gib"),
    *("pool_label", "resource_timeout"),
)


# Collecting one of these would run its clean-up, which never returns once Ray has gone.
_abandoned: list[contextlib.ExitStack] = []


class Deployment:
    """Call `plan`, one of the `start_` methods, and then `check_start` until every rank is up.

    Ray's calls block, so they all run on one thread. The clean-up queues behind them, and so
    undoes even a step that was interrupted halfway.
    """

    layout: Layout  # These groups run at the start.
    bounds: Bounds
    _actors: "PlacedGroups"
    _engines: "EngineActors"  # Under `--engine`, these are the same as `_actors`.

    def __init__(self, settings: ServeSettings) -> None:
        self.host = LOOPBACK  # Ranks reach this process here.
        self.private = not submitted_as_job()
        for option in JOB_OPTIONS:
            if self.private and getattr(settings, option):
                raise StartupError(f"{flag(option)} applies only under `ray job submit`.")
        self._settings = settings
        self._selectors: dict[Role, Selector] = {}
        self._thread = ThreadPoolExecutor(1, "ray")
        self._undo = contextlib.ExitStack()
        self._gcs_seconds = take_over_gcs_timeout()
        self.lost: asyncio.Future[RayLost] = asyncio.Future()
        self._watcher: asyncio.Task[None] | None = None
        self._wanted: set[str] = set()
        self._unsettled: dict[str, float] = {}  # Each is to be started or stopped at this time.

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        """Stops the ranks. The janitor or Ray does whatever is left once this process has ended."""
        if self._watcher:
            self._watcher.cancel()
        if self.lost.done():
            _abandoned.append(self._undo)
        else:
            with contextlib.suppress(TimeoutError):
                closing = asyncio.wrap_future(self._thread.submit(self._undo.close))
                await asyncio.wait_for(asyncio.shield(closing), CLEAN_UP_SECONDS)
        self._thread.shutdown(wait=False)

    async def plan(self, config: ModelConfig | None, draft: ModelConfig | None = None) -> None:
        if self.private:
            machine = detect_machine(own_torch=config is not None)
            planned = plan_machine(at_maximum(self._settings), config, machine, draft=draft)
        else:
            self.host, nodes = await self._connect(joined_cluster())
            self._selectors, nodes = select_nodes(self._settings.pool_label, nodes)
            planned = plan_cluster(self._settings, config, nodes, draft)
        self.bounds = Bounds(self._settings, planned)
        self.layout = self.bounds.first

    async def start_ranks(self, options: EngineOptions, router: Address, secret: bytes) -> None:
        def place(site: "Site") -> "PlacedGroups":
            from orchestrator.launch.ray.actors import RankActors

            return RankActors(self.layout, site, options, router, secret)

        await self._start(place)

    async def start_engines(self, launcher: EngineLauncher, starts: GroupStarts) -> None:
        def place(site: "Site") -> "PlacedGroups":
            from orchestrator.launch.ray.engine_actors import EngineActors

            self._engines = EngineActors(self.layout, site, launcher, starts)
            return self._engines

        await self._start(place)

    async def tend_engines(self, is_starting: bool) -> dict[GroupLayout, RunningEngine]:
        return await self._call(partial(self._engines.tend, is_starting))

    async def check_start(self) -> str | None:
        return await self._call(self._actors.check_start)

    async def evicted(self) -> list[str]:
        return [] if self.private else await self._call(self._actors.evicted)

    async def apply(self, changes: Changes) -> None:
        """Starts and stops groups. A change that fails is kept, and a later call tries it again."""
        self._wanted = self._wanted - {*changes.stop} | {*changes.start}
        self._unsettled |= dict.fromkeys(changes.stop + changes.start, -math.inf)
        for name in [name for name, due in self._unsettled.items() if due <= time.monotonic()]:
            group = self.bounds.groups[name]
            try:
                await self._call(partial(self._actors.remove, group))
                if name in self._wanted:
                    await self._call(partial(self._actors.add, group))
                del self._unsettled[name]
            except RayLost:
                raise
            except Exception:
                log.exception("could not start or stop %s, and will try again", name)
                self._unsettled[name] = time.monotonic() + RETRY_SECONDS

    async def mend(self, live_ranks: Mapping[str, int], frozen: list[Heartbeat]) -> None:
        """Brings back the ranks that Ray would not: the frozen, and those it has given up on."""
        for beat in frozen:
            if group := self.bounds.groups.get(beat.group):
                await self._call(partial(self._actors.restart_frozen, group, beat))
        for name in self._wanted - self._unsettled.keys():
            group = self.bounds.groups[name]
            is_short = live_ranks.get(name, 0) < len(group.ranks)
            if is_short and await self._call(partial(self._actors.is_abandoned, group)):
                log.warning("Ray has given up on %s, which will be started anew", name)
                self._unsettled[name] = time.monotonic() + RETRY_SECONDS

    async def _connect(self, cluster: contextlib.AbstractContextManager[T]) -> T:
        async def watch() -> None:
            self.lost.set_result(await until_ray_is_lost(self._gcs_seconds))

        entered = await self._call(lambda: self._undo.enter_context(cluster))
        self._watcher = asyncio.create_task(watch())
        return entered

    async def _start(self, place: Callable[["Site"], "PlacedGroups"]) -> None:
        if self.private:
            fullest = self.bounds.fullest
            gpus = dict.fromkeys(gpu for group in fullest.groups for gpu in group.gpus)
            await self._connect(private_cluster(fullest.ranks, [*gpus]))
        self._wanted = {group.id for group in self.layout.groups}
        await self._call(partial(self._place, place))

    def _place(self, place: Callable[["Site"], "PlacedGroups"]) -> None:
        from orchestrator.launch.ray.placement import Site

        site = Site(
            # The private cluster runs under another home, but caches belong in the user's.
            environment={"HOME": str(Path.home())} if self.private else {},
            reserve_threads=not self.private,
            selectors=self._selectors,
            placement_seconds=self._settings.resource_timeout or RESOURCE_SECONDS,
        )
        self._actors = place(site)
        self._undo.callback(self._actors.close)

    async def _call(self, function: Callable[[], T]) -> T:
        """Runs a call on Ray's thread, and raises `RayLost` if it can no longer return."""
        call = asyncio.wrap_future(self._thread.submit(function))
        ends: list[asyncio.Future[Any]] = [call, self.lost]
        try:
            await asyncio.wait(ends, return_when=asyncio.FIRST_COMPLETED)
            if not call.done():
                raise self.lost.result()
            return call.result()
        finally:
            call.cancel()
