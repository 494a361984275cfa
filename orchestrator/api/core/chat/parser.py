"""Parses the text of a chat's reply into events: reasoning, text and tool calls."""

from collections.abc import Callable, Collection
from dataclasses import dataclass

from orchestrator.api.core.chat.events import (
    ChatEvent,
    ChatFinish,
    ReasoningDelta,
    TextDelta,
    ToolCallArguments,
    ToolCallStart,
)
from orchestrator.api.core.generation import Choice, Ending
from orchestrator.text import harmony
from orchestrator.text.chat import ChatFormat
from orchestrator.text.reasoning import ReasoningParser
from orchestrator.text.tokenizer import Tokenizer
from orchestrator.text.tool_parser import CallDelta, ToolCallParser


class _TaggedParser:
    """Parses a reply that opens with its reasoning, between tags, and has its calls in the rest."""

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


class ChatParser:
    """Turns the text of one choice into events, however the text is split."""

    def __init__(
        self,
        choice: Choice,
        parser: _TaggedParser | harmony.HarmonyParser,
        new_call_id: Callable[[], str],
        is_padded: bool = False,
    ) -> None:
        """If `is_padded`, a space that opens the reply is the tokenizer's, and is dropped."""
        self._choice = choice
        self._parser = parser
        self._new_call_id = new_call_id
        self._is_padded = is_padded

    @property
    def is_plain(self) -> bool:
        """Whether all further text would come out unchanged, so that a dialect may skip `feed`."""
        return self._parser.is_plain and not self._is_padded

    def feed(self, text: str) -> list[ChatEvent]:
        """Takes all of the choice's new text. Call it exactly once after the choice has ended."""
        if self._is_padded and text:
            text, self._is_padded = text.removeprefix(" "), False
        ending = self._choice.ending
        reasoning, content, calls = self._parser.feed(text, ending is not None)
        events: list[ChatEvent] = []
        if calls and calls[0].name is None:  # The call that was open goes on before all else.
            events += self._call_events(calls.pop(0))
        if reasoning:
            events.append(ReasoningDelta(reasoning))
        if content:
            events.append(TextDelta(content))
        for call in calls:
            events += self._call_events(call)
        if ending:
            awaits_tools = ending is Ending.STOP and self._parser.calls > 0
            events.append(ChatFinish(ending, self._choice.matched, awaits_tools))
        return events

    def _call_events(self, call: CallDelta) -> list[ChatEvent]:
        events: list[ChatEvent] = []
        if call.name is not None:
            events.append(ToolCallStart(call.index, self._new_call_id(), call.name))
        if arguments := "".join(call.arguments):
            events.append(ToolCallArguments(call.index, arguments))
        return events


@dataclass
class ReplyFormat:
    """What must be known of a prompt to parse the replies to it."""

    chat: ChatFormat
    tokenizer: Tokenizer
    tool_names: Collection[str]  # of the tools that may be called
    is_thinking: bool  # whether the prompt has opened a thinking block
    in_header: bool  # whether it has opened the header of a Harmony message
    parallel: bool
    splits_reasoning: bool
    starts_text: bool  # False if the reply continues a text, so that its first space counts

    @property
    def markers(self) -> tuple[str, ...]:
        """The special tokens that a parser must see."""
        chat = self.chat
        if chat.is_harmony:
            return harmony.MARKERS
        return (*chat.thinking_tags, *(chat.tool_format.markers if self.tool_names else ()))

    def parser(self, choice: Choice) -> ChatParser:
        chat, special_ids = self.chat, self.tokenizer.special_ids
        format = chat.tool_format
        if chat.is_harmony:
            channels = harmony.HarmonyParser(
                self.tool_names,
                lambda char: choice.token_at(char).id in special_ids,
                in_header=self.in_header,
                parallel=self.parallel,
                splits_reasoning=self.splits_reasoning,
            )
            return ChatParser(choice, channels, format.new_id)
        tags = chat.thinking_tags
        tagged = _TaggedParser(
            ReasoningParser(tags, self.is_thinking) if self.splits_reasoning else None,
            ToolCallParser(format, self.tool_names, self.parallel) if self.tool_names else None,
        )
        is_padded = self.starts_text and self.tokenizer.pads_first_word
        return ChatParser(choice, tagged, format.new_id, is_padded)
