"""Ends a private cluster's processes and removes its folder, even after the router's `kill -9`.

Left alone, Ray's agents outlive their cluster by a long time. This file also runs as a script,
which waits for its standard input to close: the kernel does that however the router ends.
"""

import contextlib
import os
import select
import shutil
import subprocess
import sys
import time
from collections.abc import Collection

import psutil

EXIT_SECONDS = 5.0
FIRST_PAUSE_SECONDS, LONGEST_PAUSE_SECONDS = 0.1, 5.0  # New processes are rare after the start.


def start_janitor(folder: str) -> subprocess.Popen[bytes]:
    """Starts the janitor. Leaving the returned context starts the clean-up, and waits for it."""
    return subprocess.Popen(
        [sys.executable, "-P", __file__, str(os.getpid()), folder],
        stdin=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
        start_new_session=True,  # Ctrl-C must not reach it.
    )


def is_alive(process: psutil.Process) -> bool:
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def end_processes(processes: Collection[psutil.Process]) -> None:
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.kill()
    deadline = time.monotonic() + EXIT_SECONDS
    while any(map(is_alive, processes)) and time.monotonic() < deadline:
        time.sleep(0.01)


def _watch(router_pid: int, folder: str) -> None:
    # An orphan cannot be traced to the router, so its family is noted while it lives.
    family: set[psutil.Process] = set()
    pause = FIRST_PAUSE_SECONDS
    with contextlib.suppress(psutil.NoSuchProcess):
        router = psutil.Process(router_pid)
        while not select.select([sys.stdin], [], [], pause)[0]:
            family = {*filter(is_alive, family), *router.children(recursive=True)}
            pause = min(LONGEST_PAUSE_SECONDS, pause * 1.05)
    end_processes(family - {psutil.Process()})
    shutil.rmtree(folder, ignore_errors=True)


if __name__ == "__main__":
    _watch(int(sys.argv[1]), sys.argv[2])
