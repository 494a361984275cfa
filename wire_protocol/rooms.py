"""The messages of a handoff. Any may be lost or repeated, so the side that asks asks again."""

from wire_protocol.outputs import PromptReport, TokenReport
from wire_protocol.request import Address, Message, Peer

DEFAULT_BOOTSTRAP_PORT = 8998  # SGLang's, which its routers mean by a null port


class RoomMessage(Message):
    room: int


class Question(RoomMessage):
    receiver: Address  # where to send the answer


class OpenRoom(RoomMessage):
    """The source tells the bootstrap service that it holds this room."""

    source: Peer


class FindRoom(Question):
    """The receiver asks the bootstrap service for the source. The answer waits for `OpenRoom`."""


class RoomFound(RoomMessage):
    source: Peer


class Watch(Question):
    """The receiver asks the source for an offer now, and for another after each chunk."""


class Offer(RoomMessage):
    pages: list[int]  # one for each cell that is needed; empty until the prompt is admitted
    ready: int  # leading pages that will not be written again
    generation: int = 0  # of the source's page pool, for a remote prefix


class AskCommit(Question):
    """The receiver asks the source for the commit, once every copy has ended."""


class Commit(RoomMessage):
    """The source held the offered pages throughout. The sequence is now the receiver's."""

    prompt: PromptReport
    first_tokens: list[TokenReport]
    waited_ms: float  # since the end of prefill
    pairing: bytes | None = None  # the source's `Leg.pairing`, which must equal the receiver's


class FetchPrefix(Question):
    """The receiver asks a peer that has these pages cached for an offer of them."""

    keys: list[bytes]


class AskFetchCommit(Question):
    pages: list[int]
    generation: int


class FetchCommit(RoomMessage):
    """No page of the offer has been reused since it was made."""


class CommitRefused(RoomMessage):
    """The source let go of the pages, so what was read from them is worthless."""


Answer = RoomFound | Offer | Commit | FetchCommit | CommitRefused
AnyRoomMessage = OpenRoom | FindRoom | Watch | AskCommit | FetchPrefix | AskFetchCommit | Answer
