"""Breaks a tool's schema into simple alternatives, for a grammar that cannot use `%json` on it."""

import json
from collections.abc import Callable, Iterator
from typing import Any

from engine_core.sampling.lenient_schemas import resolve, subschemas
from orchestrator.text.schemas import TYPES, declared_types, listed
from orchestrator.text.tool_formats import Tool
from wire_protocol.errors import RequestError

Schema = dict[str, Any]

_COMBINING = ("$ref", "allOf", "anyOf", "oneOf")
_DEFINITIONS = ("$defs", "definitions")
_LABELS = ("title", "description", "default", "examples", "$schema", "$id", *_DEFINITIONS)
_MAX_DEPTH = 64  # of references and combinations that lead to no value, as a cycle of them does


class Alternatives:
    def __init__(self, tool: Tool, root: Schema, spend: Callable[[int], None]) -> None:
        """`spend` is told of the work, since combinations can multiply, and may raise."""
        self._tool = tool
        self._root = root
        self._spend = spend

    def of(self, schema: Any) -> Iterator[Schema]:
        """Yields schemas with nothing to combine, each with a `const` or else one `type`."""
        for flat in self._flattened(schema, 0):
            if "const" in flat or listed(flat.get("enum")):
                values = [flat["const"]] if "const" in flat else flat["enum"]
                yield from ({"const": value} for value in values)
                continue
            types = declared_types(flat) or TYPES
            for name in sorted(types - {"integer"} if "number" in types else types):
                yield flat | {"type": name}

    def standalone(self, schema: Any) -> Schema:
        """Returns a copy of a part of the root, with all that it refers to as its own `$defs`."""
        names: dict[int, str] = {}
        definitions: Schema = {}
        pending = [whole := self._copied(schema)]
        while pending:
            for part in list(subschemas(pending.pop(), follow=False)):
                if (target := resolve(self._root, part.get("$ref"))) is None:
                    continue
                if id(target) not in names:
                    names[id(target)] = name = str(len(names))
                    definitions[name] = self._copied(target)
                    pending.append(definitions[name])
                part["$ref"] = f"#/$defs/{names[id(target)]}"
        return whole | {"$defs": definitions} if definitions else whole

    def cannot_enforce(self, what: str) -> None:
        """A strict tool is refused, and any other goes on without it."""
        if self._tool.strict:
            problem = f"cannot be strict with {what} in {self._tool.name}"
            raise RequestError(f"tools {problem}, in this model's format of calls.", "tools")

    def _copied(self, schema: Any) -> Schema:
        own = schema if isinstance(schema, dict) else {}
        text = json.dumps({key: value for key, value in own.items() if key not in _DEFINITIONS})
        self._spend(len(text))
        return dict(json.loads(text))

    def _flattened(self, schema: Any, depth: int) -> list[Schema]:
        self._spend(1)
        if not isinstance(schema, dict):
            return [] if schema is False else [{}]
        if depth > _MAX_DEPTH:
            self.cannot_enforce("a cycle of $ref")
            return [{}]
        factors = [[each] for each in listed(schema.get("allOf"))]
        if "$ref" in schema:
            if (target := resolve(self._root, schema["$ref"])) is None:
                self.cannot_enforce("a $ref that leads nowhere")
            factors.append([target])
        if "oneOf" in schema:
            self.cannot_enforce("oneOf")
        factors += filter(None, (listed(schema.get("anyOf")), listed(schema.get("oneOf"))))
        flats = [{k: v for k, v in schema.items() if k not in _COMBINING and k not in _LABELS}]
        for factor in factors:
            options = [flat for each in factor for flat in self._flattened(each, depth + 1)]
            flats = [self._merged(flat, option) for flat in flats for option in options]
        return flats

    def _merged(self, first: Schema, second: Schema) -> Schema:
        self._spend(1 + len(first) + len(second))
        merged = second | first
        for key in first.keys() & second.keys():
            ours, theirs = first[key], second[key]
            if key == "required":
                merged[key] = listed(ours) + listed(theirs)
                self._spend(len(merged[key]))
            elif key == "properties" and isinstance(ours, dict) and isinstance(theirs, dict):
                both = {
                    name: {"allOf": [ours[name], theirs[name]]} for name in ours if name in theirs
                }
                merged[key] = ours | theirs | both
                self._spend(len(merged[key]))
            elif ours != theirs:
                self.cannot_enforce(f"two values of {key} to combine")
        for side in (first, second):
            is_closed = side.get("additionalProperties") is False
            if is_closed and side.get("properties") != merged.get("properties"):
                self.cannot_enforce("properties added to a closed object")
        return merged
