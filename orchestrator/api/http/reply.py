"""Runs a batch for an HTTP client, and answers with one JSON body or a stream of events."""

import asyncio
import logging
from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from aiohttp import HttpVersion11, web

from orchestrator.api.core.generation import Choice, Generation
from orchestrator.api.errors import respelled
from orchestrator.api.http.app_keys import SERVICE
from orchestrator.api.http.responses import encode, error_body, json_response
from orchestrator.observability import request_ids
from orchestrator.per_turn import PerTurn
from wire_protocol.config import limits
from wire_protocol.errors import RequestError
from wire_protocol.request import TokenizedGenerateReqInput

logger = logging.getLogger(__name__)

WRITES = web.AppKey[PerTurn["Reply"]]("writes")

STREAM_HEADERS = {
    "Content-Type": "text/event-stream",
    "Cache-Control": "no-cache",
    "X-Accel-Buffering": "no",
}
DONE = b"data: [DONE]\n\n"
# Once this much is unsent, further tokens wait in their choice, and later share one event.
MERGE_BYTES = 16 << 10

# A body with logprobs takes several times its size to build, so only one is built at a time.
_builder = ThreadPoolExecutor(1, "replies")


class _EventStream(web.StreamResponse):
    _send_headers_immediately = False  # They go in one packet with the first event.


def event(body: Any) -> bytes:
    return b"data: %b\n\n" % encode(body)


def write_all(replies: list["Reply"]) -> None:
    for reply in replies:
        reply.write()


class Reply(ABC):
    """A `Sink`. The handler's task writes the first event and the last, and paces a slow client.

    Other events go straight to the socket, in one write for each turn of the loop.
    """

    def __init__(self, http: web.Request, spelling: Mapping[str, str]) -> None:
        self.service = http.app[SERVICE]
        self.generations: list[Generation] = []
        self._http = http
        self._spelling = spelling
        self._streamed = False
        self._unfinished = 0
        self._error: RequestError | None = None
        self._unsent = b""
        self._held: dict[Choice, Generation] = {}  # These have output that is in no event yet.
        self._held_logprobs = 0
        self._socket: asyncio.Transport | None = None  # set while the handler's task sleeps
        self._write_soon = http.app[WRITES].add
        self._chunked = http.version >= HttpVersion11
        self._progress = asyncio.Event()

    @abstractmethod
    def whole(self) -> Any:
        """Returns the body of an unstreamed reply, once every choice has ended."""

    @abstractmethod
    def events(self, generation: Generation, choice: Choice) -> bytes:
        """Returns the encoded events for a choice's new output, if there are any."""

    def closing_events(self) -> bytes:
        """Returns the end of a stream that has succeeded."""
        return DONE

    def error_events(self, error: RequestError) -> bytes:
        """Returns the end of a stream that has failed since its first event."""
        return event(error_body(error)) + DONE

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
                loop = asyncio.get_running_loop()
                return await loop.run_in_executor(_builder, lambda: json_response(self.whole()))
            return json_response(self.whole())
        finally:
            self._cancel()
            self.generations = []  # This breaks a cycle, since they refer to this reply.

    def on_output(self, generation: Generation, choice: Choice) -> None:
        if choice.ending:
            self._unfinished -= 1
        if not self._streamed:
            if not self._unfinished:
                self._progress.set()
        elif len(self._unsent) > MERGE_BYTES:
            self._hold(generation, choice)
        else:
            earlier = self._unsent
            self._unsent += self.events(generation, choice)
            if self._socket is None or not self._unfinished:
                self._wake()
            elif not earlier:
                self._write_soon(self)

    def on_error(self, error: RequestError) -> None:
        self._error = self._error or error
        self._cancel()
        self._wake()

    def write(self) -> None:
        socket, data = self._socket, self._unsent
        if socket is None or not data:
            return
        if socket.is_closing() or self._http.protocol.writing_paused:
            self._wake()
        else:
            self._unsent = b""
            socket.write(b"%x\r\n%b\r\n" % (len(data), data) if self._chunked else data)

    async def _stream(self) -> web.StreamResponse:
        response = _EventStream(headers=STREAM_HEADERS)
        try:
            await response.prepare(self._http)
            while self._unfinished and not self._error:
                self._progress.clear()
                await response.write(self._take_unsent())
                await self._http.writer.drain()
                if not self._progress.is_set():
                    self._socket = self._http.transport
                    await self._progress.wait()
            unsent = self._take_unsent()
            if self._error:
                last = self.error_events(respelled(self._error, self._spelling))
            else:
                last = self.closing_events()
            await response.write_eof(unsent + last)
        except ConnectionError:
            pass  # The client left just before aiohttp could cancel this task.
        finally:
            self._socket = None
        return response

    def _wake(self) -> None:
        self._socket = None
        self._progress.set()

    def _hold(self, generation: Generation, choice: Choice) -> None:
        request = generation.request
        self._held[choice] = generation
        self._held_logprobs += request.top_logprobs_num + len(request.token_ids_logprob or ())
        self._wake()
        # Writing out more than this at once would stall every other stream.
        if self._held_logprobs > limits.MAX_UNREAD_LOGPROBS:
            self._held.clear()
            self.on_error(RequestError("The client reads too slowly.", status=408))

    def _take_unsent(self) -> bytes:
        parts, self._unsent = [self._unsent], b""
        held, self._held, self._held_logprobs = self._held, {}, 0
        try:
            parts += [self.events(generation, choice) for choice, generation in held.items()]
        except Exception:
            logger.exception("request %s could not be answered", request_ids.log_name())
            self.on_error(RequestError("The server could not write the reply.", status=500))
        return b"".join(parts)

    def _cancel(self) -> None:
        for generation in self.generations:
            generation.cancel()
