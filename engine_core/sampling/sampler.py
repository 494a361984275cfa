"""Draws the next tokens of a batch."""

import math
from concurrent.futures import Future
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from engine_core.batch import Sequence, Span
from engine_core.sampling.adjustments import adjust
from engine_core.sampling.background import BackgroundGuides
from engine_core.sampling.filters import draw_temperature, survivor_bounds
from engine_core.sampling.kernels import NO_TOKEN, apply_bitmasks, gumbel_max, noise_key
from engine_core.sampling.logprobs import describe, wants_logprobs
from engine_core.sampling.vocabulary import Vocabulary
from wire_protocol.errors import RequestError
from wire_protocol.outputs import Token
from wire_protocol.request import SamplingParams, TokenizedGenerateReqInput

_NOT_FINITE = "The model's output for this request is not finite."
_NO_TOKEN_LEFT = "This request's biases, bans and grammar together leave no token to choose."


class Sampler:
    """A draw depends on its row of logits and its sequence, never on the rest of the batch."""

    def __init__(self, folder: Path, vocab_size: int, eos_token_ids: frozenset[int]) -> None:
        self._vocabulary = Vocabulary(folder, vocab_size, eos_token_ids)
        self._guides = BackgroundGuides(self._vocabulary)
        self._logprobs = torch.empty(0)

    def warm_up(self, device: torch.device | str = "cpu") -> None:
        """Compile the kernels, or load them from the disk cache."""
        params = SamplingParams(seed=0, top_k=2, top_p=0.9)
        sequence = Sequence(TokenizedGenerateReqInput(sampling_params=params), [0], 1)
        logits = torch.zeros(1, self._vocabulary.size, device=device)
        apply_bitmasks(logits, {0: self._vocabulary.bitmask([0])})
        self.draw(logits, [Span(sequence, 0, 1, 1)])

    def prepare(self, sequences: list[Sequence]) -> list[Future[Any] | None]:
        """A future means: leave that sequence out of this step, and retry once it is done."""
        return self._guides.prepare(sequences)

    @torch.inference_mode()
    def draw(self, logits: Tensor, spans: list[Span]) -> list[list[Token] | RequestError]:
        """Row i of `logits`, which may be overwritten, gives the draws of `spans[i]`."""
        if not spans:
            return []
        logits = logits.contiguous()
        sequences = [span.sequence for span in spans]
        peaks = logits.amax(1)
        reported = [row for row, each in enumerate(sequences) if wants_logprobs(each.request)]
        if reported:
            logprobs = self._log_softmax(
                logits if len(reported) == len(spans) else logits[reported]
            )

        guides = [self._guides.current(sequence) for sequence in sequences]
        errors = adjust(logits, sequences, guides, self._vocabulary.eos_token_ids)
        tokens = _choose(logits, spans)
        for row, peak in enumerate(peaks.tolist()):
            if not math.isfinite(peak):
                errors[row] = RequestError(_NOT_FINITE, status=500)
            elif any(token.id == NO_TOKEN for token in tokens[row]):
                errors.setdefault(row, RequestError(_NO_TOKEN_LEFT))

        if reported:
            requests = [sequences[row].request for row in reported]
            describe(logprobs, requests, [tokens[row] for row in reported])
        return [errors.get(row, row_tokens) for row, row_tokens in enumerate(tokens)]

    @torch.inference_mode()
    def score(
        self, logits: Tensor, targets: list[int], request: TokenizedGenerateReqInput
    ) -> list[Token]:
        """Describe `targets[i]` under row i. Raises `RequestError` if a row is not finite."""
        if not targets:
            return []
        if not logits.amax(1).isfinite().all():
            raise RequestError(_NOT_FINITE, status=500)
        tokens = [Token(target) for target in targets]
        describe(logits.log_softmax(1), [request] * len(tokens), [[token] for token in tokens])
        return tokens

    def _log_softmax(self, logits: Tensor) -> Tensor:
        """Into a reused buffer: page faults on a new one cost more than the arithmetic."""
        if len(self._logprobs) < len(logits):
            self._logprobs = torch.empty_like(logits)
        return torch.log_softmax(logits, 1, out=self._logprobs[: len(logits)])


def _choose(logits: Tensor, spans: list[Span]) -> list[list[Token]]:
    params = [span.sequence.request.sampling_params for span in spans]
    rows, temperatures, keys = [], [], []
    for row, span in enumerate(spans):
        seed = (params[row].seed or 0) + span.sequence.choice
        for draw in range(span.draws):
            rows.append(row)
            temperatures.append(draw_temperature(params[row]))
            keys.append(noise_key(seed + draw, span.sequence.generated))
    ids = iter(gumbel_max(logits, survivor_bounds(logits, params), rows, temperatures, keys))
    return [[Token(next(ids)) for _ in range(span.draws)] for span in spans]
