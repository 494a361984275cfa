import json
from functools import cache

import pytest

from engine_core.sampling.grammars import GrammarCompiler
from tests.support.sampling import EOS, real_vocabulary
from wire_protocol.request import SamplingParams

NUMBER = {"type": "json_schema", "json_schema": {"type": "integer"}}
ANY_TEXT = {"type": "any_text"}


@cache
def compiler():
    return GrammarCompiler(real_vocabulary())


def accepts(structural_tag, text):
    grammar = compiler().start(SamplingParams(structural_tag=json.dumps(structural_tag)))
    for token in [*real_vocabulary().encode(text), EOS]:
        if not grammar.bitmask()[token // 8] >> token % 8 & 1:
            return False
        grammar.consume(token)
    return True


def structures(triggers, *ends):
    given = [{"begin": begin, "schema": {"type": "integer"}, "end": end} for begin, end in ends]
    return {"type": "structural_tag", "structures": given, "triggers": triggers}


def shaped(kind, **fields):
    return {"type": "structural_tag", "format": {"type": kind, **fields}}


def tag(begin, content, end):
    return {"type": "tag", "begin": begin, "content": content, "end": end}


CALL = tag("<tool_call>\n", NUMBER, "\n</tool_call>")
ONE = "<tool_call>\n1\n</tool_call>"
CASES = {
    "text triggers": (
        structures(["<fn="], ("<fn=a>", "</fn>"), ("<fn=ab>", "</fn>")),
        ["", "no call", "so <fn=a>1</fn> and <fn=ab>2</fn>.", "<think>hm</think><fn=a>1</fn>"],
        ["<fn=c>1</fn>", "x <fn=a>y</fn>", "<fn=a>1"],
    ),
    "special triggers": (
        structures(["<tool_call>"], ("<tool_call>\n", "\n</tool_call>")),
        ["text", f"<think>\nhm\n</think>\n{ONE}\n{ONE}"],
        ["<tool_call>x", "<tool_call>\n1"],
    ),
    "a trigger that is part of a special token": (
        structures(["<tool"], ("<tool_call>\n", "\n</tool_call>")),
        [f"so {ONE}"],
        ["<tool_call>x"],
    ),
    "at least one": (
        shaped("triggered_tags", triggers=["<tool_call>"], tags=[CALL], at_least_one=True),
        [ONE, f"{ONE} and {ONE}."],
        ["", f"so {ONE}"],
    ),
    "stop after first": (
        shaped("triggered_tags", triggers=["<tool_call>"], tags=[CALL], stop_after_first=True),
        ["text", f"so {ONE}"],
        [f"{ONE}.", ONE * 2],
    ),
    "separated": (
        shaped("tags_with_separator", tags=[CALL], separator="\n", at_least_one=True),
        [ONE, f"{ONE}\n{ONE}"],
        ["", ONE * 2],
    ),
    "thinking, then an answer": (
        shaped("sequence", elements=[tag("<think>", ANY_TEXT, "\n</think>"), NUMBER]),
        ["<think>a\nb\n</think>4"],
        ["4", "<think>a</think>4", "<think>\n</think>x"],
    ),
    "free text up to a plain end": (
        shaped("sequence", elements=[tag("[", ANY_TEXT, "]]"), {"type": "regex", "pattern": "a/"}]),
        ["[x]y]]a/"],
        ["[x]]y]]a/"],
    ),
    "alternatives": (
        shaped(
            "or",
            elements=[
                {"type": "const_string", "value": 'é"\\😀'},
                {"type": "grammar", "grammar": 'root ::= "b"+'},
            ],
        ),
        ['é"\\😀', "bbb"],
        ["", "c"],
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_accepts_only_what_the_tags_describe(name):
    structural_tag, good, bad = CASES[name]
    assert [text for text in good + bad if accepts(structural_tag, text)] == good
