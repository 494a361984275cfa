"""What the router knows of each rank, from its heartbeats."""

import enum
import math
from collections import OrderedDict
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import msgspec

from orchestrator.router.policy.load import Load
from orchestrator.router.policy.prefix_index import PrefixIndex
from orchestrator.router.policy.targets import Targets
from orchestrator.router.traits import OWN_ENGINE, EngineTraits
from wire_protocol.costs import Costs
from wire_protocol.outputs import StepOutput
from wire_protocol.ranks import SILENCE_SECONDS, Heartbeat, PageCounts, PeerList, Role
from wire_protocol.request import Address, Peer

# Heartbeats that were in flight when a rank died must not bring it back.
REVIVAL_DELAY_SECONDS = 0.5
FROZEN_SECONDS = 30.0  # A rank that is silent for this long is restarted.


class State(enum.StrEnum):
    STARTING = "starting"
    READY = "ready"
    DRAINING = "draining"
    DRAINED = "drained"
    DEAD = "dead"


@dataclass(slots=True, eq=False)
class Group:
    """The data-parallel ranks of one worker, which share a role and drain together."""

    id: str
    role: Role
    role_is_fixed: bool = False  # An operator has set the role.
    draining: bool = False
    ranks: dict[int, "RankView"] = field(default_factory=dict)

    @property
    def size(self) -> int:
        return max(self.ranks) + 1

    @property
    def streams(self) -> int:
        return sum(rank.load.streams for rank in self.ranks.values())

    @property
    def bootstrap(self) -> Address:
        """The address of the group's bootstrap service, which its first live rank hosts."""
        return next(rank.address for _, rank in sorted(self.ranks.items()) if rank.alive)


@dataclass(slots=True, eq=False)
class RankView:
    """One incarnation of a rank. A restart makes a new view."""

    group: Group
    beat: Heartbeat
    heard: float  # This is the time of its last heartbeat.
    died: float | None = None
    step_budget: float = 0.0  # A step may take this many seconds while streams wait on it.
    load: Load = field(default_factory=Load)
    cache_serial: int = 0  # The prefix index holds its cache events up to this one, with no gap.
    cache_asked: int = 0  # The peer list with this serial last asked for its whole cache.
    # For a rank with no cache events, these blocks are assumed cached. The oldest comes first.
    sent_blocks: OrderedDict[bytes, None] = field(default_factory=OrderedDict)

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
    def state(self) -> State:
        if not self.alive:
            return State.DEAD
        if not self.group.draining:
            return State.READY
        has_work = self.load.streams or self.load.prompts or self.beat.rids
        return State.DRAINING if has_work or self.beat.pages.held else State.DRAINED

    def matches(self, role: Role | None, pin: int | None) -> bool:
        """Whether this rank may take work for this pool and DP rank. None matches any."""
        usable = self.died is None and not self.group.draining
        return usable and role in (None, self.group.role) and pin in (None, self.dp_rank)

    def held_tokens(self, tokens: int, streams: int = 1) -> int:
        """Returns the KV that streams with `tokens` in all hold here, summed over cache groups."""
        return self.beat.cache_groups.held_tokens(tokens, self.beat.page_tokens, streams)

    def copy_seconds(self, tokens: int) -> float:
        """Predicts the time to pull a sequence's last `tokens`, less what its windows skip."""
        return self.beat.costs.copy * self.held_tokens(tokens) / self.beat.cache_groups.count

    def can_pull(self, source: "RankView") -> bool:
        """Whether real bytes have crossed from `source`, and nothing has failed since."""
        link = self.beat.links.get(source.peer.incarnation)
        return bool(link and link.transport)

    def describe(self) -> dict[str, Any]:
        beat, pages = self.beat, self.beat.pages
        # Steps report their held pages sooner than heartbeats do.
        held = self.load.held_pages if self.alive else 0
        free = min(pages.free, pages.total - held) if self.alive else pages.total
        pages = PageCounts(pages.total, free, pages.total - held - free, held)
        return {
            "id": self.group.id,
            "dp_rank": beat.dp_rank,
            "role": self.group.role.value,
            "state": self.state.value,
            "host": self.address.host,
            "pid": beat.pid,
            "running": beat.running if self.alive else 0,
            "waiting": beat.waiting if self.alive else 0,
            "step_seconds": round(beat.step_seconds, 3) if self.alive else 0,
            "pages": msgspec.structs.asdict(pages),
            "drafts": msgspec.structs.asdict(beat.drafts),
        }


class Fleet:
    def __init__(self, targets: Targets, traits: EngineTraits = OWN_ENGINE) -> None:
        self.targets = targets
        self.traits = traits
        self.groups: dict[str, Group] = {}
        self.prefixes: PrefixIndex[RankView] = PrefixIndex()
        self.serial = 0  # This numbers the latest peer lists.
        self._by_incarnation: dict[str, RankView] = {}
        self._pools: dict[tuple[Role | None, int | None], list[RankView]] = {}
        self._dp_sizes: dict[Role | None, int] = {}
        self._costs: dict[Role, Costs] = {}  # These are cached until the next tick.
        self._linked: set[RankView] = set()  # These have links to exactly the live ranks.
        self._checked: float | None = None

    def __iter__(self) -> Iterator[RankView]:
        return (rank for group in self.groups.values() for rank in group.ranks.values())

    def pool(self, role: Role | None, pin: int | None) -> list[RankView]:
        """Returns the ranks that match. The list is cached, so callers must not change it."""
        if (role, pin) not in self._pools:
            self._pools[role, pin] = [rank for rank in self if rank.matches(role, pin)]
        return self._pools[role, pin]

    def dp_size(self, role: Role | None) -> int:
        """Returns the size of the largest group in a pool, or in the fleet if that is empty."""
        if role not in self._dp_sizes:
            groups = self.groups.values()
            pool = [group for group in groups if group.role == role] or groups
            self._dp_sizes[role] = max((group.size for group in pool), default=0)
        return self._dp_sizes[role]

    def costs(self, role: Role) -> Costs:
        """Returns the mean costs of the ranks that would run this phase, or else of dead ones."""
        if role not in self._costs:
            ranks = self.pool(role, None) or self.pool(None, None) or self
            self._costs[role] = mean_costs([rank.beat.costs for rank in ranks])
        return self._costs[role]

    def set_role(self, group: Group, role: Role) -> None:
        group.role = role
        self._changed()

    def set_draining(self, group: Group, draining: bool) -> None:
        group.draining = draining
        self._changed()

    def set_dead(self, rank: RankView, now: float) -> None:
        rank.died, rank.cache_serial = now, 0
        self.prefixes.forget(rank)
        self._linked.clear()
        self._changed()

    def move_to_end(self, *ranks: RankView) -> None:
        """Puts ranks last in their pools, so that ranks which tie in placement take turns."""
        for pool in self._pools.values():
            pool.sort(key=ranks.__contains__)

    def expect(self, beats: list[Heartbeat], now: float) -> None:
        """Records these as all of a group's ranks, and as down until they are next heard from."""
        for beat in beats:
            self.hear(beat, now)
        ranks = self.groups[beats[0].group].ranks
        for rank in list(ranks.values()):
            self.set_dead(rank, -math.inf)
            if rank.dp_rank >= len(beats):
                del ranks[rank.dp_rank], self._by_incarnation[rank.peer.incarnation]

    def forget(self, group: Group) -> None:
        """Removes a group that has been stopped for good, once its ranks are dead."""
        del self.groups[group.id]
        for rank in group.ranks.values():
            del self._by_incarnation[rank.peer.incarnation]
        self._changed()

    def hear(self, beat: Heartbeat, now: float) -> tuple[RankView | None, RankView | None]:
        """Records a heartbeat. Returns its rank, or None if it is stale, and any rank replaced."""
        group = self.groups.setdefault(beat.group, Group(beat.group, beat.role))
        rank, replaced = group.ranks.get(beat.dp_rank), None
        if beat.omits_links:
            beat = _with_known_links(beat, rank)
        if not rank or rank.peer.incarnation != beat.peer.incarnation:
            if rank and rank.alive and beat.started < rank.beat.started:
                return None, None
            if replaced := rank:
                del self._by_incarnation[replaced.peer.incarnation]
            rank = group.ranks[beat.dp_rank] = RankView(group, beat, now)
            self._by_incarnation[beat.peer.incarnation] = rank
            self.prefixes.groups = beat.cache_groups
            self._linked.clear()
            self._changed()
        elif rank.died is not None:
            if now - rank.died < REVIVAL_DELAY_SECONDS:
                return None, None
            rank.died = None
            self._linked.clear()
            self._changed()
        elif beat.links is not rank.beat.links and beat.links != rank.beat.links:
            self._linked.discard(rank)
        rank.beat, rank.heard, rank.load.held_pages = beat, now, beat.pages.held
        rank.step_budget = self.targets.step_budget(beat.costs)
        return rank, replaced

    def hear_output(self, output: StepOutput) -> None:
        if (rank := self._by_incarnation.get(output.incarnation)) and rank.alive:
            rank.load.held_pages = output.held_pages
            if output.cache_is_whole and output.cache_serial > rank.cache_serial:
                self.prefixes.forget(rank)
            elif output.cache_serial != rank.cache_serial + 1:
                return  # If events were missed, the next heartbeat shows it.
            rank.cache_serial = output.cache_serial
            self.prefixes.update(rank, output.cache_changes)

    def silent(self, now: float) -> list[RankView]:
        stalled = self._checked is not None and now - self._checked > SILENCE_SECONDS / 2
        self._checked = now
        if stalled:  # The router itself was not listening, so silence proves nothing.
            for rank in self:
                rank.heard = now
        return [rank for rank in self if rank.alive and now - rank.heard > SILENCE_SECONDS]

    def frozen(self) -> list[Heartbeat]:
        """Returns the last heartbeat of each rank that has long been silent, to be restarted."""
        now = self._checked  # This leaves out any time in which the router was not listening.
        return [rank.beat for rank in self if now is not None and now - rank.heard > FROZEN_SECONDS]

    def peer_lists(self) -> list[tuple[Address, PeerList]]:
        self.serial += 1
        self._costs.clear()
        alive = {rank.peer.incarnation: rank for rank in self if rank.alive}
        peer_lists = []
        for rank in alive.values():
            peer_list = PeerList(self.serial, rank.step_budget, [], [], rank.beat.links_version)
            # A whole cache is large, so it is asked for again only once the answer is overdue.
            if (
                rank.beat.cache_serial > rank.cache_serial
                and rank.beat.peer_list >= rank.cache_asked
            ):
                peer_list.wants_whole_cache, rank.cache_asked = True, self.serial
            if rank not in self._linked and self.traits.pulls_any_kv:
                others = (other for other in alive.values() if other is not rank)
                peer_list.probe = [other.peer for other in others if not rank.can_pull(other)]
                peer_list.gone = [known for known in rank.beat.links if known not in alive]
                if not peer_list.probe and not peer_list.gone:
                    self._linked.add(rank)
            peer_lists.append((rank.address, peer_list))
        return peer_lists

    def _changed(self) -> None:
        self._pools.clear()
        self._dp_sizes.clear()
        self._costs.clear()


def mean_costs(costs: list[Costs]) -> Costs:
    each = [msgspec.structs.asdict(one) for one in costs]
    mean = {name: sum(one[name] for one in each) / len(each) for name in each[0]}
    mean["chunk_tokens"] = round(mean["chunk_tokens"])
    return msgspec.convert(mean, Costs)


def _with_known_links(beat: Heartbeat, rank: RankView | None) -> Heartbeat:
    """Fills in the links that a heartbeat left out. If ours are stale, the rank sends them next."""
    if rank and rank.peer.incarnation == beat.peer.incarnation:
        links, version = rank.beat.links, rank.beat.links_version
    else:
        links, version = {}, -1
    return msgspec.structs.replace(beat, links=links, links_version=version, omits_links=False)
