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
from functools import partial
from itertools import groupby

from bootstrap.transports.choices import FASTEST_FIRST
from bootstrap.transports.contract import Reader, Transport
from engine_core.batch import PAGE_TOKENS
from engine_core.config.cache_spec import page_bytes_per_token
from engine_core.distributed.sharding import Shard, part
from engine_core.kv_cache.kv_pool import KvPool
from wire_protocol.ranks import Link
from wire_protocol.request import Peer

log = logging.getLogger(__name__)

COPY_TRIES = 2
TIMED_PAGES, TIMED_BYTES = 64, 32 << 20  # a probe times this much, whichever is less


@dataclass(frozen=True, slots=True)
class _Slice:
    """Some of our heads in one cache group, which lie side by side in one shard of the peer."""

    group: int
    source_offset: int  # These three are in bytes, within a page.
    target_offset: int
    size: int


@dataclass(frozen=True, slots=True)
class _ShardRoute:
    slices: list[_Slice]
    page_bytes: int  # This is the peer's.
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
        fingerprint: str,
        probe_seed: bytes,
        transports: dict[str, Transport],
    ) -> None:
        self._pool = pool
        self._shard = shard
        self._fingerprint = fingerprint
        self._transports = transports
        self.endpoints = tuple((name, transport.endpoint) for name, transport in transports.items())
        self._write(
            pool.pages * pool.page_bytes, _probe_bytes(probe_seed, shard.tp_rank, pool.page_bytes)
        )
        self._landing = threading.Lock()
        self._routes: dict[str, list[_ShardRoute]] = {}
        self._connecting: defaultdict[str, threading.Lock] = defaultdict(threading.Lock)

    def probe(self, peer: Peer) -> Link:
        self.forget(peer.incarnation)
        try:
            return slowest(route.link for route in self._routes_to(peer))
        except OSError as error:
            return Link(None, str(error))

    def copy(self, peer: Peer, sources: list[int], targets: list[int], groups: list[int]) -> Link:
        """Pulls pages of those cache groups. The link's transport is None unless all arrived."""
        for _ in range(COPY_TRIES):
            routes = None
            try:
                routes = self._routes_to(peer)
                for route in routes:
                    self._read(route, sources, targets, groups)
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
            for shard, slices in self._slices(len(peer.endpoints)).items():
                routes.append(self._connect(peer, shard, slices))
                undo.callback(routes[-1].reader.close)
            undo.pop_all()
            self._routes[peer.incarnation] = routes
            return routes

    def _slices(self, shards: int) -> dict[int, list[_Slice]]:
        """Returns what to read from each shard of a peer that has that many."""
        slices = defaultdict(list)
        for index, group in enumerate(self._pool.groups):
            kv_heads = group.spec.kv_heads
            head_bytes = PAGE_TOKENS * group.bytes_per_token // kv_heads
            held = [part(kv_heads, shard, shards) for shard in range(shards)]
            ours = self._shard.of_rank(kv_heads)
            for shard, run in groupby(ours, partial(self._holder, held)):
                heads = [*run]
                places = heads[0] - held[shard].start, heads[0] - ours.start, len(heads)
                slices[shard].append(_Slice(index, *(head_bytes * each for each in places)))
        return slices

    def _holder(self, held: list[range], head: int) -> int:
        holders = [shard for shard, heads in enumerate(held) if head in heads]
        return holders[self._shard.tp_rank % len(holders)]

    def _connect(self, peer: Peer, shard: int, slices: list[_Slice]) -> _ShardRoute:
        problems = []
        endpoints = dict(peer.endpoints[shard])
        page_bytes = PAGE_TOKENS * page_bytes_per_token(self._pool.groups, len(peer.endpoints))
        expected = _probe_bytes(peer.probe_seed, shard, max(piece.size for piece in slices))
        for name, transport in self._transports.items():
            try:
                if name not in endpoints:
                    raise OSError("the peer does not offer it")
                with ExitStack() as undo:
                    reader = transport.connect(endpoints[name])
                    undo.callback(reader.close)
                    bandwidth = self._read_probe(reader, peer.probe_page * page_bytes, expected)
                    undo.pop_all()
            except OSError as error:
                problems.append(f"{name}: {error}")
                continue
            found = f"reading KV from {peer.address} by {name} at {bandwidth / 1e9:.1f} GB/s"
            if problems:
                log.warning("%s, as nothing faster works (%s)", found, "; ".join(problems))
            else:
                log.info(found)
            return _ShardRoute(slices, page_bytes, reader, Link(name, bandwidth=bandwidth))
        raise OSError("; ".join(problems))

    def _read_probe(self, reader: Reader, source: int, expected: bytes) -> float:
        """Checks that the peer's probe page arrives intact, and returns the bytes per second."""
        offset, size = (self._pool.pages + 1) * self._pool.page_bytes, len(expected)
        pages = max(1, min(TIMED_PAGES, TIMED_BYTES // size))
        sources, targets, came = [source] * pages, [offset] * pages, bytearray()
        with self._landing:
            self._write(offset, bytes(size))  # or an earlier probe could vouch for this one
            reader.read(sources, targets, size)  # it also sets up what the timed one needs
            self._pool.read([offset], size, came.extend)
            if came != expected:
                raise OSError("the bytes that came were not the peer's")
            started = time.perf_counter()
            reader.read(sources, targets, size)
            return pages * size / (time.perf_counter() - started)

    def _write(self, offset: int, data: bytes) -> None:
        def fill(view: memoryview) -> None:
            view[:] = data

        self._pool.write([offset], len(data), fill)

    def _read(
        self, route: _ShardRoute, sources: list[int], targets: list[int], groups: list[int]
    ) -> None:
        """Reads all the pieces of one size at once, and never a page's padding."""
        pieces: defaultdict[int, tuple[list[int], list[int]]] = defaultdict(lambda: ([], []))
        for piece in route.slices:
            theirs, ours = pieces[piece.size]
            own = [index for index, group in enumerate(groups) if group == piece.group]
            theirs += (sources[i] * route.page_bytes + piece.source_offset for i in own)
            ours += (targets[i] * self._pool.page_bytes + piece.target_offset for i in own)
        for size, (theirs, ours) in pieces.items():
            if theirs:
                route.reader.read(theirs, ours, size)


def _probe_bytes(seed: bytes, shard: int, size: int) -> bytes:
    return hashlib.shake_128(b"%d %b" % (shard, seed)).digest(size)
