"""The grammars, run by the engine's own matcher, against the parser that reads their output."""

import json
import random

import pytest
import tokenizers

from engine_core.sampling.grammars import GrammarCompiler
from engine_core.sampling.vocabulary import Vocabulary
from orchestrator.text.detokenizer import Detokenizer
from orchestrator.text.tokenizer import Tokenizer
from orchestrator.text.tool_formats import HERMES, LLAMA3, MISTRAL, MISTRAL_ARGS, Tool
from orchestrator.text.tool_grammar import ToolGrammar
from orchestrator.text.tool_parser import ToolCallParser
from tests.support.scripted_pools import EOS, ids_of, model_folder
from wire_protocol.request import SamplingParams

SCHEMA = {
    "properties": {"unit": {"$ref": "#/$defs/unit"}},
    "required": ["unit"],
    "additionalProperties": False,
    "$defs": {"unit": {"enum": ["C", "F"]}},
}
TOOLS = [Tool("get", SCHEMA, True, {}), Tool("get_time", None, False, {})]
VALID = [("get", {"unit": "C"}), ("get", {"unit": "F"}), ("get_time", {})]
SIZE = 49160

every_format = pytest.mark.parametrize("format", [HERMES, LLAMA3, MISTRAL, MISTRAL_ARGS])


@pytest.fixture(scope="module", params=["markers are text", "markers are tokens"])
def model(request, tmp_path_factory):
    folder = model_folder()
    if request.param == "markers are tokens":
        backend = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
        backend.add_tokens(["<tool_call>", "</tool_call>"])
        backend.add_special_tokens(["<|python_tag|>", "[TOOL_CALLS]", "[ARGS]"])
        folder = tmp_path_factory.mktemp("markers")
        backend.save(str(folder / "tokenizer.json"))
    return Tokenizer(folder), GrammarCompiler(Vocabulary(folder, SIZE, frozenset([EOS])))


def allowed(grammar):
    mask = grammar.bitmask()
    set_bytes = [(at, byte) for at, byte in enumerate(mask) if byte]
    return [at * 8 + bit for at, byte in set_bytes for bit in range(8) if byte >> bit & 1]


def accepts(model, lark, text):
    tokenizer, compiler = model
    grammar = compiler.start(SamplingParams(ebnf=lark))
    for token in [*ids_of(text, tokenizer), EOS]:
        if not grammar.bitmask()[token // 8] >> token % 8 & 1:
            return False
        grammar.consume(token)
    return True


def written(format, unit):
    arguments = json.dumps({"unit": unit})
    if format.arguments_marker:
        call = f"get{format.arguments_marker}{arguments}"
    else:
        call = f'{{"name": "get", "{format.arguments_key}": {arguments}}}'
    return "".join([*format.opening, call, *format.closing])


@every_format
@pytest.mark.parametrize("parallel", [False, True])
def test_whatever_the_grammar_allows_parses_as_valid_calls(model, format, parallel):
    (tokenizer, compiler), rng = model, random.Random(0)
    lark = ToolGrammar(format, TOOLS, parallel, tokenizer.added_ids).calls_only()
    for _ in range(5):
        grammar, detokenizer = compiler.start(SamplingParams(ebnf=lark)), Detokenizer(tokenizer)
        text = ""
        while EOS not in (tokens := allowed(grammar)) or (len(tokens) > 1 and rng.random() < 0.4):
            token = rng.choice([token for token in tokens if token != EOS])
            grammar.consume(token)
            text += detokenizer.feed(token)
        parser = ToolCallParser(format, {"get", "get_time"}, parallel=True)
        content, calls = parser.feed(text, is_last=True)
        assert content == ""
        assert len(calls) == 1 or (parallel and calls)
        assert all((call.name, json.loads("".join(call.arguments))) in VALID for call in calls)


@every_format
def test_optional_calls_still_follow_their_schema(model, format):
    grammar = ToolGrammar(format, TOOLS, True, model[0].added_ids)
    good, bad = written(format, "C"), written(format, "K")
    or_text, or_json = grammar.calls_or_text(), grammar.calls_or_json('{"type": "integer"}')
    for lark, answer in [(or_text, "It is <warm>.\nBye"), (or_json, "21")]:
        assert [accepts(model, lark, text) for text in (answer, good, bad)] == [True, True, False]
    assert not accepts(model, or_json, "warm")
    if format.needs_opener:
        assert accepts(model, or_text, f"Let me look.\n{good}")
