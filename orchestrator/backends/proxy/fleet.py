"""The other engine's workers: whether each is up, and where a request should go."""

import asyncio
import logging
from collections import OrderedDict
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import aiohttp
import xxhash

from orchestrator.backends.discovery import (
    HEALTH_SECONDS,
    Found,
    Listed,
    Unfit,
    ask,
    check_engine,
    identify,
)
from orchestrator.router.fleet import State
from orchestrator.router.policy.prefix_index import PrefixIndex
from wire_protocol.errors import RequestError
from wire_protocol.ranks import Role

log = logging.getLogger(__name__)

CHECK_SECONDS, SEARCH_SECONDS = 2.0, 0.5  # between questions to a worker that is up, or down
# With no tokenizer here, a prompt is measured and matched by its bytes.
BLOCK_BYTES = 256
MATCHED_BYTES = 1 << 20
REMEMBERED_BLOCKS = 16_384  # for each rank: about a million tokens


@dataclass(eq=False)
class Worker:
    listed: Listed
    found: Found | None = None  # what it was when it last came up
    is_up: bool = False
    draining: bool = False
    ranks: list["Rank"] = field(default_factory=list)
    waits: set[asyncio.Timeout] = field(default_factory=set)  # of calls to it

    @property
    def running(self) -> int:
        return sum(rank.running for rank in self.ranks)

    @property
    def state(self) -> State:
        if not self.is_up:
            return State.DEAD if self.found else State.STARTING
        if not self.draining:
            return State.READY
        return State.DRAINING if self.running else State.DRAINED

    def set_down(self) -> None:
        if self.is_up:
            log.warning("lost %s at %s", self.listed.id, self.listed.url)
        self.is_up = False


@dataclass(eq=False)
class Rank:
    worker: Worker
    dp_rank: int
    running: int = 0
    load: int = 0  # bytes of prompts: those still to be read, or those being continued
    last_turn: int = 0
    blocks: OrderedDict[bytes, None] = field(default_factory=OrderedDict)  # next to go first

    @property
    def name(self) -> str:
        return f"{self.worker.listed.id} rank {self.dp_rank}"


class Lease:
    """A request's weight on a rank."""

    def __init__(self, rank: Rank, load: int) -> None:
        self.rank = rank
        self._load: int | None = load
        rank.running += 1
        rank.load += load

    def end(self) -> None:
        if self._load is not None:
            self.rank.running -= 1
            self.rank.load -= self._load
            self._load = None


class Prompt:
    def __init__(self, content: bytes) -> None:
        self.size = min(len(content), MATCHED_BYTES)
        self.keys: list[bytes] = []
        so_far = xxhash.xxh3_128()
        for end in range(BLOCK_BYTES, self.size + 1, BLOCK_BYTES):
            so_far.update(content[end - BLOCK_BYTES : end])
            self.keys.append(so_far.digest())


class Fleet:
    def __init__(self, listed: list[Listed], found: dict[Listed, Found]) -> None:
        self.model = next(iter(found.values()))  # what every worker must be like
        self.workers = [Worker(each) for each in listed]
        self._prefixes: PrefixIndex[Rank] = PrefixIndex()
        self._turns = 0
        for worker in self.workers:
            worker.ranks = [Rank(worker, 0)]
            if worker.listed in found:
                self._admit(worker, found[worker.listed])

    @property
    def ready(self) -> bool:
        return all(any(self.usable(role)) for role in Role)

    def usable(self, role: Role) -> Iterator[Worker]:
        return (w for w in self.workers if w.listed.role is role and w.state is State.READY)

    def dp_size(self, role: Role) -> int:
        return max(len(worker.ranks) for worker in self.workers if worker.listed.role is role)

    def place_prefill(self, prompt: Prompt, pin: int | None) -> Lease:
        """On the rank with the least to read before this prompt's end, given what it has cached."""

        def unread(rank: Rank) -> int:
            depth = self._prefixes.depth(rank, prompt.keys, len(prompt.keys))
            return prompt.size - depth * BLOCK_BYTES

        ranks = self._ranks(Role.PREFILL, pin)
        best = min(ranks, key=lambda rank: (rank.load + unread(rank), rank.last_turn))
        lease = self._lease(best, unread(best))
        self._remember(best, prompt.keys)
        return lease

    def place_decode(self, prompt: Prompt, pin: int | None) -> Lease:
        ranks = self._ranks(Role.DECODE, pin)
        best = min(ranks, key=lambda rank: (rank.running, rank.load, rank.last_turn))
        return self._lease(best, prompt.size)

    def forget_prefixes(self, worker: Worker) -> None:
        for rank in worker.ranks:
            self._prefixes.forget(rank)
            rank.blocks.clear()

    def describe(self) -> list[dict[str, Any]]:
        """The entries of `/workers`. What only the engine knows is null."""
        return [
            {
                "id": worker.listed.id,
                "dp_rank": rank.dp_rank,
                "role": worker.listed.role.value,
                "state": worker.state.value,
                "host": worker.listed.host,
                "url": worker.listed.url,
                "running": rank.running,
                **dict.fromkeys(("pid", "waiting", "pages")),
            }
            for worker in self.workers
            for rank in worker.ranks
        ]

    async def watch(self, session: aiohttp.ClientSession, worker: Worker) -> None:
        problem = None
        while True:
            await asyncio.sleep(CHECK_SECONDS if worker.is_up else SEARCH_SECONDS)
            try:
                if worker.is_up or worker.waits:
                    await _check_health(session, worker)
                if not worker.is_up and (found := await identify(session, worker.listed)):
                    self._admit(worker, found)
                    problem = None
            except Unfit as unfit:
                worker.set_down()
                if str(unfit) != problem:
                    log.warning("%s", unfit)
                problem = str(unfit)

    def _admit(self, worker: Worker, found: Found) -> None:
        listed, info = worker.listed, found.server_info
        check_engine(listed, found, self.model.engine)
        if found.model_name != self.model.model_name:
            names = f"{found.model_name!r}, and the others {self.model.model_name!r}"
            raise Unfit(f"{listed.url} serves {names}.")
        if info.disaggregation_mode not in (None, listed.role):
            raise Unfit(f"{listed.url} was not started with --disaggregation-mode {listed.role}.")
        self.forget_prefixes(worker)
        size = (info.dp_size or 1) * (info.attn_dp_size or 1)
        if size != len(worker.ranks):
            worker.ranks = [Rank(worker, dp_rank) for dp_rank in range(size)]
        worker.found, worker.is_up = found, True

    def _ranks(self, role: Role, pin: int | None) -> list[Rank]:
        ranks = [
            r for worker in self.usable(role) for r in worker.ranks if pin in (None, r.dp_rank)
        ]
        if not ranks:
            raise RequestError(f"no {role} worker is up to take this request", status=503)
        return ranks

    def _lease(self, rank: Rank, load: int) -> Lease:
        self._turns += 1
        rank.last_turn = self._turns
        return Lease(rank, load)

    def _remember(self, rank: Rank, keys: list[bytes]) -> None:
        changes = dict.fromkeys(keys, True)
        for key in reversed(keys):  # so that a prefix outlives its continuations
            rank.blocks[key] = None
            rank.blocks.move_to_end(key)
        while len(rank.blocks) > REMEMBERED_BLOCKS:
            changes[rank.blocks.popitem(last=False)[0]] = False
        self._prefixes.update(rank, changes)


async def _check_health(session: aiohttp.ClientSession, worker: Worker) -> None:
    """A worker that says no may still be finishing its streams. One that says nothing is not."""
    try:
        await ask(session, worker.listed, "/health", HEALTH_SECONDS)
    except ConnectionError as error:
        worker.set_down()
        if isinstance(error.__cause__, TimeoutError):
            while worker.waits:
                worker.waits.pop().reschedule(0)
