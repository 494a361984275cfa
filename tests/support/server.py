"""Runs the real `twinpool serve` as a subprocess."""

import contextlib
import json
import os
import re
import signal
import subprocess
import sys
import tempfile
import time
import urllib.error
import urllib.request
from pathlib import Path

import psutil

from orchestrator.launch.ray.janitor import end_processes

START_SECONDS = 400  # a first start downloads the model and compiles the kernels

_direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def wait_until(condition, seconds=60, explain=lambda: ""):
    """Returns the first true value of `condition()`."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, f"still waiting after {seconds} s: {explain()}"
        time.sleep(0.05)
    return value


class Server:
    def __init__(self, process, log):
        self.process = process
        self.url = None
        self.headers = {}  # sent with every request
        self._log = log

    @property
    def output(self):
        """All that the server has printed so far."""
        return self._log.read_text(errors="replace")

    def wait_for_output(self, pattern):
        def found():
            ended = self.process.poll() is not None
            match = re.search(pattern, self.output)
            assert match or not ended, f"the server ended:\n{self.output}"
            return match

        return wait_until(found, START_SECONDS, lambda: self.output)

    def request(self, path, body=None, headers=None):
        """The status and the parsed answer of a GET, or of a POST if there is a body."""
        request = urllib.request.Request(
            self.url + path,
            data=None if body is None else json.dumps(body).encode(),
            headers={"Content-Type": "application/json", **self.headers, **(headers or {})},
        )
        try:
            response = _direct.open(request, timeout=300)
        except urllib.error.HTTPError as refusal:
            response = refusal
        with response:
            text = response.read().decode()
            is_json = response.headers.get_content_type() == "application/json"
            return response.status, json.loads(text) if is_json else text

    def get(self, path, headers=None):
        return self._succeed(path, None, headers)

    def post(self, path, body, headers=None):
        return self._succeed(path, body, headers)

    def workers(self):
        return self.get("/workers")["workers"]

    def wait_idle(self):
        """Waits until no rank holds a request or a page."""

        def idle():
            return not any(
                worker["pages"]["held"] or worker["running"] or worker["waiting"]
                for worker in self.workers()
            )

        wait_until(idle, explain=self.workers)

    def family(self):
        """The server's process and all of its descendants."""
        router = psutil.Process(self.process.pid)
        return [router, *router.children(recursive=True)]

    def _succeed(self, path, body, headers):
        status, answer = self.request(path, body, headers)
        assert status == 200, f"{path} answered {status}: {answer}"
        return answer


@contextlib.contextmanager
def launch(model, *options, env=None):
    """Yields a server as soon as it listens, which is before it is ready."""
    with run_command("serve", model, *options, env=env) as server:
        yield server


@contextlib.contextmanager
def run_command(command, *options, env=None, wrapper=()):
    options = [str(option) for option in options]
    inherited = {key: value for key, value in os.environ.items() if not key.startswith("TWINPOOL_")}
    with tempfile.NamedTemporaryFile(prefix="server-", suffix=".log") as log:
        process = subprocess.Popen(
            [*wrapper, sys.executable, "-m", "orchestrator", command, "--port", "0", *options],
            env=inherited | (env or {}),
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=subprocess.STDOUT,
            process_group=0,  # as in a shell, so that a test can send Ctrl-C to the whole group
        )
        server = Server(process, Path(log.name))
        if "--api-key" in options:
            server.headers["Authorization"] = f"Bearer {options[options.index('--api-key') + 1]}"
        try:
            server.url = server.wait_for_output(r"Listening at (\S+)\n")[1]
            yield server
        finally:
            _end(server)
            print(server.output)  # pytest shows this if the test has failed


@contextlib.contextmanager
def serve(model, *options, env=None):
    """Yields a server that is ready."""
    with launch(model, *options, env=env) as server:
        server.wait_for_output("Ready at ")
        yield server


def _end(server):
    if server.process.poll() is not None:
        return
    family = server.family()
    server.process.send_signal(signal.SIGINT)
    with contextlib.suppress(subprocess.TimeoutExpired):
        server.process.wait(60)
    end_processes(family)
    server.process.wait()
