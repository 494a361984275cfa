"""Writes the Lark rules that hold a call's arguments to their schema, in each syntax."""

import json
import re
from collections.abc import Callable, Iterator
from typing import Any

from orchestrator.text.lark import ANY_TEXT, Speller, literal
from orchestrator.text.schema_alternatives import Alternatives, Schema
from orchestrator.text.schemas import listed, value_types
from orchestrator.text.tool_arguments import PYTHON_WORDS
from orchestrator.text.tool_formats import QuotedArguments, TaggedArguments, Tool
from wire_protocol.config.limits import MAX_SCHEMA_BYTES
from wire_protocol.errors import RequestError

# Chat templates write JSON this way. Free whitespace would let a small model pad for ever.
SPACED = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
SPACED_OR_NOT = SPACED | {"item_separator": ", ?", "key_separator": ": ?"}

_NO_PARAMETERS = {"properties": {}, "additionalProperties": False}
_FREE_KEY = r"/[\w$@.-]{1,128}/"
# llguidance enforces no such keyword outside `%json`, and these rules do not either.
_UNENFORCED = {
    "object": (
        *("patternProperties", "propertyNames", "minProperties", "maxProperties"),
        *("dependentRequired", "dependentSchemas", "unevaluatedProperties"),
    ),
    "array": ("prefixItems", "contains", "uniqueItems", "unevaluatedItems"),
    "string": (),
}
_DATE = (
    "[0-9]{4}-((0[1-9]|1[0-2])-(0[1-9]|1[0-9]|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31)"
    "|[0-9]{2}(0[48]|[2468][048]|[13579][26])-02-29"
)
_CLOCK = "([01][0-9]|2[0-3]):[0-5][0-9]"
_TIME = rf"{_CLOCK}:[0-5][0-9](\.[0-9]{{1,9}})?(Z|[+-]{_CLOCK})"
_OCTET = "(25[0-5]|2[0-4][0-9]|1[0-9]{2}|[1-9]?[0-9])"
_STRING_FORMATS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"({_DATE})T{_TIME}",
    "uuid": "[0-9a-fA-F]{8}(-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}",
    "ipv4": rf"{_OCTET}(\.{_OCTET}){{3}}",
    "email": r"[A-Za-z0-9_%+-]+(\.[A-Za-z0-9_%+-]+)*@[A-Za-z0-9-]+(\.[A-Za-z0-9-]+)+",
}
# In a schema's pattern these classes are ASCII, and a Lark pattern cannot hold the last two.
_IN_LARK = {r"\d": "[0-9]", r"\w": "[0-9A-Za-z_]", "/": r"\/", "\n": r"\n"}


class Rules:
    """The rules of one grammar. Writing stops as soon as they are too long to be compiled."""

    def __init__(self) -> None:
        self.lines: list[str] = []
        self._names = 0
        self._spent = 0

    def spend(self, chars: int) -> None:
        self._spent += chars
        if self._spent > 2 * MAX_SCHEMA_BYTES:  # Most of a schema is counted when read and written.
            raise RequestError("tools have schemas that are too large for a grammar.", "tools")

    def new_name(self, prefix: str = "r") -> str:
        self._names += 1
        return f"{prefix}{self._names}"

    def add(self, body: str, name: str | None = None) -> str:
        name = name or self.new_name()
        self.spend(len(body))
        self.lines.append(f"{name}: {body}")
        return name

    def terminal(self, body: str) -> str:
        return self.add(body, self.new_name("T"))


def json_arguments(rules: Rules, tool: Tool, layout: dict[str, Any]) -> str:
    """Returns the name of the rule."""
    return _json_rule(rules, _root_of(tool), tool, layout)


def _root_of(tool: Tool) -> Schema:
    return {**(tool.parameters or _NO_PARAMETERS), "type": "object"}


def _json_rule(rules: Rules, schema: Schema, tool: Tool, layout: dict[str, Any]) -> str:
    options = layout | {"lenient": not tool.strict}
    return rules.add(f"%json {json.dumps(schema | {'x-guidance': options})}")


class _ArgumentRules:
    """What the syntaxes share in which a string is not JSON. Keys come in one order."""

    def __init__(self, rules: Rules, speller: Speller, tool: Tool) -> None:
        self._rules = rules
        self._speller = speller
        self._tool = tool
        self._root = _root_of(tool)
        self._schemas = Alternatives(tool, self._root, rules.spend)

    def _objects(self) -> Iterator[Schema]:
        return (each for each in self._schemas.of(self._root) if "const" not in each)

    def _json(self, schema: Any) -> str:
        return _json_rule(self._rules, self._schemas.standalone(schema), self._tool, SPACED)

    def _either(self, bodies: list[str], name: str | None = None) -> str:
        if not bodies:
            self._schemas.cannot_enforce("a schema that nothing matches")
        return self._rules.add(" | ".join(bodies) or '""', name)

    def _check(self, schema: Schema) -> None:
        for keyword in ("not", "if", *_UNENFORCED[schema["type"]]):
            if schema.get(keyword, False) is not False:
                self._schemas.cannot_enforce(keyword)

    def _members(
        self, schema: Schema, member: Callable[[str, Any], str], comma: str, sort: bool = False
    ) -> str:
        """`member` takes the grammar of a key, and the schema of its value."""
        self._check(schema)
        given, others = schema.get("properties"), schema.get("additionalProperties")
        properties = dict(given) if isinstance(given, dict) else {}
        required = dict.fromkeys(k for k in listed(schema.get("required")) if isinstance(k, str))
        is_open = others is not False and (others is not None or not isinstance(given, dict))
        properties |= {key: others or {} for key in required if key not in properties}
        # `first` is the members from some key on, and `later` is the same after another member.
        first = later = '""'
        if is_open:
            taken = f" & ~({' | '.join(map(literal, properties))})" if properties else ""
            extra = self._rules.add(member(self._rules.terminal(_FREE_KEY + taken), others))
            later = self._rules.add(f"({comma} {extra})*")
            first = self._rules.add(f"({extra} {later})?")
        for key in reversed(sorted(properties, key=str.lower) if sort else list(properties)):
            if properties[key] is False:
                continue
            own = f"{self._rules.add(member(literal(key), properties[key]))} {later}"
            first = self._rules.add(own if key in required else f"{own} | {first}")
            later = self._rules.add(f"{comma} {own}" + ("" if key in required else f" | {later}"))
        return first

    def _text(self, schema: Schema, closer: str, padding: str = "") -> str:
        """Returns the grammar of a string, and of the marker that ends it."""
        if "const" in schema:
            text = literal(schema["const"])
        else:
            self._check(schema)
            text = " & ".join(self._patterns(schema)) or ANY_TEXT
        terminal, rest = self._speller.up_to(text, closer, padding)
        return f"{self._rules.terminal(terminal)} {rest}"

    def _patterns(self, schema: Schema) -> Iterator[str]:
        if bounds := _bounds(schema, "minLength", "maxLength"):
            yield f"/(?s:.){{{bounds[0]},{'' if bounds[1] is None else bounds[1]}}}/"
        if "format" in schema:
            if pattern := _STRING_FORMATS.get(str(schema["format"])):
                yield f"/{pattern}/"
            else:
                self._schemas.cannot_enforce(f"the format {str(schema['format'])[:40]}")
        # A pattern may not compile, which must not cost a loose tool its whole grammar.
        if self._tool.strict and isinstance(pattern := schema.get("pattern"), str):
            pieces = [_IN_LARK.get(each, each) for each in re.findall(r"(?s)\\.|.", pattern)]
            before = "" if pieces[:1] == ["^"] and pieces.pop(0) else "(?s:.*)"
            after = "" if pieces[-1:] == ["$"] and pieces.pop() else "(?s:.*)"
            yield f"/{before}(?:{''.join(pieces)}){after}/"


def _bounds(schema: Schema, low: str, high: str) -> tuple[int, int | None] | None:
    least, most = (
        min(each, 2**31 - 1) if type(each := schema.get(key)) is int and each >= 0 else None
        for key in (low, high)
    )
    if most is None:
        return (least, None) if least else None
    return min(least or 0, most), most


def _is_text(schema: Schema) -> bool:
    return isinstance(schema["const"], str) if "const" in schema else schema["type"] == "string"


def _python_words(schema: Schema) -> list[str]:
    return [
        literal(word)
        for word, spelled in PYTHON_WORDS.items()
        if schema.get("const", ...) is json.loads(spelled)
        or schema.get("type") == ("null" if spelled == "null" else "boolean")
    ]


class TaggedRules(_ArgumentRules):
    def __init__(self, rules: Rules, speller: Speller, tool: Tool, tags: TaggedArguments) -> None:
        super().__init__(rules, speller, tool)
        self._tags = tags

    def write(self) -> str:
        """Returns the name of the rule."""
        return self._either([self._members(each, self._member, "") for each in self._objects()])

    def _member(self, key: str, schema: Any) -> str:
        tags, spell = self._tags, self._speller.spell
        texts, others = [], []
        if value_types([schema], self._root).isdisjoint(("string", "boolean", "null")):
            others.append(self._json(schema))
        else:
            for each in self._schemas.of(schema):
                if _is_text(each):
                    texts.append(self._text(each, tags.value_closer, tags.padding))
                else:
                    others += [
                        self._json(each),
                        *(_python_words(each) if tags.python_words else ()),
                    ]
        opening = spell((*tags.value_opening, tags.padding))
        values = []
        if texts or not others:
            values.append(f"{spell((tags.key_closer,))} {opening} {self._either(texts)}")
        if others:
            key_closer = spell((tags.json_key_closer or tags.key_closer,))
            ending = spell((tags.padding, tags.value_closer))
            values.append(f"{key_closer} {opening} {self._either(others)} {ending}")
        return f"{spell((tags.key_opener,))} {key} ({' | '.join(values)}) {spell((tags.gap,))}"


class QuotedRules(_ArgumentRules):
    def __init__(self, rules: Rules, speller: Speller, tool: Tool, syntax: QuotedArguments) -> None:
        super().__init__(rules, speller, tool)
        self._quote = syntax.quote
        # These keep each schema alive, so that its id stays its own. A schema may refer to itself.
        self._names: dict[int, str] = {}
        self._seen: list[Any] = []

    def write(self) -> str:
        """Returns the name of the rule."""
        whole = self._either([self._simple(each) for each in self._objects()])
        for schema in self._seen:  # It grows meanwhile.
            bodies = [self._simple(each) for each in self._schemas.of(schema)]
            self._either(bodies, self._names[id(schema)])
        return whole

    def _value(self, schema: Any) -> str:
        if id(schema) not in self._names:
            self._names[id(schema)] = self._rules.new_name()
            self._seen.append(schema)
        return self._names[id(schema)]

    def _simple(self, schema: Schema) -> str:
        if _is_text(schema):
            return f"{self._speller.spell((self._quote,))} {self._text(schema, self._quote)}"
        match schema:
            case {"const": dict(given)}:
                properties = {key: {"const": value} for key, value in given.items()}
                return self._value(
                    {"type": "object", "properties": properties, "required": [*given]}
                )
            case {"const": list(items)}:
                values = ' "," '.join(self._value({"const": item}) for item in items)
                return f'"[" {values} "]"'
            case {"type": "object"}:
                members = self._members(
                    schema, lambda key, value: f'{key} ":" {self._value(value)}', '","', sort=True
                )
                return f'"{{" {members} "}}"'
            case {"type": "array"}:
                return f'"[" {self._items(schema)} "]"'
        is_null = schema.get("type") == "null" or schema.get("const", ...) is None
        return self._json(schema) + (' | "None"' if is_null else "")  # as the template writes it

    def _items(self, schema: Schema) -> str:
        self._check(schema)
        least, most = _bounds(schema, "minItems", "maxItems") or (0, None)
        if most == 0 or schema.get("items") is False:
            return ""
        item = self._value(schema.get("items"))
        more = f"{{{max(least - 1, 0)},{'' if most is None else most - 1}}}"
        return f'({item} ("," {item}){more}){"" if least else "?"}'
