"""Writes the options of `serve` into the chart's schema: python -m tests.deploy.chart_options"""

import json

import msgspec

from tests.deploy.kubernetes import CHART
from wire_protocol.config.settings import ALIASES, ServeSettings, flag, options_of

SCHEMA = CHART / "values.schema.json"
OPENING = '    "optionsOfServe": {\n'  # the last definition, from which on the file is written
BOUNDS = ("minimum", "exclusiveMinimum", "maximum", "minLength")
# The command reads each value as text, so a number may be quoted and a name may be a number.
SPELLINGS = {
    "integer": {"type": ["integer", "string"], "pattern": r"^ *-?[0-9][0-9.eE+]* *$"},
    "number": {"type": ["number", "string"], "pattern": r"^ *[-+]?[0-9.][0-9.eE+-]* *$"},
    "boolean": {"type": ["boolean", "integer", "string"], "pattern": r"^ *[01A-Za-z]+ *$"},
    "string": {"type": ["string", "number", "boolean"]},
    "array": {"type": ["array", "string", "number"]},
    "object": {"type": ["object", "string"]},
}


def rule_for(option):
    """It refuses only what the command would. Null leaves an option out."""
    schema = msgspec.json.schema(option.type)
    kinds = [kind for kind in schema.get("anyOf", [schema]) if kind.get("type") != "null"]
    if len(kinds) > 1:
        return {}
    (kind,) = kinds
    if "enum" in kind:
        return {"enum": [*kind["enum"], None]}
    spelling = SPELLINGS[kind["type"]]
    bounds = {key: kind[key] for key in BOUNDS if key in kind}
    return spelling | {"type": [*spelling["type"], "null"]} | bounds


def current_schema():
    rules = {name: rule_for(option) for name, option in options_of(ServeSettings).items()}
    origin = {"type": "string", "pattern": r"^ *(\*|[A-Za-z][A-Za-z0-9+.-]*://[^/ ]+/?) *$"}
    rules["allowed_origins"] |= {"items": origin, "pattern": r"\*|://"}
    rules |= {alias: rules[name] for alias, name in ALIASES.items()}
    lines = (f'        "{flag(name)[2:]}": {json.dumps(rules[name])}' for name in sorted(rules))
    return (
        SCHEMA.read_text().partition(OPENING)[0]
        + OPENING
        + f'      "$comment": "Written by {__doc__.partition(": ")[2]}",\n'
        + '      "type": "object",\n      "additionalProperties": false,\n      "properties": {\n'
        + ",\n".join(lines)
        + "\n      }\n    }\n  }\n}\n"
    )


if __name__ == "__main__":
    SCHEMA.write_text(current_schema())
