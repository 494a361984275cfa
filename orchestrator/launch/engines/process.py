"""Runs an engine's server as a child, watches it, and leaves nothing of it behind."""

import contextlib
import http.client
import os
import shutil
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import Future
from dataclasses import dataclass
from pathlib import Path

import psutil
from yarl import URL

from orchestrator.launch.engines.contract import EngineLauncher, EngineStart, Node
from orchestrator.launch.engines.environment import engine_environment
from orchestrator.launch.engines.output import EngineOutput
from orchestrator.launch.engines.ports import reserve_ports
from orchestrator.launch.ray.janitor import private_folder, session_janitor
from orchestrator.router.fleet import FROZEN_SECONDS

STARTING_SECONDS, CHECK_SECONDS = 0.25, 2.0  # Its health is asked this often, before and after.
OUTPUT_SECONDS = 2.0  # The last of its output gets this long to arrive.
HAS_MODULE = "import importlib.util, sys; sys.exit(not importlib.util.find_spec(sys.argv[1]))"


@dataclass(frozen=True)
class RunningEngine:
    url: str
    host: str
    pid: int


class EngineProcess:
    """One start of an engine on this node. `up` is set once a group's first node is healthy."""

    def __init__(self, launcher: EngineLauncher, start: EngineStart, host: str) -> None:
        self._launcher, self._start = launcher, start
        self._held = contextlib.ExitStack()
        ports = reserve_ports(host, launcher.port_count(start), self._held)
        folder = Path(self._held.enter_context(private_folder()))
        template = folder / "chat_template.jinja" if start.chat_template else None
        if template:
            template.write_text(start.chat_template or "")
        self.node = Node(host, ports, folder, template)
        self.up: Future[RunningEngine] = Future()
        self._unhealthy: str | None = None

    def run(self, leader: Node) -> str:
        """Runs the engine until it fails. Returns the rest of a sentence that says how."""
        with self._held:
            if not (python := self._interpreter()):
                return (
                    f"is not installed for {self._start.python or sys.executable} on "
                    f"{self.node.host}. Install it there, or name its interpreter with "
                    "--engine-python."
                )
            output, process = EngineOutput(), self._spawn(python, leader)
            reader = threading.Thread(target=output.follow, args=(process.stdout,), daemon=True)
            with session_janitor(process.pid, str(self.node.folder)):
                reader.start()
                if self._start.node_rank == 0:
                    threading.Thread(target=self._ask_health, args=(process,), daemon=True).start()
                problem = self._watch(process)
            reader.join(OUTPUT_SECONDS)
            code = process.wait()
            if problem:
                return problem
            ending = signal.strsignal(-code) if code < 0 else f"Exit status {code}"
            if self.up.done():  # An error in its log may then be some old request's.
                return f"has ended. {ending}."
            return f"could not start. {(output.reason or ending or '').rstrip('.')}."

    def _interpreter(self) -> Path | None:
        """Returns the interpreter, if it has the engine. Its links stay, as a venv's is one."""
        name = self._start.python or sys.executable
        if "/" in name:
            name = str(Path(self._start.directory or "", Path(name).expanduser()).absolute())
        if not (found := shutil.which(name)):
            return None
        asked = subprocess.run(
            [found, "-c", HAS_MODULE, self._launcher.module], cwd=self.node.folder
        )
        return None if asked.returncode else Path(found)

    def _spawn(self, python: Path, leader: Node) -> subprocess.Popen[str]:
        command = self._launcher.command(self._start, self.node, leader)
        return subprocess.Popen(
            [python, *command.arguments],
            env=engine_environment(self._start, self.node, command, python),
            cwd=self._start.directory,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            errors="replace",
            start_new_session=True,  # By its session, the janitor finds even its orphans.
        )

    def _watch(self, process: subprocess.Popen[str]) -> str | None:
        """Returns None once the server has ended, or else why it must be ended."""
        server, running_at = psutil.Process(process.pid), time.monotonic()
        while not self._unhealthy:
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(CHECK_SECONDS)
                return None
            with contextlib.suppress(psutil.NoSuchProcess, ProcessLookupError):
                family = [server, *server.children(recursive=True)]
                if all(each.status() != psutil.STATUS_STOPPED for each in family):
                    running_at = time.monotonic()
                elif time.monotonic() - running_at > FROZEN_SECONDS:
                    return f"is frozen. A process has been stopped for {FROZEN_SECONDS:g} s."
                if self._start.device == "cpu":
                    self._keep_on_own_cores(family)
        return self._unhealthy

    def _keep_on_own_cores(self, family: list[psutil.Process]) -> None:
        """Undoes the engine's own choice. vLLM's connector puts every group on the last core."""
        cores = {core for shard in self._start.shards for core in shard.cores}
        for thread in (thread for process in family for thread in process.threads()):
            if not os.sched_getaffinity(thread.id) <= cores:
                os.sched_setaffinity(thread.id, cores or os.sched_getaffinity(0))

    def _ask_health(self, process: subprocess.Popen[str]) -> None:
        host, port = self.node.host, self.node.ports[0]
        limit, healthy_at = self._launcher.longest_step_seconds, time.monotonic()
        while process.returncode is None and not self._unhealthy:
            try:
                is_healthy = self._is_healthy(http.client.HTTPConnection(host, port, timeout=limit))
            except TimeoutError:
                if self.up.done():
                    self._unhealthy = f"is frozen. It has not answered for {limit:g} s."
                continue
            if is_healthy:
                healthy_at = time.monotonic()
                if not self.up.done():
                    url = URL.build(scheme="http", host=host, port=port)
                    self.up.set_result(RunningEngine(str(url), host, process.pid))
            elif self.up.done() and time.monotonic() - healthy_at > FROZEN_SECONDS:
                self._unhealthy = f"has failed its health check for {FROZEN_SECONDS:g} s."
            time.sleep(CHECK_SECONDS if self.up.done() else STARTING_SECONDS)

    def _is_healthy(self, connection: http.client.HTTPConnection) -> bool:
        """Raises `TimeoutError` if the engine gives no answer."""
        headers = {"Authorization": f"Bearer {self._start.key}"}
        try:
            with contextlib.closing(connection):
                connection.request("GET", self._launcher.health_path, headers=headers)
                return connection.getresponse().status == 200
        except TimeoutError:
            raise
        except (OSError, http.client.HTTPException):
            return False
