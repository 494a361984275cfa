"""The base of the backends whose workers serve an OpenAI-compatible API over HTTP."""

import asyncio
import contextlib
from collections.abc import Collection
from typing import Any, ClassVar

import msgspec
from aiohttp import web

from orchestrator.backends.base import POLL_SECONDS, Backend, Connection, ListedWorker, UnfitWorker
from orchestrator.backends.proxy.channel import HttpChannel
from orchestrator.backends.proxy.fallback import fall_back
from orchestrator.backends.proxy.fan_out import CHAT, COMPLETIONS
from orchestrator.backends.proxy.gateway import Gateway, relay_refusals
from orchestrator.backends.proxy.handoff import HandoffProtocol
from orchestrator.backends.proxy.onboarding import Onboarding
from orchestrator.backends.proxy.tokenizer import WorkersModel, read_workers_model
from orchestrator.backends.proxy.upstream import Upstream
from orchestrator.backends.proxy.worker import UNLIMITED, HttpWorker, HttpWorkerInfo, RankStats
from orchestrator.backends.tokens.dispatcher import Dispatcher
from orchestrator.backends.tokens.protocol import TokenProtocol
from orchestrator.router.router import Router
from orchestrator.router.traits import EngineTraits
from wire_protocol.config.settings import RouteSettings, Tokens, flag, options_of
from wire_protocol.errors import RequestError, StartupError
from wire_protocol.ranks import SILENCE_SECONDS, Role

CHECK_SECONDS = 2.0  # A worker that is up is asked for its health and its load this often.
HEALTH_SECONDS = 25.0  # SGLang answers only once it has made a token, or 20 s have passed.

_NEED_OWN_WORKERS = ("routers", "image_hosts", "advertise_host")
_NEED_TOKENIZER = ("grpc_port", "engine_wire", "ttft_target", "gap_target")


class _ModelCard(msgspec.Struct):
    root: str | None = None
    max_model_len: Tokens | None = None


class HttpBackend(Backend[HttpWorkerInfo], HandoffProtocol, TokenProtocol):
    """A subclass names its engine, and implements its protocols for JSON and for token ids."""

    owners: ClassVar[tuple[str, ...]]  # The engine is told by `owned_by` in its `/v1/models`.
    flush_path: ClassVar[str]  # A POST to this empties a worker's prefix cache.
    # The engine generates on these routes, for requests that pass through.
    passed_paths: ClassVar[tuple[str, ...]] = (COMPLETIONS, CHAT)
    channel: HttpChannel
    gateway: Gateway
    model: WorkersModel | None = None  # With None, the router has no tokenizer.
    _first: tuple[ListedWorker, HttpWorkerInfo] | None = None

    @property
    def does_both_phases(self) -> bool:
        """Whether one worker can run a request from its prompt to its end."""
        return False

    async def read_stats(self, worker: ListedWorker) -> list[RankStats] | None:
        """Returns the load of each DP rank. It is asked only of a worker whose info has `stats`."""
        return None

    async def identify(self, worker: ListedWorker) -> HttpWorkerInfo | None:
        listing = await self.ask_object(worker, "/v1/models")
        models = msgspec.convert(listing.get("data"), list[dict[str, Any]])
        await self.ask(worker, "/health", HEALTH_SECONDS)  # Other routes answer during a start.
        if not models or models[0].get("owned_by") not in self.owners:
            return None
        card = msgspec.convert(models[0], _ModelCard)
        length = card.max_model_len or UNLIMITED
        return HttpWorkerInfo(models, worker.dp_size or 1, None, length, card.root)

    def check(self, worker: ListedWorker, info: HttpWorkerInfo) -> bool:
        first = self._first[1] if self._first else info
        if (name := info.models[0].get("id")) != (expected := first.models[0].get("id")):
            raise UnfitWorker(f"{worker.url} serves {name!r}, and the others {expected!r}.")
        return True

    def connect(
        self, listed: list[ListedWorker], ready: dict[ListedWorker, HttpWorkerInfo]
    ) -> Connection:
        if Role.PREFILL not in self.roles and not self.does_both_phases:
            raise StartupError(f"These {self.name} workers cannot do both phases. Give --prefill.")
        if self.settings.disaggregate == "never" and not self.does_both_phases:
            raise StartupError(f"--disaggregate never needs {self.name} to do both phases.")
        self._refuse(_NEED_OWN_WORKERS, f"Twinpool workers, and these are {self.name}'s")
        first, info = next(iter(ready.items()))
        # A worker that this server started was given all the names that its engine takes.
        names = set(() if first.pid else self.settings.served_model_name)
        for name in names - {card.get("id") for card in info.models}:
            raise StartupError(f"Give --served-model-name {name} to the {self.name} workers too.")
        traits = EngineTraits(
            self.does_both_phases,
            pulls_any_kv=False,
            can_continue=lambda request: not self.obstacle_to_continuing(request),
        )
        self.channel, self._first = HttpChannel(traits, self._flush), (first, info)
        self._onboarding = Onboarding(self, self, self.channel, self.session, self.model_name)
        length = min(info.context_length for info in ready.values())
        return Connection(self.channel, self.model_name, length)

    @property
    def model_name(self) -> str:
        """The name under which the workers serve the model."""
        assert self._first
        return str(self._first[1].models[0].get("id"))

    async def take_tokens(self, template: str | None) -> str | None:
        """Sets `model` if this host has the workers' tokenizer. Otherwise returns why not."""
        assert self._first
        try:
            self.model = await read_workers_model(
                *self._first, self.settings, template, self.session
            )
        except StartupError as error:
            # A worker that this server started was given the template.
            names = _NEED_TOKENIZER if self._first[0].pid else (*_NEED_TOKENIZER, "chat_template")
            self._refuse(names, f"the workers' tokenizer. {str(error).rstrip('.')}")
            return str(error)
        self.channel.dispatcher = Dispatcher(
            self, self.session, self._is_healthy, self.channel.ranks, self.channel.salts
        )
        return None

    def update(self, router: Router, worker: ListedWorker, info: HttpWorkerInfo | None) -> int:
        self.channel.update(router.fleet, worker, info)
        if info:
            router.limit_context(info.context_length)
        return info.dp_size if info else 0

    def forget(self, worker: ListedWorker) -> None:
        self.channel.workers[worker.id].end_calls()

    async def watch(self, router: Router, worker: ListedWorker) -> None:
        """Brings the worker in, and checks its health for as long as it is up.

        One that says no may still be finishing requests. One that is silent loses them.
        """
        state = self.channel.workers[worker.id]
        if not state.is_healthy:
            await asyncio.sleep(POLL_SECONDS)
            if state.calls:
                await self._is_healthy(state)
            return
        async with asyncio.TaskGroup() as tasks:
            onboarding = tasks.create_task(self._onboarding.run(router, state))
            while state.is_healthy:
                await asyncio.sleep(CHECK_SECONDS)
                if state.is_healthy and await self._is_healthy(state):
                    await self._update_stats(state)
            onboarding.cancel()

    def add_routes(self, app: web.Application, router: Router) -> None:
        """Adds the routes that pass through, to an app that has no dialects."""
        self._open_gateway(app, router).add_routes(app)

    def add_fallback(self, app: web.Application, router: Router) -> None:
        """Makes an app with the dialects pass through what only the engine can answer."""
        assert self.model
        gateway = self._open_gateway(app, router)
        app.middlewares.append(fall_back(gateway, self.model, self.foreign_fields))

    def _open_gateway(self, app: web.Application, router: Router) -> Gateway:
        assert self._first
        models = self._first[1].models
        self.gateway = Gateway(self, router, self.channel, self.session, self.passed_paths, models)
        app.middlewares.append(relay_refusals)
        return self.gateway

    def _refuse(self, names: Collection[str], need: str) -> None:
        for name in names:
            if getattr(self.settings, name) != options_of(RouteSettings)[name].default:
                raise StartupError(f"{flag(name)} needs {need}.")

    async def _is_healthy(self, worker: HttpWorker) -> bool:
        try:
            await self.ask(worker.listed, "/health", HEALTH_SECONDS)
        except (ConnectionError, UnfitWorker) as error:
            worker.set_down()
            if isinstance(error.__cause__, TimeoutError):
                worker.end_calls()
            return False
        return True

    async def _update_stats(self, worker: HttpWorker) -> None:
        ranks = self.channel.ranks_of(worker)
        # Reading them takes the engine's server some milliseconds, so an idle one is left alone.
        if any(rank.stats and (worker.calls or any(rank.stats[1:])) for rank in ranks):
            with contextlib.suppress(ConnectionError, UnfitWorker):
                stats = await self.read_stats(worker.listed) or ()
                for rank, each in zip(ranks, stats, strict=False):
                    rank.stats = each

    async def _flush(self, worker: HttpWorker) -> None:
        """Frees the memory too, if the engine lets us. The new salt has done the rest."""
        with contextlib.suppress(RequestError, TimeoutError):
            async with asyncio.timeout(SILENCE_SECONDS):
                await Upstream(self.session, self.flush_path, {}).send(worker, {})
