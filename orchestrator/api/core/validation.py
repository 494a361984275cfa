"""Checks a request's values, and puts them in the one form that workers expect."""

import hashlib
import math
import secrets
import time
from array import array
from collections.abc import Collection, Sequence

from engine_core.sampling.grammars import grammar_fields
from orchestrator.api.errors import check_free_form, check_size, check_token_ids, invalid
from wire_protocol.config import limits
from wire_protocol.request import SamplingParams, TokenizedGenerateReqInput

_INT32 = 2**31 - 1
_TINY = 1e-6
_SAMPLING_RANGES: dict[str, tuple[float, float]] = {
    "max_new_tokens": (0, _INT32),
    "min_new_tokens": (0, _INT32),
    "n": (1, limits.MAX_N),
    "temperature": (0, 100),
    "top_k": (-1, _INT32),
    "top_p": (0, 1),
    "typical_p": (0, 1),
    "min_p": (0, 1),
    "min_keep": (0, _INT32),
    "frequency_penalty": (-2, 2),
    "presence_penalty": (-2, 2),
    "repetition_penalty": (0.01, 100),
    "penalty_window": (-_INT32, _INT32),
    "thinking_budget": (0, _INT32),
    "tokens_keep": (-_INT32, _INT32),
    "stream_interval": (1, _INT32),
    "logprobs": (0, limits.MAX_TOP_LOGPROBS),
    "seed": (-(2**63), 2**64 - 1),
}
_REQUEST_RANGES: dict[str, tuple[float, float]] = {
    "top_logprobs_num": (0, limits.MAX_TOP_LOGPROBS),
    "priority": (-_INT32, _INT32),
    "created_time": (0, 2**63),
    "data_parallel_rank": (0, _INT32),
    "disagg_prefill_dp_rank": (0, _INT32),
}


def normalize_sampling(params: SamplingParams, vocab_size: int) -> None:
    _check_ranges(params, _SAMPLING_RANGES)
    if params.temperature < _TINY:
        params.temperature = 0.0
    # A probability mass of zero must still keep one token, as a tiny mass does.
    params.top_p, params.typical_p = max(params.top_p, _TINY), max(params.typical_p, _TINY)
    params.min_keep = max(params.min_keep, 1)
    params.seed = secrets.randbits(63) if params.seed is None else params.seed % 2**63
    _normalize_stops(params)
    _check_listed_tokens("stop_token_ids", params.stop_token_ids or (), vocab_size)
    if params.logit_bias:
        params.logit_bias = _normalized_bias(params.logit_bias, vocab_size)
    if params.custom_params is not None:
        check_free_form("custom_params", params.custom_params, is_sent=True)

    grammars = grammar_fields(params)
    if len(grammars) > 1:
        raise invalid(grammars[0], f"cannot be combined with {grammars[1]}")
    for field in grammars:
        check_size(field, len(getattr(params, field)), limits.MAX_SCHEMA_BYTES, "characters")
    params.is_normalized = True


def normalize_options(request: TokenizedGenerateReqInput, vocab_size: int) -> None:
    """Checks and normalizes the fields outside `sampling_params`, apart from the prompt."""
    _check_ranges(request, _REQUEST_RANGES)
    for field in ("rid", "cache_salt", "custom_logit_processor"):
        check_size(field, len(getattr(request, field) or ""), limits.MAX_NAME_CHARS, "characters")
    now = time.time()
    request.created_time = min(request.created_time or now, now)

    if request.sampling_params.logprobs is not None:
        request.return_logprob = True
        request.top_logprobs_num = max(request.top_logprobs_num, request.sampling_params.logprobs)
    if request.top_logprobs_num > vocab_size:
        raise invalid("top_logprobs_num", f"is larger than the vocabulary of {vocab_size}")
    _check_listed_tokens("token_ids_logprob", request.token_ids_logprob or (), vocab_size)
    if not request.return_logprob:
        # Frontends send a start of 0 or -1 whether or not they want logprobs.
        if request.logprob_start_len == -1:
            request.logprob_start_len = 0
        for field in ("top_logprobs_num", "token_ids_logprob", "logprob_start_len"):
            if getattr(request, field):
                raise invalid(field, "needs return_logprob")
        request.logprob_start_len = -1


def fit_to_context(request: TokenizedGenerateReqInput, context_length: int, clamp: bool) -> None:
    """Sets `max_new_tokens`. A value that is too large is lowered if `clamp`, or else refused."""
    params, prompt_length = request.sampling_params, len(request.input_ids or ())
    if prompt_length == 0:
        raise invalid("input_ids", "is empty")
    room = context_length - prompt_length
    if room < (0 if params.max_new_tokens == 0 else 1):
        problem = f"has {prompt_length} tokens, which leaves no room in the maximum context length"
        raise invalid("input_ids", f"{problem} of {context_length}")

    if params.max_new_tokens is None or (clamp and params.max_new_tokens > room):
        params.max_new_tokens = room
    elif params.max_new_tokens > room:
        problem = (
            f"is {params.max_new_tokens}, but the maximum context length is {context_length} "
            f"tokens and the prompt has {prompt_length}, which leaves {room}"
        )
        raise invalid("max_new_tokens", problem)
    if params.min_new_tokens > params.max_new_tokens:
        raise invalid("min_new_tokens", f"is above the limit of {params.max_new_tokens} new tokens")
    if not -1 <= request.logprob_start_len < prompt_length:
        raise invalid("logprob_start_len", f"must be from -1 to {prompt_length - 1}")


def check_reply_size(batch: Sequence[TokenizedGenerateReqInput], hidden_size: int) -> None:
    logprobs = hidden = 0
    for request in batch:
        length, n = len(request.input_ids or ()), request.sampling_params.n
        if request.return_logprob and request.logprob_start_len >= 0:
            each = 1 + request.top_logprobs_num + len(request.token_ids_logprob or ())
            logprobs += n * (length - request.logprob_start_len) * each
        if request.return_hidden_states:
            hidden += n * length * hidden_size
    unit = "to report over all prompts and choices"
    check_size("logprob_start_len", logprobs, limits.MAX_PROMPT_LOGPROBS, f"logprobs {unit}")
    check_size("return_hidden_states", hidden, limits.MAX_PROMPT_HIDDEN_VALUES, f"values {unit}")


def digest_embeds(embeds: Sequence[Sequence[float]], hidden_size: int) -> bytes:
    digest = hashlib.blake2b(digest_size=32)
    for row in embeds:
        if len(row) != hidden_size:
            raise invalid("input_embeds", f"must have {hidden_size} values for each position")
        values = array("f", row)
        if not math.isfinite(sum(values)):
            raise invalid("input_embeds", "has a value that is not a finite 32-bit float")
        digest.update(values)
    return digest.digest()


def _check_ranges(values: object, ranges: dict[str, tuple[float, float]]) -> None:
    for field, (low, high) in ranges.items():
        value = getattr(values, field)
        if value is not None and not low <= value <= high:  # NaN fails too
            raise invalid(field, f"must be from {low} to {high}")


def _check_listed_tokens(field: str, ids: Collection[int], vocab_size: int) -> None:
    check_size(field, len(ids), limits.MAX_LISTED_TOKENS, "entries")
    check_token_ids(field, ids, vocab_size)


def _normalize_stops(params: SamplingParams) -> None:
    stops, more = (_as_list(given) for given in (params.stop, params.stop_strs))
    if more != stops:  # A frontend that has normalized them sends the same in both.
        stops = stops + more
    check_size("stop", len(stops), limits.MAX_STOP_STRINGS, "strings")
    if "" in stops:
        raise invalid("stop", "has an empty string")
    params.stop_str_max_len = max(map(len, stops), default=0)
    check_size("stop", params.stop_str_max_len, limits.MAX_STOP_CHARS, "characters in one string")
    params.stop = params.stop_strs = stops


def _as_list(given: str | list[str] | None) -> list[str]:
    return [given] if given and isinstance(given, str) else list(given or ())


def _normalized_bias(bias: dict[str, float], vocab_size: int) -> dict[str, float]:
    check_size("logit_bias", len(bias), limits.MAX_LISTED_TOKENS, "entries")
    try:
        by_id = {int(key): value for key, value in bias.items()}
    except ValueError:
        raise invalid("logit_bias", "must have token ids as its keys") from None
    check_token_ids("logit_bias", by_id, vocab_size)
    if not all(-100 <= value <= 100 for value in by_id.values()):
        raise invalid("logit_bias", "must have values from -100 to 100")
    return {str(token_id): value for token_id, value in by_id.items()}
