"""A worker's own router. It runs requests from the worker's HTTP port on the worker's ranks, and
stands aside while a `twinpool route` has claimed them.
"""

import asyncio
import logging
import secrets
import time

from msgspec.structs import replace

from orchestrator.observability.monitor import Monitor
from orchestrator.router.contract import Listener, RequestHandle
from orchestrator.router.policy.targets import Targets
from orchestrator.router.router import Router
from orchestrator.standalone.legs import Legs
from orchestrator.standalone.pairing import Rooms
from wire_protocol.config.settings import WorkerSettings
from wire_protocol.dispatch import Leg, Phase
from wire_protocol.errors import RequestError
from wire_protocol.ranks import HEARTBEAT_SECONDS, Abort, Claim, Heartbeat, Hello, PeerList, Role
from wire_protocol.request import Address, Message, Peer, TokenizedGenerateReqInput
from wire_protocol.rooms import CommitRefused, FindRoom, OpenRoom
from worker_host.heartbeat import ORPHAN_SECONDS

log = logging.getLogger(__name__)

LEG_SECONDS = 30.0


class LocalRouter(Router):
    def __init__(
        self,
        settings: WorkerSettings,
        *,
        host: str,
        bootstrap: Address,
        secret: bytes,
        context_length: int,
        monitor: Monitor,
    ) -> None:
        """It listens on `host`, and is known as `bootstrap`."""
        super().__init__(
            host=host,
            port=bootstrap.port,
            secret=secret,
            disaggregate="never",
            targets=Targets(timeout=settings.request_timeout),
            context_length=context_length,
            expected_ranks=settings.dp_size,
            monitor=monitor,
            tenant_count=len(set(settings.api_key)),
        )
        self.incarnation = secrets.token_hex(8)
        self.bootstrap = bootstrap
        self._role = Role(settings.role)
        self._rooms = Rooms(self._send, settings.leg_timeout or LEG_SECONDS)
        phase = Phase.PREFILL if self._role is Role.PREFILL else Phase.DECODE
        self.legs = Legs(self._rooms, phase, bootstrap, settings.peer)
        self.claim = self._own_claim = Claim(self.incarnation, bootstrap, self._role, self._role)
        self._claimed, self._may_leave = 0.0, False
        self._routers_seen: set[str] = set()
        self._neighbours: dict[Address, tuple[list[Peer], float]] = {}

    @property
    def is_claimed(self) -> bool:
        return self.claim is not self._own_claim

    @property
    def beats(self) -> list[Heartbeat]:
        return [rank.beat for rank in self._fleet if rank.alive]

    @property
    def busy(self) -> bool:
        return not self._may_leave if self.is_claimed else super().busy

    def _check_room(self, request: TokenizedGenerateReqInput) -> None:
        if self.is_claimed:
            raise self.monitor.refuse(_TAKEN, 503, request.tenant)
        super()._check_room(self._pinned(request))

    def submit(
        self, request: TokenizedGenerateReqInput, listener: Listener, paired_leg: Leg | None = None
    ) -> RequestHandle:
        request = self._pinned(request)
        if request.output_ids or not (bootstrap_info := self.legs.next_bootstrap_info()):
            return super().submit(request, listener, paired_leg)
        self._rooms.watch(bootstrap_info.room, listener.on_error)
        if bootstrap_info.bootstrap != self.bootstrap:
            self._neighbours.setdefault(bootstrap_info.bootstrap, ([], time.monotonic()))
        return self.legs.keep(
            super().submit(request, listener, self.legs.as_leg(request, bootstrap_info)),
            bootstrap_info,
        )

    def _pinned(self, request: TokenizedGenerateReqInput) -> TokenizedGenerateReqInput:
        """Both legs get both pins, and each worker obeys its own."""
        decode_pin, prefill_pin = request.data_parallel_rank, request.disagg_prefill_dp_rank
        if self._role is Role.DECODE:
            return replace(request, disagg_prefill_dp_rank=None)
        if prefill_pin is None and decode_pin is not None and decode_pin >= 0:
            prefill_pin = decode_pin % self.expected_ranks
        return replace(request, data_parallel_rank=None, disagg_prefill_dp_rank=prefill_pin)

    def _receive(self, message: Message) -> None:
        now = time.monotonic()
        match message:
            case Claim():
                self._on_claim(message, now)
            case Heartbeat():
                self._send(message.peer.address, self.claim)
                super()._receive(replace(message, group=self._own_claim.group, role=self._role))
            case Hello():
                self._neighbours[message.worker] = message.peers, now
            case OpenRoom() | FindRoom() | CommitRefused() if self._role is Role.PREFILL:
                self._rooms.receive(message, now)
            case _:
                super()._receive(message)

    def _send(self, to: Address, message: Message) -> None:
        if self.is_claimed and isinstance(message, PeerList | Abort):
            return  # what the ranks hold is the other router's
        if isinstance(message, PeerList) and self._neighbours:
            peers = [peer for peers, _ in self._neighbours.values() for peer in peers]
            gone = [*set(message.gone) - {peer.incarnation for peer in peers}]
            message = replace(message, gone=gone, probe=message.probe + peers)
        super()._send(to, message)

    def _on_claim(self, claim: Claim, now: float) -> None:
        """The newest router wins. One that it has replaced gets its turn if that falls silent."""
        if claim.incarnation != self.claim.incarnation:
            if self.is_claimed and claim.incarnation in self._routers_seen:
                return
            self._routers_seen.add(claim.incarnation)
            self._obey(claim)
        self._claimed, self._may_leave = now, claim.may_leave
        self._send(claim.router, Hello(self.bootstrap, []))  # so that its hang-up is heard

    def _on_hangup(self, address: Address) -> None:
        if self.is_claimed and address == self.claim.router:
            self._release()
        super()._on_hangup(address)

    def _release(self) -> None:
        log.warning("the router at %s has gone", self.claim.router)
        self._obey(self._own_claim)

    def _obey(self, claim: Claim) -> None:
        self.claim = claim
        for job in list(self._lifecycle.jobs):
            self._lifecycle.fail(job, RequestError(_TAKEN, status=503))
        for beat in self.beats:
            self._send(beat.peer.address, claim)

    async def _tick_for_ever(self) -> None:
        await asyncio.gather(super()._tick_for_ever(), self._keep_for_ever())

    async def _keep_for_ever(self) -> None:
        while True:
            now = time.monotonic()
            if self.is_claimed and now - self._claimed > ORPHAN_SECONDS:
                self._release()
            if self._role is Role.PREFILL:
                self._rooms.tick(now)
            for address, (_, heard) in list(self._neighbours.items()):
                if now - heard > ORPHAN_SECONDS:
                    del self._neighbours[address]
                else:
                    self._send(address, Hello(self.bootstrap, [b.peer for b in self.beats]))
            await asyncio.sleep(HEARTBEAT_SECONDS)


_TAKEN = "this worker serves a `twinpool route`, so send requests there"
