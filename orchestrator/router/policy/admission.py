"""Decides whether a new request starts now, waits in the router, or is refused.

Work that cannot meet its targets makes other work miss them too, so under overload it is kept out
of the ranks, and goodput stays level. The largest requests are kept out first, since each takes the
place of several others. Fairness between tenants comes before both.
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
    """It refuses only if the operator has set a TTFT target. Otherwise late is better than none."""

    def __init__(self, load_stats: LoadStats, refuses: bool) -> None:
        self._load_stats = load_stats
        self._refuses = refuses
        self._waiting = FairQueue()
        self._last_arrival = self._last_try = -math.inf
        self._passed_seconds = 0.0  # This much work has started ahead of the queue's first request.

    def __len__(self) -> int:
        return len(self._waiting)

    def admits(self, job: Job, placement: Placement, now: float) -> bool:
        """Whether a request that has just arrived starts now."""
        self._last_arrival = now
        self._load_stats.count_arrival(placement.size, placement.prompt.seconds, now)
        if not placement.fits or self._crowds_out(placement, now):
            return False
        if placement.first_token > job.deadline and placement.prefill.load.prompts:
            return False
        # Within a tenant, passing the first request counts only once that one is overdue.
        first = self._waiting.first
        is_own = first and first.request.tenant == job.request.tenant
        if first and is_own and _is_overdue(first, now) and first.priority <= job.priority:
            self._passed_seconds += placement.size.seconds
        self._count_start(job, placement)
        return True

    def releases(self, job: Job, placement: Placement, now: float) -> bool:
        """Whether a waiting request starts now. If so, the caller must discard it."""
        if starts := self._takes_turn(job, placement, now) or self._may_start(job, placement, now):
            if job is self._waiting.first:
                self._passed_seconds = 0.0
            self._count_start(job, placement)
        return starts

    def refusal(self, job: Job, placement: Placement) -> RequestError | None:
        if self._refuses and placement.first_token > job.deadline:
            return RequestError("the server is too busy to answer within its target", status=429)
        return None

    def deadline(self, job: Job, now: float) -> float:
        """A late request has no deadline, unless its tenant is owed a turn, which renews it."""
        if now < job.deadline:
            return job.deadline
        return now + job.deadline - job.accepted if self._waiting.is_owed(job) else math.inf

    def defer(self, job: Job) -> None:
        self._waiting.add(job)

    def discard(self, job: Job) -> None:
        if job is self._waiting.first:
            self._passed_seconds = 0.0
        self._waiting.discard(job)

    def next_up(self, now: float, thorough: bool) -> Iterator[Job]:
        """Yields waiting requests to try, for as long as the caller starts and discards them.

        A `thorough` try looks past requests that cannot start, unless that may starve the first.
        """
        if not (first := self._waiting.first):
            return
        if not thorough and now - self._last_try < thresholds.RETRY_SECONDS:
            return
        self._last_try, stuck = now, 0
        limit = thresholds.LOOKAHEAD_REQUESTS if thorough and not _is_overdue(first, now) else 1
        while stuck < limit and (job := self._waiting.at(stuck)):
            count = len(self._waiting)
            yield job
            stuck += len(self._waiting) == count

    def _count_start(self, job: Job, placement: Placement) -> None:
        first = self._waiting.first
        if first and first.request.tenant != job.request.tenant:
            self._passed_seconds += placement.size.seconds
        self._waiting.count_start(job, placement.size.seconds)

    def _takes_turn(self, job: Job, placement: Placement, now: float) -> bool:
        """However large or late, a request does not give way to a tenant that has had more."""
        if not self._waiting.is_owed(job) or self.refusal(job, placement):
            return False
        if self._passed_seconds >= thresholds.FAIR_PASS_FACTOR * placement.size.seconds:
            return True
        return placement.fits and placement.first_token <= self.deadline(job, now)

    def _may_start(self, job: Job, placement: Placement, now: float) -> bool:
        max_passed_seconds = thresholds.OVERDUE_PASS_FACTOR * placement.size.seconds
        if _is_overdue(job, now) and self._passed_seconds >= max_passed_seconds:
            return True
        if not placement.fits:
            return False
        if placement.first_token <= job.deadline:
            return not self._crowds_out(placement, now)
        return self._has_unused_capacity(placement, now)

    def _has_unused_capacity(self, placement: Placement, now: float) -> bool:
        """A request that will be late whatever happens gets only what no other would use."""
        if self._load_below(placement) > thresholds.LATE_CROWDING_SHARE:
            return False
        prefill, decode = placement.prefill, placement.decode
        max_backlog_tokens = thresholds.LATE_BACKLOG_CHUNKS * prefill.beat.costs.chunk_tokens
        if prefill.load.backlog_seconds > prefill.beat.costs.prompt(0, max_backlog_tokens):
            return False
        if not decode.load.streams or now - self._last_arrival > thresholds.QUIET_SECONDS:
            return True
        step_seconds = decode.load.decode_step(decode.beat.costs)
        return step_seconds < thresholds.LATE_STEP_SHARE * decode.step_budget

    def _crowds_out(self, placement: Placement, now: float) -> bool:
        """Whether the request would take time that smaller ones, still to come, will need.

        load = the load of smaller requests + DOUBLING_SHARE * log2(size / their mean size)
        slack = 1 - max(decode fullness, predicted TTFT / time to the deadline)
        It would if (load - CROWDING_SHARE) / CROWDING_RANGE_SHARE > max(slack, 0).
        """
        times_larger = self._load_stats.times_larger(placement.size)
        doublings = min(math.log2(times_larger), thresholds.MAX_DOUBLINGS)
        load = self._load_below(placement) + thresholds.DOUBLING_SHARE * doublings
        if (excess := load - thresholds.CROWDING_SHARE) <= 0:
            return False
        ttft = placement.first_token - now
        waited_share = ttft / max(ttft, placement.prompt.deadline - now)
        slack = 1 - max(self._load_stats.fullness, waited_share)
        return slack < excess / thresholds.CROWDING_RANGE_SHARE

    def _load_below(self, placement: Placement) -> float:
        """The load of smaller requests, or 0 if the prefill rank would otherwise stand idle."""
        has_room = self._load_stats.fullness < thresholds.IDLE_FLEET_SHARE
        if has_room and not placement.prefill.load.prompts:
            return 0.0
        return self._load_stats.load_below(placement.size)


def _is_overdue(job: Job, now: float) -> bool:
    return now - job.accepted > thresholds.OVERDUE_SECONDS
