"""The life of each request. Messages and the time go in; messages and listener calls come out.

Only `Lifecycle` starts an attempt, and always from the tokens that it has accepted. So a handoff, a
pre-emption, a drain and a crash all end the same way: the sequence is continued somewhere.
"""

import logging
import random
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import takewhile

from msgspec.structs import replace

from engine_core.kv_cache.page_keys import extend_keys, reuse_limit
from orchestrator.observability.record import HandoffRecord, RequestRecord
from orchestrator.router.attempts import Attempts
from orchestrator.router.commands import Commands
from orchestrator.router.contract import Listener
from orchestrator.router.fleet import Fleet, Group, RankView, State
from orchestrator.router.job import Attempt, Job, JobChoice
from orchestrator.router.policy.admission import Admission
from orchestrator.router.policy.load import QueuedPrompt
from orchestrator.router.policy.placement import Demand, Placement
from orchestrator.router.policy.placer import Placer
from orchestrator.router.policy.roles import RoleBalancer
from orchestrator.router.policy.targets import Targets
from orchestrator.router.traits import OWN_ENGINE, EngineTraits
from wire_protocol.dispatch import Leg
from wire_protocol.errors import RequestError
from wire_protocol.outputs import (
    AnyEvent,
    Cause,
    ChunkReport,
    Failed,
    HandoffReport,
    PromptReport,
    Released,
    StepOutput,
    TokenReport,
)
from wire_protocol.ranks import Abort, Heartbeat, Role
from wire_protocol.request import Send, TokenizedGenerateReqInput

log = logging.getLogger(__name__)

MAX_FAILED_ATTEMPTS = 5  # A request that kills its workers must not kill them all.
# With no timeout of its own, a request waits for a restart this long, plus this many load times.
WORKER_WAIT_SECONDS, WORKER_WAIT_LOADS = 60.0, 2
LOST_MESSAGE_SECONDS = 1.0  # A message that is known to be due counts as lost after this.
LOST_LEG = (
    "the handoff failed: the other leg was refused, cancelled or too late, or no prefill worker "
    "with this cluster secret answers at bootstrap_host and bootstrap_port"
)


@dataclass(slots=True)
class _Stranded:
    """Choices that are waiting for a worker, because no live rank may take them."""

    job: Job
    choices: list[JobChoice]
    since: float


class Lifecycle:
    def __init__(
        self,
        disaggregate: str,
        targets: Targets,
        send: Send,
        rng: random.Random,
        tenant_count: int = 1,
        traits: EngineTraits = OWN_ENGINE,
    ) -> None:
        self.fleet = Fleet(targets, traits)
        self.placer = Placer(self.fleet, disaggregate, rng)
        self.roles = RoleBalancer(self.fleet)
        self.attempts = Attempts(self.fleet, send, rng)
        self.commands = Commands(self.fleet, send, rng)
        self.admission = Admission(self.placer.load_stats, refuses=targets.ttft is not None)
        self.jobs: dict[Job, int] = {}  # Each open job maps to the tokens in its prompt.
        self.prompt_tokens = 0  # This is the sum over all open jobs.
        self.tenant_count = max(tenant_count, 1)
        self._send = send
        self._rng = rng
        self._stranded: list[_Stranded] = []

    def submit(
        self,
        request: TokenizedGenerateReqInput,
        listener: Listener,
        now: float,
        record: RequestRecord | None = None,
        paired_leg: Leg | None = None,
    ) -> Job:
        """Starts or queues a request. Raises a 429 if it cannot meet the operator's TTFT target."""
        count = request.sampling_params.n
        choices = [JobChoice(index, tokens=list(request.output_ids)) for index in range(count)]
        record = record or RequestRecord("", now, [[] for _ in choices])
        # The first part lets a client's id find every log line; the second makes it unique.
        name = f"{record.id}~{self._rng.getrandbits(64):016x}"
        job = Job(
            name, request, listener, choices, now, record, request.priority, paired_leg=paired_leg
        )
        if request.priority and self.tenant_count > 1:  # A rank has one order for all tenants.
            request = job.request = replace(request, priority=0)
        beat, prompt = next(iter(self.fleet)).beat, request.input_ids or []
        extend_keys(job.page_keys, prompt, request, beat.peer.fingerprint, beat.page_tokens)
        targets = self.fleet.targets
        job.deadline = now + targets.first_token(self.fleet.costs(Role.PREFILL), len(prompt))
        record.prompt_tokens, record.ttft_target = len(prompt), job.deadline - now
        record.gap_target = targets.token_gap(self.fleet.costs(Role.DECODE))
        demand = self._demand(job, choices, job.deadline)
        placement = self.placer.place(demand, now)
        if not placement:
            self._stranded.append(_Stranded(job, choices, now))
        elif not job.may_be_deferred or self.admission.admits(job, placement, now):
            self.attempts.launch(job, choices, placement, now)
        elif refusal := self.admission.refusal(job, placement):
            raise refusal
        else:
            self.admission.defer(job)
        self.jobs[job] = len(prompt)
        self.prompt_tokens += len(prompt)
        return job

    def stop(self, job: Job, choices: Iterable[JobChoice]) -> None:
        for choice in choices:
            choice.done = True
            self.attempts.detach(choice, tell_ranks=True)
        self._retire(job)

    def fail(self, job: Job, error: RequestError) -> None:
        if job in self.jobs:
            self.stop(job, job.choices)
            job.listener.on_error(error)

    def on_output(self, output: StepOutput, now: float) -> None:
        self.fleet.hear_output(output)
        frees_capacity = False
        for event in output.events:
            if not (attempt := self.attempts.by_rid.get(event.rid)):
                continue
            if not isinstance(event, TokenReport):
                self._on_event(attempt, event, now)
                frees_capacity = True
            elif 0 <= event.choice < len(attempt.choices):
                self._on_token(attempt, event, now)
                frees_capacity |= event.finish is not None
        if frees_capacity:
            self._start_deferred(now, thorough=False)

    def on_heartbeat(self, beat: Heartbeat, now: float) -> None:
        rank, replaced = self.fleet.hear(beat, now)
        if replaced:
            self.on_death(replaced, now)
        if rank:
            self._reconcile(rank, now)

    def on_death(self, rank: RankView, now: float) -> None:
        if rank.alive:
            if rank.state != State.DRAINED:  # A drained rank was meant to stop.
                log.warning("lost %s", rank.name)
            self.fleet.set_dead(rank, now)
            for attempt in self.attempts.on(rank):
                self._restart(attempt, attempt.choices, now, failed=True)

    def tick(self, now: float) -> None:
        for rank in self.fleet.silent(now):
            self.on_death(rank, now)
        for address, peer_list in self.fleet.peer_lists():
            self._send(address, peer_list)
        for attempt in list(self.attempts.by_rid.values()):
            if attempt.gap_since is not None and now - attempt.gap_since > LOST_MESSAGE_SECONDS:
                attempt.gap_since = None
                self._restart(attempt, [c for c in attempt.choices if c.early], now, failed=True)
        for group in self.fleet.groups.values():
            if group.draining:
                self.evacuate(group, now)
        self._retry_stranded(now)
        self._enforce_timeout(now)
        self.placer.load_stats.take(now)
        self._start_deferred(now, thorough=True)
        self.roles.measure(now)
        if self.placer.is_flexible and self.fleet.traits.pulls_any_kv:
            self.roles.rebalance(now)

    def evacuate(self, group: Group, now: float) -> None:
        """Moves each stream that decodes in `group` elsewhere, if it can be continued there.

        Prompts under way are left to finish, and their streams move on a later call.
        """
        for source in group.ranks.values():
            for attempt in self.attempts.on(source):
                if attempt.decode is source and attempt.ranks == [source]:
                    for choice in attempt.live_choices:
                        self._move(attempt, choice, now)

    def _retry_stranded(self, now: float) -> None:
        stranded, self._stranded = self._stranded, []
        timeout = self.fleet.targets.timeout
        load_seconds = max((rank.beat.load_seconds for rank in self.fleet), default=0.0)
        wait_seconds = WORKER_WAIT_SECONDS + WORKER_WAIT_LOADS * load_seconds
        for entry in stranded:
            job, choices = entry.job, entry.choices
            if all(choice.done for choice in choices):
                continue
            if now > (job.accepted + timeout if timeout else entry.since + wait_seconds):
                self.fail(job, RequestError("no worker came up to take this request", status=503))
            elif not job.may_be_deferred:
                self._continue(job, choices, now, since=entry.since)
            elif self.placer.place(self._demand(job, choices, job.deadline), now):
                self.admission.defer(job)  # Started together, they would swamp the first rank up.
            else:
                self._stranded.append(entry)

    def _enforce_timeout(self, now: float) -> None:
        if timeout := self.fleet.targets.timeout:
            for job in list(takewhile(lambda job: now - job.accepted > timeout, self.jobs)):
                self.fail(job, self.fleet.targets.timeout_error())

    def _on_event(self, attempt: Attempt, event: AnyEvent, now: float) -> None:
        job = attempt.job
        match event:
            case ChunkReport():
                self.attempts.count_chunk(attempt, event.computed)
            case PromptReport():
                self.attempts.count_prefilled(attempt)
                # Another engine may give its count of cached tokens only at the end.
                is_correction = event.cached_tokens != job.record.cached_tokens
                if not job.reported_by or (is_correction and job.reported_by == attempt.rid):
                    job.reported_by, job.record.cached_tokens = attempt.rid, event.cached_tokens
                    job.listener.on_prompt(event)
            case HandoffReport():
                self.attempts.count_handed_off(attempt)
                seconds = event.handoff_ms / 1e3
                handoff = HandoffRecord(
                    event.transport, event.transferred_tokens, seconds, event.transferred_bytes
                )
                job.record.handoffs.append(handoff)
                if not attempt.request.output_ids:
                    job.record.decode_began = now
                for choice in attempt.live_choices:
                    choice.route = replace(
                        choice.route,
                        transport=event.transport,
                        transferred_tokens=event.transferred_tokens,
                        handoff_ms=round(event.handoff_ms, 3),
                    )
            case Released():
                chosen = [c for i, c in enumerate(attempt.choices) if event.choice in (None, i)]
                failed = event.cause == Cause.HANDOFF_FAILED
                self._restart(attempt, chosen, now, failed, event.cause != Cause.PREEMPTED)
            case Failed():
                self.fail(job, RequestError(event.message, event.field, event.status))

    def _on_token(self, attempt: Attempt, report: TokenReport, now: float) -> None:
        job, choice = attempt.job, attempt.choices[report.choice]
        decoded = report.position > len(attempt.request.output_ids)
        if choice.attempt is not attempt:
            if decoded:  # The abort of this attempt may have been lost.
                self._send(attempt.decode.address, Abort(attempt.rid, report.choice))
            return
        if decoded:
            choice.failed_attempts = 0
            if not attempt.handed_off:
                self.attempts.count_handed_off(attempt)
        if report.position > len(choice.tokens):
            choice.early[report.position] = report
            attempt.gap_since = attempt.gap_since or now
            return
        due = report if report.position == len(choice.tokens) else None
        while due and not choice.done:
            if due.token:
                choice.tokens.append(due.token.id)
                job.record.token_times[choice.index].append(now)
                attempt.decode.load.context += 1
            if due.finish:
                choice.done = True
                self.attempts.detach(choice, tell_ranks=False)
                self.placer.load_stats.count_answer(len(choice.tokens))
                self._retire(job)
            job.listener.on_token(choice.index, due.token, due.finish)
            due = choice.early.pop(len(choice.tokens), None) if choice.early else None
        if attempt.gap_since and not any(other.early for other in attempt.live_choices):
            attempt.gap_since = None

    def _demand(self, job: Job, choices: list[JobChoice], deadline: float) -> Demand:
        request, generated = job.request, len(choices[0].tokens)
        tokens = len(request.input_ids or ()) + generated
        page_tokens = next(iter(self.fleet)).beat.page_tokens
        keys = job.page_keys[: reuse_limit(request, tokens, generated) // page_tokens]
        decodes = (request.sampling_params.max_new_tokens or 0) - generated > 1
        streams = len(choices) if decodes else 0
        return Demand(request, tokens, keys, streams, job.accepted, deadline)

    def _start_deferred(self, now: float, thorough: bool) -> None:
        for job in self.admission.next_up(now, thorough):
            deadline = self.admission.deadline(job, now)
            placement = self.placer.place(self._demand(job, job.choices, deadline), now)
            if not placement:
                self.admission.discard(job)
                self._stranded.append(_Stranded(job, job.choices, now))
            elif self.admission.releases(job, placement, now):
                self.admission.discard(job)
                if any(choice.done for choice in job.choices):
                    self._continue(job, job.choices, now)
                else:
                    self.attempts.launch(job, job.choices, placement, now)
            elif refusal := self.admission.refusal(job, placement):
                self.fail(job, refusal)

    def _move(self, attempt: Attempt, choice: JobChoice, now: float) -> None:
        if len(choice.tokens) == len(attempt.request.output_ids):
            return
        if not self.fleet.traits.pulls_any_kv:
            self._move_without_kv(attempt.job, choice, now)
            return
        # One choice goes ahead, so that the others find their shared prompt cached there.
        moves = [c.attempt for c in attempt.job.choices if c.attempt and c.attempt.dispatch.adopt]
        if moves and not any(move.handed_off for move in moves):
            return
        source = attempt.decode
        target = self.placer.place_decode(self._demand(attempt.job, [choice], now), now)
        if target and target.can_pull(source):
            adopt = attempt.rid, attempt.choices.index(choice)
            self.attempts.detach(choice, tell_ranks=False)
            placement = Placement(source, target, QueuedPrompt((attempt.request.priority, now)))
            self.attempts.launch(attempt.job, [choice], placement, now, adopt)

    def _move_without_kv(self, job: Job, choice: JobChoice, now: float) -> None:
        placement = self.fleet.traits.can_continue(job.request) and self.placer.place(
            self._demand(job, [choice], job.deadline), now
        )
        if placement:
            self.attempts.detach(choice, tell_ranks=True)
            self.attempts.launch(job, [choice], placement, now)

    def _restart(
        self,
        attempt: Attempt,
        choices: list[JobChoice],
        now: float,
        failed: bool,
        colocate: bool = False,
    ) -> None:
        choices = [choice for choice in choices if choice.attempt is attempt]
        if choices and attempt.job.paired_leg and attempt.dispatch.leg and not attempt.handed_off:
            self.fail(attempt.job, RequestError(LOST_LEG, status=503))  # Its router can retry.
            return
        for choice in choices:
            self.attempts.detach(choice, tell_ranks=True)
            choice.failed_attempts += failed
            choice.route = route = replace(choice.route)
            route.attempts += failed
            route.preemptions += not failed
        if any(choice.failed_attempts >= MAX_FAILED_ATTEMPTS for choice in choices):
            message = f"this request failed on {MAX_FAILED_ATTEMPTS} workers in a row"
            self.fail(attempt.job, RequestError(message, status=500))
            return
        if choices and failed:
            attempt.job.record.recoveries += 1
            names = " and ".join(rank.name for rank in attempt.ranks)
            log.warning("request %s was interrupted on %s; recovering it", attempt.rid, names)
        elif choices:
            attempt.job.record.preemptions += 1
        self._continue(attempt.job, choices, now, colocate)

    def _continue(
        self,
        job: Job,
        choices: list[JobChoice],
        now: float,
        colocate: bool = False,
        since: float | None = None,
    ) -> None:
        """Starts new attempts at once. Begun work keeps its first deadline, so it goes first."""
        choices = [choice for choice in choices if not choice.done]
        fresh = len(choices) == len(job.choices) and not any(c.tokens for c in choices)
        for together in [choices] if fresh else [[choice] for choice in choices]:
            if placement := self.placer.place(
                self._demand(job, together, job.deadline), now, colocate
            ):
                self.attempts.launch(job, together, placement, now)
            else:
                self._stranded.append(_Stranded(job, together, now if since is None else since))

    def _retire(self, job: Job) -> None:
        if all(choice.done for choice in job.choices):
            self.prompt_tokens -= self.jobs.pop(job, 0)
            self.admission.discard(job)

    def _reconcile(self, rank: RankView, now: float) -> None:
        """Mends what lost messages have left different between a rank and these records."""
        self.commands.on_heartbeat(rank)
        held = set(rank.beat.rids)
        for rid in rank.beat.rids:
            attempt = self.attempts.by_rid.get(rid)
            if not attempt or rank not in attempt.ranks:
                self._send(rank.address, Abort(rid))
        for attempt in self.attempts.on(rank):
            # A source drops the request at the commit, and its KV receiver reports the outcome.
            may_be_done = rank is not attempt.ranks[-1] and not attempt.prompt
            if may_be_done or attempt.rid in held or rank.beat.peer_list <= attempt.peer_list:
                attempt.missing_since.pop(rank, None)
            elif now - attempt.missing_since.setdefault(rank, now) > LOST_MESSAGE_SECONDS:
                self._restart(attempt, attempt.choices, now, failed=True)
