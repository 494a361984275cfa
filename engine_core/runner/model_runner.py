"""Runs a batch: one forward pass, then the draws and scores that its spans ask for."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import accumulate

import numpy as np
import torch
from torch import Tensor

from engine_core.batch import Batch, Sequence, Span, SpanResult
from engine_core.kv_cache.page_keys import scored_from
from engine_core.models.decoder import DeviceTokens
from engine_core.ops.transfers import download, upload, upload_indices
from engine_core.runner.engine import Engine
from engine_core.runner.executor import Executor, TpGroup
from engine_core.sampling.sampler import Draws, Sampler
from engine_core.sampling.verification import draw_and_verify
from wire_protocol.errors import RequestError
from wire_protocol.request import SamplingParams, TokenizedGenerateReqInput

SCORED_ROWS = 48  # This many rows of logits are held at a time while a prompt is scored.
WARM_UP_ROWS = (1, 17, 33)  # A GPU may compile the head's kernel for each of these.

Work = list[tuple[Span, SpanResult]]


@dataclass(slots=True)
class Launched:
    """A batch whose forward pass has been launched."""

    results: list[SpanResult]
    work: Work  # These spans are in the pass.
    wanted: list[int]  # This many last rows of each span are in `hidden`.
    hidden: Tensor


@dataclass(slots=True)
class Drawn:
    """A batch whose draws have been launched too."""

    results: list[SpanResult]
    work: Work  # These spans draw.
    draws: Draws | None
    states: Tensor | None  # The host has the hidden states here, if a request wants them.
    wait: Callable[[], None]


class Runner:
    """Runs batches, on the thread that made the engine. `threads` may change between steps."""

    def __init__(self, engine: Engine, threads: int = 1, tp_group: TpGroup | None = None) -> None:
        self.threads = threads
        self.pool = engine.pool
        self.chunk_tokens = min(engine.ops.chunk_tokens, engine.step_tokens)
        self._engine = engine
        self._ops = engine.ops
        self._decoder = engine.decoder
        self._executor = Executor(engine, tp_group or TpGroup())
        config = engine.config
        self._sampler = Sampler(engine.folder, config.vocab_size, config.eos_token_ids)

    @torch.inference_mode()
    def warm_up(self) -> None:
        """Pays the costs of a first step. It writes to pages, so call it before any is in use."""
        request = TokenizedGenerateReqInput(sampling_params=SamplingParams())
        span = Span(Sequence(request, [0, 0], 2, pages=[*range(len(self.pool.groups))]), 0, 2, 1)
        with self._ops.step(self.threads):
            hidden, _ = self._executor.forward(self._decoder.embed([0, 0]), [span], [1], [])
            for rows in WARM_UP_ROWS if self._engine.graphs else (1,):
                self._decoder.logits(hidden.repeat(rows, 1))
        self._executor.mark()()
        self._sampler.warm_up(hidden.device)

    @torch.inference_mode()
    def run(self, batch: Batch) -> list[SpanResult]:
        """Does `launch`, `draw` and `collect` at once."""
        with self._executor.settling():
            results, work = self._select(batch, {})
            # This is outside the step, whose spinning threads would slow a vision tower.
            x = self._embed(work, None)
            with self._ops.step(self.threads):
                drawn = self._draw(self._forward(batch, results, work, x, None))
        return self.collect(drawn)

    @torch.inference_mode()
    def launch(self, batch: Batch, previous: Drawn | None) -> Launched:
        """Launches the pass. A span that awaits a token gets it from `previous`, or is left out."""
        with self._executor.settling():
            drawing = previous.work if previous else []
            sources = {span.sequence: index for index, (span, _) in enumerate(drawing)}
            results, work = self._select(batch, sources)
            on_device, rewinds = _awaited_tokens(
                work, sources, previous.draws if previous else None
            )
            return self._forward(batch, results, work, self._embed(work, on_device), rewinds)

    @torch.inference_mode()
    def draw(self, launched: Launched) -> Drawn:
        """Launches the draws, once the sequences have their tokens and before the next `launch`."""
        with self._executor.settling():
            drawing = [
                span.sequence for span, _ in launched.work if span.draws and not span.cancelled
            ]
            if waits := self._sampler.prepare(drawing):
                for span, result in launched.work:
                    result.retry_after = waits.get(span.sequence)
            return self._draw(launched)

    def collect(self, drawn: Drawn) -> list[SpanResult]:
        """Waits for the device. When it returns, the batch is no longer writing to any page."""
        drawn.wait()
        outcomes = drawn.draws.read() if drawn.draws else []
        for (_, result), outcome in zip(drawn.work, outcomes, strict=True):
            if isinstance(outcome, RequestError):
                result.error = outcome
            else:
                result.drawn = outcome
        if drawn.states is not None:
            _attach_states(drawn.work, drawn.states)
        return drawn.results

    @torch.inference_mode()
    def serve_experts(self) -> None:
        """Joins the step of the other ranks of its group, with an empty batch."""
        with self._ops.step(self.threads):
            self._executor.forward(self._ops.empty(0, self._engine.config.hidden_size), [], [], [])
        self._executor.mark()()

    def _select(self, batch: Batch, sources: dict[Sequence, int]) -> tuple[list[SpanResult], Work]:
        """Returns a result for each span, and the spans that can be computed now."""
        results = [SpanResult() for _ in batch.spans]
        waits = self._sampler.prepare(
            [span.sequence for span in batch.spans if span.draws and not span.awaits_token]
        )
        work = []
        for pair in zip(batch.spans, results, strict=True):
            span, result = pair
            if span.sequence in waits:
                result.retry_after = waits[span.sequence]
            elif not span.cancelled and (span.sequence in sources or not span.awaits_token):
                work.append(pair)
        return results, work

    def _embed(self, work: Work, on_device: DeviceTokens | None) -> Tensor:
        if not work:
            return self._ops.empty(0)
        return self._engine.embedder.embed(work, self.threads, on_device)

    def _forward(
        self, batch: Batch, results: list[SpanResult], work: Work, x: Tensor, rewinds: Tensor | None
    ) -> Launched:
        if not work:
            self._executor.copy(batch.copies)
            return Launched(results, [], [], x)
        spans = [span for span, _ in work]
        wanted = [*map(_wanted_rows, spans)]
        hidden, overflowed = self._executor.forward(x, spans, wanted, batch.copies, rewinds)
        if drafted := [spans[index] for index in overflowed if spans[index].draft]:
            for span in drafted:  # The token at fault may be a wrong draft token.
                span.draft = []
            return self._forward(batch, results, work, self._embed(work, None), None)
        for index in overflowed:
            work[index][1].error = _overflow_error(spans[index])
        return Launched(results, work, wanted, hidden)

    def _draw(self, launched: Launched) -> Drawn:
        hidden, wanted = launched.hidden, launched.wanted
        drawing: Work = []
        rows: list[int] = []
        for pair, count, end_row in zip(launched.work, wanted, accumulate(wanted), strict=True):
            span, result = pair
            if not count or span.cancelled or result.retry_after or result.error:
                continue
            if span.start < span.sequence.prompt_length and not span.sequence.generated:
                self._report_prompt(span, hidden[end_row - count : end_row], result)
            if span.draws and not result.error:
                drawing.append(pair)
                rows += (
                    range(end_row - 1 - len(span.draft), end_row) if span.draft else (end_row - 1,)
                )
        draws = states = None
        if drawing:
            if len(rows) < len(hidden):
                hidden = hidden[upload_indices(rows, hidden.device)]
            spans = [span for span, _ in drawing]
            draws = draw_and_verify(self._sampler, self._decoder.logits(hidden), spans)
            if any(span.sequence.request.return_hidden_states for span in spans):
                states = download(hidden)
        return Drawn(launched.results, drawing, draws, states, self._executor.mark())

    def _report_prompt(self, span: Span, hidden: Tensor, result: SpanResult) -> None:
        """Reports the prompt's logprobs and hidden states. `hidden` has the span's last rows."""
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


def _awaited_tokens(
    work: Work, sources: dict[Sequence, int], draws: Draws | None
) -> tuple[DeviceTokens | None, Tensor | None]:
    """Returns the tokens that spans await, and how far each row is from its planned position.

    Both are on the device. A span was planned as if the whole draft before it would be right.
    """
    awaited = [sources[span.sequence] if span.awaits_token else -1 for span, _ in work]
    if not draws or max(awaited, default=-1) < 0:
        return None, None
    counts = [span.end - span.start + len(span.draft) for span, _ in work]
    first_rows = [*accumulate(counts, initial=0)][:-1]
    table, device = np.array([first_rows, awaited], np.int64), draws.tokens.device
    rows, picks = upload(table.compress(table[1] >= 0, axis=1), device)
    # A draw that failed has no token, and the row that follows it will be ignored.
    on_device = DeviceTokens(rows, draws.tokens.index_select(0, picks).clamp_(min=0))
    if draws.rejected is None:
        return on_device, None
    padded = torch.nn.functional.pad(draws.rejected, (0, 1))  # The index -1 then finds 0.
    return on_device, padded[upload(table[1].repeat(counts), device)]


def _attach_states(work: Work, states: Tensor) -> None:
    end_row = 0
    for span, result in work:
        row, end_row = end_row, end_row + 1 + len(span.draft)
        if span.sequence.request.return_hidden_states:
            own = states[row:end_row].tolist()
            for depth, token in enumerate(result.drawn):
                token.hidden = own[depth if span.draft else 0]


def _first_scoring(span: Span) -> int:
    """Returns the span's first position that scores the next prompt token, or else its end."""
    start = scored_from(span.sequence.request, span.sequence.generated)
    return span.end if start is None else min(max(span.start, start), span.end)


def _wanted_rows(span: Span) -> int:
    """Returns how many of the span's last rows need their final hidden states."""
    drawing = 1 + len(span.draft) if span.draws else 0
    if span.start >= span.sequence.prompt_length or span.sequence.generated:
        return drawing
    first = span.start if span.sequence.request.return_hidden_states else _first_scoring(span)
    return max(span.end - first, drawing)


def _overflow_error(span: Span) -> RequestError:
    message = "The model's keys or values for this input do not fit the KV cache's 16-bit floats."
    if span.sequence.request.input_embeds:
        return RequestError(message, "input_embeds")
    return RequestError(message, status=500)
