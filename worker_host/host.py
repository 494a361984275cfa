"""Runs one rank: an I/O thread that makes every decision, beside a thread that only computes."""

import asyncio
import logging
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
from engine_core.batch import PAGE_TOKENS, Batch, Sequence, SpanResult
from engine_core.cost_model import CostModel
from engine_core.model_config import ModelConfig
from engine_core.pages import PageTable
from wire_protocol.errors import RankError, RequestError, StartupError
from wire_protocol.mailbox import Mailbox
from wire_protocol.ranks import HEARTBEAT_SECONDS, RankSettings
from wire_protocol.request import Message, Peer
from worker_host.calibration import calibrate
from worker_host.core_lending import CoreLending
from worker_host.presence import Identity, Probe, Unlink
from worker_host.rank import Rank, Send
from worker_host.siblings import Siblings

if TYPE_CHECKING:
    from engine_core.runner import Runner
    from worker_host.shards import RankLinks, SocketCrew

log = logging.getLogger(__name__)

T = TypeVar("T")

COPY_THREADS = 8
COPIES_PER_PEER = 2  # at a time, so that a frozen peer cannot take every thread
ANSWER_SECONDS = 60.0  # for the router's first message, once the model has loaded
GROUP_STEP_SECONDS = 60.0  # on GPUs, where a collective inside a graph has no deadline of its own


def run_rank(settings: RankSettings, secret: bytes, stop: threading.Event) -> None:
    """Loads the model and serves until `stop` is set. After an error, end the process."""
    compute = ThreadPoolExecutor(1, "compute")
    with Siblings(settings, secret) as siblings:
        settings = siblings.own_settings
        if settings.cores and hasattr(os, "sched_setaffinity"):
            os.sched_setaffinity(0, settings.cores)
        # After pinning, so that their threads inherit the cores.
        from engine_core.runner import Runner
        from worker_host import shards

        threads = settings.threads or len(settings.cores) or 1
        engine = siblings.wait_for(compute.submit(shards.load_engine, settings))
        if settings.wiring.tp_rank:
            compute.submit(shards.follow, engine, settings, secret, threads).result()
            return
        crew = shards.SocketCrew(settings.wiring, engine.mesh.shard)
        runner = Runner(engine, threads, crew)
        cost_model = siblings.wait_for(compute.submit(_warm_up, runner, engine.config))
        links = shards.RankLinks(engine, settings, secret)

        async def serve() -> None:
            eos = engine.config.eos_token_ids
            host = RankHost(settings, secret, runner, compute, cost_model, eos, links, crew)
            await host.run(stop, siblings.check)

        uvloop.run(serve())
        compute.shutdown()  # not after an error, when it may be stuck in a collective


def _warm_up(runner: "Runner", config: ModelConfig) -> CostModel:
    runner.warm_up()
    pool = runner.pool
    limit = min(config.max_positions, pool.pages * PAGE_TOKENS)
    copy_page = partial(pool.copy_page, 0, pool.pages + 1)
    measure = partial(calibrate, runner.run, limit, runner.chunk_tokens, copy_page)
    if pool.tensor.is_cuda:
        measure()  # a shape's first step loads kernels, which can take many times the step
    return measure()


def run_isolated(runner: "Runner", batch: Batch) -> list[SpanResult]:
    """Runs a batch so that a request which breaks the step fails alone."""
    try:
        return runner.run(batch)
    except RankError:
        raise
    except Exception as error:
        if len(batch.spans) > 1:
            return [
                run_isolated(runner, Batch([span], [] if index else batch.copies))[0]
                for index, span in enumerate(batch.spans)
            ]
        if not batch.spans:
            raise
        log.exception("request %s broke a step", batch.spans[0].sequence.request.rid)
        message = f"the model failed on this request ({type(error).__name__})"
        return [SpanResult(error=RequestError(message, status=500))]


class RankHost:
    """Carries out a `Rank`'s actions with real sockets, transports and a runner."""

    def __init__(
        self,
        settings: RankSettings,
        secret: bytes,
        runner: "Runner",
        compute: ThreadPoolExecutor,
        cost_model: CostModel,
        eos: frozenset[int],
        links: "RankLinks",
        crew: "SocketCrew",
    ) -> None:
        self._runner = runner
        self._compute = compute
        self._loop = asyncio.get_running_loop()
        self._copiers = ThreadPoolExecutor(COPY_THREADS, "copy")
        self._turns = WeakValueDictionary[str, asyncio.Semaphore]()
        self._mailbox = Mailbox(settings.host, secret)
        self._links, self._crew, fingerprint = links, crew, links.fingerprint
        incarnation = secrets.token_hex(8)
        alone = settings.tp_size == settings.dp_size == 1
        self._step_limit = None if alone or settings.device == "cpu" else GROUP_STEP_SECONDS
        # Those that the compute thread now has. Processes that step together keep to their own.
        self._cores = settings.cores if alone else ()
        self._lending = CoreLending(incarnation, self._cores)
        me = Peer(
            incarnation=incarnation,
            address=self._mailbox.address,
            fingerprint=fingerprint,
            doors=self._links.doors,
            probe_page=runner.pool.pages,
            probe_seed=self._links.probe_seed,
            cores=self._cores,
            busy_flag=self._lending.flag_path,
        )
        identity = Identity(settings, me, os.getpid(), time.time())
        self._rank = Rank(identity, PageTable(runner.pool.pages, fingerprint), cost_model, eos)
        self._router = settings.router
        self._answer_due = time.monotonic() + ANSWER_SECONDS
        self._has_news = asyncio.Event()
        self._tasks = asyncio.TaskGroup()
        crew.listen(partial(self._loop.call_soon_threadsafe, self._has_news.set))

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
            self._lending.set_busy(batch is not None)
            self._act()
            if batch is None and self._crew.is_called:
                await self._computed(self._runner.serve_experts)
                continue
            if batch is None:
                self._has_news.clear()
                await self._has_news.wait()
                continue
            results = await self._computed(partial(self._step, batch, cores))
            self._rank.end_step(batch, results, time.monotonic())
            self._act()
            for span, result in zip(batch.spans, results, strict=True):
                if result.retry_after:
                    result.retry_after.add_done_callback(partial(self._resume, span.sequence))

    async def _computed(self, work: Callable[[], T]) -> T:
        async with asyncio.timeout(self._step_limit):
            return await self._loop.run_in_executor(self._compute, work)

    def _step(self, batch: Batch, cores: tuple[int, ...]) -> list[SpanResult]:
        if cores != self._cores:
            os.sched_setaffinity(0, cores)
            self._cores, self._runner.threads = cores, len(cores)
        return run_isolated(self._runner, batch)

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
                case Send():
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
                self._copiers, self._links.copy, copy.peer, copy.sources, copy.targets
            )
        self._rank.end_copy(copy, transport, time.monotonic())
        self._act()

    async def _probe(self, peer: Peer) -> None:
        self._rank.end_probe(peer, await asyncio.to_thread(self._links.probe, peer))
