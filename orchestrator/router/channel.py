"""The router's connection to its ranks. Each backend has one."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

from orchestrator.router.fleet import RankView
from orchestrator.router.traits import OWN_ENGINE
from wire_protocol.request import Address, Message, TokenizedGenerateReqInput

Receive = Callable[[Message], None]
OnHangup = Callable[[Address], None]


class RankChannel(ABC):
    """Carries Twinpool's messages, or translates them for another engine. Any may be lost.

    The router knows a rank only by what comes through here: a `Heartbeat` on about every tick,
    and a `StepOutput` with its tokens and cache events. All calls are on the router's event loop.
    """

    address: Address  # Ranks in other processes send their messages here, once it is open.
    traits = OWN_ENGINE
    problem: str | None = None  # This says why a worker cannot serve, which stops a start.

    @abstractmethod
    def open(self, receive: Receive, on_hangup: OnHangup) -> None:
        """Starts delivering messages, and the address of each rank that is known to be gone."""

    @abstractmethod
    def send(self, to: Address, message: Message) -> None:
        """Sends to the rank whose heartbeats give this address. It never blocks or calls back."""

    @abstractmethod
    def tick(self, now: float) -> None:
        """Does any periodic work. The router calls this every `HEARTBEAT_SECONDS`."""

    @abstractmethod
    async def close(self) -> None: ...

    def check(self, request: TokenizedGenerateReqInput) -> None:
        """Raises a `RequestError` that names any field which these ranks would not honour."""
        return

    def describe(self, rank: RankView) -> dict[str, Any]:
        """Returns the rank's entry in `/workers`."""
        return rank.describe()
