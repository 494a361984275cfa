"""Edits logits before the filters: processor, bias, bans, penalties, then the grammar's mask.

Only processors run row by row. Each other kind is gathered over the batch and applied at once.
"""

import math
from collections.abc import Callable, Collection
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from engine_core.batch import Sequence
from engine_core.ops.transfers import upload
from engine_core.sampling.grammar_state import GrammarState, needs_grammar_state
from engine_core.sampling.kernels import apply_bitmasks
from engine_core.sampling.penalties import Penalty, current_penalty, is_penalized
from engine_core.sampling.processors import Processor
from wire_protocol.errors import RequestError
from wire_protocol.request import TokenizedGenerateReqInput

# A bias has token ids, and what to add to their logits.
_Bias = tuple[NDArray[np.int64], NDArray[np.float32]]


def is_adjusted(request: TokenizedGenerateReqInput) -> bool:
    params = request.sampling_params
    edits = params.logit_bias or params.min_new_tokens or params.prevent_eos
    return bool(edits) or is_penalized(params) or needs_grammar_state(request)


def adjust(
    logits: Tensor,
    sequences: dict[int, Sequence],
    grammar_state_of: Callable[[Sequence], GrammarState | RequestError | None],
    eos_token_ids: frozenset[int],
) -> dict[int, RequestError]:
    """Edits the rows of `sequences` in place. Returns the errors of those that keep no token."""
    vocab_size = logits.shape[1]
    errors: dict[int, RequestError] = {}
    biases: list[tuple[int, _Bias]] = []
    penalties: list[tuple[int, Penalty]] = []
    masks: dict[int, bytes] = {}
    for row, sequence in sequences.items():
        if isinstance(state := grammar_state_of(sequence), RequestError):
            errors[row] = state
            continue
        params = sequence.request.sampling_params
        try:
            if state and state.processor:
                _run_processor(state.processor, logits[row], sequence)
            if params.logit_bias:
                biases.append((row, _logit_bias(sequence, vocab_size)))
        except RequestError as error:
            errors[row] = error
        if not (state and state.must_end) and (banned := _banned(sequence, eos_token_ids)):
            biases.append((row, _ban(banned, vocab_size)))
        if is_penalized(params):
            exempt = state.unpenalized_token if state else None
            penalties.append((row, current_penalty(sequence, exempt, vocab_size)))
        if state and state.bitmask is not None:
            masks[row] = state.bitmask

    flat = logits.view(-1)
    if biases:
        places, added = _batched(biases, logits)
        flat.index_add_(0, places, added)
    if penalties:
        places, repetition, subtracted = _batched(penalties, logits)
        seen = flat[places]
        flat[places] = torch.where(seen > 0, seen / repetition, seen * repetition) - subtracted
    if masks:
        apply_bitmasks(logits, masks)
    for row in errors:
        logits[row].fill_(-math.inf)
    return errors


def _run_processor(processor: Processor, row: Tensor, sequence: Sequence) -> None:
    failure = f"The logit processor {sequence.request.custom_logit_processor}"
    try:
        processor(row, sequence.tokens, sequence.prompt_length)
    except Exception as error:
        raise RequestError(f"{failure} raised {error!r}.", "custom_logit_processor", 500) from error
    if not row.amax() < math.inf:
        raise RequestError(f"{failure} wrote NaN or +inf.", "custom_logit_processor", 500)


def _logit_bias(sequence: Sequence, vocab_size: int) -> _Bias:
    bias: _Bias | None = sequence.derived.get("logit_bias")
    if bias is None:
        given = sequence.request.sampling_params.logit_bias or {}
        # An id out of range would land in another request's row.
        if not all(key.isdecimal() and int(key) < vocab_size for key in given):
            raise RequestError(f"logit_bias takes token ids below {vocab_size}.", "logit_bias")
        bias = np.fromiter(map(int, given), np.int64), np.fromiter(given.values(), np.float32)
        sequence.derived["logit_bias"] = bias
    return bias


def _banned(sequence: Sequence, eos_token_ids: frozenset[int]) -> Collection[int]:
    params = sequence.request.sampling_params
    if sequence.generated < params.min_new_tokens:
        return eos_token_ids.union(params.stop_token_ids or ())
    return eos_token_ids if params.prevent_eos else ()


def _ban(tokens: Collection[int], vocab_size: int) -> _Bias:
    ids = np.array([token for token in tokens if 0 <= token < vocab_size], np.int64)
    return ids, np.full(len(ids), -np.inf, np.float32)


def _batched(edits: list[tuple[int, Any]], logits: Tensor) -> list[Tensor]:
    """Joins rows' (ids, *values) into (places in the flattened logits, *values)."""
    shifted = [(ids + row * logits.shape[1], *values) for row, (ids, *values) in edits]
    columns = zip(*shifted, strict=True)
    return [upload(np.concatenate(column), logits.device) for column in columns]
