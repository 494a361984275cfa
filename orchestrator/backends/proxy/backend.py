"""The base of the backends whose workers serve an OpenAI-compatible API over HTTP."""

import asyncio
from typing import Any, ClassVar

import msgspec
from aiohttp import web

from orchestrator.backends.base import POLL_SECONDS, Backend, Connection, ListedWorker, UnfitWorker
from orchestrator.backends.proxy.channel import UNLIMITED, HttpChannel, HttpWorkerInfo
from orchestrator.backends.proxy.gateway import Gateway
from orchestrator.backends.proxy.handoff import HandoffProtocol
from orchestrator.router.router import Router
from wire_protocol.config.settings import HttpOptions, RouteSettings, flag, options_of
from wire_protocol.errors import StartupError

CHECK_SECONDS = 2.0  # A worker that is up is asked for its health this often.
HEALTH_SECONDS = 25.0  # SGLang answers only once it has made a token, or 20 s have passed.

_SUPPORTED_OPTIONS = {
    *options_of(HttpOptions).keys() - {"served_model_name", "image_hosts", "chat_template"},
    *("prefill", "decode", "worker_key"),
    "cluster_secret",  # It is unused, but a host's environment may hold it for other commands.
}


class HttpBackend(Backend[HttpWorkerInfo], HandoffProtocol):
    """A subclass names its engine, and implements that engine's `HandoffProtocol`."""

    owners: ClassVar[tuple[str, ...]]  # The engine is told by `owned_by` in its `/v1/models`.
    channel: HttpChannel
    gateway: Gateway
    _models: list[dict[str, Any]] | None = None

    async def identify(self, worker: ListedWorker) -> HttpWorkerInfo | None:
        listing = await self.ask_object(worker, "/v1/models")
        models = msgspec.convert(listing.get("data"), list[dict[str, Any]])
        await self.ask(worker, "/health", HEALTH_SECONDS)  # Other routes answer during a start.
        return (
            HttpWorkerInfo(models) if models and models[0].get("owned_by") in self.owners else None
        )

    def check(self, worker: ListedWorker, info: HttpWorkerInfo) -> bool:
        name, expected = (
            models[0].get("id") for models in (info.models, self._models or info.models)
        )
        if name != expected:
            raise UnfitWorker(f"{worker.url} serves {name!r}, and the others {expected!r}.")
        return True

    def connect(
        self, listed: list[ListedWorker], ready: dict[ListedWorker, HttpWorkerInfo]
    ) -> Connection:
        if not self.settings.prefill:
            raise StartupError(
                f"These are {self.name} workers, and only Twinpool's do both phases. "
                "Give --prefill."
            )
        for name, option in options_of(RouteSettings).items():
            if name not in _SUPPORTED_OPTIONS and getattr(self.settings, name) != option.default:
                raise StartupError(
                    f"{flag(name)} needs Twinpool workers, and these are {self.name}'s."
                )
        self.channel, self._models = HttpChannel(), next(iter(ready.values())).models
        return Connection(self.channel, str(self._models[0].get("id")), UNLIMITED)

    def update(self, router: Router, worker: ListedWorker, info: HttpWorkerInfo | None) -> int:
        self.channel.update(router.fleet, worker, info)
        return info.dp_size if info else 0

    async def watch(self, worker: ListedWorker) -> None:
        """Checks the worker's health for as long as it is up.

        One that says no may still be finishing its streams. One that is silent loses them.
        """
        state = self.channel.workers[worker.id]
        while True:
            await asyncio.sleep(CHECK_SECONDS if state.beats else POLL_SECONDS)
            try:
                if state.beats or state.calls:
                    await self.ask(worker, "/health", HEALTH_SECONDS)
            except ConnectionError as error:
                state.set_down()
                while state.calls and isinstance(error.__cause__, TimeoutError):
                    state.calls.pop().reschedule(0)
            if not state.beats:
                return

    def add_routes(self, app: web.Application, router: Router) -> None:
        self.gateway = Gateway(self, router, self.channel.workers, self.session)
        self.gateway.add_routes(app, self._models or [])
