"""Loosens a lenient JSON schema, by as little as it takes for llguidance to compile it.

llguidance's own `lenient` passes over only the keywords that it does not implement.
"""

import json
import math
from collections.abc import Callable, Iterator
from typing import Any
from urllib.parse import unquote

from llguidance import LLMatcher

Schema = dict[str, Any]

OUTLINE_DEPTH = 4

_ONE_OR_LIST = (
    *("additionalItems", "additionalProperties", "allOf", "anyOf", "items", "oneOf"),
    "prefixItems",
)
_BY_NAME = ("properties", "patternProperties")
_TYPES = ("array", "boolean", "integer", "null", "number", "object", "string")
# Each of these keywords is tried alone. llguidance passes over any that this file lacks.
_ASSERTIONS = (
    *("const", "enum", "exclusiveMaximum", "exclusiveMinimum", "format", "maxItems", "maxLength"),
    *("maxProperties", "maximum", "minItems", "minLength", "minProperties", "minimum"),
    *("multipleOf", "pattern", "required", "type"),
)
_PLAIN = ("const", "enum", "required", "type")  # These keywords seldom clash.

# llguidance holds the whole part of a bound in 64 bits, and nests a group for each decimal.
_LARGEST_BOUND = 2**63 - 2**10
_SMALLEST_BOUND = 1e-30
_LARGEST_COUNT = 2**31 - 1
_BOUND_SIGNS = {"maximum": 1, "exclusiveMaximum": 1, "minimum": -1, "exclusiveMinimum": -1}


def narrow_bounds(schema: Schema) -> None:
    """Moves bounds that llguidance cannot hold inward, so that what matches is still valid."""
    for part in subschemas(schema):
        for key, sign in _BOUND_SIGNS.items():
            if type(bound := part.get(key)) not in (int, float):
                continue
            if part[key] * sign > _LARGEST_BOUND:
                part[key] = sign * _LARGEST_BOUND
            elif bound and abs(bound) < _SMALLEST_BOUND:
                part[key] = 0 if bound * sign > 0 else math.copysign(_SMALLEST_BOUND, bound)
        for key in ("maxItems", "maxLength", "maxProperties"):
            if type(count := part.get(key)) in (int, float) and part[key] % 1 == 0:
                part[key] = min(int(count or 0), _LARGEST_COUNT)


def loosen(schema: Schema, step: int) -> None:
    """Takes a lenient schema's first `step` steps, and as many more as it needs to compile."""
    if _is_lenient(schema):
        for taken, take_step in enumerate(_STEPS):
            if taken >= step and _compiles(schema):
                return
            take_step(schema)


def keep_outline(schema: Schema, depth: int = OUTLINE_DEPTH) -> None:
    """Leaves a lenient schema only its types and names. This compiles nothing, so it is cheap."""
    if _is_lenient(schema):
        outline = _outline(schema, schema, depth, set()) | {"x-guidance": schema["x-guidance"]}
        schema.clear()
        schema.update(outline)


def _is_lenient(schema: Schema) -> bool:
    options = schema.get("x-guidance")
    return isinstance(options, dict) and options.get("lenient") is True


def _drop_what_fails_alone(schema: Schema) -> None:
    for part in subschemas(schema):
        # References are then plain pointers into the root, and no dialect has to be fetched.
        for key in ("$schema", "$id", "id"):
            part.pop(key, None)
        for key in _ASSERTIONS:
            if key in part and not _compiles({key: part[key], "x-guidance": {"lenient": True}}):
                del part[key]
        for key in (*_BY_NAME, *_ONE_OR_LIST):
            if key in part:
                _repair(part, key)
        patterns = dict.fromkeys(part.get("patternProperties", ()), True)
        if patterns and not _compiles({"type": "object", "patternProperties": patterns}):
            _drop(part, "patternProperties")
    _drop_dangling_references(schema)


def _repair(part: Schema, key: str) -> None:
    """Replaces a value that should be a schema, and is not, with one that allows anything."""
    value = part[key]
    if key in _BY_NAME and isinstance(value, dict):
        part[key] = {name: each if _is_schema(each) else {} for name, each in value.items()}
    elif key.endswith("Of") or key == "prefixItems" or (key == "items" and isinstance(value, list)):
        if isinstance(value, list) and value:
            part[key] = [each if _is_schema(each) else {} for each in value]
        else:
            del part[key]
    elif key in _BY_NAME or not _is_schema(value):
        del part[key]


def _drop_intersections(schema: Schema) -> None:
    """llguidance cannot intersect a recursive schema with another, so one side is kept."""
    for part in subschemas(schema):
        own = ["properties"] if "properties" in part and "$ref" not in part else []
        joined = [key for key in ("$ref", "allOf", "anyOf", "oneOf") if key in part]
        if not joined:
            continue
        kept = (own or joined)[0]
        for key in joined if own else (*joined, *_ASSERTIONS, *_ONE_OR_LIST, *_BY_NAME):
            if key != kept:
                part.pop(key, None)
        if kept == "allOf":
            del part[kept][1:]
    _drop_dangling_references(schema)


def _drop_what_may_clash(schema: Schema) -> None:
    for part in subschemas(schema):
        for key in (*_ASSERTIONS, "patternProperties"):
            if key in part and key not in _PLAIN:
                _drop(part, key)
    _drop_dangling_references(schema)


def _outline(root: Schema, part: Any, depth: int, followed: set[str]) -> Schema:
    """Returns a part's outline. Each reference is followed once, so the outline cannot grow."""
    if not isinstance(part, dict):
        return {}
    if isinstance(reference := part.get("$ref"), str) and reference not in followed:
        followed.add(reference)
        return _outline(root, resolve(root, reference), depth, followed)
    given = part.get("type")
    types = [each for each in _TYPES if each in (given if isinstance(given, list) else [given])]
    outline: Schema = {"type": types} if types else {}
    if depth and isinstance(properties := part.get("properties"), dict):
        outline["properties"] = {
            name: _outline(root, each, depth - 1, followed) for name, each in properties.items()
        }
        required = part["required"] if isinstance(part.get("required"), list) else []
        outline["required"] = [name for name in required if isinstance(name, str)]
    if depth and "items" in part and "prefixItems" not in part:
        outline["items"] = _outline(root, part["items"], depth - 1, followed)
    return outline


_STEPS: tuple[Callable[[Schema], None], ...] = (
    _drop_what_fails_alone,
    _drop_what_may_clash,
    _drop_intersections,
    keep_outline,
    lambda schema: keep_outline(schema, depth=0),
)
LAST_STEP = len(_STEPS)


def _drop(part: Schema, key: str) -> None:
    del part[key]
    if key == "patternProperties":
        part.pop("additionalProperties", None)  # It would now cover the names that matched.


def _drop_dangling_references(schema: Schema) -> None:
    for part in subschemas(schema):
        if "$ref" in part and not _is_schema(resolve(schema, part["$ref"])):
            del part["$ref"]


def subschemas(root: Schema, follow: bool = True) -> Iterator[Schema]:
    """Yields each subschema once, before its children are looked for, so the caller may edit it.

    With `follow`, the targets of references count too.
    """
    pending: list[Any] = [root]
    seen: dict[int, Schema] = {}
    while pending:
        if not isinstance(part := pending.pop(), dict) or id(part) in seen:
            continue
        seen[id(part)] = part
        yield part
        if follow:
            pending.append(resolve(root, part.get("$ref")))
        for key in _ONE_OR_LIST:
            pending += value if isinstance(value := part.get(key), list) else [value]
        for key in (*_BY_NAME, "$defs", "definitions"):
            pending += value.values() if isinstance(value := part.get(key), dict) else ()


def resolve(root: Schema, reference: Any) -> Any:
    """Returns the target of a pointer into the root, or None for any other reference."""
    if not isinstance(reference, str) or reference.partition("/")[0] != "#":
        return None
    target: Any = root
    for segment in unquote(reference).split("/")[1:]:
        if isinstance(target, list):
            target = {str(index): each for index, each in enumerate(target)}
        if not isinstance(target, dict):
            return None
        target = target.get(segment.replace("~1", "/").replace("~0", "~"))
    return target


def _is_schema(value: Any) -> bool:
    return isinstance(value, dict | bool)


def _compiles(schema: Schema) -> bool:
    try:
        grammar = LLMatcher.grammar_from_json_schema(json.dumps(schema))
    except ValueError:
        return False
    failed, _ = LLMatcher.validate_grammar_with_warnings(grammar)
    return not failed
