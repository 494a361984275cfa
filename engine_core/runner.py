"""Runs a batch: one forward pass, then the draws and scores that its spans ask for."""

import hashlib
from itertools import accumulate
from pathlib import Path

import torch
from torch import Tensor

from engine_core.batch import Batch, Span, SpanResult
from engine_core.decoder import Decoder
from engine_core.inputs.embedder import Embedder
from engine_core.kv_pool import KvPool
from engine_core.model_config import ModelConfig
from engine_core.ops.cpu.backend import CpuOps
from engine_core.ops.interface import Ops, Segment
from engine_core.sampling.sampler import Sampler
from engine_core.weights import Checkpoint
from wire_protocol.errors import RequestError, StartupError

SCORED_ROWS = 48  # of logits, held at a time while a prompt is scored


class Runner:
    """Call it from one thread. `threads` may be changed between steps."""

    def __init__(
        self, folder: Path, config: ModelConfig, pages: int, device: str = "cpu", threads: int = 1
    ) -> None:
        if device != "cpu":
            raise StartupError(f"The device {device} is not supported. Use --device cpu.")
        self.threads = threads
        self.pool = KvPool(config, pages)
        self._ops: Ops = CpuOps(config, self.pool)
        self.chunk_tokens = self._ops.chunk_tokens
        checkpoint = Checkpoint(folder)
        self._decoder = Decoder(config, checkpoint, self._ops)
        self._embedder = Embedder(config, checkpoint, self._decoder.embed)
        identity = f"{config.computation} {checkpoint.finish()} {self.pool.layout}"
        self.fingerprint = hashlib.sha256(identity.encode()).hexdigest()[:32]
        self._sampler = Sampler(folder, config.vocab_size, config.eos_token_ids)

    @torch.inference_mode()
    def warm_up(self) -> None:
        """Pays the costs of a first step. It writes to page 0, so call it before any is in use."""
        with self._ops.step(self.threads):
            embedded = self._decoder.embed([0, 0])
            hidden, _ = self._decoder.forward(embedded, [Segment([0], 0, 2)], wanted=[1])
            self._decoder.logits(hidden)
        self._sampler.warm_up()

    @torch.inference_mode()
    def run(self, batch: Batch) -> list[SpanResult]:
        for source, target in batch.copies:
            self.pool.copy_page(source, target)
        results = [SpanResult() for _ in batch.spans]
        work = list(zip(batch.spans, results, strict=True))
        drawing = [(span, result) for span, result in work if span.draws]
        waits = self._sampler.prepare([span.sequence for span, _ in drawing])
        for (_, result), wait in zip(drawing, waits, strict=True):
            result.retry_after = wait
        if ready := [(span, result) for span, result in work if result.retry_after is None]:
            spans, outcomes = [span for span, _ in ready], [result for _, result in ready]
            # Outside the step, whose waiting threads would take the cores from a vision tower.
            embedded = self._embedder.embed(spans, outcomes, self.threads)
            with self._ops.step(self.threads):
                self._compute(embedded, spans, outcomes)
        return results

    def _compute(self, embedded: Tensor, spans: list[Span], results: list[SpanResult]) -> None:
        segments = [Segment(span.sequence.pages, span.start, span.end) for span in spans]
        wanted = [span.end - _first_output(span) for span in spans]
        hidden, overflowed = self._decoder.forward(embedded, segments, wanted)

        drawing, last_rows = [], []
        for index, end_row in enumerate(accumulate(wanted)):
            span, result = spans[index], results[index]
            if index in overflowed:
                result.error = _overflow_error(span)
            elif wanted[index] and not span.sequence.generated:
                self._report_prompt(span, hidden[end_row - wanted[index] : end_row], result)
            if span.draws and not result.error:
                drawing.append(index)
                last_rows.append(end_row - 1)
        if drawing:
            last = hidden if len(last_rows) == len(hidden) else hidden[last_rows]
            self._draw(last, [spans[i] for i in drawing], [results[i] for i in drawing])

    def _report_prompt(self, span: Span, hidden: Tensor, result: SpanResult) -> None:
        """`hidden` holds the span's last rows."""
        request = span.sequence.request
        if request.return_hidden_states:
            result.hidden = hidden.tolist()
        first = _first_scoring(span)
        targets = span.sequence.tokens[first + 1 : span.end + 1]
        scoring = hidden[len(hidden) - (span.end - first) :][: len(targets)]
        try:
            for row in range(0, len(targets), SCORED_ROWS):
                block = slice(row, row + SCORED_ROWS)
                logits = self._decoder.logits(scoring[block])
                result.scored += self._sampler.score(logits, targets[block], request)
        except RequestError as error:
            result.error = error

    def _draw(self, hidden: Tensor, spans: list[Span], results: list[SpanResult]) -> None:
        outcomes = self._sampler.draw(self._decoder.logits(hidden), spans)
        for row, (span, result, outcome) in enumerate(zip(spans, results, outcomes, strict=True)):
            if isinstance(outcome, RequestError):
                result.error = outcome
                continue
            result.drawn = outcome
            if span.sequence.request.return_hidden_states:
                state = hidden[row].tolist()
                for token in outcome:
                    token.hidden = state


def _first_scoring(span: Span) -> int:
    """The first position of the span that scores the prompt token after it, or the span's end."""
    request = span.sequence.request
    if span.sequence.generated or not request.return_logprob or request.logprob_start_len < 0:
        return span.end
    return min(max(span.start, request.logprob_start_len), span.end)


def _first_output(span: Span) -> int:
    """The first position of the span whose final hidden state is needed, or the span's end."""
    if span.sequence.request.return_hidden_states and not span.sequence.generated:
        return span.start
    return min(_first_scoring(span), span.end - 1 if span.draws else span.end)


def _overflow_error(span: Span) -> RequestError:
    message = "The model's keys or values for this input do not fit the KV cache's 16-bit floats."
    if span.sequence.request.input_embeds:
        return RequestError(message, "input_embeds")
    return RequestError(message, status=500)
