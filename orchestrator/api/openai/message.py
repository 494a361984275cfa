"""Sorts a chat reply's text into reasoning, content and tool calls, in OpenAI's shapes."""

from collections.abc import Callable
from typing import Any

from orchestrator.text.reasoning import ReasoningParser
from orchestrator.text.tool_parser import CallDelta, ToolCallParser


class MessageParser:
    def __init__(
        self,
        reasoning: ReasoningParser | None,
        tools: ToolCallParser | None,
        new_call_id: Callable[[], str],
    ) -> None:
        self._reasoning = reasoning
        self._tools = tools
        self._new_call_id = new_call_id

    @property
    def is_plain(self) -> bool:
        """Whether all further text is content, unchanged."""
        return self._tools is None and (self._reasoning is None or self._reasoning.done)

    @property
    def has_calls(self) -> bool:
        return self._tools is not None and self._tools.calls > 0

    def message(self, text: str) -> dict[str, Any]:
        """The message for a reply's whole text."""
        delta = self.delta(text, is_last=True)
        for call in delta.get("tool_calls", ()):
            del call["index"]
        return {"role": "assistant", "content": None if self.has_calls else ""} | delta

    def delta(self, text: str, is_last: bool) -> dict[str, Any]:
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
