"""Both pools on Ray, as the router's event loop sees them."""

import asyncio
import contextlib
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TYPE_CHECKING, Self, TypeVar

from engine_core.model_config import ModelConfig
from orchestrator.cluster.connection import (
    LOOPBACK,
    joined_cluster,
    private_cluster,
    submitted_as_job,
)
from orchestrator.cluster.hardware import detect_machine
from orchestrator.cluster.layout import Layout, plan_cluster, plan_machine
from wire_protocol.request import Address
from wire_protocol.settings import ServeSettings

if TYPE_CHECKING:
    from orchestrator.cluster.actors import RankActors

T = TypeVar("T")


class Deployment:
    """Call `plan`, `start`, and then `check_start` until the router has heard from every rank.

    Ray's calls block, so they all run on one thread. The clean-up queues behind them, and so
    undoes even a step that was interrupted halfway.
    """

    layout: Layout
    _actors: "RankActors"

    def __init__(self, settings: ServeSettings) -> None:
        self.host = LOOPBACK  # where ranks reach this process
        self.private = not submitted_as_job()
        self._settings = settings
        self._thread = ThreadPoolExecutor(1, "ray")
        self._undo = contextlib.ExitStack()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await asyncio.shield(self._call(self._undo.close))
        self._thread.shutdown()

    async def plan(self, config: ModelConfig) -> None:
        if self.private:
            self.layout = plan_machine(self._settings, config, detect_machine())
        else:
            self.host, nodes = await self._call(lambda: self._undo.enter_context(joined_cluster()))
            self.layout = plan_cluster(self._settings, config, nodes)

    async def start(self, folder: Path, router: Address, secret: bytes) -> None:
        if self.private:
            await self._call(lambda: self._undo.enter_context(private_cluster(self.layout.ranks)))
        await self._call(lambda: self._start_ranks(folder, router, secret))

    async def check_start(self) -> str | None:
        return await self._call(self._actors.check_start)

    def _start_ranks(self, folder: Path, router: Address, secret: bytes) -> None:
        from orchestrator.cluster.actors import Launch, RankActors

        launch = Launch(
            # Another node keeps its copy of a hub model in a folder of its own.
            model=str(folder) if self.private else self._settings.model,
            transport=self._settings.transport,
            router=router,
            secret=secret,
            # The private cluster runs under another home, but caches belong in the user's.
            environment={"HOME": str(Path.home())} if self.private else {},
            reserve_threads=not self.private,
        )
        self._actors = RankActors(self.layout, launch)
        self._undo.callback(self._actors.close)

    def _call(self, function: Callable[[], T]) -> asyncio.Future[T]:
        return asyncio.wrap_future(self._thread.submit(function))
