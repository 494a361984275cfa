"""Frontends for the engine wire: a bare one that a test speaks through, and the stock `smg`."""

import contextlib
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import msgspec
import zmq

from orchestrator.api.engine_wire.link import handshake_address
from orchestrator.api.engine_wire.outputs import BatchTokenIDOutSlim
from tests.support.ports import free_ports, is_free
from tests.support.server import START_SECONDS, Server, wait_until
from wire_protocol.request import WireRequest, WireSamplingParams

encode, decode = msgspec.msgpack.encode, msgspec.msgpack.decode

IDENTITY = b"\x00\x00"


def wire_add(rid, prompt=(5, 6, 7), sampling=None, **fields):
    """An ADD as the plain array that it is on the wire."""
    params = WireSamplingParams(**{"max_new_tokens": 4, "ignore_eos": True} | (sampling or {}))
    request = WireRequest(
        rid=rid, input_ids=prompt and list(prompt), sampling_params=params, **fields
    )
    return decode(encode(request))


class Frontend:
    def __init__(self, folder):
        self.address = f"ipc://{folder}/handshake"
        self._addresses = {"inputs": [f"ipc://{folder}/in"], "outputs": [f"ipc://{folder}/out"]}
        self._context = zmq.Context()
        self._context.setsockopt(zmq.RCVTIMEO, 60_000)
        self._context.setsockopt(zmq.LINGER, 0)
        self._handshake = self._context.socket(zmq.ROUTER)
        self._input = self._context.socket(zmq.ROUTER)
        self._output = self._context.socket(zmq.PULL)
        self._input.sndhwm = 0
        self._handshake.bind(self.address)
        self._input.bind(self._addresses["inputs"][0])
        self._output.bind(self._addresses["outputs"][0])

    def close(self):
        self._context.destroy()

    def hear(self, status):
        identity, message = self._handshake.recv_multipart()
        assert (identity, decode(message)["status"]) == (IDENTITY, status)

    def accept(self):
        """Runs the handshake, and returns the engine's registration."""
        self.hear("HELLO")
        init = {"addresses": self._addresses | {"coordinator_input": None}, "parallel_config": {}}
        self._handshake.send_multipart([IDENTITY, encode(init)])
        self.hear("READY")
        return decode(self._input.recv_multipart()[1])

    def send(self, *frames):
        self._input.send_multipart([IDENTITY, *frames])

    def add(self, *args, **fields):
        self.send(b"\x00", encode(wire_add(*args, **fields)))

    def abort(self, *rids):
        self.send(b"\x01", encode(rids))

    def frame(self):
        return self._output.recv()

    def rows(self):
        """The next batch, as an object for each request."""
        batch = msgspec.structs.asdict(decode(self.frame(), type=BatchTokenIDOutSlim))
        columns = {
            name: value for name, value in batch.items() if value and isinstance(value, list)
        }
        return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]

    def rows_until_end(self, rid):
        rows = []
        while not rows or not rows[-1]["finished_reasons"]:
            rows += [row for row in self.rows() if row["rids"] == rid]
        return rows


@contextlib.contextmanager
def socket_folder():
    """One under `tmp_path` could be too long for a socket's name."""
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:
        yield Path(folder)


def smg_worker_url(folder):
    """A URL in `folder` whose handshake port, which `smg` derives from it, is free."""
    for number in range(100):
        url = f"ipc://{folder}/e{number}"
        port = int(handshake_address(f"smg+{url}").rpartition(":")[2])
        if is_free(port):
            return url
    raise AssertionError("no handshake port is free")


def smg(worker_url, model_folder, *more):
    options = ("--backend", "tokenspeed", "--worker-urls", worker_url, "--model-path", model_folder)
    return run_smg(*options, *more)


@contextlib.contextmanager
def run_smg(*options):
    """Yields the stock gateway once its workers have joined it."""
    port, metrics_port = free_ports(2)
    command = [
        *(Path(sys.executable).with_name("smg"), "launch", *options),
        *("--host", "127.0.0.1", "--port", port),
        # An engine that misses its first check would wait a minute for the next.
        *("--health-check-interval-secs", 1, "--worker-startup-check-interval", 1),
        *("--prometheus-host", "127.0.0.1", "--prometheus-port", metrics_port),
    ]
    with tempfile.NamedTemporaryFile(prefix="smg-", suffix=".log") as log:
        process = subprocess.Popen(
            list(map(str, command)),
            env=os.environ | {"HF_HUB_OFFLINE": "1"},
            stdout=log,
            stderr=subprocess.STDOUT,
        )
        gateway = Server(process, Path(log.name))
        gateway.url = f"http://127.0.0.1:{port}"

        def ready():
            assert process.poll() is None, "smg ended"
            with contextlib.suppress(OSError):
                return gateway.request("/readiness")[0] == 200

        try:
            wait_until(ready, START_SECONDS)
            yield gateway
        finally:
            process.kill()
            process.wait()
            print(gateway.output)  # pytest shows this if the test has failed
