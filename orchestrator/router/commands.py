"""Gives commands to ranks over links that lose messages, and tracks who has acknowledged them."""

import random
from collections.abc import Iterable

from orchestrator.router.fleet import Fleet, RankView
from wire_protocol.commands import AnyCommand, CommandCall
from wire_protocol.errors import RequestError
from wire_protocol.ranks import SILENCE_SECONDS
from wire_protocol.request import Send

CONFIRM_SECONDS = 2 * SILENCE_SECONDS  # By then, a rank that is only silent counts as dead.


class Commands:
    """Repeats each command in answer to a rank's heartbeats, until one of them acknowledges it.

    A rank that is silent is told when it returns, before it is given work. One that restarts owes
    nothing. Commands may overtake each other, so wait for one before issuing another that needs it.
    """

    def __init__(self, fleet: Fleet, send: Send, rng: random.Random) -> None:
        self._fleet = fleet
        self._send = send
        self._rng = rng
        self._owed: dict[RankView, dict[AnyCommand, CommandCall]] = {}

    def issue(self, command: AnyCommand, ranks: Iterable[RankView] | None = None) -> None:
        """Sends `command` to `ranks`, or to all, in place of an equal one that is still owed."""
        self._owed = {rank: self._owed.get(rank, {}) for rank in self._fleet}  # Old ranks go.
        call = CommandCall(self._rng.randrange(1, 2**63), command)
        for rank in self._fleet if ranks is None else ranks:
            self._owed.setdefault(rank, {})[command] = call
            if rank.alive:
                self._send(rank.address, call)

    def on_heartbeat(self, rank: RankView) -> None:
        if owed := self._owed.get(rank):
            for call in list(owed.values()):
                if call.id in rank.beat.acks:
                    del owed[call.command]
                else:
                    self._send(rank.address, call)

    def owing(self, command: AnyCommand) -> list[RankView]:
        """The ranks, live or not, that have yet to acknowledge `command`."""
        return [rank for rank in self._fleet if command in self._owed.get(rank, ())]

    def is_confirmed(self, command: AnyCommand, waited_seconds: float) -> bool:
        """Whether every live rank has obeyed. When overdue, raises a 503 that names the rest."""
        names = [rank.name for rank in self.owing(command) if rank.alive]
        if names and waited_seconds > CONFIRM_SECONDS:
            problem = f"{', '.join(names)} did not confirm {command.description}"
            raise RequestError(problem, status=503)
        return not names
