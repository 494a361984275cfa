"""How long streams pause when a worker is killed, frozen or drained, and how fast aborts free KV.

python -m benchmarks.recovery
"""

import contextlib
import io
import os
import random
import signal
import statistics
import time
from collections.abc import Callable
from itertools import pairwise

from tests.support.server import Server, serve, wait_until
from tests.support.streams import Stream
from tests.support.tiny_models import REAL_MODEL

CONTEXT_TOKENS = 256
RUNS = 3


def open_stream(server: Server, prompt_tokens: int) -> Stream:
    params = {"max_new_tokens": 2000, "ignore_eos": True}
    prompt = random.choices(range(100, 40_000), k=prompt_tokens)
    return Stream(server.url, {"input_ids": prompt, "sampling_params": params})


def decode_pid(server: Server) -> int:
    return next(int(worker["pid"]) for worker in server.workers() if worker["id"] == "decode-0")


def wait_until_whole(server: Server) -> None:
    wait_until(lambda: all(worker["state"] == "ready" for worker in server.workers()))
    time.sleep(1)  # for the new links to be probed
    server.wait_idle()


def longest_gap(server: Server, streams: int, fault: Callable[[], object]) -> float:
    wait_until_whole(server)
    opened = [open_stream(server, CONTEXT_TOKENS - 32) for _ in range(streams)]
    for stream in opened:
        stream.wait_for(32)
    starts = [len(stream.arrivals) - 1 for stream in opened]
    server.post("/flush_cache", {})  # the worst case: recovery finds none of the context cached
    fault()
    for stream, goal in [(stream, stream.progress + 20) for stream in opened]:
        stream.wait_for(goal)
    for stream in opened:
        stream.hang_up()
    return max(
        later - earlier
        for stream, start in zip(opened, starts, strict=True)
        for earlier, later in pairwise(stream.arrivals[start:])
    )


def after_kill(server: Server) -> float:
    return longest_gap(server, 1, lambda: os.kill(decode_pid(server), signal.SIGKILL))


def after_freeze(server: Server) -> float:
    wait_until_whole(server)
    pid = decode_pid(server)
    try:
        return longest_gap(server, 1, lambda: os.kill(pid, signal.SIGSTOP))
    finally:
        os.kill(pid, signal.SIGCONT)


def during_drain(server: Server) -> float:
    gap = longest_gap(server, 4, lambda: server.post("/workers/decode-0/drain", {}))
    server.post("/workers/decode-0/resume", {})
    return gap


def abort_in_prefill(server: Server) -> float:
    def held() -> list[int]:
        return [worker["pages"]["held"] for worker in server.workers()]

    wait_until_whole(server)
    stream = open_stream(server, 2048)
    wait_until(lambda: all(held()))
    start = time.perf_counter()
    stream.hang_up()
    while any(held()):
        time.sleep(0.002)
    return time.perf_counter() - start


def main() -> None:
    rows = {
        "Longest gap after kill -9 of the decode worker": after_kill,
        "Longest gap after SIGSTOP of the decode worker": after_freeze,
        "Longest gap of 4 streams while their worker drains": during_drain,
        "From a hang-up in prefill until neither leg holds a page": abort_in_prefill,
    }
    with contextlib.redirect_stdout(io.StringIO()), serve(REAL_MODEL) as server:
        results = {name: [measure(server) for _ in range(RUNS)] for name, measure in rows.items()}
    print("| Figure | Median, s | Worst, s |\n|---|--:|--:|")
    for name, seconds in results.items():
        print(f"| {name} | {statistics.median(seconds):.3f} | {max(seconds):.3f} |")


if __name__ == "__main__":
    main()
