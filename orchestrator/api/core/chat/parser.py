"""Parses the text of a chat's reply into events: reasoning, text and tool calls."""

from collections.abc import Callable, Iterator, Mapping

from engine_core.sampling.grammars import grammar_fields
from orchestrator.api.core.chat.events import (
    ChatEvent,
    ChatFinish,
    ReasoningDelta,
    TextDelta,
    ToolCallArguments,
    ToolCallStart,
)
from orchestrator.api.core.chat.prompt import ChatPrompt
from orchestrator.api.core.chat.request import ChatRequest
from orchestrator.api.core.generation import Choice, Ending
from orchestrator.api.core.service import Service
from orchestrator.text import harmony
from orchestrator.text.call_ids import new_id
from orchestrator.text.reasoning import ReasoningParser
from orchestrator.text.response_template import ResponseTemplateParser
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
        reasoning, text = self._reasoning.feed(text, is_last) if self._reasoning else ("", text)
        content, calls = self._tools.feed(text, is_last) if self._tools else (text, [])
        return reasoning, content, calls


class ChatParser:
    """Turns the text of one choice into events, however the text is split."""

    def __init__(
        self,
        choice: Choice,
        parser: _TaggedParser | harmony.HarmonyParser | ResponseTemplateParser,
        new_call_id: Callable[[str, int], str],
        is_padded: bool = False,
    ) -> None:
        """If `is_padded`, a space that opens the reply is the tokenizer's, and is dropped."""
        self._choice = choice
        self._parser = parser
        self._new_call_id = new_call_id
        self._is_padded = is_padded
        self._chars = 0

    @property
    def is_plain(self) -> bool:
        """Whether all further text would come out unchanged, so that a dialect may skip `feed`."""
        return self._parser.is_plain and not self._is_padded

    def feed(self, text: str) -> list[ChatEvent]:
        """Takes all of the choice's new text. Call it exactly once after the choice has ended."""
        self._chars += len(text)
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

    def is_quoted(self, marker: str, chars_after: int, ids: Mapping[str, int]) -> bool:
        """Whether a marker, this far from the end of the text, lacks its control token in `ids`."""
        start = self._chars - chars_after - len(marker)
        return any(
            self._choice.token_at(start + marker.index(token)).id != id
            for token, id in ids.items()
            if token in marker
        )

    def _call_events(self, call: CallDelta) -> Iterator[ChatEvent]:
        if call.name is not None:
            yield ToolCallStart(call.index, self._new_call_id(call.name, call.index), call.name)
        if arguments := "".join(call.arguments):
            yield ToolCallArguments(call.index, arguments)


class ReplyFormat:
    """Makes the parsers for the replies to one prompt, whose grammar has been set."""

    def __init__(
        self, service: Service, chat: ChatRequest, prompt: ChatPrompt, is_free: bool
    ) -> None:
        """`is_free` is False if a client's own grammar may force spaces, or spell out markers."""
        self._service = service
        self._parallel = chat.tool_choice.parallel
        self._splits_reasoning = chat.separate_reasoning
        self._tools = prompt.callable_tools
        self._earlier_calls = sum(len(each.get("tool_calls", ())) for each in chat.messages)
        self._is_free = is_free
        starts_text = is_free and not chat.continue_final_message
        self._is_padded = starts_text and service.tokenizer.pads_first_word
        self._in_header = harmony.awaits_header(prompt.text)
        # A grammar waits for the reasoning only where its tags are tokens.
        tags, params = service.chat.thinking_tags, chat.base.sampling_params
        can_think = tags.opener in service.tokenizer.added_ids or not grammar_fields(params)
        self._is_thinking = can_think and tags.opened_by(prompt.text)
        self._calls_end_thinking = bool(self._tools) and not grammar_fields(params)
        # A `response_template` drops the tags that `separate_reasoning` false is meant to keep.
        is_described = not grammar_fields(params) and (self._tools or self._splits_reasoning)
        self._template = service.chat.response_template if is_described else None
        self._prompt = prompt.text if self._template else ""

    @property
    def markers(self) -> tuple[str, ...]:
        """The special tokens that a parser must see."""
        chat = self._service.chat
        if chat.is_harmony:
            return harmony.MARKERS
        return (*chat.thinking_tags, *(chat.marker_ids if self._tools or self._template else ()))

    def parser(self, choice: Choice) -> ChatParser:
        chat, special_ids = self._service.chat, self._service.tokenizer.special_ids
        options = {"parallel": self._parallel, "splits_reasoning": self._splits_reasoning}
        if chat.is_harmony:
            channels = harmony.HarmonyParser(
                {tool.name for tool in self._tools},
                lambda char: choice.token_at(char).id in special_ids,
                in_header=self._in_header,
                **options,
            )
            return ChatParser(choice, channels, self._new_id)
        if self._template:
            regions = ResponseTemplateParser(
                self._template,
                self._prompt,
                self._tools,
                lambda: choice.ending is not Ending.STOP,
                **options,
            )
            return ChatParser(choice, regions, self._new_id, self._is_padded)
        ids = chat.marker_ids if self._is_free else {}

        def is_quoted(marker: str, chars_after: int) -> bool:
            return whole.is_quoted(marker, chars_after, ids)

        reasoning = calls = None
        if self._splits_reasoning:
            opener = chat.tool_format.opener if self._calls_end_thinking else None
            reasoning = ReasoningParser(chat.thinking_tags, self._is_thinking, opener, is_quoted)
        if self._tools:
            calls = ToolCallParser(chat.tool_format, self._tools, self._parallel, is_quoted)
        whole: ChatParser = ChatParser(
            choice, _TaggedParser(reasoning, calls), self._new_id, self._is_padded
        )
        return whole

    def _new_id(self, name: str, index: int) -> str:
        return new_id(self._service.chat.tool_format, name, self._earlier_calls + index)
