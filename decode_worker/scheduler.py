"""Chooses which handoffs get memory, and which sequences give it up when it runs short."""

from operator import attrgetter

from sortedcontainers import SortedKeyList

from engine_core.batch import Batch, Sequence, Span
from engine_core.kv_cache.page_pool import PagePool

_EXPENDABILITY = attrgetter("request.priority", "request.created_time", "choice")


class DecodeScheduler:
    def __init__(self, pages: PagePool, max_num_seqs: int) -> None:
        self._pages = pages
        self._max_num_seqs = max_num_seqs
        self._offered: SortedKeyList[Sequence, tuple[int, float]] = SortedKeyList(
            key=attrgetter("due")
        )
        self._arriving: set[Sequence] = set()
        self._running: dict[Sequence, None] = {}

    @property
    def running(self) -> int:
        return len(self._running) + len(self._arriving)

    @property
    def waiting(self) -> int:
        return len(self._offered)

    @property
    def seats(self) -> int:
        """The number of further streams that a step could hold. Forks can make it negative."""
        return self._max_num_seqs - self.running

    @property
    def spare_pages(self) -> int:
        """The pages that admission leaves free, so that no stream is pre-empted at once."""
        return self.running * self._pages.groups.count

    def expect(self, sequence: Sequence) -> None:
        """Queues a handoff for memory. Its source must hold its own pages first."""
        self._offered.add(sequence)

    def admit(self) -> list[Sequence]:
        """Reserves the pages that this rank's cache lacks, for as many handoffs as fit."""
        admitted = []
        while self._offered and self.seats > 0:
            sequence = self._offered[0]
            if not self._pages.admit_handoff(sequence, self.spare_pages):
                break
            self._offered.discard(sequence)
            self._arriving.add(sequence)
            admitted.append(sequence)
        return admitted

    def fork(self, parent: Sequence, choice: int, token: int) -> Sequence:
        """Starts decoding one choice of a finished prompt, on the prompt's own pages."""
        child = Sequence(parent.request, [*parent.tokens, token], parent.prompt_length, choice)
        self._pages.share(parent, child, parent.computed)
        self._running[child] = None
        return child

    def discard(self, sequence: Sequence) -> None:
        self._offered.discard(sequence)
        self._arriving.discard(sequence)
        self._running.pop(sequence, None)

    def fill(self, batch: Batch, may_preempt: bool) -> list[Sequence] | None:
        """Adds a row for each running sequence, up to the limit.

        Returns the sequences that it pre-empted, with their pages released. Returns None if it
        needs to pre-empt and may not.
        """
        preempted, page_tokens = [], self._pages.page_tokens
        waiting = sorted(self._running, key=_EXPENDABILITY, reverse=True)
        while waiting and len(batch.spans) < self._max_num_seqs:
            sequence = waiting[-1]
            pending = sequence.pending
            position = pending.reach if pending else sequence.computed
            if sequence.paused or (pending and not tokens_left(sequence, position)):
                waiting.pop()
            # The page that the span in flight ends in is already the sequence's own.
            elif (pending and position % page_tokens) or self._pages.grow(sequence, position):
                batch.spans.append(Span(waiting.pop(), position, position + 1, 1, bool(pending)))
            elif not may_preempt:
                return None
            else:
                victim = waiting.pop(0)
                self._pages.release(victim.pages)
                victim.pages = []
                preempted.append(victim)
        return preempted


def tokens_left(sequence: Sequence, position: int) -> int:
    """Returns how many tokens `max_new_tokens` allows after the one at `position`."""
    limit = sequence.request.sampling_params.max_new_tokens or 0
    return sequence.prompt_length + limit - 1 - position
