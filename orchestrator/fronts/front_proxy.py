"""The hub's end of a channel, which submits a front's requests and sends back their output."""

import asyncio
import logging
from collections import deque
from typing import cast

import msgspec

from orchestrator.fronts.channel import (
    AbortRequests,
    Channel,
    Emitted,
    Errored,
    FrontAck,
    Ping,
    Prompted,
    Responded,
    Routed,
    Stop,
    Submit,
    ToHub,
)
from orchestrator.observability import request_ids
from orchestrator.router.contract import Route
from orchestrator.router.request_handle import RouterHandle
from orchestrator.router.router import Router
from wire_protocol.errors import RequestError
from wire_protocol.outputs import Finish, PromptReport, Token
from wire_protocol.request import TokenizedGenerateReqInput

log = logging.getLogger(__name__)

_decode_request = msgspec.msgpack.Decoder(TokenizedGenerateReqInput).decode


class FrontProxy:
    def __init__(self, router: Router, channel: Channel[ToHub]) -> None:
        self.channel = channel
        self.requests: dict[int, _FrontRequest] = {}
        self._router = router
        self._questions: deque[asyncio.Future[int | None]] = deque()
        self._has_front = True

    async def listen(self) -> None:
        """Returns once the front has gone, having freed all that it held."""
        try:
            async for batch in self.channel.batches():
                for message in batch:
                    self._receive(message)
        finally:
            self._has_front = False
            while self._questions:
                self._answer(None)
            for request in list(self.requests.values()):
                request.handle.fail(RequestError("its front process ended", status=500))

    async def ask(self, question: Ping | AbortRequests) -> int | None:
        """Sends a question, and returns the front's answer, or None if the front has gone."""
        if not self._has_front:
            return None
        answer = asyncio.Future[int | None]()
        self._questions.append(answer)
        self.channel.send(question)
        return await answer

    def _receive(self, message: ToHub) -> None:
        match message:
            case Submit():
                self._submit(message)
            case Stop() if request := self.requests.get(message.handle):
                request.stop(message.choice)
            case Responded():
                self._router.monitor.count_response(message.route, message.status)
            case FrontAck():
                self._answer(message.aborted)

    def _answer(self, answer: int | None) -> None:
        if not (question := self._questions.popleft()).cancelled():
            question.set_result(answer)

    def _submit(self, submit: Submit) -> None:
        request_ids.resume(submit.request_id, submit.traceparent)
        request = _FrontRequest(self, submit.handle)
        try:
            request.start(self._router, _decode_request(submit.request))
        except RequestError as error:
            request.on_error(error)
        except Exception:
            log.exception("request %s failed", request_ids.log_name())
            request.on_error(RequestError("The server failed. See its log.", status=500))


class _FrontRequest:
    """The router's `Listener` for one request that a front submitted."""

    handle: RouterHandle

    def __init__(self, proxy: FrontProxy, number: int) -> None:
        self._requests = proxy.requests
        self._send = proxy.channel.send
        self._number = number
        self._running: dict[int, Route | None] = {}  # each choice's route, as last sent

    def start(self, router: Router, request: TokenizedGenerateReqInput) -> None:
        self.handle = cast(RouterHandle, router.submit(request, self))
        self._requests[self._number] = self
        self._running = dict.fromkeys(range(request.sampling_params.n))
        for choice in self._running:
            self._tell_route(choice)

    def stop(self, choice: int | None) -> None:
        if choice is None:
            del self._requests[self._number]
            self.handle.cancel()
        elif choice in self._running:
            self._end(choice)
            self.handle.stop(choice)

    def on_prompt(self, report: PromptReport) -> None:
        self._send(Prompted(self._number, report))

    def on_token(self, choice: int, token: Token | None, finish: Finish | None) -> None:
        self._tell_route(choice)
        self._send(Emitted(self._number, choice, token, finish))
        if finish:
            self._end(choice)

    def on_error(self, error: RequestError) -> None:
        self._requests.pop(self._number, None)
        self._send(Errored(self._number, error.message, error.field, error.status))

    def _tell_route(self, choice: int) -> None:
        if (route := self.handle.route(choice)) is not self._running[choice]:
            self._running[choice] = route
            self._send(Routed(self._number, choice, route))

    def _end(self, choice: int) -> None:
        del self._running[choice]
        if not self._running:
            del self._requests[self._number]
