"""What each request feature costs in throughput: `python -m benchmarks.features URL`.

Each run of a feature sits between two plain runs and is compared with their mean, so that drift in
the machine's speed cancels.
"""

import argparse
import asyncio
import statistics
import time
from collections import defaultdict
from typing import Any

import aiohttp
import msgspec

PLAIN = {
    "prompt": "Write a list of towns as JSON:",
    "temperature": 0.8,
    "top_k": 40,
    "top_p": 0.95,
    "ignore_eos": True,
    "stream": True,
    "stream_options": {"include_usage": True},
}
TOWN = {
    "type": "object",
    "properties": {"name": {"type": "string"}, "people": {"type": "integer"}},
    "required": ["name", "people"],
    "additionalProperties": False,
}
# Too long to finish, so that every token has a real mask.
TOWNS = {"type": "array", "items": TOWN, "minItems": 50}
FEATURES: dict[str, dict[str, Any]] = {
    "Nothing (the noise)": {},
    "Penalties": {"repetition_penalty": 1.1, "frequency_penalty": 0.3, "presence_penalty": 0.3},
    "Top-5 logprobs": {"logprobs": 5},
    "JSON grammar": {"json_schema": msgspec.json.encode(TOWNS).decode()},
    "4 stop strings": {"stop": ["\nUser 42:", "the very end.", "###END###", "</answer>"]},
    "100 logit biases": {"logit_bias": dict.fromkeys(map(str, range(100, 200)), -1)},
    "Typical-p and min-p": {"typical_p": 0.9, "min_p": 0.05},
    "`no_repeat_ngram`": {
        "custom_logit_processor": "no_repeat_ngram",
        "custom_params": {"ngram_size": 3},
    },
}
TOKENS = {1: 32, 16: 24}  # in each request, by the number of streams


async def stream(session: aiohttp.ClientSession, body: dict[str, Any]) -> int:
    """The tokens of one request. Only its last event is parsed, to spare the server's cores."""
    async with session.post("/v1/completions", json=body) as response:
        received = await response.read()
    if response.status != 200:
        raise SystemExit(f"HTTP {response.status}: {received.decode()}")
    last = msgspec.json.decode(received.split(b"\n\n")[-3].removeprefix(b"data: "))
    if "error" in last:
        raise SystemExit(last["error"]["message"])
    return int(last["usage"]["completion_tokens"])


async def rate(session: aiohttp.ClientSession, streams: int, feature: dict[str, Any]) -> float:
    body = PLAIN | feature | {"max_tokens": TOKENS[streams]}
    start = time.perf_counter()
    counts = await asyncio.gather(*(stream(session, body | {"seed": i}) for i in range(streams)))
    return sum(counts) / (time.perf_counter() - start)


async def measure(session: aiohttp.ClientSession, streams: int, seconds: float) -> dict[str, str]:
    """Two table cells for each row, from as many whole rounds as fit, and at least one."""
    deadline, round_seconds = time.perf_counter() + seconds, 0.0
    plain = [await rate(session, streams, {})]
    rates: dict[str, list[float]] = defaultdict(list)
    costs: dict[str, list[float]] = defaultdict(list)
    while not costs or time.perf_counter() + round_seconds < deadline:
        start = time.perf_counter()
        for name, feature in FEATURES.items():
            rates[name].append(await rate(session, streams, feature))
            plain.append(await rate(session, streams, {}))
            costs[name].append(1 - rates[name][-1] / statistics.mean(plain[-2:]))
        round_seconds = time.perf_counter() - start
    print(f"At {streams} streams, medians of {len(plain) // len(FEATURES)} rounds.\n")
    return {"Plain": f"{statistics.median(plain):.1f} | "} | {
        name: f"{statistics.median(rates[name]):.1f} | {statistics.median(costs[name]):.1%}"
        for name in FEATURES
    }


async def main(url: str, seconds: float) -> None:
    async with aiohttp.ClientSession(url) as session:
        for feature in FEATURES.values():  # The first use of some loads a tokenizer or a kernel.
            await stream(session, PLAIN | feature | {"max_tokens": 4})
        one = await measure(session, 1, 0.3 * seconds)
        many = await measure(session, 16, 0.7 * seconds)
    print("| Request | 1 stream, tokens/s | Cost | 16 streams, tokens/s | Cost |")
    print("|---|---|---|---|---|")
    for name in one:
        print(f"| {name} | {one[name]} | {many[name]} |")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("url", help="of a running server, such as http://127.0.0.1:8000")
    parser.add_argument("--seconds", type=float, default=135, help="the most to spend measuring")
    arguments = parser.parse_args()
    asyncio.run(main(arguments.url, arguments.seconds))
