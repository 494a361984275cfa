"""Kills, freezes and drains real workers under load, and checks every token of every answer.

python -m benchmarks.chaos [SECONDS]

The model is a tiny random one, so that far more requests meet each fault than a real one allows.
"""

import contextlib
import io
import os
import random
import signal
import sys
import tempfile
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import psutil

from tests.support.server import Server, serve, wait_until
from tests.support.streams import Stream
from tests.support.tiny_models import VOCAB_SIZE, make_tiny_model

CLIENTS = 8
OPTIONS = ("--prefill", 1, "--decode", 2, "--kv-cache-tokens", 2048, "--transport", "tcp")

Case = tuple[dict[str, Any], list[list[int]]]


def make_case(server: Server, rng: random.Random) -> Case:
    params = {
        "max_new_tokens": rng.choice([1, 2, 50, 300, 600]),
        "sampling_seed": rng.randrange(1000),
        "n": rng.choice([1, 1, 3]),
        "stream_interval": 10,
        **rng.choice([{"ignore_eos": True}, {"repetition_penalty": 1.2}, {"regex": "[a-z]{400}"}]),
    }
    prompt = rng.choices(range(3, VOCAB_SIZE), k=rng.randrange(1, 700))
    body = {"input_ids": prompt, "sampling_params": params}
    return body, Stream(server.url, body).join().ids


def load(server: Server, cases: list[Case], seed: int, end: float) -> Counter[str]:
    rng, seen = random.Random(seed), Counter[str]()
    while time.monotonic() < end:
        body, expected = rng.choice(cases)
        stream = Stream(server.url, body)
        if rng.random() < 0.2:
            time.sleep(rng.expovariate(20))
            stream.hang_up()
            seen["requests abandoned by their client"] += 1
            continue
        try:
            stream.join()
        except AssertionError as error:
            seen[f"FAILED: {error}"] += 1
            continue
        seen["requests completed" if stream.ids == expected else "FAILED: wrong tokens"] += 1
        seen["of which recovered"] += any(route["attempts"] > 1 for route in stream.routes)
        time.sleep(rng.expovariate(5))
    return seen


def strike(server: Server, rng: random.Random) -> str:
    worker = rng.choice(wait_until(lambda: [w for w in server.workers() if w["state"] == "ready"]))
    fault = rng.choice(["kill -9", "SIGSTOP", "drain"])
    if fault == "kill -9":
        os.kill(worker["pid"], signal.SIGKILL)
    elif fault == "SIGSTOP":
        os.kill(worker["pid"], signal.SIGSTOP)
        time.sleep(rng.uniform(0.5, 6))
        os.kill(worker["pid"], signal.SIGCONT)
    else:
        server.post(f"/workers/{worker['id']}/drain", {})
        server.post(f"/workers/{worker['id']}/resume", {})
    return fault


def run(server: Server, seconds: float) -> tuple[Counter[str], list[int]]:
    rng, seen, memory = random.Random(0), Counter[str](), []
    cases = [make_case(server, rng) for _ in range(60)]
    end = time.monotonic() + seconds
    with ThreadPoolExecutor(CLIENTS) as threads:
        clients = [threads.submit(load, server, cases, seed, end) for seed in range(CLIENTS)]
        while time.monotonic() < end:
            time.sleep(rng.uniform(2, 8))
            seen[strike(server, rng)] += 1
            memory.append(psutil.Process(server.process.pid).memory_info().rss >> 20)
        seen = sum((client.result() for client in clients), seen)
    wait_until(lambda: all(worker["state"] == "ready" for worker in server.workers()), 120)
    server.wait_idle()
    return seen, memory


def main() -> None:
    seconds = float(sys.argv[1]) if len(sys.argv) > 1 else 600
    with (
        tempfile.TemporaryDirectory() as folder,
        contextlib.redirect_stdout(io.StringIO()),
        serve(make_tiny_model("llama", Path(folder)), *OPTIONS) as server,
    ):
        seen, memory = run(server, seconds)
        ranks = [psutil.Process(w["pid"]).memory_info().rss >> 20 for w in server.workers()]
    for name, count in sorted(seen.items()):
        print(f"{name}: {count}")
    print("no page is held")
    print("router RSS over the run, MiB:", *memory[:: max(1, len(memory) // 10)], memory[-1])
    print("rank RSS at the end, MiB:", *ranks)
    sys.exit(any(name.startswith("FAILED") for name in seen))


if __name__ == "__main__":
    main()
