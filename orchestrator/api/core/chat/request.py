"""The chat request that every chat dialect is translated to."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from orchestrator.api.errors import invalid
from orchestrator.text.chat import ImageInput
from orchestrator.text.messages import Message
from orchestrator.text.tool_formats import Tool
from wire_protocol.request import SamplingParams, TokenizedGenerateReqInput


@dataclass(frozen=True)
class ToolChoice:
    mode: Literal["auto", "none", "required"] = "auto"
    names: Collection[str] | None = None  # If set, only these tools may be called.
    parallel: bool = True  # whether one reply may make several calls
    always_constrained: bool = False  # whether a grammar holds even calls of non-strict tools

    def callable_among(self, tools: Sequence[Tool]) -> list[Tool]:
        allowed = [tool for tool in tools if self.names is None or tool.name in self.names]
        if len(allowed) < len(self.names or ()):
            raise invalid("tool_choice", "names a function that is not in tools")
        if self.mode == "required" and not allowed:
            raise invalid("tool_choice", "requires a call, but there are no tools")
        return [] if self.mode == "none" else allowed


@dataclass
class ChatRequest:
    messages: list[Message]
    images: Sequence[ImageInput] = ()  # one for each `{"type": "image"}` part, in order
    tools: Sequence[Tool] = ()
    tool_choice: ToolChoice = ToolChoice()
    reasoning_effort: str | None = None  # "none" turns thinking off.
    separate_reasoning: bool = True  # If not, reasoning stays in the text.
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    template_variables: dict[str, Any] = field(default_factory=dict)
    add_special_tokens: bool = False  # Most templates write their own BOS.
    # All that is not the prompt: the id, streaming, sampling, and any grammar for the answer.
    base: TokenizedGenerateReqInput = field(
        default_factory=lambda: TokenizedGenerateReqInput(sampling_params=SamplingParams())
    )
    clamp_length: bool = False  # whether a `max_new_tokens` past the context is lowered or refused
    # Maps our field names to the client's, for errors. `prepare_chat` adds to it.
    spelling: dict[str, str] = field(default_factory=dict)
