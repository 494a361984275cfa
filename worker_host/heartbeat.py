"""Builds a rank's heartbeat, and tracks its router and the peers whose KV it can pull."""

import math
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass

from engine_core.kv_cache.page_pool import PagePool
from wire_protocol.costs import Costs
from wire_protocol.ranks import Claim, Heartbeat, Link, PeerList, RankSettings
from wire_protocol.request import Address, Peer

ORPHAN_SECONDS = 10.0  # a rank drops its requests once its router is silent for this long
REMEMBERED_COMMANDS = 1024  # far more than can be issued while a repeat is in flight


@dataclass(slots=True, frozen=True)
class Probe:
    """Read real bytes from the peer, then call `Rank.end_probe`."""

    peer: Peer


@dataclass(slots=True, frozen=True)
class Unlink:
    """Let go of the connection to an incarnation that has ended."""

    incarnation: str


@dataclass(slots=True, frozen=True)
class Identity:
    settings: RankSettings
    peer: Peer
    pid: int
    started: float
    load_seconds: float = 0.0
    leader_pid: int = 0


class HeartbeatSender:
    def __init__(self, identity: Identity, act: Callable[[Probe | Unlink], None]) -> None:
        self._identity = identity
        self._act = act
        settings = identity.settings
        self.claim = Claim("", settings.router, settings.group, settings.role)
        self.step_budget = math.inf
        self._peer_list_serial = 0
        self._peer_list_time: float | None = None
        self._links: dict[str, Link] = {}
        self._links_version, self._links_heard = 0, -1
        self._probing: set[str] = set()
        self._obeyed: deque[int] = deque(maxlen=REMEMBERED_COMMANDS)
        self._acks: list[int] = []

    @property
    def listeners(self) -> list[Address]:
        """The addresses that get the heartbeat: the rank's router, and whatever started it."""
        return list(dict.fromkeys((self.claim.router, self._identity.settings.router)))

    def on_claim(self, claim: Claim) -> None:
        self.claim = claim
        self._peer_list_serial, self._peer_list_time, self._links_heard = 0, None, -1

    def acknowledge(self, call_id: int) -> bool:
        """Puts a command's id in the next heartbeat. Returns False if the call is a repeat."""
        self._acks.append(call_id)
        if is_new := call_id not in self._obeyed:
            self._obeyed.append(call_id)
        return is_new

    def is_orphaned(self, now: float) -> bool:
        return self._peer_list_time is not None and now - self._peer_list_time > ORPHAN_SECONDS

    def on_peer_list(self, peer_list: PeerList, now: float) -> None:
        self._peer_list_serial, self._peer_list_time = peer_list.serial, now
        self.step_budget, self._links_heard = peer_list.step_budget, peer_list.links_version
        for incarnation in peer_list.gone:
            if self._links.pop(incarnation, None):
                self._links_version += 1
                self._act(Unlink(incarnation))
        for peer in peer_list.probe:
            link = self._links.get(peer.incarnation)
            if not (link and link.transport) and peer.incarnation not in self._probing:
                self._probing.add(peer.incarnation)
                self._act(Probe(peer))

    def on_probed(self, peer: Peer, link: Link) -> None:
        self._probing.discard(peer.incarnation)
        self._links[peer.incarnation] = link
        self._links_version += 1

    def distrust(self, peer: Peer) -> None:
        """Marks a link as failed, so that the router avoids it until a new probe succeeds."""
        self._links[peer.incarnation] = Link(None, "a handoff failed")
        self._links_version += 1

    def heartbeat(self, pages: PagePool, costs: Costs) -> Heartbeat:
        """Returns the next heartbeat, for the rank to add the figures of its requests to."""
        identity, settings = self._identity, self._identity.settings
        omits_links = self._links_heard == self._links_version  # they grow with the cluster
        acks, self._acks = self._acks, []
        return Heartbeat(
            group=self.claim.group,
            dp_rank=settings.dp_rank,
            role=self.claim.role,
            pid=identity.pid,
            started=identity.started,
            peer=identity.peer,
            pages=pages.counts(),
            page_tokens=pages.page_tokens,
            max_streams=settings.max_num_seqs,
            costs=costs,
            peer_list=self._peer_list_serial,
            links={} if omits_links else dict(self._links),
            links_version=self._links_version,
            omits_links=omits_links,
            load_seconds=identity.load_seconds,
            acks=acks,
            leader_pid=identity.leader_pid,
            cache_groups=pages.groups,
        )
