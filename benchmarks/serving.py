"""Start-up time, handoff time, memory and idle CPU of one prefill and one decode worker.

python -m benchmarks.serving [MORE OPTIONS OF SERVE]
"""

import contextlib
import io
import random
import statistics
import sys
import time
from typing import Any

from tests.support.server import Server, serve
from tests.support.tiny_models import REAL_MODEL

POOL_TOKENS = 20_480
IDLE_SECONDS = 8


def generate(server: Server, prompt_tokens: int, new_tokens: int) -> tuple[float, dict[str, Any]]:
    prompt = random.choices(range(100, 40_000), k=prompt_tokens)
    body = {
        "input_ids": prompt,
        "sampling_params": {"max_new_tokens": new_tokens, "ignore_eos": True},
    }
    start = time.perf_counter()
    answer = server.post("/generate", body)
    return time.perf_counter() - start, answer["meta_info"]["route"]


def cpu_seconds(server: Server) -> float:
    return sum(sum(process.cpu_times()[:2]) for process in server.family())


def measure(server: Server, launched: float) -> dict[str, str]:
    generate(server, 16, 1)
    figures = {"Start to first token": f"{time.perf_counter() - launched:.1f} s"}
    runs = [generate(server, 1024, 2) for _ in range(POOL_TOKENS // 1024)]  # fills both pools
    prompt_seconds = statistics.median(seconds for seconds, _ in runs)
    handoffs = [route["handoff_ms"] for _, route in runs]
    figures[f"`handoff_ms` for 1,024 tokens over {runs[0][1]['transport']}"] = (
        f"median {statistics.median(handoffs):.1f}, worst {max(handoffs):.1f}, "
        f"beside {prompt_seconds * 1000:.0f} for the whole request"
    )
    pss = sum(process.memory_full_info().pss for process in server.family())
    figures["Summed PSS with both pools full"] = f"{pss / 2**30:.2f} GiB"
    before = cpu_seconds(server)
    time.sleep(IDLE_SECONDS)
    figures["Idle CPU"] = f"{(cpu_seconds(server) - before) / IDLE_SECONDS:.1%} of one core"
    return figures


def main() -> None:
    options = ["--kv-cache-tokens", str(POOL_TOKENS), *sys.argv[1:]]
    launched = time.perf_counter()
    with contextlib.redirect_stdout(io.StringIO()), serve(REAL_MODEL, *options) as server:
        figures = measure(server, launched)
    print("| Figure | Result |\n|---|---|")
    for name, result in figures.items():
        print(f"| {name} | {result} |")


if __name__ == "__main__":
    main()
