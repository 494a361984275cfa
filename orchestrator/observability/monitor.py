"""Turns request records into metrics, history, traces and log lines.

A token costs the router one `append`. The rest is done here in bulk: when a request ends, when a
slot of the history does, and when somebody looks.
"""

import logging
import time
from bisect import bisect_right
from collections import defaultdict, deque
from collections.abc import Callable
from functools import cache
from itertools import chain
from operator import sub

from prometheus_client import Counter

from orchestrator.observability import request_ids
from orchestrator.observability.history import History
from orchestrator.observability.metrics import Metrics
from orchestrator.observability.record import Outcome, RequestRecord
from wire_protocol.errors import RequestError

log = logging.getLogger(__name__)

RECENT_REQUESTS = 60
RECENT_REFUSALS = 20
ENDS_AT_ONCE = 64
OLDEST_ARRIVAL_SECONDS = 600.0  # A client may set `created_time`, and its clock may be wrong.


def _for_each_tenant(length: int) -> dict[str, deque[RequestRecord]]:
    return defaultdict(lambda: deque(maxlen=length))


class Monitor:
    """The open and recent request records, and the figures drawn from them. Use one thread."""

    def __init__(self) -> None:
        self.observers: list[Callable[[RequestRecord], None]] = []  # Each gets ended records.
        self.metrics = Metrics()
        self.history = History(time.monotonic())
        self.is_stopping = False  # A server that is stopping takes no new request.
        self.open_records: dict[RequestRecord, None] = {}
        self._ended = _for_each_tenant(RECENT_REQUESTS)
        # These are kept apart, so that a flood of them cannot hide the requests that were served.
        self._refused = _for_each_tenant(RECENT_REFUSALS)
        self._uncounted_ends: list[tuple[RequestRecord, float]] = []
        self._uncounted_gaps: list[float] = []
        self._uncounted_tokens = 0
        self._labelled = cache(Counter.labels)  # Each uncached call checks labels and takes a lock.

    @property
    def recent(self) -> list[RequestRecord]:
        """The records that ended last, in that order, and then the open ones, oldest first."""
        ended = sorted(
            chain(*self._ended.values(), *self._refused.values()),
            key=lambda record: record.ended or 0,
        )
        return [*ended, *self.open_records]

    @property
    def waiting(self) -> int:
        return sum(record.dispatched is None for record in self.open_records)

    def open(
        self, reply_id: str | None = None, choices: int = 1, created_time: float = 0.0
    ) -> RequestRecord:
        """`created_time` is by `time.time`, and 0 means now. Every record must be closed."""
        age = min(max(time.time() - created_time, 0), OLDEST_ARRIVAL_SECONDS) if created_time else 0
        caller = request_ids.current()
        record = RequestRecord(
            id=request_ids.log_name(reply_id),
            arrived=time.monotonic() - age,
            token_times=[[] for _ in range(choices)],
            traceparent=caller.traceparent if caller else None,
        )
        self.open_records[record] = None
        return record

    def close(self, record: RequestRecord, ending: Outcome | RequestError) -> None:
        """Only the first call for a record counts."""
        if record.outcome:
            return
        del self.open_records[record]
        record.ended = now = time.monotonic()
        record.outcome = ending if isinstance(ending, Outcome) else Outcome.of_status(ending.status)
        if isinstance(ending, RequestError) and record.outcome is Outcome.REFUSED:
            record.refusal = ending.message
            self._refused[record.tenant].append(record)
        else:
            self._ended[record.tenant].append(record)
        self._take_tokens(record)
        self._uncounted_ends.append((record, now))
        if len(self._uncounted_ends) >= ENDS_AT_ONCE:
            self._count_ends()
        # Other errors may quote the request. A refusal before any work would flood the log.
        is_lost = record.outcome is Outcome.REFUSED and record.dispatched is not None
        if isinstance(ending, RequestError) and (is_lost or record.outcome is Outcome.FAILED):
            log.error("request %s failed with %d: %s", record.id, ending.status, ending.message)
        for observe in self.observers:
            observe(record)
        if self.history.is_due(now):
            self.update()

    def refuse(self, message: str, status: int, tenant: str = "") -> RequestError:
        """Records a request that is turned away at once, and returns the error to raise for it."""
        error = RequestError(message, status=status)
        record = self.open()
        record.tenant = tenant
        self.close(record, error)
        return error

    def count_response(self, route: str, status: int) -> None:
        self._labelled(self.metrics.responses, route, status).inc()

    def update(self) -> None:
        """Brings the metrics, the history and the open records up to date."""
        self._count_ends()
        for record in self.open_records:
            self._take_tokens(record)
        gaps, self._uncounted_gaps = sorted(self._uncounted_gaps), []
        tokens, self._uncounted_tokens = self._uncounted_tokens, 0
        self.metrics.gaps.observe_sorted(gaps)
        self.metrics.output_tokens.inc(tokens)
        self.metrics.open.set(len(self.open_records))
        self.metrics.waiting.set(self.waiting)
        # Tokens of one step come together, and their gaps of 0 would hide how long a user waits.
        self.history.latest.gaps += gaps[bisect_right(gaps, 0) :]
        self.history.latest.counts.output_tokens += tokens
        if self.history.is_due(now := time.monotonic()):
            self.history.roll(now)

    def _take_tokens(self, record: RequestRecord) -> None:
        """Counts the new tokens. Each choice keeps its latest time, where its next gap starts."""
        if record.first_token is None:
            if not any(record.token_times):
                return
            record.first_token = min(times[0] for times in record.token_times if times)
            self._count_first_token(record, record.first_token - record.arrived)
        for times in record.token_times:
            if len(times) > 1:
                self._uncounted_gaps += map(sub, times[1:], times)
                record.gaps += len(times) - 1
                record.gap_seconds += times[-1] - times[0]
                del times[:-1]
        tokens = record.gaps + sum(map(len, record.token_times))
        if record.gap_target and tokens > record.output_tokens:
            self.history.latest.gap_targets.append(record.gap_target)
        self._uncounted_tokens += tokens - record.output_tokens
        record.output_tokens = tokens

    def _count_first_token(self, record: RequestRecord, ttft: float) -> None:
        self.metrics.ttft.observe(ttft)
        self.history.latest.ttfts.append(ttft)
        if record.ttft_target:
            self.history.latest.ttft_targets.append(record.ttft_target)
        if record.dispatched is not None:
            self.metrics.queued.observe(record.dispatched - record.arrived)

    def _count_ends(self) -> None:
        ends, self._uncounted_ends = self._uncounted_ends, []
        for record, ended in ends:
            self._count_end(record, ended)
            self._judge(record, ended)

    def _count_end(self, record: RequestRecord, now: float) -> None:
        metrics, counts = self.metrics, self.history.latest.counts
        self._labelled(metrics.requests, record.outcome).inc()
        if record.outcome is Outcome.COMPLETED:
            metrics.duration.observe(now - record.arrived)
        if record.first_token is not None:
            metrics.prompt_tokens.inc(record.prompt_tokens)
            metrics.cached_tokens.inc(record.cached_tokens)
            counts.prompt_tokens += record.prompt_tokens
            counts.cached_tokens += record.cached_tokens
        if record.recoveries or record.preemptions:
            metrics.recoveries.inc(record.recoveries)
            metrics.preemptions.inc(record.preemptions)
        for transport, tokens, seconds, size in record.handoffs:
            metrics.handoff.observe(seconds)
            if transport:
                metrics.handoff_tokens.labels(transport).inc(tokens)
                metrics.handoff_bytes.labels(transport).inc(size)

    def _judge(self, record: RequestRecord, now: float) -> None:
        """A request that the server gave no token has missed, unless its client left in time."""
        met: dict[str, bool] = {}
        if record.ttft_target and record.outcome is not Outcome.INVALID:
            if record.ttft is not None:
                met["ttft"] = record.ttft <= record.ttft_target
            elif record.outcome in (Outcome.REFUSED, Outcome.FAILED) or (
                now - record.arrived > record.ttft_target
            ):
                met["ttft"] = False
        if record.gap_target and record.mean_gap is not None:
            met["gap"] = record.mean_gap <= record.gap_target
        for target, is_met in met.items():
            self._labelled(self.metrics.targets, target, "met" if is_met else "missed").inc()
        if met:
            self.history.latest.counts.judged += 1
            self.history.latest.counts.in_target += all(met.values())
