"""Two prefill ranks and three decode ranks on Ray: pinning, rooms, and a stock `smg` in front."""

import json
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest

from tests.support.frontend import smg, smg_worker_url, socket_folder
from tests.support.server import serve
from tests.support.tiny_models import make_tiny_model

PREFILL_RANKS, DECODE_RANKS = 2, 3
HI = [{"role": "user", "content": "Hi"}]
GENERATE = {"input_ids": [5, 6, 7], "sampling_params": {"max_new_tokens": 3, "ignore_eos": True}}
BODIES = {
    "/generate": GENERATE,
    "/v1/completions": {"prompt": "Hi", "max_tokens": 3, "ignore_eos": True},
    "/v1/chat/completions": {"messages": HI, "max_tokens": 3, "ignore_eos": True},
}
HEADER = "X-Data-Parallel-Rank"


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return make_tiny_model("llama", tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="module")
def worker_url():
    with socket_folder() as folder:
        yield smg_worker_url(folder)


@pytest.fixture(scope="module")
def server(model, worker_url):
    sizes = ("--prefill-dp-size", PREFILL_RANKS, "--decode-dp-size", DECODE_RANKS)
    pools = ("--prefill", 1, "--decode", 1, *sizes, "--disaggregate", "always")
    with serve(model, *pools, "--engine-wire", f"smg+{worker_url}") as server:
        yield server


def ask(server, path, spelling, rank, **fields):
    if spelling == HEADER:
        return server.request(path, BODIES[path] | fields, {HEADER: str(rank)})
    return server.request(path, BODIES[path] | fields | {spelling: rank})


def ranks_of(answer):
    route = (answer.get("meta_info") or answer["choices"][0])["route"]
    assert int(route["bootstrap_room"]) % PREFILL_RANKS == route["prefill_dp_rank"]
    return route["prefill_dp_rank"], route["decode_dp_rank"]


@pytest.mark.parametrize("spelling", ["data_parallel_rank", "routed_dp_rank", HEADER])
@pytest.mark.parametrize("path", BODIES)
def test_a_pin_chooses_both_ranks(server, path, spelling):
    for rank in range(DECODE_RANKS):
        assert ranks_of(ask(server, path, spelling, rank)[1]) == (rank % PREFILL_RANKS, rank)
        for prefill in range(PREFILL_RANKS):
            _, answer = ask(server, path, spelling, rank, disagg_prefill_dp_rank=prefill)
            assert ranks_of(answer) == (prefill, rank)
    for rank in (-1, DECODE_RANKS):
        status, answer = ask(server, path, spelling, rank)
        assert (status, answer["error"]["param"]) == (400, spelling)


def test_a_prefill_pin_alone(server):
    for rank in range(PREFILL_RANKS):
        assert ranks_of(ask(server, "/generate", "disagg_prefill_dp_rank", rank)[1])[0] == rank
    status, answer = ask(server, "/generate", "disagg_prefill_dp_rank", PREFILL_RANKS)
    assert (status, answer["error"]["param"]) == (400, "disagg_prefill_dp_rank")


def test_each_request_gets_a_room_of_its_own_whatever_it_sent(server):
    sent = {"bootstrap_host": "localhost", "bootstrap_port": 1, "bootstrap_room": 7, "rid": "same"}
    with ThreadPoolExecutor(12) as clients:
        answers = list(clients.map(lambda _: server.post("/generate", GENERATE | sent), range(60)))
    routes = [answer["meta_info"]["route"] for answer in answers]
    assert len({route["bootstrap_room"] for route in routes} - {"7"}) == len(answers)
    ((host, port),) = {(route["bootstrap_host"], route["bootstrap_port"]) for route in routes}
    assert host == "127.0.0.1" and port != 1
    assert len({ranks_of(answer)[1] for answer in answers}) > 1
    server.wait_idle()


def test_a_stock_smg_drives_it_as_one_engine_and_may_restart(server, model, worker_url):
    greedy = {"max_tokens": 20, "temperature": 0}
    expected = server.post("/v1/chat/completions", {"messages": HI, "logprobs": True} | greedy)
    (expected,) = expected["choices"]
    body = {"input_ids": [5, 6, 7], "sampling_params": {"max_new_tokens": 5, "temperature": 0}}
    with smg(worker_url, model) as gateway:
        (answer,) = gateway.post("/generate", body | {"model": str(model)})
        assert answer["output_ids"] == server.post("/generate", body)["output_ids"]

    with (
        smg(worker_url, model) as gateway,
        openai.OpenAI(base_url=f"{gateway.url}/v1", api_key="unused", max_retries=0) as client,
    ):

        def chat(**options):
            return client.chat.completions.create(model=str(model), messages=HI, **options)

        (choice,) = chat(logprobs=True, **greedy).choices
        logprobs = [entry["logprob"] for entry in expected["logprobs"]["content"]]
        assert [entry.logprob for entry in choice.logprobs.content] == pytest.approx(
            logprobs, abs=0.02
        )

        schema = {"name": "answer", "schema": {"enum": ["yes", "no"]}}
        format = {"type": "json_schema", "json_schema": schema}
        texts = ["", ""]
        for chunk in chat(response_format=format, n=2, stream=True):
            texts[chunk.choices[0].index] += chunk.choices[0].delta.content or ""
        assert {json.loads(text) for text in texts} <= {"yes", "no"}

        with chat(max_tokens=2000, stream=True, extra_body={"ignore_eos": True}) as abandoned:
            next(abandoned)
        server.wait_idle()
