"""Commands that a router gives to ranks, and that each rank acknowledges.

To add one, define it here, add it to `AnyCommand`, and carry it out in `Rank._obey`.
"""

from typing import ClassVar

import msgspec

from wire_protocol.request import Message


class Command(msgspec.Struct, array_like=True, tag=True, frozen=True):
    description: ClassVar[str]  # completes "... did not confirm"


class FlushCache(Command, frozen=True):
    description = "the flush"


AnyCommand = FlushCache


class CommandCall(Message):
    """The router repeats this until a heartbeat acknowledges `id`. A rank obeys each id once."""

    id: int
    command: AnyCommand
