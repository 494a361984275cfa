"""Writes the reply of `/generate`. Each event of a stream repeats everything before it."""

import time
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import msgspec
from aiohttp import web

from orchestrator.api.core.generation import Choice, Generation
from orchestrator.api.http.reply import Reply
from orchestrator.api.http.responses import encode
from orchestrator.api.sglang.request import GenerateBody
from wire_protocol.outputs import Token
from wire_protocol.request import TokenizedGenerateReqInput

# A result is written for every token, and a template is quicker than encoding a dict.
# `default` is SGLang's name for the weights that a server started with.
_RESULT = (
    b'{"text":%b,"output_ids":%b,"meta_info":{"id":%b,"finish_reason":%b,"prompt_tokens":%d,'
    b'"completion_tokens":%d,"cached_tokens":%d,"reasoning_tokens":%d,'
    b'"weight_version":"default","num_retractions":%d%b}%b}'
)
_PROMPT_TAIL_TOKENS = 8  # enough to see whether the prompt ends by opening a thinking block


class _Growing:
    """A JSON array or string that is kept encoded, so that repeating it is only a copy."""

    def __init__(self, empty: bytes = b"[]", separator: bytes = b",") -> None:
        self._encoded = bytearray(empty)
        self._separator = separator

    def extend(self, more: list[Any] | str) -> bytes:
        if more:
            separator = self._separator if len(self._encoded) > 2 else b""
            self._encoded[-1:] = separator + encode(more)[1:]
        return bytes(self._encoded)


class _Sent:
    """The output that a choice's earlier events held."""

    def __init__(self) -> None:
        self.tokens = 0
        self.text = _Growing(b'""', b"")
        self.columns: defaultdict[str, _Growing] = defaultdict(_Growing)
        self.ids = _Growing()
        self.has_prompt = False
        self.reasoning_tokens = 0
        self.is_thinking: bool | None = None  # None before the first event


class GenerateReply(Reply):
    def __init__(self, http: web.Request, body: GenerateBody) -> None:
        super().__init__(http, body.spelling)
        first, _ = body.requests[0]
        self._is_list = body.is_batch or first.sampling_params.n > 1
        self._text_in_logprobs = body.text_in_logprobs
        added_ids = self.service.tokenizer.added_ids
        self._tag_ids = [added_ids.get(tag) for tag in self.service.chat.thinking_tags]
        self._sent: defaultdict[int, _Sent] = defaultdict(_Sent)

    def whole(self) -> Any:
        results = [
            msgspec.Raw(self._result(generation, choice))
            for generation in self.generations
            for choice in generation.choices
        ]
        return results if self._is_list else results[0]

    def events(self, generation: Generation, choice: Choice) -> bytes:
        return b"data: %b\n\n" % self._result(generation, choice)

    def _result(self, generation: Generation, choice: Choice) -> bytes:
        request, sent = generation.request, self._sent[choice.index]
        new_tokens, sent.tokens = choice.tokens[sent.tokens :], len(choice.tokens)
        more_meta = (
            self._logprob_meta(generation, sent, new_tokens) if request.return_logprob else b""
        )
        if choice.ending:
            more_meta += b"," + encode(_final_meta(generation, choice))[1:-1]
        return _RESULT % (
            sent.text.extend(choice.take_text()),
            sent.ids.extend([token.id for token in new_tokens]),
            encode(generation.rid),
            encode(generation.finish_reason(choice)) if choice.ending else b"null",
            generation.prompt_tokens,
            sent.tokens,
            generation.prompt.cached_tokens,
            self._count_reasoning(request, sent, new_tokens),
            generation.route(choice).preemptions,
            more_meta,
            b',"index":%d' % choice.index if self._is_list and request.stream else b"",
        )

    def _logprob_meta(self, generation: Generation, sent: _Sent, new: Sequence[Token]) -> bytes:
        scored, sent.has_prompt = [] if sent.has_prompt else generation.prompt.scored, True
        members = []
        for side, tokens in (("input", scored), ("output", new)):
            for name, entries in self._logprobs(generation.request, tokens).items():
                key = f"{side}_{name}"
                members.append(b',"%b":%b' % (key.encode(), sent.columns[key].extend(entries)))
        return b"".join(members)

    def _count_reasoning(
        self, request: TokenizedGenerateReqInput, sent: _Sent, new_tokens: Sequence[Token]
    ) -> int:
        """Counts the tokens so far in thinking blocks, tags included, if the tags are tokens."""
        opener, closer = self._tag_ids
        if opener is None:
            return 0
        if sent.is_thinking is None:
            tokenizer, tags = self.service.tokenizer, self.service.chat.thinking_tags
            tail = b"".join(
                map(tokenizer.token_bytes, (request.input_ids or [])[-_PROMPT_TAIL_TOKENS:])
            )
            sent.is_thinking = tags.opened_by(tail.decode(errors="replace"))
        for token in new_tokens:
            sent.is_thinking |= token.id == opener
            sent.reasoning_tokens += sent.is_thinking
            sent.is_thinking &= token.id != closer
        return sent.reasoning_tokens

    def _logprobs(
        self, request: TokenizedGenerateReqInput, tokens: Sequence[Token]
    ) -> dict[str, list[Any]]:
        def triples(ids_and_logprobs: Any) -> list[Any]:
            return [(logprob, id, self._text(id)) for id, logprob in ids_and_logprobs]

        columns = {"token_logprobs": triples((token.id, token.logprob) for token in tokens)}
        if request.top_logprobs_num:
            columns["top_logprobs"] = [token.top and triples(token.top) for token in tokens]
        if probes := request.token_ids_logprob:
            columns["token_ids_logprobs"] = [
                token.probed and triples(zip(probes, token.probed, strict=True)) for token in tokens
            ]
        return columns

    def _text(self, token_id: int) -> str | None:
        return self.service.tokenizer.token_text(token_id) if self._text_in_logprobs else None


def _final_meta(generation: Generation, choice: Choice) -> dict[str, Any]:
    request = generation.request
    meta: dict[str, Any] = {
        "e2e_latency": time.time() - request.created_time if generation.handle else 0.0,
        "dp_rank": choice.route.decode_dp_rank,
        "route": choice.route,
    }
    if request.return_hidden_states:
        # As in SGLang: the prompt's rows, whose last gave the first token, then a row a token.
        later = [token.hidden for token in choice.tokens[1:]]
        meta["hidden_states"] = [generation.prompt.hidden, *later]
    return meta
