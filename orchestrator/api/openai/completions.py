"""`/v1/completions`."""

from itertools import accumulate
from typing import Any, NamedTuple

from aiohttp import web
from msgspec.structs import replace

from orchestrator.api.core.fields import Fields
from orchestrator.api.core.generation import Choice, Generation
from orchestrator.api.errors import check_size, spelled_as
from orchestrator.api.http.app_keys import SERVICE
from orchestrator.api.http.body import read_fields
from orchestrator.api.openai.options import HARMLESS, NEUTRAL, OpenAIOptions, read_options
from orchestrator.api.openai.reply import Cursor, OpenAIReply, finite
from orchestrator.text.detokenizer import Detokenizer
from wire_protocol.config import limits
from wire_protocol.outputs import Token

routes = web.RouteTableDef()

_DEFAULT_NEW_TOKENS = 16

_TextOrIds = str | list[int]


@routes.post("/v1/completions")
async def completions(http: web.Request) -> web.StreamResponse:
    body = await read_fields(http)
    options = read_options(body, http, "cmpl")
    request, params = options.request, options.request.sampling_params
    prompts = _take_prompts(body)
    echo = body.take("echo", bool, False)
    options.ask_for_logprobs(body.take("logprobs", int), "logprobs")
    if echo and options.logprobs is not None:
        request.logprob_start_len, options.spelling["logprob_start_len"] = 0, "echo"
    add_special_tokens = body.take("add_special_tokens", bool, True)
    body.finish(HARMLESS, NEUTRAL | {"best_of": params.n, "suffix": ""})

    has_default_length = params.max_new_tokens is None
    if has_default_length:
        params.max_new_tokens = max(_DEFAULT_NEW_TOKENS, params.min_new_tokens)
        options.spelling["max_new_tokens"] = "min_tokens"
    options.spelling["input_ids"] = "prompt"
    raw = [
        replace(request, input_text=prompt)
        if isinstance(prompt, str)
        else replace(request, input_ids=prompt)
        for prompt in prompts
    ]
    with spelled_as(options.spelling):
        batch = await http.app[SERVICE].prepare_batch(
            raw, clamp_length=has_default_length, add_special_tokens=add_special_tokens
        )
        return await CompletionReply(http, options, prompts if echo else None).run(batch)


def _take_prompts(body: Fields) -> list[_TextOrIds]:
    given = body.peek("prompt")
    prompts: list[_TextOrIds]
    if not isinstance(given, list):
        prompts = [body.require("prompt", str)]
    elif given and isinstance(given[0], str | list):
        check_size("prompt", len(given), limits.MAX_BATCH_CHOICES, "prompts")
        prompts = body.take("prompt", list[_TextOrIds])
    else:
        prompts = [body.take("prompt", list[int])]
    return prompts


class _Echo(NamedTuple):
    text: str
    offsets: list[int]


class CompletionReply(OpenAIReply):
    whole_object = chunk_object = "text_completion"

    def __init__(
        self, http: web.Request, options: OpenAIOptions, echoed: list[_TextOrIds] | None
    ) -> None:
        super().__init__(http, options)
        self._echoed = echoed
        self._echoes: dict[int, _Echo] = {}

    def plain_keys(self, choice: Choice, text: str) -> dict[str, Any]:
        return {"text": text}

    def describe(
        self, generation: Generation, choice: Choice, cursor: Cursor, text: str
    ) -> dict[str, Any] | None:
        echo = self._echo(generation, choice)
        if not cursor.started:
            text = echo.text + text
        if not text and not choice.ending:
            return None
        keys = {"text": text} | self.prompt_logprobs(generation)
        if self.options.logprobs is None:
            return keys

        span = self.take_logprob_span(choice, cursor)
        tokens = choice.tokens[span]
        offsets = [len(echo.text) + offset for offset in choice.offsets[span]]
        if self._echoed is not None and not cursor.started:
            tokens, offsets = generation.prompt.scored + tokens, echo.offsets + offsets
        logprobs = {
            "tokens": [self.service.tokenizer.token_text(token.id) for token in tokens],
            "token_logprobs": [finite(token.logprob) for token in tokens],
            "top_logprobs": [self._alternatives(token) for token in tokens],
            "text_offset": offsets,
        }
        return keys | {"logprobs": logprobs}

    def _alternatives(self, token: Token) -> dict[str, float | None] | None:
        """Returns the most likely tokens, and always the one that was sampled."""
        if token.logprob is None:
            return None
        alternatives: dict[str, float | None] = {}
        for token_id, logprob in [*self.best(token), (token.id, token.logprob)]:
            alternatives.setdefault(self.service.tokenizer.token_text(token_id), finite(logprob))
        return alternatives

    def _echo(self, generation: Generation, choice: Choice) -> _Echo:
        if self._echoed is None:
            return _Echo("", [])
        number = choice.index // len(generation.choices)
        if number not in self._echoes:
            prompt, tokenizer = self._echoed[number], self.service.tokenizer
            text = prompt if isinstance(prompt, str) else tokenizer.decode(prompt)
            detokenizer = Detokenizer(tokenizer)
            lengths = (len(detokenizer.feed(token.id)) for token in generation.prompt.scored)
            *starts, end = accumulate(lengths, initial=0)
            # The tokens may begin with a BOS or a space that the text does not have.
            extra = max(end - len(text), 0)
            self._echoes[number] = _Echo(text, [max(start - extra, 0) for start in starts])
        return self._echoes[number]
