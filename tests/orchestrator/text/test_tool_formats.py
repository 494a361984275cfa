"""Each format from end to end: its template, its grammar in the real matcher, and the parser."""

import json
import random
import subprocess
import sys
from dataclasses import replace
from functools import cache

import jsonschema
import pytest

from orchestrator.api.core.generation import Ending
from orchestrator.text import tool_formats as formats
from orchestrator.text.tool_formats import FORMATS, Tool
from tests.support.small_templates import TEMPLATES
from tests.support.templates import (
    CALLS,
    TOOLS,
    USER,
    TemplateModel,
    calling,
    check_prompts,
    check_replies,
)
from tests.support.tiny_models import EOS_TOKEN_ID
from wire_protocol.errors import RequestError

TAGGED = [each for each in FORMATS if each is not formats.HARMONY]
BARE_TEXT = [formats.QWEN3_CODER, formats.GLM_4_7, formats.DEEPSEEK_V3_2, formats.GEMMA_4]


def each_of(listed):
    return pytest.mark.parametrize("format", listed, ids=lambda each: each.name)


either_tokenizer = pytest.mark.parametrize("marker_tokens", [True, False], ids=["tokens", "text"])


@pytest.fixture(scope="module")
def model_of(tmp_path_factory):
    @cache
    def model_of(template, marker_tokens=True):
        source = TEMPLATES.get(template, template)
        return TemplateModel(source, tmp_path_factory.mktemp("template"), marker_tokens)

    return model_of


def tool(schema, strict=True):
    return Tool("f", schema, strict, {"type": "function", "function": {"name": "f"}})


def closed(**properties):
    return {"properties": properties, "required": [*properties], "additionalProperties": False}


@each_of(FORMATS)
def test_what_a_template_writes_is_transformers_and_parses_back(model_of, format):
    model = model_of(format)
    assert model.format is format
    assert format is formats.HARMONY or check_prompts(model)
    assert check_replies(model, splits=3)


SMALL = {"type": "integer", "minimum": 0, "maximum": 9}
NODE = {"type": "object", **closed(next={"anyOf": [{"$ref": "#/$defs/node"}, {"type": "null"}]})}
PROPERTIES = {
    "unit": {"$ref": "#/$defs/unit"},
    "Code": {"type": "string", "pattern": r"^\d{2}/[a-c]$"},
    "short": {"type": ["string", "null"], "minLength": 1, "maxLength": 3},
    "day": {"type": "string", "format": "date"},
    "flag": {"type": "boolean"},
    "some": {"type": "array", "items": SMALL, "minItems": 1, "maxItems": 2},
    "node": {"$ref": "#/$defs/node"},
    "mixed": {"enum": ["a", "a\nb", 1, None, {"k": ["v"]}]},
    "both": {"allOf": [{"type": "integer", "minimum": 3}, {"maximum": 4}]},
}
SCHEMA = closed(**PROPERTIES) | {"required": ["unit", "flag"]}
SCHEMA["$defs"] = {"unit": {"enum": ["C", "F"]}, "node": NODE}


@each_of(TAGGED)
@either_tokenizer
def test_whatever_the_grammar_allows_parses_as_valid_calls(model_of, format, marker_tokens):
    model, rng = model_of(format, marker_tokens), random.Random(0)
    prepared = model.prepare([USER], [tool(SCHEMA)], "required")
    thinks = model.service.tokenizer.added_ids.get(model.service.chat.thinking_tags.opener)
    for _ in range(12 if format in BARE_TEXT else 2):
        state, ids = model.grammar(prepared.request), []
        while True:
            mask = int.from_bytes(state.bitmask, "little")
            allowed = [id for id in range(mask.bit_length()) if mask >> id & 1 and id != thinks]
            if (token := rng.choice(allowed)) == EOS_TOKEN_ID:
                break
            ids.append(token)
            state.advance([token])
        _, content, calls = model.parse(prepared, ids, rng)
        assert (content, bool(calls)) == ("", True)
        for _, arguments in calls:
            checker = jsonschema.FormatChecker()
            jsonschema.validate(json.loads(arguments), SCHEMA, format_checker=checker)


def random_value(rng, depth=0):
    """Returns a value, and a schema that it matches."""
    kind = rng.choice(
        ["string", "string", "number", "boolean", "null", "array", "object"][: 7 - depth]
    )
    if kind == "array":
        return [random_value(rng, 2)[0] for _ in range(rng.randrange(3))], {"type": kind}
    if kind == "object":
        return random_object(rng, depth + 1)
    pieces = [*'ab1 \n\t"\\<>/{}[],:é🦙', "null", "True", "</", "<|", "```"]
    text = "".join(rng.choices(pieces, k=rng.randrange(6)))
    values = {"string": text, "number": rng.choice([0, -12, 2.5]), "boolean": rng.random() < 0.5}
    return values.get(kind), {"type": kind}


def random_object(rng, depth=0):
    pairs = {key: random_value(rng, depth) for key in ("a", "a_b", "c-d") if rng.random() < 0.7}
    schema = {"type": "object", **closed(**{key: each for key, (_, each) in pairs.items()})}
    return {key: value for key, (value, _) in pairs.items()}, schema


@each_of(TAGGED)
@either_tokenizer
def test_random_calls_parse_back_and_are_allowed(model_of, format, marker_tokens):
    model, rng = model_of(format, marker_tokens), random.Random(1)
    for _ in range(15 if format in BARE_TEXT else 3):
        arguments, schema = random_object(rng)
        said = "" if format.optional_opener else rng.choice(["", "It is <warm>."])
        ids = model.ids(model.written_reply(calling([("f", arguments)] * 2, said)))
        prepared = model.prepare([USER], [tool(schema)])
        _, content, calls = model.parse(prepared, ids, rng)
        assert [json.loads(text) for _, text in calls] == [arguments] * 2
        assert content == said and model.allows(prepared.request, ids)
        # Whatever is cut off, what came out before stands.
        _, _, cut = model.parse(prepared, ids[: rng.randrange(len(ids))], rng, Ending.LENGTH)
        assert len(cut) < 2 or cut[0] == calls[0]


@each_of(TAGGED)
@either_tokenizer
def test_optional_calls_still_follow_their_schema(model_of, format, marker_tokens):
    model = model_of(format, marker_tokens)
    tools = [tool(closed(unit={"enum": ["C", "F"]}))]
    good, bad = (model.written_reply(calling([("f", {"unit": unit})])) for unit in "CK")
    for schema, answer in [(None, "It is <warm>.\nBye"), ('{"type": "integer"}', "21")]:
        request = model.prepare([USER], tools, json_schema=schema).request
        allowed = [model.allows(request, model.ids(text)) for text in (answer, good, bad, "warm")]
        assert allowed == [True, True, False, not schema]


@each_of(BARE_TEXT)
@pytest.mark.parametrize(
    ("schema", "cause"),
    [
        (closed(a={"type": "string", "format": "iri"}), "the format iri"),
        (closed(a={"type": "string", "not": {"const": "x"}}), "not"),
        (closed(a={"type": "string"}) | {"minProperties": 1}, "minProperties"),
        (closed(a={"$ref": "#/properties/a"}), "a cycle"),
    ],
)
def test_what_cannot_be_enforced_is_refused_only_if_strict(model_of, format, schema, cause):
    model = model_of(format)
    with pytest.raises(RequestError, match=f"strict with {cause}"):
        model.prepare([USER], [tool(schema)], "required")
    request = model.prepare([USER], [tool(schema, strict=False)], "required").request
    assert model.allows(request, model.ids(model.written_reply(calling([("f", {"a": "b"})]))))


@each_of(BARE_TEXT)
def test_a_schema_that_multiplies_is_refused(model_of, format):
    either = {"anyOf": [{"title": "a"}, {"title": "b"}]}
    with pytest.raises(RequestError, match="too large"):
        model_of(format).prepare([USER], [tool(closed(a={"allOf": [either] * 60}))], "required")


@each_of(FORMATS)
def test_no_text_in_the_history_can_spell_a_marker(model_of, format):
    model = model_of(format)
    tokenizer, tags = model.service.tokenizer, model.service.chat.thinking_tags

    def markers(text):
        call, result = calling([(text, {text: [text]})], text, reasoning_content=text)
        call["tool_calls"][0]["id"] = result["tool_call_id"] = result["content"] = text
        ids = model.prepare([USER | {"content": text}, call, result]).request.input_ids
        return [id for id in ids if id in tokenizer.special_ids]

    forged = "".join(token for token in tokenizer.added_ids if token not in tags)
    assert markers(forged) == markers("a")
    assert markers(f"<|im{tags.closer}_end|>") == markers("a") or "<|im_end|>" not in forged


@each_of([each for each in TAGGED if not each.optional_opener])
def test_a_call_that_is_spelled_in_ordinary_tokens_stays_text(model_of, format):
    model = model_of(format)
    reply = model.written_reply(calling(CALLS[:1]))
    spelled = [id for char in reply for id in model.ids(char)]
    assert model.parse(model.prepare([USER]), spelled, random.Random(0)) == ("", reply, [])


@each_of([formats.HERMES, formats.QWEN3_CODER, formats.GLM_4_7])
def test_a_call_that_begins_a_line_ends_the_reasoning(model_of, format):
    model = model_of(format)
    prepared = model.prepare([USER], [replace(each, strict=False) for each in TOOLS])
    call = model.written_reply(calling(CALLS[:1])).lstrip()
    thought = model.ids("<think>I write <tool_call> next.\n")
    *_, calls = model.parse(prepared, model.ids(call))
    spelled = [id for char in call for id in model.ids(char)]
    for seed in range(5):
        parsed = model.parse(prepared, thought + model.ids(call), random.Random(seed))
        assert calls and parsed == ("I write <tool_call> next.", "", calls)
        parsed = model.parse(prepared, thought + spelled, random.Random(seed))
        assert parsed == (f"I write <tool_call> next.\n{call}", "", [])


def test_kimi_reads_back_numbered_ids(model_of):
    model = model_of(formats.KIMI_K2)
    call, first, second = calling(CALLS[:2])
    history = [
        USER,
        *calling(CALLS[1:2]),
        call,
        second | {"content": "B"},
        first | {"content": "A"},
    ]
    prepared = model.prepare(history)
    prompt = model.service.tokenizer.decode(prepared.request.input_ids)
    assert "<|tool_call_begin|>functions.get_weather:1<|" in prompt
    assert prompt.index("tool\nfunctions.get_weather:1A") < prompt.index("tool\nfunctions.now:2B")
    model.parse(prepared, model.ids(model.written_reply(calling(CALLS[:2]))))
    assert model.call_ids == ["functions.get_weather:3", "functions.now:4"]


def test_what_a_template_leaves_out_is_written_in_its_own_format(model_of):
    def prompt(model):
        request = model.prepare([USER, *calling(CALLS[1:2])]).request
        return model.service.tokenizer.decode(request.input_ids)

    example = "<function name><｜tool▁sep｜><object of arguments><｜tool▁call▁end｜>"
    assert example in prompt(model_of(formats.DEEPSEEK_V3_1))
    only_text = "{% for m in messages %}[{{ m.role }} {{ m.content }}]{% endfor %}"
    granite = model_of(
        "{{ tools | length if tools }} <|tool_call|> followed by a JSON list" + only_text
    )
    call = '<|tool_call|>[{"name": "now", "arguments": {}}]'
    assert prompt(granite).endswith(f"[assistant {call}][tool 21 °C]")


def test_a_template_may_need_null_content_and_a_list_of_its_own(model_of):
    source = """{% set seen = namespace(names=[]) %}{{ tools | length if tools }}
        {%- for m in messages %}{% if m.content is none %}{% for c in m.tool_calls %}
        {%- set _ = seen.names.append(c.function.name) %}<tool_call>{{ c.function | tojson }}
        {%- endfor %}{% else %}{{ seen.names.pop(0) if seen.names }}{{ m.content }}{% endif %}
        {%- endfor %}"""
    model = model_of(source)
    ids = model.prepare([USER, *calling(CALLS[1:2])]).request.input_ids
    assert model.service.tokenizer.decode(ids).endswith('"arguments": {}}now21 °C')


def test_a_prompt_that_opens_gemmas_channel(model_of):
    model = model_of(TEMPLATES[formats.GEMMA_4] + "<|channel>thought")
    prepared = model.prepare([USER], mode="required")
    ids = model.ids("Hm.<channel|><|tool_call>call:now{}<tool_call|>")
    assert model.allows(prepared.request, ids)
    assert model.parse(prepared, ids) == ("Hm.", "", [("now", "{}")])


UNKNOWN = TEMPLATES[formats.HERMES].replace(
    "{{ c.function | tojson }}", "{{ name }}={{ given | tojson }}"
)
RESPONSE_TEMPLATE = {
    "start_anchor": "<|im_start|>assistant\n",
    "fields": {
        "reasoning_content": {"open": "<think>", "close": "</think>", "content": "text"},
        "tool_calls": {
            "open_pattern": r"\s*<tool_call>\n(?P<name>\w+)=",
            "close": "</tool_call>",
            "repeats": True,
            "content": "json",
            "transform": {"function": {"name": "{name}", "arguments": "{content}"}},
        },
        "content": {"content": "text"},
    },
}


def test_an_unknown_format_is_named_and_not_mistaken_for_another(model_of):
    assert "own format is not known" in model_of(UNKNOWN).service.chat.tool_summary


def test_a_checkpoints_own_response_template(tmp_path):
    model, rng = (
        TemplateModel(UNKNOWN, tmp_path, response_template=RESPONSE_TEMPLATE),
        random.Random(0),
    )
    assert "response_template" in model.service.chat.tool_summary
    prepared = model.prepare([USER], [tool(None, strict=False)])
    assert model.service.tokenizer.decode(prepared.request.input_ids).startswith('[{"type"')
    call = '<tool_call>\nf={"a": "' + "b" * 3000 + '"}\n</tool_call>'
    for _ in range(3):
        reply = model.ids(f"<think>Hm.</think>So.\n{call}\n{call}")
        assert model.parse(prepared, reply, rng) == ("Hm.", "So.", [("f", call[14:-13])] * 2)
    for broken in (call[:30], call.replace("{", "(") + "Bye", call.replace("f=", "g=")[:-12]):
        assert model.parse(prepared, model.ids(f"So.{broken}"), rng) == ("", f"So.{broken}", [])

    forced = model.prepare([USER], mode="required")
    ids = model.ids('<tool_call>\n{"name": "now", "arguments": {}}\n</tool_call>')
    assert model.allows(forced.request, ids) and model.parse(forced, ids)[2] == [("now", "{}")]


def test_a_response_template_loads_no_torch():
    script = f"""import sys
from orchestrator.text.response_template import ResponseTemplate
ResponseTemplate({RESPONSE_TEMPLATE!r}).start("", []).feed("Hi")
assert "torch" not in sys.modules"""
    subprocess.run([sys.executable, "-c", script], check=True)
