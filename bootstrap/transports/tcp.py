"""TCP: the reader lists pieces of pages, and the source sends each with a checksum.

The kernel sends host memory without copying it, and fills it in place. A GPU's goes through a
pinned buffer at each end.
"""

import contextlib
import os
import socket
import struct
import threading
from multiprocessing import AuthenticationError
from multiprocessing.connection import Connection, answer_challenge, deliver_challenge

import xxhash

from bootstrap.transports.contract import check_inside
from engine_core.kv_pool import HostKvPool, KvPool, Window
from wire_protocol.ranks import SILENCE_SECONDS
from wire_protocol.request import Address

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
        self.door = str(Address(host, self._listener.getsockname()[1]))
        self._closed = threading.Event()
        self._accepting = threading.Thread(target=self._accept, name="kv-listener", daemon=True)
        self._accepting.start()

    def connect(self, door: str) -> "_Reader":
        host, _, port = door.rpartition(":")
        link = socket.create_connection((host.strip("[]"), int(port)), SILENCE_SECONDS)
        try:
            _authenticate(link, self._secret, dialled=True)
        except OSError:
            link.close()
            raise
        return _Reader(link, self._pool.window())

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
            _set_timeout(link, socket.SO_RCVTIMEO, 0)  # a reader may be idle for any time
            window = self._pool.window()
            file = self._pool.fd if isinstance(self._pool, HostKvPool) else None
            while True:
                count, size = _HEADER.unpack(_receive(link, _HEADER.size))
                if count > _MAX_PIECES or size > self._pool.page_bytes:
                    return
                for (offset,) in _OFFSET.iter_unpack(_receive(link, count * _OFFSET.size)):
                    check_inside([offset], size, self._pool.tensor.nbytes)
                    view = window.read(offset, size)
                    if file is None:
                        link.sendall(view)
                    else:
                        _send_file(link, file, offset, size)
                    link.sendall(xxhash.xxh3_64_digest(view))


class _Reader:
    def __init__(self, link: socket.socket, window: Window) -> None:
        self._window = window
        self._link = link
        self._turn = threading.Lock()

    def read(self, sources: list[int], targets: list[int], size: int) -> None:
        with self._turn:
            try:
                offsets = b"".join(map(_OFFSET.pack, sources))
                self._link.sendall(_HEADER.pack(len(sources), size) + offsets)
                for target in targets:
                    with self._window.write(target, size) as view:
                        _receive_into(self._link, view)
                        if _receive(self._link, _CHECKSUM_BYTES) != xxhash.xxh3_64_digest(view):
                            raise OSError("a page arrived with the wrong checksum")
            except OSError:
                self._link.close()  # the next read would get the rest of this one's pages
                raise

    def close(self) -> None:
        with contextlib.suppress(OSError):
            self._link.shutdown(socket.SHUT_RDWR)  # ends a read in progress
        with self._turn:
            self._link.close()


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
