"""Finds the fastest transport that really moves each peer's bytes, and copies pages through it.

The peer may be split into more or fewer shards than our rank, so each of our KV heads is read from
whichever of its shards has it.
"""

import hashlib
import logging
import threading
import time
from collections import defaultdict
from collections.abc import Iterable
from contextlib import ExitStack
from dataclasses import dataclass
from itertools import groupby

from bootstrap.transports.choices import FASTEST_FIRST
from bootstrap.transports.contract import Reader, Transport
from engine_core.distributed.sharding import Shard, part
from engine_core.kv_cache.kv_pool import KvPool
from wire_protocol.ranks import Link
from wire_protocol.request import Peer

log = logging.getLogger(__name__)

COPY_TRIES = 2
TIMED_PAGES, TIMED_BYTES = 64, 32 << 20  # a probe times this much, whichever is less


@dataclass(frozen=True, slots=True)
class _Slice:
    """Some of our heads, which lie side by side in one shard of the peer."""

    shard: int
    heads: range
    held: range  # all the heads of that shard


@dataclass(frozen=True, slots=True)
class _ShardRoute:
    slice: _Slice
    reader: Reader
    link: Link


def slowest(links: Iterable[Link]) -> Link:
    """Returns the slowest link. A failed one counts as slower than any."""
    order = (None, *reversed(FASTEST_FIRST))
    return min(links, key=lambda link: (order.index(link.transport), link.bandwidth))


class Links:
    """One shard's links to its peers. `probe`, `copy` and `forget` block, and are thread-safe."""

    def __init__(
        self,
        pool: KvPool,
        shard: Shard,
        kv_heads: int,
        fingerprint: str,
        probe_seed: bytes,
        transports: dict[str, Transport],
    ) -> None:
        self._pool = pool
        self._shard = shard
        self._kv_heads = kv_heads
        self._heads = shard.of_rank(kv_heads)
        self._fingerprint = fingerprint
        self._transports = transports
        self.endpoints = tuple((name, transport.endpoint) for name, transport in transports.items())
        self._write(pool.pages * pool.page_bytes, self._probe_bytes(probe_seed, self._heads))
        self._landing = threading.Lock()
        self._routes: dict[str, list[_ShardRoute]] = {}
        self._connecting: defaultdict[str, threading.Lock] = defaultdict(threading.Lock)

    def probe(self, peer: Peer) -> Link:
        self.forget(peer.incarnation)
        try:
            return slowest(route.link for route in self._routes_to(peer))
        except OSError as error:
            return Link(None, str(error))

    def copy(self, peer: Peer, sources: list[int], targets: list[int]) -> Link:
        """Pulls pages, and returns the link used. Its transport is None unless all arrived."""
        for _ in range(COPY_TRIES):
            routes = None
            try:
                routes = self._routes_to(peer)
                for route in routes:
                    self._read(route.reader, route.slice, sources, targets)
            except OSError as error:
                log.warning("could not read KV from %s: %s", peer.address, error)
                if self._routes.get(peer.incarnation) is routes:  # not yet renewed by another copy
                    self.forget(peer.incarnation)
                if isinstance(error, BlockingIOError | TimeoutError):
                    break  # the router can recover sooner than a silent peer will
            else:
                return slowest(route.link for route in routes)
        return Link(None)

    def forget(self, incarnation: str) -> None:
        self._connecting.pop(incarnation, None)
        for route in self._routes.pop(incarnation, []):
            route.reader.close()

    def close(self) -> None:
        for incarnation in list(self._routes):
            self.forget(incarnation)
        for transport in self._transports.values():
            transport.close()

    def _routes_to(self, peer: Peer) -> list[_ShardRoute]:
        with self._connecting[peer.incarnation], ExitStack() as undo:
            if routes := self._routes.get(peer.incarnation, []):
                return routes
            if peer.fingerprint != self._fingerprint:
                raise OSError("its model, device or protocol version differs from ours")
            for piece in self._slices(len(peer.endpoints)):
                routes.append(self._connect(peer, piece))
                undo.callback(routes[-1].reader.close)
            undo.pop_all()
            self._routes[peer.incarnation] = routes
            return routes

    def _slices(self, shards: int) -> list[_Slice]:
        held = [part(self._kv_heads, shard, shards) for shard in range(shards)]

        def holder(head: int) -> int:
            holders = [shard for shard in range(shards) if head in held[shard]]
            return holders[self._shard.tp_rank % len(holders)]

        runs = [(shard, list(heads)) for shard, heads in groupby(self._heads, holder)]
        return [_Slice(shard, range(run[0], run[-1] + 1), held[shard]) for shard, run in runs]

    def _connect(self, peer: Peer, piece: _Slice) -> _ShardRoute:
        problems = []
        endpoints = dict(peer.endpoints[piece.shard])
        for name, transport in self._transports.items():
            try:
                if name not in endpoints:
                    raise OSError("the peer does not offer it")
                with ExitStack() as undo:
                    reader = transport.connect(endpoints[name])
                    undo.callback(reader.close)
                    bandwidth = self._read_probe(reader, peer, piece)
                    undo.pop_all()
            except OSError as error:
                problems.append(f"{name}: {error}")
                continue
            found = f"reading KV from {peer.address} by {name} at {bandwidth / 1e9:.1f} GB/s"
            if problems:
                log.warning("%s, as nothing faster works (%s)", found, "; ".join(problems))
            else:
                log.info(found)
            return _ShardRoute(piece, reader, Link(name, bandwidth=bandwidth))
        raise OSError("; ".join(problems))

    def _read_probe(self, reader: Reader, peer: Peer, piece: _Slice) -> float:
        """Checks that the peer's probe page arrives intact, and returns the bytes per second."""
        landing, expected = self._pool.pages + 1, self._probe_bytes(peer.probe_seed, piece.heads)
        offset, size = self._offset(landing, piece.heads, self._heads), len(expected)
        pages = max(1, min(TIMED_PAGES, TIMED_BYTES // size))
        sources, targets, came = [peer.probe_page] * pages, [landing] * pages, bytearray()
        with self._landing:
            self._write(offset, bytes(size))  # or an earlier probe could vouch for this one
            self._read(reader, piece, sources, targets)  # it also sets up what the timed one needs
            self._pool.read([offset], size, came.extend)
            if came != expected:
                raise OSError("the bytes that came were not the peer's")
            started = time.perf_counter()
            self._read(reader, piece, sources, targets)
            return pages * size / (time.perf_counter() - started)

    def _write(self, offset: int, data: bytes) -> None:
        def fill(view: memoryview) -> None:
            view[:] = data

        self._pool.write([offset], len(data), fill)

    def _read(self, reader: Reader, piece: _Slice, sources: list[int], targets: list[int]) -> None:
        reader.read(
            [self._offset(page, piece.heads, piece.held) for page in sources],
            [self._offset(page, piece.heads, self._heads) for page in targets],
            len(piece.heads) * self._pool.head_bytes,
        )

    def _offset(self, page: int, heads: range, held: range) -> int:
        return (page * len(held) + heads.start - held.start) * self._pool.head_bytes

    def _probe_bytes(self, seed: bytes, heads: range) -> bytes:
        streams = (hashlib.shake_128(b"%d %b" % (head, seed)) for head in heads)
        return b"".join(stream.digest(self._pool.head_bytes) for stream in streams)
