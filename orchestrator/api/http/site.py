"""Runs an HTTP application on a socket, in a command's process or in a front."""

import asyncio
import contextlib
import gc
import logging
import socket
import ssl
from collections.abc import AsyncIterator

from aiohttp import web
from aiohttp.http import HttpProcessingError

from orchestrator.api.http.connections import Connections, accepted, mark_busy
from orchestrator.api.http.listener import BACKLOG

FLUSH_SECONDS = 1.0  # for answers that are complete but not yet sent
YOUNG_OBJECTS = 100_000
FULL_COLLECTION_SECONDS = 60


@contextlib.asynccontextmanager
async def running(app: web.Application, tls: ssl.SSLContext | None) -> AsyncIterator[Connections]:
    app.middlewares.insert(0, mark_busy)
    runner = web.AppRunner(app, handler_cancellation=True, shutdown_timeout=FLUSH_SECONDS)
    await runner.setup()
    assert runner.server
    connections = Connections(runner.server, tls)
    try:
        yield connections
    finally:
        connections.close_unused()
        await runner.cleanup()


@contextlib.asynccontextmanager
async def serving(
    app: web.Application, sock: socket.socket, tls: ssl.SSLContext | None
) -> AsyncIterator[None]:
    """Serves `app`. The socket stays open afterwards, so that another application can use it."""
    async with running(app, tls) as connections:
        accepting = asyncio.create_task(_accept_for_ever(sock, connections, tls is not None))
        try:
            yield
        finally:
            accepting.cancel()
            await asyncio.wait([accepting])


async def _accept_for_ever(listening: socket.socket, connections: Connections, tls: bool) -> None:
    if tls:
        async for sock in accepted(listening):
            connections.adopt(sock)
    else:  # The loop's own server takes 0.2 ms less for each connection.
        loop = asyncio.get_running_loop()
        server = await loop.create_server(connections.new, sock=listening.dup(), backlog=BACKLOG)
        with contextlib.closing(server):
            await loop.create_future()


def set_up_logging() -> None:
    logging.basicConfig(format="%(asctime)s %(levelname)s %(name)s: %(message)s")
    logging.getLogger("aiohttp.server").addFilter(_quotes_no_request)


def settle_collector() -> None:
    """Runs the garbage collector by the clock, since only failed requests leave cycles.

    By default it would walk every open request after every few arrivals.
    """
    gc.freeze()  # so that no later collection walks all that was imported
    gc.set_threshold(YOUNG_OBJECTS)
    _collect_each_second(1)


def _collect_each_second(second: int) -> None:
    gc.collect(1 if second % FULL_COLLECTION_SECONDS else 2)
    asyncio.get_running_loop().call_later(1, _collect_each_second, second + 1)


def _quotes_no_request(record: logging.LogRecord) -> bool:
    """Drops the log line for malformed HTTP, whose quoted bytes may be a key or a prompt."""
    error = record.exc_info[1] if record.exc_info else None
    return not isinstance(error, HttpProcessingError | web.RequestPayloadError)
