"""Writes the reply of `/generate`. Each event of a stream repeats everything before it."""

import time
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import msgspec
from aiohttp import web

from orchestrator.api.generate.request import GenerateBody
from orchestrator.api.generation import Choice, Ending, Generation
from orchestrator.api.http import encode
from orchestrator.api.reply import Reply, event
from wire_protocol.outputs import Token
from wire_protocol.request import TokenizedGenerateReqInput


class _Growing:
    """A JSON array or string that is kept encoded, so that repeating it is only a copy."""

    def __init__(self, empty: bytes = b"[]", separator: bytes = b",") -> None:
        self._encoded = bytearray(empty)
        self._separator = separator

    def extend(self, more: list[Any] | str) -> msgspec.Raw:
        if more:
            separator = self._separator if len(self._encoded) > 2 else b""
            self._encoded[-1:] = separator + encode(more)[1:]
        return msgspec.Raw(bytes(self._encoded))


class _Sent:
    """What a choice's earlier events held."""

    def __init__(self) -> None:
        self.tokens = 0
        self.text = _Growing(b'""', b"")
        self.columns: defaultdict[str, _Growing] = defaultdict(_Growing)
        self.has_prompt = False


class GenerateReply(Reply):
    def __init__(self, http: web.Request, body: GenerateBody) -> None:
        super().__init__(http, body.spelling)
        self._is_list = body.is_batch or body.requests[0].sampling_params.n > 1
        self._text_in_logprobs = body.text_in_logprobs
        self._sent: defaultdict[int, _Sent] = defaultdict(_Sent)

    def whole(self) -> Any:
        results = [
            self._result(generation, choice)
            for generation in self.generations
            for choice in generation.choices
        ]
        return results if self._is_list else results[0]

    def events(self, generation: Generation, choice: Choice) -> bytes:
        result = self._result(generation, choice)
        if self._is_list:
            result["index"] = choice.index
        return event(result)

    def _result(self, generation: Generation, choice: Choice) -> dict[str, Any]:
        request, sent = generation.request, self._sent[choice.index]
        new_tokens, sent.tokens = choice.tokens[sent.tokens :], len(choice.tokens)
        meta: dict[str, Any] = {
            "id": generation.rid,
            "finish_reason": None,
            "prompt_tokens": generation.prompt_tokens,
            "completion_tokens": len(choice.tokens),
            "cached_tokens": generation.prompt.cached_tokens,
        }
        if request.return_logprob:
            scored, sent.has_prompt = [] if sent.has_prompt else generation.prompt.scored, True
            for side, tokens in (("input", scored), ("output", new_tokens)):
                for name, entries in self._logprobs(request, tokens).items():
                    meta[f"{side}_{name}"] = sent.columns[f"{side}_{name}"].extend(entries)
        if choice.ending:
            meta |= _final_meta(generation, choice)
        return {
            "text": sent.text.extend(choice.take_text()),
            "output_ids": sent.columns["ids"].extend([token.id for token in new_tokens]),
            "meta_info": meta,
        }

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
    reason: dict[str, Any] = {"type": choice.ending}
    if choice.ending is Ending.STOP:
        reason["matched"] = choice.matched
    elif choice.ending is Ending.LENGTH:
        reason["length"] = len(choice.tokens)
    else:
        reason["message"] = generation.abort_message
        reason["status_code"] = 400 if request.validation_error else None
    meta = {
        "finish_reason": reason,
        "e2e_latency": time.time() - request.created_time if generation.ticket else 0.0,
        "dp_rank": choice.route.decode_dp_rank,
        "route": choice.route,
    }
    if request.return_hidden_states:
        # As in SGLang: the prompt's rows, whose last gave the first token, then a row a token.
        later = [token.hidden for token in choice.tokens[1:]]
        meta["hidden_states"] = [generation.prompt.hidden, *later]
    return meta
