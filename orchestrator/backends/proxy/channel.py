"""Presents another engine's HTTP workers to the router as ordinary ranks."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from typing import Any

from engine_core.runner.cost_model import FittedCostModel
from orchestrator.backends.base import ListedWorker
from orchestrator.backends.proxy.worker import HttpWorker, HttpWorkerInfo
from orchestrator.backends.tokens.cache import Salts
from orchestrator.backends.tokens.dispatcher import Dispatcher
from orchestrator.backends.tokens.rank import EngineRank, blank_heartbeat
from orchestrator.router.channel import OnHangup, RankChannel, Receive
from orchestrator.router.fleet import Fleet, RankView, State
from orchestrator.router.traits import EngineTraits
from wire_protocol.commands import CommandCall
from wire_protocol.dispatch import Dispatch
from wire_protocol.ranks import Abort, Link
from wire_protocol.request import Address, Message, TokenizedGenerateReqInput


class HttpChannel(RankChannel):
    """Keeps an `EngineRank` for each DP rank of the workers that are up, and delivers to them."""

    dispatcher: Dispatcher | None = None  # It is set if the router has the tokenizer.

    def __init__(
        self, traits: EngineTraits, flush: Callable[[HttpWorker], Awaitable[None]]
    ) -> None:
        self.traits = traits
        self.workers: dict[str, HttpWorker] = {}
        self.ranks: dict[Address, EngineRank] = {}
        self.salts = Salts()
        self._flush = flush
        self._flushing: dict[tuple[HttpWorker, int], asyncio.Task[None]] = {}

    def open(self, receive: Receive, on_hangup: OnHangup) -> None:
        self._receive, self._on_hangup = receive, on_hangup

    def check(self, request: TokenizedGenerateReqInput) -> None:
        assert self.dispatcher
        self.dispatcher.protocol.check_request(request)

    def send(self, to: Address, message: Message) -> None:
        if isinstance(message, Abort) and self.dispatcher:
            self.dispatcher.abort(message)
        elif not (rank := self.ranks.get(to)):
            return
        elif isinstance(message, Dispatch) and self.dispatcher:
            self.dispatcher.dispatch(rank, message, self.traits.does_both_phases)
        elif isinstance(message, CommandCall) and (rank.worker, message.id) not in self._flushing:
            self.salts.epoch = f"{message.id:x}"
            task = asyncio.create_task(self._obey_flush(rank.worker, message.id))
            self._flushing[rank.worker, message.id] = task

    def tick(self, now: float) -> None:
        for rank in list(self.ranks.values()):
            rank.beat()

    async def close(self) -> None:
        """Does nothing, as the HTTP session belongs to the server."""

    def describe(self, rank: RankView) -> dict[str, Any]:
        """Gives null for the figures that the engine keeps to itself."""
        worker, entry = self.workers[rank.group.id], rank.describe()
        has_stats, load = worker.info and worker.info.stats, rank.load
        is_starting = not rank.alive and (worker.is_healthy or not worker.info)
        return {
            **{key: entry[key] for key in ("id", "dp_rank", "role")},
            "state": State.STARTING.value if is_starting else entry["state"],
            "host": worker.listed.host,
            "url": worker.listed.url,
            "pid": worker.listed.pid,
            "running": max(load.streams, len(load.prompts)),
            **{key: entry[key] if has_stats else None for key in ("waiting", "pages")},
        }

    def ranks_of(self, worker: HttpWorker) -> list[EngineRank]:
        """Returns none unless the worker is up."""
        size = worker.info.dp_size if worker.info else 0
        found = (self.ranks.get(Address(worker.listed.id, dp_rank)) for dp_rank in range(size))
        return [rank for rank in found if rank and rank.worker is worker]

    def update(self, fleet: Fleet, listed: ListedWorker, info: HttpWorkerInfo | None) -> None:
        """Lists the worker as down. With `info`, it is healthy, and may be `set_up`."""
        if known := self.workers.get(listed.id):
            known.set_down()
        if not known or known.listed is not listed:
            worker = HttpWorker(listed, lambda: self._set_down(worker))
            self.workers[listed.id] = worker
        if info or not known or known.listed is not listed:
            size = info.dp_size if info else listed.dp_size or 1
            fleet.expect([blank_heartbeat(listed, each) for each in range(size)], time.monotonic())
        if info:
            self.workers[listed.id].info, self.workers[listed.id].is_healthy = info, True

    def set_up(self, fleet: Fleet, worker: HttpWorker, model: FittedCostModel | None) -> None:
        for view in list(fleet.groups[worker.listed.id].ranks.values()):
            rank = EngineRank(worker, view.dp_rank, view.load, model, self.salts, self._receive)
            self.ranks[rank.address] = rank
        for rank in self.ranks_of(worker):
            rank.beat()

    def link(self, prefill: HttpWorker, decode: HttpWorker, link: Link) -> None:
        links = {str(source.address): link for source in self.ranks_of(prefill)}
        for rank in self.ranks_of(decode):
            rank.links = rank.links | links
            rank.beat()

    def _set_down(self, worker: HttpWorker) -> None:
        worker.is_healthy = False
        gone = [self.ranks.pop(rank.address) for rank in self.ranks_of(worker)]
        names = {str(rank.address) for rank in gone}
        for rank in self.ranks.values() if gone else ():
            rank.links = {name: link for name, link in rank.links.items() if name not in names}
        for rank in gone:
            self._on_hangup(rank.address)

    async def _obey_flush(self, worker: HttpWorker, call_id: int) -> None:
        try:
            await self._flush(worker)
            for rank in self.ranks_of(worker):
                rank.cache.clear()
                rank.report_cache(is_whole=True)
                rank.acks.append(call_id)
                rank.beat()
        finally:
            del self._flushing[worker, call_id]
