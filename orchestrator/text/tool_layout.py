"""Finds a template's format of tool calls, and what the template leaves for the server to write."""

import re
from dataclasses import dataclass
from typing import Any

from orchestrator.text.chat_template import ChatTemplate
from orchestrator.text.messages import Message
from orchestrator.text.template_traits import SAMPLE_TOOL, TemplateTraits
from orchestrator.text.tool_formats import FORMATS, HARMONY, HERMES, ToolFormat
from orchestrator.text.tool_parser import ToolCallParser
from orchestrator.text.tools_as_text import (
    calls_as_text,
    can_write,
    results_as_text,
    with_tools_described,
)


@dataclass(frozen=True)
class ToolLayout:
    """The defaults are for a template that knows nothing of tools."""

    format: ToolFormat = HERMES
    is_native: bool = False  # whether the format is the model's own
    lists_tools: bool = False
    writes_calls: bool = False
    writes_results: bool = False

    @classmethod
    def of(cls, template: ChatTemplate, traits: TemplateTraits) -> "ToolLayout":
        lists_tools, writes_calls = "tools" in template.variables, bool(traits.sample_call)
        if not lists_tools and not writes_calls:
            return cls()
        shown = template.source + traits.written
        for format in FORMATS:
            if re.search(format.sign, shown) and _reads_back(format, traits.sample_call):
                if not can_write(format) or format is HARMONY:
                    return cls(format, True, True, True, True) if lists_tools else cls()
                return cls(format, True, lists_tools, writes_calls, traits.writes_results)
        return cls()

    def fill_in(self, messages: list[Message], tools: list[dict[str, Any]]) -> list[Message]:
        """Writes into the messages whatever the template would leave out."""
        if not self.writes_calls:
            messages = [calls_as_text(message, self.format) for message in messages]
        if not self.writes_results:
            messages = results_as_text(messages)
        if tools and not self.lists_tools:
            messages = with_tools_described(messages, tools, self.format)
        return messages


def _reads_back(format: ToolFormat, sample: str) -> bool:
    """Many formats share a marker, so a call that the template wrote with it must parse."""
    if format is HARMONY or format.opener not in sample:
        return True
    parser = ToolCallParser(format, [SAMPLE_TOOL], parallel=True)
    _, calls = parser.feed(sample, is_last=True)
    return any("sample" in "".join(call.arguments) for call in calls)
