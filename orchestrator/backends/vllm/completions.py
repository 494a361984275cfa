"""Spells a tokenized request as a body of vLLM's `/v1/completions`, and reads the tokens back.

Every vLLM server has that route. The one for tokens, `/inference/v1/generate`, is off by default.
"""

from typing import Any

from engine_core.sampling.grammars import grammar_fields
from orchestrator.backends.proxy.upstream import Json
from orchestrator.backends.tokens.protocol import (
    OWN_FIELDS,
    refuse_logprobs_unlike,
    refuse_own_sampling,
    refuse_set,
    set_fields,
    unsupported,
)
from wire_protocol.errors import RequestError
from wire_protocol.outputs import Finish, Token
from wire_protocol.request import LogprobStage, TokenizedGenerateReqInput

_GRAMMARS = {"json_schema": "json", "regex": "regex", "ebnf": "grammar"}
# Each of our logit processors maps to vLLM's field for it, and the parameter that fills it.
_PROCESSORS = {
    "bad_words": ("bad_words", "words"),
    "allowed_tokens": ("allowed_token_ids", "token_ids"),
}
_FINISHES = {None: None, "stop": Finish.STOP, "length": Finish.LENGTH}

FOREIGN_FIELDS: dict[str, Any] = {
    **OWN_FIELDS,
    **dict.fromkeys(("return_hidden_states", "no_stop_trim"), False),
    "separate_reasoning": True,
    "custom_logit_processor": None,
    **dict.fromkeys(("json_schema", "regex", "ebnf")),
}


def check_request(request: TokenizedGenerateReqInput) -> None:
    refuse_own_sampling(request)
    refuse_set(request, ["logprob_start_len"])
    if request.custom_logit_processor not in (None, *_PROCESSORS):
        raise unsupported("custom_logit_processor")
    refuse_logprobs_unlike(request, LogprobStage.RAW)


def completion_body(request: TokenizedGenerateReqInput) -> Json:
    """Every sampling field is given, as vLLM would fill a missing one with the model's default."""
    params = request.sampling_params
    body: Json = {
        "prompt": request.input_ids,
        "max_tokens": params.max_new_tokens,
        "min_tokens": params.max_new_tokens if params.prevent_eos else params.min_new_tokens,
        "temperature": params.temperature,
        "top_p": params.top_p,
        "top_k": max(params.top_k, 0),
        "min_p": params.min_p,
        "frequency_penalty": params.frequency_penalty,
        "presence_penalty": params.presence_penalty,
        "repetition_penalty": params.repetition_penalty,
        "ignore_eos": params.ignore_eos,
        "cache_salt": request.cache_salt,
        "return_token_ids": True,
    }
    for name in set_fields(request, ("seed", "stop_token_ids", "logit_bias")):
        body[name] = getattr(params, name)
    if request.priority:
        body["priority"] = request.priority
    if request.return_logprob:
        body |= {"logprobs": request.top_logprobs_num, "return_tokens_as_token_ids": True}
    for name in grammar_fields(params):
        body["structured_outputs"] = {_GRAMMARS.get(name, name): getattr(params, name)}
    if request.custom_logit_processor:
        name, parameter = _PROCESSORS[request.custom_logit_processor]
        body[name] = (params.custom_params or {})[parameter]
    return body


def read_choice(choice: Json, top_count: int) -> tuple[list[Token], Finish | None]:
    if (reason := choice.get("finish_reason")) not in _FINISHES:
        raise RequestError(f"the engine ended the request with {reason!a:.40}", status=502)
    ids, scores = choice.get("token_ids") or (), choice.get("logprobs")
    if not scores:
        return [Token(token) for token in ids], _FINISHES[reason]
    each = zip(ids, scores["token_logprobs"], scores["top_logprobs"], strict=True)
    return [Token(id, own, _best(top, top_count)) for id, own, top in each], _FINISHES[reason]


def cached_tokens(answer: Json) -> int | None:
    """vLLM counts them in `usage` only under `--enable-prompt-tokens-details`."""
    details = (answer.get("usage") or {}).get("prompt_tokens_details") or {}
    offered = answer.get("kv_transfer_params") or {}
    count: int | None = details.get("cached_tokens", offered.get("remote_prefill_cached_tokens"))
    return count


def _best(scores: dict[str, float] | None, count: int) -> list[tuple[int, float]] | None:
    """vLLM lists the drawn token first, whatever its rank."""
    ranked = sorted((scores or {}).items(), key=lambda item: -item[1])[:count]
    return [(int(name.removeprefix("token_id:")), score) for name, score in ranked] or None
