"""Runs the life cycle on real sockets and a real clock, as the `Pools` that dialects use."""

import asyncio
import logging
import random
import time
from collections import Counter
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, Self

from engine_core.inputs.tiles import tiles_in
from orchestrator import tenants
from orchestrator.launch.autoscaler import Pool, Scaler
from orchestrator.observability.monitor import Monitor
from orchestrator.per_turn import PerTurn
from orchestrator.router.contract import Listener, RequestHandle
from orchestrator.router.fleet import Group, RankView, State
from orchestrator.router.job import Job, check_encodable
from orchestrator.router.lifecycle import Lifecycle
from orchestrator.router.policy.targets import Targets
from orchestrator.router.profile import Profile
from orchestrator.router.request_handle import RouterHandle
from wire_protocol.commands import AnyCommand, FlushCache
from wire_protocol.config.limits import MAX_OPEN_TILES
from wire_protocol.dispatch import Leg
from wire_protocol.errors import RequestError
from wire_protocol.mailbox import Mailbox
from wire_protocol.outputs import StepOutput
from wire_protocol.ranks import HEARTBEAT_SECONDS, Claim, Heartbeat, Link, Role
from wire_protocol.request import Address, Message, TokenizedGenerateReqInput

log = logging.getLogger(__name__)

MAX_OPEN_REQUESTS = 4096
MAX_OPEN_PROMPT_TOKENS = 32 << 20  # about a gigabyte of lists
DRAIN_POLL_SECONDS = 0.05
COMMAND_POLL_SECONDS = 0.005


class _SurvivingBugs:
    """A loop that ended would hang every request. Heartbeats mend what one event left undone."""

    def __enter__(self) -> None:
        pass

    def __exit__(self, _: object, error: BaseException | None, __: object) -> bool:
        if is_bug := isinstance(error, Exception):
            log.error("the router could not handle an event", exc_info=error)
        return is_bug


class Router:
    def __init__(
        self,
        *,
        host: str,
        secret: bytes,
        disaggregate: str,
        targets: Targets,
        context_length: int,
        expected_ranks: int,
        monitor: Monitor | None = None,
        port: int = 0,
        tenant_count: int = 1,
    ) -> None:
        self.monitor = monitor or Monitor()
        self.context_length = context_length
        self.on_context_length: Callable[[int], None] | None = None
        self.closing = False
        self._host, self._port = host, port
        self._secret = secret
        self.expected_ranks = expected_ranks
        self._started = False
        self._unsent = PerTurn(self._send_all)
        self._lifecycle = Lifecycle(
            disaggregate, targets, self._send, random.Random(), tenant_count
        )
        self._fleet = self._lifecycle.fleet

    async def __aenter__(self) -> Self:
        self._mailbox = Mailbox(self._host, self._secret, self._on_hangup, self._port)
        self.address = self._mailbox.address
        self._loops = [
            asyncio.create_task(self._mailbox.deliver(self._receive)),
            asyncio.create_task(self._tick_for_ever()),
        ]
        for task in self._loops:
            task.add_done_callback(_report_end)
        return self

    async def __aexit__(self, *_: object) -> None:
        self.closing = True
        self.end_requests()
        for task in self._loops:
            task.cancel()
        await asyncio.wait(self._loops)
        self._unsent.flush()
        self._mailbox.close()

    @property
    def ready(self) -> bool:
        return self._started and not self.closing and bool(self._fleet.pool(None, None))

    @property
    def busy(self) -> bool:
        return bool(self._lifecycle.jobs)

    @property
    def live_ranks(self) -> Counter[str]:
        """How many each group has."""
        return Counter(rank.group.id for rank in self._fleet if rank.alive)

    @property
    def problem(self) -> str | None:
        """Names a pair of ranks between which no transport works."""
        for reader, source in self._pairs():
            link = reader.beat.links.get(source.peer.incarnation)
            if link and link.problem:
                return f"{reader.name} cannot read KV from {source.name}: {link.problem}"
        return None

    def end_requests(self) -> None:
        for job in list(self._lifecycle.jobs):
            self._lifecycle.fail(job, RequestError("the server is shutting down", status=503))

    def check(self, request: TokenizedGenerateReqInput) -> None:
        self._check_room(request)
        check_encodable(request)

    def submit(
        self, request: TokenizedGenerateReqInput, listener: Listener, paired_leg: Leg | None = None
    ) -> RequestHandle:
        targets = self._fleet.targets
        if not request.output_ids:  # A sequence that is under way is never turned away for load.
            self._check_room(request)
        elif targets.timeout and time.time() - request.created_time > targets.timeout:
            raise targets.timeout_error()
        return RouterHandle(self._lifecycle, self.monitor, request, listener, paired_leg)

    def workers(self) -> list[dict[str, Any]]:
        entries = [rank.describe() for rank in self._fleet]
        return sorted(entries, key=lambda entry: (entry["id"], entry["dp_rank"]))

    def rooms(self) -> list[dict[str, Any]]:
        now = time.monotonic()
        return [
            {
                "bootstrap_room": str(leg.room),
                "state": "prefilling" if attempt.prompt else "transferring",
                "age_s": round(now - attempt.started, 3),
                "prefill_worker": attempt.prefill.group.id,
                "prefill_dp_rank": attempt.prefill.dp_rank,
                "decode_worker": attempt.decode.group.id,
                "decode_dp_rank": attempt.decode.dp_rank,
            }
            for attempt in self._lifecycle.attempts.by_rid.values()
            if len(attempt.ranks) > 1
            and (leg := attempt.dispatch.leg)
            and tenants.current().oversees(attempt.request.tenant)
        ]

    def profile(self) -> Profile:
        return Profile.measured(self._fleet)

    def links(self) -> list[Link]:
        """Of the pairs that handoffs cross."""
        pairs = self._pairs()
        return [r.beat.links[source.peer.incarnation] for r, source in pairs if r.can_pull(source)]

    def frozen(self) -> list[Heartbeat]:
        """The last word of each rank that has long been silent, for whatever started it."""
        return [rank.beat for rank in self._fleet.frozen()]

    def limit_context(self, tokens: int) -> None:
        if tokens < self.context_length:
            self.context_length = tokens
            if self.on_context_length:
                self.on_context_length(tokens)

    async def command(self, command: AnyCommand, ranks: Iterable[RankView] | None = None) -> None:
        """Returns once `ranks`, or all, have obeyed. Raises a 503 that names those that do not."""
        commands, issued = self._lifecycle.commands, time.monotonic()
        commands.issue(command, ranks)
        while not commands.is_confirmed(command, time.monotonic() - issued):
            await asyncio.sleep(COMMAND_POLL_SECONDS)

    async def flush_cache(self) -> None:
        await self.command(FlushCache())

    def send_claim(self, bootstrap: Address, claim: Claim) -> None:
        if not self.closing or self.busy:  # a router that is done lets its workers go
            self._send(bootstrap, claim)

    def begin_drain(self, worker: str) -> bool:
        """Returns whether the group is empty yet."""
        group = self._group(worker)
        self._fleet.set_draining(group, True)
        return all(self._is_empty(rank) for rank in group.ranks.values())

    async def drain(self, worker: str) -> None:
        group = self._group(worker)
        self.begin_drain(worker)
        while group.draining:
            self._lifecycle.evacuate(group, time.monotonic())
            if all(self._is_empty(rank) for rank in group.ranks.values()):
                return
            await asyncio.sleep(DRAIN_POLL_SECONDS)
        raise RequestError(f"{worker} was resumed before it was empty", status=409)

    def scaler(self, pools: list[Pool], shrink_seconds: float) -> Scaler:
        return Scaler(self._lifecycle, self.begin_drain, pools, shrink_seconds, time.monotonic())

    def resume(self, worker: str) -> None:
        self._fleet.set_draining(self._group(worker), False)

    def set_role(self, worker: str, role: Role) -> None:
        group = self._group(worker)
        group.role_is_fixed = True
        self._fleet.set_role(group, role)

    def _check_room(self, request: TokenizedGenerateReqInput) -> None:
        jobs, refuse = self._lifecycle.jobs, partial(self.monitor.refuse, tenant=request.tenant)
        if self.closing:
            raise refuse("the server is shutting down", 503)
        if not self._started:
            raise refuse("the workers are still starting", 503)
        self._lifecycle.placer.check_pins(request)

        def is_full(limit: int, total: int, size: Callable[[Job], int]) -> bool:
            def own() -> int:
                return 1 + sum(size(job) for job in jobs if job.request.tenant == request.tenant)

            return tenants.is_over(limit, total + 1, own, self._lifecycle.tenant_count)

        if is_full(MAX_OPEN_REQUESTS, len(jobs), lambda _: 1):
            raise refuse(f"{MAX_OPEN_REQUESTS} requests are open already", 429)
        if is_full(MAX_OPEN_PROMPT_TOKENS, self._lifecycle.prompt_tokens, jobs.__getitem__):
            raise refuse("too many prompt tokens are open already", 429)
        if tiles_in(request) and is_full(MAX_OPEN_TILES, sum(map(_tiles, jobs)), _tiles):
            raise refuse("too many images are open already", 429)

    def _group(self, worker: str) -> Group:
        if worker not in self._fleet.groups:
            raise RequestError(f"there is no worker {worker[:100]!r}; see /workers", "id", 404)
        return self._fleet.groups[worker]

    def _is_empty(self, rank: RankView) -> bool:
        return rank.state != State.DRAINING and not self._lifecycle.attempts.on(rank)

    def _pairs(self) -> list[tuple[RankView, RankView]]:
        """Each (reader, source) that handoffs will cross."""
        if not self._lifecycle.placer.hands_off:
            return []
        readers = [r for r in self._fleet if r.alive and r.group.role == Role.DECODE]
        sources = [r for r in self._fleet if r.alive and r.group.role == Role.PREFILL]
        return [(reader, source) for reader in readers for source in sources]

    def _send(self, to: Address, message: Message) -> None:
        self._unsent.add((to, message))

    def _send_all(self, messages: list[tuple[Address, Message]]) -> None:
        """Together they wake ZeroMQ's thread once, which costs more than a message does."""
        for to, message in messages:
            with _SurvivingBugs():
                self._mailbox.send(to, message)

    def _receive(self, message: Message) -> None:
        with _SurvivingBugs():
            self._handle(message)

    def _handle(self, message: Message) -> None:
        now = time.monotonic()
        if isinstance(message, StepOutput):
            self._lifecycle.on_output(message, now)
        elif isinstance(message, Heartbeat):
            self._lifecycle.on_heartbeat(message, now)
            # A GPU's pool is sized by its rank.
            self.limit_context(message.pages.total * message.page_tokens)
            self._started = self._started or self._all_joined()

    def _all_joined(self) -> bool:
        return sum(rank.alive for rank in self._fleet) >= self.expected_ranks and all(
            reader.can_pull(source) for reader, source in self._pairs()
        )

    def _on_hangup(self, address: Address) -> None:
        for rank in self._fleet:
            if rank.address == address and not self.closing:
                with _SurvivingBugs():
                    self._lifecycle.on_death(rank, time.monotonic())

    async def _tick_for_ever(self) -> None:
        while True:
            with _SurvivingBugs():
                self._lifecycle.tick(time.monotonic())
                self._mailbox.close_idle()
            await asyncio.sleep(HEARTBEAT_SECONDS)


def _tiles(job: Job) -> int:
    return len(tiles_in(job.request))


def _report_end(loop: asyncio.Task[None]) -> None:
    if not loop.cancelled():
        log.error("the router has stopped working", exc_info=loop.exception())
