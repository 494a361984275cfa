"""Tracks a process's HTTP connections, and closes idle ones before they crowd out others."""

import asyncio
import contextlib
import itertools
import logging
import resource
import socket
import ssl
from collections import OrderedDict
from collections.abc import AsyncIterator
from typing import Any

from aiohttp import web
from aiohttp.typedefs import Handler

from wire_protocol.config import limits

log = logging.getLogger(__name__)

RETRY_SECONDS = 0.05
ACCEPTS_IN_A_TURN = 64
# `read_body` inflates a body, once its key has been checked.
HANDLER_ARGS: dict[str, Any] = {"auto_decompress": False}


def most_connections() -> int:
    """Returns half of the limit on open files, as links to workers need the rest."""
    return resource.getrlimit(resource.RLIMIT_NOFILE)[0] // 2


async def accepted(listening: socket.socket) -> AsyncIterator[socket.socket]:
    """Yields new connections. uvloop's accept would wait a turn, which is long on a busy loop."""
    listening.setblocking(False)
    loop = asyncio.get_running_loop()
    for count in itertools.count(1):
        try:
            try:
                sock, _ = listening.accept()
            except BlockingIOError:
                sock, _ = await loop.sock_accept(listening)
        except OSError as error:
            log.warning("cannot accept a connection: %s", error)
            await asyncio.sleep(RETRY_SECONDS)
            continue
        yield sock
        if count % ACCEPTS_IN_A_TURN == 0:  # Streams go on, and dropped connections close.
            await asyncio.sleep(0)


class Connections:
    """The open connections of a server, whose application needs the `mark_busy` middleware."""

    def __init__(self, server: web.Server, tls: ssl.SSLContext | None) -> None:
        self.server = server
        self.open: set[_Connection] = set()
        self.idle: OrderedDict[_Connection, None] = OrderedDict()  # the longest idle first
        self._tls = tls
        self._most = most_connections()

    def new(self) -> "_Connection":
        """Makes a connection. At the limit it evicts the longest idle one, or else is closed."""
        if len(self.open) >= self._most and self.idle:
            next(iter(self.idle)).drop()
        connection = _Connection(self)
        if len(self.open) < self._most:
            self.open.add(connection)
            self.idle[connection] = None
        return connection

    def adopt(self, sock: socket.socket) -> None:
        """Serves an accepted socket. Unlike the loop's server, this can abort a TLS handshake."""
        self.new().open(sock, self._tls)

    def close_unused(self) -> None:
        """Closes the connections still in their handshake, which aiohttp's shutdown would miss."""
        for connection in [each for each in self.idle if not each.transport]:
            connection.drop()


class _Connection(web.RequestHandler):
    def __init__(self, pool: Connections) -> None:
        loop = asyncio.get_running_loop()
        super().__init__(
            pool.server,
            loop=loop,
            access_log=None,  # type: ignore[arg-type]
            keepalive_timeout=limits.KEEP_ALIVE_SECONDS,
            **HANDLER_ARGS,
        )
        self._pool = pool
        self._silence = loop.call_later(limits.REQUEST_SILENCE_SECONDS, self.drop)
        self._opening: asyncio.Task[None] | None = None

    def open(self, sock: socket.socket, tls: ssl.SSLContext | None) -> None:
        if self in self._pool.open:
            self._opening = asyncio.create_task(self._open(sock, tls))
        else:
            self._forget()
            sock.close()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        super().connection_made(transport)
        if self not in self._pool.open:
            self.drop()

    def begin_request(self) -> None:
        self._silence.cancel()
        self._pool.idle.pop(self, None)

    async def finish_response(self, *args: Any, **options: Any) -> Any:
        try:
            return await super().finish_response(*args, **options)
        finally:
            if self in self._pool.open:
                self._pool.idle[self] = None

    def drop(self) -> None:
        self._forget()
        if self.transport:
            self.transport.abort()
        elif self._opening:
            # A task that was cancelled before its first step would never close the socket.
            asyncio.get_running_loop().call_soon(self._opening.cancel)

    def connection_lost(self, exc: BaseException | None) -> None:
        self._forget()
        super().connection_lost(exc)

    async def _open(self, sock: socket.socket, tls: ssl.SSLContext | None) -> None:
        with contextlib.suppress(OSError):  # The client left, or does not speak TLS.
            await asyncio.get_running_loop().connect_accepted_socket(lambda: self, sock, ssl=tls)
        if not self.transport:
            self._forget()

    def _forget(self) -> None:
        self._silence.cancel()
        self._pool.open.discard(self)
        self._pool.idle.pop(self, None)


@web.middleware
async def mark_busy(request: web.Request, handler: Handler) -> web.StreamResponse:
    if isinstance(request.protocol, _Connection):
        request.protocol.begin_request()
    return await handler(request)
