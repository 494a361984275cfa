"""The life of each request. Messages and the time go in; messages and listener calls come out.

Only this starts an attempt, and always from the tokens that it has accepted. So a handoff, a
pre-emption, a drain and a crash all end the same way: the sequence is continued somewhere.
"""

import logging
import random
from collections.abc import Callable, Iterable

from msgspec.structs import replace

from orchestrator.routing.contract import Listener, Route
from orchestrator.routing.fleet import Fleet, Group, RankView
from orchestrator.routing.job import Attempt, Choice, Job, continuation
from orchestrator.routing.placement import Placement, Placer
from wire_protocol.errors import RequestError
from wire_protocol.outputs import (
    AnyEvent,
    Cause,
    Failed,
    HandoffReport,
    PromptReport,
    Released,
    TokenReport,
)
from wire_protocol.ranks import Abort, Heartbeat
from wire_protocol.request import Address, Message, TokenizedGenerateReqInput

log = logging.getLogger(__name__)

MAX_FRUITLESS_ATTEMPTS = 5  # so that a request which kills its workers cannot kill them all
WORKER_WAIT_SECONDS = 60.0  # for a restart, when no rank may take the request
LOST_MESSAGE_SECONDS = 1.0  # a message that is known to be due is given up after this


class Lifecycle:
    def __init__(
        self, disaggregate: str, send: Callable[[Address, Message], None], rng: random.Random
    ) -> None:
        self.fleet = Fleet()
        self.placer = Placer(self.fleet, disaggregate)
        self.jobs: set[Job] = set()
        self.attempts: dict[str, Attempt] = {}
        self._send = send
        self._rng = rng
        self._unplaced: list[tuple[Job, list[Choice], float]] = []
        self._attempts_on: dict[RankView, dict[Attempt, None]] = {}

    def submit(self, request: TokenizedGenerateReqInput, listener: Listener, now: float) -> Job:
        choices = [Choice(index) for index in range(request.sampling_params.n)]
        job = Job(f"{self._rng.getrandbits(64):016x}", request, listener, choices, now)
        self.jobs.add(job)
        self._start(job, choices, now)
        return job

    def stop(self, job: Job, choices: Iterable[Choice]) -> None:
        for choice in choices:
            choice.done = True
            self._detach(choice, tell_ranks=True)
        self._retire(job)

    def fail(self, job: Job, error: RequestError) -> None:
        if job in self.jobs:
            self.stop(job, job.choices)
            job.listener.on_error(error)

    def on_event(self, event: AnyEvent, now: float) -> None:
        if not (attempt := self.attempts.get(event.rid)):
            return
        job = attempt.job
        match event:
            case TokenReport():
                self._on_token(attempt, event, now)
            case PromptReport():
                self._count_prefilled(attempt)
                if not job.prompt_reported:
                    job.prompt_reported = True
                    job.listener.on_prompt(event)
            case HandoffReport():
                attempt.handed_off = True
                for choice in attempt.live_choices:
                    choice.route.transport = event.transport
                    choice.route.transferred_tokens = event.transferred_tokens
                    choice.route.handoff_ms = round(event.handoff_ms, 3)
            case Released():
                chosen = [c for i, c in enumerate(attempt.choices) if event.choice in (None, i)]
                failed = event.cause == Cause.HANDOFF_FAILED
                self._restart(attempt, chosen, now, failed, event.cause != Cause.PREEMPTED)
            case Failed():
                self.fail(job, RequestError(event.message, event.field, event.status))

    def on_heartbeat(self, beat: Heartbeat, now: float) -> None:
        rank, replaced = self.fleet.hear(beat, now)
        if replaced:
            self.on_death(replaced, now)
        if rank:
            self._reconcile(rank, now)

    def on_death(self, rank: RankView, now: float) -> None:
        if not rank.alive:
            return
        log.warning("lost %s", rank.name)
        rank.died = now
        for attempt in list(self._attempts_on.get(rank, ())):
            if rank in attempt.ranks:
                self._restart(attempt, attempt.choices, now, failed=True)

    def tick(self, now: float) -> None:
        for rank in self.fleet.silent(now):
            self.on_death(rank, now)
        for address, roster in self.fleet.rosters(self.placer.hands_off or self._draining):
            self._send(address, roster)
        for attempt in list(self.attempts.values()):
            if attempt.gap_since is not None and now - attempt.gap_since > LOST_MESSAGE_SECONDS:
                attempt.gap_since = None
                self._restart(attempt, [c for c in attempt.choices if c.early], now, failed=True)
        for group in self.fleet.groups.values():
            if group.draining:
                self.evacuate(group, now)
        unplaced, self._unplaced = self._unplaced, []
        for job, choices, since in unplaced:
            if now - since > WORKER_WAIT_SECONDS and not all(c.done for c in choices):
                self.fail(job, RequestError("no worker came up to take this request", status=503))
            else:
                self._continue(job, choices, now, waiting_since=since)

    def evacuate(self, group: Group, now: float) -> None:
        """Moves each stream that decodes in `group` elsewhere, with its KV, if a rank can take it.

        Prompts under way are left to finish, and their streams move on a later call.
        """
        for source in group.ranks.values():
            for attempt in list(self._attempts_on.get(source, ())):
                if attempt.decode is source and attempt.ranks == [source]:
                    for choice in attempt.live_choices:
                        self._move(attempt, choice, now)

    @property
    def _draining(self) -> bool:
        return any(group.draining for group in self.fleet.groups.values())

    def _move(self, attempt: Attempt, choice: Choice, now: float) -> None:
        source, target = attempt.decode, self.placer.place_decode(attempt.request)
        under_way = len(choice.tokens) > len(attempt.request.output_ids)
        if not (under_way and target and target.can_pull(source)):
            return
        adopt = attempt.rid, attempt.choices.index(choice)
        self._detach(choice, tell_ranks=False)
        self._launch(attempt.job, [choice], Placement(source, target), now, adopt)

    def _start(
        self,
        job: Job,
        choices: list[Choice],
        now: float,
        colocate: bool = False,
        waiting_since: float | None = None,
    ) -> None:
        if placement := self.placer.place(job.request, colocate):
            self._launch(job, choices, placement, now)
        else:
            self._unplaced.append((job, choices, now if waiting_since is None else waiting_since))

    def _continue(
        self,
        job: Job,
        choices: list[Choice],
        now: float,
        colocate: bool = False,
        waiting_since: float | None = None,
    ) -> None:
        choices = [choice for choice in choices if not choice.done]
        fresh = len(choices) == len(job.choices) and not any(c.tokens for c in choices)
        for together in [choices] if fresh else [[choice] for choice in choices]:
            self._start(job, together, now, colocate, waiting_since)

    def _launch(
        self,
        job: Job,
        choices: list[Choice],
        placement: Placement,
        now: float,
        adopt: tuple[str, int] | None = None,
    ) -> None:
        prefill, decode = placement.prefill, placement.decode
        job.attempts_started += 1
        rid = f"{job.id}.{job.attempts_started}"
        request = continuation(job, choices, rid)
        request.adopt = adopt
        attempt = Attempt(rid, job, choices, prefill, decode, request, now, self.fleet.serial)
        route = Route(
            prefill_worker=prefill.group.id,
            prefill_dp_rank=prefill.dp_rank,
            decode_worker=decode.group.id,
            decode_dp_rank=decode.dp_rank,
        )
        if len(attempt.ranks) > 1:
            bootstrap = prefill.group.bootstrap
            request.bootstrap_host = route.bootstrap_host = bootstrap.host
            request.bootstrap_port = route.bootstrap_port = bootstrap.port
            request.bootstrap_room = self._mint_room(prefill)
            route.bootstrap_room = str(request.bootstrap_room)
        for choice in choices:
            choice.attempt, choice.route = attempt, replace(route, attempts=choice.route.attempts)
        self.attempts[rid] = attempt
        prefill.prompt_tokens += attempt.prompt_tokens
        decode.streams += len(choices)
        for rank in attempt.ranks:
            self._attempts_on.setdefault(rank, {})[attempt] = None
            self._send(rank.address, attempt.leg_for(rank))

    def _mint_room(self, prefill: RankView) -> int:
        size = prefill.group.size
        return self._rng.randrange(1, 2**63 // size) * size + prefill.dp_rank

    def _on_token(self, attempt: Attempt, report: TokenReport, now: float) -> None:
        job, choice = attempt.job, attempt.choices[report.choice]
        decoded = report.position > len(attempt.request.output_ids)
        if choice.attempt is not attempt:
            if decoded:  # perhaps its abort was lost
                self._send(attempt.decode.address, Abort(attempt.rid, report.choice))
            return
        if decoded:
            attempt.handed_off, choice.fruitless = True, 0
        if report.position > len(choice.tokens):
            choice.early[report.position] = report
            attempt.gap_since = attempt.gap_since or now
            return
        due = report if report.position == len(choice.tokens) else None
        while due and not choice.done:
            if due.token:
                choice.tokens.append(due.token.id)
            if due.finish:
                choice.done = True
                self._detach(choice, tell_ranks=False)
                self._retire(job)
            job.listener.on_token(choice.index, due.token, due.finish)
            due = choice.early.pop(len(choice.tokens), None)
        if attempt.gap_since and not any(other.early for other in attempt.live_choices):
            attempt.gap_since = None

    def _restart(
        self,
        attempt: Attempt,
        choices: list[Choice],
        now: float,
        failed: bool,
        colocate: bool = False,
    ) -> None:
        choices = [choice for choice in choices if choice.attempt is attempt]
        for choice in choices:
            self._detach(choice, tell_ranks=True)
            choice.fruitless += failed
            choice.route.attempts += failed
        if any(choice.fruitless >= MAX_FRUITLESS_ATTEMPTS for choice in choices):
            message = f"this request failed on {MAX_FRUITLESS_ATTEMPTS} workers in a row"
            self.fail(attempt.job, RequestError(message, status=500))
        else:
            self._continue(attempt.job, choices, now, colocate)

    def _detach(self, choice: Choice, tell_ranks: bool) -> None:
        if not (attempt := choice.attempt):
            return
        choice.attempt = None
        choice.early.clear()
        attempt.decode.streams -= 1
        ranks = attempt.ranks
        if attempt.live_choices:
            abort = Abort(attempt.rid, attempt.choices.index(choice))
        else:
            abort = Abort(attempt.rid)
            tell_ranks |= len(ranks) > 1  # the other leg would wait for ever
            self._forget(attempt)
        if tell_ranks:
            for rank in ranks:
                self._send(rank.address, abort)

    def _forget(self, attempt: Attempt) -> None:
        del self.attempts[attempt.rid]
        self._count_prefilled(attempt)
        for rank in (attempt.prefill, attempt.decode):
            held = self._attempts_on.get(rank, {})
            held.pop(attempt, None)
            if not held:
                self._attempts_on.pop(rank, None)

    def _count_prefilled(self, attempt: Attempt) -> None:
        if not attempt.prefilled:
            attempt.prefilled = True
            attempt.prefill.prompt_tokens -= attempt.prompt_tokens

    def _retire(self, job: Job) -> None:
        if all(choice.done for choice in job.choices):
            self.jobs.discard(job)

    def _reconcile(self, rank: RankView, now: float) -> None:
        """Mends what lost messages have left different between a rank and these records."""
        held = set(rank.beat.rids)
        for rid in rank.beat.rids:
            attempt = self.attempts.get(rid)
            if not attempt or rank not in attempt.ranks:
                self._send(rank.address, Abort(rid))
        for attempt in list(self._attempts_on.get(rank, ())):
            due = rank.beat.roster > attempt.roster and rank in attempt.ranks
            if attempt.rid in held or not due:
                attempt.missing_since.pop(rank, None)
            elif now - attempt.missing_since.setdefault(rank, now) > LOST_MESSAGE_SECONDS:
                self._restart(attempt, attempt.choices, now, failed=True)
