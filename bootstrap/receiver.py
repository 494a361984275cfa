"""The receiver's half of the room protocol: find the source, pull its pages, get the commit."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Protocol

from engine_core.batch import Sequence
from engine_core.kv_cache.page_pool import PagePool
from wire_protocol import rooms
from wire_protocol.dispatch import Leg, RemotePrefix
from wire_protocol.outputs import HandoffReport
from wire_protocol.ranks import SILENCE_SECONDS
from wire_protocol.request import Peer, Send

QUIET_SECONDS = 0.5  # a room without news for this long is asked about
QUESTIONS_PER_SECOND = 256  # with many rooms, that wait grows to rooms / QUESTIONS_PER_SECOND


@dataclass(slots=True, frozen=True)
class Copy:
    """Read `sources` of the peer's pool into `targets` of ours, then call `Receiver.on_copied`."""

    room: int
    peer: Peer
    sources: list[int]
    targets: list[int]
    groups: list[int]  # Each page is of this cache group.
    started: float


class Owner(Protocol):
    """Hears how each handoff goes."""

    def on_offered(self, sequence: Sequence) -> None:
        """The source holds its pages. Reserve ours, then call `Receiver.pull`."""

    def on_arrived(
        self, sequence: Sequence, commit: rooms.Commit, handoff: HandoffReport
    ) -> None: ...

    def on_lost(self, sequence: Sequence) -> None: ...


@dataclass(slots=True)
class _ReceiverRoom:
    number: int
    sequence: Sequence
    tokens: int  # the leading tokens whose KV is wanted
    leg: Leg | None  # None for a remote prefix, whose source is known
    heard: float
    source: Peer | None = None
    cells: list[int] = field(default_factory=list)  # An offer has a page for each of these.
    targets: dict[int, int] | None = (
        None  # Once reserved, the cells that we lack go to these pages.
    )
    pulled: int = 0  # This many of `cells` have been copied, or are being.
    unanswered_since: float | None = None
    offer: rooms.Offer | None = None
    copying: bool = False
    transport: str | None = None
    asked_commit: float | None = None


@dataclass
class Receiver:
    """Pulled pages stay private to their sequence until the commit makes them count."""

    me: Peer
    pages: PagePool
    owner: Owner
    send: Send
    copy: Callable[[Copy], None]
    distrust: Callable[[Peer], None]

    def __post_init__(self) -> None:
        self._rooms: dict[int, _ReceiverRoom] = {}
        self._room_of: dict[Sequence, _ReceiverRoom] = {}

    def open(self, sequence: Sequence, leg: Leg, now: float) -> None:
        self._enter(_ReceiverRoom(leg.room, sequence, len(sequence.tokens), leg, heard=now), now)

    def fetch_prefix(self, sequence: Sequence, prefix: RemotePrefix, now: float) -> None:
        """Pauses an admitted prompt while its prefix is pulled. If that fails, it is computed."""
        filled = sequence.computed // self.pages.page_tokens
        if filled < prefix.pages <= (len(sequence.tokens) - 1) // self.pages.page_tokens:
            sequence.paused = True
            tokens = prefix.pages * self.pages.page_tokens
            room = _ReceiverRoom(prefix.room, sequence, tokens, None, now, prefix.source)
            room.targets = self.pages.targets(sequence, tokens)
            self._enter(room, now)

    def close(self, sequence: Sequence) -> None:
        if room := self._room_of.pop(sequence, None):
            del self._rooms[room.number]

    def pull(self, sequence: Sequence, now: float) -> None:
        room = self._room_of[sequence]
        room.targets = self.pages.targets(sequence, room.tokens)
        self._advance(room, now)

    def receive(self, message: rooms.Answer, now: float) -> None:
        if not (room := self._rooms.get(message.room)):
            return
        room.heard, room.unanswered_since = now, None
        match message:
            case rooms.RoomFound() if not room.source:
                room.source = message.source
                self._ask(room, now)
            case rooms.Offer() if message.pages:
                self._on_offer(room, message, now)
            case rooms.Commit() if not room.leg or message.pairing != room.leg.pairing:
                self._give_up(room)  # this is another prompt's KV
            case rooms.Commit() | rooms.FetchCommit() if room.asked_commit is not None:
                self._on_commit(room, message, now - room.asked_commit)
            case rooms.CommitRefused() if not room.copying:
                self._give_up(room)

    def on_copied(self, copy: Copy, transport: str | None, now: float) -> None:
        """Call this once the transport has stopped writing. `transport` is None if it failed."""
        self.pages.release(copy.targets)
        if not (room := self._rooms.get(copy.room)):
            return
        if transport is None:
            self.distrust(copy.peer)
            self._give_up(room)
            return
        room.copying, room.transport = False, transport
        self._advance(room, now)

    def tick(self, now: float) -> None:
        quiet = max(QUIET_SECONDS, len(self._rooms) / QUESTIONS_PER_SECOND)
        for room in list(self._rooms.values()):
            since, is_remote_prefix = room.unanswered_since, room.leg is None
            if is_remote_prefix and room.copying:
                continue  # its pages must not be computed into while the transport may write them
            patience = QUIET_SECONDS if is_remote_prefix else SILENCE_SECONDS
            if since is not None and now - since > patience:
                if room.source and not is_remote_prefix:  # a prefix's source may just be slow
                    self.distrust(room.source)
                self._give_up(room)
            elif now - room.heard > quiet:
                self._ask(room, now)

    def _enter(self, room: _ReceiverRoom, now: float) -> None:
        assert room.number not in self._rooms, "rooms are never reused"
        room.cells = self.pages.cells(room.tokens)
        self._rooms[room.number] = self._room_of[room.sequence] = room
        self._ask(room, now)

    def _on_offer(self, room: _ReceiverRoom, offer: rooms.Offer, now: float) -> None:
        previous = room.offer
        if previous and (offer.ready <= previous.ready or not room.leg):
            return
        room.offer = offer
        wanted = len(room.cells)
        least = 0 if room.leg else wanted  # a remote prefix is ready all at once
        if not room.source or not least <= offer.ready <= len(offer.pages) == wanted:
            self._give_up(room)
        elif previous or room.targets is not None:
            self._advance(room, now)
        else:
            self.owner.on_offered(room.sequence)

    def _on_commit(
        self, room: _ReceiverRoom, commit: rooms.Commit | rooms.FetchCommit, waited_seconds: float
    ) -> None:
        sequence = room.sequence
        moved = room.tokens - sequence.computed
        self.pages.arrive(sequence, room.tokens)
        self.close(sequence)
        if isinstance(commit, rooms.FetchCommit):
            sequence.paused = False
        else:
            # Each term is on one clock. The question's trip is in both, so this errs high.
            handoff_ms = commit.waited_ms + waited_seconds * 1000
            size = self.pages.bytes_of(room.targets or (), room.tokens)
            handoff = HandoffReport(sequence.rid, room.transport, moved, handoff_ms, size)
            self.owner.on_arrived(sequence, commit, handoff)

    def _give_up(self, room: _ReceiverRoom) -> None:
        self.close(room.sequence)
        if room.leg is None:
            room.sequence.paused = False
        else:
            self.owner.on_lost(room.sequence)

    def _advance(self, room: _ReceiverRoom, now: float) -> None:
        if room.targets is None or room.copying or room.asked_commit is not None:
            return
        assert room.offer and room.source
        fresh, room.pulled = slice(room.pulled, room.offer.ready), room.offer.ready
        offered = zip(room.cells[fresh], room.offer.pages[fresh], strict=True)
        if sources := {cell: page for cell, page in offered if cell in room.targets}:
            targets = [room.targets[cell] for cell in sources]
            groups = [cell % self.pages.groups.count for cell in sources]
            self.pages.hold(targets)  # even an abort must not free them under the transport
            room.copying = True
            self.copy(Copy(room.number, room.source, [*sources.values()], targets, groups, now))
        elif room.offer.ready == len(room.offer.pages):
            room.asked_commit = now
            self._ask(room, now)

    def _ask(self, room: _ReceiverRoom, now: float) -> None:
        if room.unanswered_since is None:
            room.unanswered_since = now
        to = room.source.address if room.source else room.leg and room.leg.bootstrap
        assert to
        self.send(to, self._question(room))

    def _question(self, room: _ReceiverRoom) -> rooms.RoomMessage:
        number, me, offer = room.number, self.me.address, room.offer
        if not room.source:
            return rooms.FindRoom(number, me)
        if room.leg:
            question = rooms.Watch if room.asked_commit is None else rooms.AskCommit
            return question(number, me)
        if offer:
            return rooms.AskFetchCommit(number, me, offer.pages, offer.generation)
        return rooms.FetchPrefix(number, me, self.pages.cell_keys(room.sequence, room.cells))
