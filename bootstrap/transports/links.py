"""Finds the fastest transport that really moves each peer's bytes, and copies pages through it."""

import hashlib
import logging
import os
import threading
from collections import defaultdict

from bootstrap.transports.contract import Pool, Reader, Transport, page_view
from bootstrap.transports.shm import SharedMemory
from bootstrap.transports.tcp import Tcp
from wire_protocol.errors import StartupError
from wire_protocol.ranks import Link
from wire_protocol.request import Peer

log = logging.getLogger(__name__)

COPY_TRIES = 2


class Links:
    """`probe`, `copy` and `forget` block, and may be called from several threads."""

    def __init__(self, pool: Pool, fingerprint: str, host: str, secret: bytes, choice: str) -> None:
        self._pool = pool
        self._fingerprint = fingerprint
        self._transports: dict[str, Transport] = {}  # fastest first
        if choice in ("auto", "shm"):
            self._transports["shm"] = SharedMemory(pool)
        if choice in ("auto", "tcp"):
            self._transports["tcp"] = Tcp(pool, host, secret)
        self.doors = tuple((name, t.door) for name, t in self._transports.items() if t.door)
        if not self.doors:
            raise StartupError(f"--transport {choice} is not available on this system")
        probe = page_view(pool, pool.pages)
        probe[:] = os.urandom(pool.page_bytes)
        self.probe_digest = hashlib.sha256(probe).digest()
        self._readers: dict[str, tuple[str, Reader]] = {}
        self._connecting: defaultdict[str, threading.Lock] = defaultdict(threading.Lock)

    def probe(self, peer: Peer) -> Link:
        self.forget(peer.incarnation)
        try:
            return Link(self._reader(peer)[0])
        except OSError as error:
            return Link(None, str(error))

    def copy(self, peer: Peer, sources: list[int], targets: list[int]) -> str | None:
        """Returns the transport that moved the pages, or None if they did not all arrive."""
        views = [page_view(self._pool, page) for page in targets]
        for _ in range(COPY_TRIES):
            try:
                name, reader = self._reader(peer)
                reader.read(sources, views)
            except OSError as error:
                log.warning("could not read KV from %s: %s", peer.address, error)
                self.forget(peer.incarnation)
                if isinstance(error, BlockingIOError | TimeoutError):
                    break  # the router can recover sooner than a silent peer will
            else:
                return name
        return None

    def forget(self, incarnation: str) -> None:
        self._connecting.pop(incarnation, None)
        if known := self._readers.pop(incarnation, None):
            known[1].close()

    def close(self) -> None:
        for incarnation in list(self._readers):
            self.forget(incarnation)
        for transport in self._transports.values():
            transport.close()

    def _reader(self, peer: Peer) -> tuple[str, Reader]:
        with self._connecting[peer.incarnation]:
            known = self._readers.get(peer.incarnation) or self._connect(peer)
            self._readers[peer.incarnation] = known
            return known

    def _connect(self, peer: Peer) -> tuple[str, Reader]:
        if peer.fingerprint != self._fingerprint:
            raise OSError("its model, page layout or protocol version differs from ours")
        problems = []
        for name, door in peer.doors:
            if transport := self._transports.get(name):
                try:
                    reader = transport.connect(door)
                    self._read_probe(reader, peer)
                except OSError as error:
                    problems.append(f"{name}: {error}")
                else:
                    return name, reader
        raise OSError("; ".join(problems) or "we have no transport in common")

    def _read_probe(self, reader: Reader, peer: Peer) -> None:
        page = memoryview(bytearray(self._pool.page_bytes))
        reader.read([peer.probe_page], [page])
        if hashlib.sha256(page).digest() != peer.probe_digest:
            reader.close()
            raise OSError("the bytes that came were not the peer's")
