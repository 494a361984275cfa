"""Stop strings, reasoning and tool calls: the result never depends on how the text is split."""

import cProfile
import json
import pstats
import random

import pytest

from orchestrator.text.reasoning import ReasoningParser, ThinkingTags
from orchestrator.text.scanner import Scanner
from orchestrator.text.tool_formats import (
    FORMATS,
    GEMMA_4,
    GLM_4_7,
    HARMONY,
    HERMES,
    LLAMA3,
    MINIMAX_M2,
    MISTRAL,
    MISTRAL_ARGS,
    QWEN3_CODER,
    Tool,
    texts_of,
)
from orchestrator.text.tool_parser import ToolCallParser


def split(text, rng):
    cuts = sorted(rng.choices(range(len(text) + 1), k=rng.randrange(len(text) + 1)))
    return [text[start:end] for start, end in zip([0, *cuts], [*cuts, len(text)], strict=True)]


def plain_search(text, stops):
    for end in range(len(text) + 1):
        if found := [stop for stop in stops if text[:end].endswith(stop)]:
            stop = max(found, key=len)
            return text[: end - len(stop)], stop
    return text, None


def test_scanner_agrees_with_a_plain_search_and_holds_the_least_it_can():
    rng = random.Random(0)
    for _ in range(2000):
        stops = [
            "".join(rng.choices("ab🦙", k=rng.randint(1, 5))) for _ in range(rng.randint(1, 4))
        ]
        text = "".join(rng.choices("ab🦙c", k=rng.randrange(20)))
        scanner, fed, shown = Scanner(*stops), "", ""
        for piece in split(text, rng):
            before, stop, rest = scanner.feed(piece)
            fed, shown = fed + piece, shown + before
            if stop:
                assert shown + stop + rest == fed
                break
            starts = (at for at in range(len(fed) + 1) for s in stops if s.startswith(fed[at:]))
            assert shown == fed[: next(starts)]
        assert (shown + scanner.flush(), stop) == plain_search(text, stops)


def fed(parser, pieces):
    return [parser.feed(piece, at == len(pieces)) for at, piece in enumerate(pieces, 1)]


def reasoning_of(pieces, opened=False):
    parser = ReasoningParser(ThinkingTags.of_template(""), opened)
    results = fed(parser, pieces)
    return tuple("".join(side) for side in zip(*results, strict=True))


@pytest.mark.parametrize(
    ("text", "opened", "expected"),
    [
        ("<think>\na\n\nb\n</think>\n\nc", False, ("a\n\nb", "c")),
        ("\n<think></think>c</think>", False, ("", "c</think>")),
        ("<think>cut off </thi", False, ("cut off </thi", "")),
        (" <thin", False, ("", " <thin")),
        ("\n\nc <think>a</think>", False, ("", "\n\nc <think>a</think>")),
        ("a</think>c", True, ("a", "c")),
    ],
)
def test_reasoning(text, opened, expected):
    assert reasoning_of([text], opened) == reasoning_of(text, opened) == expected


def test_reasoning_of_any_split():
    rng = random.Random(1)
    for _ in range(2000):
        text = "".join(rng.choices(["<think>", "</think>", "<th", "</", "\n", " ", "a"], k=6))
        opened = rng.random() < 0.3
        assert reasoning_of(split(text, rng), opened) == reasoning_of([text], opened)


_SCHEMA = {"properties": {"s": {"type": "string"}, "n": {"type": "integer"}}}
TOOLS = [Tool("f", _SCHEMA, False, {}), Tool("get_x", None, False, {})]


def calls_of(format, pieces):
    parser = ToolCallParser(format, TOOLS, parallel=True)
    content, calls = "", []
    for text, deltas in fed(parser, pieces):
        content += text
        for delta in deltas:
            if delta.name:
                calls.append((delta.name, ""))
            assert delta.index == len(calls) - 1
            calls[-1] = (calls[-1][0], calls[-1][1] + "".join(delta.arguments))
    return content, calls


TRICKY = '{"s": "}</tool_call>[TOOL_CALLS]\\"\\\\", "n": [{}]}'
F, G = f'{{"name": "f", "arguments": {TRICKY}}}', '{"name":"get_x","parameters":{}}'
XML = "<tool_call>\n<function=f>\n"
BOTH = [("f", TRICKY), ("get_x", "{}")]


@pytest.mark.parametrize(
    ("format", "text", "content", "calls"),
    [
        (HERMES, f"<tool_call>\n{F}\n</tool_call>\n<tool_call>\n{G}\n</tool_call>\n", "", BOTH),
        (HERMES, f"So:\n<tool_call>\n{F}\n</tool_call>\nDone", "So:\nDone", BOTH[:1]),
        (HERMES, f"<tool_call>{F}", "", BOTH[:1]),
        (HERMES, '<tool_call>{"arguments": {"a": 1}, "name": "f"}', "", [("f", '{"a": 1}')]),
        (HERMES, '<tool_call>{"name": "f", "arguments": "{}"}</tool_call>', "", [("f", "{}")]),
        (HERMES, '<tool_call>{"name": "f"}</tool_call>', "", [("f", "{}")]),
        (HERMES, '<tool_call>{"name": "f", "arguments": {"a": "cu', "", [("f", '{"a": "cu')]),
        (LLAMA3, f"{F}; {G}", "", BOTH),
        (LLAMA3, f"<|python_tag|>{F}\n{G}", "", BOTH),
        (MISTRAL, f"Sure[TOOL_CALLS] [{F}, {G}]", "Sure", BOTH),
        (MISTRAL, '[TOOL_CALLS][{"name": "f", "arguments": {}, "id": "x"}]', "", [("f", "{}")]),
        (MISTRAL_ARGS, f"[TOOL_CALLS]f[ARGS]{TRICKY}[TOOL_CALLS]get_x[ARGS]{{}}", "", BOTH),
        (HERMES, f"<tool_call>{F[:-1]}</tool_call> Done", " Done", BOTH[:1]),
        (HERMES, f"<tool_call>{F[:-1]} and so}}", " and so}", BOTH[:1]),
        (MISTRAL, f"[TOOL_CALLS][{F}] [1] Done", " [1] Done", BOTH[:1]),
        (QWEN3_CODER, f"{XML}<parameter=s>\na\n", "", [("f", '{"s": "a\\n')]),
        (QWEN3_CODER, f"{XML}<parameter=n>\n12", "", [("f", '{"n": 12')]),
        (QWEN3_CODER, f"{XML}<parameter=ke", "<parameter=ke", [("f", "{")]),
        (QWEN3_CODER, f"{XML}<parameter=n>1</parameter>Oops", "Oops", [("f", '{"n": 1')]),
        (QWEN3_CODER, f"{XML}<parameter=s>a</parameter></tool_call>", "", [("f", '{"s": "a"}')]),
        (GLM_4_7, "<tool_call>f\n</tool_call>Done", "Done", [("f", "{}")]),
        (GEMMA_4, '<|tool_call>call:f{s: x y,n:[1,<|"|>a', "", [("f", '{"s": "x y", "n": [1, "a')]),
    ],
)
def test_tool_calls(format, text, content, calls):
    assert calls_of(format, [text]) == calls_of(format, text) == (content, calls)


@pytest.mark.parametrize(
    ("format", "text"),
    [
        (HERMES, F),
        (HERMES, "Write <tool_call> and then </tool_call>. <tool "),
        (HERMES, '<tool_call>\n{"name": "unknown", "arguments": {}}\n</tool_call>'),
        (HERMES, "<tool_call>{" + "[" * 5000),
        (LLAMA3, '{"answer": {"name": "f"}}'),
        (LLAMA3, f"[1] For example {F}"),
        (MISTRAL_ARGS, "[TOOL_CALLS]unknown[ARGS]{}"),
        (QWEN3_CODER, "<tool_call>\n<function=unknown>\n</function>\n</tool_call>"),
        (GLM_4_7, "Write <tool_call>f and so on"),
    ],
    ids=range(9),
)
def test_what_is_not_a_call_stays_content(format, text):
    assert calls_of(format, [text]) == (text, [])


every_format = pytest.mark.parametrize(
    "format", [each for each in FORMATS if each is not HARMONY], ids=lambda each: each.name
)


def opening_of(format):
    """The text of a call of `f`, up to its arguments."""
    words = {"NAME": "f", "INDEX": "0"}
    head = (p if isinstance(p, str) else words.get(getattr(p, "name", ""), "") for p in format.head)
    own = '{"name": "f", "arguments": ' if format.call_key else "".join(head)
    return "".join(texts_of(format.opening)) + own


@every_format
def test_tool_calls_of_any_split_and_no_text_lost(format):
    rng = random.Random(2)
    parts = [*format.markers * 2, *[opening_of(format)] * 4, F, G, *'{{}[]",;:>\\ \nf<§§§§']
    for _ in range(600):
        text = "".join(rng.choices(parts, k=rng.randrange(14)))
        content, calls = calls_of(format, [text])
        assert calls_of(format, split(text, rng)) == (content, calls)
        assert calls or content == text
        assert (content + str(calls)).count("§") == text.count("§"), text


@every_format
def test_the_work_is_linear_in_the_reply(format):
    def steps(text):
        profile = cProfile.Profile()
        profile.runcall(calls_of, format, text)
        return pstats.Stats(profile).total_calls

    start = opening_of(format)
    for first, again in [(start, "{["), ("", start), (start, " "), (start, format.markers[-1])]:
        assert steps(first + again * 80) < 2.2 * steps(first + again * 40)


@pytest.mark.parametrize(
    ("schema", "text", "value"),
    [
        ({"type": "string"}, "007", "007"),
        ({"type": "string"}, "null", "null"),
        ({"type": "string"}, '"a"', '"a"'),
        ({"type": "integer"}, " 7 ", 7),
        ({"type": "integer"}, "seven", "seven"),
        ({"type": "number"}, "NaN", "NaN"),
        ({"type": "boolean"}, "True", True),
        ({"type": ["string", "null"]}, "null", None),
        ({"type": ["string", "null"]}, "nullable", "nullable"),
        ({"type": ["string", "null"]}, "3", "3"),
        ({"enum": ["1", "2"]}, "1", "1"),
        ({"anyOf": [{"$ref": "#/$defs/text"}, {"type": "number"}]}, "3", 3),
        ({"anyOf": [{"$ref": "#/$defs/text"}, {"$ref": "#/properties/a"}]}, "[3]", "[3]"),
        ({"type": "array"}, '["</parameter>"]', ["</parameter>"]),
        ({}, '{"b": 1}', {"b": 1}),
        ({}, "{b}", "{b}"),
    ],
)
def test_bare_text_takes_its_type_from_the_schema(schema, text, value):
    tool = Tool(
        "f", {"properties": {"a": schema}, "$defs": {"text": {"type": "string"}}}, False, {}
    )
    reply = f'{opening_of(MINIMAX_M2)}<parameter name="a">{text}</parameter></invoke>'
    _, (call,) = ToolCallParser(MINIMAX_M2, [tool], True).feed(reply, True)
    assert json.dumps(json.loads("".join(call.arguments))) == json.dumps({"a": value})


def test_a_string_streams_before_it_closes():
    parser = ToolCallParser(QWEN3_CODER, TOOLS, True)
    parser.feed(f"{XML}<parameter=s>\nOne", False)
    assert "".join(parser.feed(' "two"\n', False)[1][0].arguments) == r" \"two\""
