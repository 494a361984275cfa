"""Runs a batch: one forward pass, then the draws and scores that its spans ask for."""

from concurrent.futures import Future
from contextlib import nullcontext
from itertools import accumulate

import torch
from torch import Tensor

from engine_core.batch import Batch, Span, SpanResult
from engine_core.engine import Engine, Step
from engine_core.lookahead import Lookahead
from engine_core.ops.interface import Segment
from engine_core.passes import Crew, Passes
from engine_core.sampling.sampler import Sampler
from engine_core.sampling.verification import draw_while_right
from wire_protocol.errors import RequestError

SCORED_ROWS = 48  # of logits, held at a time while a prompt is scored


class Runner:
    """Call it from the thread that made the engine. `threads` may be changed between steps."""

    def __init__(self, engine: Engine, threads: int = 1, crew: Crew | None = None) -> None:
        self.threads = threads
        self.pool = engine.pool
        self.chunk_tokens = engine.ops.chunk_tokens
        self._engine = engine
        self._ops = engine.ops
        self._decoder = engine.decoder
        self._passes = Passes(engine, crew or Crew())
        self._lookahead = Lookahead(engine, self._passes)
        config = engine.config
        self._sampler = Sampler(engine.folder, config.vocab_size, config.eos_token_ids)

    @torch.inference_mode()
    def warm_up(self) -> None:
        """Pays the costs of a first step. It writes to page 0, so call it before any is in use."""
        with self._ops.step(self.threads):
            finish = self._passes.begin(Step(segments=[Segment([0], 0, 2)], wanted=[1]))
            hidden, _ = finish(self._decoder.embed([0, 0]))
            self._decoder.logits(hidden)
        self._passes.wait()
        self._sampler.warm_up(hidden.device)

    @torch.inference_mode()
    def run(self, batch: Batch) -> list[SpanResult]:
        """When it returns, nothing is still writing to a page."""
        with self._passes.settling():
            return self._run(batch)

    @torch.inference_mode()
    def serve_experts(self) -> None:
        """Joins the step of the other ranks of its group, with an empty batch."""
        with self._ops.step(self.threads):
            self._passes.begin(Step())(self._ops.empty(0, self._engine.config.hidden_size))
        self._passes.wait()

    def _run(self, batch: Batch) -> list[SpanResult]:
        results = [SpanResult() for _ in batch.spans]
        work = list(zip(batch.spans, results, strict=True))
        drawing = [(span, result) for span, result in work if span.draws]
        waits = self._sampler.prepare([span.sequence for span, _ in drawing])
        for (_, result), wait in zip(drawing, waits, strict=True):
            result.retry_after = wait
        spans = [span for span, result in work if result.retry_after is None]
        outcomes = [result for result in results if result.retry_after is None]
        if not spans:
            self._passes.begin(Step(copies=batch.copies), computes=False)
            self._passes.wait()
        elif self._lookahead.suits(spans):
            self._decode_ahead(spans, outcomes, batch.copies)
        else:
            self._lookahead.forget()
            self._compute(spans, outcomes, batch.copies)
        return results

    def _decode_ahead(
        self, spans: list[Span], results: list[SpanResult], copies: list[tuple[int, int]]
    ) -> None:
        drafting = _drop_drafts(spans)
        if claimed := self._lookahead.claim(spans, copies):
            found, hidden = claimed
            # A newcomer joins the next pass, rather than have the weights read for it alone.
            for index in set(range(len(spans))).difference(found):
                results[index].retry_after = next_step = Future[None]()
                next_step.set_result(None)
        else:
            found = list(range(len(spans)))
            embedded = self._engine.embedder.embed(spans, results, self.threads)
            hidden, _ = self._forward(embedded, spans, [1] * len(spans), copies)
        with nullcontext() if drafting else self._lookahead.drawing(spans, results):
            try:
                self._draw(hidden, [spans[i] for i in found], [results[i] for i in found])
            finally:
                self._passes.wait()

    def _forward(
        self, embedded: Tensor, spans: list[Span], wanted: list[int], copies: list[tuple[int, int]]
    ) -> tuple[Tensor, set[int]]:
        segments = [Segment(span.sequence.pages, span.start, span.reach) for span in spans]
        if self._engine.graphs and all(span.draws == span.end - span.start == 1 for span in spans):
            # A graph takes single rows, and stores the KV of them all before any attends.
            segments = [
                Segment(pages, position, position + 1)
                for pages, start, end in segments
                for position in range(start, end)
            ]
            wanted = [1] * len(segments)
        return self._passes.begin(Step(copies=copies, segments=segments, wanted=wanted))(embedded)

    def _compute(
        self, spans: list[Span], results: list[SpanResult], copies: list[tuple[int, int]]
    ) -> None:
        # Outside the step, whose waiting threads would take the cores from a vision tower.
        embedded = self._engine.embedder.embed(spans, results, self.threads)
        wanted = [span.reach - _first_output(span) for span in spans]
        with self._ops.step(self.threads):
            hidden, overflowed = self._forward(embedded, spans, wanted, copies)
            self._passes.wait()
            if not _drop_drafts([spans[index] for index in overflowed]):
                for index in overflowed:
                    results[index].error = _overflow_error(spans[index])
                self._conclude(hidden, spans, results, wanted)
                return
        self._compute(spans, results, copies)  # the token at fault may be a wrong guess

    def _conclude(
        self, hidden: Tensor, spans: list[Span], results: list[SpanResult], wanted: list[int]
    ) -> None:
        """`hidden` holds the last `wanted[i]` rows of each span i."""
        drawing: list[int] = []
        rows: list[int] = []
        for index, end_row in enumerate(accumulate(wanted)):
            span, result = spans[index], results[index]
            if wanted[index] and not span.sequence.generated and not result.error:
                self._report_prompt(span, hidden[end_row - wanted[index] : end_row], result)
            if span.draws and not result.error:
                drawing.append(index)
                rows += range(end_row - 1 - len(span.draft), end_row)
        if drawing:
            last = hidden if len(rows) == len(hidden) else hidden[rows]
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
        outcomes = draw_while_right(self._sampler, self._decoder.logits(hidden), spans)
        end_row = 0
        for span, result, outcome in zip(spans, results, outcomes, strict=True):
            row, end_row = end_row, end_row + 1 + len(span.draft)
            if isinstance(outcome, RequestError):
                result.error = outcome
                continue
            result.drawn = outcome
            if span.sequence.request.return_hidden_states:
                states = hidden[row:end_row].tolist()
                for depth, token in enumerate(outcome):
                    token.hidden = states[depth if span.draft else 0]


def _drop_drafts(spans: list[Span]) -> bool:
    """Returns whether there were any."""
    drafted = [span for span in spans if span.draft]
    for span in drafted:
        span.draft = []
    return bool(drafted)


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
