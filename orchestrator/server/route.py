"""`twinpool route`: the router alone, before workers of any engine that were started apart."""

import asyncio
import sys
import time

from aiohttp import web

from orchestrator.api.http import admin
from orchestrator.api.http.audiences import Audience, add_routes
from orchestrator.api.http.monitoring import observe
from orchestrator.api.http_app import guarded_app
from orchestrator.backends.base import Connection
from orchestrator.backends.discovery import Discovery, worker_session
from orchestrator.router.router import Router
from orchestrator.server.base import RouterServer
from wire_protocol.config.settings import RouteSettings
from wire_protocol.errors import RequestError, StartupError

LINK_SECONDS = 20.0  # Ranks that are up have this long to reach the router and each other.


class RouteServer(RouterServer[RouteSettings]):
    async def _serve(self) -> None:
        session = await self._cleanup.enter_async_context(worker_session(self._settings))
        discovery = Discovery(self._settings, session)
        connection = await self._connect(discovery)
        router = self._router(connection.channel, connection.context_length, sys.maxsize)
        if connection.model:
            try:
                folder, config = await self._read_model(*connection.model)
            except StartupError as error:
                raise StartupError(f"{error} Name this host's copy of it with --model.") from error
            async with self._dialects(router, folder, config, connection.model_name):
                step = "Moving KV between the pools"
                step = step if self._settings.prefill else "Claiming the workers"
                await self._join(discovery, router, step)
        else:
            app = guarded_app(self._access)
            admin.add_fleet_routes(app, router)
            discovery.backend.add_routes(app, router)
            observe(app, self._monitor, router.workers)
            async with router, self._http(app):
                await self._join(discovery, router, f"These are {discovery.backend.name} workers")
                await self._serve_until_told(router, connection.model_name, chat=False)

    async def _connect(self, discovery: Discovery) -> Connection:
        """Answers only probes, until each pool has a worker."""
        app = guarded_app(self._access)
        probes = web.get("/health", admin.health), web.get("/ready", _not_yet)
        add_routes(app, Audience.PUBLIC, probes)
        others = web.get("/version", admin.get_version), web.route("*", "/{_:.*}", _not_yet)
        add_routes(app, Audience.TENANTS, others)
        async with self._http(app):
            self._progress.say(f"Listening at {self._listener.url}")
            connection = await discovery.connect(self._progress.step)
        if discovery.missing:
            self._progress.say(f"Not up yet, and added when it is: {discovery.missing}")
        return connection

    async def _join(self, discovery: Discovery, router: Router, step: str) -> None:
        self._cleanup.callback(asyncio.create_task(discovery.supervise(router)).cancel)
        up_since = time.monotonic()

        async def check() -> str:
            nonlocal up_since
            if not discovery.has_each_pool:
                up_since = time.monotonic()
            elif time.monotonic() - up_since > LINK_SECONDS:
                raise StartupError(
                    f"The workers are up, but their ranks have not reached {router.address} "
                    "and each other. Check --advertise-host, the secret and any firewall."
                )
            return step

        await self._wait_until_ready(router, check)


async def _not_yet(_: web.Request) -> web.Response:
    raise RequestError("The workers are not ready.", status=503)
