"""Starts and ends attempts on the ranks, and counts each in the loads of its ranks."""

import random

from msgspec.structs import replace

from orchestrator.router.contract import Route
from orchestrator.router.fleet import Fleet, RankView
from orchestrator.router.job import Attempt, Job, JobChoice, continuation
from orchestrator.router.policy.placement import Placement
from wire_protocol.dispatch import Dispatch, Leg, Phase, RemotePrefix
from wire_protocol.ranks import Abort
from wire_protocol.request import Send


class Attempts:
    def __init__(self, fleet: Fleet, send: Send, rng: random.Random) -> None:
        self.by_rid: dict[str, Attempt] = {}
        self._by_rank: dict[RankView, dict[Attempt, None]] = {}
        self._fleet = fleet
        self._send = send
        self._rng = rng

    def on(self, rank: RankView) -> list[Attempt]:
        """Returns the attempts that still depend on `rank`."""
        return [attempt for attempt in self._by_rank.get(rank, ()) if rank in attempt.ranks]

    def launch(
        self,
        job: Job,
        choices: list[JobChoice],
        placement: Placement,
        now: float,
        adopt: tuple[str, int] | None = None,
    ) -> None:
        prefill, decode = placement.prefill, placement.decode
        job.attempts_started += 1
        rid = f"{job.id}.{job.attempts_started}"
        leg = job.paired_leg if job.attempts_started == 1 else None  # A room is used once.
        due_in_seconds = placement.prompt.due[1] - now
        dispatch = Dispatch(continuation(job, choices, rid), leg, due_in_seconds, adopt)
        if holder := placement.prefix_holder:
            dispatch.remote_prefix = RemotePrefix(
                self._mint_room(holder), holder.peer, placement.prefix_pages
            )
        attempt = Attempt(rid, job, choices, prefill, decode, dispatch, now, self._fleet.serial)
        route = Route(
            prefill_worker=prefill.group.id,
            prefill_dp_rank=prefill.dp_rank,
            decode_worker=decode.group.id,
            decode_dp_rank=decode.dp_rank,
        )
        if len(attempt.ranks) > 1:
            leg = dispatch.leg = Leg(
                Phase.PREFILL, self._mint_room(prefill), prefill.group.bootstrap
            )
            if self._fleet.traits.pulls_any_kv:  # Another engine's legs meet by its own means.
                route.bootstrap_host, route.bootstrap_port = leg.bootstrap.host, leg.bootstrap.port
                route.bootstrap_room = str(leg.room)
        for choice in choices:
            choice.attempt, past = attempt, choice.route
            choice.route = replace(route, attempts=past.attempts, preemptions=past.preemptions)
        if job.record.dispatched is None:
            job.record.dispatched = now
        job.record.place(prefill.name, decode.name)
        self.by_rid[rid] = attempt
        attempt.prompt = placement.prompt
        prefill.load.add_prompt(attempt.prompt)
        self._count_coming(attempt, len(choices))
        attempt.incoming = True
        decode.load.incoming += decode.held_tokens(attempt.prompt_tokens)
        decode.load.streams += len(choices)
        decode.load.context += len(choices) * attempt.prompt_tokens
        for rank in attempt.ranks:
            self._by_rank.setdefault(rank, {})[attempt] = None
            self._send(rank.address, attempt.dispatch_for(rank))

    def count_chunk(self, attempt: Attempt, computed: int) -> None:
        if attempt.prompt:
            costs = attempt.prefill.beat.costs
            attempt.prompt.seconds = costs.prompt(computed, attempt.prompt_tokens) + costs.draw
            self._count_arrived(attempt)  # Decode reserves pages when the first chunk is offered.

    def count_prefilled(self, attempt: Attempt) -> None:
        if attempt.prompt:
            attempt.prefill.load.prompts.remove(attempt.prompt)
            attempt.prompt = None
            self._count_coming(attempt, -len(attempt.live_choices))
        if len(attempt.ranks) == 1:
            self._count_arrived(attempt)

    def count_handed_off(self, attempt: Attempt) -> None:
        attempt.handed_off = True
        self.count_prefilled(attempt)

    def detach(self, choice: JobChoice, tell_ranks: bool) -> None:
        """Stops listening to the choice's attempt, which ends once it has no choice left."""
        if not (attempt := choice.attempt):
            return
        choice.attempt = None
        choice.early.clear()
        if attempt.prompt:
            self._count_coming(attempt, -1)
        attempt.decode.load.streams -= 1
        attempt.decode.load.context -= len(attempt.request.input_ids or ()) + len(choice.tokens)
        ranks = attempt.ranks
        if attempt.live_choices:
            abort = Abort(attempt.rid, attempt.choices.index(choice))
        else:
            abort = Abort(attempt.rid)
            tell_ranks |= len(ranks) > 1  # The other leg would wait for ever.
            self._forget(attempt)
        if tell_ranks:
            for rank in ranks:
                self._send(rank.address, abort)

    def _count_coming(self, attempt: Attempt, streams: int) -> None:
        if attempt.decode is not attempt.prefill:
            attempt.decode.load.coming_streams += streams
            attempt.decode.load.coming_context += streams * attempt.prompt_tokens

    def _count_arrived(self, attempt: Attempt) -> None:
        if attempt.incoming:
            attempt.incoming = False
            attempt.decode.load.incoming -= attempt.decode.held_tokens(attempt.prompt_tokens)

    def _forget(self, attempt: Attempt) -> None:
        del self.by_rid[attempt.rid]
        self.count_prefilled(attempt)
        self._count_arrived(attempt)
        for rank in (attempt.prefill, attempt.decode):
            held = self._by_rank.get(rank, {})
            held.pop(attempt, None)
            if not held:
                self._by_rank.pop(rank, None)

    def _mint_room(self, source: RankView) -> int:
        return mint_room(self._rng, source.group.size, source.dp_rank)


def mint_room(rng: random.Random, dp_size: int, dp_rank: int) -> int:
    """Returns a random 63-bit room that is never 0, with `room % dp_size == dp_rank`."""
    return rng.randrange(1, 2**63 // dp_size) * dp_size + dp_rank
