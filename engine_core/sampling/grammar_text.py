"""Readies JSON schemas and EBNF for llguidance, whether given alone or inside another grammar."""

import contextlib
import json
import re
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from llguidance.gbnf_to_lark import gbnf_to_lark, is_lark_syntax

from engine_core.sampling import lenient_schemas

# Unlike the rest of llguidance, its GBNF converter is Python, and competes for the GIL.
_MAX_GBNF_LENGTH = 2**16
_JSON_WHITESPACE = r"[ \t\n]{1,32}"
# Lark's strings, comments and patterns are matched so that a `%json` inside one is passed over.
_LARK_PIECE = re.compile(r""""(?:\\.|[^"\\\n])*+"?|(?:#|//).*|/(?:\\.|[^/\\\n])*+/?|(%json\s*)""")

_Edit = Callable[[lenient_schemas.Schema], None]


def bounded_schema(schema: Any) -> str:
    """Returns the schema as JSON, with a bound on each run of whitespace in what it matches."""
    if schema is True:
        schema = {}
    if not isinstance(schema, dict) or not isinstance(schema.get("x-guidance", {}), dict):
        raise ValueError("a JSON schema must be an object, as must its x-guidance")
    options = schema.get("x-guidance", {})
    if options.get("whitespace_flexible", True):
        options = {"whitespace_pattern": _JSON_WHITESPACE, **options}
    return json.dumps({**schema, "x-guidance": options})


def ebnf_to_lark(text: str) -> str:
    if is_lark_syntax(text):
        return text
    if len(text) > _MAX_GBNF_LENGTH:
        raise ValueError(f"a GBNF grammar can have at most {_MAX_GBNF_LENGTH:,} characters")
    try:
        return gbnf_to_lark(text)
    except Exception as error:  # The converter raises plain `Exception`.
        raise ValueError(str(error)) from error


def loosened_forms(field: str, text: str) -> Iterator[str]:
    """Yields the grammar to compile, then ever looser ones while it has lenient schemas."""
    yield (text := _edited(field, text, lenient_schemas.narrow_bounds))
    steps = range(lenient_schemas.LAST_STEP + 1)
    yield from _distinct(field, text, [partial(lenient_schemas.loosen, step=n) for n in steps])


def outlines(field: str, text: str) -> Iterator[str]:
    """Yields ever cheaper forms of a grammar that has lenient schemas."""
    depths = (lenient_schemas.OUTLINE_DEPTH, 0)
    return _distinct(field, text, [partial(lenient_schemas.keep_outline, depth=n) for n in depths])


def _distinct(field: str, text: str, edits: list[_Edit]) -> Iterator[str]:
    seen = {text}
    for edit in edits:
        if (edited := _edited(field, text, edit)) not in seen:
            seen.add(edited)
            yield edited


def _edited(field: str, text: str, edit: _Edit) -> str:
    """Returns the grammar with each schema edited. What is malformed is left to the compiler."""
    with contextlib.suppress(ValueError, RecursionError):
        if field == "ebnf":
            return _edited_lark(text, edit)
        if field != "regex":
            value = json.loads(text)
            before = json.dumps(value)
            _edit_within({field: value}, edit)
            return text if json.dumps(value) == before else _compact(value)
    return text


def _edit_within(part: Any, edit: _Edit) -> None:
    for key, value in part.items() if isinstance(part, dict) else enumerate(part):
        if key in ("json_schema", "schema") and isinstance(value, dict):
            edit(value)
        elif key == "grammar" and isinstance(value, str):
            part[key] = _edited_lark(value, edit)
        elif isinstance(value, dict | list):
            _edit_within(value, edit)


def _edited_lark(text: str, edit: _Edit) -> str:
    if "%json" not in text or not is_lark_syntax(text):
        return text
    pieces, position = [], 0
    while piece := _LARK_PIECE.search(text, position):
        pieces.append(text[position : piece.end()])
        position = piece.end()
        if piece[1]:
            _, position = json.JSONDecoder().raw_decode(text, position)
            pieces.append(_edited("json_schema", text[piece.end() : position], edit))
    return "".join(pieces) + text[position:]


def _compact(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, separators=(",", ":"))
