"""Writes the Lark grammar that holds a model to well-formed calls in its own format."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from orchestrator.text import harmony
from orchestrator.text.argument_grammar import (
    SPACED,
    SPACED_OR_NOT,
    QuotedRules,
    Rules,
    TaggedRules,
    json_arguments,
)
from orchestrator.text.lark import Speller, literal
from orchestrator.text.reasoning import ThinkingTags
from orchestrator.text.tool_formats import (
    HARMONY,
    Maybe,
    Parts,
    QuotedArguments,
    Slot,
    TaggedArguments,
    Tool,
    ToolFormat,
)

_ANY_TEXT = r"TEXT: /(.|\n)*/"
_BEFORE_THOUGHT = r"\n?"
_AFTER_THOUGHT = r"\n{0,2}"
# Templates put blank lines before calls, and so models do.
_BEFORE_CALLS = r"/\n{1,4}/?"


class ToolGrammar:
    def __init__(
        self,
        format: ToolFormat,
        tools: Sequence[Tool],
        parallel: bool,
        ids: Mapping[str, int],
        thinking: ThinkingTags | None = None,
    ) -> None:
        """`ids` has the control tokens of the markers, which a grammar cannot spell as text.

        With `thinking`, the reply may open with one free block between those tags.
        """
        self._format = format
        self._tools = tools
        self._parallel = parallel
        self._thinking = thinking
        self._speller = Speller(ids)
        self._spell = self._speller.spell

    def calls_only(self) -> str:
        return self._grammar(f"reply: {_BEFORE_CALLS} calls")

    def calls_or_json(self, schema: str) -> str:
        return self._grammar(f"reply: {_BEFORE_CALLS} calls | answer", f"answer: %json {schema}")

    def calls_or_text(self) -> str:
        format = self._format
        if format.optional_opener:
            return self._grammar("reply: calls | TEXT", r"TEXT: /[^{\s](.|\n)*/")
        reply = f"reply: TEXT | opened {self._spell(format.opening[1:])} call_list"
        if self._speller.has_token(format.opener):
            before, rest = self._speller.up_to("TEXT", format.opener)
            return self._grammar(reply, f"opened: BEFORE {rest}", f"BEFORE: {before}", _ANY_TEXT)
        return self._grammar(reply, f"opened[lazy]: TEXT {literal(format.opener)}", _ANY_TEXT)

    def _start_rules(self) -> list[str]:
        if not self._thinking:
            return ["start: reply"]
        opener, closer = (self._spell((tag,)) for tag in self._thinking)
        return [
            f"start: (/{_BEFORE_THOUGHT}/ {opener} THOUGHT {closer} /{_AFTER_THOUGHT}/)? reply",
            r"THOUGHT: /(.|\n)*/",
        ]

    def _grammar(self, *reply_rules: str) -> str:
        format, rules = self._format, Rules()
        more = f"({self._spell(format.separator)} call)*" if self._parallel else ""
        rules.add(f"{self._spell(format.opening)} call_list", "calls")
        rules.add(f"call {more} {self._spell(format.closing)}", "call_list")
        rules.add(" | ".join(self._call(rules, tool) for tool in self._tools), "call")
        return "\n".join([*self._start_rules(), *reply_rules, *rules.lines])

    def _call(self, rules: Rules, tool: Tool) -> str:
        format, syntax = self._format, self._format.arguments
        if isinstance(syntax, TaggedArguments):
            arguments = TaggedRules(rules, self._speller, tool, syntax).write()
        elif isinstance(syntax, QuotedArguments):
            arguments = QuotedRules(rules, self._speller, tool, syntax).write()
        else:
            arguments = json_arguments(rules, tool, SPACED)
        head, tail = format.head, format.tail
        if format.call_key:
            own_id: Parts = (Maybe((', "id": "', Slot.SHORT_ID, '"')),)
            head = (f'{{"name": "{tool.name}", "{format.call_key}": ',)
            tail = (*(own_id if format.ids == "short" else ()), "}")
        return rules.add(f"{self._spell(head, tool.name)} {arguments} {self._spell(tail)}")


class HarmonyGrammar(ToolGrammar):
    """Constrains a reply from its first header on. The reasoning is free, and a call ends it.

    Where a call or an answer is forced, only one message may come first, so that a model that
    would rather do something else cannot put it off for ever.
    """

    def __init__(self, tools: Sequence[Tool], ids: Mapping[str, int]) -> None:
        super().__init__(HARMONY, tools, False, ids)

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
        channel, message = self._spell((harmony.CHANNEL,)), self._spell((harmony.MESSAGE,))
        next_header = self._spell((harmony.END, harmony.START, "assistant"))
        rules = [
            *start_rules,
            f'thought: {channel} "analysis" {message} TEXT {next_header}',
            f'preamble: {channel} "commentary" {message} TEXT {next_header}',
            f'final: {channel} "final" body',
            f'body: (" "? {self._spell((harmony.CONSTRAIN,))} "json" | " json")? {message}',
            f'channel: {channel} ("commentary" | "analysis")',
            _ANY_TEXT,
        ]
        calls, own = [], Rules()
        for tool in self._tools:
            to = f'" to=functions." {literal(tool.name)}'
            # The model writes its arguments with no spaces, and its template with them.
            arguments = json_arguments(own, tool, SPACED_OR_NOT)
            calls.append(f"(channel {to} | {to} channel) body {arguments}")
        if calls:
            own.add(" | ".join(calls), "call")
        return "\n".join([*rules, *own.lines])


def answer_after_thinking(tags: ThinkingTags, format: dict[str, Any]) -> str:
    """Returns a structural tag in which one thinking block may come before the part `format`."""
    block = {"type": "tag", "begin": tags.opener, "content": {"type": "any_text"}}
    gap = {"type": "regex", "pattern": _AFTER_THOUGHT}
    lead = {"type": "regex", "pattern": _BEFORE_THOUGHT}
    thought = {"type": "sequence", "elements": [lead, block | {"end": tags.closer}, gap]}
    nothing = {"type": "const_string", "value": ""}
    return _in_sequence({"type": "or", "elements": [thought, nothing]}, format)


def _in_sequence(*parts: dict[str, Any]) -> str:
    whole = {"type": "sequence", "elements": parts}
    return json.dumps({"type": "structural_tag", "format": whole}, ensure_ascii=False)
