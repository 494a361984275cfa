"""Times the runner's steps, with no server around it: `python -m benchmarks.steps`."""

import argparse
import time

from engine_core.batch import PAGE_TOKENS, Batch, Sequence, Span
from engine_core.engine import Engine
from engine_core.model_config import ModelConfig
from engine_core.model_files import fetch_model
from engine_core.runner import Runner
from wire_protocol.request import SamplingParams, TokenizedGenerateReqInput

PROMPT_TOKENS = 1024
DECODE_SHAPES = [(1, 192), (1, 1024), (4, 192), (8, 192), (16, 192), (8, 1024), (16, 1024)]
POOL_TOKENS = max(rows * context for rows, context in DECODE_SHAPES)


def greedy_sequence(index: int, length: int) -> Sequence:
    tokens = [(index + 7 * position) % 256 for position in range(length)]
    params = SamplingParams(max_new_tokens=1, seed=0, temperature=0.0)
    request = TokenizedGenerateReqInput(input_ids=tokens, sampling_params=params)
    pages = length // PAGE_TOKENS
    return Sequence(request, tokens, length, pages=list(range(index * pages, (index + 1) * pages)))


def best_seconds(runner: Runner, batch: Batch, repeats: int) -> float:
    times = []
    for _ in range(repeats):
        started = time.perf_counter()
        runner.run(batch)
        times.append(time.perf_counter() - started)
    return min(times)


def prefill_seconds(runner: Runner, chunk: int, repeats: int) -> float:
    sequence = greedy_sequence(0, PROMPT_TOKENS)
    seconds = 0.0
    for start in range(0, PROMPT_TOKENS, chunk):
        end = min(start + chunk, PROMPT_TOKENS)
        span = Span(sequence, start, end, draws=int(end == PROMPT_TOKENS))
        seconds += best_seconds(runner, Batch([span]), repeats)
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--chunk", type=int, action="append", help="prefill chunk sizes to try")
    parser.add_argument("--repeats", type=int, default=2)
    args = parser.parse_args()
    folder = fetch_model(args.model)

    started = time.perf_counter()
    pages = POOL_TOKENS // PAGE_TOKENS
    runner = Runner(Engine(folder, ModelConfig.load(folder), pages), threads=args.threads)
    runner.warm_up()
    print(f"load and warm up: {time.perf_counter() - started:.2f} s")

    runner.pool.tensor.fill_(0.1)
    for rows, context in DECODE_SHAPES:
        spans = [
            Span(greedy_sequence(row, context), context - 1, context, 1) for row in range(rows)
        ]
        seconds = best_seconds(runner, Batch(spans), 5 * args.repeats)
        print(f"decode, {rows} x {context} tokens: {1000 * seconds:.1f} ms")
    for chunk in args.chunk or [runner.chunk_tokens]:
        seconds = prefill_seconds(runner, chunk, args.repeats)
        print(f"prefill, {PROMPT_TOKENS} tokens in chunks of {chunk}: {seconds:.2f} s")


if __name__ == "__main__":
    main()
