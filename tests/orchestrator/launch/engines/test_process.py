import contextlib
import json
import os
import signal
import socket
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest

from orchestrator.launch.engines import ports, process
from orchestrator.launch.engines.contract import Command, EngineLauncher, EngineStart
from orchestrator.launch.engines.output import EngineOutput
from orchestrator.launch.layout import CpuShare
from orchestrator.launch.ray.janitor import is_alive
from tests.support.server import wait_until
from wire_protocol.config.settings import EngineOptions
from wire_protocol.errors import StartupError
from wire_protocol.ranks import Role

# Like the real ones, it has a child that would outlive it, and shared memory.
ENGINE = """
import http.server, json, os, pathlib, subprocess, sys, time
from multiprocessing.shared_memory import SharedMemory

class Health(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        assert self.headers["Authorization"] == "Bearer key"
        time.sleep(600 * (folder / "silent").exists())
        self.send_response(503 if (folder / "unhealthy").exists() else 200)
        self.end_headers()

folder, memory = pathlib.Path(os.environ["TMPDIR"]), SharedMemory(create=True, size=8)
core = subprocess.Popen(["sleep", "600"])
(folder / "facts").write_text(json.dumps([core.pid, memory.name, dict(os.environ)]))
print("a line of its log")
http.server.HTTPServer(("127.0.0.1", int(sys.argv[1])), Health).serve_forever()
"""
CORE = min(os.sched_getaffinity(0))


class Launcher(EngineLauncher):
    name, module = "Toy", "json"

    def port_count(self, start):
        return 2

    def command(self, start, node, leader):
        return Command(["-c", ENGINE, str(node.ports[0])], defaults={"A": "ours", "B": "ours"})


def engine(launcher, python=None):
    start = EngineStart(
        options=EngineOptions(model="m"),
        group="decode-0",
        role=Role.DECODE,
        hands_off=True,
        served_names=("m",),
        chat_template="{{ messages }}",
        device="cpu",
        shards=(CpuShare(1, (CORE,)),),
        key="key",
        python=python,
    )
    return process.EngineProcess(launcher, start, "127.0.0.1")


@pytest.mark.parametrize(
    ("fault", "said"),
    [
        ("killed", "has ended. Killed."),
        ("stopped", "is frozen. A process has been stopped"),
        ("silent", "is frozen. It has not answered"),
        ("unhealthy", "has failed its health check"),
    ],
)
def test_a_failed_engine_is_noticed_and_nothing_of_it_is_left(fault, said, monkeypatch, capsys):
    monkeypatch.setattr(process, "CHECK_SECONDS", 0.02)
    monkeypatch.setattr(process, "FROZEN_SECONDS", 0.1)
    for name in ("TWINPOOL_API_KEY", "RAY_AUTH_TOKEN", "B"):
        monkeypatch.setenv(name, "the user's")
    launcher = Launcher()
    launcher.longest_step_seconds = 2 if fault == "silent" else 300
    running = engine(launcher)
    folder = running.node.folder
    with ThreadPoolExecutor(1) as thread:
        ending = thread.submit(running.run, running.node)
        server = psutil.Process(running.up.result(60).pid)
        try:
            core, memory, variables = json.loads((folder / "facts").read_text())
            family = [server, *server.children()]
            assert running.node.template_file.read_text() == "{{ messages }}"
            wait_until(lambda: os.sched_getaffinity(core) == {CORE})
            if fault == "killed":
                server.kill()
            elif fault == "stopped":
                os.kill(core, signal.SIGSTOP)
            else:
                (folder / fault).touch()
            assert ending.result(60).startswith(said)
        finally:
            with contextlib.suppress(psutil.NoSuchProcess):
                server.kill()
    assert not any(map(is_alive, family))
    assert not folder.exists() and not Path("/dev/shm", memory).exists()
    assert "a line of its log" in capsys.readouterr().err
    assert (variables["A"], variables["B"], variables["DO_NOT_TRACK"]) == (
        "ours",
        "the user's",
        "1",
    )
    assert not {"TWINPOOL_API_KEY", "RAY_AUTH_TOKEN"} & set(variables)


@pytest.mark.parametrize("python", [None, "/no/such/python"])
def test_a_missing_engine_is_named(python):
    launcher = Launcher()
    launcher.module = "no_such_engine"
    missing = engine(launcher, python)
    said = missing.run(missing.node)
    assert f"not installed for {python or sys.executable}" in said and "--engine-python" in said


@pytest.mark.parametrize(
    ("log", "reason"),
    [
        ("usage: vllm [-h]\nvllm: error: unrecognized arguments: -z", "unrecognized arguments: -z"),
        (
            "(Worker pid=1) ERROR [a.py:1] ValueError: No memory\n"
            "(EngineCore pid=2) Exception: WorkerProc initialization failed due to an exception\n"
            "RuntimeError: Engine core initialization failed. See root cause above.",
            "No memory",
        ),
        (
            "\x1b[0;36m(APIServer)\x1b[0m pydantic.ValidationError: 1 validation error for Config\n"
            "(APIServer)   Value error, Too long. [type=value_error, input_value=1]\n"
            "(APIServer)     For further information visit its manual",
            "Value error, Too long.",
        ),
    ],
)
def test_the_cause_of_a_failure_is_picked_from_the_log(log, reason):
    output = EngineOutput()
    output.follow(log.splitlines(keepends=True))
    assert output.reason == reason


def test_ports_that_are_in_use_or_set_aside_are_not_given_out(monkeypatch):
    with contextlib.ExitStack() as first:
        taken = ports.reserve_ports("127.0.0.1", 3, first)
        monkeypatch.setattr(ports, "PORTS", taken)
        with pytest.raises(StartupError, match="no 1 free ports"):
            ports.reserve_ports("127.0.0.1", 1, first)
    with socket.create_server(("127.0.0.1", taken[0])), contextlib.ExitStack() as second:
        assert ports.reserve_ports("127.0.0.1", 2, second) == taken[1:]
