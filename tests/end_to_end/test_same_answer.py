"""`--disaggregate always` and `never` give the same answer, in every field."""

import math
import random

import pytest

from tests.support.live import live_endpoint
from tests.support.tiny_models import BASE_CONFIG, EOS_TOKEN_ID, VOCAB_SIZE, make_tiny_model

# These say where and how fast a request ran.
INCIDENTAL = {"route", "e2e_latency", "created"}

rng = random.Random(0)
PROMPT = rng.choices(range(3, VOCAB_SIZE), k=40)
EMBEDS = [[rng.gauss(0, 0.25) for _ in range(BASE_CONFIG["hidden_size"])] for _ in range(20)]
SCORED = {"logprob_start_len": 0, "top_logprobs_num": 3, "return_text_in_logprobs": True}
SCHEMA = '{"type":"array","items":{"type":"boolean"},"minItems":1,"maxItems":2}'
TAG = (
    '{"type":"structural_tag","format":{"type":"tag","begin":"<a>",'
    '"content":{"type":"regex","pattern":"[0-9]{3}"},"end":"</a>"}}'
)
ENDS = {"ignore_eos": False, "max_new_tokens": 300}

# name: (sampling_params, other fields, (finish type, completion tokens or None))
CASES = {
    "greedy": ({"temperature": 0}, {}, ("length", 12)),
    "seeded": ({"temperature": 0.8, "top_k": 20, "top_p": 0.9, "min_p": 0.01}, {}, ("length", 12)),
    "zero tokens": ({"max_new_tokens": 0}, SCORED, ("length", 0)),
    "one token": ({"max_new_tokens": 1}, SCORED, ("length", 1)),
    "two tokens": ({"max_new_tokens": 2}, {}, ("length", 2)),
    "EOS first": (ENDS | {"logit_bias": {EOS_TOKEN_ID: 100}}, {}, ("stop", 1)),
    "EOS second": (
        ENDS | {"logit_bias": {EOS_TOKEN_ID: 100}, "min_new_tokens": 1},
        {},
        ("stop", 2),
    ),
    "stop token first": ({"logit_bias": {9: 100}, "stop_token_ids": [9]}, {}, ("stop", 1)),
    "stop string is the first token": ({"regex": "abcdef", "stop": "a"}, {}, ("stop", 1)),
    "stop string from the first token": ({"regex": "abcdef", "stop": "abc"}, {}, ("stop", 3)),
    "character from the first token": (ENDS | {"regex": "🦙é"}, {}, ("stop", 7)),
    "JSON schema": (ENDS | {"json_schema": SCHEMA}, {}, ("stop", None)),
    "regex": (ENDS | {"regex": "[a-z]{5}[0-9]{4}"}, {}, ("stop", 10)),
    "EBNF": (ENDS | {"ebnf": 'root ::= "(" [a-z] [a-z] ")"'}, {}, ("stop", 5)),
    "structural tag": (ENDS | {"structural_tag": TAG}, {}, ("stop", 11)),
    "n": ({"n": 3}, SCORED, ("length", 12)),
    "n of one token": ({"n": 3, "max_new_tokens": 1}, {}, ("length", 1)),
    "n with some EOS first": (ENDS | {"n": 8, "regex": "[ab]{0,3}"}, {}, ("stop", None)),
    "prompt logprobs": ({}, SCORED | {"logprob_start_len": 21}, ("length", 12)),
    "token_ids_logprob": ({}, SCORED | {"token_ids_logprob": [2, 7]}, ("length", 12)),
    "hidden states": ({}, {"return_hidden_states": True}, ("length", 12)),
    "input_embeds": ({}, {"input_ids": None, "input_embeds": EMBEDS}, ("length", 12)),
    "one-token prompt": ({}, SCORED | {"input_ids": [5]}, ("length", 12)),
    "processor": (
        {"custom_params": {"ngram_size": 1}, "logit_bias": {9: 50}},
        {"custom_logit_processor": "no_repeat_ngram"},
        ("length", 12),
    ),
    "penalties": (
        {"frequency_penalty": 2, "presence_penalty": 1, "repetition_penalty": 1.5}
        | {"logit_bias": {9: 12, 10: 12}},
        {},
        ("length", 12),
    ),
    "penalty window": (
        {"repetition_penalty": 20, "penalty_window": 2, "logit_bias": {9: 20}, "typical_p": 0.9},
        {},
        ("length", 12),
    ),
}


@pytest.fixture(scope="module")
def endpoints(tmp_path_factory):
    model = make_tiny_model("llama", tmp_path_factory.mktemp("model"))
    with (
        live_endpoint(model, disaggregate="always") as always,
        live_endpoint(model, disaggregate="never") as never,
    ):
        yield always, never


def assert_same(left, right, path="reply"):
    if isinstance(left, dict):
        assert left.keys() == right.keys(), path
        for key in left.keys() - INCIDENTAL:
            assert_same(left[key], right[key], f"{path}.{key}")
    elif isinstance(left, list):
        for index, pair in enumerate(zip(left, right, strict=True)):
            assert_same(*pair, f"{path}[{index}]")
    elif isinstance(left, float):
        assert math.isclose(left, right, abs_tol=0.02), path
    else:
        assert left == right, path


def body_for(salt, sampling, fields):
    params = {"max_new_tokens": 12, "ignore_eos": True, "seed": 5} | sampling
    body = {"rid": "a", "input_ids": PROMPT, "return_logprob": True, "cache_salt": salt}
    return body | {"sampling_params": params} | fields


def choices_of(reply):
    return reply if isinstance(reply, list) else [reply]


@pytest.mark.parametrize("name", CASES)
def test_generate(endpoints, name):
    sampling, fields, (finish, length) = CASES[name]
    body = body_for(name, sampling, fields)
    split, together = (choices_of(endpoint.post("/generate", body)) for endpoint in endpoints)
    assert_same(split, together)
    for choice, other in zip(split, together, strict=True):
        meta = choice["meta_info"]
        assert meta["finish_reason"]["type"] == finish
        assert length in (None, meta["completion_tokens"])
        assert other["meta_info"]["route"]["bootstrap_room"] is None
        if meta["completion_tokens"] > 1:
            assert meta["route"]["transferred_tokens"] == meta["prompt_tokens"]


@pytest.mark.parametrize("name", CASES)
def test_every_event_of_a_stream(endpoints, name):
    sampling, fields, _ = CASES[name]
    body = body_for(f"{name}, streamed", sampling, fields) | {"stream": True}
    split, together = (
        sorted(endpoint.call("/generate", body).events, key=lambda event: event.get("index", 0))
        for endpoint in endpoints
    )
    assert_same(split, together)


def test_a_chat_with_a_forced_call(endpoints):
    parameters = {"properties": {"on": {"type": "boolean"}}, "additionalProperties": False}
    body = {
        "rid": "a",
        "messages": [{"role": "user", "content": "Hi"}],
        "tools": [{"type": "function", "function": {"name": "lamp", "parameters": parameters}}],
        "tool_choice": {"type": "function", "function": {"name": "lamp"}},
        "logprobs": True,
        "seed": 1,
        "n": 2,
    }
    replies = [endpoint.post("/v1/chat/completions", body) for endpoint in endpoints]
    for reply in replies:
        for choice in reply["choices"]:
            assert choice["message"]["tool_calls"][0].pop("id")  # which is random
    assert_same(*replies)


def test_a_session_equals_its_whole_prompt_and_reuses_kv(endpoints):
    def converse(endpoint):
        session = {"id": endpoint.post("/open_session", {})}
        first = endpoint.post("/generate", body_for("session", {}, {"session_params": session}))
        fields = {"rid": "b", "input_ids": [7, 8], "session_params": session | {"rid": "a"}}
        second = endpoint.post("/generate", body_for("session", {}, fields))
        assert second["meta_info"].pop("cached_tokens") >= 32  # more where decode's pages are near
        whole = {"rid": "b", "input_ids": [*PROMPT, *first["output_ids"], 7, 8]}
        alone = endpoint.post("/generate", body_for("no session", {}, whole))
        assert alone["meta_info"].pop("cached_tokens") == 0
        assert_same(second, alone)
        return [first, second]

    assert_same(*map(converse, endpoints))


def test_choices_that_outgrow_the_pool_finish_and_count_their_retractions(endpoints):
    for endpoint in endpoints:
        reply = endpoint.post("/generate", body_for("full", {"n": 8, "max_new_tokens": 300}, {}))
        assert {len(choice["output_ids"]) for choice in reply} == {300}
        assert any(choice["meta_info"]["num_retractions"] for choice in reply)
