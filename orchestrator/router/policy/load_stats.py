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
    seconds: float = 0.0  # This counts prefill, and decode for an answer of the mean length.


class _Arrival(NamedTuple):
    time: float
    size: Size
    prefill_seconds: float


class LoadStats:
    def __init__(self, fleet: Fleet, roles_are_kept: bool) -> None:
        self._fleet = fleet
        self._roles = (Role.PREFILL, Role.DECODE) if roles_are_kept else (None, None)
        self.mean_output_tokens = thresholds.INITIAL_OUTPUT_TOKENS
        self.fullness = 0.0  # This is the mean `decode_fullness` of the ranks that may decode.
        self.packed_ranks: list[RankView] = []  # These few, the fullest, could hold every stream.
        self.packed_set: set[RankView] = set()
        self.spare_ranks: list[RankView] = []
        self.is_sustained = False
        self._arrivals: deque[_Arrival] = deque(maxlen=thresholds.MAX_WINDOW_REQUESTS)
        self._sizes: list[Size] = []
        self._loads = self._totals = [0.0]  # These are running sums in the order of `_sizes`.
        self._offered_seconds = 0.0  # This sum of work decays over SUSTAINED_SECONDS.
        self._taken = self._last_work = -math.inf

    def count_arrival(self, size: Size, prefill_seconds: float, now: float) -> None:
        self._arrivals.append(_Arrival(now, size, prefill_seconds))
        self._offered_seconds += size.seconds

    def count_answer(self, tokens: int) -> None:
        error = max(1, tokens) - self.mean_output_tokens
        self.mean_output_tokens += thresholds.OUTPUT_SMOOTHING_SHARE * error

    def load_below(self, size: Size) -> float:
        """The fraction of the fleet's prefill time that smaller requests have lately asked for."""
        return self._loads[bisect_left(self._sizes, size)]

    def times_larger(self, size: Size) -> float:
        """Returns size / the mean size of recent smaller requests, or 1 if there were none."""
        count = bisect_left(self._sizes, size)
        return max(1.0, size.seconds * count / self._totals[count]) if count else 1.0

    def take(self, now: float) -> None:
        """Updates every figure. With T = SUSTAINED_SECONDS, load is sustained while:

        sum over arrivals of size * exp(-age / T) > SUSTAINED_LOAD_SHARE * T * ranks.
        """
        if not (ranks := self._fleet.pool(None, None)):
            return
        prefill, decode = (self._fleet.pool(role, None) or ranks for role in self._roles)
        self._choose_packed_ranks(decode)
        self._weigh_arrivals(prefill, now)
        if self.fullness or any(rank.load.prompts for rank in ranks):
            self._last_work = now
        self._offered_seconds *= math.exp((self._taken - now) / thresholds.SUSTAINED_SECONDS)
        self._taken = now
        load_share = self._offered_seconds / (thresholds.SUSTAINED_SECONDS * len(ranks))
        self.is_sustained = (
            len(ranks) >= thresholds.MIN_SUSTAINED_RANKS
            and load_share > thresholds.SUSTAINED_LOAD_SHARE
            and now - self._last_work < thresholds.SUSTAINED_IDLE_SECONDS
        )

    def _choose_packed_ranks(self, decode_ranks: list[RankView]) -> None:
        fullness = {rank: decode_fullness(rank) for rank in decode_ranks}
        total, ranks = sum(fullness.values()), sorted(fullness, key=lambda rank: -fullness[rank])
        self.fullness, needed = total / len(ranks), math.ceil(total)
        self.packed_ranks, self.packed_set = ranks[:needed], set(ranks[:needed])
        self.spare_ranks = ranks[needed : needed + thresholds.SPARE_PACKED_RANKS]

    def _weigh_arrivals(self, ranks: list[RankView], now: float) -> None:
        ttft_target = self._fleet.targets.first_token(ranks[0].beat.costs, 1)
        arrivals, window = self._arrivals, thresholds.ARRIVAL_WINDOW_TTFTS * ttft_target
        while arrivals and arrivals[0].time < now - window:
            arrivals.popleft()
        if len(arrivals) == thresholds.MAX_WINDOW_REQUESTS:
            window = max(window / 100, now - arrivals[0].time)
        capacity = window * sum(r.load.prompt_share(r.beat.costs, r.step_budget) for r in ranks)
        by_size = sorted(arrivals, key=attrgetter("size"))
        self._sizes = [arrival.size for arrival in by_size]
        self._loads = [*accumulate((a.prefill_seconds / capacity for a in by_size), initial=0.0)]
        self._totals = [*accumulate((size.seconds for size in self._sizes), initial=0.0)]
