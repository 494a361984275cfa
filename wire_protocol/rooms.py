"""The messages of a handoff. Each may be lost or repeated: the asking side asks again."""

from wire_protocol.outputs import PromptReport, TokenReport
from wire_protocol.request import Address, Message, Peer

DEFAULT_BOOTSTRAP_PORT = 8998  # SGLang's, which its routers mean by a null port


class RoomMessage(Message):
    room: int


class OpenRoom(RoomMessage):
    """Source to bootstrap service."""

    holder: Peer


class FindRoom(RoomMessage):
    """Receiver to bootstrap service, which answers once the room is open."""

    reader: Address


class RoomFound(RoomMessage):
    holder: Peer


class Watch(RoomMessage):
    """Receiver to source, which answers with an offer now and another after each chunk."""

    reader: Address


class Offer(RoomMessage):
    pages: list[int]  # empty until the source has admitted the prompt
    ready: int  # leading pages that will not be written again
    generation: int = 0  # of a lender's page table


class AskCommit(RoomMessage):
    """Receiver to source, once every copy has ended."""

    reader: Address


class Commit(RoomMessage):
    """The source held the offered pages throughout. The sequence is now the receiver's."""

    prompt: PromptReport
    first_tokens: list[TokenReport]
    waited_ms: float  # since the end of prefill
    pairing: bytes | None = None  # the source's, which must be the receiver's too


class FetchPrefix(RoomMessage):
    """Receiver to a peer that has these pages cached, which answers with an offer."""

    reader: Address
    keys: list[bytes]


class AskFetchCommit(RoomMessage):
    reader: Address
    pages: list[int]
    generation: int


class FetchCommit(RoomMessage):
    """No page of the offer has been reused since it was made."""


class CommitRefused(RoomMessage):
    """The source let go of the pages, so what was read from them is worthless."""
