"""A front's end of its channel: the hub's router, as the front's dialects see it."""

import itertools
import logging
from collections.abc import Callable

import msgspec

from orchestrator import tenants
from orchestrator.fronts.channel import (
    AbortRequests,
    Channel,
    ContextLength,
    Emitted,
    Errored,
    FrontAck,
    Ping,
    Prompted,
    Routed,
    Stop,
    Submit,
    ToFront,
    encode,
)
from orchestrator.observability import request_ids
from orchestrator.router.contract import Listener, RequestHandle, Route
from orchestrator.router.job import check_encodable
from wire_protocol.errors import RequestError
from wire_protocol.request import TokenizedGenerateReqInput

log = logging.getLogger(__name__)


def shutting_down() -> RequestError:
    return RequestError("the server is shutting down", status=503)


class _RemoteHandle:
    def __init__(self, number: int, choices: int, stop: Callable[[Stop], None]) -> None:
        self.running = set(range(choices))
        self.routes: dict[int, Route] = {}
        self._number = number
        self._stop = stop

    def stop(self, choice: int) -> None:
        if choice in self.running:
            self.running.remove(choice)
            self._stop(Stop(self._number, choice))

    def cancel(self) -> None:
        if self.running:
            self.running.clear()
            self._stop(Stop(self._number, None))

    def route(self, choice: int) -> Route:
        return self.routes.get(choice) or Route()


class RemotePools:
    """The part of `Pools` that generating needs. The hub's refusals go to `Listener.on_error`."""

    def __init__(self, channel: Channel[ToFront], context_length: int) -> None:
        self.context_length = context_length
        self._channel = channel
        self._handles: dict[int, tuple[_RemoteHandle, Listener]] = {}
        self._numbers = itertools.count()
        self._has_hub = True

    def check(self, request: TokenizedGenerateReqInput) -> None:
        check_encodable(request)

    def submit(self, request: TokenizedGenerateReqInput, listener: Listener) -> RequestHandle:
        if not self._has_hub:
            raise shutting_down()
        number, caller = next(self._numbers), request_ids.current()
        ids = (caller.request_id, caller.traceparent) if caller else (None, None)
        self._channel.send(Submit(number, msgspec.Raw(encode(request)), *ids))
        handle = _RemoteHandle(number, request.sampling_params.n, self._stop)
        self._handles[number] = handle, listener
        return handle

    async def listen(self, abort: Callable[[str | None], int]) -> None:
        """Returns once the hub has gone, having told every listener."""
        async for batch in self._channel.batches():
            for message in batch:
                try:
                    self._receive(message, abort)
                except Exception:
                    log.exception("a front could not handle an event")
        self._has_hub = False
        for number in list(self._handles):
            self._fail(number, shutting_down())

    def _receive(self, message: ToFront, abort: Callable[[str | None], int]) -> None:
        match message:
            case Emitted() if entry := self._handles.get(message.handle):
                (handle, listener), choice = entry, message.choice
                if choice in handle.running:
                    if message.finish:
                        handle.running.remove(choice)
                        self._forget_if_done(message.handle)
                    listener.on_token(choice, message.token, message.finish)
            case Routed() if entry := self._handles.get(message.handle):
                entry[0].routes[message.choice] = message.route
            case Prompted() if entry := self._handles.get(message.handle):
                entry[1].on_prompt(message.report)
            case Errored():
                error = RequestError(message.message, message.field, message.status)
                self._fail(message.handle, error)
            case ContextLength():
                self.context_length = message.tokens
            case AbortRequests():
                tenants.begin(message.tenant)
                self._channel.send(FrontAck(abort(message.rid)))
            case Ping():
                self._channel.send(FrontAck(0))

    def _stop(self, stop: Stop) -> None:
        self._channel.send(stop)
        self._forget_if_done(stop.handle)

    def _forget_if_done(self, number: int) -> None:
        handle, _ = self._handles[number]
        if not handle.running:
            del self._handles[number]

    def _fail(self, number: int, error: RequestError) -> None:
        if number in self._handles:
            handle, listener = self._handles.pop(number)
            handle.running.clear()
            listener.on_error(error)
