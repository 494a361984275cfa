"""Reads a call's arguments in each syntax, and passes them on as JSON while they are written.

Arguments that are cut short or malformed are left unclosed, so that they cannot pass for whole.
"""

import json
from collections.abc import Callable, Collection, Generator
from dataclasses import dataclass
from typing import TypeVar

import msgspec

from orchestrator.text.schemas import TYPES, type_of
from orchestrator.text.tool_formats import QuotedArguments, TaggedArguments

_Result = TypeVar("_Result")
# A reader looks at `Cursor.item`, and yields to move past it. It never goes back, so its time is
# linear, and its result cannot depend on how the text was split.
Steps = Generator[None, None, _Result]
Emit = Callable[[str], None]

PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}
_FIRST_CHARS = {"null": "nN", "boolean": "tfTF", "array": "[", "object": "{"}
_FIRST_CHARS |= dict.fromkeys(("integer", "number"), "-0123456789")
_LONGEST_WORD = len("false")
_NOT_TEXT = TYPES - {"string"}


class Cursor:
    def __init__(self) -> None:
        self.item = ""  # a marker, any other character, or nothing at the end of the reply
        self.held: list[str] = []  # dropped if it turns out to frame a call, and content otherwise

    @property
    def at_marker(self) -> bool:
        return len(self.item) > 1

    def hold(self) -> Steps[None]:
        self.held.append(self.item)
        yield

    def hold_spaces(self) -> Steps[None]:
        while self.item.isspace():
            yield from self.hold()


@dataclass
class JsonNesting:
    depth: int = 0
    in_string: bool = False
    escaped: bool = False

    def push(self, item: str) -> None:
        for char in item:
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


def read_json(
    cursor: Cursor, emit: Emit, nesting: JsonNesting, until_depth: int = 0
) -> Steps[bool]:
    """Reads until a bracket brings the depth to `until_depth`, and returns whether one did."""
    while cursor.item and (nesting.in_string or not cursor.at_marker):
        before = nesting.depth
        nesting.push(cursor.item)
        emit(cursor.item)
        yield
        if nesting.depth != before and nesting.depth in (until_depth, 0):
            return True
    return False


def read_tagged(
    cursor: Cursor,
    emit: Emit,
    tags: TaggedArguments,
    enders: Collection[str | None],
    types_of: Callable[[str], frozenset[str]],
) -> Steps[bool]:
    """Reads up to one of `enders`, and returns whether it got there."""
    emit("{")
    comma = ""
    while cursor.item == tags.key_opener:
        cursor.held.clear()
        yield from cursor.hold()
        key_closers = (tags.key_closer, tags.json_key_closer)
        while cursor.item not in key_closers:
            if not cursor.item or cursor.at_marker:
                return False
            yield from cursor.hold()
        key = "".join(cursor.held[1:])
        if tags.json_key_closer:
            types = frozenset(["string"]) if cursor.item == tags.key_closer else _NOT_TEXT
        else:
            types = types_of(key)
        yield from cursor.hold()
        for marker in filter(str.strip, tags.value_opening):
            yield from cursor.hold_spaces()
            if cursor.item != marker:
                return False
            yield
        cursor.held.clear()
        emit(f"{comma}{_quoted(key)}: ")
        comma = ", "
        if not (yield from _read_bare_value(cursor, emit, tags, types)):
            return False
        yield from cursor.hold_spaces()
    if is_whole := cursor.item in enders:
        emit("}")
    return is_whole


def _read_bare_value(
    cursor: Cursor, emit: Emit, tags: TaggedArguments, types: frozenset[str]
) -> Steps[bool]:
    """Holds a value back only while it may be something other than a string."""
    if cursor.item and cursor.item == tags.padding:
        yield
    may_be_text = "string" in types
    first_chars = "".join(_FIRST_CHARS.get(each, "") for each in types)
    nesting = JsonNesting()
    items: list[str] = []
    while cursor.item:
        if cursor.item == tags.value_closer and not (nesting.depth and nesting.in_string):
            break
        if not may_be_text:
            nesting.push(cursor.item)
        elif items and (
            items[0] not in first_chars or (items[0].isalpha() and len(items) > _LONGEST_WORD + 1)
        ):
            return (yield from _read_text(cursor, emit, tags.value_closer, tags.padding, items))
        items.append(cursor.item)
        yield
    text = "".join(items)
    if not cursor.item:
        emit(_quoted(text)[:-1] if may_be_text else text)
        return False
    emit(_typed(text.removesuffix(tags.padding), types, tags.python_words))
    yield
    return True


def _read_text(
    cursor: Cursor, emit: Emit, closer: str, padding: str = "", begun: Collection[str] = ()
) -> Steps[bool]:
    """Passes on a JSON string of the text up to `closer`, less any `padding` just before that."""
    text = "".join(begun)
    late = padding if text.endswith(padding) else ""
    emit(_quoted(text.removesuffix(late))[:-1])
    while cursor.item and cursor.item != closer:
        text, late = (late, padding) if cursor.item == padding else (late + cursor.item, "")
        emit(_quoted(text)[1:-1])
        yield
    if not cursor.item:
        emit(_quoted(late)[1:-1])
        return False
    emit('"')
    yield
    return True


def read_quoted(cursor: Cursor, emit: Emit, syntax: QuotedArguments) -> Steps[bool]:
    """Reads from the opening brace, and returns whether its match came."""
    closers: list[str] = []
    is_key = False
    while item := cursor.item:
        if item == syntax.quote:
            yield
            if not (yield from _read_text(cursor, emit, syntax.quote)):
                break
        elif cursor.at_marker:
            break
        elif item in "{[":
            closers.append("}" if item == "{" else "]")
            is_key = item == "{"
            emit(item)
            yield
        elif item in "}]":
            emit(item)
            yield
            if closers.pop() != item or not closers:
                return not closers
        elif item in ",:":
            is_key = item == "," and closers[-1] == "}"
            emit(f"{item} ")
            yield
        elif item.isspace():
            yield
        else:
            chars, ends = [], ":}" if is_key else ",}]"
            while cursor.item and not cursor.at_marker and cursor.item not in ends:
                chars.append(cursor.item)
                yield
            word = "".join(chars).rstrip()
            emit(_quoted(word) if is_key else _typed(word, _NOT_TEXT))
    return False


def _typed(text: str, types: frozenset[str], python_words: bool = True) -> str:
    """Returns bare text as JSON. It is a string if it is no value that the schema could want."""
    spelled = text if "string" in types else text.strip()
    if python_words or "string" not in types:
        spelled = PYTHON_WORDS.get(spelled, spelled)
    try:
        found = type_of(msgspec.json.decode(spelled))
    except (ValueError, RecursionError):
        return _quoted(text)
    if "string" not in types:
        return spelled
    is_wanted = found in types or (found == "integer" and "number" in types)
    return spelled if is_wanted and found != "string" and text == text.strip() else _quoted(text)


_quoted = json.JSONEncoder(ensure_ascii=False).encode
