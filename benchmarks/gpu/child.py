"""Calls a function of a `Report` in a process of its own, so that its CUDA faults end there."""

import faulthandler
import os
import pkgutil
import signal
import subprocess
import sys
import traceback
from pathlib import Path
from typing import Any

from benchmarks.gpu.report import Report

ROOT = Path(__file__).parents[2]
SHOW_STACKS = signal.SIGUSR1


def start(
    function: str, report: Report, *arguments: str, scratch: Path | None = None, **options: Any
) -> subprocess.Popen[bytes]:
    """The process does its imports at once, and makes the call when its input ends."""
    paths = filter(None, [str(ROOT), os.environ.get("PYTHONPATH")])
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(paths), "PYTHONUNBUFFERED": "1"}
    if report.emulated:
        environment["TRITON_INTERPRET"] = "1"
    if scratch:
        environment["TMPDIR"] = str(scratch)
    mode = "emulated" if report.emulated else "real"
    command = [sys.executable, "-m", __name__, function, str(report.path), mode, *arguments]
    return subprocess.Popen(command, cwd=ROOT, env=environment, stdin=subprocess.PIPE, **options)


def release(process: subprocess.Popen[bytes]) -> None:
    """Lets a started process make its call."""
    assert process.stdin
    try:
        os.write(process.stdin.fileno(), b"go")
    except BrokenPipeError:
        pass  # Its imports failed, as its status will show.
    finally:
        process.stdin.close()


def _call(name: str, path: str, mode: str, *arguments: str) -> None:
    faulthandler.enable()
    faulthandler.register(SHOW_STACKS)
    report = Report(Path(path), emulated=mode == "emulated")
    function = pkgutil.resolve_name(name)
    if not sys.stdin.read():
        return  # The process that started this one is gone.
    if report.emulated:
        import pytest

        from tests.support.emulated_gpu import emulate

        emulate(pytest.MonkeyPatch())
    function(report, *arguments)


if __name__ == "__main__":
    status = 0
    try:
        _call(*sys.argv[1:])
    except BaseException:
        traceback.print_exc()
        status = 1
    # An orderly exit takes seconds with CUDA, and may wait for ever on a thread or on NCCL.
    os._exit(status)
