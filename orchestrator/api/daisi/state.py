"""The sessions and conversations that the server keeps between a Daisi client's calls."""

import asyncio
import uuid
from dataclasses import dataclass, field

from orchestrator.text.messages import Message
from orchestrator.text.tool_formats import Tool


@dataclass
class Usage:
    tokens: int = 0  # generated
    calls: int = 0
    seconds: float = 0.0

    def add(self, other: "Usage") -> None:
        self.tokens += other.tokens
        self.calls += other.calls
        self.seconds += other.seconds


@dataclass(eq=False)
class Session:
    id: str = field(default_factory=lambda: f"session-{uuid.uuid4()}")
    connected: bool = False
    usage: Usage = field(default_factory=Usage)


@dataclass(frozen=True)
class Exchange:
    question: Message
    answer: Message
    tokens: int  # an estimate


@dataclass(eq=False)
class Inference:
    """Daisi's name for a conversation."""

    session: Session
    system: str | None
    think_level: str
    tools: list[Tool]
    id: str = field(default_factory=lambda: f"inf-{uuid.uuid4()}")
    history: list[Exchange] = field(default_factory=list)
    last: Usage = field(default_factory=Usage)
    sending: asyncio.Task[None] | None = None

    def remember(self, exchange: Exchange, context_length: int) -> None:
        """Bounds the history, by dropping only what no `TokensKeep` could bring back into view.

        Past 3 contexts of tokens, it keeps the first half context and the last whole one. That
        happens seldom, which matters because the next prompt then misses the prefix cache.
        """
        history = self.history
        history.append(exchange)
        if sum(entry.tokens for entry in history) > 3 * context_length:
            head = _count_covering(history, context_length // 2)
            tail = _count_covering(history[::-1], context_length)
            del history[head:-tail]


def _count_covering(exchanges: list[Exchange], tokens: int) -> int:
    for count, exchange in enumerate(exchanges, 1):
        tokens -= exchange.tokens
        if tokens <= 0:
            return count
    return len(exchanges)
