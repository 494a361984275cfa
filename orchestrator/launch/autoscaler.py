"""Decides when a pool gains or loses a group. The time goes in; groups to start and stop come out.

Growing is quick and shrinking is slow, with a wide band between them, since a group takes long to
come back. No group is stopped before it is empty.
"""

import math
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field

from orchestrator.router.fleet import Group
from orchestrator.router.lifecycle import Lifecycle
from orchestrator.router.policy import thresholds
from orchestrator.router.policy.roles import decode_use
from wire_protocol.ranks import Role

FORGET_SECONDS = 1.0  # A stopped group stays on record until its last heartbeats have come.


@dataclass(frozen=True)
class Pool:
    """The groups that may be started in one role, whichever role they take later."""

    role: Role
    ids: tuple[str, ...]  # The first `least` of them are running already.
    least: int
    dp_size: int


@dataclass
class Changes:
    start: list[str] = field(default_factory=list)
    stop: list[str] = field(default_factory=list)


@dataclass
class _Capacity:
    """Pools whose ranks can stand in for each other, and when they were last in each condition."""

    role: Role | None
    pools: Sequence[Pool]
    coping: float  # They had enough ranks.
    short: float  # They had too few.
    needed: float  # No group was spare.
    changed: float  # Their number of ranks changed.
    ranks: int = 0


class Scaler:
    def __init__(
        self,
        lifecycle: Lifecycle,
        drain: Callable[[str], bool],
        pools: Sequence[Pool],
        shrink_seconds: float,
        now: float,
    ) -> None:
        """`drain` starts emptying a group, and says whether it is empty."""
        self._lifecycle, self._fleet = lifecycle, lifecycle.fleet
        self._drain = drain
        self._pools = pools
        self._shrink_seconds = shrink_seconds
        self._running = {name: pool for pool in pools for name in pool.ids[: pool.least]}
        self._leaving: set[str] = set()
        self._measured = now
        self._ranks_in_use = dict.fromkeys(Role, 0.0)
        self._queued_share = 0.0  # Requests wait in the router for this share of the time.
        roles_are_kept = lifecycle.placer.hands_off and not lifecycle.placer.is_flexible
        self._capacities = [
            _Capacity(role, [p for p in pools if role in (None, p.role)], now, now, now, now)
            for role in (list(Role) if roles_are_kept else [None])
        ]

    def decide(self, now: float, evicted: Collection[str] = ()) -> Changes:
        """Returns the changes. `evicted` groups are losing their nodes, and are replaced."""
        changes = Changes()
        self._measure(now)
        self._forget_stopped(now)
        for name in self._running.keys() & evicted:
            self._retire(name)
        for pool in self._pools:
            for name in self._free(pool)[: max(0, pool.least - len(self._members(pool)))]:
                self._start(name, pool, changes)
        for capacity in self._capacities:
            self._resize(capacity, now, changes)
        for name in sorted(self._leaving):
            if name not in self._fleet.groups or self._drain(name):
                self._leaving.remove(name)
                changes.stop.append(name)
        return changes

    def _resize(self, capacity: _Capacity, now: float, changes: Changes) -> None:
        """Grows to `demand / GROW_TO_SHARE` ranks once `demand / ranks > GROW_ABOVE_SHARE`.

        It drops a group once `demand / (ranks - group size) < SHRINK_BELOW_SHARE`.
        """
        ranks, demand = len(self._fleet.pool(capacity.role, None)), self._demand(capacity.role)
        if ranks != capacity.ranks:
            capacity.ranks, capacity.changed = ranks, now
        is_fullest = capacity.role in (None, max(Role, key=self._fullness))
        causes_queue = is_fullest and self._queued_share > thresholds.OFTEN_QUEUED_SHARE
        if causes_queue or self._fullness(capacity.role) > thresholds.GROW_ABOVE_SHARE:
            capacity.short = now
        else:
            capacity.coping = now
        surplus = self._least_useful(capacity)
        is_spare = surplus and demand < thresholds.SHRINK_BELOW_SHARE * (ranks - surplus.size)
        if not is_spare or self._queued_share > thresholds.SELDOM_QUEUED_SHARE:
            capacity.needed = now

        if now - max(capacity.coping, capacity.changed) >= thresholds.SETTLE_SECONDS:
            wanted_ranks = math.ceil(demand / thresholds.GROW_TO_SHARE)
            self._grow(capacity, max(1, wanted_ranks - ranks), changes)
        if now - capacity.short >= thresholds.CANCEL_SECONDS:
            self._cancel(capacity)
        settled = now - capacity.changed >= min(thresholds.SETTLE_SECONDS, self._shrink_seconds)
        if surplus and settled and now - capacity.needed >= self._shrink_seconds:
            self._retire(surplus.id)

    def _measure(self, now: float) -> None:
        """Updates moving averages. A rank that prefills counts as full, as it never idles then."""
        weight = 1 - math.exp((self._measured - now) / thresholds.USE_SMOOTHING_SECONDS)
        self._measured = now
        self._queued_share += weight * (bool(self._lifecycle.admission) - self._queued_share)
        for role in Role:
            ranks = self._fleet.pool(role, None)
            in_use = sum(1 if rank.load.prompts else decode_use(rank) for rank in ranks)
            self._ranks_in_use[role] += weight * (in_use - self._ranks_in_use[role])

    def _demand(self, role: Role | None) -> float:
        return self._ranks_in_use[role] if role else sum(self._ranks_in_use.values())

    def _fullness(self, role: Role | None) -> float:
        return self._demand(role) / max(1, len(self._fleet.pool(role, None)))

    def _grow(self, capacity: _Capacity, ranks: int, changes: Changes) -> None:
        ranks -= sum(len(self._coming(pool)) * pool.dp_size for pool in capacity.pools)
        for pool in sorted(capacity.pools, key=lambda pool: -self._fullness(pool.role)):
            for name in self._free(pool):
                if ranks > 0:
                    self._start(name, pool, changes)
                    ranks -= pool.dp_size

    def _cancel(self, capacity: _Capacity) -> None:
        for pool in capacity.pools:
            for name in reversed(self._coming(pool)):
                if len(self._members(pool)) > pool.least:
                    self._retire(name)

    def _least_useful(self, capacity: _Capacity) -> Group | None:
        """Returns the group with the fewest streams, of those that may be stopped.

        That excludes a role that an operator set, and a role's last group if its pool needs one.
        """
        candidates = []
        for pool in capacity.pools:
            up = [self._fleet.groups[name] for name in self._members(pool) if self._is_up(name)]
            serving = [group for group in up if not group.draining]
            if len(serving) > pool.least:
                candidates += [
                    group
                    for group in reversed(serving)
                    if not group.role_is_fixed
                    and (not pool.least or len(self._fleet.pool(group.role, None)) > group.size)
                ]
        return min(candidates, key=lambda group: group.streams, default=None)

    def _members(self, pool: Pool) -> list[str]:
        return [name for name in pool.ids if name in self._running]

    def _coming(self, pool: Pool) -> list[str]:
        return [name for name in self._members(pool) if not self._is_up(name)]

    def _is_up(self, name: str) -> bool:
        group = self._fleet.groups.get(name)
        alive = sum(rank.alive for rank in group.ranks.values()) if group else 0
        return alive == self._running[name].dp_size

    def _free(self, pool: Pool) -> list[str]:
        taken = self._running.keys() | self._leaving
        groups = self._fleet.groups
        return [
            name
            for name in pool.ids
            if name not in taken and not (name in groups and groups[name].draining)
        ]

    def _start(self, name: str, pool: Pool, changes: Changes) -> None:
        self._running[name] = pool
        changes.start.append(name)

    def _retire(self, name: str) -> None:
        del self._running[name]
        self._leaving.add(name)

    def _forget_stopped(self, now: float) -> None:
        for group in list(self._fleet.groups.values()):
            if group.id in self._running or group.id in self._leaving:
                continue
            deaths = [rank.died for rank in group.ranks.values()]
            if not all(died is not None and now - died > FORGET_SECONDS for died in deaths):
                self._fleet.set_draining(group, True)  # It may have joined just as it was stopped.
            elif len(self._fleet.groups) > 1:
                self._fleet.forget(group)
            else:  # Requests are sized by some rank's heartbeat, so one group stays on record.
                self._fleet.set_draining(group, False)
