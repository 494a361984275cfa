"""Presents another engine's HTTP workers to the router as ordinary ranks."""

import asyncio
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from orchestrator.backends.base import ListedWorker
from orchestrator.router.channel import OnHangup, RankChannel, Receive
from orchestrator.router.fleet import Fleet, RankView, State
from orchestrator.router.pass_through import BLOCK_BYTES, BYTES_PER_TOKEN
from wire_protocol.costs import Costs
from wire_protocol.ranks import Heartbeat, Link, PageCounts
from wire_protocol.request import Address, Message, Peer

# These ranks measure nothing for the router, so all get the same nominal figures. A prompt then
# goes where the least is left to read, and a stream where the fewest run. A copy costs more than a
# token, because these engines cannot fetch a prefix from each other.
PAGE_TOKENS = BLOCK_BYTES // BYTES_PER_TOKEN
NOMINAL_COSTS = Costs(
    step=1e-4, token=1e-5, draw=0, pair=0, context=1e-11, copy=2e-5, chunk_tokens=PAGE_TOKENS
)
UNLIMITED = 1 << 40  # The engine enforces its own limits on pages, streams and context length.


class HttpWorkerInfo(NamedTuple):
    models: list[dict[str, Any]]  # The entries of its `/v1/models`.
    dp_size: int = 1
    server_info: Any = None  # Whatever else its own backend needs.


@dataclass(eq=False)
class HttpWorker:
    listed: ListedWorker
    set_down: Callable[[], None]
    info: HttpWorkerInfo | None = None  # What it said when it last came up.
    beats: list[Heartbeat] = field(default_factory=list)  # One for each rank, while it is up.
    calls: set[asyncio.Timeout] = field(default_factory=set)  # Each can end one call to it.


class HttpChannel(RankChannel):
    """Sends heartbeats for the workers that are up. Requests reach them through the gateway."""

    roles_are_fixed = True

    def __init__(self) -> None:
        self.workers: dict[str, HttpWorker] = {}
        self._links: dict[str, Link] = {}  # The engine moves KV itself, between any live ranks.

    def open(self, receive: Receive, on_hangup: OnHangup) -> None:
        self._receive, self._on_hangup = receive, on_hangup

    def send(self, to: Address, message: Message) -> None:
        """Drops the message. Peer lists are all that the router has for ranks with no attempts."""

    def tick(self, now: float) -> None:
        for worker in self.workers.values():
            for beat in worker.beats:
                self._receive(beat)

    async def close(self) -> None:
        """Does nothing, as the HTTP session belongs to the server."""

    def describe(self, rank: RankView) -> dict[str, Any]:
        """Gives null for the figures that only the engine knows."""
        worker, entry = self.workers[rank.group.id], rank.describe()
        return {
            **{key: entry[key] for key in ("id", "dp_rank", "role")},
            "state": entry["state"] if worker.info else State.STARTING.value,
            "host": worker.listed.host,
            "url": worker.listed.url,
            "running": rank.load.streams + len(rank.load.prompts),
            **dict.fromkeys(("pid", "waiting", "pages")),
        }

    def update(self, fleet: Fleet, listed: ListedWorker, info: HttpWorkerInfo | None) -> None:
        """Adds the worker if it is new. It is then up if there is `info`, and down otherwise."""
        if listed.id not in self.workers:
            self.workers[listed.id] = HttpWorker(listed, lambda: self._set_down(listed))
            fleet.expect([self._heartbeat(listed, 0)], time.monotonic())
        self._set_down(listed)
        if info:
            worker = self.workers[listed.id]
            beats = [self._heartbeat(listed, dp_rank) for dp_rank in range(info.dp_size)]
            fleet.expect(beats, time.monotonic())
            worker.info, worker.beats = info, beats
            for beat in beats:
                self._links[beat.peer.incarnation] = Link("engine")
                self._receive(beat)

    def _set_down(self, listed: ListedWorker) -> None:
        beats = self.workers[listed.id].beats
        while beats:
            peer = beats.pop().peer
            del self._links[peer.incarnation]
            self._on_hangup(peer.address)

    def _heartbeat(self, worker: ListedWorker, dp_rank: int) -> Heartbeat:
        # Nothing dials this address. A rank keeps its incarnation, and so its load, when its
        # worker fails a health check, as that worker may still be finishing its streams.
        address = Address(worker.id, dp_rank)
        return Heartbeat(
            group=worker.id,
            dp_rank=dp_rank,
            role=worker.role,
            peer=Peer(str(address), address, "", (), 0, b""),
            pages=PageCounts(total=UNLIMITED, free=UNLIMITED, cached=0, held=0),
            page_tokens=PAGE_TOKENS,
            max_streams=UNLIMITED,
            costs=NOMINAL_COSTS,
            links=self._links,
        )
