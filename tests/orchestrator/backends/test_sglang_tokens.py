"""`twinpool route` with the tokenizer, before mock SGLang workers that take token ids."""

import json
import types

import msgspec
import pytest

from orchestrator.backends.proxy.worker import HttpWorkerInfo
from orchestrator.backends.sglang.server_info import ServerInfo
from tests.support.loops import background_loop
from tests.support.mock_engines import KEY, toy_token
from tests.support.mock_sglang import TokenSglang
from tests.support.server import wait_until
from tests.support.standalone import open_stream, pool_flags, refusal, route, wait_ready
from tests.support.tiny_models import make_tiny_model
from wire_protocol.outputs import IMPOSSIBLE

COMPLETIONS = "/v1/completions"
KEYS = ("--worker-key", KEY, "--api-key", "a", "--api-key", "b", "--admin-key", "admin")
ADMIN, OTHER = ({"Authorization": f"Bearer {key}"} for key in ("admin", "b"))
PROMPT = list(range(10, 30))
GREEDY = {"prompt": PROMPT, "max_tokens": 12, "temperature": 0, "return_token_ids": True}


@pytest.fixture(scope="module")
def worker(tmp_path_factory):
    model, shared = make_tiny_model("llama", tmp_path_factory.mktemp("model")), {}
    with background_loop() as loop:
        yield lambda role, **given: TokenSglang(loop, role, shared, model, **given)


@pytest.fixture(scope="module")
def fronted(worker):
    with (
        worker("prefill", dp_size=2) as prefill,
        worker("decode") as decode,
        route([prefill], [decode], *KEYS) as router,
    ):
        wait_ready(router)
        yield types.SimpleNamespace(router=router, prefill=prefill, decode=decode)


@pytest.fixture
def pools(fronted):
    everyone = [fronted.prefill, fronted.decode]
    for each in everyone:
        each.calls.clear()
    yield fronted
    fronted.decode.pause_at = None
    wait_until(lambda: not any(each.open for each in everyone))
    assert "Traceback" not in fronted.router.output


def expected(count=12):
    sequence = list(PROMPT)
    for _ in range(count):
        sequence.append(toy_token(sequence))
    return sequence[len(PROMPT) :]


def complete(router, **fields):
    return router.post(COMPLETIONS, GREEDY | fields)["choices"][0]


def cached_tokens(router, prompt, headers=None):
    usage = router.post(COMPLETIONS, GREEDY | {"prompt": prompt}, headers)["usage"]
    return usage["prompt_tokens_details"]["cached_tokens"]


def killed_midway(pools, **fields):
    """Returns the tokens of a stream whose decode worker dies after the fourth."""
    tokens, decode = [], pools.decode
    decode.pause_at = 5
    with open_stream(pools.router, COMPLETIONS, GREEDY | fields) as connection:
        for line in connection.getresponse():
            if line.startswith(b"data: {"):
                tokens += json.loads(line[6:])["choices"][0]["token_ids"]
            if len(tokens) == 4 and decode.pause_at:
                decode.stop()
                decode.pause_at = None
                decode.start()
    return tokens


@pytest.mark.parametrize("is_incremental", [False, True])
def test_token_ids_are_handed_off_whichever_way_a_worker_streams(pools, is_incremental):
    pools.decode.info["incremental_streaming_output"] = is_incremental
    assert complete(pools.router, disagg_prefill_dp_rank=1, seed=5)["token_ids"] == expected()
    choice = complete(pools.router, logprobs=1, top_k=0)
    assert choice["token_ids"] == expected() and choice["route"]["transport"] == "engine"
    assert choice["logprobs"]["token_logprobs"] == [-3] * 12
    body = pools.prefill.calls[0]
    assert (body["input_ids"], body["routed_dp_rank"], body["stream"]) == (PROMPT, 1, False)
    assert body["sampling_params"]["sampling_seed"] == 5


def test_one_token_is_handed_off_too(pools):
    assert complete(pools.router, max_tokens=1)["token_ids"] == expected(1)
    assert len(pools.prefill.calls) == len(pools.decode.calls) == 1


def test_a_prompts_logprobs_come_from_the_prefill_leg(pools):
    scoring = {"return_logprob": True, "logprob_start_len": 18, "top_logprobs_num": 2}
    body = {"input_ids": PROMPT, "sampling_params": {"max_new_tokens": 2, "temperature": 0.5}}
    meta = pools.router.post("/generate", body | scoring)["meta_info"]
    top = [[-1, 5, None], [IMPOSSIBLE, 6, None]]
    assert meta["input_token_logprobs"] == [[None, 28, None], [-2, 29, None]]
    assert (meta["input_top_logprobs"], meta["output_top_logprobs"]) == ([None, top], [top] * 2)


@pytest.mark.parametrize("ignore_eos", [False, True])
def test_a_stop_token_ends_a_stream(pools, ignore_eos):
    tokens = expected()
    place = max(map(tokens.index, tokens[:8]))
    pools.decode.pause_at = place + 2  # The router must hang up on a stream that goes on.
    choice = complete(pools.router, stop_token_ids=[tokens[place]], ignore_eos=ignore_eos)
    assert (choice["token_ids"], choice["finish_reason"]) == (tokens[: place + 1], "stop")
    wait_until(lambda: not pools.decode.open)


def test_a_stream_survives_its_workers_death(pools):
    assert killed_midway(pools) == expected()
    assert PROMPT + expected(4) in [body["input_ids"] for body in pools.prefill.calls]


def test_a_stream_with_a_repetition_penalty_is_replayed_from_its_start(pools):
    whole = complete(pools.router, repetition_penalty=1.2)["token_ids"]
    assert killed_midway(pools, repetition_penalty=1.2) == whole != expected()


def test_a_failed_transfer_is_tried_again(pools):
    pools.decode.aborts = 1
    choice = complete(pools.router)
    assert choice["token_ids"] == expected() and choice["route"]["attempts"] == 2


def test_a_workers_refusal_reaches_the_client(pools):
    status, answer = pools.router.request(COMPLETIONS, GREEDY | {"repetition_penalty": 3})
    assert status == 400 and "must be in (0, 2]" in answer["error"]["message"]


def test_the_prefix_cache_is_one_tenants_and_follows_kv_events(pools):
    def cached_pages():
        return sum(rank["pages"]["cached"] for rank in pools.router.workers())

    pools.router.post("/flush_cache", {}, ADMIN)
    assert cached_pages() == 0
    complete(pools.router, prompt=[15] * 640, disagg_prefill_dp_rank=0)
    wait_until(lambda: cached_pages() == 10)  # A decode worker caches nothing.
    pools.prefill.evict()
    wait_until(lambda: cached_pages() == 0)
    assert [cached_tokens(pools.router, PROMPT, key) for key in (None, None, OTHER)] == [0, 19, 0]
    assert all(body["extra_key"] == body["cache_salt"] for body in pools.prefill.calls)


def test_what_only_sglang_does_passes_through(pools):
    for path, body in (
        ("/generate", {"text": "a", "lora_path": "x"}),
        ("/generate", {"text": "a", "return_hidden_states": True}),
        ("/generate", {"text": "a", "sampling_params": {"ebnf": 'start: "a"'}}),
        (COMPLETIONS, {"prompt": "a", "logprobs": 1, "temperature": 0.5}),
    ):
        assert "from_worker" in pools.router.post(path, body)
    assert not pools.prefill.calls


@pytest.mark.parametrize("field", [{"typical_p": 0.5}, {"bad_words": ["a"]}])
def test_what_sglang_would_ignore_is_refused_by_name(pools, field):
    status, answer = pools.router.request(COMPLETIONS, GREEDY | field)
    assert (status, answer["error"]["param"]) == (400, *field)


def test_an_abort_reaches_a_request_that_passed_through(pools):
    body = {"text": "a", "rid": "mine", "mock": {"decode": "stall"}}
    with open_stream(pools.router, "/generate", body) as connection:
        connection.getresponse().readline()
        engine_rid, asked = pools.prefill.bodies[-1]["rid"], len(pools.prefill.bodies)
        pools.router.post("/abort_request", {"abort_all": True}, OTHER)
        pools.router.post("/abort_request", {"rid": "mine"})
    assert pools.prefill.bodies[asked:] == [{"rid": engine_rid}]


def test_workers_with_no_mode_do_both_phases(worker):
    with worker("null") as whole, route([], [whole], *KEYS) as router:
        wait_ready(router)
        assert complete(router)["token_ids"] == expected()
        assert cached_tokens(router, PROMPT) == 19
        assert router.post(COMPLETIONS, {"prompt": "a", "from_client": 1})["from_worker"] == 1


def test_a_decode_worker_cannot_serve_alone(worker):
    with worker("decode") as decode:
        assert "Give --prefill" in refusal("route", *pool_flags([], [decode]), *KEYS)


@pytest.mark.parametrize(
    ("given", "endpoints"),
    [
        ({}, []),
        ({"kv_events_config": '{"endpoint": "ipc:///a"}'}, ["ipc:///a", "ipc:///a_dp1"]),
        (
            {"kv_events": {"endpoint_host": "[::1]", "endpoint_port_base": 7}},
            ["tcp://[::1]:7", "tcp://[::1]:8"],
        ),
    ],
)
def test_kv_events_are_followed_for_the_ranks_on_the_first_node(given, endpoints):
    info = msgspec.convert({"attn_dp_size": 4, "nnodes": 2} | given, ServerInfo)
    assert info.added_to(HttpWorkerInfo([])).kv_events == endpoints
