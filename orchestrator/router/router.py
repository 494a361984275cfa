"""Runs the life cycle on a channel and a real clock, as the `Pools` that dialects use."""

import asyncio
import contextlib
import logging
import random
import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Self, TypeVarTuple

from engine_core.inputs.tiles import tiles_in
from orchestrator import tenants
from orchestrator.observability.monitor import Monitor
from orchestrator.router.channel import RankChannel
from orchestrator.router.contract import Listener, RequestHandle
from orchestrator.router.fleet import Group, RankView, State
from orchestrator.router.job import Job, check_encodable
from orchestrator.router.lifecycle import Lifecycle
from orchestrator.router.policy.pins import Pins
from orchestrator.router.policy.targets import Targets
from orchestrator.router.profile import Profile
from orchestrator.router.request_handle import RouterHandle
from wire_protocol.commands import AnyCommand, FlushCache
from wire_protocol.config.limits import MAX_OPEN_TILES
from wire_protocol.dispatch import Leg
from wire_protocol.errors import RequestError
from wire_protocol.outputs import StepOutput
from wire_protocol.ranks import HEARTBEAT_SECONDS, Heartbeat, Link, Role
from wire_protocol.request import Address, Message, TokenizedGenerateReqInput

log = logging.getLogger(__name__)

MAX_OPEN_REQUESTS = 4096
MAX_OPEN_PROMPT_TOKENS = 32 << 20  # These take about a gigabyte, as lists.
DRAIN_POLL_SECONDS = 0.05
COMMAND_POLL_SECONDS = 0.005

Args = TypeVarTuple("Args")


class Router:
    """Use it inside `async with`, which opens its channel and starts its clock."""

    def __init__(
        self,
        channel: RankChannel,
        *,
        disaggregate: str,
        targets: Targets,
        context_length: int,
        expected_ranks: int,
        monitor: Monitor | None = None,
        tenant_count: int = 1,
    ) -> None:
        self.channel = channel
        self.monitor = monitor or Monitor()
        self.context_length = context_length
        self.on_context_length: Callable[[int], None] | None = None
        self.closing = False
        self.lifecycle = Lifecycle(
            disaggregate, targets, channel.send, random.Random(), tenant_count, channel.traits
        )
        self.fleet = self.lifecycle.fleet
        self._expected_ranks = expected_ranks
        self._started = False
        self._passing_through: Counter[str] = Counter()  # It counts open requests by tenant.

    async def __aenter__(self) -> Self:
        self.channel.open(lambda message: _survive(self._receive, message), self._on_hangup)
        self._ticking = asyncio.create_task(self._tick_for_ever())
        return self

    async def __aexit__(self, *_: object) -> None:
        self.closing = True
        self.end_requests()
        self._ticking.cancel()
        await self.channel.close()

    @property
    def address(self) -> Address:
        return self.channel.address

    @property
    def ready(self) -> bool:
        roles = [None] if self.fleet.traits.does_both_phases else list(Role)
        return self._started and not self.closing and all(self.fleet.pool(r, None) for r in roles)

    @property
    def busy(self) -> bool:
        return bool(self.lifecycle.jobs or self._passing_through.total())

    @property
    def live_ranks(self) -> Counter[str]:
        """The number of live ranks in each group."""
        return Counter(rank.group.id for rank in self.fleet if rank.alive)

    @property
    def problem(self) -> str | None:
        """Names a pair of ranks between which no transport works, or a worker that cannot serve."""
        for receiver, source in self._pairs():
            link = receiver.beat.links.get(source.peer.incarnation)
            if link and link.problem:
                return f"{receiver.name} cannot read KV from {source.name}: {link.problem}"
        return self.channel.problem

    def expect_ranks(self, count: int) -> None:
        """Sets how many ranks must be up, and able to hand off, before the first request."""
        self._expected_ranks = count
        self._started = self._started or (
            self.live_ranks.total() >= count
            and all(receiver.can_pull(source) for receiver, source in self._pairs())
        )

    def end_requests(self, reason: str = "the server is shutting down") -> None:
        for job in list(self.lifecycle.jobs):
            self.lifecycle.fail(job, RequestError(reason, status=503))

    def check(self, request: TokenizedGenerateReqInput) -> None:
        self.channel.check(request)
        self._check_limits(request)
        check_encodable(request)

    def submit(
        self, request: TokenizedGenerateReqInput, listener: Listener, paired_leg: Leg | None = None
    ) -> RequestHandle:
        targets = self.fleet.targets
        if not request.output_ids:  # A sequence that is under way is never turned away for load.
            self._check_limits(request)
        elif targets.timeout and time.time() - request.created_time > targets.timeout:
            raise targets.timeout_error()
        return RouterHandle(self.lifecycle, self.monitor, request, listener, paired_leg)

    @contextlib.contextmanager
    def passing_through(self, tenant: str, count: int) -> Iterator[None]:
        """Counts requests that go to another engine as JSON among the open ones, or raises."""
        self._check_open(tenant, count)
        self._passing_through[tenant] += count
        try:
            yield
        finally:
            self._passing_through[tenant] -= count

    def workers(self) -> list[dict[str, Any]]:
        entries = map(self.channel.describe, self.fleet)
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
            for attempt in self.lifecycle.attempts.by_rid.values()
            if len(attempt.ranks) > 1
            and (leg := attempt.dispatch.leg)
            and tenants.current().oversees(attempt.request.tenant)
        ]

    def profile(self) -> Profile:
        return Profile.measured(self.fleet)

    def links(self) -> list[Link]:
        """Returns the working links between the ranks that handoffs cross."""
        pairs = self._pairs()
        return [r.beat.links[source.peer.incarnation] for r, source in pairs if r.can_pull(source)]

    def limit_context(self, tokens: int) -> None:
        if tokens < self.context_length:
            self.context_length = tokens
            if self.on_context_length:
                self.on_context_length(tokens)

    async def command(self, command: AnyCommand, ranks: Iterable[RankView] | None = None) -> None:
        """Returns once `ranks`, or all, have obeyed. Raises a 503 that names those that do not."""
        commands, issued = self.lifecycle.commands, time.monotonic()
        commands.issue(command, ranks)
        while not commands.is_confirmed(command, time.monotonic() - issued):
            await asyncio.sleep(COMMAND_POLL_SECONDS)

    async def flush_cache(self) -> None:
        await self.command(FlushCache())

    def begin_drain(self, worker: str) -> bool:
        """Gives a group no more work, and returns whether it is empty yet."""
        group = self._group(worker)
        self.fleet.set_draining(group, True)
        return all(map(self._is_empty, group.ranks.values()))

    async def drain(self, worker: str) -> None:
        group = self._group(worker)
        self.fleet.set_draining(group, True)
        while group.draining:
            self.lifecycle.evacuate(group, time.monotonic())
            if all(map(self._is_empty, group.ranks.values())):
                return
            await asyncio.sleep(DRAIN_POLL_SECONDS)
        raise RequestError(f"{worker} was resumed before it was empty", status=409)

    def resume(self, worker: str) -> None:
        self.fleet.set_draining(self._group(worker), False)

    def set_role(self, worker: str, role: Role) -> None:
        group = self._group(worker)
        if not self.fleet.traits.pulls_any_kv:
            raise RequestError(f"{worker} is another engine's, and keeps its role", "role")
        group.role_is_fixed = True
        self.fleet.set_role(group, role)

    def _check_limits(self, request: TokenizedGenerateReqInput) -> None:
        self._check_open(request.tenant, 1)
        Pins.of(request).check(self.fleet, self.lifecycle.placer.hands_off)
        jobs, tenant = self.lifecycle.jobs, request.tenant
        tokens = self.lifecycle.prompt_tokens
        if self._is_over(tenant, MAX_OPEN_PROMPT_TOKENS, tokens, jobs.__getitem__):
            raise self.monitor.refuse("too many prompt tokens are open already", 429, tenant)
        if tiles_in(request) and self._is_over(
            tenant, MAX_OPEN_TILES, sum(map(_tiles, jobs)), _tiles
        ):
            raise self.monitor.refuse("too many images are open already", 429, tenant)

    def _check_open(self, tenant: str, count: int) -> None:
        """Raises unless the tenant may open `count` more requests."""
        if self.closing:
            raise self.monitor.refuse("the server is shutting down", 503, tenant)
        if not self._started:
            raise self.monitor.refuse("the workers are still starting", 503, tenant)
        own = count + self._passing_through[tenant]
        total = len(self.lifecycle.jobs) + self._passing_through.total() + count - own
        if self._is_over(tenant, MAX_OPEN_REQUESTS, total, lambda _: 1, own):
            raise self.monitor.refuse(f"{MAX_OPEN_REQUESTS} requests are open already", 429, tenant)

    def _is_over(
        self, tenant: str, limit: int, total: int, size: Callable[[Job], int], added: int = 1
    ) -> bool:
        """Whether a tenant passes its share of `limit` by adding `added` to everyone's `total`."""

        def own() -> int:
            return added + sum(size(j) for j in self.lifecycle.jobs if j.request.tenant == tenant)

        return tenants.is_over(limit, total + added, own, self.lifecycle.tenant_count)

    def _group(self, worker: str) -> Group:
        if worker not in self.fleet.groups:
            raise RequestError(f"there is no worker {worker[:100]!r}; see /workers", "id", 404)
        return self.fleet.groups[worker]

    def _is_empty(self, rank: RankView) -> bool:
        has_load = rank.load.streams or rank.load.prompts or self.lifecycle.attempts.on(rank)
        return not has_load and rank.state != State.DRAINING

    def _pairs(self) -> list[tuple[RankView, RankView]]:
        """Returns each (KV receiver, source) that handoffs will cross."""
        if not self.lifecycle.placer.hands_off:
            return []
        receivers = [r for r in self.fleet if r.alive and r.group.role == Role.DECODE]
        sources = [r for r in self.fleet if r.alive and r.group.role == Role.PREFILL]
        return [(receiver, source) for receiver in receivers for source in sources]

    def _receive(self, message: Message) -> None:
        if isinstance(message, StepOutput):
            self.lifecycle.on_output(message, time.monotonic())
        elif isinstance(message, Heartbeat):
            self.lifecycle.on_heartbeat(message, time.monotonic())
            # On a GPU, or with sliding windows, only a rank knows what its pool can hold.
            self.limit_context(message.longest_tokens)
            self.expect_ranks(self._expected_ranks)

    def _on_hangup(self, address: Address) -> None:
        for rank in self.fleet:
            if rank.address == address and not self.closing:
                _survive(self.lifecycle.on_death, rank, time.monotonic())

    async def _tick_for_ever(self) -> None:
        while True:
            _survive(self.channel.tick, time.monotonic())
            _survive(self.lifecycle.tick, time.monotonic())
            await asyncio.sleep(HEARTBEAT_SECONDS)


def _survive(handler: Callable[[*Args], None], *arguments: *Args) -> None:
    """Logs a handler's bug, and carries on. Heartbeats mend what the failed event left undone."""
    try:
        handler(*arguments)
    except Exception:
        log.exception("the router could not handle an event")


def _tiles(job: Job) -> int:
    return len(tiles_in(job.request))
