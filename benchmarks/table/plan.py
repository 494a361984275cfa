"""`twinpool plan`, beside the time that its trace would take to play once on real workers."""

import json
import tempfile
from collections.abc import Iterator
from pathlib import Path

from benchmarks.planning import LLAMA_8B, shifting_trace
from benchmarks.table.rows import Row, attempt, growth
from benchmarks.table.startup import command_seconds
from orchestrator.tools.workloads import Item

WORKERS, REQUESTS = 4, 200


def rows(_: object) -> Iterator[Row]:
    costs = []
    for requests in (REQUESTS, 10 * REQUESTS):
        trace = shifting_trace(requests)
        costs.append(attempt(_plan_seconds, trace))
        name = f"`plan` for {requests:,} requests on {WORKERS} H100s"
        yield Row(name, "s", costs[-1], "playing the trace once", trace[-1].arrival)
    yield growth(f"`plan`, from {REQUESTS} to {10 * REQUESTS:,} requests", *costs, 10)


def _plan_seconds(trace: list[Item]) -> float:
    records = [
        {"timestamp": round(1000 * arrival), "input_length": prompt, "output_length": output}
        for arrival, prompt, output, *_ in trace
    ]
    with tempfile.TemporaryDirectory() as folder:
        config, file = Path(folder) / "config.json", Path(folder) / "trace.json"
        config.write_text(json.dumps(LLAMA_8B))
        file.write_text(json.dumps(records))
        options = "--trace", file, "--workers", WORKERS, "--requests", len(trace)
        return command_seconds("plan", config, *options)
