"""Waits for workers, and then serves in the way that their engine needs."""

import asyncio
import sys

import aiohttp
from aiohttp import web

from orchestrator.api.http import admin
from orchestrator.api.http.audiences import Audience, add_routes
from orchestrator.api.http.monitoring import observe
from orchestrator.backends.discovery import (
    Found,
    Listed,
    check_engine,
    identify,
    listed_workers,
    worker_session,
)
from orchestrator.backends.proxy.fleet import Fleet
from orchestrator.backends.proxy.gateway import Gateway
from orchestrator.backends.proxy.routes import add_gateway_routes
from orchestrator.backends.twinpool.claims import Claims, check_own
from orchestrator.backends.twinpool.membership import (
    advertised_address,
    cluster_secret,
)
from orchestrator.server.base import POLL_SECONDS, RouterServer
from wire_protocol.config.settings import HttpOptions, ModelOptions, RouteSettings, flag, options_of
from wire_protocol.errors import RequestError, StartupError
from wire_protocol.loopback import is_loopback

SEARCH_SECONDS = 0.2
LINK_SECONDS = 20.0  # for ranks that are up to reach this router and each other

_FOR_ANY_ENGINE = {
    *options_of(HttpOptions).keys() - {"served_model_name", "image_hosts", "chat_template"},
    *("prefill", "decode", "worker_key"),
    "cluster_secret",  # unused, but a host's environment may hold it for other commands
}


class RouteServer(RouterServer[RouteSettings]):
    _session: aiohttp.ClientSession

    async def _serve(self) -> None:
        self._workers = listed_workers(self._settings)
        self._roles = {worker.role for worker in self._workers}
        self._session = await self._cleanup.enter_async_context(worker_session(self._settings))
        waiting = self._bare_app()
        probes = [web.get("/health", admin.health), web.get("/ready", _not_yet)]
        add_routes(waiting, Audience.PUBLIC, probes)
        others = [web.get("/version", admin.get_version), web.route("*", "/{_:.*}", _not_yet)]
        add_routes(waiting, Audience.TENANTS, others)
        async with self._http(waiting):
            self._progress.say(f"Listening at {self._listener.url}")
            found = await self._find_each_pool()
        if next(iter(found.values())).own:
            await self._serve_own(found)
        elif self._settings.prefill:
            await self._serve_others(Fleet(self._workers, found))
        else:
            raise StartupError(
                f"These are {next(iter(found.values())).engine} workers, and only Twinpool's "
                "do both phases. Give --prefill."
            )

    async def _find_each_pool(self) -> dict[Listed, Found]:
        """The workers that are up, once each pool has one. The others may follow at any time."""
        while True:
            answers = await asyncio.gather(*(identify(self._session, w) for w in self._workers))
            found = {w: answer for w, answer in zip(self._workers, answers, strict=True) if answer}
            for worker, answer in found.items():
                check_engine(worker, answer, next(iter(found.values())).engine)
                if answer.own:
                    check_own(worker, answer, cluster_secret(self._settings), None)
            up = {worker: answer for worker, answer in found.items() if answer.is_ready}
            missing = [w.url for w in self._workers if w not in up]
            if {worker.role for worker in up} == self._roles:
                if missing:
                    self._progress.say(f"Not up yet, and added when it is: {', '.join(missing)}")
                return up
            self._progress.step(f"Waiting for {', '.join(missing)}")
            await asyncio.sleep(SEARCH_SECONDS)

    async def _serve_others(self, fleet: Fleet) -> None:
        settings, engine = self._settings, fleet.model.engine
        for name, option in options_of(RouteSettings).items():
            if name not in _FOR_ANY_ENGINE and getattr(settings, name) != option.default:
                raise StartupError(
                    f"{flag(name)} needs Twinpool workers, and these are {engine}'s."
                )
        gateway = Gateway(fleet, self._session, self._monitor, settings.request_timeout)
        app = self._bare_app()
        add_gateway_routes(app, gateway)
        observe(app, self._monitor, fleet.describe)
        for worker in fleet.workers:
            self._cleanup.callback(asyncio.create_task(fleet.watch(self._session, worker)).cancel)
        async with self._http(app):
            self._progress.say(f"These are {engine} workers")
            await self._serve_until_told(fleet.model.model_name, chat=False)
            gateway.closing = True
            await self._finish_requests(lambda: bool(gateway.open_parts))

    async def _serve_own(self, found: dict[Listed, Found]) -> None:
        settings, secret = self._settings, cluster_secret(self._settings)
        first = next(iter(found.values())).own
        infos = [check_own(worker, answer, secret, first) for worker, answer in found.items()]
        model = infos[0]
        name = settings.model or model.model
        options = ModelOptions(
            revision=settings.revision or (model.revision if name == model.model else None),
            hf_overrides=settings.hf_overrides or model.hf_overrides,
        )
        try:
            folder, config = await self._read_model(name, options)
        except StartupError as error:
            raise StartupError(f"{error} Name this host's copy of it with --model.") from error
        is_local = all(is_loopback(worker.host) for worker in self._workers) and all(
            is_loopback(info.bootstrap.host) for info in infos
        )
        is_automatic = is_local and not settings.advertise_host
        host = model.bootstrap.host if is_automatic else advertised_address(settings)
        router = self._router(host, secret, min(info.context_length for info in infos), sys.maxsize)
        claims = Claims(router, self._session, secret, model, self._roles)
        async with self._dialects(router, folder, config, model.model_name):
            for worker in self._workers:
                self._cleanup.callback(asyncio.create_task(claims.keep(worker)).cancel)
            self._progress.step(
                "Moving KV between the pools" if settings.prefill else "Claiming the workers"
            )
            waited = 0.0
            while not router.ready:
                if router.problem:
                    raise StartupError(router.problem)
                waited = waited + POLL_SECONDS if claims.has_each_pool else 0.0
                if waited > LINK_SECONDS:
                    raise StartupError(
                        f"The workers are up, but their ranks have not reached {router.address} "
                        "and each other. Check --advertise-host, the secret and any firewall."
                    )
                await asyncio.sleep(POLL_SECONDS)


async def _not_yet(_: web.Request) -> web.Response:
    raise RequestError("The workers are not ready.", status=503)
