"""Finds which engine the listed workers run, and keeps them in the router's fleet."""

import asyncio
import logging
import sys
from collections.abc import Awaitable, Callable, Collection, Sequence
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
    """Workers may be added and removed at any time, before `connect` or after it."""

    backend: Backend[Any]  # `connect` chooses it.

    def __init__(
        self,
        settings: RouteSettings,
        session: aiohttp.ClientSession,
        roles: set[Role],
        backends: Sequence[type[Backend[Any]]] = BACKENDS,
        least_workers: int = 0,
    ) -> None:
        """A start waits for a worker in each of `roles`, and for `least_workers` in all."""
        self.roles = roles
        self._least_workers = least_workers
        self._backends = [backend(settings, session, roles) for backend in backends]
        self._workers: dict[str, ListedWorker] = {}
        self._first_infos: dict[ListedWorker, Any] = {}
        self._ranks: dict[ListedWorker, int] = {}  # How many of each worker's take new requests.
        self._supervising: tuple[Router, asyncio.TaskGroup] | None = None
        self._tasks: dict[str, asyncio.Task[None]] = {}

    @property
    def missing(self) -> str:
        """The URLs of the workers that were not ready when `connect` last asked."""
        return ", ".join(w.url for w in self._workers.values() if w not in self._first_infos)

    @property
    def has_each_pool(self) -> bool:
        return self._suffice([worker for worker, ranks in self._ranks.items() if ranks])

    def add(self, worker: ListedWorker) -> None:
        """Replaces any worker with the same id."""
        self.remove(worker.id)
        self._workers[worker.id] = worker
        self._start_supervising(worker)

    def remove(self, name: str) -> None:
        """Takes the worker for dead, if it is listed. Its requests continue elsewhere."""
        if not (worker := self._workers.pop(name, None)):
            return
        self._first_infos.pop(worker, None)
        if self._supervising:
            self._tasks.pop(name).cancel()
            self._update(self._supervising[0], worker, None)
            self.backend.forget(worker)
            del self._ranks[worker]

    async def connect(self, show: Callable[[str], Awaitable[None]]) -> Connection:
        """Waits until each pool has a ready worker. The others may follow at any time."""
        while True:
            workers = list(self._workers.values())
            answers = zip(workers, await asyncio.gather(*map(self._identify, workers)), strict=True)
            up = {w: found for w, found in answers if found and self._workers.get(w.id) is w}
            if up:
                self.backend = next(iter(up.values()))[0]
            self._first_infos = {w: found[1] for w, found in up.items() if self._check(w, found)}
            if self._suffice(self._first_infos):
                break
            await show(f"Waiting for {self.missing or 'workers'}")
            await asyncio.sleep(SEARCH_SECONDS)
        connection = self.backend.connect(list(self._workers.values()), self._first_infos)
        for worker, info in self._first_infos.items():
            self.backend.check(worker, info)
        return connection

    async def supervise(self, router: Router) -> None:
        """Runs until it is cancelled. Any worker may go down, restart or change meanwhile."""
        async with asyncio.TaskGroup() as tasks:
            self._supervising = router, tasks
            try:
                for worker in self._workers.values():
                    self._start_supervising(worker)
                await asyncio.Future()
            finally:
                self._supervising = None

    def _suffice(self, workers: Collection[ListedWorker]) -> bool:
        return {w.role for w in workers} >= self.roles and len(workers) >= self._least_workers

    def _start_supervising(self, worker: ListedWorker) -> None:
        if self._supervising:
            router, tasks = self._supervising
            self._update(router, worker, self._first_infos.get(worker))
            self._tasks[worker.id] = tasks.create_task(self._supervise(router, worker))

    async def _supervise(self, router: Router, worker: ListedWorker) -> None:
        problem = None
        while True:
            try:
                await self.backend.watch(router, worker)
                if found := await self._identify(worker):
                    self._check(worker, found)
                self._update(router, worker, found and found[1])
                problem = None if found else problem
            except UnfitWorker as unfit:
                self._update(router, worker, None)
                if str(unfit) != problem:
                    log.warning("%s", unfit)
                problem = str(unfit)
            except Exception:  # One worker's odd answer must not end the watch over the others.
                log.exception("could not check %s", worker.url)
                self._update(router, worker, None)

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
        *names, last = (backend.name for backend in self._backends)
        kinds = f"{', '.join(names)} or {last}" if names else last
        raise UnfitWorker(f"{worker.url} is not a {kinds} worker.")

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
