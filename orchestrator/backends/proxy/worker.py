"""What the router knows of one HTTP worker of another engine."""

import asyncio
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from orchestrator.backends.base import ListedWorker

UNLIMITED = 1 << 40  # This stands for a limit that the engine keeps to itself, and enforces.


class RankStats(NamedTuple):
    """The load that an engine reports for one DP rank."""

    kv_tokens: int  # This is the size of its pool.
    held_tokens: int
    running: int
    waiting: int


class HttpWorkerInfo(NamedTuple):
    models: list[dict[str, Any]]  # The entries of its `/v1/models`.
    dp_size: int = 1
    server_info: Any = None  # Whatever else its own backend needs.
    context_length: int = UNLIMITED
    model_path: str | None = None  # Its tokenizer is under this hub name, or in this folder.
    block_tokens: int = 1  # It caches prefixes in blocks of this size, or not at all if it is 0.
    kv_events: Sequence[str] = ()  # Each DP rank publishes its cache events at one of these.
    stats: Sequence[RankStats] = ()  # There is one for each DP rank, or there are none.


@dataclass(eq=False)
class HttpWorker:
    listed: ListedWorker
    set_down: Callable[[], None]
    info: HttpWorkerInfo | None = None  # What it said when it last came up.
    is_healthy: bool = False  # It answers, though it takes no work until it has been measured.
    calls: set[asyncio.Timeout] = field(default_factory=set)  # Each can end one call to it.

    def end_calls(self) -> None:
        while self.calls:
            self.calls.pop().reschedule(0)
