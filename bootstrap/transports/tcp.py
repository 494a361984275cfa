"""TCP: the receiver lists pieces of pages, and the source sends them and then their checksum.

The kernel sends host memory without copying it, and fills it in place. GPU memory goes through
pinned buffers at each end, and over several connections, since each keeps a core busy.
"""

import contextlib
import os
import socket
import struct
import threading
from concurrent.futures import ThreadPoolExecutor
from multiprocessing import AuthenticationError
from multiprocessing.connection import Connection, answer_challenge, deliver_challenge

import xxhash

from bootstrap.transports.contract import check_inside
from engine_core.kv_cache.kv_pool import HostKvPool, KvPool
from wire_protocol.ranks import SILENCE_SECONDS
from wire_protocol.request import Address

GPU_CONNECTIONS = 4  # to each peer. A CPU's pool has one, as its cores are for the model
SHARE_BYTES = 4 << 20  # the least that is worth another connection's thread

_HEADER = struct.Struct("<II")  # how many pieces, and their size
_OFFSET = struct.Struct("<Q")
_MAX_PIECES = 1 << 20
_CHECKSUM_BYTES = 8
_ACCEPT_PAUSE_SECONDS = 0.1


class Tcp:
    def __init__(self, pool: KvPool, host: str, secret: bytes) -> None:
        self._pool = pool
        self._secret = secret
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        self._listener = socket.create_server((host, 0), family=family)
        self.endpoint = str(Address(host, self._listener.getsockname()[1]))
        self._closed = threading.Event()
        self._accepting = threading.Thread(target=self._accept, name="kv-listener", daemon=True)
        self._accepting.start()

    def connect(self, endpoint: str) -> "_Reader":
        host, _, port = endpoint.rpartition(":")
        address, links = (host.strip("[]"), int(port)), []
        with contextlib.ExitStack() as undo:
            for _ in range(1 if isinstance(self._pool, HostKvPool) else GPU_CONNECTIONS):
                links.append(undo.enter_context(socket.create_connection(address, SILENCE_SECONDS)))
                _authenticate(links[-1], self._secret, dialled=True)
            undo.pop_all()
        return _Reader(links, self._pool)

    def close(self) -> None:
        self._closed.set()
        with contextlib.suppress(OSError):
            self._listener.shutdown(socket.SHUT_RDWR)  # wakes `accept`
        self._listener.close()
        self._accepting.join()  # torch aborts if a thread frees the pool while Python is exiting

    def _accept(self) -> None:
        while not self._closed.is_set():
            try:
                link, _ = self._listener.accept()
                threading.Thread(target=self._serve, args=[link], daemon=True).start()
            except (OSError, RuntimeError):  # closed, or out of files or threads for now
                self._closed.wait(_ACCEPT_PAUSE_SECONDS)

    def _serve(self, link: socket.socket) -> None:
        with link, contextlib.suppress(OSError):
            _authenticate(link, self._secret, dialled=False)
            _set_timeout(link, socket.SO_RCVTIMEO, 0)  # a receiver may be idle for any time
            while True:
                count, size = _HEADER.unpack(_receive(link, _HEADER.size))
                if count > _MAX_PIECES or not 0 < size <= self._pool.page_bytes:
                    return
                listed = _OFFSET.iter_unpack(_receive(link, count * _OFFSET.size))
                self._send(link, [offset for (offset,) in listed], size)

    def _send(self, link: socket.socket, offsets: list[int], size: int) -> None:
        check_inside(offsets, size, self._pool.tensor.nbytes)
        file = self._pool.fd if isinstance(self._pool, HostKvPool) else None
        checksum, places = xxhash.xxh3_64(), iter(offsets)

        def send(view: memoryview) -> None:
            if file is None:
                link.sendall(view)
            else:  # a pool in a file shows one piece at a time
                _send_file(link, file, next(places), size)
            checksum.update(view)

        self._pool.read(offsets, size, send)
        link.sendall(checksum.digest())


class _Reader:
    def __init__(self, links: list[socket.socket], pool: KvPool) -> None:
        self._links = links
        self._pool = pool
        self._turn = threading.Lock()

    def read(self, sources: list[int], targets: list[int], size: int) -> None:
        count = min(len(self._links), len(sources), len(sources) * size // SHARE_BYTES)

        def fetch_share(index: int) -> None:
            self._fetch(self._links[index], sources[index::count], targets[index::count], size)

        with self._turn:
            try:
                if count <= 1:
                    self._fetch(self._links[0], sources, targets, size)
                    return
                # Leaving the block waits for every share, so none writes after `read` has raised.
                with ThreadPoolExecutor(count, "kv-read") as threads:
                    list(threads.map(fetch_share, range(count)))
            except OSError:
                self._hang_up()  # the next read would get the rest of this one's pages
                raise

    def close(self) -> None:
        for link in self._links:
            with contextlib.suppress(OSError):
                link.shutdown(socket.SHUT_RDWR)  # ends a read in progress
        with self._turn:
            self._hang_up()

    def _fetch(
        self, link: socket.socket, sources: list[int], targets: list[int], size: int
    ) -> None:
        checksum = xxhash.xxh3_64()

        def receive(view: memoryview) -> None:
            _receive_into(link, view)
            checksum.update(view)

        link.sendall(_HEADER.pack(len(sources), size) + b"".join(map(_OFFSET.pack, sources)))
        self._pool.write(targets, size, receive)
        if _receive(link, _CHECKSUM_BYTES) != checksum.digest():
            raise OSError("pages arrived with the wrong checksum")

    def _hang_up(self) -> None:
        for link in self._links:
            link.close()


def _authenticate(link: socket.socket, secret: bytes, dialled: bool) -> None:
    """Each side proves that it knows the secret, by the standard library's HMAC challenge."""
    link.setblocking(True)
    link.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    link.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    _set_timeout(link, socket.SO_RCVTIMEO, SILENCE_SECONDS)
    _set_timeout(link, socket.SO_SNDTIMEO, SILENCE_SECONDS)
    steps = [answer_challenge, deliver_challenge]
    with Connection(os.dup(link.fileno())) as connection:
        try:
            for step in steps if dialled else reversed(steps):
                step(connection, secret)
        except (AuthenticationError, EOFError, AssertionError) as error:
            raise OSError("the peer does not share the cluster secret") from error


def _set_timeout(link: socket.socket, option: int, seconds: float) -> None:
    # The kernel's timeouts, unlike Python's, also cover the challenge and work with MSG_WAITALL.
    link.setsockopt(socket.SOL_SOCKET, option, struct.pack("ll", int(seconds), 0))


def _send_file(link: socket.socket, file: int, offset: int, size: int) -> None:
    """Unlike `socket.sendfile`, this gives up when the kernel's timeout passes."""
    end = offset + size
    while offset < end:
        offset += os.sendfile(link.fileno(), file, offset, end - offset)


def _receive_into(link: socket.socket, target: memoryview) -> None:
    while target:
        received = link.recv_into(target, 0, socket.MSG_WAITALL)
        if not received:
            raise ConnectionResetError("the peer hung up")
        target = target[received:]


def _receive(link: socket.socket, size: int) -> bytearray:
    data = bytearray(size)
    _receive_into(link, memoryview(data))
    return data
