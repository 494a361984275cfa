"""Makes every decision of one rank. Messages and the time go in, and actions come out."""

import math
from collections import deque
from dataclasses import dataclass

from bootstrap import prefix_source
from bootstrap.receiver import Copy, Receiver
from bootstrap.service import BootstrapService
from bootstrap.source import Source
from decode_worker.handoff import DecodeHandoffs
from decode_worker.scheduler import DecodeScheduler
from decode_worker.speculation.drafting import Drafting
from engine_core.batch import Batch, Sequence, Span, SpanResult
from engine_core.inputs.tiles import has_tile
from engine_core.kv_cache.page_pool import PagePool
from engine_core.runner.cost_model import CostModel, work_of
from prefill_worker.handoff import PrefillHandoffs
from prefill_worker.scheduler import PrefillScheduler
from wire_protocol import rooms
from wire_protocol.commands import AnyCommand, CommandCall, FlushCache
from wire_protocol.dispatch import Dispatch, Phase
from wire_protocol.errors import RankError
from wire_protocol.outputs import (
    AnyEvent,
    Cause,
    ChunkReport,
    Failed,
    Finish,
    Released,
    StepOutput,
    Token,
    TokenReport,
)
from wire_protocol.ranks import Abort, Claim, Link, PeerList
from wire_protocol.request import Address, Message, Peer
from worker_host.heartbeat import HeartbeatSender, Identity, Probe, Unlink
from worker_host.requests import RequestTable

# A step is stuck once it has taken STUCK_SECONDS + STUCK_SLOWDOWN * its predicted time.
STUCK_SECONDS, STUCK_SLOWDOWN = 120.0, 20


@dataclass(slots=True, frozen=True)
class SendMessage:
    to: Address
    message: Message


Action = SendMessage | Copy | Probe | Unlink


@dataclass(slots=True)
class _Step:
    batch: Batch
    began: float
    width: float
    held: list[int]  # pages that the step may touch, but that no sequence holds any more


class Rank:
    def __init__(
        self,
        identity: Identity,
        pages: PagePool,
        cost_model: CostModel,
        eos: frozenset[int],
        drafting: Drafting | None = None,
        step_tokens: int = 0,
    ) -> None:
        self._me = me = identity.peer
        settings = identity.settings
        self.pages = pages
        self._heartbeat = HeartbeatSender(identity, self._act)
        self._cost_model = cost_model
        self._eos = eos
        self._actions: list[Action] = []
        self._events: list[AnyEvent] = []
        report = self._events.append
        self._prefill = PrefillScheduler(
            pages, self._fetch_prefix, step_tokens, settings.max_num_batched_tokens
        )
        self._decode = DecodeScheduler(pages, settings.max_num_seqs)
        self._drafting = drafting or Drafting(pages, max_tokens=0)
        self._bootstrap = BootstrapService(self._send)
        self._source = Source(me, pages, self._send)
        self._requests = requests = RequestTable(self._decode, report, self._drop)
        self._handoffs = PrefillHandoffs(self._source, report, requests.end)
        owner = DecodeHandoffs(self._decode, report, requests.fork, requests.end)
        self._receiver = Receiver(me, pages, owner, self._send, self._act, self._heartbeat.distrust)
        self._steps: deque[_Step] = deque()  # in flight, the oldest first
        self._planned_at = 0.0
        self._reported_held = 0
        self._cache_serial, self._owes_whole_cache = 0, False

    @property
    def running(self) -> int:
        return self._prefill.running + self._decode.running

    @property
    def is_stepping(self) -> bool:
        return bool(self._steps)

    def receive(self, message: Message, now: float) -> None:
        match message:
            case Dispatch():
                self._add(message, now)
            case Abort():
                self._requests.abort(message.rid, message.choice)
            case PeerList():
                self._heartbeat.on_peer_list(message, now)
                if message.wants_whole_cache:
                    self.pages.retell_cache()
                    self._owes_whole_cache = True
            case Claim() if message != self._heartbeat.claim:
                self._requests.end_all()
                self._heartbeat.on_claim(message)
                self.tick(now)  # a router ignores a rank until it has heard its heartbeat
            case CommandCall():
                if self._heartbeat.acknowledge(message.id):
                    self._obey(message.command)
                self.tick(now)  # its heartbeat is the acknowledgement
            case rooms.OpenRoom() | rooms.FindRoom():
                self._bootstrap.receive(message, now)
            case rooms.Watch():
                self._source.on_watch(message)
            case rooms.AskCommit():
                self._handoffs.on_ask_commit(message, now)
            case rooms.FetchPrefix() | rooms.AskFetchCommit():
                self._send(message.receiver, prefix_source.answer(self.pages, message))
            case _ if isinstance(message, rooms.Answer):
                self._receiver.receive(message, now)

    def tick(self, now: float) -> None:
        if self._heartbeat.is_orphaned(now):
            self._requests.end_all()
        self._bootstrap.tick(now)
        self._handoffs.tick(now)
        self._receiver.tick(now)
        self._cost_model.refit()
        costs, stepped = self._cost_model.costs, now - self._steps[0].began if self._steps else 0.0
        if stepped > STUCK_SECONDS + STUCK_SLOWDOWN * sum(
            costs.of(work_of(step.batch)) for step in self._steps
        ):
            raise RankError(f"A step has been stuck for {stepped:.0f} s.")
        beat = self._heartbeat.heartbeat(self.pages, costs)
        beat.running, beat.waiting = self.running, self._prefill.waiting + self._decode.waiting
        beat.rids, beat.step_seconds = [*self._requests.by_rid], stepped
        beat.drafts, beat.cache_serial = self._drafting.counts, self._cache_serial
        self._reported_held = max(self._reported_held, beat.pages.held)
        for listener in self._heartbeat.listeners:
            self._send(listener, beat)

    def end_copy(self, copy: Copy, transport: str | None, now: float) -> None:
        if transport:
            tokens = -(-len(copy.targets) * self.pages.page_tokens // self.pages.groups.count)
            self._cost_model.observe_copy(tokens, now - copy.started)
        self._receiver.on_copied(copy, transport, now)

    def end_probe(self, peer: Peer, link: Link) -> None:
        self._heartbeat.on_probed(peer, link)

    def take_actions(self, now: float) -> list[Action]:
        """Returns what the host must now do, in order. Call this after any other method."""
        self._admit_handoffs(now)
        actions, self._actions = self._actions, []
        held, changes = self.pages.total - self.pages.available, self.pages.take_cache_changes()
        if self._events or changes or self._owes_whole_cache or held < self._reported_held:
            output = StepOutput(self._me.incarnation, self._events.copy(), held, changes)
            if changes or self._owes_whole_cache:
                output.cache_serial = self._cache_serial = self._cache_serial + 1
                output.cache_is_whole, self._owes_whole_cache = self._owes_whole_cache, False
            actions.insert(0, SendMessage(self._heartbeat.claim.router, output))
            self._events.clear()
            self._reported_held = held
        return actions

    def begin_step(self, now: float, width: float = 1.0, coasting: float = 0.0) -> Batch | None:
        """Returns the next batch, if there is any work, for `width` times the rank's own cores.

        A batch may be planned while one step is in flight, unless it needs that step's tokens or
        pages. `coasting` is the seconds of decoding that `twinpool plan` will add to the step.
        """
        ahead, batch = self.is_stepping, Batch()
        if ahead and self._drafting.needs_tokens(self._decode.running):
            return None
        if (preempted := self._decode.fill(batch, may_preempt=not ahead)) is None:
            return None
        for sequence in preempted:
            self._events.append(Released(sequence.rid, sequence.choice, Cause.PREEMPTED))
            self._requests.abort(sequence.rid, sequence.choice)
        self._planned_at, costs, spare = now, self._cost_model.costs, self._decode.spare_pages
        budget = self._heartbeat.step_budget * costs.speedup(width) - coasting
        if self._prefill.running or self._prefill.waiting:
            left = budget - costs.of(work_of(batch)) if batch.spans or coasting else math.inf
            # Handoffs come first: their streams have begun, and their sources hold pages.
            seats = 0 if self._decode.waiting else self._decode.seats
            self._prefill.fill(batch, costs, left, spare, seats)
        # A prompt's token fills a step as well as a draft token does, and is never wasted.
        if not self._prefill.running and not self._decode.waiting:
            self._drafting.add(batch, costs, budget, spare)
        batch.copies = self.pages.take_copies()
        if not (batch.spans or batch.copies):
            return None
        for span in batch.spans:
            span.sequence.in_flight.append(span)
        self._steps.append(_Step(batch, now, width, [p for copy in batch.copies for p in copy]))
        return batch

    def end_step(self, batch: Batch, results: list[SpanResult], now: float) -> None:
        """Applies a step's results. Steps end in the order in which they began."""
        step = self._steps[0]
        assert batch is step.batch
        if batch.spans and not any(map(_is_unusual, batch.spans, results)):
            self._cost_model.observe_step(batch, now - step.began, step.width)
        for span, result in zip(batch.spans, results, strict=True):
            del span.sequence.in_flight[0]
            if not span.cancelled:
                self._end_span(span, result, now)
        self.pages.release(self._steps.popleft().held)
        if self._steps:
            self._steps[0].began = now  # until now, that step was waiting for the device

    def _end_span(self, span: Span, result: SpanResult, now: float) -> None:
        sequence = span.sequence
        if result.retry_after:
            sequence.paused = True
        elif error := result.error:
            self._events.append(Failed(sequence.rid, error.message, error.field, error.status))
            self._requests.end(sequence.rid)
        elif self._prefill.owns(sequence):
            self.pages.advance(sequence, span.end)
            self._on_chunk(span, result, now)
            return
        elif result.drawn:
            self._drafting.learn(span, result.drawn)
            self._on_tokens(sequence, result.drawn)
        for following in sequence.in_flight:
            following.start, following.end = sequence.computed, sequence.computed + 1
            following.awaits_token = False
            following.cancelled |= not result.drawn

    def _obey(self, command: AnyCommand) -> None:
        match command:
            case FlushCache():
                self.pages.flush()

    def _fetch_prefix(self, sequence: Sequence) -> bool:
        if remote_prefix := self._requests.by_rid[sequence.rid].dispatch.remote_prefix:
            self._receiver.fetch_prefix(sequence, remote_prefix, self._planned_at)
        return remote_prefix is not None

    def _add(self, dispatch: Dispatch, now: float) -> None:
        pool_tokens, leg = self.pages.longest_tokens, dispatch.leg
        if not (sequence := self._requests.add(dispatch, pool_tokens, now)):
            return
        if leg and leg.phase == Phase.DECODE:
            self._receiver.open(sequence, leg, now)
            return
        if dispatch.adopt:
            self._adopt(sequence, *dispatch.adopt)
        self._prefill.add(sequence)
        if leg:
            self._source.open(sequence, leg)

    def _adopt(self, sequence: Sequence, rid: str, choice: int) -> None:
        """Gives a prompt the KV of the stream that it replaces, if that is still here."""
        held = self._requests.by_rid.get(rid)
        old = held.choices.get(choice) if held else None
        known = len(sequence.tokens) - 1
        if not old or old.computed < known or old.tokens[:known] != sequence.tokens[:known]:
            return
        if not self.pages.still_has(old, known):
            return
        self.pages.share(old, sequence, known)
        self._requests.abort(rid, choice)
        if not self.pages.grow(sequence, known):
            self.pages.release(sequence.pages)
            sequence.pages, sequence.computed = [], 0

    def _on_chunk(self, span: Span, result: SpanResult, now: float) -> None:
        sequence = span.sequence
        leg = self._requests.by_rid[sequence.rid].dispatch.leg
        report = self._prefill.advance(span, result)
        if report is None:
            self._events.append(ChunkReport(sequence.rid, span.end))
            if has_tile(span):  # or an overdue image would hold up every later prompt
                self._prefill.postpone(sequence, now)
            if leg:
                self._source.announce(sequence)
            return
        drawn: list[Token | None] = [*result.drawn] or [None] * sequence.request.sampling_params.n
        first_tokens = [self._token_report(sequence, i, t) for i, t in enumerate(drawn)]
        if leg:
            self._handoffs.on_prefilled(sequence, leg, report, first_tokens, now)
        else:
            self._events += [report, *first_tokens]
            self._requests.fork(sequence, first_tokens)

    def _on_tokens(self, sequence: Sequence, tokens: list[Token]) -> None:
        for token in tokens:
            self.pages.advance(sequence, len(sequence.tokens))
            report = self._token_report(sequence, sequence.choice, token)
            self._events.append(report)
            sequence.tokens.append(token.id)
            if report.finish:
                self.pages.keep_tail(sequence)
                self._requests.abort(report.rid, sequence.choice)
                return

    def _token_report(self, sequence: Sequence, choice: int, token: Token | None) -> TokenReport:
        """Decides whether a token ends its choice. Call this before the token is appended."""
        params, position = sequence.request.sampling_params, sequence.generated
        finish = None
        is_eos = token and token.id in self._eos and not params.ignore_eos
        if is_eos or (token and token.id in (params.stop_token_ids or ())):
            finish = Finish.STOP
        elif position + 1 >= (params.max_new_tokens or 0):
            finish = Finish.LENGTH
        return TokenReport(sequence.rid, choice, position, token, finish)

    def _admit_handoffs(self, now: float) -> None:
        while self._decode.waiting:
            for sequence in self._decode.admit():
                self._receiver.pull(sequence, now)
            # If only our own offers fill the pool, their receivers may be waiting on us in turn.
            stuck = self._decode.waiting and not self.running
            if not stuck or not self._handoffs.revoke_youngest():
                return

    def _drop(self, sequence: Sequence) -> None:
        self._prefill.discard(sequence)
        self._decode.discard(sequence)
        self._drafting.discard(sequence)
        self._source.close(sequence)
        self._receiver.close(sequence)
        sequence.dropped = True
        for span in sequence.in_flight:
            span.cancelled = True
        if sequence.in_flight:
            self._steps[-1].held += sequence.pages  # the runner is still writing them
        else:
            self.pages.release(sequence.pages)

    def _send(self, to: Address, message: Message) -> None:
        self._act(SendMessage(to, message))

    def _act(self, action: Action) -> None:
        self._actions.append(action)


def _is_unusual(span: Span, result: SpanResult) -> bool:
    """Whether the time of this span's step would mislead the cost model."""
    has_images = span.sequence.request.multimodal_inputs and has_tile(span)
    return bool(span.ask or result.retry_after or has_images)
