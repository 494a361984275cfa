import json

import pytest

from engine_core.sampling.grammars import GrammarCompiler
from tests.support.sampling import EOS, real_vocabulary
from wire_protocol.errors import RequestError
from wire_protocol.request import SamplingParams

LENIENT = {"x-guidance": {"lenient": True}}


def matches(text, **fields):
    grammar = GrammarCompiler(real_vocabulary()).start(SamplingParams(**fields))
    for token in [*real_vocabulary().encode(text), EOS]:
        if not grammar.bitmask()[token // 8] >> token % 8 & 1:
            return False
        grammar.consume(token)
    return True


def beside_a_digit(part):
    digit = {"type": "integer", "minimum": 0, "maximum": 9}
    return {"type": "object", "properties": {"a": part, "b": digit}, "required": ["a", "b"]}


@pytest.mark.parametrize(
    ("part", "valid"),
    [
        ({"type": "string", "pattern": "^(?!x)"}, '"y"'),
        ({"type": "array", "uniqueItems": True}, "[1]"),
        ({"oneOf": [{"type": "object"}, {"required": ["k"]}]}, "{}"),
        ({"type": "string", "format": "path"}, '"/"'),
        ({"type": "object", "required": None, "properties": None}, "{}"),
        ({"type": "str"}, '"y"'),
        ({"$ref": "other.json"}, "1"),
        ({"$ref": "#/$defs/missing"}, "1"),
        ({"patternProperties": {"x": {}, "y": {}}, "additionalProperties": False}, '{"x":1}'),
        ({"type": "number", "minimum": 1e19}, "20000000000000000000"),
        ("string", '"y"'),
    ],
)
def test_a_lenient_schema_loses_only_what_cannot_be_enforced(part, valid):
    schema = beside_a_digit(part)
    with pytest.raises(RequestError):
        matches("", json_schema=json.dumps(schema))
    assert matches(f'{{"a":{valid},"b":9}}', json_schema=json.dumps(schema | LENIENT))
    assert not matches(f'{{"a":{valid},"b":10}}', json_schema=json.dumps(schema | LENIENT))


@pytest.mark.parametrize(
    "schema",
    [
        {"$ref": "#"},
        {"type": "integer", "minimum": 5, "maximum": 3},
        {"allOf": [{"type": "integer"}, {"type": "string"}]},
        {"$schema": "unknown"},
    ],
)
def test_a_lenient_schema_that_nothing_fits_is_not_refused(schema):
    assert matches("4", json_schema=json.dumps(schema | LENIENT))


def test_a_recursive_reference_wins_over_the_keywords_beside_it():
    schema = beside_a_digit({"anyOf": [{"type": "null"}, {"$ref": "#", "required": ["b"]}]})
    text = json.dumps(schema | LENIENT)
    assert matches('{"a":{"a":null,"b":1},"b":9}', json_schema=text)
    assert not matches('{"a":{"a":null},"b":9}', json_schema=text)


def in_lark(schema):
    return f'start: "<" body ">" // %json\nunused: "%json" /"/\nbody: %json {json.dumps(schema)}'


def tagged(**fields):
    return {"structural_tag": json.dumps({"type": "structural_tag", **fields})}


@pytest.mark.parametrize(
    "wrapped",
    [
        lambda schema: {"ebnf": in_lark(schema)},
        lambda schema: tagged(format={"type": "grammar", "grammar": in_lark(schema)}),
        lambda schema: tagged(
            structures=[{"begin": "<", "schema": schema, "end": ">"}], triggers=["<"]
        ),
    ],
)
def test_a_schema_is_lenient_wherever_it_stands(wrapped):
    fields = wrapped(beside_a_digit({"pattern": "(?=y)"}) | LENIENT)
    assert matches('<{"a":1,"b":9}>', **fields)
    assert not matches('<{"a":1,"b":10}>', **fields)


@pytest.mark.parametrize(
    ("schema", "valid", "invalid"),
    [
        ({"type": "integer", "minimum": -(2**63), "maximum": 2**63 - 1}, -(9 * 10**18), 2**63),
        ({"type": "number", "maximum": 1e19}, 9 * 10**18, 2 * 10**19),
        ({"type": "number", "exclusiveMinimum": -1.7e308, "maximum": 3}, -2.5, 4),
        ({"type": "number", "minimum": 5e-324}, 0.001, 0),
        ({"type": "string", "minLength": 1, "maxLength": 1e19}, "a", ""),
    ],
)
def test_extreme_bounds_work_even_when_strict(schema, valid, invalid):
    text = json.dumps({"$ref": "#/parts/0", "parts": [schema]})
    assert matches(json.dumps(valid), json_schema=text)
    assert not matches(json.dumps(invalid), json_schema=text)
