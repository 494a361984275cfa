"""The requests that one rank holds, from their dispatch to their end."""

from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass, field

from decode_worker.scheduler import DecodeScheduler
from engine_core.batch import Sequence
from wire_protocol.config import limits
from wire_protocol.dispatch import Dispatch
from wire_protocol.outputs import AnyEvent, Cause, Failed, Released, TokenReport

REMEMBERED_RIDS = 65_536  # so that a late or repeated dispatch cannot restart an ended request


@dataclass(slots=True)
class _HeldRequest:
    """A request has one prompt until its first tokens exist, then a sequence for each choice."""

    dispatch: Dispatch
    prompt: Sequence | None
    choices: dict[int, Sequence] = field(default_factory=dict)
    stopped: set[int] = field(default_factory=set)


class RequestTable:
    def __init__(
        self,
        decode: DecodeScheduler,
        report: Callable[[AnyEvent], None],
        drop: Callable[[Sequence], None],
    ) -> None:
        """`drop` frees all that a sequence holds on the rank."""
        self.by_rid: dict[str, _HeldRequest] = {}
        self._ended: OrderedDict[str, None] = OrderedDict()
        self._decode = decode
        self._report = report
        self._drop = drop

    def add(self, dispatch: Dispatch, pool_tokens: int, now: float) -> Sequence | None:
        """Returns the new prompt, or None if the dispatch is a repeat or is refused."""
        request = dispatch.request
        rid, prompt = str(request.rid), request.input_ids or []
        if rid in self.by_rid or rid in self._ended:
            return None
        if reason := _flaw(dispatch, pool_tokens):
            self._report(Failed(rid, f"a worker refused this request: {reason}", None, 500))
            return None
        sequence = Sequence(request, prompt + request.output_ids, len(prompt))
        sequence.deadline = now + dispatch.due_in_seconds
        self.by_rid[rid] = _HeldRequest(dispatch, sequence)
        return sequence

    def fork(self, prompt: Sequence, first_tokens: list[TokenReport]) -> None:
        """Replaces a prefilled prompt with a stream for each choice that goes on."""
        held = self.by_rid[prompt.rid]
        for first in {first.choice: first for first in first_tokens}.values():
            if first.token and not first.finish and first.choice not in held.stopped:
                held.choices[first.choice] = self._decode.fork(prompt, first.choice, first.token.id)
        held.prompt = None
        self._drop(prompt)
        if not held.choices:
            self.end(prompt.rid)

    def abort(self, rid: str, choice: int | None) -> None:
        if choice is None:
            self.end(rid)
        elif held := self.by_rid.get(rid):
            held.stopped.add(choice)
            if sequence := held.choices.pop(choice, None):
                self._drop(sequence)
            if not held.prompt and not held.choices:
                self.end(rid)

    def end(self, rid: str, cause: Cause | None = None) -> None:
        """Drops a request. With a `cause`, tells the router to continue it somewhere."""
        if cause:
            self._report(Released(rid, None, cause))
        self._ended[rid] = None
        if len(self._ended) > REMEMBERED_RIDS:
            self._ended.popitem(last=False)
        if held := self.by_rid.pop(rid, None):
            for sequence in [held.prompt] if held.prompt else held.choices.values():
                self._drop(sequence)

    def end_all(self) -> None:
        for rid in list(self.by_rid):
            self.end(rid)


def _flaw(dispatch: Dispatch, pool_tokens: int) -> str | None:
    """Says why a request could never finish. Routers validate, so this only keeps a rank alive."""
    request, leg = dispatch.request, dispatch.leg
    params, prompt = request.sampling_params, request.input_ids or []
    tokens = prompt + request.output_ids
    distinct = set(tokens)
    if not prompt or min(distinct) < 0 or max(distinct) >= 2**63:
        return "its prompt is empty or has a bad token id"
    if params.max_new_tokens is None or not 1 <= params.n <= limits.MAX_BATCH_CHOICES:
        return "its sampling parameters are not normalized"
    if max(len(tokens), len(prompt) + params.max_new_tokens - 1) > pool_tokens:
        return f"it does not fit in a KV pool of {pool_tokens} tokens"
    if request.logprob_start_len >= len(prompt):
        return "logprob_start_len is past its prompt"
    if leg and not (leg.bootstrap.host and leg.bootstrap.port):
        return "it is one leg of a handoff, but names no bootstrap service"
    return None
