"""`/v1/chat/completions`."""

from typing import Any

from aiohttp import web

from orchestrator.api.core.fields import Fields
from orchestrator.api.core.generation import Choice, Ending, Generation
from orchestrator.api.errors import invalid, spelled_as
from orchestrator.api.http.app_keys import SERVICE
from orchestrator.api.http.body import read_fields
from orchestrator.api.openai.constraints import constrain
from orchestrator.api.openai.conversation import read_prompt
from orchestrator.api.openai.message import MessageParser, ReplyFormat
from orchestrator.api.openai.options import HARMLESS, NEUTRAL, Options, read_options
from orchestrator.api.openai.reply import Cursor, OpenAIReply, finite
from orchestrator.text.harmony import awaits_header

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
    options.spelling |= {"input_ids": "messages"}
    _read_logprobs(body, options)
    parallel = body.take("parallel_tool_calls", bool, True)
    forbids_calls = body.peek("tool_choice") == "none" and bool(body.peek("tools"))
    splits_reasoning = body.take("separate_reasoning", bool, True)
    add_special_tokens = body.take("add_special_tokens", bool, False)
    prompt = await read_prompt(body, service.chat)
    body.finish(HARMLESS, _NEUTRAL)

    parallel = parallel and not prompt.calls_once
    # A space is the client's own if it goes on with a text, or if its grammar may have forced it.
    is_free = options.grammar_field in (None, "json_schema")
    starts_text = is_free and not prompt.conversation.continue_final_message
    constrain(
        service,
        options,
        prompt,
        parallel=parallel,
        forbids_calls=forbids_calls,
        splits_reasoning=splits_reasoning,
    )
    is_thinking = service.begins_thinking(prompt.text, options.request.sampling_params)
    options.request.input_text = prompt.text
    names = {tool.name for tool in prompt.callable_tools}
    in_header = awaits_header(prompt.text)
    format = ReplyFormat(
        service, names, is_thinking, in_header, parallel, splits_reasoning, starts_text
    )

    with spelled_as(options.spelling):
        (raw,) = await service.inputs.with_images(
            [(options.request, prompt.conversation.images)], "messages", add_special_tokens
        )
        request = await service.prepare(
            raw, clamp_length=False, add_special_tokens=add_special_tokens
        )
        return await ChatReply(http, options, format).run([request], format.markers)


def _read_logprobs(body: Fields, options: Options) -> None:
    wanted, count = body.take("logprobs", bool, False), body.take("top_logprobs", int, 0)
    if count and not wanted:
        raise invalid("top_logprobs", "needs logprobs to be true")
    options.ask_for_logprobs(count if wanted else None, "top_logprobs")


class ChatReply(OpenAIReply):
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def __init__(self, http: web.Request, options: Options, format: ReplyFormat) -> None:
        super().__init__(http, options)
        self._format = format
        self._parsers: dict[int, MessageParser] = {}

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
