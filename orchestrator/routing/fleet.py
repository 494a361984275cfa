"""What the router knows of each rank, from its heartbeats."""

import enum
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import msgspec

from wire_protocol.ranks import SILENCE_SECONDS, Heartbeat, Peer, Role, Roster
from wire_protocol.request import Address

# Heartbeats that were in flight when a rank died must not bring it back.
REVIVAL_DELAY_SECONDS = 0.5


class State(enum.StrEnum):
    STARTING = "starting"
    READY = "ready"
    DRAINING = "draining"
    DRAINED = "drained"
    DEAD = "dead"


@dataclass(slots=True, eq=False)
class Group:
    id: str
    role: Role
    draining: bool = False
    ranks: dict[int, "RankView"] = field(default_factory=dict)

    @property
    def size(self) -> int:
        return max(self.ranks) + 1

    @property
    def bootstrap(self) -> Address:
        """Any rank can host the group's rendezvous, so it outlives each of them."""
        return next(rank.address for _, rank in sorted(self.ranks.items()) if rank.alive)


@dataclass(slots=True, eq=False)
class RankView:
    """One incarnation of a rank. A restart makes a new view."""

    group: Group
    beat: Heartbeat
    heard: float
    died: float | None = None
    # The router's own counts, which unlike a heartbeat's are never behind its decisions.
    prompt_tokens: int = 0
    streams: int = 0

    @property
    def dp_rank(self) -> int:
        return self.beat.dp_rank

    @property
    def peer(self) -> Peer:
        return self.beat.peer

    @property
    def address(self) -> Address:
        return self.beat.peer.address

    @property
    def name(self) -> str:
        return f"{self.group.id} rank {self.dp_rank}"

    @property
    def alive(self) -> bool:
        return self.died is None

    @property
    def usable(self) -> bool:
        return self.died is None and not self.group.draining

    @property
    def state(self) -> State:
        if not self.alive:
            return State.DEAD
        if not self.group.draining:
            return State.READY
        return State.DRAINING if self.beat.rids or self.beat.pages.held else State.DRAINED

    def can_pull(self, source: "RankView") -> bool:
        """Whether real bytes have crossed from `source`, and nothing has failed since."""
        link = self.beat.links.get(source.peer.incarnation)
        return bool(link and link.transport)

    def describe(self) -> dict[str, Any]:
        beat, pages = self.beat, self.beat.pages
        if not self.alive:
            pages = msgspec.structs.replace(pages, free=pages.total, cached=0, held=0)
        return {
            "id": self.group.id,
            "dp_rank": beat.dp_rank,
            "role": self.group.role.value,
            "state": self.state.value,
            "host": self.address.host,
            "pid": beat.pid,
            "running": beat.running if self.alive else 0,
            "waiting": beat.waiting if self.alive else 0,
            "pages": msgspec.structs.asdict(pages),
        }


class Fleet:
    def __init__(self) -> None:
        self.groups: dict[str, Group] = {}
        self.serial = 0  # of the latest roster
        self._checked: float | None = None

    def __iter__(self) -> Iterator[RankView]:
        return (rank for group in self.groups.values() for rank in group.ranks.values())

    def dp_size(self, role: Role | None) -> int:
        """Of the largest group in a pool, or in all of them if that pool has none."""
        groups = self.groups.values()
        pool = [group for group in groups if group.role == role] or groups
        return max((group.size for group in pool), default=0)

    def hear(self, beat: Heartbeat, now: float) -> tuple[RankView | None, RankView | None]:
        """Returns the rank that spoke, unless this is stale, and any rank that it replaces."""
        group = self.groups.setdefault(beat.group, Group(beat.group, beat.role))
        known = group.ranks.get(beat.dp_rank)
        if known and known.peer.incarnation == beat.peer.incarnation:
            if known.died is not None and now - known.died < REVIVAL_DELAY_SECONDS:
                return None, None
            known.beat, known.heard, known.died = beat, now, None
            return known, None
        if known and known.alive and beat.started < known.beat.started:
            return None, None
        group.ranks[beat.dp_rank] = RankView(group, beat, now)
        return group.ranks[beat.dp_rank], known

    def silent(self, now: float) -> list[RankView]:
        stalled = self._checked is not None and now - self._checked > SILENCE_SECONDS / 2
        self._checked = now
        if stalled:  # the router itself was not listening, so silence proves nothing
            for rank in self:
                rank.heard = now
        return [rank for rank in self if rank.alive and now - rank.heard > SILENCE_SECONDS]

    def rosters(self, with_links: bool) -> list[tuple[Address, Roster]]:
        self.serial += 1
        alive = [rank for rank in self if rank.alive]
        live = [rank.peer.incarnation for rank in alive]
        rosters = []
        for rank in alive:
            probe = [s.peer for s in alive if with_links and s is not rank and not rank.can_pull(s)]
            rosters.append((rank.address, Roster(self.serial, live, probe)))
        return rosters
