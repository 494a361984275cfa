"""What the model says in one choice of a chat, piece by piece.

No text is empty. A call's arguments follow its start with no other event between them, so a dialect
can close its open item whenever an event of another kind arrives. `ChatFinish` comes once, last.
"""

import msgspec

from orchestrator.api.core.generation import Ending


class ReasoningDelta(msgspec.Struct, gc=False):
    text: str


class TextDelta(msgspec.Struct, gc=False):
    text: str


class ToolCallStart(msgspec.Struct, gc=False):
    index: int  # among this choice's calls, from 0
    id: str
    name: str


class ToolCallArguments(msgspec.Struct, gc=False):
    index: int
    text: str  # The pieces join to a JSON object, unless the choice is cut short.


class ChatFinish(msgspec.Struct, gc=False):
    ending: Ending
    matched: int | str | None  # the token id or the stop string that ended the choice
    awaits_tools: bool  # whether the model stopped after making calls, and so expects results


ChatEvent = ReasoningDelta | TextDelta | ToolCallStart | ToolCallArguments | ChatFinish
