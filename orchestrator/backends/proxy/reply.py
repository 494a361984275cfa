"""Makes one reply, streamed or not, from the answers to a request's parts."""

import asyncio
import time
from typing import Any

from aiohttp import web

from orchestrator.api.http.reply import DONE, STREAM_HEADERS, event
from orchestrator.api.http.responses import error_body, json_response
from orchestrator.backends.proxy.fan_out import GENERATE, Part, join, join_usage
from orchestrator.backends.proxy.shapes import count, details, numbered
from orchestrator.backends.proxy.upstream import Json, Refused
from orchestrator.observability.record import RequestRecord
from orchestrator.router.contract import Route
from wire_protocol.config import limits
from wire_protocol.errors import RequestError


class JoinedReply:
    """A stream's headers wait for its first event, so that an early failure has its own status."""

    def __init__(self, http: web.Request, parts: list[Part], record: RequestRecord) -> None:
        self.begun: set[Part] = set()  # The client has seen some of each of these.
        self._http = http
        self.record = record
        self._is_split = len(parts) > 1
        self._answers: dict[Part, Any] = dict.fromkeys(parts)
        self._usages: dict[Part, Json] = {}
        self._usage_event: Json | None = None
        self._id: Any = None
        self._stream = (
            web.StreamResponse(headers=STREAM_HEADERS) if parts[0].body.get("stream") else None
        )
        self._turn = asyncio.Lock()

    def on_prefilled(self, part: Part, answer: Any) -> None:
        if part.sample == 0:
            self.record.prompt_tokens += count(answer, "prompt_tokens")
            self.record.cached_tokens += count(answer, "cached_tokens")
        if self._stream is None:
            self._note_first_token()

    async def receive(self, part: Part, answer: Any, route: Route) -> None:
        for _, result in numbered(answer):
            if details(result).get("finish_reason"):
                details(result).setdefault("route", route)
        if self._stream is None:
            self._note_first_token()
            self._answers[part] = answer
            return
        times = self.record.token_times
        for index in (part.index(own) for own, _ in numbered(answer)):
            if index < len(times):  # An engine may know of batch forms that the router does not.
                times[index].append(time.monotonic())
        if not self._is_split or self._renumber(part, answer):
            self.begun.add(part)
            await self._write(event(answer))

    @property
    def untimed_tokens(self) -> int:
        """The number of tokens after the first in an unstreamed answer."""
        made = sum(
            count(answer, "completion_tokens") for answer in self._answers.values() if answer
        )
        return max(made - 1, 0)

    async def finish(self) -> web.StreamResponse:
        if self._stream is None:
            return json_response(join(self._http.path, self._answers))
        last = b""
        if self._usage_event:
            last = event(self._usage_event | {"usage": join_usage(self._usages)})
        await self._write(last + DONE)
        return self._stream

    async def fail(self, error: RequestError) -> web.StreamResponse:
        if self._stream is None or not self._stream.prepared:
            raise error
        await self._write(
            event(error.body if isinstance(error, Refused) else error_body(error)) + DONE
        )
        return self._stream

    def _note_first_token(self) -> None:
        if not (times := self.record.token_times[0]):
            times.append(time.monotonic())

    def _renumber(self, part: Part, answer: Json) -> bool:
        """Returns whether the event is to be sent now. Usage is summed, and sent last."""
        for own, result in numbered(answer):
            result["index"] = part.index(own)
        if self._http.path == GENERATE:
            return True
        answer["id"] = self._id = self._id or answer.get("id")
        if answer.get("choices") or not answer.get("usage"):
            return True
        self._usages[part], self._usage_event = answer["usage"], answer
        return False

    async def _write(self, data: bytes) -> None:
        assert self._stream is not None
        socket = self._http.transport
        if socket is None or socket.get_write_buffer_size() > limits.MAX_UNREAD_BYTES:
            if socket:
                socket.abort()
            raise ClientLeft
        try:
            async with self._turn:
                if not self._stream.prepared:
                    socket.set_write_buffer_limits(2 * limits.MAX_UNREAD_BYTES)  # No write waits.
                    await self._stream.prepare(self._http)
                await self._stream.write(data)
        except ConnectionError as error:
            raise ClientLeft from error


class ClientLeft(Exception):
    """The client hung up or stopped reading. aiohttp's error could be mistaken for a worker's."""
