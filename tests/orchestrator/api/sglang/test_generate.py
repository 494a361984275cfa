import pytest

from tests.support.scripted_pools import EOS, eventually, ids_of, logprob_of
from wire_protocol.request import LogprobStage

HELLO = ids_of("Hello there, world")


def test_whole_reply(endpoint):
    reply = endpoint.call("/generate", {"text": "Say hello", "rid": "mine"}).json
    assert (reply["text"], reply["output_ids"]) == ("Hello there, world", [*HELLO, EOS])
    meta = reply["meta_info"]
    assert meta["finish_reason"] == {"type": "stop", "matched": EOS}
    assert (meta["id"], meta["prompt_tokens"], meta["completion_tokens"]) == ("mine", 2, 5)
    assert (meta["cached_tokens"], meta["route"]["attempts"]) == (1, 1)
    assert endpoint.pools.last.sampling_params.max_new_tokens == 128


def test_logprobs_come_after_the_temperature_as_in_sglang(endpoint):
    endpoint.call("/generate", {"text": "Say hello", "return_logprob": True})
    assert endpoint.pools.last.logprob_stage == LogprobStage.TEMPERED
    endpoint.call("/v1/completions", {"prompt": "Say hello", "logprobs": 1})
    assert endpoint.pools.last.logprob_stage == LogprobStage.RAW


def test_stream_is_cumulative_and_ends_as_the_whole_reply(endpoint):
    endpoint.say('a "b" 🦙\n')
    body = {
        "input_ids": [10, 11, 12],
        "rid": "same",
        "return_logprob": True,
        "logprob_start_len": 1,
        "top_logprobs_num": 2,
        "token_ids_logprob": [40],
        "return_text_in_logprobs": True,
        "return_hidden_states": True,
    }
    whole = endpoint.call("/generate", body).json
    events = endpoint.call("/generate", body | {"stream": True}).events
    for count, event in enumerate(events, 1):
        assert whole["text"].startswith(event["text"])
        assert event["output_ids"] == whole["output_ids"][:count]
        assert len(event["meta_info"]["output_top_logprobs"]) == count
    del whole["meta_info"]["e2e_latency"], events[-1]["meta_info"]["e2e_latency"]
    assert events[-1] == whole

    meta = whole["meta_info"]
    assert [entry[:2] for entry in meta["input_token_logprobs"]] == [
        [None, 11],
        [logprob_of(12), 12],
    ]
    assert meta["input_top_logprobs"][0] is None
    assert meta["output_token_logprobs"][0] == [logprob_of(81), 81, "a"]
    assert meta["output_token_ids_logprobs"][0] == [[logprob_of(40), 40, "8"]]
    assert meta["hidden_states"][0] == [[10.0], [11.0], [12.0]]
    assert len(meta["hidden_states"]) == meta["completion_tokens"]


def test_a_batch_takes_one_value_or_one_each(endpoint):
    body = {
        "text": ["a", "b"],
        "rid": ["x", "y"],
        "sampling_params": [{"max_new_tokens": 1}, {"stop": ",", "n": 2, "sampling_seed": 3}],
        "return_logprob": True,
        "token_ids_logprob": [5, 6],
        "bootstrap_room": [1, 2],
    }
    replies = endpoint.call("/generate", body).json
    assert [reply["text"] for reply in replies] == ["Hello", "Hello there", "Hello there"]
    assert [reply["meta_info"]["id"] for reply in replies] == ["x", "y", "y"]
    assert replies[0]["meta_info"]["finish_reason"] == {"type": "length", "length": 1}
    assert replies[1]["meta_info"]["finish_reason"] == {"type": "stop", "matched": ","}
    assert (endpoint.pools.last.token_ids_logprob, endpoint.pools.last.sampling_params.seed) == (
        [5, 6],
        3,
    )
    events = endpoint.call("/generate", body | {"stream": True}).events
    assert {event["index"] for event in events} == {0, 1, 2}


def test_length_is_clamped_to_the_context(endpoint):
    endpoint.pools.context_length = 3
    assert endpoint.call("/generate", {"input_ids": [9]}).json["text"] == "Hello there"


def test_a_null_length_means_the_whole_context(endpoint):
    endpoint.call("/generate", {"input_ids": [9], "sampling_params": {"max_new_tokens": None}})
    assert endpoint.pools.last.sampling_params.max_new_tokens == 8191


def test_embeds_stand_in_for_ids_and_are_digested(endpoint):
    def digest(value):
        assert endpoint.call("/generate", {"input_embeds": [[value] * 576] * 3}).status == 200
        assert endpoint.pools.last.input_ids == [0, 0, 0]
        ((position, digest),) = endpoint.pools.last.input_digests
        assert position == 0
        return digest

    assert digest(0.5) == digest(0.5) != digest(0.25)


@pytest.mark.parametrize("stream", [False, True])
def test_validation_error_aborts_without_running(endpoint, stream):
    answer = endpoint.call("/generate", {"validation_error": "too spicy", "stream": stream})
    reason = (answer.events[0] if stream else answer.json)["meta_info"]["finish_reason"]
    assert (reason["type"], reason["message"]) == ("abort", "Invalid request: too spicy")
    assert not endpoint.pools.handles


@pytest.mark.parametrize("how", [{"rid": "mine"}, {"abort_all": True}])
def test_abort_ends_the_request_with_what_it_has(endpoint, how):
    endpoint.say("Hello there, world", pause_after=2)
    waiting = endpoint.send("/generate", {"text": "Hi", "rid": "mine"})
    eventually(lambda: endpoint.pools.handles)
    assert endpoint.call("/abort_request", {"rid": "another"}).json == {"aborted": 0}
    assert endpoint.call("/abort_request", how).json == {"aborted": 1}
    reply = waiting.getresponse().read()
    waiting.close()
    assert b'"text":"Hello there"' in reply
    assert b'"type":"abort"' in reply
    assert not endpoint.pools.handles[0].running
    assert endpoint.call("/abort_request", how).json == {"aborted": 0}


def test_what_stock_routers_add_is_accepted(endpoint):
    body = {"text": "Hi", "model": "unknown", "log_metrics": True, "no_logs": False}
    body |= {"background": False, "return_bytes": False, "return_entropy": False}
    body |= {"return_hidden_states": False, "logprob_start_len": 0, "lora_path": None}
    assert endpoint.call("/generate", body).status == 200
    assert endpoint.pools.last.logprob_start_len == -1


def test_tokenize_and_detokenize(endpoint):
    text = "né 🦙<|im_end|>" * 200
    reply = endpoint.call("/tokenize", {"prompt": text, "return_token_strs": True}).json
    assert (reply["tokens"], reply["max_model_len"]) == (ids_of(text), 8192)
    assert reply["count"] == len(reply["token_strs"])
    assert endpoint.call("/detokenize", {"tokens": reply["tokens"]}).json == {"prompt": text}

    chat = {"messages": [{"role": "user", "content": "Hi"}]}
    endpoint.call("/v1/chat/completions", chat)
    assert endpoint.call("/tokenize", chat).json["tokens"] == endpoint.pools.last.input_ids


def test_operators_routes(endpoint):
    assert len(endpoint.call("/workers").json["workers"]) == 2
    assert endpoint.call("/rooms").json == {"rooms": []}
    assert (endpoint.call("/flush_cache", b"").status, endpoint.pools.flushes) == (200, 1)
    assert endpoint.call("/ready").status == 200
    endpoint.pools.ready = False
    assert (endpoint.call("/ready").status, endpoint.call("/health").status) == (503, 200)


@pytest.mark.parametrize(
    ("params", "text"),
    [
        ({"skip_special_tokens": False}, "<|im_start|><|im_start|>Hello<|im_start|>"),
        (
            {"skip_special_tokens": False, "spaces_between_special_tokens": True},
            "<|im_start|> <|im_start|>Hello<|im_start|>",
        ),
        ({"spaces_between_special_tokens": True}, "Hello"),
    ],
)
def test_spaces_between_special_tokens(endpoint, params, text):
    endpoint.say([1, 1, HELLO[0], 1])
    assert (
        endpoint.call("/generate", {"text": "Hi", "sampling_params": params}).json["text"] == text
    )


@pytest.mark.parametrize("text", ["Hi", ["Hi", "Ho"]])
def test_the_flags_of_sglangs_own_benchmark(endpoint, text):
    flags = {"lora_path": None, "return_routed_experts": False, "logprob_start_len": -1}
    body = {"text": text, "sampling_params": {"stop_regex": []}} | flags
    assert endpoint.call("/generate", body).status == 200


def test_stop_and_stop_strs_both_count(endpoint):
    sampling = {"stop": "never", "stop_strs": [","]}
    answer = endpoint.call("/generate", {"text": "Hi", "sampling_params": sampling})
    assert answer.json["text"] == "Hello there"
