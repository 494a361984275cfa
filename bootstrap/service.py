"""The rendezvous: tells a receiver which rank holds a room, whichever of them comes first."""

from wire_protocol.ranks import SILENCE_SECONDS
from wire_protocol.request import Address, Peer, Send
from wire_protocol.rooms import FindRoom, OpenRoom, RoomFound


class BootstrapService:
    """Forgets a room once both sides have met, or one has stopped asking."""

    def __init__(self, send: Send) -> None:
        self._send = send
        self._holders: dict[int, tuple[Peer, float]] = {}
        self._readers: dict[int, tuple[Address, float]] = {}

    def receive(self, message: OpenRoom | FindRoom, now: float) -> None:
        room = message.room
        if isinstance(message, OpenRoom):
            self._holders[room] = message.holder, now
        else:
            self._readers[room] = message.reader, now
        if room in self._holders and room in self._readers:
            (holder, _), (reader, _) = self._holders.pop(room), self._readers.pop(room)
            self._send(reader, RoomFound(room, holder))

    def tick(self, now: float) -> None:
        cutoff = now - SILENCE_SECONDS
        self._holders = {room: held for room, held in self._holders.items() if held[1] > cutoff}
        self._readers = {room: read for room, read in self._readers.items() if read[1] > cutoff}
