"""Reads the body of `/generate`."""

from dataclasses import dataclass
from typing import Any

from aiohttp import web

from orchestrator.api.core.fields import Fields, field_types, unknown_field
from orchestrator.api.errors import check_size, invalid
from orchestrator.api.http.responses import encode
from orchestrator.api.http.routing_fields import SGLANG_HARMLESS, SGLANG_NEUTRAL, take_rank
from orchestrator.text.chat import ImageInput
from wire_protocol.config import limits
from wire_protocol.request import (
    ROUTER_FIELDS,
    LogprobStage,
    SamplingParams,
    SessionParams,
    TokenizedGenerateReqInput,
)

_DEFAULT_NEW_TOKENS = 128
_SAMPLING_TYPES = field_types(SamplingParams)
_SESSION_TYPES = field_types(SessionParams)
_READ_APART = ("sampling_params", "session_params", "data_parallel_rank")
_REQUEST_TYPES = {
    name: kind
    for name, kind in field_types(TokenizedGenerateReqInput).items()
    if name not in (*_READ_APART, *ROUTER_FIELDS, "logprob_stage")
} | {"rid": str}

_PROMPT_KEYS = ("text", "input_ids", "input_embeds")
# These are the depths of each field's lists for one prompt. One level more makes a batch.
_LIST_DEPTHS = {
    "input_ids": 1,
    "input_ids_unpadded": 1,
    "input_embeds": 2,
    "input_multi_ids": 2,
    "input_extra_infos": 1,
    "multimodal_inputs": 3,
    "token_ids_logprob": 1,
}
_HARMLESS = ("model", *SGLANG_HARMLESS)
_BATCH_KEYS = {
    *_REQUEST_TYPES,
    *_READ_APART,
    *SGLANG_NEUTRAL,
    "text",
    "image_data",
    "routed_dp_rank",
}


@dataclass
class GenerateBody:
    requests: list[tuple[TokenizedGenerateReqInput, list[ImageInput]]]  # each with its `image_data`
    is_batch: bool
    text_in_logprobs: bool
    spelling: dict[str, str]


def read_generate(values: dict[str, Any], http: web.Request) -> GenerateBody:
    if values.get("input_ids") is None and values.get("text") is None:
        values["text"] = values.pop("input_text", None)
    given = [key for key in _PROMPT_KEYS if values.get(key) is not None]
    if len(given) > 1:
        raise invalid(given[1], f"cannot be combined with {given[0]}")
    if not given and not values.get("validation_error"):
        raise invalid("text", "is required, or else input_ids or input_embeds")
    prompt_key = given[0] if given else "text"

    shared = Fields({key: values.pop(key, None) for key in ("stream", "return_text_in_logprobs")})
    stream = shared.take("stream", bool, False)
    is_batch = _is_per_prompt(prompt_key, values[prompt_key])
    spelling = {name: f"sampling_params.{name}" for name in _SAMPLING_TYPES}
    spelling["input_ids"] = prompt_key
    requests = [
        _read_request(Fields(one), stream, http, spelling)
        for one in (_split_batch(values, prompt_key) if is_batch else [values])
    ]
    text_in_logprobs = shared.take("return_text_in_logprobs", bool, False)
    return GenerateBody(requests, is_batch, text_in_logprobs, spelling)


def _is_per_prompt(key: str, value: Any) -> bool:
    for _ in range(_LIST_DEPTHS.get(key, 0)):
        if not isinstance(value, list):
            return False
        value = next((item for item in value if item is not None), None)
    return isinstance(value, list)


def _split_batch(values: dict[str, Any], prompt_key: str) -> list[dict[str, Any]]:
    size = len(values[prompt_key])
    if size == 0:
        raise invalid(prompt_key, "is empty")
    check_size(prompt_key, size, limits.MAX_BATCH_CHOICES, "prompts")
    batch: list[dict[str, Any]] = [{} for _ in range(size)]
    repeated_bytes = 0
    for key, value in values.items():
        if value is None or key in _HARMLESS:
            continue
        if key not in _BATCH_KEYS:
            raise unknown_field(key)
        if _is_per_prompt(key, value):
            column = value
        else:
            column = [value] * size
            repeated_bytes += size * len(encode(value))
            check_size(key, repeated_bytes, limits.MAX_BODY_BYTES, "bytes once each prompt has it")
        if len(column) != size:
            raise invalid(key, f"has {len(column)} values for {size} prompts")
        for one, item in zip(batch, column, strict=True):
            one[key] = item
    return batch


def _read_request(
    body: Fields, stream: bool, http: web.Request, spelling: dict[str, str]
) -> tuple[TokenizedGenerateReqInput, list[ImageInput]]:
    urls = body.take("image_data", str | list[str], [])
    request = TokenizedGenerateReqInput(
        sampling_params=_read_sampling(body.nested("sampling_params"), spelling),
        data_parallel_rank=take_rank(body, http, spelling),
        stream=stream,
        logprob_stage=LogprobStage.TEMPERED,
        **body.take_present(_REQUEST_TYPES),
    )
    request.input_text = body.take("text", str)
    if "session_params" in body:
        session = body.nested("session_params")
        request.session_params = SessionParams(**session.take_present(_SESSION_TYPES))
        session.finish(neutral={"drop_previous_output": False})
    body.finish(_HARMLESS, SGLANG_NEUTRAL)
    return request, [ImageInput(url) for url in ([urls] if isinstance(urls, str) else urls)]


def _read_sampling(fields: Fields, spelling: dict[str, str]) -> SamplingParams:
    default_length = None if fields.is_null("max_new_tokens") else _DEFAULT_NEW_TOKENS
    seed_key = fields.spelling("sampling_seed", "seed")
    spelling["seed"] = fields.path(seed_key)
    params = SamplingParams(
        seed=fields.take(seed_key, int),
        max_new_tokens=fields.take("max_new_tokens", int, default_length),
        **fields.take_present(_SAMPLING_TYPES),
    )
    fields.finish(neutral={"stop_regex": []})
    return params
