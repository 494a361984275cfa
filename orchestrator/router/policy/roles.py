"""Moves groups between the pools as the load shifts. A role is a label, so nothing is reloaded."""

import math

from orchestrator.router.fleet import Fleet, RankView
from orchestrator.router.policy import thresholds
from wire_protocol.ranks import Role


def decode_fullness(rank: RankView) -> float:
    """The largest fraction that a rank's streams take of its step budget, pool or batch."""
    load, beat, costs = rank.load, rank.beat, rank.beat.costs
    by_time = load.decoding(costs) / max(rank.step_budget - costs.step, costs.step)
    context = rank.held_tokens(load.context, load.streams)
    held = min(context / beat.page_tokens, load.held_pages + load.incoming / beat.page_tokens)
    return max(by_time, held / beat.pages.total, load.streams / beat.max_streams)


def decode_use(rank: RankView) -> float:
    """A rank's output tokens a second, as a fraction of those of a full rank that only decodes.

    use = (fullness * bare step + the streams' time in a step) / the time that its steps take
    """
    load, costs = rank.load, rank.beat.costs
    decoding = load.decoding(costs)
    step = max(costs.step + decoding, rank.step_budget if load.prompts else costs.token)
    return (decode_fullness(rank) * costs.step + decoding) / step


class RoleBalancer:
    def __init__(self, fleet: Fleet) -> None:
        self._fleet = fleet
        self.decode_demand_ranks = 0.0
        self.prefill_busy_share = 0.0
        self._measured: float | None = None
        self._changed = -math.inf
        self._last_gain: Role | None = None

    def measure(self, now: float) -> None:
        elapsed, self._measured = now - (self._measured or now), now
        weight = 1 - math.exp(-elapsed / thresholds.USE_SMOOTHING_SECONDS)
        demand = sum(map(decode_use, self._fleet.pool(None, None)))
        prefill = self._fleet.pool(Role.PREFILL, None)
        busy = sum(bool(rank.load.prompts) for rank in prefill) / max(1, len(prefill))
        self.decode_demand_ranks += weight * (demand - self.decode_demand_ranks)
        self.prefill_busy_share += weight * (busy - self.prefill_busy_share)

    def rebalance(self, now: float) -> None:
        groups = self._fleet.groups.values()
        # A prefill pool lasts only as long as some group that was started in it.
        if all(rank.beat.role == Role.DECODE for rank in self._fleet):
            for group in groups:
                if group.role == Role.PREFILL and not group.role_is_fixed:
                    self._fleet.set_role(group, Role.DECODE)
            return
        # With groups of unequal size, a move would change which pins are valid.
        if len({group.size for group in groups}) != 1:
            return
        size, decode_ranks = next(iter(groups)).size, len(self._fleet.pool(Role.DECODE, None))
        if (short := self.decode_demand_ranks / thresholds.DECODE_GAIN_SHARE - decode_ranks) > 0:
            self._move(Role.DECODE, math.ceil(short / size), now)
        elif self.prefill_busy_share > thresholds.PREFILL_BUSY_SHARE:
            spare = decode_ranks - self.decode_demand_ranks / thresholds.DECODE_YIELD_SHARE
            self._move(Role.PREFILL, int(spare / size), now)

    def _move(self, role: Role, count: int, now: float) -> None:
        is_reversal = self._last_gain not in (None, role)
        wait = thresholds.ROLE_REVERSAL_SECONDS if is_reversal else thresholds.ROLE_DWELL_SECONDS
        if now - self._changed < wait:
            return
        donors = {
            rank.group: None for rank in self._fleet.pool(None, None) if rank.group.role != role
        }
        movable = sorted((g for g in donors if not g.role_is_fixed), key=lambda g: g.streams)
        if role == Role.DECODE:
            movable.reverse()
        for group in movable[: max(0, min(count, len(donors) - 1))]:
            self._fleet.set_role(group, role)
            self._changed, self._last_gain = now, role
