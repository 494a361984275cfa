"""Checks `twinpool plan` against a live server on this machine, then overloads that server.

python -m benchmarks.capacity
"""

import contextlib
import io
import json
import random
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from tests.support.server import Server, serve
from tests.support.tiny_models import REAL_MODEL

TARGETS = ["--ttft-target", "2", "--gap-target", "0.06"]
# The ranges of prompt and output tokens.
WORKLOADS = {
    "chat": ((64, 192), (64, 128)),
    "summaries": ((256, 512), (24, 48)),
    "writing": ((16, 48), (128, 192)),
}
REQUESTS = 80
TOLERANCE = 0.15
OVERLOAD, OVERLOAD_SECONDS = 3, 30


def twinpool(*words: object) -> dict[str, Any]:
    command = [sys.executable, "-m", "orchestrator", *map(str, words), *TARGETS, "--json"]
    return dict(json.loads(subprocess.run(command, capture_output=True, check=True).stdout))


def write_trace(folder: Path, name: str, requests: int) -> Path:
    rng, now, lines = random.Random(name), 0.0, []
    for _ in range(requests):
        prompt, output = (rng.randint(*bounds) for bounds in WORKLOADS[name])
        lines.append({"timestamp": round(now), "input_length": prompt, "output_length": output})
        now += rng.expovariate(1 / 1000)
    path = folder / f"{name}-{requests}.jsonl"
    path.write_text("\n".join(map(json.dumps, lines)))
    return path


def share_in_time(server: Server, trace: Path, rate: float) -> float:
    report = twinpool("bench", server.url, "--trace", trace, "--rate", rate)
    return float(report["met_targets"] / report["requests"])


def measure(folder: Path) -> Iterator[str]:
    yield "| Workload | Predicted goodput | In time at 15% less | In time at 15% more |"
    yield "|---|--:|--:|--:|"
    capacity, peak, profile = {}, {}, folder / "profile.json"
    with serve(REAL_MODEL, *TARGETS) as server:
        twinpool("bench", server.url, "--requests", 24, "--concurrency", 12)
        profile.write_text(json.dumps(server.get("/profile")))
        for name in WORKLOADS:
            trace = write_trace(folder, name, REQUESTS)
            plan = twinpool(
                "plan", REAL_MODEL, "--trace", trace, "--workers", 2, "--profile", profile
            )
            capacity[name] = predicted = plan["goodput"]["auto"]
            rates = [predicted * (1 - TOLERANCE), predicted * (1 + TOLERANCE)]
            low, high = (share_in_time(server, trace, rate) for rate in rates)
            peak[name] = max(low * rates[0], high * rates[1])
            yield f"| {name} | {predicted:.2f} | {low:.0%} | {high:.0%} |"
        rate = OVERLOAD * capacity["chat"]
        flood = write_trace(folder, "chat", round(rate * OVERLOAD_SECONDS))
        refusing = share_in_time(server, flood, rate) * rate
    with serve(REAL_MODEL) as server:
        deferring = share_in_time(server, flood, rate) * rate
    yield f"\nChat requests a second served in time: at best {peak['chat']:.2f} in the runs above."
    yield f"Offered {rate:.2f}: {refusing:.2f} with the targets set, {deferring:.2f} by default."


def main() -> None:
    out = sys.stdout
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()):
        for line in measure(Path(folder)):
            print(line, file=out, flush=True)


if __name__ == "__main__":
    main()
