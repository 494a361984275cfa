"""The sampler's CPU time for one step, by feature: `python -m benchmarks.sampling`."""

import json
import statistics
import time
from typing import Any

import torch

from engine_core.batch import Sequence, Span
from engine_core.model_files import fetch_model
from engine_core.sampling.sampler import Sampler
from wire_protocol.errors import RequestError
from wire_protocol.request import SamplingParams, TokenizedGenerateReqInput

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
VOCAB_SIZE = 49152
PROMPT = list(range(100, 1124))
STEPS = 100

COMMON = {"temperature": 0.8, "top_k": 40, "top_p": 0.95}
SCHEMA = {"type": "array", "minItems": STEPS, "items": {"type": "string", "maxLength": 40}}
# Each case's sampling parameters, and its number of top logprobs.
CASES: dict[str, tuple[dict[str, Any], int]] = {
    "Greedy": ({"temperature": 0}, 0),
    "Temperature 1, no filter": ({}, 0),
    "Temperature 0.8, top-k 40, top-p 0.95": (COMMON, 0),
    "The same, with penalties": (COMMON | {"repetition_penalty": 1.1, "presence_penalty": 0.2}, 0),
    "The same, with top-5 logprobs": (COMMON, 5),
    "The same, with a JSON schema": (COMMON | {"json_schema": json.dumps(SCHEMA)}, 0),
    "Top-p 0.9 alone (55 survivors)": ({"top_p": 0.9}, 0),
    "Top-p 0.99 alone (3,255 survivors)": ({"top_p": 0.99}, 0),
}


def step_milliseconds(sampler: Sampler, rows: int, params: dict[str, Any], top: int) -> float:
    """The median step, counting the grammar's threads, on Zipf-distributed probabilities."""
    ranked = -1.5 * torch.arange(1.0, VOCAB_SIZE + 1).log()
    logits = torch.stack([ranked[torch.randperm(VOCAB_SIZE)] for _ in range(rows)])
    requests = [
        TokenizedGenerateReqInput(
            sampling_params=SamplingParams(seed=row, **params),
            return_logprob=top > 0,
            top_logprobs_num=top,
        )
        for row in range(rows)
    ]
    sequences = [Sequence(request, PROMPT.copy(), len(PROMPT)) for request in requests]
    spans = [Span(sequence, 0, 1, 1) for sequence in sequences]
    times = []
    for _ in range(STEPS):
        fresh = logits.clone()
        started = time.process_time()
        sampler.prepare(sequences)
        results = sampler.draw(fresh, spans)
        times.append(time.process_time() - started)
        for sequence, result in zip(sequences, results, strict=True):
            if isinstance(result, RequestError):
                raise result
            sequence.tokens.append(result[0].id)
    return statistics.median(times) * 1000


def main() -> None:
    torch.set_num_threads(1)
    torch.manual_seed(0)
    sampler = Sampler(fetch_model(MODEL, weights=False), VOCAB_SIZE, frozenset({2}))
    sampler.warm_up()
    print("| Request | 1 row, ms | 16 rows, ms |\n|---|---|---|")
    for name, case in CASES.items():
        one, sixteen = (step_milliseconds(sampler, rows, *case) for rows in (1, 16))
        print(f"| {name} | {one:.2f} | {sixteen:.1f} |")


if __name__ == "__main__":
    main()
