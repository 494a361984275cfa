"""`twinpool route` before mock SGLang and vLLM workers, which enforce each engine's rules."""

import asyncio
import contextlib
import socket
import types

import aiohttp
import pytest

from orchestrator.backends.base import ListedWorker
from orchestrator.backends.proxy import backend as http_backend
from orchestrator.backends.proxy.upstream import Unreachable, Upstream
from orchestrator.backends.proxy.worker import HttpWorkerInfo
from orchestrator.backends.vllm.backend import VllmBackend
from orchestrator.router.policy.targets import Targets
from orchestrator.router.router import Router
from tests.support.loops import background_loop
from tests.support.mock_engines import KEY, MockSglang, MockVllm
from tests.support.server import wait_until
from tests.support.standalone import (
    events,
    open_stream,
    pool_flags,
    port_of,
    refusal,
    route,
    wait_ready,
)
from wire_protocol.config.limits import MAX_N
from wire_protocol.config.settings import RouteSettings
from wire_protocol.ranks import Role

COMPLETIONS = "/v1/completions"
KEYS = ("--worker-key", KEY, "--api-key", "the clients' key", "--admin-key", "the clients' key")


@pytest.fixture(scope="module")
def loop():
    with background_loop() as loop:
        yield loop


@contextlib.contextmanager
def fronted(prefill, decode):
    with contextlib.ExitStack() as stack:
        for each in (*prefill, *decode):
            stack.enter_context(each)
        router = stack.enter_context(route(prefill, decode, *KEYS))
        wait_ready(router)
        yield types.SimpleNamespace(router=router, prefill=prefill, decode=decode)


@pytest.fixture(scope="module")
def sglang(loop):
    shared = {}
    prefill = [MockSglang(loop, "prefill", shared, dp_size=3)]
    with fronted(prefill, [MockSglang(loop, "decode", shared, dp_size=4)]) as pools:
        yield pools


@pytest.fixture(scope="module")
def vllm(loop):
    shared = {}
    pairs = ([MockVllm(loop, role, shared) for _ in range(2)] for role in ("prefill", "decode"))
    with fronted(*pairs) as pools:
        yield pools


@pytest.fixture(params=["sglang", "vllm"])
def pools(request):
    pools = request.getfixturevalue(request.param)
    yield pools
    wait_until(lambda: not any(each.open for each in (*pools.prefill, *pools.decode)))
    wait_until(lambda: not any(rank["running"] for rank in pools.router.workers()))


def route_of(router, **body):
    return router.post(COMPLETIONS, {"prompt": "a"} | body)["choices"][0]["route"]


def test_unknown_fields_pass_both_ways_but_none_that_place_a_request(pools):
    placing = {"bootstrap_host": "127.0.0.2", "kv_transfer_params": {"remote_host": "127.0.0.2"}}
    body = {"messages": [{"content": "a"}], "from_client": {"x": [2**63]}} | placing
    limits = {"max_completion_tokens": 9, "min_tokens": 2}
    answer = pools.router.post("/v1/chat/completions", body | limits)
    assert answer["from_worker"] == body["from_client"] and answer.get("pulled", True)
    assert answer["choices"][0]["text"] == "a0 a1 a2 "
    assert not any("127.0.0.2" in str(each.bodies) for each in (*pools.prefill, *pools.decode))


def test_samples_of_a_batch_are_fanned_out_and_joined(pools):
    body = {"prompt": ["a", "bb"], "n": 2, "seed": 1}
    texts = ["a100 a101 a102 ", "a200 a201 a202 ", "bb100 bb101 bb102 ", "bb200 bb201 bb202 "]
    usage = {"prompt_tokens": 3, "completion_tokens": 12, "total_tokens": 15}
    whole = pools.router.post(COMPLETIONS, body)
    assert [(c["index"], c["text"]) for c in whole["choices"]] == list(enumerate(texts))
    assert whole["usage"] == usage

    streamed = body | {"stream_options": {"include_usage": True}}
    *chunks, last = events(pools.router, COMPLETIONS, streamed)
    choices = [choice for chunk in chunks for choice in chunk["choices"]]
    assert ["".join(c["text"] for c in choices if c["index"] == i) for i in range(4)] == texts
    assert last["usage"] == usage and {chunk["id"] for chunk in chunks} == {last["id"]}


@pytest.mark.parametrize("role", ["prefill", "decode"])
@pytest.mark.parametrize("stream", [False, True])
def test_a_refusal_is_relayed_and_ends_the_other_leg(pools, role, stream):
    body = {"prompt": "a", "stream": stream, "mock": {role: "refuse"}}
    assert pools.router.request(COMPLETIONS, body) == (
        422,
        {"error": {"message": "no"}, "extra": 1},
    )


def test_a_stream_that_is_cut_ends_in_an_error(pools):
    first, last = events(pools.router, COMPLETIONS, {"prompt": "a", "mock": {"decode": "cut"}})
    assert first["choices"] and "cut its stream short" in last["error"]["message"]


def test_a_client_that_leaves_cancels_its_legs(pools):
    before = sum(each.cancelled for each in pools.decode)
    body = {"prompt": "a", "n": 2, "mock": {"decode": "stall"}}
    with open_stream(pools.router, COMPLETIONS, body):
        wait_until(lambda: sum(each.open for each in pools.decode) == 2)
    wait_until(lambda: sum(each.cancelled for each in pools.decode) == before + 2)


def test_keys_limits_and_metrics_are_the_routers_own(pools):
    router = pools.router
    assert router.request("/v1/models", headers={"Authorization": f"Bearer {KEY}"})[0] == 401
    assert router.get("/v1/models")["data"][0]["id"] == "mock"
    for field, value in (("n", MAX_N + 1), ("n", "2"), ("stream", 1)):
        status, answer = router.request(COMPLETIONS, {"prompt": "a", field: value})
        assert (status, answer["error"]["param"]) == (400, field)
    events(router, COMPLETIONS, {"prompt": "four"})
    seen = router.get("/overview")["requests"][0]
    assert (seen["outcome"], seen["output_tokens"]) == ("completed", 3)
    assert 'twinpool_rank_state{dp_rank="0",role="decode",state="ready"' in router.get("/metrics")


def test_malformed_http_is_not_quoted_in_the_log(vllm):
    head = f"POST {COMPLETIONS} HTTP/1.1\r\nHost: a\r\nAuthorization: Bearer the clients' key"
    for rest in (
        "\0\r\n\r\n",
        "\r\nTransfer-Encoding: chunked\r\n\r\na private prompt\r\n",
    ):
        with socket.create_connection(("127.0.0.1", port_of(vllm.router)), timeout=60) as client:
            client.sendall((head + rest).encode())
            assert b" 400 " in client.recv(100)
    assert "clients' key" not in vllm.router.output and "private" not in vllm.router.output


def test_sglang_ranks_follow_the_pins(sglang):
    def ranks(**pins):
        taken = route_of(sglang.router, **pins)
        return taken["prefill_dp_rank"], taken["decode_dp_rank"]

    assert ranks(data_parallel_rank=3) == (0, 3)
    assert ranks(routed_dp_rank=1, disagg_prefill_dp_rank=2) == (2, 1)
    assert len({ranks() for _ in range(12)}) == 12
    header = {"X-Data-Parallel-Rank": "2"}
    assert sglang.router.post("/generate", {"text": "a"}, header)["meta_info"]["route"]
    assert sglang.decode[0].bodies[-1]["routed_dp_rank"] == 2
    assert sglang.router.request("/generate", {"text": "a", "data_parallel_rank": 4})[0] == 400


def test_sglang_prompt_logprobs_are_merged_even_in_a_stream(sglang):
    body = {"text": ["a", "bb"], "sampling_params": {"n": 2}, "return_logprob": True}
    whole, streamed = (
        sglang.router.post("/generate", body),
        events(sglang.router, "/generate", body),
    )
    assert [result["text"] for result in whole] == ["a", "a", "bb", "bb"]
    assert {(e["index"], e["text"]) for e in streamed} == {(0, "a"), (1, "a"), (2, "bb"), (3, "bb")}
    for result, key in zip(
        whole + streamed, ["input_token_logprobs", "input_top_logprobs"] * 8, strict=True
    ):
        assert len(result["meta_info"][key]) == len(result["text"])

    echoed = {"prompt": "bb", "echo": True, "logprobs": 0}
    for answers in (
        [sglang.router.post(COMPLETIONS, echoed)],
        events(sglang.router, COMPLETIONS, echoed),
    ):
        scores = [s for each in answers for s in each["choices"][0]["logprobs"]["token_logprobs"]]
        assert scores == [-1, -1, -2, -2, -2]


@pytest.mark.parametrize("role", ["prefill", "decode"])
def test_an_sglang_abort_under_a_200_cancels_the_other_leg(sglang, role):
    (other,) = sglang.decode if role == "prefill" else sglang.prefill
    before = other.cancelled
    body = {"text": "a", "stream": True, "mock": {role: "abort"}}
    status, answer = sglang.router.request("/generate", body)
    assert (status, answer["error"]["message"]) == (500, "KV transfer failed")
    wait_until(lambda: other.cancelled > before and not other.open)


def test_every_sglang_worker_hears_of_a_flush(sglang):
    sglang.router.post("/flush_cache", {})
    assert sglang.prefill[0].bodies[-1] == sglang.decode[0].bodies[-1] == {}


def test_vllm_scores_a_prompt_on_one_worker(vllm):
    assert not vllm.router.post(COMPLETIONS, {"prompt": "a", "prompt_logprobs": 1})["pulled"]


def test_a_prefix_returns_to_its_worker_unless_that_is_busy(vllm):
    router, prefixes = vllm.router, ["x" * 2000, "y" * 2000]
    homes = [route_of(router, prompt=prefix)["prefill_worker"] for prefix in prefixes]
    assert len(set(homes)) == 2
    for index in (1, 1, 0, 0):
        assert route_of(router, prompt=prefixes[index] + "?")["prefill_worker"] == homes[index]
    long = {"prompt": prefixes[0] + "z" * 9000, "mock": {"prefill": "hang"}}
    with open_stream(router, COMPLETIONS, long):
        wait_until(lambda: any(each.open for each in vllm.prefill))
        assert route_of(router, prompt=prefixes[0])["prefill_worker"] == homes[1]


def test_workers_may_drain_die_and_return(vllm):
    router = vllm.router
    assert router.post("/workers/decode-0/drain", {})["workers"][0]["state"] == "drained"
    assert {route_of(router)["decode_worker"] for _ in range(3)} == {"decode-1"}
    router.post("/workers/decode-0/resume", {})

    vllm.decode[1].stop()
    assert {route_of(router)["decode_worker"] for _ in range(3)} == {"decode-0"}
    vllm.decode[0].stop()
    assert route_of(router)["decode_worker"].startswith("prefill")
    for each in vllm.decode:
        each.start()
    wait_until(lambda: all(rank["state"] == "ready" for rank in router.workers()))
    assert len({route_of(router)["decode_worker"] for _ in range(2)}) == 2


def test_sglang_needs_both_pools(sglang):
    router = sglang.router
    sglang.prefill[0].stop()
    wait_until(lambda: router.request("/ready")[0] == 503)
    status, answer = router.request(COMPLETIONS, {"prompt": "a"})
    assert status == 503 and "no prefill worker is up" in answer["error"]["message"]
    sglang.prefill[0].start()
    wait_until(lambda: router.request(COMPLETIONS, {"prompt": "a"})[0] == 200)


def test_a_late_worker_is_listed_and_its_ranks_follow_its_size(loop, sglang):
    with MockSglang(loop, "decode", sglang.decode[0].shared, dp_size=3) as late:
        late.stop()
        with route(sglang.prefill, [*sglang.decode, late], *KEYS) as router:

            def states():
                return [rank["state"] for rank in router.workers() if rank["id"] == "decode-1"]

            wait_ready(router)
            assert states() == ["starting"]
            router.post("/workers/decode-1/drain", {})
            late.start()
            wait_until(lambda: states() == ["drained"] * 3)
            late.stop()
            wait_until(lambda: states() == ["dead"] * 3)
            late.dp_size = 2
            late.start()
            router.post("/workers/decode-1/resume", {})
            wait_until(lambda: states() == ["ready"] * 2)
            assert router.request("/workers/decode-1/role", {"role": "prefill"})[0] == 400


def test_a_frozen_worker_loses_its_requests(monkeypatch):
    monkeypatch.setattr(http_backend, "CHECK_SECONDS", 0.05)
    monkeypatch.setattr(http_backend, "HEALTH_SECONDS", 0.05)

    async def call(port):
        url, info = f"http://127.0.0.1:{port}", HttpWorkerInfo([{"id": "mock"}])
        listed = ListedWorker("decode-0", Role.DECODE, url, "127.0.0.1")
        async with aiohttp.ClientSession() as session:
            backend = VllmBackend(RouteSettings(prefill=[url], decode=[url]), session, set(Role))
            channel = backend.connect([listed], {listed: info}).channel
            sizes = {"context_length": 1, "expected_ranks": 1}
            async with Router(channel, disaggregate="auto", targets=Targets(), **sizes) as router:
                backend.update(router, listed, info)
                watching = asyncio.create_task(backend.watch(router, listed))
                with pytest.raises(Unreachable):
                    await Upstream(session, COMPLETIONS, {}).fetch(channel.workers[listed.id], {})
                await watching
                assert [rank["state"] for rank in router.workers()] == ["dead"]

    with socket.create_server(("127.0.0.1", 0)) as mute:
        asyncio.run(call(mute.getsockname()[1]))


def test_a_request_that_passes_the_timeout_is_cancelled(vllm):
    with route(vllm.prefill, vllm.decode, *KEYS, "--request-timeout", 0.2) as router:
        wait_ready(router)
        assert router.request(COMPLETIONS, {"prompt": "a", "mock": {"decode": "hang"}})[0] == 504
        wait_until(lambda: not any(each.open for each in vllm.decode))
        router.process.terminate()
        assert router.process.wait(60) == 0


def test_workers_that_cannot_pair_are_refused_in_one_line(sglang, vllm):
    for prefill, decode, options, message in (
        (sglang.prefill, vllm.decode, KEYS, "is a vLLM worker among SGLang workers"),
        (sglang.decode, sglang.prefill, KEYS, "not started with --disaggregation-mode prefill"),
        (vllm.prefill, vllm.decode, (), "Check --worker-key"),
        (vllm.prefill, vllm.decode, (*KEYS, "--advertise-host", "::1"), "needs Twinpool workers"),
        (vllm.prefill, vllm.decode, (*KEYS, "--routers", 2), "--routers needs Twinpool workers"),
        ([], sglang.decode, KEYS, "cannot do both phases"),
        (vllm.prefill, vllm.prefill, KEYS, "is listed twice"),
    ):
        assert message in refusal("route", *pool_flags(prefill, decode), *options)


def test_sglang_is_told_the_tenant_in_salts_and_ids(loop):
    shared = {}
    with (
        MockSglang(loop, "prefill", shared) as prefill,
        MockSglang(loop, "decode", shared) as decode,
        route([prefill], [decode], *KEYS[:2], "--api-key", "a", "--api-key", "b") as router,
    ):
        wait_ready(router)
        for key in "ab":
            router.headers["Authorization"] = f"Bearer {key}"
            router.post("/generate", {"text": "a", "rid": "one", "priority": -5, "cache_salt": []})
            assert len(router.request("/overview")[1]["requests"]) == 1
        first, second = decode.bodies
        assert all(first[name] != second[name] for name in ("cache_salt", "extra_key", "rid"))
        assert "priority" not in first
        router.post("/abort_request", {"abort_all": True})
        for rid in ("one", second["rid"], first["rid"]):
            router.post("/abort_request", {"rid": rid})
        aborted = [body["rid"] for body in decode.bodies[2:]]
        assert aborted[:2] == [second["rid"]] * 2 and not aborted[2].startswith(first["rid"])
