"""What a rank reports about its requests."""

import enum

import msgspec

from wire_protocol.request import Message

IMPOSSIBLE = -3.4028234663852886e38  # This lowest float32 stands for -inf, which JSON lacks.


class Token(msgspec.Struct, array_like=True, omit_defaults=True, gc=False):
    """A token with whatever was asked about it. Logprobs are the model's own, before sampling."""

    id: int
    logprob: float | None = None
    top: list[tuple[int, float]] | None = None  # (id, logprob), best first
    probed: list[float] | None = None  # logprobs of `token_ids_logprob`, in that order
    hidden: list[float] | None = None  # the final hidden state that this token was drawn from


class Finish(enum.StrEnum):
    STOP = "stop"  # the token is EOS or one of `stop_token_ids`
    LENGTH = "length"


class Event(msgspec.Struct, array_like=True, tag=True):
    rid: str


class ChunkReport(Event):
    computed: int  # leading prompt tokens that now have KV


class PromptReport(Event):
    """The prompt has been prefilled. This comes before its first tokens."""

    cached_tokens: int
    # The positions from `logprob_start_len` on, unless that is -1. The first has no logprob.
    scored: list[Token] = []
    hidden: list[list[float]] = []  # one final hidden state for each prompt position


class TokenReport(Event, gc=False):
    choice: int
    position: int  # among the generated tokens
    token: Token | None  # None only when `max_new_tokens` is 0
    finish: Finish | None = None


class HandoffReport(Event):
    transport: str | None
    transferred_tokens: int
    handoff_ms: float
    transferred_bytes: int = 0


class Cause(enum.StrEnum):
    PREEMPTED = "preempted"
    REVOKED = "revoked"
    HANDOFF_FAILED = "handoff failed"


class Released(Event):
    """The rank let go of unfinished work, which the router must continue somewhere."""

    choice: int | None  # None means every choice
    cause: Cause


class Failed(Event):
    """The request itself is at fault, so another attempt would not help."""

    message: str
    field: str | None
    status: int


AnyEvent = ChunkReport | PromptReport | TokenReport | HandoffReport | Released | Failed


class StepOutput(Message):
    incarnation: str
    events: list[AnyEvent]
    held_pages: int
    cache_changes: dict[bytes, bool]  # whether the page with each key is now cached
    cache_serial: int = 0  # numbers the outputs that carry cache events from 1; the others have 0
    cache_is_whole: bool = False  # the changes list every cached page, and replace all before
