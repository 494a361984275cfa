"""Repetition, frequency and presence penalties, kept up to date one token at a time."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from engine_core.batch import Sequence
from wire_protocol.request import SamplingParams

# A repetition penalty of 0 is accepted, and logits are divided by it.
_LEAST_REPETITION_PENALTY = 1e-6


class Penalty(NamedTuple):
    """A token's logit is divided by `repetition` if positive, else multiplied, and then lowered."""

    ids: NDArray[np.int64]
    repetition: NDArray[np.float32]
    subtracted: NDArray[np.float32]


def is_penalized(params: SamplingParams) -> bool:
    if params.penalty_window is not None and params.penalty_window <= 0:
        return False
    return bool(
        params.frequency_penalty or params.presence_penalty or params.repetition_penalty != 1
    )


def current_penalty(sequence: Sequence, exempt: int | None, vocab_size: int) -> Penalty:
    counts = sequence.derived.get("penalties")
    if counts is None or counts.length > len(sequence.tokens):
        counts = sequence.derived["penalties"] = _Counts(sequence, exempt, vocab_size)
    counts.catch_up(sequence)
    return counts.penalty()


class _Counts:
    """A slot for each distinct token, the prompt's first, counting how often it was generated."""

    def __init__(self, sequence: Sequence, exempt: int | None, vocab_size: int) -> None:
        self._params = params = sequence.request.sampling_params
        self._exempt = exempt
        self.length = sequence.prompt_length
        in_prompt: set[int] = set()
        if params.penalty_window is None and params.repetition_penalty != 1:
            # Placeholders for images and embeddings may lie outside the vocabulary.
            distinct = set(sequence.tokens[: self.length]) - {exempt}
            in_prompt = {token for token in distinct if 0 <= token < vocab_size}
        self._from_prompt = len(in_prompt)
        self._slots = {token: slot for slot, token in enumerate(in_prompt)}
        self._ids = np.fromiter(self._slots, np.int64)
        self._counts = np.zeros(len(in_prompt), np.float32)

    def catch_up(self, sequence: Sequence) -> None:
        window = self._params.penalty_window
        for position in range(self.length, len(sequence.tokens)):
            self._count(sequence.tokens[position], 1)
            if window is not None and position - window >= sequence.prompt_length:
                self._count(sequence.tokens[position - window], -1)
        self.length = len(sequence.tokens)

    def penalty(self) -> Penalty:
        params, used = self._params, len(self._slots)
        counts = self._counts[:used]
        present = np.minimum(counts, 1)
        strength = np.float32(max(params.repetition_penalty, _LEAST_REPETITION_PENALTY))
        repetition = np.where(present, strength, np.float32(1))
        repetition[: self._from_prompt] = strength
        subtracted = counts * params.frequency_penalty + present * params.presence_penalty
        return Penalty(self._ids[:used], repetition, subtracted)

    def _count(self, token: int, change: int) -> None:
        if token == self._exempt:
            return
        slot = self._slots.setdefault(token, len(self._slots))
        if slot == len(self._ids):
            self._ids = np.append(self._ids, np.zeros(slot + 64, np.int64))
            self._counts = np.append(self._counts, np.zeros(slot + 64, np.float32))
        self._ids[slot] = token
        self._counts[slot] += change
