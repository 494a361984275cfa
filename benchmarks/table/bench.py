"""Starts and stops the servers that are measured: Twinpool, and the peers that the user names."""

import contextlib
import os
import signal
import subprocess
import tempfile
import time
import tomllib
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import psutil

from benchmarks.table.load import first_token_seconds
from benchmarks.table.rows import Figure, failure, in_turns
from orchestrator.launch.ray.janitor import end_processes
from tests.support.ports import free_ports
from tests.support.server import START_SECONDS, Server, serve, wait_until

LLAMA, LLAMA_LOOKUP, LLAMA_Q8 = "llama.cpp", "llama.cpp lookup", "llama.cpp q8_0"
LLAMA_LARGER, VLLM = "llama.cpp 360M", "vLLM"
PEERS = (LLAMA, LLAMA_LOOKUP, LLAMA_Q8, LLAMA_LARGER, VLLM)
STOP_SECONDS = 10


@dataclass(frozen=True)
class Subject:
    """A running server, or the reason why there is none, which then stands for all its figures."""

    server: Server | str
    start_seconds: Figure  # from its launch to a first token

    def measure(self, workload: Callable[..., float], *arguments: Any, rounds: int = 1) -> Figure:
        return in_turns([self.turn(workload, *arguments)], rounds)[0]

    def turn(self, workload: Callable[..., float], *arguments: Any) -> Callable[[], Figure]:
        if isinstance(reason := self.server, str):
            return lambda: reason
        return partial(workload, self.server, *arguments)


@dataclass(frozen=True)
class Bench:
    model: str
    peers: dict[str, str] = field(default_factory=dict)  # the command of each

    def ours(self, *options: object, model: str | None = None) -> AbstractContextManager[Subject]:
        return _subject(serve(model or self.model, *options))

    def peer(self, name: str) -> AbstractContextManager[Subject]:
        if name not in self.peers:
            return contextlib.nullcontext(Subject("not in --peers", "not in --peers"))
        return _subject(_run_peer(self.peers[name]))


def read_peers(path: Path) -> dict[str, str]:
    peers = tomllib.loads(path.read_text())
    for name, command in peers.items():
        if name not in PEERS:
            raise ValueError(f"{name!r} is not one of {', '.join(map(repr, PEERS))}")
        if not isinstance(command, str) or "$PORT" not in command:
            raise ValueError(f"{name!r} must be a command that listens on $PORT")
    return peers


def cpu_seconds(pid: int) -> float:
    """From the clock that Linux keeps for each process, since psutil counts in steps of 10 ms."""
    return time.clock_gettime(~pid << 3 | 2)


@contextlib.contextmanager
def _subject(starting: AbstractContextManager[Server]) -> Iterator[Subject]:
    with contextlib.ExitStack() as stack:
        try:
            launched = time.perf_counter()
            server = stack.enter_context(starting)
            first_token_seconds(server, 16)
            subject = Subject(server, time.perf_counter() - launched)
        except Exception as error:
            reason = failure(error)
            subject = Subject(reason, reason)
        yield subject


@contextlib.contextmanager
def _run_peer(command: str) -> Iterator[Server]:
    (port,) = free_ports(1)
    with tempfile.NamedTemporaryFile(prefix="peer-", suffix=".log") as log:
        process = subprocess.Popen(
            command,
            shell=True,
            env=os.environ | {"PORT": str(port)},
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=subprocess.STDOUT,
            process_group=0,
        )
        server = Server(process, Path(log.name))
        server.url = f"http://127.0.0.1:{port}"
        try:
            wait_until(lambda: _is_healthy(server), START_SECONDS, lambda: server.output)
            yield server
        finally:
            _stop(server)


def _is_healthy(server: Server) -> bool:
    if server.process.poll() is not None:
        raise ChildProcessError(f"the peer ended: {server.output}")
    with contextlib.suppress(OSError):
        return server.request("/health")[0] == 200
    return False


def _stop(server: Server) -> None:
    if server.process.poll() is None:
        family = server.family()
        os.killpg(server.process.pid, signal.SIGTERM)
        psutil.wait_procs(family, STOP_SECONDS)
        end_processes(family)
    server.process.wait()
