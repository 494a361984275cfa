"""Translates xgrammar's structural tags, in both their shapes, to llguidance's Lark.

llguidance's own `StructTag` knows a special token only as a whole trigger. Here one may stand
anywhere in a tag's text, and in the free text between tags.
"""

from __future__ import annotations

import json
from functools import cache
from itertools import groupby
from typing import Annotated, Any, Literal

import msgspec
from llguidance import regex_to_lark

from engine_core.sampling.grammar_text import bounded_schema, ebnf_to_lark
from engine_core.sampling.vocabulary import Vocabulary

# Each is written out once for every alternative that it can follow, so they are kept small.
_Marker = Annotated[str, msgspec.Meta(max_length=256)]
_Triggers = Annotated[list[_Marker], msgspec.Meta(max_length=256)]


class _Format(msgspec.Struct, tag_field="type", forbid_unknown_fields=True):
    pass


class _ConstString(_Format, tag="const_string"):
    value: str


class _JsonSchema(_Format, tag="json_schema"):
    json_schema: dict[str, Any] | bool
    style: Literal["json"] = "json"


class _Regex(_Format, tag="regex"):
    pattern: str


class _Grammar(_Format, tag="grammar"):
    grammar: str


class _AnyText(_Format, tag="any_text"):
    pass


class _Sequence(_Format, tag="sequence"):
    elements: list[_AnyFormat]


class _Or(_Format, tag="or"):
    elements: list[_AnyFormat]


class _Tag(_Format, tag="tag"):
    begin: str
    content: _AnyFormat
    end: _Marker


class _TriggeredTags(_Format, tag="triggered_tags"):
    triggers: _Triggers
    tags: list[_Tag]
    at_least_one: bool = False
    stop_after_first: bool = False


class _TagsWithSeparator(_Format, tag="tags_with_separator"):
    tags: list[_Tag]
    separator: str
    at_least_one: bool = False
    stop_after_first: bool = False


_AnyFormat = (
    _ConstString
    | _JsonSchema
    | _Regex
    | _Grammar
    | _AnyText
    | _Sequence
    | _Or
    | _Tag
    | _TriggeredTags
    | _TagsWithSeparator
)


class _Structure(msgspec.Struct, forbid_unknown_fields=True):
    begin: str
    end: _Marker
    schema: dict[str, Any] | bool | None = None


class _StructuralTag(_Format, tag="structural_tag"):
    format: _AnyFormat | None = None
    structures: list[_Structure] = []
    triggers: _Triggers = []
    at_least_one: bool = False


def structural_tag_grammar(text: str, vocabulary: Vocabulary) -> str:
    """Returns a structural tag as Lark, or raises a `ValueError` that names what is wrong."""
    given = msgspec.json.decode(text, type=_StructuralTag)
    if (given.format is None) == (not given.structures):
        raise ValueError("give either format, or structures and triggers")
    tags = [
        _Tag(each.begin, _JsonSchema({} if each.schema is None else each.schema), each.end)
        for each in given.structures
    ]
    writer = _LarkWriter(vocabulary)
    return writer.finish(given.format or _TriggeredTags(given.triggers, tags, given.at_least_one))


class _LarkWriter:
    def __init__(self, vocabulary: Vocabulary) -> None:
        self._vocabulary = vocabulary
        self._rules: list[str] = []
        self._side_grammars: list[dict[str, str]] = []
        self._free_special_tokens = cache(self._special_tokens_outside)

    def finish(self, root: _AnyFormat) -> str:
        start = self._expression(root, closing="")
        lark = "\n".join([f"start: {start}", r"TEXT: /(.|\n)*/", *self._rules])
        return json.dumps({"grammars": [{"lark_grammar": lark}, *self._side_grammars]})

    def _expression(self, part: _AnyFormat, closing: str | None) -> str:
        """Matches `part`, then `closing`. Free text has to know what ends it, so `closing` is the
        enclosing tag's end, "" at the end of the output, and None where something else follows.
        """
        match part:
            case _AnyText():
                return self._text_until(closing, [])
            case _TriggeredTags():
                return self._triggered_tags(part, closing)
            case _Or(elements):
                return _choice([self._expression(each, closing) for each in elements])
            case _Sequence([*leading, last]):
                expressions = [self._expression(each, None) for each in leading]
                return " ".join([*expressions, self._expression(last, closing)])
            case _Tag(begin, content, ""):
                return f"{self._literal(begin)} {self._expression(content, closing)}"
            case _Tag(begin, content, end):
                body = f"{self._literal(begin)} {self._expression(content, end)}"
            case _TagsWithSeparator():
                body = self._separated_tags(part)
            case _ConstString(value):
                body = self._literal(value)
            case _JsonSchema(schema):
                body = self._rule(f"%json {bounded_schema(schema)}")
            case _Regex(pattern):
                body = f"/{regex_to_lark(pattern)}/"
            case _Grammar(grammar):
                body = self._side_grammar(grammar)
            case _:
                raise ValueError("a sequence needs at least one element")
        return f"{body} {self._literal(closing or '')}"

    def _separated_tags(self, part: _TagsWithSeparator) -> str:
        tag = self._rule(_choice([self._expression(each, None) for each in part.tags]))
        tags = tag if part.stop_after_first else f"{tag} ({self._literal(part.separator)} {tag})*"
        return tags if part.at_least_one else f"({tags})?"

    def _triggered_tags(self, part: _TriggeredTags, closing: str | None) -> str:
        leading_tags, later_tags = [], []
        markers = [*part.triggers, closing or ""]
        openings: dict[str, str] = {}
        for tag in part.tags:
            trigger = next((each for each in part.triggers if tag.begin.startswith(each)), "")
            if not trigger:
                raise ValueError(f"no trigger starts the tag {tag.begin!r}")
            # A trigger that stops inside a special token stands for all of that token.
            cut = self._token_boundary(tag.begin, len(trigger))
            head, tail = tag.begin[:cut], tag.begin[cut:]
            if head not in openings:
                openings[head] = self._text_until(head, markers)
            rest = self._rule(self._expression(_Tag(tail, tag.content, tag.end), None))
            leading_tags.append(f"{self._literal(head)} {rest}")
            later_tags.append(f"{openings[head]} {rest}")

        first = _choice(leading_tags) if part.at_least_one else ""
        if not part.stop_after_first:
            return f"{first} {_choice(later_tags)}* {self._text_until(closing, markers)}"
        end = self._literal(closing or "")
        if part.at_least_one:
            return f"{first} {end}"
        return f"({_choice(later_tags)} {end} | {self._text_until(closing, markers)})"

    def _token_boundary(self, text: str, at_least: int) -> int:
        position = 0
        for index, piece in enumerate(self._vocabulary.split_on_special(text)):
            position += len(piece)
            if position >= at_least:
                return position if index % 2 else at_least
        return position

    def _text_until(self, marker: str | None, other_markers: list[str]) -> str:
        """Matches free text, then `marker`. The text holds no special token of any marker."""
        if marker is None:
            raise ValueError("any_text and triggered_tags must come last in a tag or the output")
        free = self._free_special_tokens(frozenset([marker, *other_markers]))
        before = f"(TEXT {free})* " if free else ""
        head = self._vocabulary.split_on_special(marker)[0]
        if not head:
            return self._rule(f"{before}TEXT {self._literal(marker)}")
        lexeme = f"TEXT_{len(self._rules)}"
        self._rules.append(f"{lexeme}: TEXT {_quoted(head)}")
        if head == marker:
            # With no special token to end it, it must stop at the marker's first appearance.
            lexeme = self._rule(lexeme, "[lazy]")
        return self._rule(f"{before}{lexeme} {self._literal(marker[len(head) :])}")

    def _special_tokens_outside(self, markers: frozenset[str]) -> str:
        vocabulary = self._vocabulary
        prefixes = tuple(filter(None, markers))
        taken = {name for each in markers for name in vocabulary.split_on_special(each)[1:2]}
        free = sorted(
            token
            for name, token in vocabulary.special_ids.items()
            if not (name in taken or name.startswith(prefixes) or token in vocabulary.eos_token_ids)
        )
        runs = [
            [token for _, token in run]
            for _, run in groupby(enumerate(free), lambda pair: pair[1] - pair[0])
        ]
        return f"<[{','.join(f'{run[0]}-{run[-1]}' for run in runs)}]>" if runs else ""

    def _literal(self, text: str) -> str:
        special_ids = self._vocabulary.special_ids
        pieces = [
            f"<[{special_ids[piece]}]>" if index % 2 else _quoted(piece)
            for index, piece in enumerate(self._vocabulary.split_on_special(text))
            if piece
        ]
        return " ".join(pieces) or '""'

    def _rule(self, body: str, attribute: str = "") -> str:
        name = f"rule_{len(self._rules)}"
        self._rules.append(f"{name}{attribute}: {body}")
        return name

    def _side_grammar(self, grammar: str) -> str:
        name = f"grammar_{len(self._side_grammars)}"
        self._side_grammars.append({"name": name, "lark_grammar": ebnf_to_lark(grammar)})
        return f"@{name}"


def _choice(alternatives: list[str]) -> str:
    if not alternatives:
        raise ValueError("tags and elements cannot be empty")
    return f"({' | '.join(alternatives)})"


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)
