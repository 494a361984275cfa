"""Chooses which prompts get memory, and which chunks of them run next."""

from dataclasses import dataclass, field

from engine_core.batch import PAGE_TOKENS, Batch, Sequence, Span, SpanResult
from engine_core.fair_queue import FairQueue
from engine_core.pages import PageTable
from wire_protocol.outputs import PromptReport, Token


@dataclass(slots=True)
class _Progress:
    cached_tokens: int
    scored: list[Token] = field(default_factory=list)
    hidden: list[list[float]] = field(default_factory=list)


class PrefillScheduler:
    """A prompt gets all its pages with its first chunk, so an admitted prompt always finishes."""

    def __init__(self, pages: PageTable) -> None:
        self._pages = pages
        self._queue = FairQueue()
        self._admitted: dict[Sequence, _Progress] = {}

    @property
    def running(self) -> int:
        return len(self._admitted)

    @property
    def waiting(self) -> int:
        return len(self._queue) - len(self._admitted)

    def add(self, sequence: Sequence) -> None:
        """Queues a prompt. One that comes with its pages needs no admission."""
        if sequence.pages:
            self._admitted[sequence] = _Progress(sequence.computed)
            known = sequence.computed
        else:
            known = len(self._pages.lookup(sequence, _reuse_limit(sequence))) * PAGE_TOKENS
        self._queue.add(sequence, len(sequence.tokens) - known)

    def discard(self, sequence: Sequence) -> None:
        self._queue.discard(sequence)
        self._admitted.pop(sequence, None)

    def fill(self, batch: Batch, budget: int, spare: int, admitting: bool) -> None:
        """Adds up to `budget` prompt tokens to `batch`, keeping `spare` pages from new prompts."""
        for sequence in self._queue:
            if budget <= 0:
                break
            if sequence not in self._admitted:
                # Nothing overtakes a prompt that waits for memory, or it might wait for ever.
                admitting = admitting and self._admit(sequence, spare)
                if not admitting:
                    continue
            if sequence.paused:
                continue
            end = min(len(sequence.tokens), sequence.computed + budget)
            batch.spans.append(Span(sequence, sequence.computed, end, _draws(sequence, end)))
            budget -= end - sequence.computed

    def owns(self, sequence: Sequence) -> bool:
        return sequence in self._admitted

    def advance(self, rid: str, span: Span, result: SpanResult) -> PromptReport | None:
        """Records a finished chunk. After the last one, lets go of the prompt and reports it."""
        sequence, progress = span.sequence, self._admitted[span.sequence]
        self._queue.charge(span.end - span.start)
        progress.scored += result.scored
        progress.hidden += result.hidden
        if span.end < len(sequence.tokens):
            return None
        self.discard(sequence)
        if (start := _scored_from(sequence)) is not None:
            progress.scored.insert(0, Token(sequence.tokens[start]))
        return PromptReport(rid, progress.cached_tokens, progress.scored, progress.hidden)

    def _admit(self, sequence: Sequence, spare: int) -> bool:
        if not self._pages.admit(sequence, _reuse_limit(sequence), spare):
            return False
        self._admitted[sequence] = _Progress(sequence.computed)
        return True


def _scored_from(sequence: Sequence) -> int | None:
    request = sequence.request
    wanted = request.return_logprob and request.logprob_start_len >= 0 and not sequence.generated
    return request.logprob_start_len if wanted else None


def _reuse_limit(sequence: Sequence) -> int:
    """Cached KV can stand in only for positions whose outputs nobody needs."""
    if sequence.request.return_hidden_states and not sequence.generated:
        return 0
    start = _scored_from(sequence)
    return len(sequence.tokens) - 1 if start is None else start


def _draws(sequence: Sequence, end: int) -> int:
    params = sequence.request.sampling_params
    return params.n if end == len(sequence.tokens) and params.max_new_tokens else 0
