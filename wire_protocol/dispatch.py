"""The message by which a router starts one attempt at a request on one rank."""

import enum

import msgspec

from wire_protocol.request import Address, Message, Peer, TokenizedGenerateReqInput


class Phase(enum.IntEnum):
    PREFILL = 1
    DECODE = 2


class Leg(msgspec.Struct, array_like=True, frozen=True):
    """One side of a handoff: the phase that this rank runs, and where it meets the other side."""

    phase: Phase
    room: int
    bootstrap: Address  # of the service that knows which rank holds the room
    # Set if another router sent each leg on its own: a digest of what the two must agree on.
    pairing: bytes | None = None


class RemotePrefix(msgspec.Struct, array_like=True, frozen=True):
    """Leading pages of a prompt that are quicker to pull from a peer's cache than to compute."""

    room: int
    source: Peer
    pages: int


class Dispatch(Message):
    """Starts `request`, or continues it after its `output_ids`. Only a router sets the rest."""

    request: TokenizedGenerateReqInput
    leg: Leg | None = None  # None means that the rank runs both phases
    due_in_seconds: float = 0.0  # until the next token is late, as clocks differ between hosts
    # (rid, choice) of a sequence on the same rank that this one replaces, taking over its KV.
    adopt: tuple[str, int] | None = None
    remote_prefix: RemotePrefix | None = None

    @property
    def phase(self) -> Phase | None:
        return self.leg.phase if self.leg else None
