"""Decides whether a new request starts now, waits in the router, or is refused.

Starting work that cannot meet its targets makes other work miss them too, so under overload it is
kept out of the ranks. Then the rate of requests served in time stays level. The largest are
kept out first, since each takes the place of several others. Fairness between tenants comes before
both.
"""

import math
from collections.abc import Iterator

from orchestrator.router.job import Job
from orchestrator.router.policy import thresholds
from orchestrator.router.policy.load_stats import LoadStats
from orchestrator.router.policy.placement import Placement
from orchestrator.router.policy.queue import FairQueue
from wire_protocol.errors import RequestError


class Admission:
    """It refuses only if the operator has set the target. Else a late answer beats none."""

    def __init__(self, load_stats: LoadStats, refuses: bool) -> None:
        self._load_stats = load_stats
        self._refuses = refuses
        self._waiting = FairQueue()
        self._last_arrival = self._last_try = -math.inf
        self._passed = 0.0  # seconds of work that have gone ahead of an overdue or owed request

    def __len__(self) -> int:
        return len(self._waiting)

    def admits(self, job: Job, placement: Placement, now: float) -> bool:
        self._last_arrival = now
        self._load_stats.count_arrival(placement.size, placement.prompt.seconds, now)
        if not placement.fits or self._crowds_out(placement, now):
            return False
        if placement.first_token > job.deadline and placement.prefill.load.prompts:
            return False
        first = self._waiting.first
        is_own = first and first.request.tenant == job.request.tenant
        if first and is_own and _is_overdue(first, now) and first.priority <= job.priority:
            self._passed += placement.size.seconds
        self._count_start(job, placement)
        return True

    def refusal(self, job: Job, placement: Placement) -> RequestError | None:
        if self._refuses and placement.first_token > job.deadline:
            return RequestError("the server is too busy to answer within its target", status=429)
        return None

    def deadline(self, job: Job, now: float) -> float:
        """One that has missed its own has none, unless other tenants had its time."""
        if now >= job.deadline and self._waiting.is_owed(job):
            return now + job.deadline - job.accepted
        return job.deadline if now < job.deadline else math.inf

    def defer(self, job: Job) -> None:
        self._waiting.add(job)

    def discard(self, job: Job) -> None:
        if job is self._waiting.first:
            self._passed = 0.0
        self._waiting.discard(job)

    def next_up(self, now: float, thorough: bool) -> Iterator[Job]:
        """Yields requests to try. It goes on for as long as the caller starts and discards them."""
        if not (first := self._waiting.first):
            return
        if not thorough and now - self._last_try < thresholds.RETRY_SECONDS:
            return
        self._last_try, index = now, 0
        looks_ahead = thorough and not _is_overdue(first, now)  # or that might starve
        while index < (thresholds.LOOKAHEAD_REQUESTS if looks_ahead else 1) and (
            job := self._waiting.at(index)
        ):
            count = len(self._waiting)
            yield job
            index += len(self._waiting) == count

    def releases(self, job: Job, placement: Placement, now: float) -> bool:
        """Whether a waiting request starts now. The caller then discards it."""
        if starts := self._takes_turn(job, placement, now) or self._may_start(job, placement, now):
            if job is self._waiting.first:
                self._passed = 0.0
            self._count_start(job, placement)
        return starts

    def _count_start(self, job: Job, placement: Placement) -> None:
        first = self._waiting.first
        if first and first.request.tenant != job.request.tenant:
            self._passed += placement.size.seconds
        self._waiting.count_start(job, placement.size.seconds)

    def _takes_turn(self, job: Job, placement: Placement, now: float) -> bool:
        """However large or late it is, it does not give way to a tenant that has had more."""
        if not self._waiting.is_owed(job) or self.refusal(job, placement):
            return False
        if self._passed >= thresholds.FAIR_PASS_FACTOR * placement.size.seconds:
            return True
        return placement.fits and placement.first_token <= self.deadline(job, now)

    def _may_start(self, job: Job, placement: Placement, now: float) -> bool:
        if (
            _is_overdue(job, now)
            and self._passed >= thresholds.OVERDUE_PASS_FACTOR * placement.size.seconds
        ):
            return True
        if not placement.fits:
            return False
        if placement.first_token <= job.deadline:
            return not self._crowds_out(placement, now)
        # It is late whatever happens, so it gets only what would otherwise go unused.
        if self._load_below(placement) > thresholds.LATE_CROWDING_SHARE:
            return False
        prefill, decode = placement.prefill, placement.decode
        costs = prefill.beat.costs
        if prefill.load.backlog > costs.prompt(
            0, thresholds.LATE_BACKLOG_CHUNKS * costs.chunk_tokens
        ):
            return False
        if now - self._last_arrival > thresholds.QUIET_SECONDS:
            return True
        step = decode.load.decode_step(decode.beat.costs)
        return not decode.load.streams or step < thresholds.LATE_STEP_SHARE * decode.step_budget

    def _crowds_out(self, placement: Placement, now: float) -> bool:
        """Whether it would take the time that smaller requests, still to come, will need."""
        doublings = min(
            math.log2(self._load_stats.times_larger(placement.size)), thresholds.MAX_DOUBLINGS
        )
        if (
            excess := self._load_below(placement)
            + thresholds.DOUBLING_SHARE * doublings
            - thresholds.CROWDING_SHARE
        ) <= 0:
            return False
        slack = min(1 - self._load_stats.fullness, 1 - _share_waited(placement, now))
        return slack < excess / thresholds.CROWDING_RANGE_SHARE

    def _load_below(self, placement: Placement) -> float:
        if (
            not placement.prefill.load.prompts
            and self._load_stats.fullness < thresholds.IDLE_FLEET_SHARE
        ):
            return 0.0
        return self._load_stats.load_below(placement.size)


def _share_waited(placement: Placement, now: float) -> float:
    wait = placement.first_token - now
    return wait / max(wait, placement.prompt.deadline - now)


def _is_overdue(job: Job, now: float) -> bool:
    return now - job.accepted > thresholds.OVERDUE_SECONDS
