"""The rooms that another router has sent to this worker. Free of I/O.

That router posts the two legs apart and may lose either, and no rank sees both. So each worker
tells the other when its leg ends unmet, and the prefill worker tells an early reader to wait.
"""

from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass

from bootstrap.service import BootstrapService
from wire_protocol.errors import RequestError
from wire_protocol.request import Address, Send
from wire_protocol.rooms import CommitRefused, FindRoom, Offer, OpenRoom

TOMBSTONES = 65_536
HANDOFF_SECONDS = 300.0  # for a reader that has come, and may be waiting for memory

_REUSED = "bootstrap_room has been used before, and a room serves one request", 400
_ABANDONED = "the other leg of this request has ended", 503
_ALONE = "the other leg of this request did not come in time", 504


@dataclass(slots=True)
class _Room:
    since: float
    has_leg: bool = False
    other: Address | None = None  # who to tell if it ends unmet
    on_error: Callable[[RequestError], None] | None = None


class LegPairing:
    def __init__(self, send: Send, leg_timeout: float) -> None:
        self._send = send
        self._leg_timeout = leg_timeout
        self._service = BootstrapService(send)
        self._rooms: dict[int, _Room] = {}
        self._ended: OrderedDict[int, tuple[str, int]] = OrderedDict()  # with a late leg's error

    def open(self, number: int, now: float, bootstrap: Address | None = None) -> None:
        """A leg has arrived. A decode leg has a `bootstrap`. Raises if the room is not free."""
        if number in self._ended:
            raise _error(self._ended[number])
        room = self._rooms.setdefault(number, _Room(now, other=bootstrap))
        if room.has_leg:
            raise _error(_REUSED)
        room.has_leg, room.since = True, now

    def watch(self, number: int, on_error: Callable[[RequestError], None]) -> None:
        """Raises if the room has ended since it was opened."""
        if number not in self._rooms:
            raise _error(self._ended.get(number, _ABANDONED))
        self._rooms[number].on_error = on_error

    def close(self, number: int, met: bool) -> None:
        self._end(number, _REUSED, tell=not met)

    def receive(self, message: OpenRoom | FindRoom | CommitRefused, now: float) -> None:
        """At the prefill worker."""
        number = message.room
        if isinstance(message, CommitRefused):
            self._fail(number, _ABANDONED)
        elif isinstance(message, OpenRoom):
            self._service.receive(message, now)
        elif number in self._ended:
            self._send(message.receiver, CommitRefused(number))
        else:
            self._rooms.setdefault(number, _Room(now)).other = message.receiver
            self._send(message.receiver, Offer(number, [], 0))  # nothing yet, but keep waiting
            self._service.receive(message, now)

    def tick(self, now: float) -> None:
        """At the prefill worker, whose refusal or silence ends a decode leg."""
        self._service.tick(now)
        for number, room in list(self._rooms.items()):
            has_both = room.has_leg and room.other
            if now - room.since > self._leg_timeout + (HANDOFF_SECONDS if has_both else 0):
                self._fail(number, _ALONE)

    def _fail(self, number: int, reason: tuple[str, int]) -> None:
        room = self._end(number, reason, tell=True)
        if room and room.on_error:
            room.on_error(_error(reason))

    def _end(self, number: int, reason: tuple[str, int], tell: bool) -> _Room | None:
        self._ended.setdefault(number, reason)
        if len(self._ended) > TOMBSTONES:
            self._ended.popitem(last=False)
        room = self._rooms.pop(number, None)
        if room and room.other and tell:
            self._send(room.other, CommitRefused(number))
        return room


def _error(reason: tuple[str, int]) -> RequestError:
    return RequestError(reason[0], "bootstrap_room", reason[1])
