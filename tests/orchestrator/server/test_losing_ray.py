"""`twinpool serve` when a rank freezes, and when Ray's GCS dies."""

import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil

from orchestrator.launch.ray.janitor import is_alive
from tests.support.server import run_command, wait_until
from tests.support.tiny_models import make_tiny_model

# The command, with less patience for a frozen rank. Its own first three words are dropped.
IMPATIENT = """
import sys
from orchestrator.cli import main as cli
from orchestrator.router import fleet
fleet.FROZEN_SECONDS = 4
del sys.argv[1:4]
cli.main()
"""
QUICK_RAY = {
    "RAY_gcs_rpc_server_reconnect_timeout_s": "12",
    "RAY_kill_worker_timeout_milliseconds": "200",
}
BODY = {"input_ids": list(range(5, 70)), "sampling_params": {"max_new_tokens": 1}}


def freeze_the_rank(server):
    frozen = psutil.Process(server.workers()[0]["pid"])
    frozen.suspend()
    assert server.post("/generate", BODY)["meta_info"]["route"]["attempts"] <= 2
    assert not is_alive(frozen) and server.output.count("which is frozen") == 1


def kill_the_gcs(server):
    # With its only group drained, the server keeps a request open for as long as this takes.
    server.post("/workers/decode-0/drain", {})
    known = len(server.get("/overview")["requests"])
    with ThreadPoolExecutor() as threads:
        answer = threads.submit(server.post, "/generate", BODY)
        wait_until(lambda: len(server.get("/overview")["requests"]) > known)
        next(process for process in server.family() if process.name() == "gcs_server").kill()
        server.wait_for_output("Stopping: running requests")
        server.post("/workers/decode-0/resume", {})
        assert answer.result()["output_ids"]
    assert server.process.wait(60) == 1 and "Traceback" not in server.output
    assert server.output.splitlines()[-1].startswith("twinpool: Ray's GCS has not answered")


def test_a_frozen_rank_is_replaced_and_the_loss_of_the_gcs_drains_the_server(tmp_path):
    options = make_tiny_model("llama", tmp_path), "--prefill", 0, "--decode", 1
    with tempfile.TemporaryDirectory(dir="/tmp") as scratch:
        env, wrapper = QUICK_RAY | {"TMPDIR": scratch}, (sys.executable, "-c", IMPATIENT)
        with run_command("serve", *options, env=env, wrapper=wrapper) as server:
            server.wait_for_output("Ready at ")
            freeze_the_rank(server)
            family = server.family()
            kill_the_gcs(server)
        wait_until(lambda: not any(map(is_alive, family)), explain=lambda: family)
        wait_until(lambda: not list(Path(scratch).glob("twinpool-*")))
