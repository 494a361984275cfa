"""Ends a private cluster's or an engine's processes and removes their folder, even after `kill -9`.

Left alone, Ray's agents outlive their cluster by a long time, and an engine's workers their server.
This file also runs as a script, which waits for its standard input to close: the kernel does that
however the process that started it ends.
"""

import contextlib
import os
import select
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Collection, Iterator

import psutil

EXIT_SECONDS = 5.0
FIRST_PAUSE_SECONDS, LONGEST_PAUSE_SECONDS = 0.1, 5.0  # New processes are rare after the start.
TRACKER_CODE = "from multiprocessing.resource_tracker import"
LONGEST_TEMP_ROOT = 24  # The paths of sockets below it must fit in 107 bytes.


def private_folder() -> tempfile.TemporaryDirectory[str]:
    root = tempfile.gettempdir()
    root = root if len(root) <= LONGEST_TEMP_ROOT else "/tmp"
    return tempfile.TemporaryDirectory(prefix="twinpool-", dir=root)


def start_janitor(folder: str) -> subprocess.Popen[bytes]:
    """Starts the janitor. Leaving the returned context starts the clean-up, and waits for it."""
    return _start("family", os.getpid(), folder)


@contextlib.contextmanager
def session_janitor(session: int, folder: str) -> Iterator[None]:
    """Ends every process of a session once this context ends, or this process does."""
    with _start("session", session, folder) as janitor:
        try:
            yield
        finally:
            janitor.communicate()  # It is no child of ours, but its output closes when it is done.


def _start(scope: str, pid: int, folder: str) -> subprocess.Popen[bytes]:
    return subprocess.Popen(
        [sys.executable, "-P", __file__, scope, str(pid), folder],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        start_new_session=True,  # Ctrl-C must not reach it.
    )


def is_alive(process: psutil.Process) -> bool:
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def end_processes(processes: Collection[psutil.Process]) -> None:
    """Kills them. Python's resource trackers get time to free the others' shared memory first."""
    for victims in ([each for each in processes if not _is_tracker(each)], processes):
        for process in victims:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
        deadline = time.monotonic() + EXIT_SECONDS
        while any(map(is_alive, processes)) and time.monotonic() < deadline:
            time.sleep(0.01)


def _is_tracker(process: psutil.Process) -> bool:
    try:
        return any(word.startswith(TRACKER_CODE) for word in process.cmdline())
    except psutil.Error:
        return False


def _in_session(session: int) -> set[psutil.Process]:
    """Returns a session's processes, and their children that have left it."""
    found: set[psutil.Process] = set()
    for process in psutil.process_iter():
        with contextlib.suppress(ProcessLookupError, psutil.NoSuchProcess):
            if os.getsid(process.pid) == session and is_alive(process):
                found |= {process, *process.children(recursive=True)}
    return found


def _watch_session(session: int) -> None:
    if os.fork():  # Ray kills the children of an actor that it stops.
        os._exit(0)
    sys.stdin.read()
    while processes := _in_session(session):  # One may have forked since it was listed.
        end_processes(processes)


def _watch_family(router_pid: int) -> None:
    # An orphan cannot be traced to the router, so its family is noted while it lives.
    family: set[psutil.Process] = set()
    pause = FIRST_PAUSE_SECONDS
    with contextlib.suppress(psutil.NoSuchProcess):
        router = psutil.Process(router_pid)
        while not select.select([sys.stdin], [], [], pause)[0]:
            family = {*filter(is_alive, family), *router.children(recursive=True)}
            pause = min(LONGEST_PAUSE_SECONDS, pause * 1.05)
    end_processes(family - {psutil.Process()})


if __name__ == "__main__":
    scope, pid, folder = sys.argv[1:]
    {"family": _watch_family, "session": _watch_session}[scope](int(pid))
    shutil.rmtree(folder, ignore_errors=True)
