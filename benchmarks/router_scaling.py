"""Large requests at two sizes: `python -m benchmarks.router_scaling`.

For each it gives the router's CPU, and the longest gap in another stream meanwhile.
"""

import contextlib
import itertools
import statistics
import time

from benchmarks.router import MODEL, cpu_seconds, routed
from benchmarks.stub_workers import Words, stub_ranks
from benchmarks.texts import excerpt
from engine_core.loading.model_files import fetch_model
from tests.support.loops import background_loop, blocking
from tests.support.streams import Stream

STEP_SECONDS = 0.005
ROUNDS = 3
HI = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 1}


def cases():
    """Each has a path, a size, and a body of any size that differs from round to round."""

    def text(size, salt):
        return {"prompt": excerpt(salt, size)}

    def chat(size, salt):
        roles = itertools.cycle(("user", "assistant"))
        turns = [{"role": next(roles), "content": excerpt(salt + n, 120)} for n in range(size)]
        return {"messages": turns}

    def stops(size, salt):
        return HI | {"stop": [f"{n} {salt}{excerpt(n, 256)}"[:256] for n in range(size)]}

    def tools(size, salt):
        schema = {"type": "object", "properties": {"city": {"type": "string"}}}
        functions = ({"name": f"f{salt}_{n}", "parameters": schema} for n in range(size))
        return HI | {"tools": [{"type": "function", "function": each} for each in functions]}

    def required_tools(size, salt):
        return tools(size, salt) | {"tool_choice": "required"}

    return {
        "characters to tokenize": ("/tokenize", 100_000, text),
        "messages to tokenize": ("/tokenize", 500, chat),
        "stop strings": ("/v1/chat/completions", 6, stops),
        "tools": ("/v1/chat/completions", 15, tools),
        "tools under a grammar": ("/v1/chat/completions", 15, required_tools),
    }


def milliseconds(server, path, bodies):
    """Of CPU for each body, and the median of the longest gap while each was handled."""

    def cpu():
        return sum(map(cpu_seconds, server.family()))

    started = cpu()
    for body in bodies[ROUNDS:]:
        server.post(path, body)
    spent = (cpu() - started) / len(bodies[ROUNDS:])

    gaps = []
    for body in bodies[:ROUNDS]:
        stream = Stream(server.url, {"input_ids": [5], "sampling_params": {"max_new_tokens": 8000}})
        stream.wait_for(2)
        server.post(path, body)
        time.sleep(2 * STEP_SECONDS)
        stream.hang_up()
        gaps.append(max(b - a for a, b in itertools.pairwise(stream.arrivals)))
    return spent * 1e3, statistics.median(gaps) * 1e3


def main():
    folder, salts = fetch_model(MODEL, weights=False), itertools.count()
    words, lines = Words(folder), []
    with (
        contextlib.redirect_stdout(None),
        background_loop() as loop,
        blocking(stub_ranks(str(folder), words, STEP_SECONDS), loop) as ranks,
        routed(ranks) as server,
    ):
        for name, (path, usual, make) in cases().items():
            server.post(path, make(usual, next(salts)))
            for size, repeats in ((usual, 20), (10 * usual, 4)):
                bodies = [make(size, next(salts)) for _ in range(ROUNDS + repeats)]
                cpu, gap = milliseconds(server, path, bodies)
                lines.append(f"{size:9,} {name:24} {cpu:7.1f} ms of CPU, longest gap {gap:.0f} ms")
    print(f"With no other request, the gap is {STEP_SECONDS * 1e3:g} ms.", *lines, sep="\n")


if __name__ == "__main__":
    main()
