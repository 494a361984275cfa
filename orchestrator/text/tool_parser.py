"""Picks tool calls out of a reply as it is written, in any `ToolFormat`."""

import json
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import cache
from typing import Any

from orchestrator.text.scanner import Scanner
from orchestrator.text.schemas import property_types
from orchestrator.text.tool_arguments import (
    Cursor,
    JsonNesting,
    Steps,
    read_json,
    read_quoted,
    read_tagged,
)
from orchestrator.text.tool_formats import (
    Maybe,
    Parts,
    QuotedArguments,
    Slot,
    TaggedArguments,
    Tool,
    ToolFormat,
    is_marker,
    texts_of,
)

_ARGUMENT_KEYS = ("arguments", "parameters")
_PUNCTUATION = "[],;"  # may stand around and between calls that are JSON objects


@dataclass
class CallDelta:
    index: int
    name: str | None  # only in a call's first delta
    arguments: list[str] = field(default_factory=list)


class ToolCallParser:
    """Whatever turns out not to be a call of a known tool stays content, markers included."""

    def __init__(
        self,
        format: ToolFormat,
        tools: Iterable[Tool],
        parallel: bool,
        is_quoted: Callable[[str, int], bool] = lambda marker, chars_after: False,
    ) -> None:
        """`is_quoted` says whether a marker was spelled in ordinary tokens, and so is only text."""
        self.calls = 0
        self._format = format
        self._schemas = schemas = {tool.name: tool.parameters for tool in tools}
        self._types = cache(lambda name: property_types(schemas[name]))
        self._parallel = parallel
        self._is_quoted = is_quoted
        self._markers = Scanner(*format.markers)
        self._cursor = Cursor()
        self._after_call = False  # whether only whitespace and punctuation have followed a call
        self._name = ""
        self._content: list[str] = []
        self._deltas: list[CallDelta] = []
        self._steps = self._read_reply()

    def feed(self, text: str, is_last: bool) -> tuple[str, list[CallDelta]]:
        """Returns the new content, and the new parts of calls."""
        for end, char in enumerate(text, 1):
            before, marker, _ = self._markers.feed(char)
            self._advance(before)
            if marker:
                self._advance(marker if self._is_quoted(marker, len(text) - end) else [marker])
        if is_last:
            self._advance([*self._markers.flush(), ""])
        content, deltas = "".join(self._content), self._deltas
        self._content, self._deltas = [], []
        return content, deltas if self._parallel else [d for d in deltas if d.index == 0]

    def _advance(self, items: Iterable[str]) -> None:
        for self._cursor.item in items:
            next(self._steps, None)

    def _read_reply(self) -> Steps[None]:
        cursor = self._cursor
        if self._format.optional_opener:
            yield from self._read_calls()
        while cursor.item:
            if cursor.item == self._format.opener:
                yield from self._read_calls()
                continue
            cursor.held.append(cursor.item)
            if not cursor.item.isspace():
                self._release()
            yield
        if not self._after_call:
            self._release()

    def _read_calls(self) -> Steps[None]:
        cursor, format = self._cursor, self._format
        while item := cursor.item:
            if item == format.opener:
                self._after_call = False
                yield from cursor.hold()
            elif item == format.closer and self._after_call:
                cursor.held.clear()
                yield
                return
            elif item.isspace() or (format.call_key and item in _PUNCTUATION):
                if item != "]" or not self._after_call:
                    cursor.held.append(item)
                yield
            elif not (yield from self._read_object() if format.call_key else self._read_call()):
                self._release()
                return

    def _read_call(self) -> Steps[bool]:
        cursor, format, syntax = self._cursor, self._format, self._format.arguments
        if not (yield from self._read_parts(format.head)):
            return False
        yield from cursor.hold_spaces()
        if isinstance(syntax, TaggedArguments):
            enders = (*filter(is_marker, texts_of(format.tail)), format.closer)
            if cursor.item not in (syntax.key_opener, *enders):
                return False
            types_of = self._types(self._name)
            arguments = read_tagged(cursor, self._add_arguments, syntax, enders, types_of)
        elif cursor.item != "{":
            return False
        elif isinstance(syntax, QuotedArguments):
            arguments = read_quoted(cursor, self._add_arguments, syntax)
        else:
            arguments = read_json(cursor, self._add_arguments, JsonNesting())
        self._announce(self._name)
        is_whole = yield from arguments
        if not is_whole and "".join(cursor.held).strip():
            return False
        if (yield from self._read_parts(format.tail)):
            cursor.held.clear()
        return not "".join(cursor.held).strip()

    def _read_parts(self, parts: Parts) -> Steps[bool]:
        cursor = self._cursor
        for part in parts:
            yield from cursor.hold_spaces()
            if isinstance(part, Maybe):
                if cursor.item == part.parts[0] and not (yield from self._read_parts(part.parts)):
                    return False
            elif isinstance(part, Slot):
                start = len(cursor.held)
                while cursor.item.isalnum() or cursor.item in ("_", "-", "."):
                    yield from cursor.hold()
                if part is Slot.NAME:
                    self._name = "".join(cursor.held[start:])
                    if self._name not in self._schemas:
                        return False
            else:
                for item in [part] if is_marker(part) else part.strip():
                    if cursor.item != item:
                        return False
                    yield from cursor.hold()
        return True

    def _read_object(self) -> Steps[bool]:
        """Reads a call that is one JSON object."""
        cursor, nesting, held = self._cursor, JsonNesting(), self._cursor.held
        start = len(held)
        if cursor.item != "{" or not (yield from read_json(cursor, held.append, nesting, 2)):
            return False
        # In the usual order the name is known by now, so the arguments can be streamed.
        head = _parsed("".join(held[start:]) + "}}") if nesting.depth else {}
        if self._names_a_tool(head) and list(head)[-1] in _ARGUMENT_KEYS:
            self._announce(head["name"])
            self._add_arguments("{")
            if (yield from read_json(cursor, self._add_arguments, nesting, 1)):
                yield from read_json(cursor, held.append, nesting)
            rest = "".join(held)
            if is_sound := not rest.strip() or bool(_parsed('{"arguments": {}' + rest)):
                held.clear()
            return is_sound
        if nesting.depth:
            yield from read_json(cursor, held.append, nesting)
        whole = _parsed("".join(held[start:]))
        if not self._names_a_tool(whole):
            return False
        arguments: Any = next((whole[key] for key in _ARGUMENT_KEYS if whole.get(key)), {})
        text = arguments if isinstance(arguments, str) else json.dumps(arguments)
        self._announce(whole["name"])
        # An escape in the model's JSON can spell half a surrogate pair, which UTF-8 cannot.
        self._add_arguments(text.encode(errors="replace").decode())
        return True

    def _names_a_tool(self, call: dict[str, Any]) -> bool:
        return isinstance(call.get("name"), str) and call["name"] in self._schemas

    def _announce(self, name: str) -> None:
        self._deltas.append(CallDelta(self.calls, name))
        self.calls += 1
        self._after_call = True
        self._cursor.held.clear()

    def _add_arguments(self, text: str) -> None:
        if not self._deltas:
            self._deltas.append(CallDelta(self.calls - 1, None))
        self._deltas[-1].arguments.append(text)

    def _release(self) -> None:
        self._content += self._cursor.held
        self._cursor.held.clear()
        self._after_call = False


def _parsed(text: str) -> dict[str, Any]:
    """Returns an empty object for what is not JSON."""
    try:
        return dict(json.loads(text))
    except (ValueError, RecursionError):
        return {}
