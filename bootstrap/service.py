"""Tells a receiver which rank is the source of a room, whichever of the two asks first."""

from wire_protocol.ranks import SILENCE_SECONDS
from wire_protocol.request import Address, Peer, Send
from wire_protocol.rooms import FindRoom, OpenRoom, RoomFound


class BootstrapService:
    """Forgets a room once both sides have met, or one has stopped asking."""

    def __init__(self, send: Send) -> None:
        self._send = send
        self._sources: dict[int, tuple[Peer, float]] = {}
        self._receivers: dict[int, tuple[Address, float]] = {}

    def receive(self, message: OpenRoom | FindRoom, now: float) -> None:
        room = message.room
        if isinstance(message, OpenRoom):
            self._sources[room] = message.source, now
        else:
            self._receivers[room] = message.receiver, now
        if room in self._sources and room in self._receivers:
            (source, _), (receiver, _) = self._sources.pop(room), self._receivers.pop(room)
            self._send(receiver, RoomFound(room, source))

    def tick(self, now: float) -> None:
        cutoff = now - SILENCE_SECONDS
        self._sources = {room: seen for room, seen in self._sources.items() if seen[1] > cutoff}
        self._receivers = {room: seen for room, seen in self._receivers.items() if seen[1] > cutoff}
