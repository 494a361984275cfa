"""Real workers under the stock `smg`, and under a router that the tests play, badly on purpose."""

import itertools
import random
import socket
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.frontend import run_smg
from tests.support.server import wait_until
from tests.support.standalone import events, wait_ready, worker
from tests.support.streams import Stream
from tests.support.tiny_models import make_tiny_model
from wire_protocol.ranks import SILENCE_SECONDS

# An address of its own lets the prefill worker have the default bootstrap port.
PREFILL_HOST = f"127.{random.SystemRandom().randrange(1, 250)}.0.1"
LEG_TIMEOUT = SILENCE_SECONDS + 4
PROMPT = list(range(5, 70))
HI = [{"role": "user", "content": "Hi"}]

_rooms = itertools.count(2**62, 1000)


def body(tokens=6, prompt=PROMPT, **sampling):
    sampling = {"max_new_tokens": tokens, "temperature": 0, "ignore_eos": True} | sampling
    return {"input_ids": prompt, "sampling_params": sampling}


def room():
    return {"bootstrap_host": PREFILL_HOST, "bootstrap_port": None, "bootstrap_room": next(_rooms)}


@pytest.fixture(scope="module")
def workers(tmp_path_factory):
    model = make_tiny_model("llama", tmp_path_factory.mktemp("model"))
    shared = ("--served-model-name", "tiny")
    apart = ("--host", PREFILL_HOST, "--dp-size", 2, "--leg-timeout", LEG_TIMEOUT)
    with (
        worker(model, "decode", *shared, "--peer", PREFILL_HOST) as decode,
        worker(model, "prefill", *shared, *apart, bootstrap_port=None) as prefill,
    ):
        assert prefill.request("/health")[0] == 503
        wait_ready(prefill, decode)
        yield prefill, decode


@pytest.fixture(autouse=True)
def nothing_is_left(workers):
    yield
    for each in workers:
        each.wait_idle()


@pytest.fixture
def threads():
    with ThreadPoolExecutor(8) as threads:
        yield threads


@pytest.fixture
def both(workers, threads):
    def post(request, path="/generate"):
        answers = list(threads.map(lambda each: each.post(path, request), workers))
        assert "'attempts': 2" not in str(answers)  # a recovery would hide a broken handoff
        return answers

    return post


@pytest.fixture(scope="module")
def smg(workers):
    prefill, decode = workers
    pools = ("--pd-disaggregation", "--prefill", prefill.url, "--decode", decode.url)
    with run_smg(*pools, "--worker-startup-check-interval", 1) as gateway:
        yield gateway


def test_smg_gets_the_answer_and_the_prompt_logprobs_of_one_worker(smg, workers):
    request = body(prompt=list(range(100, 140))) | {"return_logprob": True, "logprob_start_len": 0}
    whole, streamed = smg.post("/generate", request), events(smg, "/generate", request)[-1]
    assert whole["meta_info"]["route"]["transferred_tokens"] == 40
    alone = workers[1].post("/generate", request)
    expected = [entry[0] for entry in alone["meta_info"]["input_token_logprobs"]]
    for answer in (whole, streamed):
        assert answer["output_ids"] == alone["output_ids"]
        scores = [entry[0] for entry in answer["meta_info"]["input_token_logprobs"]]
        assert scores == pytest.approx(expected, abs=0.01)


def test_smg_sends_batches_samples_and_chats(smg, workers):
    sampled = {"model": "tiny", "max_tokens": 5, "seed": 3, "ignore_eos": True}
    for path, request, count in (
        ("/v1/chat/completions", {"messages": HI, "n": 3}, 3),
        ("/v1/completions", {"prompt": ["one", "two words"], "n": 2}, 4),
    ):
        choices = smg.post(path, sampled | request)["choices"]
        assert len(choices) == count and all(choice["route"]["transport"] for choice in choices)
        alone = workers[1].post(path, sampled | request)["choices"]
        assert [c.get("text", c.get("message")) for c in choices] == [
            c.get("text", c.get("message")) for c in alone
        ]
    chunks = events(smg, "/v1/chat/completions", sampled | {"messages": HI})
    assert chunks[-1]["choices"][0]["finish_reason"] == "length"
    assert len(smg.post("/generate", body(prompt=[PROMPT, PROMPT[:9]]))) == 2
    assert len(smg.post("/generate", body(n=2))) == 2


def test_smg_relays_a_refusal_and_a_closed_connection(smg, workers):
    assert smg.request("/generate", body(prompt=[10**6]))[0] == 400
    stream = Stream(smg.url, body(1900, n=8))
    stream.wait_for(2)
    stream.hang_up()
    wait_until(lambda: workers[1].get("/overview")["requests"][0]["outcome"] == "cancelled")


def test_routers_can_discover_a_worker(workers):
    prefill, _ = workers
    info = prefill.get("/get_server_info")
    assert (info["disaggregation_mode"], info["dp_size"]) == ("prefill", 2)
    assert prefill.get("/model_info")["is_generation"]
    assert [load["dp_rank"] for load in prefill.get("/v1/loads")["loads"]] in ([0, 1], [1, 0])
    assert all("num_tokens" in load for load in prefill.get("/get_load"))
    assert prefill.request("/version")[0] == 404  # or it would be taken for vLLM


def test_any_room_works_with_any_prefill_rank(both):
    for rank, number in ((0, 1), (1, 0)):
        pinned = {"bootstrap_room": number, "disagg_prefill_dp_rank": rank}
        read, written = both(body() | room() | pinned)
        assert read["meta_info"]["route"]["prefill_dp_rank"] == rank
        assert written["meta_info"]["route"]["bootstrap_room"] == str(number)
        assert read["output_ids"] == written["output_ids"][:1]


def test_the_first_token_can_end_a_request(both):
    first, *_ = both(body() | room())[1]["output_ids"]
    for request, ids, reason in (
        (body(1), [first], "length"),
        (body(0), [], "length"),
        (body(stop_token_ids=[first]), [first], "stop"),
    ):
        answer = both(request | room())[1]
        assert (answer["output_ids"], answer["meta_info"]["finish_reason"]["type"]) == (ids, reason)


def test_one_room_is_counted_up_over_a_batch(both):
    bootstrap_info = room()
    answers = both(body(prompt=[PROMPT, PROMPT[:9]]) | bootstrap_info)[1]
    rooms = [int(answer["meta_info"]["route"]["bootstrap_room"]) for answer in answers]
    assert rooms == [bootstrap_info["bootstrap_room"], bootstrap_info["bootstrap_room"] + 1]


def test_a_leg_may_come_late_but_not_never(workers, threads):
    late = [body() | room() for _ in workers]
    early = [threads.submit(w.post, "/generate", r) for w, r in zip(workers, late, strict=True)]
    lost = [body() | room() for _ in workers]
    alone = [threads.submit(w.request, "/generate", r) for w, r in zip(workers, lost, strict=True)]
    with socket.create_server(("127.0.0.1", 0)) as mute:
        nobody = room() | {"bootstrap_host": "127.0.0.1", "bootstrap_port": mute.getsockname()[1]}
        alone.append(threads.submit(workers[1].request, "/generate", body() | nobody))
        time.sleep(SILENCE_SECONDS + 1)  # past what ranks would wait for each other
    others = workers[::-1]
    answers = [w.post("/generate", r) for w, r in zip(others, late, strict=True)]
    assert answers[0]["output_ids"] == early[1].result()["output_ids"]
    assert [leg.result()[0] for leg in alone] == [504, 503, 503]
    assert [w.request("/generate", r)[0] for w, r in zip(others, lost, strict=True)] == [503, 504]


def test_a_room_is_used_once(workers, threads):
    prefill, decode = workers
    request = body() | room()
    waiting = threads.submit(prefill.post, "/generate", request)
    wait_until(lambda: prefill.get("/overview")["open"])
    assert prefill.request("/generate", request)[0] == 400
    assert decode.post("/generate", request)["output_ids"][:1] == waiting.result()["output_ids"]
    for each in workers:
        status, answer = each.request("/generate", request)
        assert (status, answer["error"]["param"]) == (400, "bootstrap_room")


@pytest.mark.parametrize("refusing", [0, 1])
def test_a_refused_leg_ends_the_other(workers, threads, refusing):
    bootstrap_info = room()
    other = threads.submit(workers[1 - refusing].request, "/generate", body() | bootstrap_info)
    assert workers[refusing].request("/generate", body(top_p=7) | bootstrap_info)[0] == 400
    assert other.result()[0] == 503


def test_legs_with_different_prompts_never_join(workers, threads):
    bootstrap_info, other_prompt = room(), [token + 1 for token in PROMPT]
    read = threads.submit(
        workers[0].request, "/generate", body(prompt=other_prompt) | bootstrap_info
    )
    assert workers[1].request("/generate", body() | bootstrap_info)[0] == 503
    read.result()


def test_an_unlisted_host_is_not_dialled(workers):
    with socket.create_server(("127.0.0.2", 0)) as unlisted:
        host, port = unlisted.getsockname()
        bootstrap_info = room() | {"bootstrap_host": host, "bootstrap_port": port}
        status, answer = workers[1].request("/generate", body() | bootstrap_info)
        assert status == 400 and "--peer" in answer["error"]["message"]
        unlisted.settimeout(0.3)
        with pytest.raises(TimeoutError):
            unlisted.accept()


@pytest.mark.parametrize(
    "fields",
    [
        {"bootstrap_room": None},
        {"bootstrap_room": -1},
        {"bootstrap_room": "7"},
        {"bootstrap_room": []},
        {"bootstrap_room": [77, 77]},
        {"bootstrap_host": None},
        {"bootstrap_host": [PREFILL_HOST] * 2},
        {"bootstrap_port": 70000},
    ],
)
def test_a_bad_bootstrap_field_is_named(workers, fields):
    status, answer = workers[1].request("/generate", body() | room() | fields)
    assert (status, answer["error"]["param"]) == (400, *fields)
