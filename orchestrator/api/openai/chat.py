"""Serves `/v1/chat/completions`, and translates chat events to its messages and chunks."""

from typing import Any

from aiohttp import web

from orchestrator.api.core.chat.events import (
    ChatEvent,
    ChatFinish,
    ReasoningDelta,
    TextDelta,
    ToolCallArguments,
    ToolCallStart,
)
from orchestrator.api.core.chat.parser import ChatParser, ReplyFormat
from orchestrator.api.core.chat.prepare import prepare_chat
from orchestrator.api.core.fields import Fields
from orchestrator.api.core.generation import Choice, Generation
from orchestrator.api.errors import invalid, spelled_as
from orchestrator.api.http.app_keys import SERVICE
from orchestrator.api.http.body import read_fields
from orchestrator.api.openai.conversation import read_chat
from orchestrator.api.openai.options import HARMLESS, NEUTRAL, OpenAIOptions, read_options
from orchestrator.api.openai.reply import Cursor, OpenAIReply, finite

routes = web.RouteTableDef()

_NEUTRAL = NEUTRAL | {
    "stream_reasoning": True,
    "include_reasoning": True,
    "echo": False,
    "modalities": ["text"],
    "verbosity": "medium",
}


@routes.post("/v1/chat/completions")
async def chat_completions(http: web.Request) -> web.StreamResponse:
    service, body = http.app[SERVICE], await read_fields(http)
    options = read_options(body, http, "chatcmpl")
    _read_logprobs(body, options)
    chat = await read_chat(http, body, body.take("parallel_tool_calls", bool, True))
    chat.base, chat.spelling = options.request, options.spelling
    chat.separate_reasoning = body.take("separate_reasoning", bool, True)
    body.finish(HARMLESS, _NEUTRAL)

    request, format = await prepare_chat(service, chat)
    with spelled_as(chat.spelling):
        return await ChatReply(http, options, format).run([request], format.markers)


def _read_logprobs(body: Fields, options: OpenAIOptions) -> None:
    wanted, count = body.take("logprobs", bool, False), body.take("top_logprobs", int, 0)
    if count and not wanted:
        raise invalid("top_logprobs", "needs logprobs to be true")
    options.ask_for_logprobs(count if wanted else None, "top_logprobs")


def _delta(events: list[ChatEvent]) -> dict[str, Any]:
    """Merges the events of one `feed`, which has at most one piece of each text and call."""
    delta: dict[str, Any] = {}
    for event in events:
        if isinstance(event, TextDelta):
            delta["content"] = event.text
        elif isinstance(event, ReasoningDelta):
            delta["reasoning_content"] = event.text
        elif isinstance(event, ToolCallStart):
            function = {"name": event.name, "arguments": ""}
            call = {"index": event.index, "id": event.id, "type": "function", "function": function}
            delta.setdefault("tool_calls", []).append(call)
        elif isinstance(event, ToolCallArguments):
            calls = delta.setdefault("tool_calls", [{"index": event.index, "function": {}}])
            calls[-1]["function"]["arguments"] = event.text
    return delta


class ChatReply(OpenAIReply):
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def __init__(self, http: web.Request, options: OpenAIOptions, format: ReplyFormat) -> None:
        super().__init__(http, options)
        self._format = format
        self._parsers: dict[int, ChatParser] = {}

    def whole(self) -> Any:
        return super().whole() | self.prompt_logprobs(self.generations[0])

    def plain_keys(self, choice: Choice, text: str) -> dict[str, Any] | None:
        return {"delta": {"content": text}} if self._parsers[choice.index].is_plain else None

    def describe(
        self, generation: Generation, choice: Choice, cursor: Cursor, text: str
    ) -> dict[str, Any] | None:
        parser = self._parsers.get(choice.index)
        if parser is None:
            parser = self._parsers[choice.index] = self._format.parser(choice)
        events = parser.feed(text)
        delta = _delta(events)
        keys: dict[str, Any] = {}
        if not generation.request.stream:
            for call in (calls := delta.get("tool_calls", ())):
                del call["index"]
            keys["message"] = {"role": "assistant", "content": None if calls else ""} | delta
        elif not cursor.started:
            keys["delta"] = {"role": "assistant", "content": ""} | delta
        elif events:
            keys["delta"] = delta
        else:
            return None
        if events and isinstance(last := events[-1], ChatFinish) and last.awaits_tools:
            keys["finish_reason"] = "tool_calls"
        if self.options.logprobs is not None:
            keys["logprobs"] = self._logprobs(generation, choice, cursor)
        return keys

    def _logprobs(self, generation: Generation, choice: Choice, cursor: Cursor) -> dict[str, Any]:
        tokens = choice.tokens[self.take_logprob_span(choice, cursor)]
        if isinstance(choice.matched, int) and not generation.request.sampling_params.no_stop_trim:
            tokens.pop()
        content = [
            self._logprob(token.id, token.logprob)
            | {"top_logprobs": [self._logprob(*other) for other in self.best(token)]}
            for token in tokens
        ]
        return {"content": content, "refusal": None}

    def _logprob(self, token_id: int, logprob: float | None) -> dict[str, Any]:
        tokenizer = self.service.tokenizer
        return {
            "token": tokenizer.token_text(token_id),
            "logprob": finite(logprob),
            "bytes": list(tokenizer.token_bytes(token_id)),
        }
