"""Reads replies by a checkpoint's own `response_template`, with transformers' `ResponseParser`.

It gives each call whole, once it has closed, so it serves only formats that are not in `FORMATS`.
"""

import json
from collections.abc import Callable, Sequence
from typing import Any

from orchestrator.text.tool_formats import Tool
from orchestrator.text.tool_parser import CallDelta

_REASONING = ("reasoning_content", "reasoning", "thinking")
# The library copies the whole reply at each feed, so a piece is at least this fraction of the reply
# so far. That keeps the cost linear, and holds nothing back in the first pages.
_PIECES = 1024
_PIECE_CHARS = 16  # A feed that fails reports none of its events, so pieces are otherwise small.


class ResponseTemplate:
    def __init__(self, definition: Any) -> None:
        """Raises `ImportError` without transformers, and `ValueError` if it is of no use."""
        from transformers.utils.chat_parsing import ResponseParser

        ResponseParser(definition, prefix="")
        if "tool_calls" not in definition["fields"]:
            raise ValueError("it has no field tool_calls")
        self._parser_class = ResponseParser
        self._definition = definition
        # This shows its markers, which patterns escape.
        self.text = json.dumps(definition, ensure_ascii=False).replace("\\", "")

    def start(self, prompt: str, tools: Sequence[Tool]) -> Any:
        definitions: list[Any] = [tool.definition for tool in tools]
        return self._parser_class(self._definition, prefix=prompt, tools=definitions)


class ResponseTemplateParser:
    """If the library fails, or a call is cut short or of no known tool, its text is content."""

    is_plain = False

    def __init__(
        self,
        template: ResponseTemplate,
        prompt: str,
        tools: Sequence[Tool],
        was_cut: Callable[[], bool],
        *,
        parallel: bool = True,
        splits_reasoning: bool = True,
    ) -> None:
        self.calls = 0
        self._names = {tool.name for tool in tools}
        self._was_cut = was_cut
        self._parallel = parallel
        self._splits_reasoning = splits_reasoning
        try:
            self._parser = template.start(prompt, tools)
        except Exception:  # It parses the end of the prompt, which may hold anything.
            self._parser = template.start("", tools)
        self._fed_chars = 0
        self._unfed = ""
        self._unspent = ""  # what was fed after the last text or call that came out
        self._call_text: list[str] = []
        self._reasoning: list[str] = []
        self._content: list[str] = []
        self._deltas: list[CallDelta] = []

    def feed(self, text: str, is_last: bool) -> tuple[str, str, list[CallDelta]]:
        """Returns the new reasoning, content, and calls."""
        if self._parser is None:
            return "", text, []
        text, at = self._unfed + text, 0
        try:
            while at < len(text):
                least = self._fed_chars // _PIECES
                if len(text) - at < least and not is_last:
                    break
                piece = text[at : at + max(least, _PIECE_CHARS)]
                at += len(piece)
                self._fed_chars += len(piece)
                self._unspent += piece
                self._read(self._parser.feed(piece))
            if is_last:
                self._read(self._parser.finalize()[1], is_cut=self._was_cut())
        except Exception:  # A template's transforms may raise anything.
            self._parser = None
            self._content += (self._unspent, text[at:])
        self._unfed = text[at:]
        result = "".join(self._reasoning), "".join(self._content), self._deltas
        self._reasoning, self._content, self._deltas = [], [], []
        return result

    def _read(self, events: list[dict[str, Any]], is_cut: bool = False) -> None:
        for event in events:
            match event:
                case {"type": "region_chunk", "field": "tool_calls", "text": text}:
                    self._call_text.append(text)
                case {"type": "region_chunk", "field": field, "text": text}:
                    self._spend(text)
                    is_reasoning = self._splits_reasoning and field in _REASONING
                    (self._reasoning if is_reasoning else self._content).append(text)
                case {"type": "region_close", "field": "tool_calls", "value": value}:
                    found = [] if is_cut else self._calls_in(value)
                    spent = self._spend("".join(self._call_text))
                    self._call_text.clear()
                    if not found:
                        self._content.append(spent)
                    for name, arguments in found:
                        if self._parallel or not self.calls:
                            self._deltas.append(CallDelta(self.calls, name, [arguments]))
                            self.calls += 1

    def _calls_in(self, value: Any) -> list[tuple[str, str]]:
        """Returns each name and its arguments, or nothing unless all are calls of known tools."""
        found = []
        for call in value if isinstance(value, list) else [value]:
            match call:
                case {"function": {"name": str(name), **rest}} if name in self._names:
                    given = rest.get("arguments") or {}
                    text = given if isinstance(given, str) else json.dumps(given)
                    found.append((name, text.encode(errors="replace").decode()))
                case _:
                    return []
        return found

    def _spend(self, text: str) -> str:
        """Returns what was fed up to the end of `text`, markers included."""
        end = self._unspent.find(text) + len(text) if text in self._unspent else 0
        spent, self._unspent = self._unspent[:end], self._unspent[end:]
        return spent
