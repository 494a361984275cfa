"""Draws the next tokens of a batch. Launching the draws waits for nothing on a GPU."""

import functools
import math
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from itertools import accumulate, pairwise
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from engine_core.batch import Sequence, Span
from engine_core.ops.indices import expand
from engine_core.ops.transfers import download, upload_indices
from engine_core.sampling.adjustments import adjust
from engine_core.sampling.background_grammars import BackgroundGrammars
from engine_core.sampling.filters import survivor_bounds
from engine_core.sampling.grammar_state import GrammarState
from engine_core.sampling.kernels import NO_TOKEN, apply_bitmasks, gumbel_max, noise_keys
from engine_core.sampling.logprobs import apply_masks, apply_temperatures, look_up_logprobs
from engine_core.sampling.settings import BatchSettings
from engine_core.sampling.vocabulary import Vocabulary
from wire_protocol.errors import RequestError
from wire_protocol.outputs import Token
from wire_protocol.request import LogprobStage, SamplingParams, TokenizedGenerateReqInput

_NOT_FINITE = "The model's output for this request is not finite."
_NO_TOKEN_LEFT = "This request's biases, bans and grammar together leave no token to choose."

Outcome = list[Token] | RequestError


class Draws(NamedTuple):
    """The draws of some spans, which a GPU may still be making."""

    tokens: Tensor  # This is on the device, with each span's last new token or `NO_TOKEN`.
    read: Callable[[], list[Outcome]]  # Call this only once the device has made the draws.
    rejected: Tensor | None = None  # This is on the device, and counts rejected draft tokens.

    def wait_and_read(self) -> list[Outcome]:
        self.tokens.cpu()
        return self.read()


class Sampler:
    """A draw depends on its row of logits and its sequence, never on the rest of the batch."""

    def __init__(self, folder: Path, vocab_size: int, eos_token_ids: frozenset[int]) -> None:
        self._vocabulary = Vocabulary(folder, vocab_size, eos_token_ids)
        self._grammar_states = BackgroundGrammars(self._vocabulary)
        self._logprobs = torch.empty(0)
        self._batch = BatchSettings([], vocab_size)

    def warm_up(self, device: torch.device | str = "cpu") -> None:
        """Compiles the kernels, or loads them from the disk cache."""
        params = SamplingParams(seed=0, top_k=2, top_p=0.9)
        sequence = Sequence(TokenizedGenerateReqInput(sampling_params=params), [0], 1)
        logits = torch.zeros(1, self._vocabulary.size, device=device)
        apply_bitmasks(logits, {0: self._vocabulary.bitmask([0])})
        self.draw(logits, [Span(sequence, 0, 1, 1)]).wait_and_read()

    def prepare(self, sequences: list[Sequence]) -> Mapping[Sequence, Future[Any]]:
        """Returns the sequences to leave out of this step, each until its future is done."""
        if not sequences:
            return {}
        return self._grammar_states.prepare([*self._settings(sequences).adjusted.values()])

    @torch.inference_mode()
    def draw(self, logits: Tensor, spans: list[Span]) -> Draws:
        """Row i of `logits`, which may be overwritten, gives the draws of `spans[i]`."""
        logits, device = logits.contiguous(), logits.device
        batch = self._settings([span.sequence for span in spans])
        is_finite = logits.amax(1).abs_() < math.inf
        if reported := [*batch.reported]:
            is_all = len(reported) == len(spans)
            logprobs = self._log_softmax(
                logits if is_all else logits[upload_indices(reported, device)]
            )

        errors = adjust(
            logits, batch.adjusted, self._grammar_states.current, self._vocabulary.eos_token_ids
        )
        if reported:
            self._move_to_stage(logprobs, logits, batch)
        counts = [span.draws for span in spans]
        edges = [*accumulate(counts, initial=0)]  # These bound each span's draws.
        ids = _choose(logits, batch, counts)
        if reported:
            drawn = [range(edges[row], edges[row + 1]) for row in reported]
            requests = [sequence.request for sequence in batch.reported.values()]
            describe = look_up_logprobs(logprobs, requests, ids, drawn)
        first_ids = ids if len(ids) == len(spans) else ids[upload_indices(edges[:-1], device)]
        host_ids, host_is_finite = download(ids), download(is_finite)

        @functools.cache
        def read() -> list[Outcome]:
            drawn_ids, finite = host_ids.tolist(), host_is_finite.tolist()
            flat = [*map(Token, drawn_ids)]
            tokens = [flat[first:end] for first, end in pairwise(edges)]
            if reported:
                describe([tokens[row] for row in reported])
            outcomes: list[Outcome] = [*tokens]
            if NO_TOKEN in drawn_ids or not all(finite):
                for row, own in enumerate(tokens):
                    if not finite[row]:
                        outcomes[row] = RequestError(_NOT_FINITE, status=500)
                    elif own[0].id == NO_TOKEN:
                        outcomes[row] = errors.get(row) or RequestError(_NO_TOKEN_LEFT)
            return outcomes

        return Draws(first_ids.where(is_finite, NO_TOKEN), read)

    @torch.inference_mode()
    def score(
        self, logits: Tensor, targets: list[int], request: TokenizedGenerateReqInput
    ) -> list[Token]:
        """Scores `targets[i]` under row i. Raises `RequestError` if a row is not finite."""
        if not targets:
            return []
        ids = upload_indices(targets, logits.device)
        each = [range(row, row + 1) for row in range(len(targets))]
        describe = look_up_logprobs(logits.log_softmax(1), [request] * len(targets), ids, each)
        if not logits.amax(1).isfinite().all():  # This also waits for the device.
            raise RequestError(_NOT_FINITE, status=500)
        tokens = [Token(target) for target in targets]
        describe([[token] for token in tokens])
        return tokens

    def _settings(self, sequences: list[Sequence]) -> BatchSettings:
        """Returns the batch's settings, and reuses the last step's if it had the same sequences."""
        if sequences != self._batch.sequences:
            self._batch = BatchSettings(sequences, self._vocabulary.size)
        return self._batch

    def _move_to_stage(self, logprobs: Tensor, logits: Tensor, batch: BatchSettings) -> None:
        """Takes raw `logprobs`, a row for each that is reported, to the stage that it asks for."""
        tempered, masks = [], {}
        for place, (row, sequence) in enumerate(batch.reported.items()):
            stage, is_adjusted = sequence.request.logprob_stage, row in batch.adjusted
            temperature = float(batch.temperatures[row]) or 1.0  # Greedy draws are not scaled.
            if stage == LogprobStage.TEMPERED and (is_adjusted or temperature != 1):
                tempered.append((place, row, temperature))
            elif stage == LogprobStage.MASKED and is_adjusted:
                grammar_state = self._grammar_states.current(sequence)
                if isinstance(grammar_state, GrammarState) and grammar_state.bitmask is not None:
                    masks[place] = grammar_state.bitmask
        if tempered:
            apply_temperatures(logprobs, logits, tempered)
        if masks:
            apply_masks(logprobs, masks)

    def _log_softmax(self, logits: Tensor) -> Tensor:
        """Writes to a reused buffer, as page faults on a new one cost more than the arithmetic."""
        if len(self._logprobs) < len(logits):
            self._logprobs = torch.empty_like(logits)
        return torch.log_softmax(logits, 1, out=self._logprobs[: len(logits)])


def _choose(logits: Tensor, batch: BatchSettings, counts: list[int]) -> Tensor:
    """Returns every draw of each row in turn. Draw i of a row uses its seed plus i."""
    rows, draws = expand(np.array(counts))
    positions = np.array([sequence.generated for sequence in batch.sequences], np.uint64)
    keys = noise_keys(batch.seeds[rows] + draws.astype(np.uint64), positions[rows])
    bounds = survivor_bounds(logits, batch.filters)
    return gumbel_max(logits, bounds, rows, batch.temperatures[rows], keys)
