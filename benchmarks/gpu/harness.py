"""Runs stages in process groups of their own, and keeps what they wrote however they end."""

import json
import os
import signal
import subprocess
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TextIO

import psutil

from benchmarks.gpu import child
from benchmarks.gpu.report import Report
from benchmarks.gpu.stages import Stage

POLL_SECONDS = 0.05
EMULATED_PATIENCE = 4  # This multiplies deadlines on the emulator, where no card is kept waiting.
STACK_SECONDS = 0.3  # A late stage gets this long to show where it was.
EXIT_SECONDS = 15  # Killed processes get this long to give the card's memory back.


@dataclass(frozen=True)
class Outcome:
    name: str
    status: str  # passed, failed, crashed or timed out
    seconds: float
    rows: list[dict[str, Any]]
    details: dict[str, Any]
    last_line: str  # The last line of a stage's output usually says why it crashed.


def run(waves: list[list[Stage]], emulated: bool, log: TextIO) -> Iterator[Outcome]:
    """All the processes start at once, so that the card waits for imports only once."""
    with ExitStack() as stack:
        processes = {}
        for stage in (stage for wave in waves for stage in wave):
            folder = stack.enter_context(tempfile.TemporaryDirectory(ignore_cleanup_errors=True))
            processes[stage] = _StageProcess(stage, Path(folder), emulated, log)
            stack.callback(processes[stage].kill)
        for wave in waves:
            running = [processes[stage] for stage in wave]
            for process in running:
                process.begin()
            while running:
                time.sleep(POLL_SECONDS)
                for process in list(running):
                    if outcome := process.poll():
                        running.remove(process)
                        yield outcome


class _StageProcess:
    def __init__(self, stage: Stage, folder: Path, emulated: bool, log: TextIO) -> None:
        self._stage = stage
        self._report = Report(folder / "report.jsonl", emulated)
        self._report.path.touch()
        self._process = child.start(
            stage.function,
            self._report,
            scratch=folder,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )
        self._began = time.monotonic()
        self._last_line = ""
        self._copier = threading.Thread(target=self._copy_output, args=(log,), daemon=True)
        self._copier.start()

    def begin(self) -> None:
        self._began = time.monotonic()
        child.release(self._process)

    def poll(self) -> Outcome | None:
        seconds, code = time.monotonic() - self._began, self._process.poll()
        if code is None:
            if seconds < self._stage.seconds * (EMULATED_PATIENCE if self._report.emulated else 1):
                return None
            os.killpg(self._process.pid, child.SHOW_STACKS)
            time.sleep(STACK_SECONDS)
        self.kill()
        # What follows the last newline is a record that the kill cut short.
        records = [json.loads(line) for line in self._report.path.read_text().split("\n")[:-1]]
        rows = [each for each in records if each["kind"] != "detail"]
        details = {each["name"]: each["value"] for each in records if each["kind"] == "detail"}
        wrong = any(row["kind"] == "verdict" and not row["met"] for row in rows)
        status = {None: "timed out", 0: "failed" if wrong else "passed"}.get(code, "crashed")
        return Outcome(self._stage.name, status, round(seconds, 1), rows, details, self._last_line)

    def kill(self) -> None:
        """Ends all that the stage started, and waits, since the next may need their memory."""
        deadline = time.monotonic() + EXIT_SECONDS
        while (alive := self._alive()) and time.monotonic() < deadline:
            for pid in alive:
                with suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGKILL)
            time.sleep(POLL_SECONDS)
        self._process.poll()
        self._copier.join(1)

    def _alive(self) -> list[int]:
        """A rank has a process group of its own, but it keeps the stage as its leader."""
        found = []
        for process in psutil.process_iter():
            with suppress(psutil.Error, OSError):
                if process.status() == psutil.STATUS_ZOMBIE and process.num_threads() == 1:
                    continue
                if os.getsid(process.pid) == self._process.pid:
                    found += [process.pid, *(each.pid for each in process.children(True))]
        return found

    def _copy_output(self, log: TextIO) -> None:
        assert self._process.stdout
        for raw in self._process.stdout:
            if line := raw.decode(errors="replace").rstrip():
                self._last_line = line
                log.write(f"{time.strftime('%M:%S')} [{self._stage.name}] {line}\n")
