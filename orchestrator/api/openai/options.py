"""Reads the fields that chat and completions share."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Literal

from aiohttp import web

from engine_core.sampling.grammars import grammar_fields
from orchestrator.api.core.fields import Fields, field_types
from orchestrator.api.errors import check_free_form, check_size, invalid
from orchestrator.api.http.app_keys import SERVICE
from orchestrator.api.http.responses import encode
from orchestrator.api.http.routing_fields import SGLANG_HARMLESS, SGLANG_NEUTRAL, take_rank
from orchestrator.observability import request_ids
from orchestrator.text.schemas import best_effort, tidied
from wire_protocol.config import limits
from wire_protocol.request import SamplingParams, TokenizedGenerateReqInput

# Our name maps to the names that clients use, with the usual one first.
_ALIASES = {
    "max_new_tokens": ("max_completion_tokens", "max_tokens"),
    "min_new_tokens": ("min_tokens",),
    "no_stop_trim": ("include_stop_str_in_output", "no_stop_trim"),
}
_NOT_BY_NAME = (*_ALIASES, "logprobs", "stop_strs", "stop_str_max_len", "is_normalized")
_SAMPLING_TYPES = field_types(SamplingParams)
_SAME_NAME = {name: kind for name, kind in _SAMPLING_TYPES.items() if name not in _NOT_BY_NAME}
_REQUEST_TYPES = {
    "stream": bool,
    "cache_salt": str,
    "priority": int,
    "custom_logit_processor": str,
    "disagg_prefill_dp_rank": int,
}
_ANY_OBJECT = '{"type":"object"}'
# Each of vLLM's kinds of grammar maps to our field for it.
_GUIDED_KINDS = {"json": "json_schema", "regex": "regex", "grammar": "ebnf", "choice": "regex"}
# Each of these vLLM fields maps to one of our logit processors, and the parameter that it fills.
_PROCESSORS = {
    "bad_words": ("bad_words", "words"),
    "allowed_token_ids": ("allowed_tokens", "token_ids"),
}

# These are labels and hints, which no reply depends on.
HARMLESS = (
    *("user", "metadata", "safety_identifier", "prompt_cache_key", "prompt_cache_retention"),
    *("prompt_cache_options", "store", "service_tier", "prediction", *SGLANG_HARMLESS),
)
NEUTRAL = SGLANG_NEUTRAL | {
    "return_tokens_as_token_ids": False,
    "return_hidden_states": False,
    "return_text_in_logprobs": False,
    "use_beam_search": False,
    "length_penalty": 1,
}


@dataclass
class OpenAIOptions:
    request: TokenizedGenerateReqInput  # still without its prompt
    spelling: dict[str, str]
    include_usage: bool
    continuous_usage: bool
    return_token_ids: bool
    # These count the alternatives at each position. None asks for no logprobs there.
    prompt_logprobs: int | None
    logprobs: int | None = None

    def ask_for_logprobs(self, count: int | None, key: str) -> None:
        """Sets the output's top logprobs. Workers get the larger of it and the prompt's count."""
        request, self.logprobs = self.request, count
        for name, asked in ((key, count), ("prompt_logprobs", self.prompt_logprobs)):
            if asked is None:
                continue
            if not 0 <= asked <= limits.MAX_TOP_LOGPROBS:
                raise invalid(name, f"must be from 0 to {limits.MAX_TOP_LOGPROBS}")
            request.return_logprob = True
            if asked >= request.top_logprobs_num:
                request.top_logprobs_num, self.spelling["top_logprobs_num"] = asked, name
        if self.prompt_logprobs is not None:
            if request.stream:
                raise invalid("prompt_logprobs", "cannot be combined with stream")
            request.logprob_start_len, self.spelling["logprob_start_len"] = 0, "prompt_logprobs"


def read_options(body: Fields, http: web.Request, id_prefix: str) -> OpenAIOptions:
    service = http.app[SERVICE]
    service.check_model(body.take("model", str))
    spelling: dict[str, str] = {}
    sampling = service.sampling_defaults | body.take_present(_SAME_NAME)
    for name, aliases in _ALIASES.items():
        key = spelling[name] = body.spelling(*aliases)
        if key in body:
            sampling[name] = body.take(key, _SAMPLING_TYPES[name])
    for key, (name, grammar) in _take_grammars(body):
        if others := grammar_fields(SamplingParams(**sampling)):
            raise invalid(key, f"cannot be combined with {spelling.get(others[0], others[0])}")
        sampling[name], spelling[name] = grammar, key

    spelling["rid"] = body.spelling("request_id", "rid")
    request = TokenizedGenerateReqInput(
        rid=body.take(spelling["rid"], str) or f"{id_prefix}-{request_ids.mint()}",
        sampling_params=SamplingParams(**sampling),
        data_parallel_rank=take_rank(body, http, spelling),
        **body.take_present(_REQUEST_TYPES),
    )
    _read_token_lists(body, request, spelling)
    stream_options = body.nested("stream_options")
    options = OpenAIOptions(
        request,
        spelling,
        include_usage=stream_options.take("include_usage", bool, False),
        continuous_usage=stream_options.take("continuous_usage_stats", bool, False),
        return_token_ids=body.take("return_token_ids", bool, False),
        prompt_logprobs=body.take("prompt_logprobs", int),
    )
    stream_options.finish(harmless=["include_obfuscation"])
    return options


def _read_token_lists(
    body: Fields, request: TokenizedGenerateReqInput, spelling: dict[str, str]
) -> None:
    for key, (processor, parameter) in _PROCESSORS.items():
        listed = body.take(key, list)
        if listed is None or (key == "bad_words" and not listed):
            continue
        if request.custom_logit_processor or request.sampling_params.custom_params:
            other = spelling.get("custom_params", "custom_logit_processor")
            raise invalid(key, f"cannot be combined with {other}")
        request.custom_logit_processor = processor
        request.sampling_params.custom_params = {parameter: listed}
        spelling["custom_params"] = key


def _take_grammars(body: Fields) -> Iterator[tuple[str, tuple[str, str]]]:
    """Yields each key that asks for a grammar, with our field for it and that field's value."""
    if "response_format" in body and (grammar := _read_format(body.nested("response_format"))):
        yield "response_format", grammar
    outputs = body.nested("structured_outputs")
    if grammar := _take_structured(outputs):
        yield "structured_outputs", grammar
    outputs.finish()
    for kind in _GUIDED_KINDS:
        if (key := f"guided_{kind}") in body:
            yield key, _take_kind(body, key, kind)


def _read_format(format: Fields) -> tuple[str, str] | None:
    """Returns our grammar field for a `response_format`, and that field's value."""
    kind = format.require("type", Literal["text", "json_object", "json_schema", "structural_tag"])
    grammar = None
    if kind == "json_object":
        grammar = "json_schema", _ANY_OBJECT
    elif kind == "json_schema":
        wrapper = Fields(format.require("json_schema", dict), format.path("json_schema"))
        strict = wrapper.take("strict", bool, False)
        schema = tidied(_require_free_form(wrapper, "schema"), strict)
        grammar = "json_schema", encode(schema if strict else best_effort(schema)).decode()
        wrapper.finish(harmless=("name", "description"))
    elif kind == "structural_tag":
        tag = format.take_present({"structures": Any, "triggers": Any, "format": Any})
        check_free_form("response_format", whole := {"type": kind, **tag})
        grammar = "structural_tag", encode(whole).decode()
    format.finish()
    return grammar


def _take_structured(outputs: Fields) -> tuple[str, str] | None:
    """Takes one grammar from vLLM's `structured_outputs`. A second is left over, and refused."""
    if outputs.take("json_object", bool):
        return "json_schema", _ANY_OBJECT
    kind = next((kind for kind in _GUIDED_KINDS if kind in outputs), None)
    return _take_kind(outputs, kind, kind) if kind else None


def _take_kind(fields: Fields, key: str, kind: str) -> tuple[str, str]:
    if kind == "json" and not isinstance(fields.peek(key), str):
        return "json_schema", encode(_require_free_form(fields, key)).decode()
    if kind != "choice":
        return _GUIDED_KINDS[kind], fields.take(key, str)
    if not (choices := fields.take(key, list[str])):
        raise invalid(fields.path(key), "is empty")
    size = len(choices) + sum(map(len, choices))
    check_size(fields.path(key), size, limits.MAX_SCHEMA_BYTES, "characters")
    return "regex", "|".join(map(re.escape, choices))


def _require_free_form(fields: Fields, key: str) -> dict[str, Any]:
    value: dict[str, Any] = fields.require(key, dict)
    check_free_form(fields.path(key), value)
    return value
