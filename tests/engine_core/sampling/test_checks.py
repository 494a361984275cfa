import asyncio
import json
import subprocess
import sys
from functools import cache
from pathlib import Path

import pytest

from engine_core.loading.model_files import fetch_model
from engine_core.sampling import trial_compilation
from engine_core.sampling.checks import SamplingChecks
from tests.support.sampling import (
    EOS,
    make_sequence,
    next_id,
    preferring,
    real_sampler,
    real_vocabulary,
)
from wire_protocol.errors import RequestError
from wire_protocol.request import SamplingParams, TokenizedGenerateReqInput


@cache
def checks():
    folder = fetch_model("HuggingFaceTB/SmolLM2-135M-Instruct", weights=False)
    return SamplingChecks(folder, 49152, frozenset({EOS}))


def check(request):
    asyncio.run(checks().check(request))


def processor(name, **params):
    return {"custom_logit_processor": name, "custom_params": params}


def tagged(**fields):
    return {"structural_tag": json.dumps({"type": "structural_tag", **fields})}


@pytest.mark.parametrize(
    "fields",
    [
        {"json_schema": "true"},
        {"json_schema": '{"type": "object"}'},
        {"regex": ""},
        {"ebnf": 'root ::= "a"'},
        tagged(structures=[{"begin": "<a>", "schema": {}, "end": ""}], triggers=["<a"]),
        processor("bad_words", words=["cat"]),
    ],
)
def test_accepts(fields):
    request = make_sequence(**fields).request
    assert checks().is_needed(request)
    check(request)


@pytest.mark.parametrize(
    ("fields", "field", "cause"),
    [
        ({"json_schema": "{"}, "json_schema", "truncated"),
        ({"json_schema": "[]"}, "json_schema", "must be an object"),
        ({"json_schema": '{"uniqueItems": true}'}, "json_schema", "uniqueItems"),
        ({"json_schema": '{"enum": []}'}, "json_schema", "(?i)unsatisfiable"),
        ({"json_schema": '{"items":' * 5000 + "{}" + "}" * 5000}, "json_schema", "recursion"),
        ({"regex": "a" * 600_000}, "regex", "longer than"),
        ({"regex": "("}, "regex", "unclosed group"),
        ({"regex": "\ud800"}, "regex", "surrogate"),
        ({"ebnf": "root ::= missing"}, "ebnf", "missing"),
        ({"ebnf": "start: <no_such_token>"}, "ebnf", "no_such_token"),
        ({"ebnf": "start: start"}, "ebnf", "Cannot follow"),
        ({"ebnf": "root ::= " + "[a] " * 20_000}, "ebnf", "characters"),
        ({"regex": "a", "json_schema": "{}"}, "regex", "only one"),
        (tagged(), "structural_tag", "either format"),
        (tagged(format={"type": "qwen_xml_parameter"}), "structural_tag", "qwen_xml_parameter"),
        (tagged(structures=[{"begin": "a", "end": ""}], triggers=["b"]), "structural_tag", "'a'"),
        ({"thinking_budget": 5}, "thinking_budget", "thinking tokens"),
        (processor('{"callable": "80049500"}'), "custom_logit_processor", "never loaded"),
        (processor("os:system"), "custom_logit_processor", "no_repeat_ngram"),
        (processor("allowed_tokens", token_ids=[49152]), "custom_params", "49151"),
        (processor("banned_tokens", token_ids=[1], extra=1), "custom_params", "extra"),
        (processor("bad_words", words=[" "]), "custom_params", "words"),
        (processor("no_repeat_ngram"), "custom_params", "ngram_size"),
        ({"custom_params": {"a": 1}}, "custom_params", "needs a custom_logit_processor"),
    ],
)
def test_refuses_by_field_and_cause(fields, field, cause):
    request = make_sequence(**fields).request
    assert checks().is_needed(request)
    with pytest.raises(RequestError, match=cause) as refusal:
        check(request)
    assert (refusal.value.field, refusal.value.status) == (field, 400)


@pytest.mark.parametrize("name", ["rule_", "TERMINAL_"])
def test_a_long_chain_of_rules_does_not_overflow_the_stack(name):
    chain = "".join(f"{name}{link}: (((({name}{link + 1}))))\n" for link in range(5000))
    sequence = make_sequence(ebnf=f'start: {name}0\n{chain}{name}5000: "7"')
    check(sequence.request)
    assert [next_id(real_sampler(), preferring(), sequence)] == real_vocabulary().encode("7")


SHORT_AND_COSTLY = "(?i)" + r"[\s\S]" * 2700


@pytest.mark.parametrize("pattern", ["a?" * 100_000, SHORT_AND_COSTLY], ids=["long", "short"])
def test_a_grammar_is_refused_for_its_cost(monkeypatch, pattern):
    monkeypatch.setattr("engine_core.sampling.checks._MAX_SECONDS", 0.25)
    with pytest.raises(RequestError, match="compiling it takes over"):
        check(make_sequence(regex=pattern).request)


def test_a_lenient_schema_that_costs_too_much_keeps_its_outline(monkeypatch):
    monkeypatch.setattr("engine_core.sampling.checks._MAX_SECONDS", 0.25)
    lenient = {"x-guidance": {"lenient": True}}
    schema = {"type": "string", "pattern": SHORT_AND_COSTLY} | lenient
    request = make_sequence(json_schema=json.dumps(schema)).request
    check(request)
    assert json.loads(request.sampling_params.json_schema) == {"type": ["string"]} | lenient


def test_slow_grammars_let_others_pass_and_stop_when_cancelled(monkeypatch):
    monkeypatch.setattr("engine_core.sampling.checks._MAX_SECONDS", 1e9)

    async def overtake():
        endless = [make_sequence(regex=SHORT_AND_COSTLY * 30 + end).request for end in "ab"]
        slow = [asyncio.create_task(checks().check(request)) for request in endless]
        await asyncio.sleep(0)
        await checks().check(make_sequence(regex="overtakes").request)
        assert all(task.cancel() for task in slow)

    asyncio.run(overtake())
    checks()._slow._threads.submit(int).result()  # which an endless trial would never let run


def test_a_trial_process_that_died_while_idle_is_replaced():
    check(make_sequence(regex="before").request)
    for trier in trial_compilation._idle:
        trier._process.kill()
        trier._process.wait()
    check(make_sequence(regex="after").request)


def test_a_plain_request_needs_no_check():
    assert not checks().is_needed(make_sequence(top_k=5, presence_penalty=1.0).request)


def test_imports_no_tensor_library():
    code = "import sys, engine_core.sampling.checks; print({'torch', 'numba'} & {*sys.modules})"
    output = subprocess.check_output([sys.executable, "-c", code], cwd=Path(__file__).parents[3])
    assert output.strip() == b"set()"


def test_one_tenants_trials_hold_up_neither_a_known_grammar_nor_another_tenant(monkeypatch):
    def trial(seconds, vocabulary, field, text, abandoned):
        return not text.startswith("endless") or not abandoned.wait()

    def request(regex, tenant):
        params = SamplingParams(regex=regex)
        return TokenizedGenerateReqInput(sampling_params=params, tenant=tenant)

    async def overtake():
        await checks().check(request("known", "busy"))
        endless = [checks().check(request(f"endless{index}", "busy")) for index in range(8)]
        tasks = [*map(asyncio.create_task, endless)]
        await asyncio.sleep(0)
        await checks().check(request("known", "busy"))
        await checks().check(request("new", "other"))
        assert not any(task.done() for task in tasks)

    monkeypatch.setattr("engine_core.sampling.checks.compiles_within", trial)
    asyncio.run(overtake())
