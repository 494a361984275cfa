"""`twinpool route` before real `twinpool worker` processes, which start, die and come back."""

import contextlib
import os
import signal
import types
from pathlib import Path

import psutil
import pytest

from orchestrator.launch.ray.janitor import is_alive
from tests.support.server import wait_until
from tests.support.standalone import pool_flags, port_of, refusal, route, wait_ready, worker
from tests.support.streams import Stream
from tests.support.tiny_models import make_tiny_model

PROMPT = list(range(5, 70))
ALWAYS = ("--disaggregate", "always")


def body(tokens=4, **sampling):
    sampling |= {"max_new_tokens": tokens, "temperature": 0, "ignore_eos": True}
    return {"input_ids": PROMPT, "sampling_params": sampling}


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    """Tests may replace its workers, and leave them ready."""
    model = make_tiny_model("llama", tmp_path_factory.mktemp("model"))
    with contextlib.ExitStack() as stack:

        def start(role, *options):
            named = ("--served-model-name", "tiny", "--kv-cache-tokens", 4096)
            return stack.enter_context(worker(model, role, *named, *options))

        yield types.SimpleNamespace(prefill=start("prefill"), decode=start("decode"), start=start)


@pytest.fixture
def router(pair):
    with route([pair.prefill], [pair.decode], *ALWAYS) as router:
        wait_ready(router)
        yield router


def entry(router, name):
    return next(each for each in router.workers() if each["id"] == name)


def wait_for_handoffs(router):
    wait_until(lambda: router.post("/generate", body())["meta_info"]["route"]["transport"])


def test_a_router_learns_the_model_and_hands_off_with_no_ray(pair, router):
    assert router.get("/v1/models")["data"][0]["id"] == "tiny"
    taken = router.post("/generate", body())["meta_info"]["route"]
    assert (taken["prefill_worker"], taken["decode_worker"]) == ("prefill-0", "decode-0")
    assert (taken["transport"], taken["transferred_tokens"]) == ("shm", len(PROMPT))
    router.wait_idle()

    status, answer = pair.decode.request("/generate", body())
    assert status == 503 and "twinpool route" in answer["error"]["message"]
    for process in (*pair.prefill.family(), *router.family()):
        assert "/ray/" not in Path(f"/proc/{process.pid}/maps").read_text()
    assert "libtorch" not in Path(f"/proc/{pair.prefill.process.pid}/maps").read_text()


def test_a_second_router_takes_over_and_the_first_returns_when_it_dies(pair, router):
    expected = router.post("/generate", body())["output_ids"]
    stream = Stream(router.url, body(1900, n=2))
    stream.wait_for(2)
    seen = len(pair.decode.output)
    router.process.send_signal(signal.SIGSTOP)
    wait_until(lambda: "has gone" in pair.decode.output[seen:])  # its connections have timed out
    with route([pair.prefill], [pair.decode], *ALWAYS) as second:
        wait_ready(second)
        second.wait_idle()
        assert second.post("/generate", body())["output_ids"] == expected
        stream.hang_up()
        router.process.send_signal(signal.SIGCONT)
        router.wait_for_output("taken over by another router")
        assert second.post("/generate", body())["meta_info"]["route"]["attempts"] == 1
        second.process.kill()
    assert router.post("/generate", body())["output_ids"] == expected


def test_a_stream_outlives_its_rank_and_its_worker(pair, router):
    stream = Stream(router.url, body(600))
    stream.wait_for(2)
    killed = entry(router, "decode-0")["pid"]
    os.kill(killed, signal.SIGKILL)
    assert len(stream.join().ids[0]) == 600
    wait_for_handoffs(router)
    assert entry(router, "decode-0")["pid"] != killed

    family = pair.prefill.family()
    pair.prefill.process.kill()
    wait_until(lambda: not any(map(is_alive, family)))
    assert len(router.post("/generate", body())["output_ids"]) == 4
    pair.prefill = pair.start("prefill", "--port", port_of(pair.prefill))
    wait_for_handoffs(router)
    assert psutil.Process(entry(router, "prefill-0")["pid"]).ppid() == pair.prefill.process.pid


def test_sigterm_drains_a_worker_and_its_successor_is_given_work(pair, router):
    family = pair.decode.family()
    stream = Stream(router.url, body(600))
    stream.wait_for(2)
    pair.decode.process.terminate()
    assert len(stream.join().ids[0]) == 600
    assert stream.routes[0]["attempts"] == 1
    assert pair.decode.process.wait(60) == 0
    assert not any(map(is_alive, family))
    pair.decode = pair.start("decode", "--port", port_of(pair.decode))
    wait_for_handoffs(router)
    assert entry(router, "decode-0")["state"] == "ready"


def test_a_decode_worker_alone_does_both_phases(pair):
    assert "Give --prefill" in refusal("route", *pool_flags([], [pair.decode]), *ALWAYS)
    with route([], [pair.decode]) as router:
        wait_ready(router)
        taken = router.post("/generate", body())["meta_info"]["route"]
    assert (taken["prefill_worker"], taken["decode_worker"]) == ("decode-0", "decode-0")


def test_another_secret_is_one_line(pair):
    flags = pool_flags([pair.prefill], [pair.decode])
    line = refusal("route", *flags, env={"TWINPOOL_CLUSTER_SECRET": "not the workers' secret"})
    assert f"{pair.prefill.url} has another cluster secret" in line
