"""Picks tool calls out of a reply as it is written."""

import json
from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Any

from orchestrator.text.scanner import Scanner
from orchestrator.text.tool_formats import ToolFormat

_ARGUMENT_KEYS = ("arguments", "parameters")
_PUNCTUATION = "[],;"  # may stand around and between calls


@dataclass
class CallDelta:
    index: int
    name: str | None  # only in a call's first delta
    arguments: list[str] = field(default_factory=list)


@dataclass
class _Object:
    """A JSON object that is being read, and may be a call."""

    chars: list[str] = field(default_factory=list)
    depth: int = 0
    in_string: bool = False
    escaped: bool = False
    nested: bool = False  # whether a nested value has begun yet
    announced: bool = False
    arguments_depth: int | None = None  # set while its arguments are being passed on

    def push(self, char: str) -> None:
        self.chars.append(char)
        if self.escaped:
            self.escaped = False
        elif char == '"':
            self.in_string = not self.in_string
        elif self.in_string:
            self.escaped = char == "\\"
        elif char in "{[":
            self.depth += 1
        elif char in "}]":
            self.depth -= 1

    def parse(self, ending: str = "") -> dict[str, Any]:
        """Parses the characters so far and `ending`. The result is empty if that is not JSON."""
        try:
            return dict(json.loads("".join(self.chars) + ending))
        except (ValueError, RecursionError):
            return {}


class ToolCallParser:
    """Whatever turns out not to be a call of a known tool stays content, markers included.

    It reads a character at a time, so the result cannot depend on how the text was split.
    """

    def __init__(self, format: ToolFormat, names: Collection[str], parallel: bool) -> None:
        self.calls = 0
        self._format = format
        self._names = names
        self._parallel = parallel
        self._markers = Scanner(*format.markers)
        self._object: _Object | None = None
        self._expecting = not format.needs_opener  # whether a `{` would begin a call
        self._after_call = False
        self._held: list[str] = []  # dropped if a call comes next, and content otherwise
        self._name: list[str] = []  # in a format that puts it before the arguments marker
        self._content: list[str] = []
        self._deltas: list[CallDelta] = []

    def feed(self, text: str, is_last: bool) -> tuple[str, list[CallDelta]]:
        """Returns the new content, and the new parts of calls."""
        for char in text:
            if self._object:
                self._read_object(self._object, char)
                continue
            before, marker, _ = self._markers.feed(char)
            for released in before:
                self._read_outside(released)
            if marker:
                self._read_marker(marker)
        if is_last:
            self._flush()
        content, deltas = "".join(self._content), self._deltas
        self._content, self._deltas = [], []
        return content, deltas if self._parallel else [d for d in deltas if d.index == 0]

    def _flush(self) -> None:
        for char in self._markers.flush():
            self._read_outside(char)
        if self._object and not self._object.announced:
            self._give_up("".join(self._object.chars))
        elif not self._after_call:
            self._give_up("")

    def _read_marker(self, marker: str) -> None:
        if marker == self._format.opener:
            self._expecting, self._after_call = True, False
            self._held.append(marker)
            self._name.clear()
        elif marker == self._format.closer and self._after_call:
            self._expecting = False
            self._held.clear()
        elif marker == self._format.arguments_marker and "".join(self._name) in self._names:
            self._held.append(marker)
        else:
            self._give_up(marker)

    def _read_outside(self, char: str) -> None:
        if char.isspace() or (self._expecting and char in _PUNCTUATION):
            if char.isspace() or not self._after_call:
                self._held.append(char)
        elif self._expecting and char == "{":
            self._begin_object()
        elif self._expecting and self._format.arguments_marker and not self._after_call:
            self._held.append(char)
            self._name.append(char)
            if not (char.isalnum() or char in "_-."):
                self._give_up("")
        else:
            self._give_up(char)

    def _begin_object(self) -> None:
        name = "".join(self._name)
        if name and name not in self._names:
            self._give_up("{")
            return
        self._object = _Object()
        if name:
            self._announce(name)
            self._object.announced, self._object.arguments_depth = True, 1
        self._read_object(self._object, "{")

    def _read_object(self, call: _Object, char: str) -> None:
        call.push(char)
        if call.depth == 2 and not call.nested and not call.announced:
            call.nested = True
            # In the usual order the name is known by now, so the arguments can be streamed.
            head = call.parse("}}")
            if self._names_a_tool(head) and list(head)[-1] in _ARGUMENT_KEYS:
                self._announce(head["name"])
                call.announced, call.arguments_depth = True, 2
        if call.arguments_depth:
            self._add_arguments(char)
            if call.depth < call.arguments_depth:
                call.arguments_depth = None
        if call.depth == 0:
            self._object = None
            if not call.announced:
                self._read_whole(call)

    def _read_whole(self, call: _Object) -> None:
        whole = call.parse()
        if not self._names_a_tool(whole):
            self._give_up("".join(call.chars))
            return
        arguments: Any = next((whole[key] for key in _ARGUMENT_KEYS if whole.get(key)), {})
        text = arguments if isinstance(arguments, str) else json.dumps(arguments)
        self._announce(whole["name"])
        # An escape in the model's JSON can spell half a surrogate pair, which UTF-8 cannot.
        self._add_arguments(text.encode(errors="replace").decode())

    def _names_a_tool(self, call: dict[str, Any]) -> bool:
        return isinstance(call.get("name"), str) and call["name"] in self._names

    def _announce(self, name: str) -> None:
        self._deltas.append(CallDelta(self.calls, name))
        self.calls += 1
        self._after_call = True
        self._held.clear()
        self._name.clear()

    def _add_arguments(self, text: str) -> None:
        if not self._deltas:
            self._deltas.append(CallDelta(self.calls - 1, None))
        self._deltas[-1].arguments.append(text)

    def _give_up(self, text: str) -> None:
        self._content += [*self._held, text]
        self._held.clear()
        self._name.clear()
        self._expecting = self._after_call = False
