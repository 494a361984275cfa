"""Times the runner's steps, with no server around it: `python -m benchmarks.steps`."""

import argparse
import time

from engine_core.batch import PAGE_TOKENS, Batch, Sequence, Span
from engine_core.config.model import ModelConfig
from engine_core.loading.model_files import fetch_model
from engine_core.runner.engine import Engine
from engine_core.runner.model_runner import Runner
from wire_protocol.request import SamplingParams, TokenizedGenerateReqInput

# Sequences, the tokens of each, and how many of those are new.
DECODE_SHAPES = [
    *((1, 192, 1), (1, 1024, 1), (1, 1024, 5)),
    *((4, 192, 1), (16, 192, 1), (16, 1024, 1), (256, 192, 1)),
]
POOL_TOKENS = max(sequences * context for sequences, context, _ in DECODE_SHAPES)


def greedy_sequence(runner: Runner, index: int, length: int) -> Sequence:
    tokens = [(index + 7 * position) % 256 for position in range(length)]
    params = SamplingParams(max_new_tokens=1, seed=0, temperature=0.0)
    request = TokenizedGenerateReqInput(input_ids=tokens, sampling_params=params)
    pages = -(-length // PAGE_TOKENS) * len(runner.pool.groups)
    return Sequence(request, tokens, length, pages=list(range(index * pages, (index + 1) * pages)))


def best_seconds(runner: Runner, batch: Batch, repeats: int) -> float:
    times = []
    for _ in range(repeats):
        started = time.perf_counter()
        runner.run(batch)
        times.append(time.perf_counter() - started)
    return min(times)


def prefill_seconds(runner: Runner, tokens: int, chunk: int, repeats: int) -> float:
    sequence = greedy_sequence(runner, 0, tokens)
    seconds = 0.0
    for start in range(0, tokens, chunk):
        end = min(start + chunk, tokens)
        span = Span(sequence, start, end, draws=int(end == tokens))
        seconds += best_seconds(runner, Batch([span]), repeats)
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--chunk", type=int, action="append", help="prefill chunk sizes to try")
    parser.add_argument("--repeats", type=int, default=2)
    parser.add_argument("--prompt", type=int, default=1024, help="tokens of the prefill")
    parser.add_argument("--quantization", choices=["int8"])
    args = parser.parse_args()
    folder = fetch_model(args.model)

    started = time.perf_counter()
    pages = max(POOL_TOKENS, args.prompt) // PAGE_TOKENS + 1
    config = ModelConfig.load(folder, args.quantization)
    runner = Runner(Engine(folder, config, pages), threads=args.threads)
    runner.warm_up()
    print(f"load and warm up: {time.perf_counter() - started:.2f} s")

    runner.pool.tensor.fill_(0.1)
    for rows, context, new in DECODE_SHAPES:
        spans = [
            Span(greedy_sequence(runner, row, context), context - new, context, 1)
            for row in range(rows)
        ]
        seconds = best_seconds(runner, Batch(spans), args.repeats * (5 if rows < 64 else 1))
        print(f"decode, {rows} x {context} tokens, {new} new: {1000 * seconds:.1f} ms")
    for chunk in args.chunk or [runner.chunk_tokens]:
        seconds = prefill_seconds(runner, args.prompt, chunk, args.repeats)
        print(f"prefill, {args.prompt} tokens in chunks of {chunk}: {seconds:.2f} s")


if __name__ == "__main__":
    main()
