"""Readies the JSON schemas of tools and response formats, which clients write loosely."""

from typing import Any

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
