"""Seeds the cost model by timing a few batches of different shapes, before any page is in use."""

import time
from collections.abc import Callable
from functools import partial

from engine_core.batch import PAGE_TOKENS, Batch, Sequence, Span
from engine_core.runner.cost_model import FittedCostModel, work_of
from wire_protocol.request import SamplingParams, TokenizedGenerateReqInput

LONG_CONTEXT_TOKENS = 1024


def calibrate(
    run: Callable[[Batch], object],
    context_limit: int,
    chunk_tokens: int,
    copy_page: Callable[[], object],
    cache_groups: int = 1,
) -> FittedCostModel:
    long = min(LONG_CONTEXT_TOKENS, context_limit)
    chunk = min(chunk_tokens, long)
    batch = partial(_batch, cache_groups)
    batches = [
        batch(spans=1, start=0, end=1),
        batch(spans=1, start=0, end=1),
        batch(spans=8, start=0, end=1),
        batch(spans=4, start=long - 1, end=long),
        batch(spans=1, start=0, end=chunk),
        batch(spans=1, start=long - max(2, chunk // 2), end=long),
    ]
    run(batches[3])  # The first touch of a page is not the cost of a step.
    samples = [(work_of(each), _time(run, each)) for each in batches]
    copy = min(_time(copy_page) for _ in range(3)) / PAGE_TOKENS
    return FittedCostModel(samples, copy, chunk_tokens)


def _batch(cache_groups: int, spans: int, start: int, end: int) -> Batch:
    params = SamplingParams(max_new_tokens=1, seed=0)
    request = TokenizedGenerateReqInput(input_ids=[0] * end, sampling_params=params)
    pages = list(range(-(-end // PAGE_TOKENS) * cache_groups))
    sequences = [Sequence(request, [0] * end, end, pages=pages) for _ in range(spans)]
    return Batch([Span(sequence, start, end, draws=1) for sequence in sequences])


def _time(function: Callable[..., object], *arguments: object) -> float:
    start = time.perf_counter()
    function(*arguments)
    return time.perf_counter() - start
