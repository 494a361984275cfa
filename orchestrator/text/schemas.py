"""Readies the JSON schemas of tools and response formats, which clients write loosely."""

from collections.abc import Callable, Iterator
from functools import cache
from typing import Any

from engine_core.sampling.lenient_schemas import resolve

_TYPE_NAMES = {
    str: "string",
    int: "integer",
    float: "number",
    bool: "boolean",
    type(None): "null",
    list: "array",
    dict: "object",
}
TYPES = frozenset(_TYPE_NAMES.values())

# These keywords hold further schemas, by name or else as one schema or a list.
_NAMED = ("properties", "patternProperties", "dependentSchemas", "$defs", "definitions")
_NESTED = (
    *("items", "prefixItems", "additionalItems", "contains", "unevaluatedItems"),
    *("additionalProperties", "propertyNames", "unevaluatedProperties"),
    *("allOf", "anyOf", "oneOf", "not", "if", "then", "else"),
)
_MAY_BE_NULL = ("const", "default")
_SHAPES: dict[str, type] = dict.fromkeys(_NAMED, dict) | {"required": list}


def tidied(schema: Any, strict: bool) -> Any:
    """Drops the keywords that are null and, unless `strict`, those of the wrong shape.

    Typed clients write an unset keyword as null, and PHP writes an empty object as `[]`.
    """
    if isinstance(schema, list):
        return [tidied(each, strict) for each in schema]
    if not isinstance(schema, dict):
        return schema if strict or isinstance(schema, bool) else {}
    kept = {}
    for keyword, value in schema.items():
        if value is None and keyword not in _MAY_BE_NULL:
            continue
        if not strict and not isinstance(value, _SHAPES.get(keyword, object)):
            continue
        if keyword in _NAMED and isinstance(value, dict):
            value = {name: tidied(each, strict) for name, each in value.items()}
        elif keyword in _NESTED:
            value = tidied(value, strict)
        kept[keyword] = value
    return kept


def best_effort(schema: dict[str, Any]) -> dict[str, Any]:
    """Tells the grammar compiler to skip what it cannot enforce."""
    options = schema.get("x-guidance")
    options = options if isinstance(options, dict) else {}
    return schema | {"x-guidance": options | {"lenient": True}}


def type_of(value: Any) -> str:
    return _TYPE_NAMES[type(value)]


def listed(value: Any) -> list[Any]:
    """Returns a keyword's value if it is a list, as a loose schema's may not be."""
    return value if isinstance(value, list) else []


def declared_types(schema: dict[str, Any]) -> frozenset[str]:
    """Returns the types that a schema names, or that its constants have. There may be none."""
    if values := [schema["const"]] if "const" in schema else listed(schema.get("enum")):
        return frozenset(map(type_of, values))
    named = listed(schema.get("type")) or [schema.get("type")]
    types = frozenset(each for each in TYPES if each in named)
    return types | {"null"} if types and schema.get("nullable") is True else types


def value_types(schemas: list[Any], root: Any) -> frozenset[str]:
    """Returns the types that a value of any of these schemas is meant to have."""
    return frozenset().union(*map(declared_types, _branches(schemas, root))) or TYPES


def property_types(root: Any) -> Callable[[str], frozenset[str]]:
    """Returns a function that gives the types of an object's value, by its key."""
    named: dict[str, list[Any]] = {}
    others = []
    for branch in _branches([root], root):
        others.append(branch.get("additionalProperties"))
        if isinstance(properties := branch.get("properties"), dict):
            for key, schema in properties.items():
                named.setdefault(key, []).append(schema)
    of_others = value_types(others, root)
    of_named = cache(lambda key: value_types(named[key], root))
    return lambda key: of_named(key) if key in named else of_others


def _branches(schemas: list[Any], root: Any) -> Iterator[dict[str, Any]]:
    """Yields the schemas, and once each, those that they refer to or combine."""
    pending, seen = list(schemas), set()
    while pending:
        if isinstance(schema := pending.pop(), dict) and id(schema) not in seen:
            seen.add(id(schema))
            yield schema
            pending.append(resolve(root, schema.get("$ref")))
            for keyword in ("allOf", "anyOf", "oneOf"):
                pending += listed(schema.get(keyword))
