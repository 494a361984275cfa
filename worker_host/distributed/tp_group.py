"""Both ends of the sockets between the processes that step together.

A rank's leader makes every decision. Its followers do each step and each copy that it orders, on
their own slices of the weights and the pool. No other process can reach these sockets.
"""

import os
import queue
import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from contextlib import suppress
from functools import partial
from multiprocessing.connection import Connection
from typing import Any

import msgspec
from msgspec.msgpack import Decoder, encode

from bootstrap.transports.choices import open_transports
from bootstrap.transports.links import Links, slowest
from engine_core.distributed.process_groups import COLLECTIVE_SECONDS
from engine_core.distributed.sharding import Shard
from engine_core.runner.engine import Engine, Step
from engine_core.runner.executor import TpGroup
from wire_protocol.ranks import PROTOCOL_VERSION, Link, RankSettings, TpSockets
from wire_protocol.request import Endpoints, Peer
from worker_host.distributed.tp_processes import LANES
from worker_host.loading import cache_groups


class _Probe(msgspec.Struct, tag=True):
    peer: Peer


class _Copy(msgspec.Struct, tag=True):
    peer: Peer
    sources: list[int]
    targets: list[int]
    groups: list[int]


class _Forget(msgspec.Struct, tag=True):
    incarnation: str


_Order = _Probe | _Copy | _Forget


class SocketTpGroup(TpGroup):
    def __init__(self, tp_sockets: TpSockets, shard: Shard) -> None:
        self._shard = shard
        self._followers = [Connection(fds[0]) for fds in tp_sockets.shards]
        self._ordered = self._ended = 0  # Both count steps.
        self._ranks = {rank: Connection(fd) for rank, fd in tp_sockets.ranks.items()}
        self._calls = {rank: queue.SimpleQueue[int]() for rank in self._ranks}
        self._on_call: Callable[[], object] = lambda: None
        for rank in self._ranks:
            threading.Thread(target=self._hear, args=[rank], name="calls", daemon=True).start()

    @property
    def is_called(self) -> bool:
        """Whether another rank has begun a step, which needs our experts."""
        return not all(calls.empty() for calls in self._calls.values())

    def listen(self, on_call: Callable[[], object]) -> None:
        self._on_call = on_call

    def agree(self, rows: int) -> list[int]:
        for connection in self._ranks.values():
            connection.send_bytes(encode(rows))
        brought = {self._shard.dp_rank: rows}
        for rank, calls in self._calls.items():
            try:
                brought[rank] = calls.get(timeout=COLLECTIVE_SECONDS)
            except queue.Empty:
                raise TimeoutError(f"rank {rank} did not join the step") from None
        return [brought[rank] for rank in sorted(brought)]

    def order(self, step: Step) -> None:
        if self._followers:
            message = encode(step)
            for follower in self._followers:
                follower.send_bytes(message)
            self._ordered += 1

    def mark(self) -> Callable[[], None]:
        return partial(self._wait_for, self._ordered)

    def _wait_for(self, steps: int) -> None:
        while self._ended < steps:
            for follower in self._followers:
                if not follower.poll(COLLECTIVE_SECONDS):
                    raise TimeoutError("a shard did not end the step")
                follower.recv_bytes()
            self._ended += 1

    def _hear(self, rank: int) -> None:
        decode = Decoder(int).decode
        with suppress(EOFError, OSError):  # The group is ending.
            while True:
                self._calls[rank].put(decode(self._ranks[rank].recv_bytes()))
                self._on_call()


class RankLinks:
    """`Links` for a whole rank: each call ends when every shard has done its part."""

    def __init__(self, engine: Engine, settings: RankSettings, secret: bytes) -> None:
        self.fingerprint = _fingerprint(engine, settings)
        self.probe_seed = os.urandom(16)
        self._own = _links(engine, settings, secret, self.probe_seed)
        self._lanes: queue.SimpleQueue[list[Connection]] = queue.SimpleQueue()
        lanes = [
            [Connection(fds[1 + i]) for fds in settings.tp_sockets.shards] for i in range(LANES)
        ]
        for follower in lanes[0]:
            follower.send_bytes(self.probe_seed)
        self.endpoints = (
            self._own.endpoints,
            *(_receive(follower, Endpoints) for follower in lanes[0]),
        )
        for lane in lanes:
            self._lanes.put(lane)

    def probe(self, peer: Peer) -> Link:
        return self._everywhere(_Probe(peer))

    def copy(
        self, peer: Peer, sources: list[int], targets: list[int], groups: list[int]
    ) -> str | None:
        """Returns the transport that moved the pages, or None if they did not all arrive."""
        return self._everywhere(_Copy(peer, sources, targets, groups)).transport

    def forget(self, incarnation: str) -> None:
        self._everywhere(_Forget(incarnation))

    def close(self) -> None:
        self._own.close()

    def _everywhere(self, order: _Order) -> Link:
        lane = self._lanes.get()
        try:
            for follower in lane:
                follower.send_bytes(encode(order))
            links = [_carry_out(self._own, order)]
            for follower in lane:
                # It may still be writing, so this must end the rank, and not just the copy.
                if not follower.poll(COLLECTIVE_SECONDS):
                    raise TimeoutError("a shard did not end a copy")
                links.append(_receive(follower, Link))
            return slowest(links)
        finally:
            self._lanes.put(lane)


def follow(engine: Engine, settings: RankSettings, secret: bytes, threads: int) -> None:
    """Runs a follower until its leader ends. Call it on the thread that made the engine."""
    ((steps, *lanes),) = ([Connection(fd) for fd in fds] for fds in settings.tp_sockets.shards)

    def serve_links() -> None:
        links = _links(engine, settings, secret, lanes[0].recv_bytes())
        lanes[0].send_bytes(encode(links.endpoints))
        servers = ThreadPoolExecutor(len(lanes), "copy")
        serving = [servers.submit(_serve_lane, links, lane) for lane in lanes]
        wait(serving, return_when=FIRST_COMPLETED).done.pop().result()

    serving = ThreadPoolExecutor(1, "links").submit(serve_links)
    follower = Follower(engine, steps, threads)
    with suppress(EOFError):  # The leader has ended.
        while not serving.done():
            if steps.poll(1):
                follower.follow_step()
        serving.result()


class Follower:
    """Launches each step as soon as it is ordered. Another thread says when each has ended."""

    def __init__(self, engine: Engine, steps: Connection, threads: int) -> None:
        self._engine, self._steps, self._threads = engine, steps, threads
        self._reporter = ThreadPoolExecutor(1, "step-ends", engine.pool.adopt_thread)
        self._reports: deque[Future[None]] = deque()

    def follow_step(self) -> None:
        self._engine.follow(_receive(self._steps, Step), self._threads)
        self._reports.append(self._reporter.submit(self._report, self._engine.ops.mark()))
        while self._reports and self._reports[0].done():
            self._reports.popleft().result()

    def _report(self, wait_for_device: Callable[[], None]) -> None:
        wait_for_device()
        self._steps.send_bytes(b"")


def _serve_lane(links: Links, lane: Connection) -> None:
    while True:
        lane.send_bytes(encode(_carry_out(links, _receive(lane, _Order))))


def _carry_out(links: Links, order: _Order) -> Link:
    match order:
        case _Probe():
            return links.probe(order.peer)
        case _Copy():
            return links.copy(order.peer, order.sources, order.targets, order.groups)
        case _Forget():
            links.forget(order.incarnation)
            return Link(None)


def _links(engine: Engine, settings: RankSettings, secret: bytes, probe_seed: bytes) -> Links:
    pool, shard = engine.pool, engine.process_groups.shard
    transports = open_transports(pool, settings.host, secret, settings.transport)
    return Links(pool, shard, _fingerprint(engine, settings), probe_seed, transports)


def _fingerprint(engine: Engine, settings: RankSettings) -> str:
    slides = len(cache_groups(engine, bool(settings.draft_model)).sliding)
    return f"{PROTOCOL_VERSION}:{slides}:{engine.fingerprint}"


def _receive(connection: Connection, kind: Any) -> Any:
    return msgspec.msgpack.decode(connection.recv_bytes(), type=kind)
