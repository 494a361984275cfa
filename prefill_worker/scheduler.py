"""Chooses which prompts get memory, and which chunks of them run next."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from operator import attrgetter

from sortedcontainers import SortedKeyList

from engine_core.batch import Batch, Sequence, Span, SpanResult
from engine_core.inputs.tiles import tiles_in
from engine_core.kv_cache.page_keys import reuse_limit, scored_from
from engine_core.kv_cache.page_pool import PagePool
from wire_protocol.costs import Costs
from wire_protocol.outputs import PromptReport, Token

# These two are fractions of `Costs.chunk_tokens`.
LEAST_CHUNK = 1 / 32  # what prompts get even when streams fill the step
WORTHWHILE_CHUNK = 1 / 4  # a step with this much is not padded out, if that delays a first token
FILLED_STEP = 20  # a step gains little from more than FILLED_STEP * costs.step / costs.token tokens


@dataclass(slots=True)
class _PromptProgress:
    cached_tokens: int | None = None
    scored: list[Token] = field(default_factory=list)
    hidden: list[list[float]] = field(default_factory=list)


class PrefillScheduler:
    """Serves the earliest deadline first, within a priority.

    A long prompt is allowed more time than a short one, so short ones pass it, but only until its
    own deadline is the nearest. A prompt gets its pages at once, so it can always finish: in a
    sliding window, each page that it leaves behind pays for one ahead.
    """

    def __init__(
        self,
        pages: PagePool,
        fetch_prefix: Callable[[Sequence], bool],
        step_tokens: int = 0,
        max_num_batched_tokens: int | None = None,
    ) -> None:
        """By default, a step may grow from one chunk to `step_tokens`, as far as that saves time.

        `fetch_prefix` is given each newly admitted prompt, and says whether it has a remote prefix.
        """
        self._pages = pages
        self._step_tokens = step_tokens
        self._max_num_batched_tokens = max_num_batched_tokens
        self._fetch_prefix = fetch_prefix
        self._queue: SortedKeyList[Sequence, tuple[int, float]] = SortedKeyList(
            key=attrgetter("due")
        )
        self._admitted: dict[Sequence, _PromptProgress] = {}

    @property
    def running(self) -> int:
        return len(self._admitted)

    @property
    def waiting(self) -> int:
        return len(self._queue) - len(self._admitted)

    def add(self, sequence: Sequence) -> None:
        """Queues a prompt. One that comes with its pages needs no admission."""
        if sequence.pages:
            self._admitted[sequence] = _PromptProgress()
        self._queue.add(sequence)

    def discard(self, sequence: Sequence) -> None:
        self._queue.discard(sequence)
        self._admitted.pop(sequence, None)

    def postpone(self, sequence: Sequence, deadline: float) -> None:
        self._queue.remove(sequence)
        sequence.deadline = max(sequence.deadline, deadline)
        self._queue.add(sequence)

    def fill(
        self, batch: Batch, costs: Costs, seconds: float, spare: int, seats: float = math.inf
    ) -> None:
        """Adds prompt tokens to `batch`, and about `seconds` of work at most.

        A prompt is admitted only if it leaves `spare` pages free, and fewer than `seats` run.
        """
        most, least = self._most_tokens(costs, batch), max(1, int(costs.chunk_tokens * LEAST_CHUNK))
        added = finished = 0
        for place, sequence in enumerate(self._queue):
            if added >= most or (added and seconds <= 0):
                break
            if added >= costs.chunk_tokens * WORTHWHILE_CHUNK and batch.spans[-1].draws:
                # Going on delays each finished prompt by the next one's time, and stopping costs
                # each prompt in the queue the fixed part of one more step.
                delay = costs.token * min(len(sequence.tokens) - sequence.computed, most - added)
                saving = (len(self._queue) - place) * costs.step
                if self._step_tokens <= costs.chunk_tokens or finished * delay >= saving:
                    break
            if sequence not in self._admitted and (
                self.running >= seats or not self._admit(sequence, spare)
            ):
                seats = 0  # nothing overtakes a prompt that waits for memory, or it might starve
                continue
            start = sequence.pending.end if sequence.pending else sequence.computed
            if sequence.paused or start == (end := self._pages.reserved_tokens(sequence)):
                continue
            seconds -= costs.context * start + costs.draw
            token_seconds = costs.token + costs.pair * start
            size = min(end - start, most - added)
            if size * token_seconds > seconds:
                size = min(size, max(int(seconds / token_seconds), least - added))
                seconds = 0
            if size <= 0:
                break
            if tiles := tiles_in(sequence.request, start, start + size):
                # A tile of an image takes far longer than a chunk, so it gets a step to itself.
                if added:
                    break
                size, seconds = tiles[1].start - start if tiles[1:] else size, 0
            batch.spans.append(Span(sequence, start, start + size, _draws(sequence, start + size)))
            added, seconds = added + size, seconds - size * token_seconds
            finished += batch.spans[-1].draws > 0

    def owns(self, sequence: Sequence) -> bool:
        return sequence in self._admitted

    def advance(self, span: Span, result: SpanResult) -> PromptReport | None:
        """Records a finished chunk. After the last one, lets go of the prompt and reports it."""
        sequence, progress = span.sequence, self._admitted[span.sequence]
        if progress.cached_tokens is None:
            progress.cached_tokens = span.start
        progress.scored += result.scored
        progress.hidden += result.hidden
        if span.end < len(sequence.tokens):
            return None
        self.discard(sequence)
        if (start := scored_from(sequence.request, sequence.generated)) is not None:
            progress.scored.insert(0, Token(sequence.tokens[start]))
        return PromptReport(sequence.rid, progress.cached_tokens, progress.scored, progress.hidden)

    def _most_tokens(self, costs: Costs, batch: Batch) -> int:
        if self._max_num_batched_tokens:
            return max(self._max_num_batched_tokens - len(batch.spans), 1)
        repaid = int(FILLED_STEP * costs.step / costs.token)
        return max(costs.chunk_tokens, min(repaid, self._step_tokens))

    def _admit(self, sequence: Sequence, spare: int) -> bool:
        limit = reuse_limit(sequence.request, len(sequence.tokens), sequence.generated)
        if not self._pages.admit(sequence, limit, spare):
            return False
        if not self._fetch_prefix(sequence):  # a fetch would write into the tail's page
            self._pages.reuse_tail(sequence, limit)
        self._admitted[sequence] = _PromptProgress()
        return True


def _draws(sequence: Sequence, end: int) -> int:
    params = sequence.request.sampling_params
    return params.n if end == len(sequence.tokens) and params.max_new_tokens else 0
