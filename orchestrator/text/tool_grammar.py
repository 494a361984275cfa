"""Writes the Lark grammar that holds a model to well-formed calls in its own format."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from orchestrator.text.tool_formats import Tool, ToolFormat

_NO_PARAMETERS = {"properties": {}, "additionalProperties": False}
# The layout that chat templates use. Free whitespace would let a small model pad for ever.
_LAYOUT = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}


class ToolGrammar:
    def __init__(
        self, format: ToolFormat, tools: Sequence[Tool], parallel: bool, ids: Mapping[str, int]
    ) -> None:
        """`ids` has the tokenizer's added tokens, which a grammar cannot spell as text."""
        self._format = format
        self._tools = tools
        self._parallel = parallel
        self._ids = ids

    def calls_only(self) -> str:
        return self._grammar("start: calls")

    def calls_or_json(self, schema: str) -> str:
        return self._grammar("start: calls | answer", f"answer: %json {schema}")

    def calls_or_text(self) -> str:
        format = self._format
        if not format.needs_opener:
            return self._grammar("start: calls | TEXT", r"TEXT: /[^{\s](.|\n)*/")
        any_text = r"TEXT: /(.|\n)*/"
        if format.opener in self._ids:
            return self._grammar("start: TEXT | TEXT calls", any_text)
        return self._grammar(
            f"start: TEXT | opened {self._spell(format.opening[1:])} call_list",
            f"opened[lazy]: TEXT {json.dumps(format.opener)}",
            any_text,
        )

    def _grammar(self, *start_rules: str) -> str:
        format = self._format
        more = f"({self._spell(format.separator)} call)*" if self._parallel else ""
        rules = [
            *start_rules,
            f"calls: {self._spell(format.opening)} call_list",
            f"call_list: call {more} {self._spell(format.closing)}",
            "call: " + " | ".join(f"call_{index}" for index in range(len(self._tools))),
        ]
        for index, tool in enumerate(self._tools):
            rules.append(f"call_{index}: {self._call(tool.name, f'arguments_{index}')}")
            rules.append(f"arguments_{index}: %json {json.dumps(_arguments_schema(tool))}")
        return "\n".join(rules)

    def _call(self, name: str, arguments_rule: str) -> str:
        if marker := self._format.arguments_marker:
            return f"{json.dumps(name)} {self._spell([marker])} {arguments_rule}"
        head = f'{{"name": "{name}", "{self._format.arguments_key}": '
        return f'{json.dumps(head)} {arguments_rule} "}}"'

    def _spell(self, parts: Sequence[str]) -> str:
        return " ".join(
            f"<[{self._ids[part]}]>"
            if part in self._format.markers and part in self._ids
            else json.dumps(part)
            for part in parts
        )


def _arguments_schema(tool: Tool) -> dict[str, Any]:
    options = _LAYOUT | {"lenient": not tool.strict}
    return {**(tool.parameters or _NO_PARAMETERS), "type": "object", "x-guidance": options}
