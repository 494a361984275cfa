"""Runs the real `twinpool worker` and `twinpool route` as subprocesses.

Each yields a `Server` as soon as it listens. Call `wait_ready` once all have been started, so that
they load side by side. To restart one on its URL, pass `"--port", port_of(old)`.
"""

import contextlib
import http.client
import json
import os
import subprocess
import sys

from tests.support.server import run_command

# Never the secret that is made in the user's own config folder.
SECRET = {"TWINPOOL_CLUSTER_SECRET": "a cluster secret for tests"}


def worker(model, role, *options, env=SECRET, bootstrap_port=0):
    """A `bootstrap_port` of None leaves the default."""
    bootstrap = [] if bootstrap_port is None else ["--bootstrap-port", bootstrap_port]
    return run_command("worker", model, "--role", role, *bootstrap, *options, env=env)


def route(prefill, decode, *options, env=SECRET):
    """`prefill` and `decode` are lists of servers or of URLs."""
    return run_command("route", *pool_flags(prefill, decode), *options, env=env)


@contextlib.contextmanager
def pools(model, *route_options, prefill=1, decode=1, worker_options=()):
    """Yields a ready router, its prefill workers and its decode workers."""
    with contextlib.ExitStack() as stack:
        readers, writers = (
            [stack.enter_context(worker(model, role, *worker_options)) for _ in range(count)]
            for role, count in (("prefill", prefill), ("decode", decode))
        )
        wait_ready(*readers, *writers)
        router = stack.enter_context(route(readers, writers, *route_options))
        wait_ready(router)
        yield router, readers, writers


def pool_flags(prefill, decode):
    pools = (("--prefill", prefill), ("--decode", decode))
    return [
        word for flag, pool in pools for one in pool for word in (flag, getattr(one, "url", one))
    ]


def wait_ready(*servers):
    for server in servers:
        server.wait_for_output("Ready at ")


def port_of(server):
    return int(server.url.rpartition(":")[2])


@contextlib.contextmanager
def open_stream(server, path, body):
    """Yields the connection once the request has been sent. Leaving closes it."""
    connection = http.client.HTTPConnection(server.url.removeprefix("http://"), timeout=60)
    with contextlib.closing(connection):
        headers = server.headers | {"Content-Type": "application/json"}
        connection.request("POST", path, json.dumps(body | {"stream": True}), headers)
        yield connection


def events(server, path, body):
    with open_stream(server, path, body) as connection:
        text = connection.getresponse().read()
    data = [line[6:] for line in text.splitlines() if line.startswith(b"data: ")]
    assert data[-1:] == [b"[DONE]"], text
    return list(map(json.loads, data[:-1]))


def refusal(*words, env=SECRET):
    """The one line with which a command refuses to start."""
    inherited = {key: value for key, value in os.environ.items() if "TWINPOOL_" not in key}
    command = [sys.executable, "-m", "orchestrator", *map(str, words), "--port", "0"]
    result = subprocess.run(command, env=inherited | env, capture_output=True, text=True)
    assert result.returncode == 1, result.stderr
    (line,) = result.stderr.splitlines()
    return line
