"""Sorts a chat reply's text into reasoning, content and tool calls, in OpenAI's shapes."""

from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any

from orchestrator.api.core.generation import Choice
from orchestrator.api.core.service import Service
from orchestrator.text import harmony
from orchestrator.text.reasoning import ReasoningParser
from orchestrator.text.tool_parser import CallDelta, ToolCallParser


class _TaggedParser:
    """For a reply that opens with its reasoning, between tags, and has its calls in the rest."""

    def __init__(self, reasoning: ReasoningParser | None, tools: ToolCallParser | None) -> None:
        self._reasoning = reasoning
        self._tools = tools

    @property
    def is_plain(self) -> bool:
        return self._tools is None and (self._reasoning is None or self._reasoning.done)

    @property
    def calls(self) -> int:
        return self._tools.calls if self._tools else 0

    def feed(self, text: str, is_last: bool) -> tuple[str, str, list[CallDelta]]:
        reasoning, content = "", text
        if self._reasoning:
            reasoning, content = self._reasoning.feed(text)
            if is_last:
                held_reasoning, held_content = self._reasoning.flush()
                reasoning, content = reasoning + held_reasoning, content + held_content
        calls: list[CallDelta] = []
        if self._tools:
            content, calls = self._tools.feed(content)
            if is_last:
                held_content, held_calls = self._tools.flush()
                content, calls = content + held_content, calls + held_calls
        return reasoning, content, calls


class MessageParser:
    def __init__(
        self,
        parser: _TaggedParser | harmony.HarmonyParser,
        new_call_id: Callable[[], str],
        is_padded: bool = False,
    ) -> None:
        """If `is_padded`, a space that opens the reply is only the tokenizer's."""
        self._is_padded = is_padded
        self._parser = parser
        self._new_call_id = new_call_id

    @property
    def is_plain(self) -> bool:
        """Whether all further text is content, unchanged."""
        return self._parser.is_plain and not self._is_padded

    @property
    def has_calls(self) -> bool:
        return self._parser.calls > 0

    def message(self, text: str) -> dict[str, Any]:
        """The message for a reply's whole text."""
        delta = self.delta(text, is_last=True)
        for call in delta.get("tool_calls", ()):
            del call["index"]
        return {"role": "assistant", "content": None if self.has_calls else ""} | delta

    def delta(self, text: str, is_last: bool) -> dict[str, Any]:
        if self._is_padded and text:
            text, self._is_padded = text.removeprefix(" "), False
        reasoning, content, calls = self._parser.feed(text, is_last)
        delta = {
            "reasoning_content": reasoning,
            "content": content,
            "tool_calls": [self._call(call) for call in calls],
        }
        return {key: value for key, value in delta.items() if value}

    def _call(self, call: CallDelta) -> dict[str, Any]:
        arguments = "".join(call.arguments)
        if call.name is None:
            return {"index": call.index, "function": {"arguments": arguments}}
        return {
            "index": call.index,
            "id": self._new_call_id(),
            "type": "function",
            "function": {"name": call.name, "arguments": arguments},
        }


@dataclass
class ReplyFormat:
    """How the replies to one prompt are read."""

    service: Service
    names: Collection[str]  # of the tools that may be called
    is_thinking: bool  # whether the prompt has opened a thinking block
    in_header: bool = True  # whether it has opened the header of a Harmony message
    parallel: bool = True
    splits_reasoning: bool = True
    starts_text: bool = True  # False if the reply goes on from a text, so its first space counts

    @property
    def markers(self) -> tuple[str, ...]:
        """The special tokens that a parser must see."""
        chat = self.service.chat
        if chat.is_harmony:
            return harmony.MARKERS
        return (*chat.thinking_tags, *(chat.tool_format.markers if self.names else ()))

    def parser(self, choice: Choice) -> MessageParser:
        chat, special_ids = self.service.chat, self.service.tokenizer.special_ids
        format = chat.tool_format
        if chat.is_harmony:
            channels = harmony.HarmonyParser(
                self.names,
                lambda char: choice.token_at(char).id in special_ids,
                in_header=self.in_header,
                parallel=self.parallel,
                splits_reasoning=self.splits_reasoning,
            )
            return MessageParser(channels, format.new_id)
        tags = chat.thinking_tags
        tagged = _TaggedParser(
            ReasoningParser(tags, self.is_thinking) if self.splits_reasoning else None,
            ToolCallParser(format, self.names, self.parallel) if self.names else None,
        )
        is_padded = self.starts_text and self.service.tokenizer.pads_first_word
        return MessageParser(tagged, format.new_id, is_padded)
