"""The processes of `twinpool serve`: how they start, what they open and what they leave behind."""

import contextlib
import ipaddress
import json
import os
import re
import shlex
import signal
import subprocess
import sys
import tempfile
import urllib.request
from pathlib import Path

import psutil
import pytest

from orchestrator.launch.ray.janitor import is_alive
from tests.support.server import launch, serve, wait_until
from tests.support.tiny_models import make_tiny_model


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return make_tiny_model("llama", tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="module")
def server(model):
    draft = os.path.relpath(model)
    with serve(model, "--served-model-name", "tiny", "--draft-model", draft) as server:
        yield server


@pytest.fixture
def scratch():
    """An empty TMPDIR. One under `tmp_path` would be too long for Ray's sockets."""
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:
        yield Path(folder)


def family_until_exit(server, send_signal):
    """Every process that the server is seen to have, from before the signal until its end."""
    family = set(server.family())
    send_signal()

    def ended():
        with contextlib.suppress(psutil.NoSuchProcess):
            family.update(server.family())
        return server.process.poll() is not None

    wait_until(ended, explain=lambda: server.output)
    return family


def ctrl_c(server):
    os.killpg(server.process.pid, signal.SIGINT)


def test_the_suggested_curl_line_works(server):
    words = shlex.split(re.search(r"^curl .*", server.output, re.MULTILINE)[0])
    body = json.loads(words[-1]) | {"max_tokens": 2}
    answer = server.post(words[1].removeprefix(server.url), body)
    assert answer["choices"][0]["route"]["decode_worker"] == "decode-0"


def test_guesses_follow_a_grammar_after_a_handoff_and_are_counted(server):
    def guessed():
        params = {"regex": "(pool ){40}", "max_new_tokens": 300}
        answer = server.post("/generate", {"text": "Say it", "sampling_params": params})
        assert answer["text"] == "pool " * 40 and answer["meta_info"]["route"]["transport"]
        return any(worker["drafts"]["accepted"] for worker in server.workers())

    wait_until(guessed)
    assert re.search(r'draft_tokens_total\{.*"accepted".*\} [1-9]', server.get("/metrics"))


def test_every_socket_is_on_loopback(server):
    addresses = {
        ipaddress.ip_address(address.ip.removeprefix("::ffff:"))
        for process in server.family()
        for connection in process.net_connections()
        for address in (connection.laddr, connection.raddr)
        if address
    }
    assert addresses and all(address.is_loopback for address in addresses)


def test_only_the_ranks_load_torch(server):
    with_torch = {
        process.pid
        for process in server.family()
        if any("libtorch" in region.path for region in process.memory_maps())
    }
    assert with_torch == {worker["pid"] for worker in server.workers()}


def test_ray_keeps_no_idle_worker_and_does_not_slow_the_ranks(server):
    assert not [process for process in server.family() if "ray::IDLE" in process.cmdline()]
    for worker in server.workers():
        assert psutil.Process(worker["pid"]).nice() == psutil.Process().nice()


def test_a_killed_rank_is_restarted_and_rejoins(server):
    before = {worker["id"]: worker["pid"] for worker in server.workers()}
    os.kill(before["decode-0"], signal.SIGKILL)

    def rejoined():
        ready = {w["id"]: w["pid"] for w in server.workers() if w["state"] == "ready"}
        return len(ready) == 2 and ready != before and ready

    after = wait_until(rejoined, seconds=120, explain=server.workers)
    assert after["prefill-0"] == before["prefill-0"]


def test_decode_groups_serve_with_no_prefill_pool_until_the_raylet_dies(model, server):
    params = {"max_new_tokens": 8, "temperature": 0, "ignore_eos": True}
    body = {"input_ids": list(range(5, 70)), "sampling_params": params}
    expected = server.post("/generate", body)["output_ids"]
    limits = ("--max-num-seqs", 4, "--max-num-batched-tokens", 32)
    quick = {"RAY_health_check_initial_delay_ms": "0", "RAY_health_check_period_ms": "200"}
    with serve(model, "--prefill", 0, "--decode", 2, *limits, env=quick) as alone:
        assert "No prefill pool" in alone.output and "Prefill pool:" not in alone.output
        assert [worker["role"] for worker in alone.workers()] == ["decode"] * 2
        assert alone.get("/ready") and alone.get("/profile")["kv_cache_tokens"]
        status, refusal = alone.request("/generate", body | {"disagg_prefill_dp_rank": 1})
        assert status == 400 and "from 0 to 0" in refusal["error"]["message"]
        for drained, left in (("decode-0", "decode-1"), ("decode-1", "decode-0")):
            alone.post(f"/workers/{drained}/drain", {})
            answer = alone.post("/generate", body | {"data_parallel_rank": 0})
            route = answer["meta_info"]["route"]
            assert (route["prefill_worker"], route["decode_worker"]) == (left, left)
            assert answer["output_ids"] == expected and not route["transport"]
            alone.post(f"/workers/{drained}/resume", {})
        command = [sys.executable, "-m", "orchestrator", "status", "--url", alone.url]
        shown = subprocess.run(command, capture_output=True, text=True, check=True).stdout
        assert "2 of 2 ranks are ready" in shown and "prefill" not in shown

        # Its last use is to lose its raylet, which saves the start of another server.
        family = alone.family()
        next(process for process in family if process.name() == "raylet").kill()
        assert alone.process.wait(120) == 1 and "Traceback" not in alone.output
        assert alone.output.splitlines()[-1].startswith("twinpool: Ray's raylet on this node has")
    wait_until(lambda: not any(map(is_alive, family)), explain=lambda: family)


def test_sigterm_finishes_a_running_stream_and_leaves_nothing(model, scratch):
    with serve(model, "--served-model-name", "tiny", env={"TMPDIR": str(scratch)}) as server:
        body = {"model": "tiny", "prompt": "a", "max_tokens": 500, "ignore_eos": True}
        request = urllib.request.Request(
            server.url + "/v1/completions",
            json.dumps(body | {"stream": True}).encode(),
            {"Content-Type": "application/json"},
        )
        # Frozen, the decode rank keeps the request running for as long as the checks take.
        decode = psutil.Process(next(w["pid"] for w in server.workers() if w["role"] == "decode"))
        family = server.family()
        decode.suspend()
        with urllib.request.urlopen(request) as stream:
            server.process.terminate()
            wait_until(lambda: server.request("/ready")[0] == 503)
            assert server.request("/v1/completions", body)[0] == 503
            seen = server.request("/overview")[1]
            assert seen["stopping"] and seen["requests"][-1]["outcome"] == "refused"
            decode.resume()
            events = stream.read().decode()
        assert re.search(r'"finish_reason": ?"length"', events) and events.endswith("[DONE]\n\n")
        assert server.process.wait(60) == 0
        assert "Traceback" not in server.output and "SIGTERM" not in server.output
    assert not list(filter(is_alive, family))
    assert not list(scratch.glob("twinpool-*"))


@pytest.mark.parametrize("moment", ["Starting Ray", "Loading the model"])
def test_ctrl_c_during_the_start_leaves_nothing(model, scratch, moment):
    home = scratch / "home"
    home.mkdir()
    with launch(model, env={"TMPDIR": str(scratch), "HOME": str(home)}) as server:
        assert server.request("/health")[0] == 200
        server.wait_for_output(moment)
        family = family_until_exit(server, lambda: (ctrl_c(server), ctrl_c(server)))
        assert server.process.returncode == 0 and "Traceback" not in server.output
    assert not list(filter(is_alive, family))
    assert not [*scratch.glob("twinpool-*"), *scratch.glob("ray"), *home.glob("*ray*")]


def test_nothing_outlives_a_killed_router(model, scratch):
    with launch(model, env={"TMPDIR": str(scratch)}) as server:
        server.wait_for_output("Loading the model")
        assert list(scratch.glob("twinpool-*"))
        family = family_until_exit(server, server.process.kill)
    wait_until(lambda: not any(map(is_alive, family)), explain=lambda: family)
    assert not list(scratch.glob("twinpool-*"))
