"""Runs a batch for an HTTP client, and answers with one JSON body or a stream of events."""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from aiohttp import HttpVersion11, web

from orchestrator.api.generation import Choice, Generation
from orchestrator.api.http import SERVICE, encode, error_body, json_response, respelled
from wire_protocol import limits
from wire_protocol.errors import RequestError
from wire_protocol.request import TokenizedGenerateReqInput

STREAM_HEADERS = {
    "Content-Type": "text/event-stream",
    "Cache-Control": "no-cache",
    "X-Accel-Buffering": "no",
}
DONE = b"data: [DONE]\n\n"


def event(body: Any) -> bytes:
    return b"data: %b\n\n" % encode(body)


class Reply(ABC):
    """A `Sink`. The handler's task wakes for the first event and the last; those between go from
    the pools' callback straight to the socket.
    """

    def __init__(self, http: web.Request, spelling: Mapping[str, str]) -> None:
        self.service = http.app[SERVICE]
        self.generations: list[Generation] = []
        self._http = http
        self._spelling = spelling
        self._streamed = False
        self._unfinished = 0
        self._error: RequestError | None = None
        self._unsent: list[bytes] = []
        self._socket: asyncio.Transport | None = None  # set once the headers have gone
        self._chunked = http.version >= HttpVersion11
        self._progress = asyncio.Event()

    @abstractmethod
    def whole(self) -> Any:
        """The body of an unstreamed reply, once every choice has ended."""

    @abstractmethod
    def events(self, generation: Generation, choice: Choice) -> bytes:
        """The events for what is new in a choice, if any."""

    def closing_events(self) -> bytes:
        return b""

    async def run(
        self, batch: Sequence[TokenizedGenerateReqInput], shown_markers: Collection[str] = ()
    ) -> web.StreamResponse:
        self._streamed = batch[0].stream
        self._unfinished = sum(request.sampling_params.n for request in batch)
        self.generations = self.service.start(batch, self, shown_markers)
        try:
            # Holding the headers until there is output lets an early failure have its own status.
            await self._progress.wait()
            if self._error and not self._unsent:
                raise self._error
            if self._streamed:
                return await self._stream()
            if any(request.return_logprob or request.return_hidden_states for request in batch):
                return json_response(await asyncio.to_thread(self.whole))
            return json_response(self.whole())
        finally:
            self._cancel()

    def on_output(self, generation: Generation, choice: Choice) -> None:
        if choice.ending:
            self._unfinished -= 1
        if self._streamed:
            data = self.events(generation, choice)
            if self._socket is None or not self._unfinished:
                self._unsent.append(data)
                self._progress.set()
            elif data:
                self._write(self._socket, data)
        elif not self._unfinished:
            self._progress.set()

    def on_error(self, error: RequestError) -> None:
        self._error = self._error or error
        self._cancel()
        self._progress.set()

    async def _stream(self) -> web.StreamResponse:
        response = web.StreamResponse(headers=STREAM_HEADERS)
        try:
            await response.prepare(self._http)
            if self._unfinished and not self._error and (socket := self._http.transport):
                self._socket = socket
                self._progress.clear()
                if first := self._take_unsent():
                    self._write(socket, first)
                await self._progress.wait()
            if self._error:
                last = event(error_body(respelled(self._error, self._spelling)))
            else:
                last = self.closing_events()
            await response.write_eof(self._take_unsent() + last + DONE)
        except ConnectionError:
            pass  # The client left just before aiohttp could cancel this task.
        return response

    def _take_unsent(self) -> bytes:
        data = b"".join(self._unsent)
        self._unsent.clear()
        return data

    def _write(self, socket: asyncio.Transport, data: bytes) -> None:
        if socket.is_closing() or socket.get_write_buffer_size() > limits.MAX_UNREAD_BYTES:
            self.on_error(RequestError("The client stopped reading.", status=408))
            socket.abort()
        else:
            socket.write(b"%x\r\n%b\r\n" % (len(data), data) if self._chunked else data)

    def _cancel(self) -> None:
        for generation in self.generations:
            generation.cancel()
