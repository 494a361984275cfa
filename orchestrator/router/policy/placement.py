"""A placement, and the predictions from which every strategy makes one."""

import math
import random
from dataclasses import dataclass, field
from functools import cached_property
from itertools import islice
from operator import itemgetter

from orchestrator.router.fleet import Fleet, RankView
from orchestrator.router.policy import thresholds
from orchestrator.router.policy.load import QueuedPrompt
from orchestrator.router.policy.load_stats import LoadStats, Size
from orchestrator.router.policy.pins import Pins
from prefill_worker.scheduler import LEAST_CHUNK
from wire_protocol.ranks import Role
from wire_protocol.request import TokenizedGenerateReqInput


@dataclass(slots=True, frozen=True)
class Demand:
    """What a request asks of the ranks."""

    request: TokenizedGenerateReqInput
    tokens: int  # This many need KV before the next token can be sampled.
    keys: list[bytes]  # These name the leading pages that may come from a cache.
    streams: int  # This is 0 if the request ends with its first token.
    accepted: float
    deadline: float  # The first token is due then. It is infinite once the request is late.


@dataclass(slots=True)
class Placement:
    prefill: RankView
    decode: RankView
    prompt: QueuedPrompt  # This is the request's entry in the prefill rank's queue.
    prefix_holder: RankView | None = None  # The prefill rank fetches `prefix_pages` from this one.
    prefix_pages: int = 0
    fits: bool = True  # No stream would miss the gap target, and no other prompt its deadline.
    first_token: float = 0.0  # The first token is predicted for this time.
    size: Size = field(default_factory=Size)

    @property
    def is_in_time(self) -> bool:
        return self.fits and self.first_token <= self.prompt.deadline


@dataclass
class Candidates:
    """Samples ranks for one request, and predicts how it would fare on each. It changes no load."""

    fleet: Fleet
    load_stats: LoadStats
    rng: random.Random
    disaggregate: str
    demand: Demand
    now: float
    colocate: bool = False  # A handoff has failed, so the decode rank should prefill too.

    def __post_init__(self) -> None:
        self.pins = Pins.of(self.demand.request)
        self.max_output_tokens = self.demand.request.sampling_params.max_new_tokens or 0
        self._prefix_pages, holders = self.fleet.prefixes.deepest(self.demand.keys)
        self._holders = list(islice(reversed(holders), thresholds.SAMPLED_HOLDER_RANKS))
        self._can_decode: dict[RankView, bool] = {}

    def sample(self, role: Role | None, pin: int | None) -> list[RankView]:
        """Returns a small pool whole, and of a large one, the prefix's holders and a few others."""
        pool = self.fleet.pool(role, pin)
        if (some := self.sample_from(pool)) is pool:
            return pool
        return [holder for holder in self._holders if holder.matches(role, pin)] + some

    def sample_from(self, ranks: list[RankView]) -> list[RankView]:
        is_small = len(ranks) <= thresholds.SAMPLED_RANKS + thresholds.SAMPLED_HOLDER_RANKS
        return ranks if is_small else self.rng.choices(ranks, k=thresholds.SAMPLED_RANKS)

    @cached_property
    def decode_rank(self) -> RankView | None:
        """The rank to hand off to: the one with the shortest gap, of those with room if any has."""
        role, pin = None if self.disaggregate == "never" else Role.DECODE, self.pins.decode
        ranks = sorted(self.sample(role, pin) or self.sample(None, pin), key=self.gap_seconds)
        spare = self.sample(Role.PREFILL, pin) if self.disaggregate == "auto" else []
        # Streams spill over to the same prefill rank, so that the others keep their long steps.
        spare = sorted(spare, key=lambda rank: (-rank.load.streams, len(rank.load.prompts)))
        return next(filter(self.can_decode, ranks + spare), ranks[0] if ranks else None)

    def gap_seconds(self, rank: RankView) -> float:
        """Predicts gap = decode step + time to copy the uncached KV / mean output tokens."""
        costs = rank.beat.costs
        copy_seconds = rank.copy_seconds(self.demand.tokens - self.cached_tokens(rank))
        return rank.load.decode_step(costs) + copy_seconds / self.load_stats.mean_output_tokens

    def cached_tokens(self, rank: RankView) -> int:
        if not self._prefix_pages:
            return 0
        pages = self.fleet.prefixes.depth(rank, self.demand.keys, self._prefix_pages)
        return pages * rank.beat.page_tokens

    def can_decode(self, rank: RankView) -> bool:
        """Whether the rank can take the streams, with no missed target and no lack of pages."""
        if rank not in self._can_decode:
            self._can_decode[rank] = not self.demand.streams or self._has_room_to_decode(rank)
        return self._can_decode[rank]

    def best_first(self, ranks: list[RankView], keep_roles: bool = False) -> list[Placement]:
        """Returns a placement of both phases on each rank: those in time first, then by cost.

        cost = time to the first token + the delay to every prompt that this one would pass

        With `keep_roles`, a decode rank costs PENALTY_FACTOR * cost + PENALTY_STEPS * step, unless
        it has no streams to disturb and holds a prefix of the prompt.
        """
        weighed = sorted((self._weigh(rank, keep_roles) for rank in ranks), key=itemgetter(0))
        return [placement for _, placement in weighed]

    def _weigh(self, rank: RankView, keep_roles: bool) -> tuple[tuple[bool, float], Placement]:
        demand, now, load, costs = self.demand, self.now, rank.load, rank.beat.costs
        seconds, cached, holder = self._prefill_work(rank)
        prompt = self._queue_entry(rank, seconds + costs.draw, cached)
        forecast = load.forecast(costs, rank.step_budget, prompt, now)
        held = rank.beat.cache_groups.prompt_tokens(demand.tokens, rank.beat.page_tokens)
        fits = not forecast.makes_late and _has_pages(rank, held, 1.0)
        if load.streams:
            fits &= load.decode_step(costs) + prompt.min_chunk_seconds <= rank.step_budget
        cost = forecast.ttft_seconds + forecast.delay_seconds
        is_idle_holder = cached and not holder and not load.streams
        if keep_roles and rank.group.role == Role.DECODE and not is_idle_holder:
            cost *= thresholds.DECODE_RANK_PENALTY_FACTOR
            cost += thresholds.DECODE_RANK_PENALTY_STEPS * costs.step
        size = Size(demand.request.priority, seconds + self._decode_seconds)
        first = now + forecast.ttft_seconds
        placement = Placement(rank, rank, prompt, holder, self._prefix_pages, fits, first, size)
        return (not placement.is_in_time, cost), placement

    def _prefill_work(self, rank: RankView) -> tuple[float, int, RankView | None]:
        """Returns the prompt's seconds, its cached tokens, and any rank to fetch those from."""
        costs, tokens, cached = rank.beat.costs, self.demand.tokens, self.cached_tokens(rank)
        seconds = costs.prompt(cached, tokens)
        remote = self._prefix_pages * rank.beat.page_tokens
        if cached < remote and self.fleet.traits.pulls_any_kv:
            # A fetch is a few messages as well as its bytes, so it must save more than a step.
            fetching = (
                costs.step + rank.copy_seconds(remote - cached) + costs.prompt(remote, tokens)
            )
            if fetching < seconds and (holder := next(filter(rank.can_pull, self._holders), None)):
                return fetching, remote, holder
        return seconds, cached, None

    @cached_property
    def _decode_seconds(self) -> float:
        demand, costs = self.demand, self.fleet.pool(None, None)[0].beat.costs
        tokens = min(self.max_output_tokens, self.load_stats.mean_output_tokens)
        return tokens * costs.streams(demand.streams, demand.streams * demand.tokens)

    def _queue_entry(self, rank: RankView, seconds: float, cached: int) -> QueuedPrompt:
        """A prompt is due as soon as its uncached tokens alone would be. A late one goes last."""
        demand, costs, due = self.demand, rank.beat.costs, self.demand.deadline
        if due == math.inf:
            allowed = self.fleet.targets.first_token(costs, demand.tokens)
            due = max(demand.accepted + thresholds.OVERDUE_SECONDS, self.now + allowed)
        elif cached:
            allowed = self.fleet.targets.first_token(costs, demand.tokens - cached)
            due = min(due, demand.accepted + allowed)
        chunk_tokens = int(min(demand.tokens - cached, LEAST_CHUNK * costs.chunk_tokens))
        chunk_seconds = costs.prompt(demand.tokens - chunk_tokens, demand.tokens)
        return QueuedPrompt((demand.request.priority, due), seconds, demand.deadline, chunk_seconds)

    def _has_room_to_decode(self, rank: RankView) -> bool:
        demand, load, costs = self.demand, rank.load, rank.beat.costs
        added = costs.streams(demand.streams, demand.streams * demand.tokens)
        worst_step = costs.step + costs.streams(load.streams, load.context) + added
        incoming = load.incoming + rank.held_tokens(demand.tokens)
        # A rank with no streams takes a request of any size, since waiting would not help it.
        if load.streams and (
            load.streams >= rank.beat.max_streams
            or worst_step > thresholds.WORST_STEP_FACTOR * rank.step_budget
            or load.decode_step(costs) + added + load.min_chunk_seconds > rank.step_budget
            or not _has_pages(rank, incoming, thresholds.KV_PROMISE_SHARE)
        ):
            return False
        if not load.prompts:
            return True
        no_prompt = QueuedPrompt((demand.request.priority, math.inf))
        return not load.forecast(costs, rank.step_budget, no_prompt, self.now, added).makes_late


def _has_pages(rank: RankView, tokens: int, pool_share: float) -> bool:
    promised = rank.load.held_pages + tokens / rank.beat.page_tokens
    return not rank.load.streams or promised <= pool_share * rank.beat.pages.total
