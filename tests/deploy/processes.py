"""Servers that a test starts on loopback, and ends with all their children."""

import contextlib
import subprocess
from pathlib import Path

import psutil

from orchestrator.launch.ray.janitor import end_processes

ROOT = Path(__file__).parents[2]


@contextlib.contextmanager
def running(command, log, **options):
    with log.open("w") as output:
        process = subprocess.Popen(
            list(map(str, command)),
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=subprocess.STDOUT,
            **options,
        )
    process.family = set()  # a test that lets it end by itself notes its children here first
    try:
        yield process
    finally:
        if process.poll() is None:
            note_family(process)
        end_processes(process.family)
        process.wait()


def note_family(process):
    parent = psutil.Process(process.pid)
    process.family |= {parent, *parent.children(recursive=True)}
