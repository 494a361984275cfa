"""The messages between a front and the hub, and the socket pair that carries them.

Only those two hold the pair, so it needs no secret. It loses nothing, and closes when either dies.
"""

import asyncio
import socket
from collections.abc import AsyncIterator
from typing import Any, Generic, Self, TypeVar

import msgspec

from orchestrator.api.http.access import Access
from orchestrator.per_turn import PerTurn
from orchestrator.router.contract import Route
from orchestrator.tenants import Tenant
from wire_protocol.outputs import Finish, PromptReport, Token
from wire_protocol.request import Message

_LENGTH_BYTES = 8
_READ_AHEAD_BYTES = 1 << 20


class FrontSetup(msgspec.Struct, kw_only=True):
    """A front's settings. They go on its standard input, as a command line would show the keys."""

    channel: int  # this and the next are inherited sockets
    fd_socket: int
    pem: bytes | None  # the certificate chain and its key
    access: Access
    hub_url: str
    hub_key: str
    folder: str
    hf_overrides: dict[str, Any] | None
    chat_template: str | None  # the text, as the file may have changed since the start
    model_names: tuple[str, ...]
    image_hosts: tuple[str, ...]
    context_length: int


class Submit(Message):
    handle: int
    request: msgspec.Raw  # It is decoded separately, so that a bad request fails alone.
    request_id: str | None
    traceparent: str | None


class Stop(Message):
    handle: int
    choice: int | None  # None cancels the handle


class Responded(Message):
    route: str
    status: int


class FrontAck(Message):
    """The answer to the oldest `Ping` or `AbortRequests` that is still unanswered."""

    aborted: int


class Prompted(Message):
    handle: int
    report: PromptReport


class Routed(Message):
    handle: int
    choice: int
    route: Route


class Emitted(Message, gc=False):
    handle: int
    choice: int
    token: Token | None
    finish: Finish | None


class Errored(Message):
    handle: int
    message: str
    field: str | None
    status: int


class ContextLength(Message):
    tokens: int


class Ping(Message):
    pass


class AbortRequests(Message):
    rid: str | None
    tenant: Tenant


ToHub = Submit | Stop | Responded | FrontAck
ToFront = Prompted | Routed | Emitted | Errored | ContextLength | Ping | AbortRequests

Incoming = TypeVar("Incoming")

encode = msgspec.msgpack.Encoder().encode


class Channel(Generic[Incoming]):
    """All that is sent in one turn of the loop, such as a step's tokens, goes in one write."""

    def __init__(
        self,
        reader: asyncio.StreamReader,
        writer: asyncio.StreamWriter,
        decoder: msgspec.msgpack.Decoder[list[Incoming]],
    ) -> None:
        self._reader = reader
        self._writer = writer
        self._decode = decoder.decode
        self._unsent = PerTurn(self._write)
        self._is_open = True
        self.send = self._unsent.add

    @classmethod
    async def over(
        cls, sock: socket.socket, decoder: msgspec.msgpack.Decoder[list[Incoming]]
    ) -> Self:
        return cls(*await asyncio.open_unix_connection(sock=sock, limit=_READ_AHEAD_BYTES), decoder)

    async def batches(self) -> AsyncIterator[list[Incoming]]:
        """Yields each write's messages, until the other side has finished or died."""
        while True:
            try:
                length = int.from_bytes(await self._reader.readexactly(_LENGTH_BYTES))
                frame = await self._reader.readexactly(length)
            except (asyncio.IncompleteReadError, ConnectionError):
                return
            yield self._decode(frame)

    def finish(self) -> None:
        """Sends what is pending, and then the end of the stream."""
        self._unsent.flush()
        self._is_open = False
        if not self._writer.is_closing():
            self._writer.write_eof()

    def close(self) -> None:
        self._writer.transport.abort()

    def _write(self, batch: list[Message]) -> None:
        if self._is_open and not self._writer.is_closing():
            frame = encode(batch)
            self._writer.writelines((len(frame).to_bytes(_LENGTH_BYTES), frame))
