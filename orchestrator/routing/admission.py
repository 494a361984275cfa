"""Decides whether a new request starts now, waits in the router, or is refused.

Starting work that cannot meet its targets makes other work miss them too, so under overload it is
kept out of the ranks. Then the rate of requests served in time stays level.
"""

import math
from collections.abc import Iterator

from sortedcontainers import SortedKeyList

from orchestrator.routing.job import Job
from orchestrator.routing.placement import OVERDUE_SECONDS, Demand, Placement
from wire_protocol.errors import RequestError

LOOKAHEAD = 8  # requests tried behind one that cannot start, as their pins may differ
OVERDUE_TURN = 16  # an overdue request is passed by at most this many new ones
RETRY_SECONDS = 0.02  # between tries, as each costs a placement
QUIET_SECONDS = 1.0
# While requests keep coming, those that are late already may fill only this much of a step.
LATE_SHARE = 0.5


class Admission:
    """It refuses only if the operator has set the target. Else a late answer beats none."""

    def __init__(self, refuses: bool) -> None:
        self._refuses = refuses
        self._waiting: SortedKeyList[Job, tuple[int, float]] = SortedKeyList(
            key=lambda job: (job.request.priority, job.accepted)
        )
        self._last_arrival = self._last_try = -math.inf
        self._passes = 0

    def __len__(self) -> int:
        return len(self._waiting)

    def admits(self, demand: Demand, placement: Placement, now: float) -> bool:
        self._last_arrival = now
        if not placement.fits:
            return False
        if placement.first_token > demand.deadline and placement.prefill.load.prompts:
            return False
        first = self._waiting[0] if self._waiting else None
        if first and _is_overdue(first, now) and first.request.priority <= demand.request.priority:
            self._passes += 1
            return self._passes <= OVERDUE_TURN
        return True

    def refusal(self, job: Job, placement: Placement) -> RequestError | None:
        if self._refuses and placement.first_token > job.deadline:
            return RequestError("the server is too busy to answer within its target", status=429)
        return None

    def deadline(self, job: Job, now: float) -> float:
        """One that has missed its own has none."""
        return job.deadline if now < job.deadline else math.inf

    def defer(self, job: Job) -> None:
        self._waiting.add(job)

    def discard(self, job: Job) -> None:
        if self._waiting and job is self._waiting[0]:
            self._passes = 0
        self._waiting.discard(job)

    def next_up(self, now: float, thorough: bool) -> Iterator[Job]:
        """Yields requests to try. It goes on for as long as the caller starts and discards them."""
        if not self._waiting or (not thorough and now - self._last_try < RETRY_SECONDS):
            return
        self._last_try, index = now, 0
        looks_ahead = thorough and not _is_overdue(self._waiting[0], now)  # or that might starve
        while index < min(len(self._waiting), LOOKAHEAD if looks_ahead else 1):
            count = len(self._waiting)
            yield self._waiting[index]
            index += len(self._waiting) == count

    def releases(self, job: Job, placement: Placement, now: float) -> bool:
        if not placement.fits:
            return False
        if placement.first_token <= job.deadline:
            return True
        if self._passes >= OVERDUE_TURN and _is_overdue(job, now):
            return True
        # It is late whatever happens, so it gets only what would otherwise go unused.
        prefill, decode = placement.prefill, placement.decode
        costs = prefill.beat.costs
        if prefill.load.backlog > costs.prompt(0, 2 * costs.chunk_tokens):
            return False
        if now - self._last_arrival > QUIET_SECONDS:
            return True
        step = decode.load.decode_step(decode.beat.costs)
        return not decode.load.streams or step < LATE_SHARE * decode.step_budget


def _is_overdue(job: Job, now: float) -> bool:
    return now - job.accepted > OVERDUE_SECONDS
