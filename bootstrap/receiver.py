"""The receiver's half of the room protocol: find the source, pull its pages, get the commit."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

from bootstrap.service import Send, room_of
from engine_core.batch import PAGE_TOKENS, Sequence
from engine_core.pages import PageTable, pages_for
from wire_protocol.ranks import SILENCE_SECONDS, Peer
from wire_protocol.request import Address
from wire_protocol.rooms import AskCommit, Commit, CommitRefused, FindRoom, Offer, RoomFound, Watch

QUIET_SECONDS = 0.5  # a room without news for this long is asked about
QUESTIONS_PER_SECOND = 256  # beyond this, each room is asked about less often


@dataclass(slots=True, frozen=True)
class Copy:
    """Read `sources` of the peer's pool into `targets` of ours, then call `Receiver.on_copied`."""

    room: int
    peer: Peer
    sources: list[int]
    targets: list[int]


@dataclass(slots=True, frozen=True)
class Arrival:
    commit: Commit
    transport: str | None
    transferred_tokens: int
    handoff_ms: float


class Owner(Protocol):
    """The rank that a receiver pulls for."""

    def on_offered(self, sequence: Sequence) -> None:
        """The source holds its pages. Reserve ours, then call `Receiver.pull`."""

    def on_arrived(self, sequence: Sequence, arrival: Arrival) -> None: ...

    def on_lost(self, sequence: Sequence, holder: Peer | None) -> None: ...


@dataclass(slots=True)
class _Room:
    number: int
    sequence: Sequence
    bootstrap: Address
    heard: float
    unanswered_since: float | None = None
    holder: Peer | None = None
    offer: Offer | None = None
    filled: int | None = None  # leading pages that have their KV; None until they are reserved
    copying: bool = False
    transport: str | None = None
    asked_commit: float | None = None


class Receiver:
    """Pulled pages stay private to their sequence until the commit makes them count."""

    def __init__(
        self, me: Peer, pages: PageTable, owner: Owner, send: Send, copy: Callable[[Copy], None]
    ) -> None:
        self._me = me
        self._pages = pages
        self._owner = owner
        self._send = send
        self._copy = copy
        self._rooms: dict[int, _Room] = {}

    def open(self, sequence: Sequence, now: float) -> None:
        number, bootstrap = room_of(sequence.request)
        assert number not in self._rooms, "rooms are never reused"
        self._rooms[number] = _Room(number, sequence, bootstrap, heard=now)
        self._ask(self._rooms[number], now)

    def close(self, sequence: Sequence) -> None:
        self._rooms.pop(room_of(sequence.request)[0], None)

    def pull(self, sequence: Sequence, now: float) -> None:
        room = self._rooms[room_of(sequence.request)[0]]
        room.filled = sequence.computed // PAGE_TOKENS
        self._advance(room, now)

    def receive(self, message: RoomFound | Offer | Commit | CommitRefused, now: float) -> None:
        if not (room := self._rooms.get(message.room)):
            return
        room.heard, room.unanswered_since = now, None
        match message:
            case RoomFound() if not room.holder:
                room.holder = message.holder
                self._ask(room, now)
            case Offer() if message.pages:
                self._on_offer(room, message, now)
            case Commit() if room.asked_commit is not None:
                sequence = room.sequence
                moved = len(sequence.tokens) - sequence.computed
                # Each term is on one clock. The request's trip is in both, so this errs high.
                handoff_ms = message.waited_ms + (now - room.asked_commit) * 1000
                self._pages.advance(sequence, len(sequence.tokens))
                self._owner.on_arrived(
                    sequence, Arrival(message, room.transport, moved, handoff_ms)
                )
            case CommitRefused():
                self._owner.on_lost(room.sequence, None)

    def on_copied(self, copy: Copy, transport: str | None, now: float) -> None:
        """The transport has stopped writing. `transport` is None if the copy failed."""
        self._pages.release(copy.targets)
        if not (room := self._rooms.get(copy.room)):
            return
        if transport is None:
            self._owner.on_lost(room.sequence, room.holder)
            return
        assert room.filled is not None
        room.filled += len(copy.targets)
        room.copying, room.transport = False, transport
        self._advance(room, now)

    def tick(self, now: float) -> None:
        quiet = max(QUIET_SECONDS, len(self._rooms) / QUESTIONS_PER_SECOND)
        for room in list(self._rooms.values()):
            since = room.unanswered_since
            if since is not None and now - since > SILENCE_SECONDS:
                self._owner.on_lost(room.sequence, room.holder)
            elif now - room.heard > quiet:
                self._ask(room, now)

    def _on_offer(self, room: _Room, offer: Offer, now: float) -> None:
        previous = room.offer
        if previous and offer.ready <= previous.ready:
            return
        room.offer = offer
        if not room.holder or len(offer.pages) != pages_for(len(room.sequence.tokens)):
            self._owner.on_lost(room.sequence, room.holder)
        elif previous:
            self._advance(room, now)
        else:
            self._owner.on_offered(room.sequence)

    def _advance(self, room: _Room, now: float) -> None:
        if room.filled is None or room.copying or room.asked_commit is not None:
            return
        assert room.offer and room.holder
        if room.filled < room.offer.ready:
            wanted = slice(room.filled, room.offer.ready)
            targets = room.sequence.pages[wanted]
            self._pages.hold(targets)  # even an abort must not free them under the transport
            room.copying = True
            self._copy(Copy(room.number, room.holder, room.offer.pages[wanted], targets))
        elif room.offer.ready == len(room.offer.pages):
            room.asked_commit = now
            self._ask(room, now)

    def _ask(self, room: _Room, now: float) -> None:
        if room.unanswered_since is None:
            room.unanswered_since = now
        if not room.holder:
            self._send(room.bootstrap, FindRoom(room.number, self._me.address))
        elif room.asked_commit is None:
            self._send(room.holder.address, Watch(room.number, self._me.address))
        else:
            self._send(room.holder.address, AskCommit(room.number, self._me.address))
