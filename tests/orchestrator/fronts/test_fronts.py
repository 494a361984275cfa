"""`--routers 2` as the real command, over stub ranks that give three tokens a step."""

import contextlib
import http.client
import json
import re
import signal
import ssl
from socket import create_connection
from urllib.parse import urlsplit

import pytest
import trustme

from benchmarks.router import routed
from benchmarks.stub_workers import CONTEXT_LENGTH, Words, stub_ranks
from orchestrator.launch.ray.janitor import is_alive
from orchestrator.router.router import MAX_OPEN_REQUESTS
from orchestrator.version import version
from tests.support.loops import background_loop, blocking
from tests.support.observed import samples
from tests.support.rpc import Chat, daisi_client
from tests.support.scripted_pools import Answer, model_folder
from tests.support.server import wait_until

HI = {"messages": [{"role": "user", "content": "Hi"}]}
ENDLESS = {"input_ids": [5], "sampling_params": {"max_new_tokens": 8000}, "stream": True}


@pytest.fixture(scope="module")
def words():
    return Words(model_folder())


@contextlib.contextmanager
def deployment(words, *options):
    with (
        background_loop() as loop,
        blocking(stub_ranks(str(model_folder()), words, 0.01, step_tokens=3), loop) as ranks,
        routed(ranks, "--routers", 2, "--disaggregate", "always", *options) as server,
    ):
        server.decode = ranks[1]
        yield server


@pytest.fixture(scope="module")
def server(words):
    with deployment(words, "--grpc-port", 0) as server:
        yield server


def fronts_of(server):
    return [process for process in server.family()[1:] if is_alive(process)]


def peers_of(process):
    return {connection.raddr for connection in process.net_connections("tcp4")}


class Client:
    """A connection to one front."""

    def __init__(self, server, number, tls=None):
        address, self.headers = urlsplit(server.url).netloc, dict(server.headers)
        if tls:
            self.connection = http.client.HTTPSConnection(address, timeout=60, context=tls)
        else:
            self.connection = http.client.HTTPConnection(address, timeout=60)
        self.front = fronts_of(server)[number]
        wait_until(self._reaches_its_front)

    def _reaches_its_front(self):
        self.connection.close()
        assert self.call("/health").status == 200
        return self.connection.sock.getsockname() in peers_of(self.front)

    def send(self, path, body=None, **headers):
        method, data = ("GET", None) if body is None else ("POST", json.dumps(body))
        self.connection.request(method, path, data, self.headers | headers)

    def open(self, path, body=None, **headers):
        self.send(path, body, **headers)
        return self.connection.getresponse()

    def call(self, path, body=None, **headers):
        return whole(self.open(path, body, **headers))

    def metrics(self):
        return samples(self.call("/metrics").body)


def whole(response):
    return Answer(response.status, response.headers, response.read())


@pytest.fixture
def connect():
    with contextlib.ExitStack() as stack:

        def connect(*where):
            client = Client(*where)
            stack.callback(client.connection.close)
            return client

        yield connect


@pytest.fixture
def clients(server, connect):
    wait_until(lambda: not server.decode.streams)
    return connect(server, 0), connect(server, 1)


def test_each_front_streams_and_the_metrics_count_each_request_once(clients, words):
    before = clients[0].metrics()
    for client in clients:
        body = HI | {"seed": 4, "n": 2, "max_tokens": 9, "stream": True}
        answer = client.call("/v1/chat/completions", body, **{"X-Request-Id": "mine"})
        for index in range(2):
            parts = [e["choices"][0] for e in answer.events if e["choices"][0]["index"] == index]
            text = "".join(part["delta"].get("content", "") for part in parts)
            assert text == words.text(4 + index, 9)
            assert parts[-1]["route"]["transport"] == "stub"
        assert (answer.headers["X-Request-Id"], answer.events[0]["id"]) == ("mine", "chatcmpl-mine")
        assert client.call("/overview").json["requests"][0]["id"] == "chatcmpl-mine"
    expected = {
        ("twinpool_requests_total", "completed"): 2,
        ("twinpool_http_responses_total", "/v1/chat/completions", "200"): 2,
        ("twinpool_http_responses_total", "/overview", "200"): 2,
        ("twinpool_output_tokens_total",): 4 * 9,
        ("twinpool_token_gap_seconds_count",): 4 * 8,
        ("twinpool_ttft_seconds_count",): 2,
    }
    for client in reversed(clients):
        after = client.metrics()
        assert {key: after[key] - before.get(key, 0) for key in expected} == expected


@pytest.mark.parametrize("stop_at", [0, 1, 2, 3])
def test_a_stop_string_within_a_step_ends_the_stream_there(server, clients, words, stop_at):
    body = {"prompt": "a", "seed": 9, "max_tokens": 8000, "stop": words.text(9 + stop_at, 1)}
    answer = clients[stop_at % 2].call("/v1/completions", body).json
    (choice,) = answer["choices"]
    assert (choice["text"], choice["finish_reason"]) == (words.text(9, stop_at), "stop")
    assert answer["usage"]["completion_tokens"] == stop_at + 1
    assert choice["route"]["decode_worker"] == "decode-0"
    wait_until(lambda: not server.decode.streams)
    assert clients[0].call("/overview").json["requests"][0]["outcome"] == "completed"


def test_connections_are_dealt_evenly(server):
    with contextlib.ExitStack() as stack:
        address = "127.0.0.1", urlsplit(server.url).port
        ours = {stack.enter_context(create_connection(address)).getsockname() for _ in range(40)}
        wait_until(lambda: [len(ours & peers_of(f)) for f in fronts_of(server)] == [20, 20])


def test_a_context_shift_runs_through_a_front(clients):
    body = {"prompt": [5] * (CONTEXT_LENGTH - 4), "max_tokens": 12, "tokens_keep": 1}
    assert clients[1].call("/v1/completions", body).json["usage"]["completion_tokens"] == 12


def test_a_session_moves_between_fronts(clients):
    assert clients[0].call("/open_session", {"session_id": "s"}).json == "s"
    assert clients[1].call("/open_session", {"session_id": "s"}).status == 400
    parent = None
    for turn in range(4):
        body = {"input_ids": [5], "sampling_params": {"max_new_tokens": 4}, "stream": True}
        answer = clients[turn % 2].call(
            "/generate", body | {"session_params": {"id": "s", "rid": parent}}
        )
        meta = answer.events[-1]["meta_info"]
        assert (meta["prompt_tokens"], meta["id"]) == (1 + 5 * turn, answer.headers["X-Request-Id"])
        parent = meta["id"]
    assert clients[1].call("/close_session", {"session_id": "s"}).json == {"closed": True}


def test_an_abort_reaches_every_request_with_that_id(server, clients, connect):
    clients[0].call("/open_session", {"session_id": "t"})
    body = ENDLESS | {"rid": "twin"}
    streams = [client.open("/generate", body) for client in clients]
    streams.append(connect(server, 0).open("/generate", body | {"session_params": {"id": "t"}}))
    assert connect(server, 1).call("/abort_request", {"rid": "twin"}).json == {"aborted": 3}
    for stream in streams:
        assert whole(stream).events[-1]["meta_info"]["finish_reason"]["type"] == "abort"


@pytest.mark.parametrize("session", [None, {}])  # the second is relayed
def test_a_client_that_leaves_frees_its_request(server, clients, session):
    stream = clients[0].open("/generate", ENDLESS | {"session_params": session})
    wait_until(lambda: server.decode.streams)
    stream.close()
    clients[0].connection.close()
    wait_until(lambda: not server.decode.streams)
    assert clients[1].call("/overview").json["requests"][0]["outcome"] == "cancelled"


def test_both_fronts_show_one_state_and_one_set_of_errors(clients):
    first, second = clients
    assert first.call("/workers/prefill-0/drain", {}).status == 200
    assert [w["state"] for w in second.call("/workers").json["workers"]] == ["ready", "drained"]
    assert second.call("/workers/prefill-0/resume", {}).status == 200
    for path in ("/v1/models", "/ready", "/rooms", "/"):
        assert first.call(path).status == 200 and first.call(path).body == second.call(path).body
    pinned = first.call("/v1/completions", {"prompt": "a", "routed_dp_rank": 1, "stream": True})
    assert (pinned.status, pinned.json["error"]["param"]) == (400, "routed_dp_rank")
    assert second.call("/generate", [1]).json["error"]["message"].startswith("The body is not")
    statuses = [second.call(path).status for path in ("/generate", "/none", "/v1/models/%ff")]
    assert statuses == [405, 404, 404]
    assert second.call("/workers", Origin="https://site.example").status == 403


def test_the_limit_on_requests_is_for_all_fronts(server, clients, connect):
    server.decode.is_paused = True
    try:
        holders = [connect(server, number % 2) for number in range(4)]
        for holder in holders:
            holder.send("/v1/completions", {"prompt": [[5]] * (MAX_OPEN_REQUESTS // 4)})
        wait_until(lambda: clients[0].call("/overview").json["open"] == MAX_OPEN_REQUESTS)
        for client in clients:
            refusal = client.call("/generate", ENDLESS)
            assert (refusal.status, refusal.headers["Retry-After"]) == (429, "1")
        for holder in holders:
            holder.connection.close()
        wait_until(lambda: not clients[0].call("/overview").json["open"])
    finally:
        server.decode.is_paused = False


def test_daisi_is_served_beside_the_fronts(server, words):
    with daisi_client(int(re.search(r"gRPC at .*:(\d+)", server.output)[1])) as client:
        assert Chat(client).say(max_tokens=7, Seed=2) == words.text(2, 7)


def test_no_process_loads_a_tensor_library(server):
    for process in server.family():
        assert not [m.path for m in process.memory_maps() if re.search("torch|numba", m.path)]


def test_a_front_that_dies_is_replaced_and_its_requests_are_freed(server, clients, connect):
    doomed, spared = (client.open("/generate", ENDLESS) for client in clients)
    wait_until(lambda: len(server.decode.streams) == 2)
    clients[0].front.kill()
    with pytest.raises((http.client.IncompleteRead, ConnectionError)):
        doomed.read()
    wait_until(lambda: len(server.decode.streams) == 1 and len(fronts_of(server)) == 2)
    fresh = connect(server, 1 - fronts_of(server).index(clients[1].front))
    metrics = fresh.metrics()
    assert metrics["twinpool_requests_total", "failed"] == 1
    assert sorted(metrics["twinpool_front_restarts_total", n] for n in "01") == [0, 1]
    assert fresh.call("/abort_request", {"abort_all": True}).json == {"aborted": 1}
    assert whole(spared).events


def test_no_front_outlives_a_hub_that_is_killed(server, clients):
    stream, fronts = clients[0].open("/generate", ENDLESS), fronts_of(server)
    server.process.kill()
    assert whole(stream).events[-1]["error"]["message"] == "the server is shutting down"
    wait_until(lambda: not any(map(is_alive, fronts)))


def test_each_key_is_a_tenant_in_every_process(words, connect):
    keys = ("--api-key", "a", "--api-key", "b", "--admin-key", "root")
    names = ("--served-model-name", "first", "--served-model-name", "second")
    with deployment(words, *keys, *names, "--allowed-origins", "https://App.example/") as server:
        streaming, other = connect(server, 0), connect(server, 1)
        b, root = {"Authorization": "Bearer b"}, {"Authorization": "Bearer root"}
        stream = streaming.open("/generate", ENDLESS | {"rid": "secret"})
        for body in ({"abort_all": True}, {"rid": "secret"}):
            assert other.call("/abort_request", body, **b).json == {"aborted": 0}
        listed = [len(other.call("/overview", **key).json["requests"]) for key in ({}, b, root)]
        assert listed == [1, 0, 1]
        assert other.call("/abort_request", {"abort_all": True}).json == {"aborted": 1}
        whole(stream)

        session = other.call("/open_session", {}).json
        turn = {"input_ids": [5], "sampling_params": {"max_new_tokens": 1}}
        turn["session_params"] = {"id": session}
        assert [other.call("/generate", turn, **key).status for key in ({}, b)] == [200, 400]

        body = {"model": "second", "prompt": "a", "max_tokens": 1}
        assert other.call("/v1/completions", body).json["model"] == "first"
        answer = other.call("/version", Origin="https://app.example")
        assert answer.json == {"version": version()}
        assert answer.headers["Access-Control-Allow-Origin"] == "https://app.example"


def test_keys_tls_and_a_graceful_stop(words, connect, tmp_path):
    authority, trust, pem = trustme.CA(), ssl.create_default_context(), tmp_path / "pem"
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(pem)
    authority.configure_trust(trust)
    with deployment(words, "--tls-cert", pem, "--tls-key", pem, "--api-key", "k") as server:
        streaming, other = connect(server, 0, trust), connect(server, 1, trust)
        with create_connection(("127.0.0.1", urlsplit(server.url).port)) as plain:
            plain.sendall(b"GET / HTTP/1.0\r\n\r\n")
        assert other.call("/workers").status == 200
        assert other.call("/flush_cache", {}).status == 403
        for path, body in (("/metrics", None), ("/generate", ENDLESS), ("/open_session", {})):
            assert other.call(path, body, Authorization="Bearer wrong").status == 401

        server.decode.is_paused = True
        body = {"prompt": "a", "seed": 1, "max_tokens": 20, "stream": True}
        stream, family = streaming.open("/v1/completions", body), server.family()
        for process in family:
            process.send_signal(signal.SIGTERM)
        wait_until(lambda: other.call("/ready").status == 503)
        assert other.call("/generate", ENDLESS).status == 503
        server.decode.is_paused = False
        assert "".join(e["choices"][0]["text"] for e in whole(stream).events) == words.text(1, 20)
        assert server.process.wait(60) == 0
        assert not any(map(is_alive, family)) and "Traceback" not in server.output
