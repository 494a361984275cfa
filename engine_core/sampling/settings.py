"""What sequences ask of every draw, worked out once for each and gathered once for a batch."""

from typing import NamedTuple

import numpy as np

from engine_core.batch import Sequence
from engine_core.sampling.adjustments import is_adjusted
from engine_core.sampling.filters import Filters, draw_temperature, filters_of
from engine_core.sampling.logprobs import wants_logprobs


class _Settings(NamedTuple):
    seed: int
    temperature: float
    filters: Filters | None
    adjusted: bool
    reported: bool


class BatchSettings:
    """A row for each sequence. The dictionaries have only the rows that need their stage.

    `adjusted` rows have their logits edited before the draw, and `reported` rows return logprobs.
    """

    def __init__(self, sequences: list[Sequence], vocab_size: int) -> None:
        self.sequences = sequences
        rows = [_settings(sequence, vocab_size) for sequence in sequences]
        self.seeds = np.array([each.seed for each in rows], np.uint64)
        self.temperatures = np.array([each.temperature for each in rows])
        self.filters = {row: each.filters for row, each in enumerate(rows) if each.filters}
        self.adjusted = {row: sequences[row] for row, each in enumerate(rows) if each.adjusted}
        self.reported = {row: sequences[row] for row, each in enumerate(rows) if each.reported}


def _settings(sequence: Sequence, vocab_size: int) -> _Settings:
    settings: _Settings | None = sequence.derived.get("sampling")
    if settings is None:
        request, params = sequence.request, sequence.request.sampling_params
        settings = sequence.derived["sampling"] = _Settings(
            ((params.seed or 0) + sequence.choice) % 2**64,
            draw_temperature(params),
            filters_of(params, vocab_size),
            is_adjusted(request),
            wants_logprobs(request),
        )
    return settings
