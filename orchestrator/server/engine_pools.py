"""Keeps the router's workers in step with the vLLM or SGLang engines that Ray runs."""

import asyncio
import logging

from orchestrator.backends.base import ListedWorker
from orchestrator.backends.discovery import Discovery
from orchestrator.launch.engines.process import RunningEngine
from orchestrator.launch.layout import GroupLayout
from orchestrator.launch.ray.deployment import RETRY_SECONDS, Deployment
from orchestrator.launch.ray.liveness import RayLost
from wire_protocol.config.settings import RouteSettings, ServeSettings, options_of

log = logging.getLogger(__name__)

FOLLOW_SECONDS = 0.25


class EnginePools:
    def __init__(self, deployment: Deployment, discovery: Discovery, max_streams: int) -> None:
        self._deployment, self._discovery = deployment, discovery
        self._max_streams = max_streams
        self._engines: dict[GroupLayout, RunningEngine] = {}

    async def check_start(self) -> str | None:
        """Says what the start is waiting for, until every engine is up. Raises if one fails."""
        await self._update(is_starting=True)
        if missing := await self._deployment.check_start():
            return f"Waiting for Ray to find {missing}"
        if (up := len(self._engines)) < (groups := len(self._deployment.layout.groups)):
            return f"Loading the model: {up} of {groups} engines are up"
        return None

    async def follow(self) -> None:
        """Runs until it is cancelled, or Ray is lost."""
        while True:
            try:
                await self._update(is_starting=False)
            except RayLost:
                return
            except Exception:
                log.exception("could not check the engines, and will try again")
                await asyncio.sleep(RETRY_SECONDS)
            await asyncio.sleep(FOLLOW_SECONDS)

    async def _update(self, is_starting: bool) -> None:
        before, self._engines = self._engines, await self._deployment.tend_engines(is_starting)
        for group in before.keys() - self._engines.keys():
            self._discovery.remove(group.id)
        for group, engine in self._engines.items() - before.items():
            self._discovery.add(
                ListedWorker(
                    group.id,
                    group.role,
                    engine.url,
                    engine.host,
                    pid=engine.pid,
                    dp_size=len(group.ranks),
                    max_streams=self._max_streams,
                )
            )


def route_settings(settings: ServeSettings, deployment: Deployment, key: str) -> RouteSettings:
    """Returns what `route` would be told of these engines, with their names in place of URLs."""
    shared = options_of(RouteSettings).keys() & options_of(ServeSettings).keys()
    values = {name: getattr(settings, name) for name in shared}
    for role in ("prefill", "decode"):
        values[role] = tuple(g.id for g in deployment.layout.groups if g.role == role)
    return RouteSettings(**values, worker_key=key)
