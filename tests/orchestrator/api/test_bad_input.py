import asyncio
import copy
import gzip
import math
import random

import msgspec
import pytest

from wire_protocol.config import limits
from wire_protocol.errors import RequestError
from wire_protocol.request import SamplingParams, TokenizedGenerateReqInput

COMPLETIONS, CHAT, GENERATE = "/v1/completions", "/v1/chat/completions", "/generate"
MINIMAL = {
    COMPLETIONS: {"prompt": "Hi"},
    CHAT: {"messages": [{"role": "user", "content": "Hi"}]},
    GENERATE: {"text": "Hi"},
    "/tokenize": {"prompt": "Hi"},
    "/detokenize": {"tokens": [1]},
    "/abort_request": {"rid": "x"},
}
TOOL = {"type": "function", "function": {"name": "f", "parameters": {"type": "object"}}}
OTHER_TOOL = {"type": "function", "function": {"name": "g"}}
HUGE_SCHEMA = {"enum": ["a" * limits.MAX_SCHEMA_BYTES]}
LONG = {"text": None, "input_ids": [5] * 8000}
ALL_SCORED = {"return_logprob": True, "logprob_start_len": 0}
IMAGE = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AA=="}}


def nested(depth):
    return {"a": nested(depth - 1)} if depth else 1


def sampling(**params):
    return {"sampling_params": params}


def schema_format(schema):
    strict = {"schema": schema, "strict": True}
    return {"response_format": {"type": "json_schema", "json_schema": strict}}


def with_part(part):
    return {"messages": [{"role": "user", "content": [part]}]}


def with_parameters(parameters):
    strict = {"name": "f", "parameters": parameters, "strict": True}
    return {"tools": [{"type": "function", "function": strict}]}


REFUSALS = [
    (COMPLETIONS, {"prompt": None}, "prompt"),
    (COMPLETIONS, {"prompt": ""}, "prompt"),
    (COMPLETIONS, {"prompt": []}, "prompt"),
    (COMPLETIONS, {"prompt": ["fine", ""]}, "prompt"),
    (COMPLETIONS, {"prompt": [[1], [49152]]}, "prompt"),
    (COMPLETIONS, {"prompt": [-1]}, "prompt"),
    (COMPLETIONS, {"prompt": [1, "a"]}, "prompt"),
    (COMPLETIONS, {"prompt": [5] * 8192}, "prompt"),
    (COMPLETIONS, {"prompt": "a " * 1_000_000}, "prompt"),
    (COMPLETIONS, {"prompt": ["a"] * (limits.MAX_BATCH_CHOICES + 1)}, "prompt"),
    (COMPLETIONS, {"prompt": ["a"] * 9, "n": limits.MAX_N}, "n"),
    (COMPLETIONS, {"max_tokens": 8192}, "max_tokens"),
    (COMPLETIONS, {"max_tokens": -1}, "max_tokens"),
    (COMPLETIONS, {"max_tokens": "5"}, "max_tokens"),
    (COMPLETIONS, {"max_tokens": 1, "min_tokens": 2}, "min_tokens"),
    (COMPLETIONS, {"temperature": -0.1}, "temperature"),
    (COMPLETIONS, {"top_p": -0.1}, "top_p"),
    (COMPLETIONS, {"n": 0}, "n"),
    (COMPLETIONS, {"n": True}, "n"),
    (COMPLETIONS, {"seed": 2**64}, "seed"),
    (COMPLETIONS, {"priority": 2**40}, "priority"),
    (COMPLETIONS, {"stop": ["a", ""]}, "stop"),
    (COMPLETIONS, {"stop": "a" * (limits.MAX_STOP_CHARS + 1)}, "stop"),
    (COMPLETIONS, {"stop": ["a"] * (limits.MAX_STOP_STRINGS + 1)}, "stop"),
    (COMPLETIONS, {"stop_token_ids": [10**6]}, "stop_token_ids"),
    (COMPLETIONS, {"logit_bias": {"cat": 1}}, "logit_bias"),
    (COMPLETIONS, {"logit_bias": {"49152": 1}}, "logit_bias"),
    (COMPLETIONS, {"logit_bias": {"1": 101}}, "logit_bias"),
    (COMPLETIONS, {"logprobs": limits.MAX_TOP_LOGPROBS + 1}, "logprobs"),
    (COMPLETIONS, {"routed_dp_rank": 2}, "routed_dp_rank"),
    (COMPLETIONS, {"data_parallel_rank": 0, "routed_dp_rank": 1}, "routed_dp_rank"),
    (COMPLETIONS, {"regex": "("}, "regex"),
    (COMPLETIONS, {"regex": "a", "ebnf": 'start: "a"'}, "regex"),
    (COMPLETIONS, {"custom_logit_processor": '{"callable": "8004"}'}, "custom_logit_processor"),
    (COMPLETIONS, {"custom_params": nested(limits.MAX_NESTING + 1)}, "custom_params"),
    (COMPLETIONS, {"custom_params": {"a": 2**70}}, "custom_params"),
    (COMPLETIONS, {"best_of": 2}, "best_of"),
    (COMPLETIONS, {"suffix": "end"}, "suffix"),
    (COMPLETIONS, {"temprature": 1}, "temprature"),
    (COMPLETIONS, {"stream_options": {"colour": 1}}, "stream_options.colour"),
    (CHAT, {"messages": []}, "messages"),
    (CHAT, {"messages": "Hi"}, "messages"),
    (CHAT, {"messages": [{"role": "king", "content": "Hi"}]}, "messages[0].role"),
    (CHAT, {"messages": [{"role": "user"}]}, "messages[0].content"),
    (CHAT, with_part(IMAGE), "messages"),
    (CHAT, with_part({"type": "text"}), "messages[0].content[0].text"),
    (CHAT, {"max_completion_tokens": 8192}, "max_completion_tokens"),
    (CHAT, {"top_logprobs": 2}, "top_logprobs"),
    (CHAT, {"structured_outputs": {"choice": []}}, "structured_outputs.choice"),
    (CHAT, {"guided_regex": "("}, "guided_regex"),
    (CHAT, {"guided_regex": "a", "guided_choice": ["a"]}, "guided_choice"),
    (CHAT, {"allowed_token_ids": []}, "allowed_token_ids"),
    (CHAT, {"bad_words": ["a"], "allowed_token_ids": [1]}, "allowed_token_ids"),
    (CHAT, {"bad_words": [1]}, "bad_words"),
    (CHAT, {"prompt_logprobs": -1}, "prompt_logprobs"),
    (CHAT, {"prompt_logprobs": 1, "stream": True}, "prompt_logprobs"),
    (CHAT, {"messages": [{"role": "user", "content": "", "images": ["a"]}]}, "messages[0].images"),
    (CHAT, {"chat_template": "{{ 1 }}"}, "chat_template"),
    (CHAT, {"chat_template_kwargs": {"messages": []}}, "chat_template_kwargs"),
    (CHAT, {"reasoning_effort": "high"}, "reasoning_effort"),
    (CHAT, schema_format({"type": "nonsense"}), "response_format"),
    (CHAT, schema_format(HUGE_SCHEMA), "response_format.json_schema.schema"),
    (CHAT, {"tool_choice": "required"}, "tool_choice"),
    (CHAT, {"tools": [TOOL, TOOL]}, "tools[1].function.name"),
    (CHAT, {"tools": [TOOL], "tool_choice": OTHER_TOOL}, "tool_choice"),
    (CHAT, {"tools": [TOOL], "tool_choice": "required", "regex": "a"}, "tool_choice"),
    (CHAT, with_parameters({"$ref": "#/nowhere"}) | {"tool_choice": "required"}, "tools"),
    (GENERATE, {"text": None}, "text"),
    (GENERATE, {"text": ["a", 1]}, "text"),
    (GENERATE, {"text": ["a", None]}, "text"),
    (GENERATE, {"input_ids": [1]}, "input_ids"),
    (GENERATE, {"text": ["a", "b"], "rid": ["x"]}, "rid"),
    (GENERATE, {"text": ["a"] * 1000, "token_ids_logprob": [0] * 10**5}, "token_ids_logprob"),
    (GENERATE, {"text": None, "input_embeds": [[0.0]]}, "input_embeds"),
    (GENERATE, {"text": None, "input_embeds": [[1e39] * 576]}, "input_embeds"),
    (GENERATE, sampling(top_k=-2), "sampling_params.top_k"),
    (GENERATE, sampling(stop_regex="a"), "sampling_params.stop_regex"),
    (GENERATE, sampling(json_schema="{"), "sampling_params.json_schema"),
    (GENERATE, {"return_logprob": True, "logprob_start_len": 1}, "logprob_start_len"),
    (GENERATE, LONG | ALL_SCORED | {"token_ids_logprob": [1] * 4096}, "logprob_start_len"),
    (GENERATE, LONG | sampling(n=128) | {"return_hidden_states": True}, "return_hidden_states"),
    (COMPLETIONS, {"prompt": [5] * 8000, "echo": True, "logprobs": 128, "n": 8}, "echo"),
    (GENERATE, {"top_logprobs_num": 1}, "top_logprobs_num"),
    (GENERATE, {"output_ids": [1]}, "output_ids"),
    (GENERATE, {"leg": 2}, "leg"),
    (GENERATE, {"background": True}, "background"),
    (GENERATE, {"lora_path": "mine"}, "lora_path"),
    ("/tokenize", {"prompt": "a" * (limits.MAX_TEXT_CHARS + 1)}, "prompt"),
    ("/detokenize", {"tokens": [2**40]}, "tokens"),
    ("/abort_request", {"rid": None}, "rid"),
]


@pytest.mark.parametrize(("path", "change", "param"), REFUSALS)
def test_refusal_names_the_field_and_nothing_runs(endpoint, path, change, param):
    answer = endpoint.call(path, MINIMAL[path] | change)
    error = answer.json["error"]
    assert (answer.status, error["type"], error["param"]) == (400, "invalid_request_error", param)
    assert param in error["message"]
    assert not endpoint.pools.handles


@pytest.mark.parametrize(
    "body",
    [
        *(b"", b"{", b"[]", b'{"prompt": "\xff"}', b'{"prompt": "\\ud800"}'),
        *(b'{"temperature": NaN}', b'{"temperature": 1e999}'),
        b'{"a":' + b"[" * 100_000 + b"]" * 100_000 + b"}",
        b'{"prompt":[' + b"[]," * limits.MAX_JSON_CONTAINERS + b"[]]}",
        b"{" + b'"a":1,' * limits.MAX_JSON_KEYS + b'"a":1}',
        b'{"stop":[' + b'"a",' * (limits.MAX_JSON_QUOTES // 2) + b'"a"]}',
        b'{"prompt":[' + b"1," * limits.MAX_JSON_VALUES + b"1,1]}",
    ],
    ids=lambda body: repr(body[:24]),
)
def test_malformed_bodies(endpoint, body):
    answer = endpoint.call(COMPLETIONS, body)
    assert (answer.status, answer.json["error"]["message"][:9]) == (400, "The body ")


def test_other_statuses_have_the_same_shape(endpoint):
    too_large = str(limits.MAX_BODY_BYTES + 1)
    inflating = gzip.compress(b" " * (limits.MAX_BODY_BYTES + 1), compresslevel=1)
    answers = [
        endpoint.call(CHAT, MINIMAL[CHAT] | {"model": "other"}),
        endpoint.call("/nowhere"),
        endpoint.call(CHAT),
        endpoint.call(CHAT, b"", {"Content-Length": too_large}),
        endpoint.call(CHAT, inflating, {"Content-Encoding": "gzip"}),
    ]
    assert [answer.status for answer in answers] == [404, 404, 405, 413, 413]
    assert {tuple(answer.json["error"]) for answer in answers} == {
        ("message", "type", "param", "code")
    }
    assert answers[0].json["error"]["code"] == "model_not_found"


@pytest.mark.parametrize("value", ["2", "two"])
def test_bad_rank_header(endpoint, value):
    answer = endpoint.call(GENERATE, MINIMAL[GENERATE], {"X-Data-Parallel-Rank": value})
    assert (answer.status, answer.json["error"]["param"]) == (400, "X-Data-Parallel-Rank")


@pytest.mark.parametrize(
    "params", [{"temperature": math.nan}, {"min_p": math.inf}, {"logit_bias": {"1": math.nan}}]
)
def test_prepare_refuses_numbers_that_only_msgpack_can_carry(endpoint, params):
    raw = TokenizedGenerateReqInput(input_ids=[1], sampling_params=SamplingParams(**params))
    with pytest.raises(RequestError) as refusal:
        asyncio.run(endpoint.service.prepare(raw))
    assert refusal.value.field in params


def test_prepare_drops_what_only_the_router_may_set(endpoint):
    raw = TokenizedGenerateReqInput(
        input_ids=[1],
        sampling_params=SamplingParams(stop_strs="x"),
        input_digests=[(0, b"forged")],
        output_ids=[3],
        bootstrap_room=7,
        tenant="another",
    )
    request = asyncio.run(endpoint.service.prepare(raw))
    assert (request.input_digests, request.output_ids) == ([], [])
    assert request.bootstrap_room is None and request.tenant != "another"
    assert (request.sampling_params.stop, raw.sampling_params.seed) == (["x"], None)


CALL = {"id": "1", "type": "function", "function": {"name": "f", "arguments": "{}"}}
SHARED = {"max_tokens": 2, "n": 2, "stop": ["a"], "seed": 1, "top_p": 0.5, "logit_bias": {"1": 1}}
SHARED |= {"stream": True, "stream_options": {"include_usage": True}, "request_id": "r"}
RICH = {
    COMPLETIONS: SHARED | {"prompt": [[1, 2], [3]], "echo": True, "logprobs": 1},
    CHAT: SHARED
    | {
        "messages": [
            {"role": "user", "content": [{"type": "text", "text": "Hi"}]},
            {"role": "assistant", "content": None, "tool_calls": [CALL]},
            {"role": "tool", "tool_call_id": "1", "content": "ok"},
        ],
        "tools": [TOOL],
        "tool_choice": {"type": "function", "function": {"name": "f"}},
        "response_format": {"type": "json_schema", "json_schema": {"schema": {}}},
        "chat_template_kwargs": {"a": 1},
        "continue_final_message": False,
    },
    GENERATE: {
        "input_ids": [[1, 2], [3, 4]],
        "rid": ["a", "b"],
        "sampling_params": {"max_new_tokens": 2, "stop": "a", "n": 2, "stream_interval": 2},
        "return_logprob": True,
        "logprob_start_len": [0, 1],
        "token_ids_logprob": [[1], [2]],
        "created_time": 1.0,
        "validation_error": None,
        "input_embeds": None,
        "session_params": None,
        "multimodal_inputs": None,
        "image_data": None,
        "text": None,
    },
}
JUNK = [None, True, 0, -1, 1, 2**70, 10**400, 0.5, "", "a", [], [[]], [None], ["a"], {}, {"a": {}}]


def slots(value):
    for key in value if isinstance(value, dict) else range(len(value)):
        yield value, key
        if isinstance(value[key], dict | list):
            yield from slots(value[key])


@pytest.mark.parametrize("path", RICH)
def test_any_mangled_request_is_served_or_refused(endpoint, path):
    assert endpoint.call(path, RICH[path]).status == 200
    rng = random.Random(path)
    for _ in range(400):
        body = copy.deepcopy(RICH[path])
        for _ in range(rng.randint(1, 2)):
            container, key = rng.choice(list(slots(body)))
            container[key] = copy.deepcopy(rng.choice(JUNK))
        answer = endpoint.call(path, body)
        assert answer.status in (200, 400), body
        assert b"server_error" not in answer.body, body
    for handle in endpoint.pools.handles:
        msgspec.msgpack.decode(msgspec.msgpack.encode(handle.request), type=type(handle.request))
