"""The channel between a worker's own router and its ranks.

It also answers the worker's bootstrap port. There, a `twinpool route` may claim the ranks, and
workers that another router has paired introduce their ranks to each other.
"""

import logging
import secrets
import time

from msgspec.structs import replace

from orchestrator.backends.twinpool.channel import MailboxChannel
from orchestrator.router.channel import OnHangup, RankChannel, Receive
from orchestrator.router.router import Router
from orchestrator.standalone.pairing import LegPairing
from wire_protocol.config.settings import WorkerSettings
from wire_protocol.ranks import Abort, Claim, Heartbeat, Hello, PeerList, Role
from wire_protocol.request import Address, Message, Peer
from wire_protocol.rooms import CommitRefused, FindRoom, OpenRoom
from worker_host.heartbeat import ORPHAN_SECONDS

log = logging.getLogger(__name__)

LEG_SECONDS = 30.0
CLAIMED = "this worker serves a `twinpool route`, so send requests there"


class WorkerChannel(RankChannel):
    router: Router  # The worker's own, which is set before the channel opens.

    def __init__(
        self, settings: WorkerSettings, host: str, bootstrap: Address, secret: bytes
    ) -> None:
        """Listens on `host`, and is known to others as `bootstrap`."""
        self.address, self.role = bootstrap, Role(settings.role)
        self.incarnation = secrets.token_hex(8)
        self.claim = self._own_claim = Claim(self.incarnation, bootstrap, self.role, self.role)
        self.may_leave = False  # The router that has claimed the ranks has emptied them.
        self.pairing = LegPairing(self.send, settings.leg_timeout or LEG_SECONDS)
        self._mailbox = MailboxChannel(host, secret, bootstrap.port)
        self._claimed_at = 0.0
        self._routers_seen: set[str] = set()
        # For each other worker, this has its ranks and the time of its last hello.
        self._neighbours: dict[Address, tuple[list[Peer], float]] = {}

    @property
    def is_claimed(self) -> bool:
        return self.claim is not self._own_claim

    @property
    def beats(self) -> list[Heartbeat]:
        return [rank.beat for rank in self.router.fleet if rank.alive]

    def greet(self, worker: Address) -> None:
        """Starts exchanging hellos with another worker, so that their ranks probe each other."""
        if worker != self.address:
            self._neighbours.setdefault(worker, ([], time.monotonic()))

    def open(self, receive: Receive, on_hangup: OnHangup) -> None:
        self._to_router, self._tell_hangup = receive, on_hangup
        self._mailbox.open(self._receive, self._on_hangup)

    def send(self, to: Address, message: Message) -> None:
        if self.is_claimed and isinstance(message, PeerList | Abort):
            return  # What the ranks hold is the other router's.
        if isinstance(message, PeerList) and self._neighbours:
            peers = [peer for peers, _ in self._neighbours.values() for peer in peers]
            gone = [*set(message.gone) - {peer.incarnation for peer in peers}]
            message = replace(message, gone=gone, probe=message.probe + peers)
        self._mailbox.send(to, message)

    def tick(self, now: float) -> None:
        self._mailbox.tick(now)
        if self.is_claimed and now - self._claimed_at > ORPHAN_SECONDS:
            self._release()
        if self.role is Role.PREFILL:
            self.pairing.tick(now)
        for address, (_, heard) in list(self._neighbours.items()):
            if now - heard > ORPHAN_SECONDS:
                del self._neighbours[address]
            else:
                self.send(address, Hello(self.address, [beat.peer for beat in self.beats]))

    async def close(self) -> None:
        await self._mailbox.close()

    def _receive(self, message: Message) -> None:
        now = time.monotonic()
        match message:
            case Claim():
                self._on_claim(message, now)
            case Heartbeat():
                self.send(message.peer.address, self.claim)
                self._to_router(replace(message, group=self._own_claim.group, role=self.role))
            case Hello():
                self._neighbours[message.worker] = message.peers, now
            case OpenRoom() | FindRoom() | CommitRefused() if self.role is Role.PREFILL:
                self.pairing.receive(message, now)
            case _:
                self._to_router(message)

    def _on_claim(self, claim: Claim, now: float) -> None:
        """The newest router wins. One that it has replaced gets its turn if that falls silent."""
        if claim.incarnation != self.claim.incarnation:
            if self.is_claimed and claim.incarnation in self._routers_seen:
                return
            self._routers_seen.add(claim.incarnation)
            self._obey(claim)
        self._claimed_at, self.may_leave = now, claim.may_leave
        self.send(claim.router, Hello(self.address, []))  # Only a peer that we dial can hang up.

    def _on_hangup(self, address: Address) -> None:
        if self.is_claimed and address == self.claim.router:
            self._release()
        self._tell_hangup(address)

    def _release(self) -> None:
        log.warning("the router at %s has gone", self.claim.router)
        self._obey(self._own_claim)

    def _obey(self, claim: Claim) -> None:
        self.claim = claim
        self.router.end_requests(CLAIMED)
        for beat in self.beats:
            self.send(beat.peer.address, claim)
