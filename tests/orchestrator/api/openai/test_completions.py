import pytest

from tests.support.scripted_pools import CACHED_TOKENS, EOS, MODEL, ids_of, logprob_of

# The client marks this route as legacy.
pytestmark = pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")


def complete(endpoint, prompt="Hi", **options):
    return endpoint.client.completions.create(model=MODEL, prompt=prompt, **options)


def streamed(endpoint, prompt="Hi", **options):
    return [
        c for chunk in complete(endpoint, prompt, stream=True, **options) for c in chunk.choices
    ]


def test_whole_reply_has_text_usage_and_route(endpoint):
    reply = complete(endpoint, "Say hello")
    (choice,) = reply.choices
    assert (choice.text, choice.finish_reason) == ("Hello there, world", "stop")
    assert choice.route["bootstrap_room"] == str(2**62)
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (2, 5)
    assert reply.usage.prompt_tokens_details.cached_tokens == CACHED_TOKENS
    assert endpoint.pools.last.input_ids == ids_of("Say hello")
    assert endpoint.pools.last.sampling_params.max_new_tokens == 16


def test_stream_has_one_chunk_a_token_then_usage(endpoint):
    *chunks, last = complete(endpoint, stream=True, stream_options={"include_usage": True})
    assert [chunk.choices[0].text for chunk in chunks] == ["Hello", " there", ",", " world", ""]
    assert [chunk.choices[0].finish_reason for chunk in chunks] == [None] * 4 + ["stop"]
    assert chunks[-1].choices[0].route["attempts"] == 1
    assert (last.choices, last.usage.total_tokens) == ([], 6)
    assert len({chunk.id for chunk in [*chunks, last]}) == 1


def test_stream_interval_and_continuous_usage(endpoint):
    options = {"include_usage": True, "continuous_usage_stats": True}
    *chunks, _ = complete(
        endpoint, stream=True, stream_options=options, extra_body={"stream_interval": 3}
    )
    assert [chunk.choices[0].text for chunk in chunks] == ["Hello", " there,", " world"]
    assert [chunk.usage.completion_tokens for chunk in chunks] == [1, 3, 5]


def test_batch_with_n_is_one_submission_a_prompt(endpoint):
    endpoint.say("one", "two two")
    reply = complete(endpoint, ["a", "b c"], n=2)
    assert [(c.index, c.text) for c in reply.choices] == list(enumerate(["one", "two two"] * 2))
    assert [handle.request.sampling_params.n for handle in endpoint.pools.handles] == [2, 2]
    assert len({handle.request.sampling_params.seed for handle in endpoint.pools.handles}) == 2
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (3, 10)

    texts = [""] * 4
    for choice in streamed(endpoint, [[5], [6, 7]], n=2):
        texts[choice.index] += choice.text
    assert texts == ["one", "two two"] * 2


def test_stop_string_ends_only_its_choice(endpoint):
    endpoint.say("Hello there, world", "Hello you")
    first, second = complete(endpoint, n=2, stop=["ere, w"]).choices
    assert (first.text, first.finish_reason, first.stop_reason) == ("Hello th", "stop", "ere, w")
    assert second.text == "Hello you"
    assert endpoint.pools.handles[0].stopped == [0]


@pytest.mark.parametrize(
    ("options", "text", "finish_reason"),
    [
        ({"stop": "ell"}, "H", "stop"),
        ({"stop": "world!"}, "Hello there, world", "stop"),
        ({"stop": ", w", "max_tokens": 3}, "Hello there,", "length"),
        ({"stop": "there", "max_tokens": 2}, "Hello ", "stop"),
        ({"stop": "the", "include_stop_str_in_output": True}, "Hello the", "stop"),
        ({"stop": "o", "min_tokens": 2}, "Hello there, w", "stop"),
        ({"stop_token_ids": [28]}, "Hello there", "stop"),
        ({"stop_token_ids": [28], "no_stop_trim": True}, "Hello there,", "stop"),
        (
            {"no_stop_trim": True, "skip_special_tokens": False},
            "Hello there, world<|im_end|>",
            "stop",
        ),
        ({"max_tokens": 1}, "Hello", "length"),
        ({"max_tokens": 0}, "", "length"),
    ],
)
def test_endings_are_the_same_streamed_or_not(endpoint, options, text, finish_reason):
    (whole,) = complete(endpoint, extra_body=options).choices
    pieces = streamed(endpoint, extra_body=options)
    assert (whole.text, whole.finish_reason) == (text, finish_reason)
    assert ("".join(c.text for c in pieces), pieces[-1].finish_reason) == (text, finish_reason)


def test_text_never_breaks_inside_a_character(endpoint):
    text = 'né 🦙 "日本語"\n\0hole'
    endpoint.say(text)
    pieces = [
        choice.text for choice in streamed(endpoint, max_tokens=99, extra_body={"rid": "\0hole"})
    ]
    assert "".join(pieces) == text
    assert all(pieces[:-1])


def test_scoring_has_the_shape_that_lm_eval_reads(endpoint):
    endpoint.say([])
    prompts = [ids_of("The cat sat"), ids_of("A 🦙")]
    reply = complete(
        endpoint, prompts, echo=True, logprobs=1, max_tokens=1, temperature=0, seed=1234
    )
    for ids, choice in zip(prompts, reply.choices, strict=True):
        scores = choice.logprobs
        assert scores.token_logprobs == [None, *map(logprob_of, [*ids[1:], EOS])]
        assert scores.top_logprobs[0] is None
        assert [max(top.values()) for top in scores.top_logprobs[1:]] == scores.token_logprobs[1:]
    assert [choice.text for choice in reply.choices] == ["The cat sat", "A 🦙"]
    assert reply.choices[1].logprobs.tokens[-2].startswith("bytes:\\x")


def test_echo_with_no_new_tokens_may_fill_the_context(endpoint):
    endpoint.pools.context_length = 3
    reply = complete(endpoint, "The cat sat", echo=True, logprobs=0, max_tokens=0)
    scores = reply.choices[0].logprobs
    assert (scores.tokens, scores.text_offset) == (["The", " cat", " sat"], [0, 3, 7])
    assert reply.usage.completion_tokens == 0


def test_streamed_logprobs_follow_the_text_and_omit_the_stop(endpoint):
    options = {"echo": True, "logprobs": 2, "stop": [" there!", ", world"]}
    (whole,) = complete(endpoint, "Oh my", **options).choices
    pieces = streamed(endpoint, "Oh my", **options)
    assert whole.text == "".join(piece.text for piece in pieces) == "Oh myHello there"
    assert whole.logprobs.tokens == ["Oh", " my", "Hello", " there"]
    assert whole.logprobs.text_offset == [0, 2, 5, 10]
    for key, values in whole.logprobs:
        assert [value for piece in pieces for value in getattr(piece.logprobs, key)] == values


def test_return_token_ids(endpoint):
    pieces = streamed(endpoint, [7, 8], extra_body={"return_token_ids": True})
    assert pieces[0].prompt_token_ids == [7, 8]
    assert [id for piece in pieces for id in piece.token_ids] == [
        *ids_of("Hello there, world"),
        EOS,
    ]


def test_every_control_reaches_the_pools(endpoint):
    sampling = {
        "temperature": 0.5,
        "top_p": 0.9,
        "top_k": 7,
        "min_p": 0.1,
        "typical_p": 0.8,
        "frequency_penalty": 0.1,
        "presence_penalty": -1,
        "repetition_penalty": 1.2,
        "min_keep": 2,
        "penalty_window": 9,
        "penalize_newline": False,
        "prevent_eos": True,
        "temperature_last": True,
        "seed": 5,
        "logit_bias": {"17": -3},
        "regex": "[a-z]+",
    }
    others = {"cache_salt": "s", "priority": -2, "disagg_prefill_dp_rank": 1}
    complete(endpoint, extra_body=sampling | others | {"min_tokens": 2, "routed_dp_rank": 1})
    request = endpoint.pools.last
    assert {name: getattr(request.sampling_params, name) for name in sampling} == sampling
    assert {name: getattr(request, name) for name in others} == others
    assert (request.sampling_params.min_new_tokens, request.data_parallel_rank) == (2, 1)
    assert request.created_time > 0


def test_header_pins_and_bootstrap_fields_are_dropped(endpoint):
    bootstrap = {"bootstrap_host": "127.0.0.1", "bootstrap_port": [1], "bootstrap_room": 2**63 - 1}
    reply = complete(endpoint, extra_body=bootstrap, extra_headers={"X-Data-Parallel-Rank": "1"})
    assert reply.choices[0].route["decode_dp_rank"] == 1
    assert [getattr(endpoint.pools.last, name) for name in bootstrap] == [None] * 3


def test_default_length_shrinks_to_fit(endpoint):
    endpoint.pools.context_length = 3
    assert complete(endpoint).choices[0].text == "Hello there"


def test_models(endpoint):
    assert [model.id for model in endpoint.client.models.list()] == [MODEL]
    assert endpoint.client.models.retrieve(MODEL).max_model_len == 8192
    assert endpoint.call("/v1/models/other").status == 404
