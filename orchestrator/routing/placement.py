"""Chooses where a request is prefilled and where it is decoded, by predicted latency."""

import random
from dataclasses import dataclass
from itertools import islice

from orchestrator.routing.fleet import Fleet, RankView
from orchestrator.routing.load import Forecast, Prompt
from wire_protocol.errors import RequestError
from wire_protocol.ranks import Role
from wire_protocol.request import TokenizedGenerateReqInput

SAMPLED_RANKS = 6  # of a larger pool, only this many are weighed, beside holders of the prefix
SAMPLED_HOLDERS = 3
CLEARLY_BETTER = 1.3  # how much sooner a decode rank must answer to be given the prompt too
MEMORY_LIMIT = 0.9  # of a pool, that is promised to streams; they grow into the rest
TYPICAL_OUTPUT = 128  # tokens, over which the cost of a transfer is spread


@dataclass(slots=True, frozen=True)
class Demand:
    """What a request asks of the ranks."""

    request: TokenizedGenerateReqInput
    tokens: int  # to have KV for before the next token
    keys: list[bytes]  # of the leading pages that cached KV may stand in for
    streams: int  # 0 if it ends with its first token
    deadline: float


@dataclass(slots=True, frozen=True)
class Placement:
    prefill: RankView
    decode: RankView
    prompt_seconds: float = 0.0
    lender: RankView | None = None  # from which the prefill rank pulls a cached prefix
    lent_pages: int = 0
    fits: bool = True  # no stream would miss the gap target, and no other prompt its deadline
    first_token: float = 0.0  # the predicted time


@dataclass(slots=True)
class _Option:
    rank: RankView
    seconds: float
    forecast: Forecast
    borrows: bool


class Placer:
    def __init__(self, fleet: Fleet, disaggregate: str, rng: random.Random) -> None:
        self._fleet = fleet
        self._rng = rng
        self.hands_off = disaggregate != "never"
        self.is_flexible = disaggregate == "auto"

    def check_pins(self, request: TokenizedGenerateReqInput) -> None:
        decode_pin, prefill_pin = request.data_parallel_rank, request.disagg_prefill_dp_rank
        for name, pin, role in (
            ("data_parallel_rank", decode_pin, Role.DECODE),
            ("disagg_prefill_dp_rank", prefill_pin, Role.PREFILL),
        ):
            if pin is not None and not 0 <= pin < (size := self._dp_size(role)):
                raise RequestError(f"{name} must be from 0 to {size - 1}, not {pin}", name)
        if not self.hands_off and len({decode_pin, prefill_pin} - {None}) > 1:
            raise RequestError(
                "disagg_prefill_dp_rank must equal data_parallel_rank under --disaggregate never",
                "disagg_prefill_dp_rank",
            )

    def place(self, demand: Demand, now: float, colocate: bool = False) -> Placement | None:
        """The best there is. None means that no rank which may take the request is up."""
        depth, all_holders = self._fleet.prefixes.deepest(demand.keys)
        holders = list(islice(reversed(all_holders), SAMPLED_HOLDERS))
        if not self.hands_off:
            return self._place_together(demand, now, depth, holders)
        decode = self.place_decode(demand, now, holders)
        if decode is None:
            return None
        options = [
            self._weigh(rank, demand, now, depth, holders)
            for rank in self._prefill_candidates(demand.request, decode, holders, colocate)
        ]
        if not options:
            return None
        best = min(options, key=lambda option: self._badness(option, demand, now))
        stays = best.rank.group.role == Role.DECODE or decode.group.role == Role.PREFILL
        if stays and self._may_decode(best.rank, demand, now):
            decode = best.rank
        return self._placement(best, decode, demand, now, depth, holders)

    def place_decode(self, demand: Demand, now: float, holders: list[RankView]) -> RankView | None:
        pin = demand.request.data_parallel_rank
        role = Role.DECODE if self.hands_off else None
        ranks = self._sample(role, pin, holders) or self._sample(None, pin, holders)
        roomy = [rank for rank in ranks if self._has_room(rank, demand, now)]
        if not roomy and self.is_flexible:
            spare = self._sample(Role.PREFILL, pin, holders)
            roomy = [rank for rank in spare if self._has_room(rank, demand, now)]
            if roomy:  # together, so that the other prefill ranks keep their long steps
                return max(roomy, key=lambda rank: (rank.load.streams, -rank.load.backlog))
        return min(roomy or ranks, key=lambda rank: self._gap(rank, demand), default=None)

    def _place_together(
        self, demand: Demand, now: float, depth: int, holders: list[RankView]
    ) -> Placement | None:
        pin = demand.request.data_parallel_rank
        ranks = self._sample(
            None, demand.request.disagg_prefill_dp_rank if pin is None else pin, holders
        )
        roomy = [rank for rank in ranks if self._has_room(rank, demand, now)]
        options = [self._weigh(rank, demand, now, depth, holders) for rank in roomy or ranks]
        if not options:
            return None
        best = min(options, key=lambda option: self._badness(option, demand, now))
        return self._placement(best, best.rank, demand, now, depth, holders)

    def _prefill_candidates(
        self,
        request: TokenizedGenerateReqInput,
        decode: RankView,
        holders: list[RankView],
        colocate: bool,
    ) -> list[RankView]:
        def reachable(ranks: list[RankView]) -> list[RankView]:
            return [rank for rank in ranks if rank is decode or decode.can_pull(rank)]

        if (pin := request.disagg_prefill_dp_rank) is not None:
            ranks = self._sample(Role.PREFILL, pin, holders) or self._sample(None, pin, holders)
            return reachable(ranks)
        if colocate:
            return [decode]
        if request.data_parallel_rank is not None:
            pin = request.data_parallel_rank % self._dp_size(Role.PREFILL)
        ranks = self._sample(Role.PREFILL, pin, holders)
        if self.is_flexible and pin is None:
            ranks = ranks + self._sample(Role.DECODE, None, holders)
        return reachable(ranks) or [decode]  # with the other pool gone, one rank does both phases

    def _weigh(
        self, rank: RankView, demand: Demand, now: float, depth: int, holders: list[RankView]
    ) -> _Option:
        costs, page = rank.beat.costs, rank.beat.page_tokens
        own = self._fleet.prefixes.depth(rank, demand.keys, depth) * page
        seconds, borrows = costs.prompt(own, demand.tokens), False
        if own < depth * page and self._lender(rank, holders):
            # A pull is a few messages as well as its bytes, so it must save more than a step.
            pulling = costs.step + costs.copy * (depth * page - own)
            pulling += costs.prompt(depth * page, demand.tokens)
            seconds, borrows = min((seconds, False), (pulling, True))
        prompt = Prompt((demand.request.priority, demand.deadline), seconds + costs.draw)
        forecast = rank.load.forecast(costs, rank.step_budget, prompt, now)
        return _Option(rank, prompt.seconds, forecast, borrows)

    def _badness(self, option: _Option, demand: Demand, now: float) -> tuple[bool, float]:
        forecast, rank = option.forecast, option.rank
        cost = forecast.seconds + forecast.delay
        if self.hands_off and rank.group.role == Role.DECODE:
            cost = cost * CLEARLY_BETTER + 2 * rank.beat.costs.step
        return forecast.makes_late or now + forecast.seconds > demand.deadline, cost

    def _placement(
        self,
        option: _Option,
        decode: RankView,
        demand: Demand,
        now: float,
        depth: int,
        holders: list[RankView],
    ) -> Placement:
        return Placement(
            option.rank,
            decode,
            option.seconds,
            lender=self._lender(option.rank, holders) if option.borrows else None,
            lent_pages=depth,
            fits=not option.forecast.makes_late and self._has_room(decode, demand, now),
            first_token=now + option.forecast.seconds,
        )

    def _lender(self, rank: RankView, holders: list[RankView]) -> RankView | None:
        return next((holder for holder in holders if rank.can_pull(holder)), None)

    def _may_decode(self, rank: RankView, demand: Demand, now: float) -> bool:
        pin = demand.request.data_parallel_rank
        return (
            self.is_flexible and pin in (None, rank.dp_rank) and self._has_room(rank, demand, now)
        )

    def _has_room(self, rank: RankView, demand: Demand, now: float) -> bool:
        """Whether it could decode the request without missing a target or running out of pages."""
        load, beat = rank.load, rank.beat
        if not demand.streams:
            return True
        added = beat.costs.streams(demand.streams, demand.streams * demand.tokens)
        if load.streams:  # else waiting would not help, however large the request
            promised = load.held_pages + (load.incoming + demand.tokens) / beat.page_tokens
            if promised > MEMORY_LIMIT * beat.pages.total or load.streams >= beat.max_streams:
                return False
            if load.decode_step(beat.costs) + added > rank.step_budget:
                return False
        if not load.prompts:
            return True
        nothing = Prompt(load.prompts[-1].due, 0.0)
        return not load.forecast(beat.costs, rank.step_budget, nothing, now, added).makes_late

    def _gap(self, rank: RankView, demand: Demand) -> float:
        costs = rank.beat.costs
        cached = self._fleet.prefixes.depth(rank, demand.keys, len(demand.keys))
        transfer = costs.copy * (demand.tokens - cached * rank.beat.page_tokens)
        return rank.load.decode_step(costs) + transfer / TYPICAL_OUTPUT

    def _dp_size(self, role: Role) -> int:
        return self._fleet.dp_size(role if self.hands_off else None)

    def _sample(
        self, role: Role | None, pin: int | None, holders: list[RankView]
    ) -> list[RankView]:
        pool = self._fleet.pool(role, pin)
        if len(pool) <= SAMPLED_RANKS + SAMPLED_HOLDERS:
            return pool
        ranks = [holder for holder in holders if holder.matches(role, pin)]
        return ranks + self._rng.choices(pool, k=SAMPLED_RANKS)
