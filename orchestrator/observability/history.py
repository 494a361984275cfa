"""Keeps the last few minutes in short slots, so that the page has plots as soon as it opens."""

import math
from collections import deque
from dataclasses import dataclass, field
from statistics import median_low

import msgspec

SLOT_SECONDS = 2.0
KEPT_SLOTS = 150


class Spread(msgspec.Struct):
    p50: float
    p99: float
    target: float | None  # This is the median of the requests' targets.

    @classmethod
    def of(cls, values: list[float], targets: list[float]) -> "Spread | None":
        values.sort()
        if not values:
            return None
        p50, p99 = (values[math.ceil(share * len(values)) - 1] for share in (0.5, 0.99))
        return cls(p50, p99, median_low(targets) if targets else None)


class Counts(msgspec.Struct, kw_only=True):
    output_tokens: int = 0
    prompt_tokens: int = 0
    cached_tokens: int = 0
    in_target: int = 0
    judged: int = 0  # This many requests ended that had a target to meet.


class Slot(Counts):
    end: float
    seconds: float
    ttft: Spread | None
    gap: Spread | None


@dataclass(slots=True)
class OpenSlot:
    start: float
    counts: Counts = field(default_factory=Counts)
    ttfts: list[float] = field(default_factory=list)
    ttft_targets: list[float] = field(default_factory=list)
    gaps: list[float] = field(default_factory=list)
    gap_targets: list[float] = field(default_factory=list)


class History:
    def __init__(self, now: float) -> None:
        self.slots: deque[Slot] = deque(maxlen=KEPT_SLOTS)
        self.latest = OpenSlot(now)

    def is_due(self, now: float) -> bool:
        return now - self.latest.start >= SLOT_SECONDS

    def roll(self, now: float) -> None:
        old, self.latest = self.latest, OpenSlot(now)
        ttft, gap = Spread.of(old.ttfts, old.ttft_targets), Spread.of(old.gaps, old.gap_targets)
        counts = msgspec.structs.asdict(old.counts)
        self.slots.append(Slot(now, now - old.start, ttft, gap, **counts))
