"""Times out and cancels the legs that another router sends to this worker. It does no I/O.

That router posts the two legs apart and may lose either, and no rank sees both. So each worker
tells the other when its leg ends unmet, and the prefill worker tells an early KV receiver to wait.
The rendezvous itself is `BootstrapService`, as it is on every rank.
"""

from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass

from bootstrap.service import BootstrapService
from wire_protocol.errors import RequestError
from wire_protocol.request import Address, Send
from wire_protocol.rooms import CommitRefused, FindRoom, Offer, OpenRoom

TOMBSTONES = 65_536
HANDOFF_SECONDS = 300.0  # A KV receiver that has come may wait this long for memory.

_REUSED = "bootstrap_room has been used before, and a room serves one request", 400
_ABANDONED = "the other leg of this request has ended", 503
_ALONE = "the other leg of this request did not come in time", 504


@dataclass(slots=True)
class _OpenLeg:
    since: float
    has_leg: bool = False
    other: Address | None = None  # This address is told if the leg ends unmet.
    on_error: Callable[[RequestError], None] | None = None


class LegPairing:
    def __init__(self, send: Send, leg_timeout: float) -> None:
        self._send = send
        self._leg_timeout = leg_timeout
        self._service = BootstrapService(send)
        self._rooms: dict[int, _OpenLeg] = {}
        self._ended: OrderedDict[int, tuple[str, int]] = OrderedDict()  # A late leg gets the error.

    def open(self, number: int, now: float, bootstrap: Address | None = None) -> None:
        """Records a leg, or raises if its room is not free. Only a decode leg has `bootstrap`."""
        if number in self._ended:
            raise _error(self._ended[number])
        room = self._rooms.setdefault(number, _OpenLeg(now, other=bootstrap))
        if room.has_leg:
            raise _error(_REUSED)
        room.has_leg, room.since = True, now

    def watch(self, number: int, on_error: Callable[[RequestError], None]) -> None:
        """Has `on_error` called if the room fails, or raises if it has ended already."""
        if number not in self._rooms:
            raise _error(self._ended.get(number, _ABANDONED))
        self._rooms[number].on_error = on_error

    def close(self, number: int, met: bool) -> None:
        self._end(number, _REUSED, tell=not met)

    def receive(self, message: OpenRoom | FindRoom | CommitRefused, now: float) -> None:
        """Takes a message for a prefill worker's bootstrap port."""
        number = message.room
        if isinstance(message, CommitRefused):
            self._fail(number, _ABANDONED)
        elif isinstance(message, OpenRoom):
            self._service.receive(message, now)
        elif number in self._ended:
            self._send(message.receiver, CommitRefused(number))
        else:
            self._rooms.setdefault(number, _OpenLeg(now)).other = message.receiver
            self._send(message.receiver, Offer(number, [], 0))  # An empty offer keeps it waiting.
            self._service.receive(message, now)

    def tick(self, now: float) -> None:
        """Fails overdue rooms. Only a prefill worker does, as its refusal ends a decode leg."""
        self._service.tick(now)
        for number, room in list(self._rooms.items()):
            has_both = room.has_leg and room.other
            if now - room.since > self._leg_timeout + (HANDOFF_SECONDS if has_both else 0):
                self._fail(number, _ALONE)

    def _fail(self, number: int, reason: tuple[str, int]) -> None:
        room = self._end(number, reason, tell=True)
        if room and room.on_error:
            room.on_error(_error(reason))

    def _end(self, number: int, reason: tuple[str, int], tell: bool) -> _OpenLeg | None:
        self._ended.setdefault(number, reason)
        if len(self._ended) > TOMBSTONES:
            self._ended.popitem(last=False)
        room = self._rooms.pop(number, None)
        if room and room.other and tell:
            self._send(room.other, CommitRefused(number))
        return room


def _error(reason: tuple[str, int]) -> RequestError:
    return RequestError(reason[0], "bootstrap_room", reason[1])
