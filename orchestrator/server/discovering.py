"""A router before workers of any engine, which it finds at their HTTP addresses."""

import asyncio
import contextlib
import sys
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from functools import partial

from aiohttp import web

from orchestrator.api.http import admin
from orchestrator.api.http.audiences import Audience, add_routes
from orchestrator.api.http.monitoring import observe
from orchestrator.api.http_app import guarded_app
from orchestrator.backends.base import Connection
from orchestrator.backends.discovery import Discovery
from orchestrator.backends.proxy.backend import HttpBackend
from orchestrator.router.router import Router
from orchestrator.server.base import RouterServer, RouterSettings
from wire_protocol.errors import RequestError, StartupError
from wire_protocol.ranks import Role

LINK_SECONDS = 20.0  # Our ranks that are up have this long to reach the router and each other.

# This says what a start is waiting for, if it knows, or raises if the start has failed.
CheckStart = Callable[[], Awaitable[str | None]]


async def _no_news() -> None:
    pass


class DiscoveringServer(RouterServer[RouterSettings]):
    @contextlib.asynccontextmanager
    async def _routing(
        self, discovery: Discovery, check: CheckStart = _no_news
    ) -> AsyncIterator[Router]:
        """Yields the router once KV has moved between the pools. The exit serves until told."""
        connection = await self._connect(discovery, check)
        backend = discovery.backend
        if isinstance(backend, HttpBackend):
            opening = self._before_other_engine(backend, connection)
        else:
            opening = self._before_own_engine(connection)
        async with opening as router:
            self._cleanup.callback(asyncio.create_task(discovery.supervise(router)).cancel)
            await self._join(discovery, router, check)
            yield router

    async def _connect(self, discovery: Discovery, check: CheckStart) -> Connection:
        """Answers only probes, until each pool has a worker."""
        app = guarded_app(self._access)
        probes = web.get("/health", admin.health), web.get("/ready", _not_yet)
        add_routes(app, Audience.PUBLIC, probes)
        others = web.get("/version", admin.get_version), web.route("*", "/{_:.*}", _not_yet)
        add_routes(app, Audience.TENANTS, others)

        async def show(waiting: str) -> None:
            self._progress.step(await check() or waiting)

        async with self._http(app):
            self._progress.say(f"Listening at {self._listener.url}")
            connection = await discovery.connect(show)
            if isinstance(backend := discovery.backend, HttpBackend):
                self._progress.say(f"These are {backend.name} workers")
                if reason := await backend.take_tokens(self._chat_template):
                    self._progress.say(f"Every request will pass through. {reason}")
                elif backend.model and not backend.model.renders_chats:
                    self._progress.say("Chats will pass through: the workers' template is not here")
        if discovery.missing:
            self._progress.say(f"Not up yet, and added when it is: {discovery.missing}")
        return connection

    @contextlib.asynccontextmanager
    async def _before_own_engine(self, connection: Connection) -> AsyncIterator[Router]:
        assert connection.model
        router = self._router(connection.channel, connection.context_length, sys.maxsize)
        try:
            folder, config = await self._read_model(*connection.model)
        except StartupError as error:
            raise StartupError(f"{error} Name this host's copy of it with --model.") from error
        async with self._dialects(router, folder, config, connection.model_name):
            yield router

    @contextlib.asynccontextmanager
    async def _before_other_engine(
        self, backend: HttpBackend, connection: Connection
    ) -> AsyncIterator[Router]:
        router = self._router(connection.channel, connection.context_length, sys.maxsize)
        name = connection.model_name
        if model := backend.model:
            extend = partial(backend.add_fallback, router=router)
            async with self._dialects(router, model.folder, model.config, name, extend):
                yield router
            return
        app = guarded_app(self._access)
        admin.add_fleet_routes(app, router)
        backend.add_routes(app, router)
        observe(app, self._monitor, router.workers)
        async with router, self._http(app):
            yield router
            await self._serve_until_told(router, name, chat=False)

    async def _join(self, discovery: Discovery, router: Router, check: CheckStart) -> None:
        has_prefill, up_since = Role.PREFILL in discovery.roles, time.monotonic()
        is_own = not isinstance(discovery.backend, HttpBackend)
        alone = "Claiming the workers" if is_own else "Trying the workers"

        async def check_links() -> str:
            nonlocal up_since
            if not discovery.has_each_pool:
                up_since = time.monotonic()
            elif is_own and time.monotonic() - up_since > LINK_SECONDS:
                raise StartupError(
                    f"The workers are up, but their ranks have not reached {router.address} "
                    "and each other. Check --advertise-host, the secret and any firewall."
                )
            return await check() or ("Moving KV between the pools" if has_prefill else alone)

        await self._wait_until_ready(router, check_links)


async def _not_yet(_: web.Request) -> web.Response:
    raise RequestError("The workers are not ready.", status=503)
