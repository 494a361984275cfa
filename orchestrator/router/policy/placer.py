"""Chooses the strategy that places each request, from `--disaggregate` and the load."""

import random
from functools import partial

from orchestrator.router.fleet import Fleet, RankView
from orchestrator.router.policy import thresholds
from orchestrator.router.policy.load import chunk_share
from orchestrator.router.policy.load_stats import LoadStats
from orchestrator.router.policy.placement import Candidates, Demand, Placement
from orchestrator.router.policy.roles import decode_fullness
from orchestrator.router.policy.strategies import Strategy, colocated, disaggregated, packed
from wire_protocol.ranks import Role


class Placer:
    def __init__(self, fleet: Fleet, disaggregate: str, rng: random.Random) -> None:
        if not fleet.traits.does_both_phases:
            disaggregate = "always"
        self.fleet = fleet
        self.hands_off = disaggregate != "never"
        self.is_flexible = disaggregate == "auto"
        self.load_stats = LoadStats(fleet, roles_are_kept=disaggregate == "always")
        self._candidates = partial(Candidates, fleet, self.load_stats, rng, disaggregate)
        self._by_role = partial(Candidates, fleet, self.load_stats, rng, "always")

    def place(self, demand: Demand, now: float, colocate: bool = False) -> Placement | None:
        """Returns the best placement, or None if no rank that may take the request is up."""
        candidates = self._candidates(demand, now, colocate and self.fleet.traits.does_both_phases)
        return self._fit_to_engine(candidates, self._strategy(candidates)(candidates))

    def place_by_role(self, demand: Demand, now: float) -> Placement | None:
        """Gives each phase to its own pool, or with that pool down to the other, if it is able."""
        if not self.hands_off:
            return self.place(demand, now)
        candidates = self._by_role(demand, now)
        return self._fit_to_engine(candidates, disaggregated.place(candidates))

    def place_decode(self, demand: Demand, now: float) -> RankView | None:
        return self._candidates(demand, now).decode_rank

    def _fit_to_engine(
        self, candidates: Candidates, placement: Placement | None
    ) -> Placement | None:
        traits = self.fleet.traits
        if not traits.does_both_phases:
            return placement if placement and placement.prefill is not placement.decode else None
        if placement or traits.pulls_any_kv or candidates.pins.need_handoff:
            return placement
        return colocated.place(candidates)  # A pool is down, and the other cannot share its KV.

    def _strategy(self, candidates: Candidates) -> Strategy:
        if not self.is_flexible:
            return disaggregated.place if self.hands_off else colocated.place
        pins, has_images = candidates.pins, candidates.demand.request.multimodal_inputs
        if not self.fleet.pool(Role.PREFILL, None) and not pins.need_handoff:
            return colocated.place
        if pins.are_unset and not has_images and not candidates.colocate:
            if self.load_stats.is_sustained:
                return colocated.place if self._mixing_is_cheap() else packed.place
            if self._mixing_is_cheap() and self._a_pool_is_full(candidates):
                return colocated.place
        return disaggregated.place

    def _mixing_is_cheap(self) -> bool:
        """Whether a rank loses little prefill time when streams cut its steps to the step budget.

        lost share = chunk / (chunk + step) - (1 - step / step budget)
        """
        rank = self.fleet.pool(None, None)[0]
        costs = rank.beat.costs
        lost_share = chunk_share(costs) - (1 - costs.step / rank.step_budget)
        return lost_share <= thresholds.CHEAP_MIXING_SHARE

    def _a_pool_is_full(self, candidates: Candidates) -> bool:
        """Whether every prefill rank has a long queue, or the best decode rank is loaded."""
        ranks = candidates.sample(Role.PREFILL, None)
        ttft_target = self.fleet.targets.first_token(ranks[0].beat.costs, 1)
        long_queue_seconds = thresholds.LONG_QUEUE_SHARE * ttft_target
        if all(rank.load.backlog_seconds > long_queue_seconds for rank in ranks):
            return True
        decode = candidates.decode_rank
        return (
            not decode
            or decode.group.role == Role.PREFILL
            or decode.load.backlog_seconds > long_queue_seconds
            or decode_fullness(decode) > thresholds.FULL_DECODE_SHARE
            or not candidates.can_decode(decode)
        )
