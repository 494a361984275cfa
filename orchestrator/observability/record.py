"""The life of one request, whichever engine ran it. It holds no text and no token."""

import enum
from dataclasses import dataclass, field
from typing import NamedTuple

KEPT_PLACEMENTS = 8


class Outcome(enum.StrEnum):
    COMPLETED = "completed"
    CANCELLED = "cancelled"  # Its client left.
    REFUSED = "refused"  # The server was too busy, or had no worker for it.
    INVALID = "invalid"  # A worker found the request at fault.
    FAILED = "failed"

    @classmethod
    def of_status(cls, status: int) -> "Outcome":
        if status in (429, 503):
            return cls.REFUSED
        return cls.FAILED if status >= 500 else cls.INVALID


class HandoffRecord(NamedTuple):
    transport: str | None  # It is None if the receiver had all of the KV already.
    tokens: int
    seconds: float
    bytes: int = 0


class Phase(NamedTuple):
    name: str
    start: float
    end: float


@dataclass(slots=True, eq=False)
class RequestRecord:
    """The router fills this in as the request goes on. Times are those of `time.monotonic`."""

    id: str  # It is safe to log.
    arrived: float
    # The router appends the time of each choice's tokens, and the monitor takes them away.
    token_times: list[list[float]]
    traceparent: str | None = None
    tenant: str = ""
    ttft_target: float | None = None
    gap_target: float | None = None
    prompt_tokens: int = 0
    cached_tokens: int = 0
    dispatched: float | None = None  # A worker was first given the request then.
    decode_began: float | None = None  # The prompt's KV had reached another worker then.
    prefill_worker: str | None = None  # This rank gave the first token.
    decode_worker: str | None = None  # The request ended on this rank.
    placements: list[tuple[str, str]] = field(default_factory=list)  # The middle ones are cut.
    handoffs: list[HandoffRecord] = field(default_factory=list)
    recoveries: int = 0
    preemptions: int = 0

    # The monitor sets these.
    first_token: float | None = None
    output_tokens: int = 0
    gaps: int = 0
    gap_seconds: float = 0.0
    ended: float | None = None
    outcome: Outcome | None = None
    refusal: str | None = None  # Only a refusal's message is kept, as others may quote the request.

    def place(self, prefill: str, decode: str) -> None:
        """Notes the ranks of an attempt. A recovery, a pre-emption and a drain each make one."""
        if not any(self.token_times):
            self.prefill_worker = prefill
        self.decode_worker = decode
        if (prefill, decode) not in self.placements[-1:]:
            self.placements.append((prefill, decode))
            del self.placements[1 : 1 - KEPT_PLACEMENTS]

    @property
    def ttft(self) -> float | None:
        return None if self.first_token is None else self.first_token - self.arrived

    @property
    def mean_gap(self) -> float | None:
        return self.gap_seconds / self.gaps if self.gaps else None

    def phases(self, now: float) -> list[Phase]:
        """Returns the phases reached so far. Each starts where the one before it ends."""
        end = now if self.ended is None else self.ended
        starts = [("queue", self.arrived), ("prefill", self.dispatched)]
        if self.decode_began is not None:
            starts += [("transfer", self.first_token), ("decode", self.decode_began)]
        elif self.gaps or self.ended is None:
            starts += [("decode", self.first_token)]
        phases: list[Phase] = []
        for name, start in reversed(starts):
            if start is not None:
                phases.insert(0, Phase(name, min(start, end), end))
                end = phases[0].start
        return phases
