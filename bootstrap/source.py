"""The source's half of the room protocol: it offers pages, then commits to them."""

from bisect import bisect_left
from dataclasses import dataclass

from engine_core.batch import Sequence
from engine_core.kv_cache.page_pool import PagePool
from wire_protocol.dispatch import Leg
from wire_protocol.outputs import PromptReport, TokenReport
from wire_protocol.request import Address, Peer, Send
from wire_protocol.rooms import AskCommit, Commit, CommitRefused, Offer, OpenRoom, Watch

UNCLAIMED_SECONDS = 60.0


@dataclass(slots=True)
class _SourceRoom:
    sequence: Sequence
    leg: Leg
    cells: list[int]  # These are offered, as decode needs no page behind a window.
    receiver: Address | None = None
    commit: Commit | None = None  # set once the prompt is prefilled
    prefilled_at: float = 0.0


class Source:
    """A room stays open only while its sequence holds its pages, so an open room can commit."""

    def __init__(self, me: Peer, pages: PagePool, send: Send) -> None:
        self._pages = pages
        self._me = me
        self._send = send
        self._rooms: dict[int, _SourceRoom] = {}
        self._room_of: dict[Sequence, _SourceRoom] = {}

    @property
    def finished(self) -> list[Sequence]:
        """The prefilled prompts that wait to be pulled, oldest first."""
        return [room.sequence for room in self._rooms.values() if room.commit]

    def open(self, sequence: Sequence, leg: Leg) -> None:
        assert leg.room not in self._rooms, "rooms are never reused"
        cells = self._pages.cells(len(sequence.tokens))
        self._rooms[leg.room] = self._room_of[sequence] = _SourceRoom(sequence, leg, cells)
        self._send(leg.bootstrap, OpenRoom(leg.room, self._me))

    def close(self, sequence: Sequence) -> None:
        if room := self._room_of.pop(sequence, None):
            del self._rooms[room.leg.room]

    def announce(self, sequence: Sequence) -> None:
        room = self._room_of[sequence]
        if room.receiver:
            written = sequence.computed // self._pages.page_tokens * self._pages.groups.count
            ready = len(room.cells) if room.commit else bisect_left(room.cells, written)
            pages = [sequence.pages[cell] for cell in room.cells] if sequence.pages else []
            self._send(room.receiver, Offer(room.leg.room, pages, ready))

    def finish(
        self, sequence: Sequence, prompt: PromptReport, first_tokens: list[TokenReport], now: float
    ) -> None:
        room = self._room_of[sequence]
        room.commit = Commit(room.leg.room, prompt, first_tokens, 0.0, room.leg.pairing)
        room.prefilled_at = now
        self.announce(sequence)

    def on_watch(self, message: Watch) -> None:
        if room := self._rooms.get(message.room):
            room.receiver = message.receiver
            self.announce(room.sequence)

    def on_ask_commit(self, message: AskCommit, now: float) -> Commit | None:
        """Returns the commit if one was sent, after which this rank can drop the prompt."""
        room = self._rooms.get(message.room)
        if not room or not room.commit:
            self._send(message.receiver, CommitRefused(message.room))
            return None
        room.commit.waited_ms = (now - room.prefilled_at) * 1000
        self._send(message.receiver, room.commit)
        return room.commit

    def unclaimed(self, now: float) -> list[Sequence]:
        """Returns the prefilled prompts whose receivers have not shown up in time."""
        return [
            room.sequence
            for room in self._rooms.values()
            if not room.receiver and room.commit and now - room.prefilled_at > UNCLAIMED_SECONDS
        ]

    def tick(self) -> None:
        for number, room in self._rooms.items():
            if not room.receiver:
                self._send(room.leg.bootstrap, OpenRoom(number, self._me))
