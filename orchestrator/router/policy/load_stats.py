"""The load on the fleet as a whole, summed up once a heartbeat so that no placement has to."""

import math
from bisect import bisect_left
from collections import deque
from itertools import accumulate
from operator import attrgetter
from typing import NamedTuple

from orchestrator.router.fleet import Fleet, RankView
from orchestrator.router.policy import thresholds
from orchestrator.router.policy.roles import decode_fullness
from wire_protocol.ranks import Role


class Size(NamedTuple):
    """Orders requests by their claim on a full fleet, the strongest first."""

    priority: int = 0
    seconds: float = 0.0  # of prefill, and of decode for an answer of typical length


class _Arrival(NamedTuple):
    time: float
    size: Size
    prefill_seconds: float


class LoadStats:
    def __init__(self, fleet: Fleet, roles_are_kept: bool) -> None:
        self._fleet = fleet
        self._roles = (Role.PREFILL, Role.DECODE) if roles_are_kept else (None, None)
        self.typical_output = thresholds.INITIAL_OUTPUT_TOKENS
        self.fullness = 0.0  # of the ranks that may decode
        self.hosts: list[RankView] = []  # the fewest that could hold every stream, fullest first
        self.host_set: set[RankView] = set()
        self.spare_hosts: list[RankView] = []
        self.is_sustained = False
        self._arrivals: deque[_Arrival] = deque(maxlen=thresholds.MAX_WINDOW_REQUESTS)
        self._sizes: list[Size] = []
        self._loads = self._totals = [0.0]  # running sums over those sizes
        self._offered = 0.0  # seconds of work, fading
        self._taken = self._last_work = -math.inf

    def count_arrival(self, size: Size, prefill_seconds: float, now: float) -> None:
        self._arrivals.append(_Arrival(now, size, prefill_seconds))
        self._offered += size.seconds

    def count_answer(self, tokens: int) -> None:
        self.typical_output += thresholds.OUTPUT_SMOOTHING_SHARE * (
            max(1, tokens) - self.typical_output
        )

    def load_below(self, size: Size) -> float:
        """The share of the time left for prompts, that smaller requests have lately asked for."""
        return self._loads[bisect_left(self._sizes, size)]

    def times_larger(self, size: Size) -> float:
        """Than the mean of those smaller requests."""
        count = bisect_left(self._sizes, size)
        return max(1.0, size.seconds * count / self._totals[count]) if count else 1.0

    def assume_full_load(self, now: float) -> None:
        """As if traffic had been running up to `now`."""
        self._offered = thresholds.SUSTAINED_SECONDS * len(self._fleet.pool(None, None))
        self._taken = self._last_work = now
        self.take(now)

    def take(self, now: float) -> None:
        if not (ranks := self._fleet.pool(None, None)):
            return
        readers, decoders = (self._fleet.pool(role, None) or ranks for role in self._roles)
        self._choose_hosts(decoders)
        self._weigh_arrivals(readers, now)
        if self.fullness or any(rank.load.prompts for rank in ranks):
            self._last_work = now
        self._offered *= math.exp((self._taken - now) / thresholds.SUSTAINED_SECONDS)
        self._taken = now
        self.is_sustained = (
            len(ranks) >= thresholds.MIN_SUSTAINED_RANKS
            and self._offered
            > thresholds.SUSTAINED_LOAD_SHARE * thresholds.SUSTAINED_SECONDS * len(ranks)
            and now - self._last_work < thresholds.SUSTAINED_IDLE_SECONDS
        )

    def _choose_hosts(self, decoders: list[RankView]) -> None:
        fullness = {rank: decode_fullness(rank) for rank in decoders}
        total, ranks = sum(fullness.values()), sorted(decoders, key=lambda rank: -fullness[rank])
        self.fullness, needed = total / len(ranks), math.ceil(total)
        self.hosts, self.spare_hosts = (
            ranks[:needed],
            ranks[needed : needed + thresholds.SPARE_PACKED_RANKS],
        )
        self.host_set = set(self.hosts)

    def _weigh_arrivals(self, readers: list[RankView], now: float) -> None:
        arrivals = self._arrivals
        window = thresholds.ARRIVAL_WINDOW_TTFTS * self._fleet.targets.first_token(
            readers[0].beat.costs, 1
        )
        while arrivals and arrivals[0].time < now - window:
            arrivals.popleft()
        if len(arrivals) == thresholds.MAX_WINDOW_REQUESTS:
            window = max(window / 100, now - arrivals[0].time)
        capacity = window * sum(r.load.prompt_share(r.beat.costs, r.step_budget) for r in readers)
        by_size = sorted(arrivals, key=attrgetter("size"))
        self._sizes = [arrival.size for arrival in by_size]
        self._loads = [*accumulate((a.prefill_seconds / capacity for a in by_size), initial=0.0)]
        self._totals = [*accumulate((size.seconds for size in self._sizes), initial=0.0)]
