"""Loads a live server on this machine up to its capacity, and past it.

    python -m benchmarks.capacity planner
    python -m benchmarks.capacity overload [--capacity R] [--ttft SHORT LONG] [--gap S]

`planner` checks what `twinpool plan` predicts. `overload` offers a server with default options
three times its capacity, and sets the rate of requests that it serves in time against its peak.
"""

import argparse
import asyncio
import contextlib
import io
import itertools
import json
import math
import random
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import aiohttp

from benchmarks.table.load import SAMPLED
from orchestrator.tools.bench.client import Answer, Client, api_base
from orchestrator.tools.workloads import Item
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

# For `overload`: one request in four is a document with a short answer, and the rest are chat.
DOCUMENT = (768, 1280), (32, 64)
SHORT_PROMPT, LONG_PROMPT = 128, 1024  # the lengths that the two TTFT targets are for
NEAR_PEAK, OVERLOAD = (1.0, 1.3), 3.0  # times the capacity
LOAD_SECONDS = 30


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


def check_planner(folder: Path) -> Iterator[str]:
    yield "| Workload | Predicted goodput | In time at 15% less | In time at 15% more |"
    yield "|---|--:|--:|--:|"
    profile = folder / "profile.json"
    with serve(REAL_MODEL, *TARGETS) as server:
        twinpool("bench", server.url, "--requests", 24, "--concurrency", 12)
        profile.write_text(json.dumps(server.get("/profile")))
        for name in WORKLOADS:
            trace = write_trace(folder, name, REQUESTS)
            plan = twinpool(
                "plan", REAL_MODEL, "--trace", trace, "--workers", 2, "--profile", profile
            )
            predicted = plan["goodput"]["auto"]
            rates = [predicted * (1 - TOLERANCE), predicted * (1 + TOLERANCE)]
            low, high = (share_in_time(server, trace, rate) for rate in rates)
            yield f"| {name} | {predicted:.2f} | {low:.0%} | {high:.0%} |"


def mixed_load(rate: float) -> list[Item]:
    """Pauses are the quantiles of a Poisson process, so that even a short run has its true rate."""
    rng, count = random.Random(1), round(rate * LOAD_SECONDS)
    shapes = [WORKLOADS["chat"] if number % 4 else DOCUMENT for number in range(count)]
    pauses = [-math.log((number + 0.5) / count) / rate for number in range(count)]
    rng.shuffle(shapes)
    rng.shuffle(pauses)
    return [
        Item(arrival, rng.randint(*prompts), rng.randint(*outputs))
        for arrival, (prompts, outputs) in zip(itertools.accumulate(pauses), shapes, strict=True)
    ]


def ttft_target(tokens: int, short: float, long: float) -> float:
    return short + (long - short) * max(0, tokens - SHORT_PROMPT) / (LONG_PROMPT - SHORT_PROMPT)


def is_in_time(answer: Answer, ttft: list[float], gap: float) -> bool:
    gaps = sorted(end - start for start, end in itertools.pairwise(answer.times)) or [0.0]
    is_smooth = gaps[math.ceil(0.95 * len(gaps)) - 1] <= gap
    return is_smooth and answer.times[0] <= ttft_target(answer.input_tokens, *ttft)


async def count_in_time(server: Server, items: list[Item], ttft: list[float], gap: float) -> int:
    """Late requests stay, until none that is left could be in time. A refusal is an error."""
    end = max(i.arrival + ttft_target(i.input_tokens, *ttft) + i.output_tokens * gap for i in items)
    async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as session:
        client = Client(session=session, base=api_base(server.url), chat=False, ignore_eos=True)
        model = await client.first_model()
        await client.ask(model, Item(0, SHORT_PROMPT, 8))

        async def ask(item: Item) -> Answer:
            await asyncio.sleep(item.arrival)
            return await client.ask(model, item, **SAMPLED)

        tasks = [asyncio.create_task(ask(item)) for item in items]
        answered, late = await asyncio.wait(tasks, timeout=end)
        for task in late:
            task.cancel()
        await asyncio.gather(*late, return_exceptions=True)
    return sum(is_in_time(task.result(), ttft, gap) for task in answered)


def check_overload(capacity: float, ttft: list[float], gap: float) -> Iterator[str]:
    yield "| Offered, requests a second | In time | Requests a second in time |"
    yield "|--:|--:|--:|"
    served = []
    with serve(REAL_MODEL) as server:
        for rate in (capacity * times for times in (*NEAR_PEAK, OVERLOAD)):
            items = mixed_load(rate)
            count = asyncio.run(count_in_time(server, items, ttft, gap))
            served.append(rate * count / len(items))
            yield f"| {rate:.2f} | {count} of {len(items)} | {served[-1]:.2f} |"
    yield f"\nAt {OVERLOAD:g} times capacity: {served[-1] / max(served[:-1]):.0%} of the peak."


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("check", choices=["planner", "overload"])
    # The defaults are for two Zen 3 cores. The targets are five times llama.cpp's idle figures.
    parser.add_argument("--capacity", type=float, default=1.74, help="requests a second")
    parser.add_argument("--ttft", type=float, nargs=2, default=[1.278, 11.7], help="seconds")
    parser.add_argument("--gap", type=float, default=0.0675, help="seconds, at the 95th percentile")
    args, out = parser.parse_args(), sys.stdout
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()):
        if args.check == "planner":
            lines = check_planner(Path(folder))
        else:
            lines = check_overload(args.capacity, args.ttft, args.gap)
        for line in lines:
            print(line, file=out, flush=True)


if __name__ == "__main__":
    main()
