"""The interface between the router and the workers of one engine."""

import asyncio
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, ClassVar, Generic, TypeVar

import aiohttp
import msgspec

from orchestrator.router.channel import RankChannel
from orchestrator.router.router import Router
from wire_protocol.config.settings import ModelOptions, RouteSettings
from wire_protocol.errors import StartupError
from wire_protocol.ranks import Role

ASK_SECONDS = 5.0
POLL_SECONDS = 0.5

Info = TypeVar("Info")  # What one engine's worker says of itself.


class UnfitWorker(StartupError):
    """A worker answers, but cannot be used. This stops a start, and is only logged later."""


@dataclass(frozen=True)
class ListedWorker:
    """A worker's name in `/workers`, its pool, and its HTTP address."""

    id: str
    role: Role
    url: str
    host: str
    # These are known only to whoever started the worker.
    pid: int | None = None
    dp_size: int | None = None
    max_streams: int | None = None


@dataclass(frozen=True)
class Connection:
    """What a router is built from."""

    channel: RankChannel
    model_name: str
    context_length: int
    # Twinpool's workers name their model. For another engine's, see `HttpBackend.take_tokens`.
    model: tuple[str, ModelOptions] | None = None


class Backend(ABC, Generic[Info]):
    """Recognizes one engine's workers, and presents them to the router as ranks.

    The fleet, placement, pins, drain and the admin routes are the router's, whatever the engine.
    `Discovery` calls `identify` and `check` until each pool has a worker, and `connect` once.
    From then on it repeats `update`, `watch`, `identify` and `check` for each worker.
    """

    name: ClassVar[str]  # As users see it.

    def __init__(
        self, settings: RouteSettings, session: aiohttp.ClientSession, roles: set[Role]
    ) -> None:
        self.settings = settings
        self.session = session
        self.roles = roles  # These are the pools that the router is to have.

    @abstractmethod
    async def identify(self, worker: ListedWorker) -> Info | None:
        """Asks a worker what it is. Returns None if it is not this engine's.

        Raises `ConnectionError` if it is not up.
        """

    @abstractmethod
    def check(self, worker: ListedWorker, info: Info) -> bool:
        """Returns whether the worker is ready for requests, or raises `UnfitWorker`.

        After `connect`, a worker must also serve the same model as those that were given there.
        """

    @abstractmethod
    def connect(self, listed: list[ListedWorker], ready: dict[ListedWorker, Info]) -> Connection:
        """Takes the first ready worker's model for the fleet's, and makes the router's channel."""

    @abstractmethod
    def update(self, router: Router, worker: ListedWorker, info: Info | None) -> int:
        """Makes the worker's ranks report to `router`. Returns how many will take new requests.

        `info` has passed `check`, or is None for a worker that is down or unfit.
        """

    async def watch(self, router: Router, worker: ListedWorker) -> None:
        """Returns when the worker should be identified again. It may raise `UnfitWorker`."""
        await asyncio.sleep(POLL_SECONDS)

    def forget(self, worker: ListedWorker) -> None:
        """Lets go of a worker that is no longer listed, after its last `update`."""

    async def ask(
        self, worker: ListedWorker, path: str, seconds: float = ASK_SECONDS
    ) -> bytes | None:
        """GETs `path`, or returns None if there is no such route. Raises as `identify` does."""
        url, timeout = worker.url + path, aiohttp.ClientTimeout(total=seconds)
        try:
            async with self.session.get(url, timeout=timeout, allow_redirects=False) as reply:
                status, body = reply.status, await reply.read()
        except aiohttp.ClientSSLError as error:
            raise UnfitWorker(f"Cannot make a TLS connection to {worker.url}: {error}") from error
        except (aiohttp.ClientError, TimeoutError) as error:
            raise ConnectionError from error
        if status in (401, 403):
            raise UnfitWorker(f"{worker.url} refuses this router ({status}). Check --worker-key.")
        if status >= 500:
            raise ConnectionError
        return body if status == 200 else None

    async def ask_object(self, worker: ListedWorker, path: str) -> dict[str, Any]:
        """GETs a JSON object. Any other answer counts as an empty one."""
        try:
            return msgspec.json.decode(await self.ask(worker, path) or b"", type=dict[str, Any])
        except (msgspec.DecodeError, UnicodeDecodeError):
            return {}
