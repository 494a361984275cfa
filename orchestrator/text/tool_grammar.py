"""Writes the Lark grammar that holds a model to well-formed calls in its own format."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from orchestrator.text import harmony
from orchestrator.text.reasoning import ThinkingTags
from orchestrator.text.tool_formats import HARMONY, Tool, ToolFormat

_NO_PARAMETERS = {"properties": {}, "additionalProperties": False}
# Chat templates write JSON this way. Free whitespace would let a small model pad for ever.
_LAYOUT = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_ANY_TEXT = r"TEXT: /(.|\n)*/"
_AFTER_THOUGHT = r"\n{0,2}"


class ToolGrammar:
    def __init__(
        self,
        format: ToolFormat,
        tools: Sequence[Tool],
        parallel: bool,
        ids: Mapping[str, int],
        thinking: ThinkingTags | None = None,
    ) -> None:
        """`ids` has the tokenizer's added tokens, which a grammar cannot spell as text.

        With `thinking`, the reply may open with one free block between those tags.
        """
        self._format = format
        self._tools = tools
        self._parallel = parallel
        self._ids = ids
        self._thinking = thinking
        self._markers = (*format.markers, *(thinking or ()))

    def calls_only(self) -> str:
        return self._grammar("reply: calls")

    def calls_or_json(self, schema: str) -> str:
        return self._grammar("reply: calls | answer", f"answer: %json {schema}")

    def calls_or_text(self) -> str:
        format = self._format
        if not format.needs_opener:
            return self._grammar("reply: calls | TEXT", r"TEXT: /[^{\s](.|\n)*/")
        if format.opener in self._ids:
            return self._grammar("reply: TEXT | TEXT calls", _ANY_TEXT)
        return self._grammar(
            f"reply: TEXT | opened {self._spell(format.opening[1:])} call_list",
            f"opened[lazy]: TEXT {json.dumps(format.opener)}",
            _ANY_TEXT,
        )

    def _start_rules(self) -> list[str]:
        if not self._thinking:
            return ["start: reply"]
        opener, closer = (self._spell([tag]) for tag in self._thinking)
        return [
            f"start: ({opener} THOUGHT {closer} /{_AFTER_THOUGHT}/)? reply",
            r"THOUGHT: /(.|\n)*/",
        ]

    def _grammar(self, *reply_rules: str) -> str:
        format = self._format
        more = f"({self._spell(format.separator)} call)*" if self._parallel else ""
        rules = [
            *self._start_rules(),
            *reply_rules,
            f"calls: {self._spell(format.opening)} call_list",
            f"call_list: call {more} {self._spell(format.closing)}",
            "call: " + " | ".join(f"call_{index}" for index in range(len(self._tools))),
        ]
        for index, tool in enumerate(self._tools):
            rules.append(f"call_{index}: {self._call(tool.name, f'arguments_{index}')}")
            rules.append(f"arguments_{index}: %json {_arguments_schema(tool, _LAYOUT)}")
        return "\n".join(rules)

    def _call(self, name: str, arguments_rule: str) -> str:
        if marker := self._format.arguments_marker:
            return f"{json.dumps(name)} {self._spell([marker])} {arguments_rule}"
        head = f'{{"name": "{name}", "{self._format.arguments_key}": '
        return f'{json.dumps(head)} {arguments_rule} "}}"'

    def _spell(self, parts: Sequence[str]) -> str:
        return " ".join(
            f"<[{self._ids[part]}]>"
            if part in self._markers and part in self._ids
            else json.dumps(part)
            for part in parts
        )


class HarmonyGrammar(ToolGrammar):
    """Constrains a reply from its first header on. The reasoning is free, and a call ends it.

    Where a call or an answer is forced, only one message may come first, so that a model that
    would rather do something else cannot put it off for ever.
    """

    def __init__(self, tools: Sequence[Tool], ids: Mapping[str, int]) -> None:
        super().__init__(HARMONY, tools, False, ids)
        self._markers = harmony.MARKERS

    def calls_only(self) -> str:
        return self._grammar("start: thought? call")

    def calls_or_json(self, schema: str) -> str:
        return self._grammar("start: thought? (call | final answer)", f"answer: %json {schema}")

    def calls_or_text(self) -> str:
        return self._grammar("start: (thought | preamble)* (call | final TEXT)")

    def text_only(self) -> str:
        return self._grammar("start: thought? final TEXT")

    def answer_in(self, format: dict[str, Any]) -> str:
        """Returns a structural tag whose final message follows `format`, a part of any kind."""
        before = {"type": "grammar", "grammar": self._grammar("start: thought? final")}
        return _in_sequence(before, format)

    def _grammar(self, *start_rules: str) -> str:
        channel, message = self._spell([harmony.CHANNEL]), self._spell([harmony.MESSAGE])
        next_header = self._spell([harmony.END, harmony.START, "assistant"])
        rules = [
            *start_rules,
            f'thought: {channel} "analysis" {message} TEXT {next_header}',
            f'preamble: {channel} "commentary" {message} TEXT {next_header}',
            f'final: {channel} "final" body',
            f'body: (" "? {self._spell([harmony.CONSTRAIN])} "json" | " json")? {message}',
            f'channel: {channel} ("commentary" | "analysis")',
            _ANY_TEXT,
        ]
        calls = []
        for index, tool in enumerate(self._tools):
            to = f'" to=functions." {json.dumps(tool.name)}'
            calls.append(f"(channel {to} | {to} channel) body arguments_{index}")
            # The model writes its arguments with no spaces.
            schema = _arguments_schema(tool, {"whitespace_flexible": False})
            rules.append(f"arguments_{index}: %json {schema}")
        if calls:
            rules.append(f"call: {' | '.join(calls)}")
        return "\n".join(rules)


def answer_after_thinking(tags: ThinkingTags, format: dict[str, Any]) -> str:
    """Returns a structural tag in which one thinking block may come before the part `format`."""
    block = {"type": "tag", "begin": tags.opener, "content": {"type": "any_text"}}
    gap = {"type": "regex", "pattern": _AFTER_THOUGHT}
    thought = {"type": "sequence", "elements": [block | {"end": tags.closer}, gap]}
    nothing = {"type": "const_string", "value": ""}
    return _in_sequence({"type": "or", "elements": [thought, nothing]}, format)


def _in_sequence(*parts: dict[str, Any]) -> str:
    whole = {"type": "sequence", "elements": parts}
    return json.dumps({"type": "structural_tag", "format": whole}, ensure_ascii=False)


def _arguments_schema(tool: Tool, layout: dict[str, Any]) -> str:
    options = layout | {"lenient": not tool.strict}
    schema = {**(tool.parameters or _NO_PARAMETERS), "type": "object", "x-guidance": options}
    return json.dumps(schema)
