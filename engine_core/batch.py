"""What the schedulers hand to the runner, and what comes back. Lists and integers only."""

import ctypes
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import msgspec

from wire_protocol.errors import RequestError
from wire_protocol.outputs import Token
from wire_protocol.request import TokenizedGenerateReqInput

PAGE_TOKENS = 16
NO_PAGE = -1
MAX_ROWS_WITH_DRAFTS = 256  # Drafts may fill a step up to this, which bounds its logits.


def hide_from_collector(flat: list[int] | list[bytes]) -> None:
    """Untracks a list that can be in no cycle. Scanning every stream's would stall the rank."""
    ctypes.pythonapi.PyObject_GC_UnTrack(ctypes.py_object(flat))


@dataclass(slots=True, eq=False)
class Sequence:
    """One choice of a request. `request`, `choice` and `tokens` determine all its other state."""

    request: TokenizedGenerateReqInput
    tokens: list[int]  # This has the prompt, and then what was generated.
    prompt_length: int
    choice: int = 0  # Draws use the request's seed plus this.
    # This has a page for each cell (see `CacheGroups`), or `NO_PAGE` outside a sliding window.
    pages: list[int] = field(default_factory=list)
    unreserved: int = 0  # A prompt's windows have yet to reach this many of its last pages.
    computed: int = 0  # This many leading tokens have their KV in `pages`.
    page_keys: list[bytes] = field(default_factory=list)
    deadline: float = 0.0  # Its next token is due at this time on the rank's clock.
    paused: bool = False  # It sits out steps while its grammar or a remote prefix is awaited.
    dropped: bool = False  # The rank is done with it, so work on other threads may stop.
    # The runner keeps caches here, such as penalty counts, and rebuilds any missing or stale one.
    derived: dict[str, Any] = field(default_factory=dict)
    in_flight: list["Span"] = field(default_factory=list)  # These are unfinished, in order.

    def __post_init__(self) -> None:
        for flat in (self.tokens, self.page_keys, self.request.input_ids or []):
            hide_from_collector(flat)

    @property
    def rid(self) -> str:
        return str(self.request.rid)

    @property
    def generated(self) -> int:
        return len(self.tokens) - self.prompt_length

    @property
    def pending(self) -> "Span | None":
        """The span in flight that this sequence's next span must follow."""
        return self.in_flight[-1] if self.in_flight and not self.in_flight[-1].cancelled else None

    @property
    def due(self) -> tuple[int, float]:
        return self.request.priority, self.deadline


class Ask(NamedTuple):
    """Asks the draft model to compute positions `start:end`, and then draft `tokens` tokens."""

    start: int
    end: int
    tokens: int


class Span(msgspec.Struct, eq=False):
    """Compute the KV of `sequence.tokens[start:end]`, then draw the next token `draws` times.

    Draw i is for choice `sequence.choice + i`. `draws` is 0 unless the span ends the sequence.

    A stream's span may be planned before the step in flight has drawn its token. It then starts
    where it would if that step's whole draft were right, and is moved back when that step ends.
    """

    sequence: Sequence
    start: int
    end: int
    draws: int
    awaits_token: bool = False  # The step in flight draws the token at `start`.
    # These draft tokens follow `end`, and are computed too. The runner may drop them.
    draft: list[int] = []
    ask: Ask | None = None
    declined: bool = False  # The draft model failed on this sequence, or is too short for it.
    # Its result will be ignored, so the runner may skip it. Either its sequence was dropped, or
    # the span before it drew no token, in which case the sequence lives on.
    cancelled: bool = False

    @property
    def reach(self) -> int:
        return self.end + len(self.draft)


@dataclass(slots=True)
class Batch:
    spans: list[Span] = field(default_factory=list)
    # These (source, target) pages are copied before anything is computed.
    copies: list[tuple[int, int]] = field(default_factory=list)


class SpanResult(msgspec.Struct):
    # This has a token for each draw, and then the one that follows each accepted draft token.
    drawn: list[Token] = []
    # With `return_logprob` and a `logprob_start_len` of 0 or more: the prompt tokens after that
    # position that this span's rows predict, so those in `start + 1 .. end`.
    scored: list[Token] = []
    # With `return_hidden_states`: those of this span's prompt positions, if nothing is generated.
    hidden: list[list[float]] = []
    error: RequestError | None = None
    # This is set if the span was left out for its busy grammar. Try again once it is done.
    retry_after: Future[Any] | None = None
