"""Runs one rank: an I/O thread that makes every decision, beside a thread that only computes."""

import asyncio
import math
import os
import secrets
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from typing import TYPE_CHECKING, Any, TypeVar
from weakref import WeakValueDictionary

import uvloop

from bootstrap.receiver import Copy
from decode_worker.speculation.drafting import Drafting
from engine_core.batch import Sequence
from engine_core.kv_cache.page_pool import PagePool
from wire_protocol.errors import StartupError
from wire_protocol.mailbox import Mailbox
from wire_protocol.ranks import HEARTBEAT_SECONDS, RankSettings
from wire_protocol.request import Message, Peer
from worker_host.core_lending import CoreLending
from worker_host.distributed.tp_processes import TpProcesses
from worker_host.heap import freeze_heap
from worker_host.heartbeat import Identity, Probe, Unlink
from worker_host.rank import Rank, SendMessage

if TYPE_CHECKING:
    from worker_host.distributed.tp_group import RankLinks, SocketTpGroup
    from worker_host.stepper import Stepper

T = TypeVar("T")

COPY_THREADS = 8
COPIES_PER_PEER = 2  # at a time, so that a frozen peer cannot take every thread
ANSWER_SECONDS = 60.0  # for the router's first message, once the model has loaded
GROUP_STEP_SECONDS = 60.0  # a limit for GPUs, where a collective in a graph has no deadline


def run_rank(settings: RankSettings, secret: bytes, stop: threading.Event) -> None:
    """Loads the model and serves until `stop` is set. After an error, end the process."""
    began, compute = time.monotonic(), ThreadPoolExecutor(1, "compute")
    leader_pid = os.getppid() if settings.tp_sockets.rendezvous else os.getpid()
    with TpProcesses(settings, secret) as processes:
        settings = processes.own_settings
        if settings.cores and hasattr(os, "sched_setaffinity"):
            os.sched_setaffinity(0, settings.cores)
        # These are imported after pinning, so that their threads inherit the cores.
        from worker_host.distributed import tp_group
        from worker_host.loading import load_engine
        from worker_host.stepper import Stepper

        threads = settings.threads or len(settings.cores) or 1
        engine = processes.wait_for(compute.submit(load_engine, settings))
        if settings.tp_sockets.tp_rank:
            freeze_heap()
            compute.submit(tp_group.follow, engine, settings, secret, threads).result()
            return
        group = tp_group.SocketTpGroup(settings.tp_sockets, engine.process_groups.shard)
        stepper = processes.wait_for(compute.submit(Stepper, engine, group, settings, threads))
        links = tp_group.RankLinks(engine, settings, secret)

        async def serve() -> None:
            host = RankHost(settings, secret, stepper, compute, links, group, began, leader_pid)
            freeze_heap()
            await host.run(stop, processes.check)

        uvloop.run(serve())
        compute.shutdown()  # not after an error, when it may be stuck in a collective


class RankHost:
    """Carries out a `Rank`'s actions with real sockets, transports and a runner."""

    def __init__(
        self,
        settings: RankSettings,
        secret: bytes,
        stepper: "Stepper",
        compute: ThreadPoolExecutor,
        links: "RankLinks",
        tp_group: "SocketTpGroup",
        began: float,
        leader_pid: int,
    ) -> None:
        self._stepper = stepper
        self._compute = compute
        self._loop = asyncio.get_running_loop()
        self._copiers = ThreadPoolExecutor(COPY_THREADS, "copy")
        self._turns = WeakValueDictionary[str, asyncio.Semaphore]()
        self._mailbox = Mailbox(settings.host, secret)
        self._links, self._tp_group, fingerprint = links, tp_group, links.fingerprint
        incarnation = secrets.token_hex(8)
        alone = settings.tp_size == settings.dp_size == 1
        self._step_limit = None if alone or settings.device == "cpu" else GROUP_STEP_SECONDS
        cores = settings.cores if alone else ()  # processes that step together keep to their own
        self._lending = CoreLending(incarnation, cores)
        pages = PagePool(stepper.runner.pool.pages, fingerprint, groups=stepper.cache_groups)
        me = Peer(
            incarnation=incarnation,
            address=self._mailbox.address,
            fingerprint=fingerprint,
            endpoints=self._links.endpoints,
            probe_page=pages.total,
            probe_seed=self._links.probe_seed,
            cores=cores,
            busy_flag=self._lending.flag_path,
        )
        load_seconds = time.monotonic() - began
        identity = Identity(settings, me, os.getpid(), time.time(), load_seconds, leader_pid)
        drafting = Drafting(pages, stepper.draft_tokens, stepper.draft_costs)
        self._rank = Rank(
            identity, pages, stepper.cost_model, stepper.eos, drafting, stepper.step_tokens
        )
        self._router = settings.router
        self._answer_due = time.monotonic() + ANSWER_SECONDS
        self._has_news = asyncio.Event()
        self._tasks = asyncio.TaskGroup()
        tp_group.listen(partial(self._loop.call_soon_threadsafe, self._has_news.set))

    async def run(self, stop: threading.Event, check: Callable[[], None]) -> None:
        try:
            async with self._tasks:
                loops = [
                    self._tasks.create_task(self._mailbox.deliver(self._receive)),
                    self._tasks.create_task(self._step_for_ever()),
                ]
                while not stop.is_set() and time.monotonic() < self._answer_due:
                    check()
                    self._rank.tick(time.monotonic())
                    self._act()
                    self._mailbox.close_idle()
                    await asyncio.sleep(HEARTBEAT_SECONDS)
                for task in loops:
                    task.cancel()
        finally:
            self._links.close()
            self._copiers.shutdown()
            self._mailbox.close()
        if not stop.is_set():
            raise StartupError(
                f"The router at {self._router} has not answered it at {self._mailbox.address}. "
                "Check that each can reach the other, and that both run one version of Twinpool."
            )

    async def _step_for_ever(self) -> None:
        while True:
            cores = self._lending.cores_for_step()
            width = len(cores) / len(self._lending.own) if cores else 1.0
            batch = self._rank.begin_step(time.monotonic(), width)
            is_idle = not self._rank.is_stepping
            self._lending.set_busy(not is_idle)
            self._act()
            if is_idle and self._tp_group.is_called:
                await self._computed(self._stepper.runner.serve_experts)
                continue
            if is_idle:
                self._has_news.clear()
                await self._has_news.wait()
                continue
            if not (ended := await self._computed(partial(self._stepper.run, batch, cores))):
                continue
            batch, results = ended
            self._rank.end_step(batch, results, time.monotonic())
            self._act()
            for span, result in zip(batch.spans, results, strict=True):
                if result.retry_after:
                    result.retry_after.add_done_callback(partial(self._resume, span.sequence))

    async def _computed(self, work: Callable[[], T]) -> T:
        async with asyncio.timeout(self._step_limit):
            return await self._loop.run_in_executor(self._compute, work)

    def _resume(self, sequence: Sequence, _: Future[Any]) -> None:
        sequence.paused = False
        self._loop.call_soon_threadsafe(self._has_news.set)

    def _receive(self, message: Message) -> None:
        self._answer_due = math.inf
        self._rank.receive(message, time.monotonic())
        self._act()

    def _act(self) -> None:
        for action in self._rank.take_actions(time.monotonic()):
            match action:
                case SendMessage():
                    self._mailbox.send(action.to, action.message)
                case Copy():
                    self._tasks.create_task(self._copy(action))
                case Probe():
                    self._lending.meet(action.peer)
                    self._tasks.create_task(self._probe(action.peer))
                case Unlink():
                    self._lending.forget(action.incarnation)
                    self._copiers.submit(self._links.forget, action.incarnation)
        self._has_news.set()

    async def _copy(self, copy: Copy) -> None:
        turn = self._turns.setdefault(copy.peer.incarnation, asyncio.Semaphore(COPIES_PER_PEER))
        async with turn:
            transport = await self._loop.run_in_executor(
                self._copiers, self._links.copy, copy.peer, copy.sources, copy.targets, copy.groups
            )
        self._rank.end_copy(copy, transport, time.monotonic())
        self._act()

    async def _probe(self, peer: Peer) -> None:
        self._rank.end_probe(peer, await asyncio.to_thread(self._links.probe, peer))
