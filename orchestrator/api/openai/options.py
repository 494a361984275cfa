"""Reads the fields that chat and completions share."""

import re
from dataclasses import dataclass
from typing import Any, Literal

from aiohttp import web

from orchestrator.api.fields import Fields, field_types
from orchestrator.api.http import SERVICE, encode, take_rank
from orchestrator.api.validation import GRAMMAR_FIELDS, check_size, invalid
from orchestrator.observability import request_ids
from wire_protocol import limits
from wire_protocol.request import BOOTSTRAP_FIELDS, SamplingParams, TokenizedGenerateReqInput

# Our name, then the others that clients use. The first of those is the usual one.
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

# These are labels and hints, which no reply depends on.
HARMLESS = (
    *("user", "metadata", "safety_identifier", "prompt_cache_key", "prompt_cache_retention"),
    *("service_tier", "log_metrics", "no_logs", *BOOTSTRAP_FIELDS),
)
NEUTRAL = {
    "store": False,
    "background": False,
    "return_bytes": False,
    "return_entropy": False,
    "return_hidden_states": False,
    "return_text_in_logprobs": False,
    "use_beam_search": False,
    "length_penalty": 1,
}


@dataclass
class Options:
    request: TokenizedGenerateReqInput  # still without its prompt
    spelling: dict[str, str]
    include_usage: bool
    continuous_usage: bool
    return_token_ids: bool

    @property
    def grammar_field(self) -> str | None:
        params = self.request.sampling_params
        return next((name for name in GRAMMAR_FIELDS if getattr(params, name) is not None), None)


def read_options(body: Fields, http: web.Request, id_prefix: str) -> Options:
    service = http.app[SERVICE]
    service.check_model(body.take("model", str))
    spelling: dict[str, str] = {}
    sampling = service.sampling_defaults | body.take_present(_SAME_NAME)
    for name, aliases in _ALIASES.items():
        key = spelling[name] = body.spelling(*aliases)
        if key in body:
            sampling[name] = body.take(key, _SAMPLING_TYPES[name])
    for key, read in (("response_format", _read_format), ("structured_outputs", _read_structured)):
        if key in body and (grammar := read(body.nested(key))):
            if other := next((name for name in GRAMMAR_FIELDS if name in sampling), None):
                raise invalid(key, f"cannot be combined with {spelling.get(other, other)}")
            name, sampling[name] = grammar
            spelling[name] = key

    spelling["rid"] = body.spelling("request_id", "rid")
    request = TokenizedGenerateReqInput(
        rid=body.take(spelling["rid"], str) or f"{id_prefix}-{request_ids.mint()}",
        sampling_params=SamplingParams(**sampling),
        data_parallel_rank=take_rank(body, http, spelling),
        **body.take_present(_REQUEST_TYPES),
    )
    stream_options = body.nested("stream_options")
    options = Options(
        request,
        spelling,
        include_usage=stream_options.take("include_usage", bool, False),
        continuous_usage=stream_options.take("continuous_usage_stats", bool, False),
        return_token_ids=body.take("return_token_ids", bool, False),
    )
    stream_options.finish(neutral={"include_obfuscation": False})
    return options


def _read_format(format: Fields) -> tuple[str, str] | None:
    """The grammar field that `response_format` comes to, and its value."""
    kind = format.require("type", Literal["text", "json_object", "json_schema", "structural_tag"])
    grammar = None
    if kind == "json_object":
        grammar = "json_schema", '{"type":"object"}'
    elif kind == "json_schema":
        if "json_schema" not in format:
            raise invalid(format.path("json_schema"), "is required")
        wrapper = format.nested("json_schema")
        grammar = "json_schema", _take_schema(wrapper, "schema")
        wrapper.finish(harmless=("name", "description", "strict"))
    elif kind == "structural_tag":
        tag = format.take_present({"structures": Any, "triggers": Any, "format": Any})
        whole = Fields({"response_format": {"type": kind, **tag}})
        grammar = "structural_tag", _take_schema(whole, "response_format")
    format.finish()
    return grammar


def _read_structured(outputs: Fields) -> tuple[str, str] | None:
    """The same for vLLM's `structured_outputs`. A second kind is left over, and so refused."""
    grammar = None
    if "json" in outputs:
        is_text = isinstance(outputs.peek("json"), str)
        schema = outputs.take("json", str) if is_text else _take_schema(outputs, "json")
        grammar = "json_schema", schema
    elif outputs.take("json_object", bool):
        grammar = "json_schema", '{"type":"object"}'
    elif "regex" in outputs:
        grammar = "regex", outputs.take("regex", str)
    elif "grammar" in outputs:
        grammar = "ebnf", outputs.take("grammar", str)
    elif choices := outputs.take("choice", list[str]):
        size = len(choices) + sum(map(len, choices))
        check_size(outputs.path("choice"), size, limits.MAX_SCHEMA_BYTES, "characters")
        grammar = "regex", "|".join(map(re.escape, choices))
    outputs.finish()
    return grammar


def _take_schema(fields: Fields, key: str) -> str:
    schema = fields.take_free_form(key)
    if schema is None:
        raise invalid(fields.path(key), "is required")
    return encode(schema).decode()
