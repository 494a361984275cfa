"""Readies JSON schemas and EBNF for llguidance, whether given alone or inside a structural tag."""

import json
from typing import Any

from llguidance.gbnf_to_lark import gbnf_to_lark, is_lark_syntax

# Unlike the rest of llguidance, its GBNF converter is Python, and competes for the GIL.
_MAX_GBNF_LENGTH = 2**16
_JSON_WHITESPACE = r"[ \t\n]{1,32}"


def bounded_schema(schema: Any) -> str:
    """The schema as JSON, with a bound on each run of whitespace in what it matches."""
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
    except Exception as error:  # the converter raises plain `Exception`
        raise ValueError(str(error)) from error
