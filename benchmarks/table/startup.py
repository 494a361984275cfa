"""How long the commands take to start, and what a deployment costs while it does nothing."""

import statistics
import subprocess
import sys
import time
from collections.abc import Iterator

from benchmarks.table.bench import LLAMA, Bench, cpu_seconds
from benchmarks.table.limits import Model
from benchmarks.table.rows import Figure, Row, combine, in_turns
from tests.support.server import Server

STARTS = 3  # so that the median is of a warm one, even if the first compiles the kernels
SETTLE_SECONDS, IDLE_SECONDS = 2, 8
LIMIT = "the most allowed"


def rows(bench: Bench) -> Iterator[Row]:
    (helped,) = in_turns([lambda: command_seconds("--help")], 5)
    yield Row("`twinpool --help`", "s", helped, LIMIT, 0.4, target=1)
    starts: list[Figure] = []
    for number in range(STARTS):
        with bench.ours() as server:
            starts.append(server.start_seconds)
            if number == STARTS - 1:
                idle, memory = server.measure(_idle_percent), server.measure(_gibibytes)
    start, name = (
        combine(lambda *each: statistics.median(each), *starts),
        "Warm start to first token",
    )
    yield Row(name, "s", start, LIMIT, 10, target=1)
    with bench.peer(LLAMA) as peer:
        yield Row(name, "s", start, LLAMA, peer.start_seconds)
    yield Row("CPU of an idle deployment", "% of core", idle, LIMIT, 5, target=1)
    weights = 2 * Model(bench.model).config.weight_bytes / 2**30
    yield Row("Memory (PSS) with empty pools", "GiB", memory, "two ranks' weights", weights)


def command_seconds(*arguments: object) -> float:
    started = time.perf_counter()
    command = [sys.executable, "-m", "orchestrator", *map(str, arguments)]
    ended = subprocess.run(command, capture_output=True, text=True)
    if ended.returncode:
        raise ChildProcessError(ended.stderr)
    return time.perf_counter() - started


def _idle_percent(server: Server) -> float:
    time.sleep(SETTLE_SECONDS)
    family = [process.pid for process in server.family()]
    before = sum(map(cpu_seconds, family))
    time.sleep(IDLE_SECONDS)
    return 100 * (sum(map(cpu_seconds, family)) - before) / IDLE_SECONDS


def _gibibytes(server: Server) -> float:
    return sum(process.memory_full_info().pss for process in server.family()) / 2**30
