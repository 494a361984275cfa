"""`/v1/chat/completions`."""

from collections import defaultdict
from collections.abc import Callable
from typing import Any

import msgspec
from aiohttp import web

from engine_core.sampling.notations import bounded_schema
from orchestrator.api.fields import Fields
from orchestrator.api.generation import Choice, Ending, Generation
from orchestrator.api.http import SERVICE, read_fields, spelled_as
from orchestrator.api.openai.conversation import ChatPrompt, read_prompt
from orchestrator.api.openai.message import MessageParser
from orchestrator.api.openai.options import HARMLESS, NEUTRAL, Options, read_options
from orchestrator.api.openai.reply import Cursor, OpenAIReply, finite
from orchestrator.api.service import Service
from orchestrator.api.validation import invalid
from orchestrator.text.reasoning import ReasoningParser
from orchestrator.text.tool_grammar import ToolGrammar
from orchestrator.text.tool_parser import ToolCallParser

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
    options.spelling |= {"input_ids": "messages", "top_logprobs_num": "top_logprobs"}
    _read_logprobs(body, options)
    # A named function is called once, as at OpenAI.
    is_named = isinstance(body.peek("tool_choice"), dict)
    parallel = body.take("parallel_tool_calls", bool, True) and not is_named
    splits_reasoning = body.take("separate_reasoning", bool, True)
    add_special_tokens = body.take("add_special_tokens", bool, False)
    prompt = await read_prompt(body, service.chat)
    body.finish(HARMLESS, _NEUTRAL)

    if prompt.callable_tools:
        _constrain_calls(service, options, prompt, parallel)
    tags, tool_format = service.chat.thinking_tags, service.chat.tool_format
    is_thinking = service.begins_thinking(prompt.text, options.request.sampling_params)
    options.request.input_text = prompt.text
    names = {tool.name for tool in prompt.callable_tools}

    def new_parser() -> MessageParser:
        return MessageParser(
            ReasoningParser(tags, is_thinking) if splits_reasoning else None,
            ToolCallParser(tool_format, names, parallel) if names else None,
            tool_format.new_id,
        )

    with spelled_as(options.spelling):
        (raw,) = await service.inputs.with_pictures(
            [(options.request, prompt.conversation.pictures)], "messages", add_special_tokens
        )
        request = await service.prepare(
            raw, clamp_length=False, add_special_tokens=add_special_tokens
        )
        markers = (*tags, *tool_format.markers) if names else tags
        return await ChatReply(http, options, new_parser).run([request], markers)


def _read_logprobs(body: Fields, options: Options) -> None:
    request = options.request
    request.return_logprob = body.take("logprobs", bool, False)
    request.top_logprobs_num = body.take("top_logprobs", int, 0)
    if request.top_logprobs_num and not request.return_logprob:
        raise invalid("top_logprobs", "needs logprobs to be true")


def _constrain_calls(
    service: Service, options: Options, prompt: ChatPrompt, parallel: bool
) -> None:
    params, field, tools = (
        options.request.sampling_params,
        options.grammar_field,
        prompt.callable_tools,
    )
    grammar = ToolGrammar(service.chat.tool_format, tools, parallel, service.tokenizer.added_ids)
    if field not in (None, "json_schema"):
        if prompt.must_call:
            name = options.spelling.get(field, field)
            raise invalid("tool_choice", f"requires a call, so it cannot be combined with {name}")
        return

    options.spelling["ebnf"] = "tools"
    if prompt.must_call:
        params.ebnf = grammar.calls_only()
    elif params.json_schema is not None:
        name = options.spelling.get("json_schema", "json_schema")
        options.spelling["ebnf"] = name
        params.ebnf = grammar.calls_or_json(_embeddable(params.json_schema, name))
    elif any(tool.strict for tool in tools):
        params.ebnf = grammar.calls_or_text()
    # A schema describes the answer, and a reply that calls a tool has none.
    params.json_schema = None


def _embeddable(schema: str, field: str) -> str:
    """Parsing a schema makes sure that it is only JSON before it is set inside a grammar."""
    try:
        return bounded_schema(msgspec.json.decode(schema))
    except (ValueError, RecursionError) as error:
        raise invalid(field, f"is not a JSON schema: {error}") from None


class ChatReply(OpenAIReply):
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def __init__(
        self, http: web.Request, options: Options, new_parser: Callable[[], MessageParser]
    ) -> None:
        super().__init__(http, options)
        self._parsers: defaultdict[int, MessageParser] = defaultdict(new_parser)

    def plain_keys(self, choice: Choice, text: str) -> dict[str, Any] | None:
        return {"delta": {"content": text}} if self._parsers[choice.index].is_plain else None

    def describe(
        self, generation: Generation, choice: Choice, cursor: Cursor, text: str
    ) -> dict[str, Any] | None:
        parser = self._parsers[choice.index]
        keys: dict[str, Any] = {}
        if not generation.request.stream:
            keys["message"] = parser.message(text)
        else:
            delta = parser.delta(text, is_last=choice.ending is not None)
            if not cursor.started:
                delta = {"role": "assistant", "content": ""} | delta
            if not delta and not choice.ending:
                return None
            keys["delta"] = delta
        if choice.ending is Ending.STOP and parser.has_calls:
            keys["finish_reason"] = "tool_calls"
        if generation.request.return_logprob:
            keys["logprobs"] = self._logprobs(generation, choice, cursor)
        return keys

    def _logprobs(self, generation: Generation, choice: Choice, cursor: Cursor) -> dict[str, Any]:
        tokens = choice.tokens[self.take_logprob_span(choice, cursor)]
        if isinstance(choice.matched, int) and not generation.request.sampling_params.no_stop_trim:
            tokens.pop()
        content = [
            self._logprob(token.id, token.logprob)
            | {"top_logprobs": [self._logprob(*other) for other in token.top or ()]}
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
