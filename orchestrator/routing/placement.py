"""Chooses where a request is prefilled and where it is decoded, by predicted latency."""

import math
import random
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from operator import itemgetter

from orchestrator.routing.fleet import Fleet, RankView
from orchestrator.routing.load import Prompt, chunk_share
from orchestrator.routing.roles import decode_fullness
from prefill_worker.scheduler import LEAST_CHUNK
from wire_protocol.errors import RequestError
from wire_protocol.ranks import Role
from wire_protocol.request import TokenizedGenerateReqInput

SAMPLED_RANKS = 6  # of a larger pool, only this many are weighed, beside holders of the prefix
SAMPLED_HOLDERS = 3
CLEARLY_BETTER = 1.3  # how much sooner a decode rank must answer to be given the prompt too
MEMORY_LIMIT = 0.9  # of a pool, that is promised to streams; they grow into the rest
TYPICAL_OUTPUT = 128  # tokens, over which the cost of a transfer is spread
BRIEF_OUTPUT = 20  # tokens, so few that one slow gap would be their 95th percentile
OVERDUE_SECONDS = 60.0  # a late prompt yields to those in time, until it is this old
CHEAP_MIXING = 0.15  # the share of a rank's time that cutting its steps to the gap target may cost
LONG_QUEUE = 0.25  # of the TTFT target for a short prompt
HALF_FULL = 0.5  # beyond this, streams are served sooner if they spread over every rank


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


class Placer:
    def __init__(self, fleet: Fleet, disaggregate: str, rng: random.Random) -> None:
        self.fleet = fleet
        self.rng = rng
        self.hands_off = disaggregate != "never"
        self.is_flexible = disaggregate == "auto"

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
        if not self.hands_off or (self.is_flexible and not colocate and search.mixing_pays()):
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
        self._depth, holders = self._fleet.prefixes.deepest(demand.keys)
        self._holders = list(islice(reversed(holders), SAMPLED_HOLDERS))
        self._decodes: dict[RankView, bool] = {}

    def mixing_pays(self) -> bool:
        """Under load one pool beats two, if streams cost a rank that reads prompts little extra."""
        readers = self._sample(Role.PREFILL, None)
        is_pinned = self._decode_pin is not None or self._prefill_pin is not None
        if is_pinned or self._demand.request.multimodal_inputs or not readers:
            return False
        costs = readers[0].beat.costs
        if chunk_share(costs) - (1 - costs.step / readers[0].step_budget) > CHEAP_MIXING:
            return False
        long = LONG_QUEUE * self._fleet.targets.first_token(costs, 1)
        if all(rank.load.backlog > long for rank in readers):
            return True
        decode = self.decoder
        if not decode or decode.group.role == Role.PREFILL:
            return True
        is_loaded = decode.load.backlog > long or decode_fullness(decode) > HALF_FULL
        return is_loaded or not self._can_decode(decode)

    def together(self) -> Placement | None:
        pin = self._prefill_pin if self._decode_pin is None else self._decode_pin
        ranks = self._sample(None, pin)
        roomy = [rank for rank in ranks if self._can_decode(rank)]
        if placement := self._best_reader(roomy or ranks, by_role=False):
            placement.fits &= bool(roomy)
        return placement

    def apart(self, colocate: bool) -> Placement | None:
        if not (decode := self.decoder):
            return None
        placement = self._best_reader(self._readers(decode, colocate), by_role=True)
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
            # A picture's steps cannot be cut short, so they would stall a decode rank's streams.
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

    def _best_reader(self, ranks: list[RankView], by_role: bool) -> Placement | None:
        options = [self._weigh(rank, by_role) for rank in ranks]
        return min(options, key=itemgetter(0))[1] if options else None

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
            cost = cost * CLEARLY_BETTER + 2 * costs.step
        first_token = now + forecast.seconds
        placement = Placement(rank, rank, prompt, lender, self._depth, fits, first_token)
        return (not fits or first_token > prompt.deadline, cost), placement

    def _entry(self, rank: RankView, seconds: float, cached: int) -> Prompt:
        """A prompt is due as soon as its new tokens alone would be. A late one goes last."""
        demand, costs, due = self._demand, rank.beat.costs, self._demand.deadline
        if due == math.inf:
            due = demand.accepted + OVERDUE_SECONDS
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
            # A handoff's first gap takes up to two steps, and a brief answer has few others.
            is_brief = (self._demand.request.sampling_params.max_new_tokens or 0) <= BRIEF_OUTPUT
            is_busy = decode.load.prompts or decode.load.streams
            if not (is_busy and is_brief) and self._can_decode(decode):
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
        if load.streams and (  # else waiting would not help, however large the request
            load.streams >= rank.beat.max_streams
            or load.decode_step(costs) + added + load.least_chunk > rank.step_budget
            or not self._can_hold(rank, load.incoming + demand.tokens, MEMORY_LIMIT)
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
        return rank.load.decode_step(rank.beat.costs) + transfer / TYPICAL_OUTPUT

    def _cached(self, rank: RankView) -> int:
        if not self._depth:
            return 0
        pages = self._fleet.prefixes.depth(rank, self._demand.keys, self._depth)
        return pages * rank.beat.page_tokens

    def _sample(self, role: Role | None, pin: int | None) -> list[RankView]:
        pool = self._fleet.pool(role, pin)
        if len(pool) <= SAMPLED_RANKS + SAMPLED_HOLDERS:
            return pool
        holders = [holder for holder in self._holders if holder.matches(role, pin)]
        return holders + self._placer.rng.choices(pool, k=SAMPLED_RANKS)
