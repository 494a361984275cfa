"""`twinpool route` with the tokenizer, before mock vLLM workers that take token ids."""

import contextlib
import json
import re
import types
from concurrent.futures import ThreadPoolExecutor

import pytest
from daisi.exceptions import DaisiError
from tokenizers import Tokenizer

from tests.support.loops import background_loop
from tests.support.mock_engines import KEY, toy_token
from tests.support.mock_vllm import TokenVllm
from tests.support.rpc import Chat, daisi_client
from tests.support.server import wait_until
from tests.support.standalone import open_stream, pool_flags, refusal, route, wait_ready
from tests.support.tiny_models import make_tiny_model

COMPLETIONS, CHAT = "/v1/completions", "/v1/chat/completions"
KEYS = ("--worker-key", KEY, "--api-key", "a", "--api-key", "b", "--admin-key", "a")
PROMPT = list(range(10, 30))
GREEDY = {"prompt": PROMPT, "max_tokens": 12, "temperature": 0, "return_token_ids": True}
HELLO = [{"role": "user", "content": "Hello"}]


@pytest.fixture(scope="module")
def mocks(tmp_path_factory):
    """Makes workers for a model that Twinpool's own engine refuses."""
    model = make_tiny_model("llama", tmp_path_factory.mktemp("model"))
    text_config = json.loads((model / "config.json").read_text())
    (model / "config.json").write_text(
        json.dumps({"model_type": "new", "text_config": text_config})
    )
    tokenizer = Tokenizer.from_file(str(model / "tokenizer.json"))

    @contextlib.contextmanager
    def start(prefill=1, decode=1, dp_size=1):
        shared, sizes = {}, {"prefill": prefill, "decode": decode}
        pools = {
            role: [TokenVllm(loop, role, shared, model, tokenizer, dp_size) for _ in range(count)]
            for role, count in sizes.items()
        }
        with contextlib.ExitStack() as stack:
            everyone = [stack.enter_context(each) for pool in pools.values() for each in pool]
            yield types.SimpleNamespace(**pools, everyone=everyone, held=everyone[0].held)

    with background_loop() as loop:
        yield start


@pytest.fixture(scope="module")
def fronted(mocks):
    options = (*KEYS, "--disaggregate", "always", "--grpc-port", 0)
    with mocks(prefill=2) as pools, route(pools.prefill, pools.decode, *options) as pools.router:
        wait_ready(pools.router)
        yield pools


@pytest.fixture
def pools(fronted):
    """Each test must leave no call open and no KV held."""
    router = fronted.router
    for each in fronted.everyone:
        each.calls.clear()
    yield fronted
    for each in fronted.everyone:
        each.pause_at, each.noise, each.is_recurrent = None, 0, False
    wait_until(lambda: not fronted.held and not any(each.open for each in fronted.everyone))
    wait_until(lambda: all(rank["state"] == "ready" for rank in router.workers()))
    assert "Traceback" not in router.output


def expected(prompt=PROMPT, count=12, noise=0):
    sequence = list(prompt)
    for _ in range(count):
        sequence.append(toy_token(sequence, noise))
    return sequence[len(prompt) :]


def complete(router, headers=None, **fields):
    return router.post(COMPLETIONS, GREEDY | fields, headers)["choices"][0]


def cached_tokens(router, prompt, key="a", **fields):
    answer = router.post(
        COMPLETIONS, GREEDY | {"prompt": prompt} | fields, {"Authorization": f"Bearer {key}"}
    )
    return answer["usage"]["prompt_tokens_details"]["cached_tokens"]


def interrupted(pools, interrupt, **fields):
    """Calls `interrupt` once each choice has four tokens. Returns the last event too."""
    pools.decode[0].pause_at = 5
    tokens = [[] for _ in range(fields.get("n", 1))]
    with open_stream(pools.router, COMPLETIONS, GREEDY | fields) as connection:
        for line in connection.getresponse():
            if line.startswith(b"data: {"):
                event = json.loads(line[6:])
                for choice in event.get("choices", ()):
                    tokens[choice["index"]] += choice["token_ids"]
                if interrupt and all(len(each) == 4 for each in tokens):
                    interrupt()
                    interrupt = None
    return tokens, event


@contextlib.contextmanager
def restarting(pools):
    """The body stops the decode worker, which then comes back and is handed requests again."""
    yield pools.decode[0].stop
    pools.decode[0].pause_at = None
    pools.decode[0].start()
    wait_until(lambda: complete(pools.router)["route"]["transport"])


def test_a_request_is_handed_off_as_token_ids(pools):
    choice = complete(pools.router, logprobs=2, min_tokens=3)
    assert choice["token_ids"] == expected() and choice["finish_reason"] == "length"
    assert (choice["route"]["transport"], choice["route"]["decode_worker"]) == (
        "engine",
        "decode-0",
    )
    assert choice["logprobs"]["token_logprobs"] == [-3] * 12
    assert list(choice["logprobs"]["top_logprobs"][0].values()) == [-1, -2, -3]
    ((body, _),) = pools.decode[0].calls
    assert (body["prompt"], body["min_tokens"]) == (PROMPT, 3) and "seed" not in body


def test_costs_and_pages_are_the_workers_own(pools):
    costs = pools.router.get("/profile")["costs"]
    assert costs["step"] + costs["token"] + costs["draw"] > 0.001
    assert {rank["pages"]["total"] for rank in pools.router.workers()} == {1024}
    assert "twinpool_rank_kv_pages{" in pools.router.get("/metrics")


@pytest.mark.parametrize("fields", [{}, {"temperature": 1, "seed": 7}])
def test_a_first_token_that_repeats_does_not_wait_for_decode(pools, fields):
    pools.decode[0].pause_at = 1
    with open_stream(pools.router, COMPLETIONS, GREEDY | fields) as connection:
        assert (
            len(json.loads(connection.getresponse().readline()[6:])["choices"][0]["token_ids"]) == 1
        )


def test_decode_goes_on_from_the_first_token_even_if_it_drew_another(pools):
    pools.decode[0].noise = 1
    first = expected(count=1)
    assert first != expected(count=1, noise=1)
    assert complete(pools.router)["token_ids"] == first + expected(PROMPT + first, 11, noise=1)


def test_the_token_of_a_prefill_that_stopped_short_is_not_used(pools):
    for each in pools.prefill:
        each.is_recurrent = True
    assert complete(pools.router)["token_ids"] == expected()


def test_kv_is_freed_when_the_first_token_is_the_last(pools):
    choice = complete(pools.router, stop_token_ids=expected(count=1))
    assert choice["finish_reason"] == "stop" and not pools.decode[0].calls
    assert complete(pools.router, max_tokens=1)["token_ids"] == expected(count=1)


def test_a_stream_survives_its_workers_death(pools):
    with restarting(pools) as stop:
        tokens, last = interrupted(pools, stop, n=2, min_tokens=6, repetition_penalty=1.2)
        assert tokens == [expected()] * 2 and last["choices"][0]["route"]["attempts"] > 1
        resumed = [b for each in pools.prefill for b, _ in each.calls if b.get("stream")]
        assert [(b["prompt"], b["max_tokens"], b["min_tokens"]) for b in resumed] == [
            (PROMPT + expected(count=4), 8, 2)
        ] * 2
        # With one pool down, the other does both phases, also for what passes through.
        assert pools.router.request("/ready")[0] == 200
        assert complete(pools.router, from_client=1)["route"]["decode_worker"].startswith("prefill")


def test_a_drain_moves_a_stream_and_gives_it_new_noise(pools):
    def drain():
        assert pools.router.post("/workers/decode-0/drain", {})["workers"][0]["state"] == "drained"
        pools.router.post("/workers/decode-0/resume", {})

    (tokens,), last = interrupted(pools, drain, temperature=1, seed=7)
    assert len(tokens) == 12 and last["choices"][0]["route"]["decode_worker"] != "decode-0"
    seeds = {len(body["prompt"]): body["seed"] for each in pools.prefill for body, _ in each.calls}
    assert seeds[len(PROMPT)] == 7 != seeds[len(PROMPT) + 4]


def test_a_stream_with_state_is_replayed_if_its_draws_repeat(pools):
    fields = {"presence_penalty": 1, "temperature": 1, "seed": 3}
    whole = complete(pools.router, **fields)["token_ids"]
    with restarting(pools) as stop:
        assert interrupted(pools, stop, **fields)[0] == [whole]


@pytest.mark.parametrize("temperature", [0, 1])
def test_a_stream_that_cannot_be_continued_rightly_ends_in_an_error(pools, temperature):
    pools.decode[0].noise = 1
    with restarting(pools) as stop:
        (tokens,), last = interrupted(pools, stop, regex="[a-z]+", temperature=temperature)
    assert len(tokens) == 4 and "regex keeps this request from" in last["error"]["message"]


def test_an_unstreamed_reply_that_cannot_be_continued_starts_afresh(pools):
    def has_tokens():
        return pools.router.get("/overview")["requests"][0]["output_tokens"] == 4

    pools.decode[0].pause_at = 5
    with restarting(pools) as stop, ThreadPoolExecutor(1) as thread:
        answer = thread.submit(complete, pools.router, presence_penalty=1, temperature=1)
        wait_until(lambda: pools.decode[0].calls and has_tokens())
        stop()
        assert len(answer.result()["token_ids"]) == 12


def test_a_drain_waits_for_a_stream_with_state(pools):
    def begin_drain():
        thread.submit(pools.router.post, "/workers/decode-0/drain", {})
        wait_until(lambda: pools.router.workers()[0]["state"] == "draining")
        pools.decode[0].pause_at = None

    with ThreadPoolExecutor(1) as thread:
        (tokens,), last = interrupted(pools, begin_drain, presence_penalty=1, temperature=1)
    pools.router.post("/workers/decode-0/resume", {})
    assert len(tokens) == 12 and last["choices"][0]["route"]["decode_worker"] == "decode-0"


def test_a_later_turn_finds_its_prefix_but_no_other_tenant_does(pools):
    router, prompts = pools.router, [[first] * 600 for first in (11, 12)]
    for prompt in prompts:
        assert cached_tokens(router, prompt) == 0
    for prompt in prompts * 2:
        assert cached_tokens(router, [*prompt, 13]) == 592
    assert cached_tokens(router, prompts[0], key="b") == 0
    assert cached_tokens(router, prompts[0], cache_salt="a/salt" * 30) == 0


def test_a_flush_puts_every_cached_prefix_out_of_reach(pools):
    for fields in ({}, {"from_client": 1}):
        cached_tokens(pools.router, [14] * 600, **fields)
        assert cached_tokens(pools.router, [14] * 600, **fields)
        pools.router.post("/flush_cache", {})
        assert not any(rank["pages"]["cached"] for rank in pools.router.workers())
        assert cached_tokens(pools.router, [14] * 600, **fields) == 0


def test_evictions_reach_the_router_as_events(pools):
    def cached_pages():
        return sum(rank["pages"]["cached"] for rank in pools.router.workers())

    pools.router.post("/flush_cache", {})
    complete(pools.router, prompt=[15] * 640)
    wait_until(lambda: cached_pages() == 20)
    for each in pools.everyone:
        each.evict()
    wait_until(lambda: cached_pages() == 0)


def test_what_only_the_engine_knows_passes_through(pools):
    image = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}
    for path, body in (
        (COMPLETIONS, {"prompt": "a", "from_client": 1}),
        (COMPLETIONS, {"prompt": "a", "model": "lora"}),
        (COMPLETIONS, {"prompt": "a", "prompt_logprobs": 1}),
        (CHAT, {"messages": [{"role": "user", "content": [image]}]}),
    ):
        assert "from_worker" in pools.router.post(path, body)
        assert body.items() <= pools.decode[0].bodies[-1].items()
    assert "from_worker" not in pools.router.post(CHAT, {"messages": HELLO, "max_tokens": 2})
    assert [card["id"] for card in pools.router.get("/v1/models")["data"]] == ["mock", "lora"]


def test_what_the_engine_would_not_honour_is_refused_by_name(pools):
    def blamed(path, body):
        status, answer = pools.router.request(path, body)
        return status, answer["error"]["param"]

    for more in ({}, {"from_client": 1}):
        assert blamed(COMPLETIONS, GREEDY | more | {"typical_p": 0.5}) == (400, "typical_p")
    assert blamed(COMPLETIONS, GREEDY | {"temperature": 3}) == (400, "temperature")
    assert blamed(COMPLETIONS, GREEDY | {"max_tokens": 2040}) == (400, "max_tokens")
    tempered = {"text": "a", "return_logprob": True, "sampling_params": {"temperature": 0.5}}
    assert blamed("/generate", tempered) == (400, "return_logprob")
    hidden = {"text": "a", "return_hidden_states": True}
    assert blamed("/generate", hidden) == (400, "return_hidden_states")


def test_sessions_vertex_and_daisi_work(pools):
    router, params = pools.router, {"temperature": 0, "max_new_tokens": 3}
    turn = {"sampling_params": params, "session_params": {"id": router.post("/open_session", {})}}
    first = router.post("/generate", turn | {"input_ids": PROMPT})
    turn["session_params"]["rid"] = first["meta_info"]["id"]
    second = router.post("/generate", turn | {"input_ids": [9]})
    assert second["output_ids"] == expected([*PROMPT, *first["output_ids"], 9], 3)

    counting = "/v1/projects/p/locations/l/publishers/google/models/mock:countTokens"
    assert router.post(counting, {"contents": [{"parts": [{"text": "abc"}]}]})["totalTokens"] == 3

    with daisi_client(int(re.search(r"gRPC at \S+:(\d+)", router.output)[1]), "a") as client:
        assert len(Chat(client).say(max_tokens=5)) == 5
        assert pools.decode[0].calls[-1][0]["repetition_penalty"] == pytest.approx(1.1)
        with pytest.raises(DaisiError, match="PenaltyCount"):
            Chat(client).say(PenaltyCount=8)


def test_dp_ranks_are_placed_and_pinned_by_the_router(mocks):
    with mocks(dp_size=2) as pools:
        for each in pools.everyone:
            each.owner, each.chat_prompt = "vllm-frontend-rs", "Another template: {}"
        with route(pools.prefill, pools.decode, *KEYS) as router:
            wait_ready(router)
            assert len(router.workers()) == 4
            complete(router, data_parallel_rank=1, disagg_prefill_dp_rank=0)
            assert [each.calls[-1][1] for each in pools.everyone] == [0, 1]
            assert router.request(COMPLETIONS, GREEDY | {"data_parallel_rank": 2})[0] == 400
            assert "from_worker" in router.post(CHAT, {"messages": HELLO, "max_tokens": 2})


def test_decode_workers_alone_do_both_phases(mocks):
    with mocks(prefill=0) as pools, route([], pools.decode, *KEYS) as router:
        wait_ready(router)
        assert complete(router)["token_ids"] == expected()
        cached_tokens(router, [16] * 50)
        assert cached_tokens(router, [16] * 50) == 48  # Only the engine knows of so few.


@pytest.mark.parametrize(("broken", "problem"), [(0, "offers no KV"), (1, "pulls no KV")])
def test_a_start_fails_unless_kv_really_moves(mocks, broken, problem):
    with mocks() as pools:
        pools.everyone[broken].has_connector = False
        options = (*pool_flags(pools.prefill, pools.decode), *KEYS, "--pass-through")
        with route([], [], *options) as router:
            assert router.process.wait(60) == 1
            assert problem in router.output.splitlines()[-1] and "Ready at" not in router.output


def test_an_option_that_needs_the_tokenizer_says_so(mocks, tmp_path):
    with mocks() as pools:
        options = (*pool_flags(pools.prefill, pools.decode), *KEYS, "--model", tmp_path)
        assert "--grpc-port needs the workers' tokenizer" in refusal(
            "route", *options, "--grpc-port", 0
        )


def test_a_client_cannot_reach_the_connector_through_extra_arguments(pools):
    body = GREEDY | {"prompt_logprobs": 0, "vllm_xargs": {"kv_transfer_params": 0}}
    status, answer = pools.router.request(COMPLETIONS, body)
    assert (status, answer["error"]["param"]) == (400, "vllm_xargs")
    assert not any(each.calls for each in pools.everyone)
