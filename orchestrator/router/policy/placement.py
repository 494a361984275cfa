"""Chooses where a request is prefilled and where it is decoded, by predicted latency."""

import math
import random
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import islice
from operator import itemgetter

from orchestrator.router.fleet import Fleet, RankView
from orchestrator.router.policy import thresholds
from orchestrator.router.policy.load import Prompt, chunk_share
from orchestrator.router.policy.load_stats import LoadStats, Size
from orchestrator.router.policy.roles import decode_fullness
from prefill_worker.scheduler import LEAST_CHUNK
from wire_protocol.errors import RequestError
from wire_protocol.ranks import Role
from wire_protocol.request import TokenizedGenerateReqInput


@dataclass(slots=True, frozen=True)
class Demand:
    """What a request asks of the ranks."""

    request: TokenizedGenerateReqInput
    tokens: int  # to have KV for before the next token
    keys: list[bytes]  # of the leading pages that cached KV may stand in for
    streams: int  # 0 if it ends with its first token
    accepted: float
    deadline: float


@dataclass(slots=True)
class Placement:
    prefill: RankView
    decode: RankView
    prompt: Prompt  # its entry in the prefill rank's queue
    lender: RankView | None = None  # from which the prefill rank pulls a cached prefix
    lent_pages: int = 0
    fits: bool = True  # no stream would miss the gap target, and no other prompt its deadline
    first_token: float = 0.0  # the predicted time
    size: Size = field(default_factory=Size)


class Placer:
    def __init__(self, fleet: Fleet, disaggregate: str, rng: random.Random) -> None:
        self.fleet = fleet
        self.rng = rng
        self.hands_off = disaggregate != "never"
        self.is_flexible = disaggregate == "auto"
        self.load_stats = LoadStats(fleet, roles_are_kept=disaggregate == "always")

    def check_pins(self, request: TokenizedGenerateReqInput) -> None:
        decode_pin, prefill_pin = request.data_parallel_rank, request.disagg_prefill_dp_rank
        for name, pin, role in (
            ("data_parallel_rank", decode_pin, Role.DECODE),
            ("disagg_prefill_dp_rank", prefill_pin, Role.PREFILL),
        ):
            size = self.fleet.dp_size(role if self.hands_off else None)
            if pin is not None and not 0 <= pin < size:
                raise RequestError(f"{name} must be from 0 to {size - 1}, not {pin}", name)
        if not self.hands_off and len({decode_pin, prefill_pin} - {None}) > 1:
            raise RequestError(
                "disagg_prefill_dp_rank must equal data_parallel_rank under --disaggregate never",
                "disagg_prefill_dp_rank",
            )

    def place(self, demand: Demand, now: float, colocate: bool = False) -> Placement | None:
        """The best there is. None means that no rank which may take the request is up."""
        search = _Search(self, demand, now)
        if not self.hands_off or (self.is_flexible and search.has_only_decode_ranks()):
            return search.together()
        if self.is_flexible and not colocate and search.may_ignore_roles():
            if self.load_stats.is_sustained:
                return search.together() if search.mixing_is_cheap() else search.packed()
            if search.mixing_is_cheap() and search.finds_a_pool_full():
                return search.together()
        return search.apart(colocate)

    def place_decode(self, demand: Demand, now: float) -> RankView | None:
        return _Search(self, demand, now).decoder


class _Search:
    """The placing of one request."""

    def __init__(self, placer: Placer, demand: Demand, now: float) -> None:
        self._placer, self._fleet, self._demand, self._now = placer, placer.fleet, demand, now
        self._decode_pin = demand.request.data_parallel_rank
        self._prefill_pin = demand.request.disagg_prefill_dp_rank
        self._most_output = demand.request.sampling_params.max_new_tokens or 0
        # A handoff's first gap takes up to two steps, and a brief answer has few others.
        self._is_brief = self._most_output <= thresholds.BRIEF_OUTPUT_TOKENS
        self._depth, holders = self._fleet.prefixes.deepest(demand.keys)
        self._holders = list(islice(reversed(holders), thresholds.SAMPLED_HOLDER_RANKS))
        self._decodes: dict[RankView, bool] = {}

    def has_only_decode_ranks(self) -> bool:
        """Whether no prefill rank is up, and no pair of pins asks for a handoff all the same."""
        if self._fleet.pool(Role.PREFILL, None):
            return False
        return self._prefill_pin is None or self._decode_pin in (None, self._prefill_pin)

    def may_ignore_roles(self) -> bool:
        is_free = self._decode_pin is None and self._prefill_pin is None
        return is_free and not self._demand.request.multimodal_inputs

    def mixing_is_cheap(self) -> bool:
        """Whether streams cost a rank that reads prompts little extra."""
        rank = self._fleet.pool(None, None)[0]
        costs = rank.beat.costs
        return (
            chunk_share(costs) - (1 - costs.step / rank.step_budget)
            <= thresholds.CHEAP_MIXING_SHARE
        )

    def finds_a_pool_full(self) -> bool:
        readers = self._sample(Role.PREFILL, None)
        long = thresholds.LONG_QUEUE_SHARE * self._fleet.targets.first_token(
            readers[0].beat.costs, 1
        )
        if all(rank.load.backlog > long for rank in readers):
            return True
        decode = self.decoder
        if not decode or decode.group.role == Role.PREFILL:
            return True
        is_loaded = (
            decode.load.backlog > long or decode_fullness(decode) > thresholds.FULL_DECODE_SHARE
        )
        return is_loaded or not self._can_decode(decode)

    def together(self) -> Placement | None:
        """Both phases on one rank, whatever its role."""
        pin = self._prefill_pin if self._decode_pin is None else self._decode_pin
        options = self._options(self._sample(None, pin), by_role=False)
        if roomy := next((each for each in options if self._can_decode(each.prefill)), None):
            return roomy
        return replace(options[0], fits=False) if options else None

    def packed(self) -> Placement | None:
        """Streams fill as few ranks as they can, so that the others read prompts in long steps."""
        load_stats = self._placer.load_stats
        hosts = (
            sorted(self._some(load_stats.hosts), key=self._gap, reverse=True)
            + load_stats.spare_hosts
        )
        hosts = [rank for rank in hosts if rank.matches(None, None)]
        if self._is_brief or not (host := next(filter(self._can_decode, hosts), None)):
            return self.together()
        ranks = [rank for rank in self._sample(None, None) if host.can_pull(rank)]
        options = self._options([*ranks, host], by_role=False)
        best = next(filter(self._spares_streams, options), options[0])
        if best.prefill.load.prompts:  # so time that a rank has left beside its streams is of use
            best = next(filter(self._fills_spare_time, options), best)
        if best.prefill not in load_stats.host_set or not self._can_decode(best.prefill):
            best.decode = host
        return best

    def _spares_streams(self, option: Placement) -> bool:
        """Deep into a long prompt, even the least chunk would leave a rank no room for streams."""
        rank = option.prefill
        is_light = option.prompt.least_chunk <= thresholds.PACKED_CHUNK_SHARE * rank.step_budget
        return _is_in_time(option) and (is_light or rank not in self._placer.load_stats.host_set)

    def _fills_spare_time(self, option: Placement) -> bool:
        allowed = thresholds.PACKED_WAIT_SHARE * (option.prompt.deadline - self._now)
        is_soon = not option.prefill.load.prompts and option.first_token - self._now < allowed
        return is_soon and self._spares_streams(option)

    def apart(self, colocate: bool) -> Placement | None:
        if not (decode := self.decoder):
            return None
        placement = next(iter(self._options(self._readers(decode, colocate), by_role=True)), None)
        if placement and not self._stays(placement.prefill, decode):
            placement.decode = decode
            placement.fits &= self._can_decode(decode)
        return placement

    @cached_property
    def decoder(self) -> RankView | None:
        role, pin = Role.DECODE if self._placer.hands_off else None, self._decode_pin
        ranks = sorted(self._sample(role, pin) or self._sample(None, pin), key=self._gap)
        spare = self._sample(Role.PREFILL, pin) if self._placer.is_flexible else []
        # Streams spill over together, so that the other prefill ranks keep their long steps.
        spare = sorted(spare, key=lambda rank: (-rank.load.streams, len(rank.load.prompts)))
        return next(filter(self._can_decode, ranks + spare), ranks[0] if ranks else None)

    def _readers(self, decode: RankView, colocate: bool) -> list[RankView]:
        pin = self._prefill_pin
        if pin is not None:
            ranks = self._sample(Role.PREFILL, pin) or self._sample(None, pin)
        elif colocate:
            ranks = []
        elif self._decode_pin is not None:
            ranks = self._sample(Role.PREFILL, self._decode_pin % self._fleet.dp_size(Role.PREFILL))
        else:
            ranks = self._sample(Role.PREFILL, None)
            # An image's steps cannot be cut short, so they would stall a decode rank's streams.
            if self._placer.is_flexible and not self._demand.request.multimodal_inputs:
                ranks = ranks + self._rivals(ranks, decode)
        ranks = [rank for rank in ranks if rank is decode or decode.can_pull(rank)]
        # With the other pool gone, one rank does both phases.
        return ranks or ([decode] if pin is None else [])

    def _rivals(self, readers: list[RankView], decode: RankView) -> list[RankView]:
        """The decode ranks that may be weighed against `readers`.

        Only a cached prefix beats an idle reader. One whose warm-up was slow by chance would
        otherwise get no prompt from which to learn better.
        """
        idle = [r for r in readers if not (r.load.prompts or r.load.streams) and decode.can_pull(r)]
        to_beat = max(map(self._cached, idle), default=-1)
        return [rank for rank in self._sample(Role.DECODE, None) if self._cached(rank) > to_beat]

    def _options(self, ranks: list[RankView], by_role: bool) -> list[Placement]:
        """The best first."""
        weighed = sorted((self._weigh(rank, by_role) for rank in ranks), key=itemgetter(0))
        return [placement for _, placement in weighed]

    def _weigh(self, rank: RankView, by_role: bool) -> tuple[tuple[bool, float], Placement]:
        """How bad it would be to read the prompt there, and how that would go."""
        demand, now, costs, page = self._demand, self._now, rank.beat.costs, rank.beat.page_tokens
        cached, lender = self._cached(rank), None
        seconds = costs.prompt(cached, demand.tokens)
        if cached < (lent := self._depth * page):
            # A pull is a few messages as well as its bytes, so it must save more than a step.
            pulling = costs.step + costs.copy * (lent - cached) + costs.prompt(lent, demand.tokens)
            if pulling < seconds and (lender := next(filter(rank.can_pull, self._holders), None)):
                cached, seconds = lent, pulling
        prompt = self._entry(rank, seconds + costs.draw, cached)
        forecast = rank.load.forecast(costs, rank.step_budget, prompt, now)
        fits = not forecast.makes_late and self._can_hold(rank, demand.tokens, 1.0)
        if rank.load.streams:
            fits &= rank.load.decode_step(costs) + prompt.least_chunk <= rank.step_budget
        cost = forecast.seconds + forecast.delay
        is_free_holder = cached and not lender and not rank.load.streams
        if by_role and rank.group.role == Role.DECODE and not is_free_holder:
            cost = (
                cost * thresholds.DECODE_RANK_PENALTY_FACTOR
                + thresholds.DECODE_RANK_PENALTY_STEPS * costs.step
            )
        size = Size(demand.request.priority, seconds + self._decode_seconds)
        first_token = now + forecast.seconds
        placement = Placement(rank, rank, prompt, lender, self._depth, fits, first_token, size)
        return (not _is_in_time(placement), cost), placement

    @cached_property
    def _decode_seconds(self) -> float:
        demand, costs = self._demand, self._fleet.pool(None, None)[0].beat.costs
        tokens = min(self._most_output, self._placer.load_stats.typical_output)
        return tokens * costs.streams(demand.streams, demand.streams * demand.tokens)

    def _entry(self, rank: RankView, seconds: float, cached: int) -> Prompt:
        """A prompt is due as soon as its new tokens alone would be. A late one goes last."""
        demand, costs, due = self._demand, rank.beat.costs, self._demand.deadline
        if due == math.inf:
            allowed = self._fleet.targets.first_token(costs, demand.tokens)
            due = max(demand.accepted + thresholds.OVERDUE_SECONDS, self._now + allowed)
        elif cached:
            allowed = self._fleet.targets.first_token(costs, demand.tokens - cached)
            due = min(due, demand.accepted + allowed)
        least = min(demand.tokens - cached, LEAST_CHUNK * costs.chunk_tokens)
        least_chunk = costs.prompt(demand.tokens - int(least), demand.tokens)
        return Prompt((demand.request.priority, due), seconds, demand.deadline, least_chunk)

    def _stays(self, reader: RankView, decode: RankView) -> bool:
        if not self._placer.is_flexible or self._decode_pin not in (None, reader.dp_rank):
            return False
        if reader.group.role == Role.PREFILL and decode.group.role == Role.DECODE:
            is_busy = decode.load.prompts or decode.load.streams
            if not (is_busy and self._is_brief) and self._can_decode(decode):
                return False
        return self._can_decode(reader)

    def _can_decode(self, rank: RankView) -> bool:
        if rank not in self._decodes:
            self._decodes[rank] = self._has_room_to_decode(rank)
        return self._decodes[rank]

    def _has_room_to_decode(self, rank: RankView) -> bool:
        """Without missing a target or running out of pages."""
        demand, load, costs = self._demand, rank.load, rank.beat.costs
        if not demand.streams:
            return True
        added = costs.streams(demand.streams, demand.streams * demand.tokens)
        longest_step = costs.step + costs.streams(load.streams, load.context) + added
        if load.streams and (  # else waiting would not help, however large the request
            load.streams >= rank.beat.max_streams
            or longest_step > thresholds.WORST_STEP_FACTOR * rank.step_budget
            or load.decode_step(costs) + added + load.least_chunk > rank.step_budget
            or not self._can_hold(rank, load.incoming + demand.tokens, thresholds.KV_PROMISE_SHARE)
        ):
            return False
        if not load.prompts:
            return True
        nothing = Prompt((demand.request.priority, math.inf))
        return not load.forecast(costs, rank.step_budget, nothing, self._now, added).makes_late

    def _can_hold(self, rank: RankView, tokens: int, limit: float) -> bool:
        promised = rank.load.held_pages + tokens / rank.beat.page_tokens
        return not rank.load.streams or promised <= limit * rank.beat.pages.total

    def _gap(self, rank: RankView) -> float:
        transfer = rank.beat.costs.copy * (self._demand.tokens - self._cached(rank))
        return (
            rank.load.decode_step(rank.beat.costs)
            + transfer / self._placer.load_stats.typical_output
        )

    def _cached(self, rank: RankView) -> int:
        if not self._depth:
            return 0
        pages = self._fleet.prefixes.depth(rank, self._demand.keys, self._depth)
        return pages * rank.beat.page_tokens

    def _sample(self, role: Role | None, pin: int | None) -> list[RankView]:
        pool = self._fleet.pool(role, pin)
        if (some := self._some(pool)) is pool:
            return pool
        return [holder for holder in self._holders if holder.matches(role, pin)] + some

    def _some(self, ranks: list[RankView]) -> list[RankView]:
        is_small = len(ranks) <= thresholds.SAMPLED_RANKS + thresholds.SAMPLED_HOLDER_RANKS
        return ranks if is_small else self._placer.rng.choices(ranks, k=thresholds.SAMPLED_RANKS)


def _is_in_time(placement: Placement) -> bool:
    return placement.fits and placement.first_token <= placement.prompt.deadline
