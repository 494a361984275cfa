"""Finds which engine the listed workers run, and keeps them in the router's fleet."""

import asyncio
import logging
import sys
from collections.abc import Callable
from typing import Any

import aiohttp
import msgspec
from yarl import URL

from orchestrator.backends.base import ASK_SECONDS, Backend, Connection, ListedWorker, UnfitWorker
from orchestrator.backends.sglang.backend import SglangBackend
from orchestrator.backends.twinpool.backend import TwinpoolBackend
from orchestrator.backends.vllm.backend import VllmBackend
from orchestrator.router.router import Router
from wire_protocol.config.settings import RouteSettings
from wire_protocol.errors import StartupError
from wire_protocol.ranks import Role

log = logging.getLogger(__name__)

BACKENDS: list[type[Backend[Any]]] = [TwinpoolBackend, SglangBackend, VllmBackend]
SEARCH_SECONDS = 0.2

_Found = tuple[Backend[Any], Any]  # A worker's backend, and what the worker says of itself.


class Discovery:
    backend: Backend[Any]  # `connect` chooses it.

    def __init__(self, settings: RouteSettings, session: aiohttp.ClientSession) -> None:
        self._workers = listed_workers(settings)
        self._roles = {worker.role for worker in self._workers}
        self._backends = [backend(settings, session) for backend in BACKENDS]
        self._first_infos: dict[ListedWorker, Any] = {}
        self._ranks: dict[ListedWorker, int] = {}  # How many of each worker's take new requests.

    @property
    def missing(self) -> str:
        """The URLs of the workers that were not ready when `connect` last asked."""
        return ", ".join(w.url for w in self._workers if w not in self._first_infos)

    @property
    def has_each_pool(self) -> bool:
        return {worker.role for worker, ranks in self._ranks.items() if ranks} == self._roles

    async def connect(self, show: Callable[[str], None]) -> Connection:
        """Waits until each listed pool has a ready worker. The others may follow at any time."""
        while True:
            answers = await asyncio.gather(*map(self._identify, self._workers))
            up = {w: found for w, found in zip(self._workers, answers, strict=True) if found}
            if up:
                self.backend = next(iter(up.values()))[0]
            self._first_infos = {w: found[1] for w, found in up.items() if self._check(w, found)}
            if {worker.role for worker in self._first_infos} == self._roles:
                break
            show(f"Waiting for {self.missing}")
            await asyncio.sleep(SEARCH_SECONDS)
        connection = self.backend.connect(self._workers, self._first_infos)
        for worker, info in self._first_infos.items():
            self.backend.check(worker, info)
        return connection

    async def supervise(self, router: Router) -> None:
        """Runs until it is cancelled. Any worker may go down, restart or change meanwhile."""
        await asyncio.gather(*(self._supervise(router, worker) for worker in self._workers))

    async def _supervise(self, router: Router, worker: ListedWorker) -> None:
        problem = None
        self._update(router, worker, self._first_infos.get(worker))
        while True:
            try:
                await self.backend.watch(worker)
                if found := await self._identify(worker):
                    self._check(worker, found)
                self._update(router, worker, found and found[1])
                problem = None if found else problem
            except UnfitWorker as unfit:
                self._update(router, worker, None)
                if str(unfit) != problem:
                    log.warning("%s", unfit)
                problem = str(unfit)

    def _update(self, router: Router, worker: ListedWorker, info: Any) -> None:
        self._ranks[worker] = self.backend.update(router, worker, info)
        router.expect_ranks(sum(self._ranks.values()) if self.has_each_pool else sys.maxsize)

    async def _identify(self, worker: ListedWorker) -> _Found | None:
        """Returns None if the worker is not up."""
        try:
            for backend in self._backends:
                if info := await backend.identify(worker):
                    return backend, info
        except ConnectionError:
            return None
        except msgspec.ValidationError:
            pass
        *names, last = (backend.name for backend in BACKENDS)
        raise UnfitWorker(f"{worker.url} is not a {', '.join(names)} or {last} worker.")

    def _check(self, worker: ListedWorker, found: _Found) -> bool:
        backend, info = found
        if backend is not self.backend:
            raise UnfitWorker(
                f"{worker.url} is a {backend.name} worker among {self.backend.name} workers. "
                "KV moves only between workers of one engine."
            )
        return backend.check(worker, info)


def listed_workers(settings: RouteSettings) -> list[ListedWorker]:
    workers: dict[str, ListedWorker] = {}
    for role, texts in ((Role.PREFILL, settings.prefill), (Role.DECODE, settings.decode)):
        for index, text in enumerate(texts):
            url, host = _parse(text, role)
            if url in workers:
                raise StartupError(f"The worker {url} is listed twice.")
            workers[url] = ListedWorker(f"{role}-{index}", role, url, host)
    return list(workers.values())


def _parse(text: str, role: Role) -> tuple[str, str]:
    try:
        url = URL(text if "://" in text else f"http://{text}")
        is_plain = not (url.user or url.password or url.query_string or url.fragment)
        if url.scheme in ("http", "https") and url.host and is_plain and not url.host.isdigit():
            return str(url).rstrip("/"), url.host
    except ValueError:
        pass
    raise StartupError(f"Bad value for --{role}. Give a URL such as http://127.0.0.1:8001.")


def worker_session(settings: RouteSettings) -> aiohttp.ClientSession:
    key = settings.worker_key or next(iter(settings.api_key), None)
    return aiohttp.ClientSession(
        # The engines close a connection after 5 idle seconds, which a request must not race with.
        connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=2),
        cookie_jar=aiohttp.DummyCookieJar(),
        headers={"Authorization": f"Bearer {key}"} if key else None,
        timeout=aiohttp.ClientTimeout(total=None, sock_connect=ASK_SECONDS),
    )
