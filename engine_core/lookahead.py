"""Keeps a GPU busy between decode steps, while the rank reports tokens and picks its next batch.

As soon as a step's tokens are drawn, the next forward pass starts on the guess that the same
sequences go on. It keeps its KV in scratch slots, and so writes no page: a wrong guess only wastes
time. When a later batch asks for one of those rows, the KV is copied to the page that it names.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from torch import Tensor

from engine_core.batch import Sequence, Span, SpanResult
from engine_core.engine import Engine, Step
from engine_core.ops.interface import Segment
from engine_core.passes import Passes


class _Guess(NamedTuple):
    row: int
    position: int
    token: int


class Lookahead:
    def __init__(self, engine: Engine, passes: Passes) -> None:
        self._engine = engine
        self._passes = passes
        # Ranks that share experts would hold back their tokens until the slowest had joined in.
        wanted = engine.mesh.shard.dp_size == 1 and not engine.config.input_hook
        self._max_rows = engine.graphs.max_rows if engine.graphs and wanted else 0
        self._guesses: dict[Sequence, _Guess] = {}
        self._hidden = engine.ops.empty(0)

    def suits(self, spans: list[Span]) -> bool:
        """Drafts are left for the next step only if a pass has already been spent on this one."""
        if not self._guesses and any(span.draft for span in spans):
            return False
        return len(spans) <= self._max_rows and all(
            span.sequence.generated and span.draws == span.end - span.start == 1 for span in spans
        )

    def forget(self) -> None:
        self._guesses = {}

    def claim(
        self, spans: list[Span], copies: list[tuple[int, int]]
    ) -> tuple[list[int], Tensor] | None:
        """The spans that were computed ahead, if any, and their final states. Makes the copies."""
        found, kept = [], []
        for index, span in enumerate(spans):
            guess, sequence = self._guesses.get(span.sequence), span.sequence
            if guess and guess[1:] == (span.start, sequence.tokens[span.start]):
                found.append(index)
                slot = Segment(sequence.pages, span.start, span.end).slot(span.start)
                kept.append((guess.row, slot))
        self.forget()
        if not found:
            return None
        self._passes.begin(Step(copies=copies, kept=kept), computes=False)
        return found, self._hidden[self._engine.ops.indices([row for row, _ in kept])]

    @contextmanager
    def drawing(self, spans: list[Span], results: list[SpanResult]) -> Iterator[None]:
        """Surrounds the draws. A span that was put off is computed ahead as it stands."""
        going: list[tuple[Sequence, int, SpanResult]] = []
        for span, result in zip(spans, results, strict=True):
            sequence = span.sequence
            limit = sequence.request.sampling_params.max_new_tokens or 0
            if result.retry_after:
                going.append((sequence, span.start, result))
            elif sequence.generated + 1 < limit and span.end < self._engine.config.max_positions:
                going.append((sequence, span.end, result))
        if not going:
            yield
            return
        # Staged before the draws, which are the first thing to wait for the GPU.
        segments = [
            Segment(sequence.pages, position, position + 1) for sequence, position, _ in going
        ]
        finish = self._passes.begin(Step(segments=segments, wanted=[1] * len(going), ahead=True))
        try:
            yield
        finally:
            tokens = [
                result.drawn[0].id if result.drawn else sequence.tokens[-1]
                for sequence, _, result in going
            ]
            self._hidden, _ = finish(self._engine.decoder.embed(tokens))
            self._guesses = {
                sequence: _Guess(row, position, tokens[row])
                for row, (sequence, position, _) in enumerate(going)
            }
