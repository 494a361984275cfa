"""Runs one turn, and streams it as `SendInferenceResponse` messages."""

import asyncio
import json
import time
import uuid
from collections.abc import Iterator
from typing import Any

from orchestrator.api.core.chat.events import (
    ChatEvent,
    ChatFinish,
    ReasoningDelta,
    TextDelta,
    ToolCallArguments,
    ToolCallStart,
)
from orchestrator.api.core.chat.tools import tool_call
from orchestrator.api.core.generation import Choice, Ending, Generation
from orchestrator.api.core.service import Service
from orchestrator.api.daisi.protocol import SCHEMA, THINKING, TOOLING, Revision
from orchestrator.api.daisi.request import Turn
from orchestrator.api.daisi.state import Exchange, Inference, Usage
from orchestrator.api.grpc.methods import Context
from orchestrator.text.messages import Message
from wire_protocol.errors import RequestError

_Response = SCHEMA.message("SendInferenceResponse")
_TEMPLATE_TOKENS = 2  # the fewest that a template puts around a question and its answer


def int32(value: float) -> int:
    return min(round(value), 2**31 - 1)


class DaisiReply:
    """A `Sink`. Text that arrives during a write waits in its choice, and joins the next one."""

    def __init__(
        self, service: Service, inference: Inference, turn: Turn, revision: Revision, format: int
    ) -> None:
        self._service = service
        self._inference = inference
        self._turn = turn
        self._text_type = revision.text_type
        self._request, self._format = turn.chat
        self._response = _Response(
            SessionId=inference.session.id,
            InferenceId=inference.id,
            Id=f"msg-{uuid.uuid4()}",
            AuthorRole="assistant",
            Format=format,
        )
        self._usage = Usage()
        self._content: list[str] = []
        self._open_calls: list[tuple[ToolCallStart, list[str]]] = []  # with their arguments
        self._calls: list[dict[str, Any]] = []
        self._error: RequestError | None = None
        self._progress = asyncio.Event()

    def on_output(self, generation: Generation, choice: Choice) -> None:
        self._progress.set()

    def on_error(self, error: RequestError) -> None:
        self._error = error
        self._progress.set()

    async def run(self, context: Context) -> None:
        started = time.monotonic()
        (generation,) = self._service.start([self._request], self, self._format.markers)
        (choice,) = generation.choices
        parser, ended = self._format.parser(choice), False
        try:
            while not ended:
                await self._progress.wait()
                self._progress.clear()
                if self._error:
                    raise self._error
                if choice.ending is Ending.ABORT:
                    raise RequestError("The request was aborted.", status=409)
                ended = choice.ending is not None
                self._usage.tokens = len(choice.tokens)
                self._usage.seconds = time.monotonic() - started
                for kind, content in self._parts(parser.feed(choice.take_text())):
                    await context.write(self._message(kind, content))
        except RequestError:
            self._usage.tokens = 0  # so that the client can send the same turn again
            raise
        finally:
            generation.cancel()
            self._record()

    def _parts(self, events: list[ChatEvent]) -> Iterator[tuple[int, str]]:
        """Yields the `Type` and `Content` of each message. Calls are sent whole, at the end."""
        text, finished_calls = "", []
        for event in events:
            if isinstance(event, TextDelta):
                self._content.append(event.text)
                text += event.text
            elif isinstance(event, ReasoningDelta):
                yield THINKING, event.text
            elif isinstance(event, ToolCallStart):
                self._open_calls.append((event, []))
            elif isinstance(event, ToolCallArguments):
                self._open_calls[event.index][1].append(event.text)
            else:
                text, finished_calls = text + self._closing_text(event), self._open_calls
        if text:
            yield self._text_type, text
        for start, arguments in finished_calls:
            yield TOOLING, json.dumps(self._complete(start, "".join(arguments)), ensure_ascii=False)

    def _closing_text(self, finish: ChatFinish) -> str:
        """Daisi's clients are shown what ended a reply, but it stays out of the history."""
        if isinstance(finish.matched, str):
            return finish.matched
        if finish.matched is None or self._request.sampling_params.skip_special_tokens:
            return ""
        return self._service.tokenizer.token_text(finish.matched)

    def _complete(self, start: ToolCallStart, arguments: str) -> dict[str, Any]:
        name = start.name
        try:
            function = {"name": name, "arguments": json.loads(arguments)}
        except (ValueError, RecursionError):
            problem = f"The call of {name} was cut short by MaxTokens, AntiPrompts or the context."
            raise RequestError(problem, status=409) from None
        self._calls.append(tool_call(start.id, name, arguments))
        return function

    def _message(self, kind: int, content: str) -> Any:
        response, usage = self._response, self._usage
        response.Type, response.Content = kind, content
        response.MessageTokenCount = usage.tokens
        response.SessionTokenCount = int32(self._inference.session.usage.tokens + usage.tokens)
        response.ComputeTimeMs = int32(usage.seconds * 1000)
        return response

    def _record(self) -> None:
        """Adds the turn to the history. A cancelled turn is kept as far as it was sent."""
        inference, usage = self._inference, self._usage
        if not usage.tokens:
            return
        usage.calls = len(self._calls)
        inference.last = usage
        inference.session.usage.add(usage)
        answer: Message = {"role": "assistant", "content": "".join(self._content)}
        if self._calls:
            answer["tool_calls"] = self._calls
        # Reasoning is not kept, so the answer counts as min(tokens generated, characters kept).
        kept = len(answer["content"]) + len(json.dumps(self._calls))
        tokens = self._turn.question_tokens + min(usage.tokens, kept) + _TEMPLATE_TOKENS
        exchange = Exchange(self._turn.question, answer, tokens)
        inference.remember(exchange, self._service.pools.context_length)
