"""Stop strings, reasoning and tool calls: the result never depends on how the text is split."""

import random

import pytest

from orchestrator.text.reasoning import ReasoningParser, ThinkingTags
from orchestrator.text.scanner import Scanner
from orchestrator.text.tool_formats import HERMES, LLAMA3, MISTRAL, MISTRAL_ARGS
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


def calls_of(format, pieces):
    parser = ToolCallParser(format, {"f", "get_x"}, parallel=True)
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
    ],
    ids=range(7),
)
def test_what_is_not_a_call_stays_content(format, text):
    assert calls_of(format, [text]) == (text, [])


@pytest.mark.parametrize("format", [HERMES, LLAMA3, MISTRAL, MISTRAL_ARGS])
def test_tool_calls_of_any_split_and_no_text_lost(format):
    rng = random.Random(2)
    parts = [*format.markers * 3, F, G, '{"name": "f"', ', "arguments": ', *'{}[]",;\\ \nf<']
    for _ in range(1000):
        text = "".join(rng.choices(parts, k=rng.randrange(10)))
        content, calls = calls_of(format, [text])
        assert calls_of(format, split(text, rng)) == (content, calls)
        assert calls or content == text
