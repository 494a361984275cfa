"""Real Ray actors are killed, frozen and drained under live streams."""

import os
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.images import data_url, make_tiny_idefics3, noise
from tests.support.server import serve, wait_until
from tests.support.streams import Stream

ENDLESS = 15_000  # tokens; each test ends its streams long before
SESSION, FIRST_TURN = "a story", "its opening"
VARIANTS = [
    {"ignore_eos": True},
    {"ignore_eos": True, "n": 3, "frequency_penalty": 0.1, "top_p": 0.9},
    {"regex": "([a-f][0-9]-)+", "min_new_tokens": ENDLESS},
]


@pytest.fixture(scope="module")
def running(tmp_path_factory):
    model = make_tiny_idefics3(tmp_path_factory.mktemp("m"), max_position_embeddings=16384)
    with serve(model, "--disaggregate", "always", "--gap-target", 1) as server:
        server.post("/open_session", {"session_id": SESSION})
        generate(server, "Tell me a story.", 40, rid=FIRST_TURN, session_params={"id": SESSION})
        yield server


@pytest.fixture
def server(running):
    def is_whole():
        handed_off = generate(running, "is it whole?", 3)["meta_info"]["route"]["transport"]
        return handed_off and all(worker["state"] == "ready" for worker in running.workers())

    for role in ("prefill", "decode"):  # in case an earlier test failed halfway
        running.post(f"/workers/{role}-0/resume", {})
        running.post(f"/workers/{role}-0/role", {"role": role})
    wait_until(is_whole, 120, running.workers)
    yield running
    running.wait_idle()


def generate(server, text, tokens, **fields):
    params = {"max_new_tokens": tokens, "ignore_eos": True}
    return server.post("/generate", {"text": text, "sampling_params": params, **fields})


def worker(server, name):
    return next(entry for entry in server.workers() if entry["id"] == name)


def open_streams(server, text="Once upon a time, " * 3):
    """One of each variant, one about an image, and the second turn of a session."""
    common = {"max_new_tokens": ENDLESS, "sampling_seed": 7, "stream_interval": 10}
    bodies = [{"text": text, "sampling_params": common | variant} for variant in VARIANTS]
    bodies.append(bodies[0] | {"text": f"<image>{text}", "image_data": data_url(noise(90, 50))})
    bodies.append(bodies[0] | {"session_params": {"id": SESSION, "rid": FIRST_TURN}})
    return [Stream(server.url, body) for body in bodies]


def advance(streams):
    for stream, goal in [(stream, stream.progress + 60) for stream in streams]:
        stream.wait_for(goal)


def finish_and_compare(server, streams):
    """Ends the streams, checks them against undisturbed runs, and returns their routes."""
    advance(streams)
    for stream in streams:
        server.post("/abort_request", {"rid": stream.rid})
    for stream in streams:
        stream.join()
        again = Stream(server.url, stream.body | {"cache_salt": stream.rid})  # shares no page
        again.wait_for(max(map(len, stream.ids)))
        again.hang_up()
        for got, expected in zip(stream.ids, again.ids, strict=True):
            assert got == expected[: len(got)]
    return [route for stream in streams for route in stream.routes]


def strike(server, name, number):
    pid = worker(server, name)["pid"]
    os.kill(pid, number)
    wait_until(
        lambda: worker(server, name)["state"] == "dead" or worker(server, name)["pid"] != pid
    )
    return pid


def test_streams_outlive_a_killed_decode_worker(server):
    streams = open_streams(server)
    advance(streams)
    bystander = worker(server, "prefill-0")["pid"]
    strike(server, "decode-0", signal.SIGKILL)
    routes = finish_and_compare(server, streams)
    assert {(route["attempts"], route["decode_worker"]) for route in routes} == {(2, "prefill-0")}
    assert worker(server, "prefill-0")["pid"] == bystander
    listed = server.get("/overview")["requests"]
    placements = next(request["placements"] for request in listed if request["recoveries"])
    assert placements == [["prefill-0 rank 0", "decode-0 rank 0"], ["prefill-0 rank 0"] * 2]


def test_streams_outlive_a_prefill_worker_killed_with_their_prompts(server):
    pid = worker(server, "prefill-0")["pid"]
    os.kill(pid, signal.SIGSTOP)
    streams = open_streams(server)
    wait_until(lambda: server.get("/rooms")["rooms"] or streams[0].progress)
    os.kill(pid, signal.SIGKILL)
    routes = finish_and_compare(server, streams)
    assert {route["prefill_worker"] for route in routes} == {"decode-0"}


def test_streams_wait_for_the_restart_when_every_worker_is_killed(server):
    streams = open_streams(server)
    advance(streams)
    for name in ("prefill-0", "decode-0"):
        strike(server, name, signal.SIGKILL)
    assert all(route["attempts"] >= 2 for route in finish_and_compare(server, streams))


def test_a_frozen_worker_is_left_behind_and_rejoins_when_it_thaws(server):
    streams = open_streams(server)
    advance(streams)
    pid = strike(server, "decode-0", signal.SIGSTOP)
    try:
        advance(streams)
    finally:
        os.kill(pid, signal.SIGCONT)
    assert {route["attempts"] for route in finish_and_compare(server, streams)} == {2}
    wait_until(lambda: worker(server, "decode-0")["state"] == "ready")
    assert worker(server, "decode-0")["pid"] == pid


def test_a_drain_moves_live_streams_with_their_kv(server):
    streams = open_streams(server)
    advance(streams)
    (drained,) = server.post("/workers/decode-0/drain", {})["workers"]
    assert (drained["state"], drained["pages"]["held"]) == ("drained", 0)
    for route in finish_and_compare(server, streams):
        assert (route["prefill_worker"], route["decode_worker"]) == ("decode-0", "prefill-0")
        assert route["attempts"] == 1 and route["handoff_ms"] is not None
    assert server.post("/workers/decode-0/resume", {})["workers"][0]["state"] == "ready"


def test_roles_swap_under_live_streams(server):
    def assign(prefill, decode):
        server.post(f"/workers/{prefill}/role", {"role": "prefill"})
        server.post(f"/workers/{decode}/role", {"role": "decode"})

    def runs_backwards():
        route = generate(server, "Which way?", 3)["meta_info"]["route"]
        return (route["prefill_worker"], route["decode_worker"]) == ("decode-0", "prefill-0")

    streams = open_streams(server)
    advance(streams)
    assign(prefill="decode-0", decode="prefill-0")
    wait_until(runs_backwards)  # that link may be new, and not yet probed
    assign(prefill="prefill-0", decode="decode-0")
    assert {route["attempts"] for route in finish_and_compare(server, streams)} == {1}


def test_a_request_waits_while_every_worker_is_drained(server):
    for name in ("prefill-0", "decode-0"):
        server.post(f"/workers/{name}/drain", {})
    with ThreadPoolExecutor() as threads:
        answer = threads.submit(generate, server, "Anyone?", 5)
        assert server.request("/ready")[0] == 503
        for name in ("prefill-0", "decode-0"):
            server.post(f"/workers/{name}/resume", {})
        assert len(answer.result()["output_ids"]) == 5


def test_admin_routes_name_what_is_wrong(server):
    assert server.request("/workers/nobody/drain", {})[0] == 404
    status, answer = server.request("/workers/decode-0/role", {"role": "both"})
    assert (status, answer["error"]["param"]) == (400, "role")
