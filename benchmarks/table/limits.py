"""What this machine's cores and memory can do at best, and so the least time for a model's work."""

import os
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import cache

import numba
import numpy as np

from benchmarks.table.rows import Row
from engine_core.model_config import ModelConfig
from engine_core.model_files import fetch_model
from engine_core.ops.cpu.simd import LANES, splat, total
from engine_core.ops.cpu.simd import multiply_add as fma

ARITHMETIC, MEMORY, HARDWARE = "fp32 FMA limit", "memory's limit", "FMA and memory limit"
CORES = sorted(os.sched_getaffinity(0))
SECONDS = 1.0  # of tries, of which the best counts
READ_BYTES = 512 << 20  # far more than a cache holds
READ_STREAMS = 4  # a core fetches faster from several places at once
CHAINS, CHAIN_STEPS = 8, 20_000_000


def rows(_: object) -> Iterator[Row]:
    yield Row(f"The machine: fp32 FMA on {len(CORES)} cores", "GFLOP/s", "", "peak", flops() / 1e9)
    yield Row("The machine: reading memory on all cores", "GB/s", "", "peak", bandwidth() / 1e9)


@cache
def flops() -> float:
    seeds = np.zeros(CHAINS, np.float32)
    operations = 2 * CHAINS * LANES * CHAIN_STEPS * len(CORES)
    return operations / _best_seconds(lambda _: _multiply_add(seeds, CHAIN_STEPS))


@cache
def bandwidth() -> float:
    words = np.ones((len(CORES), READ_STREAMS, READ_BYTES // 8 // READ_STREAMS // len(CORES)), int)
    return words.nbytes / _best_seconds(lambda share: _add_up(*words[share]))


class Model:
    """Lower bounds for a dense model with 16-bit weights and KV, computed in fp32."""

    def __init__(self, name: str) -> None:
        self.config = config = ModelConfig.load(fetch_model(name, weights=False))
        self._head = config.hidden_size * config.vocab_size
        weights = replace(config, vision=None).weight_bytes // 2
        self._layers = weights - self._head * (1 if config.tied_embeddings else 2)

    def operations(self, tokens: int, draws: int = 1, history: int = 0) -> float:
        config, pairs = self.config, tokens * (history + (tokens + 1) / 2)
        attention = 4 * config.layers * config.heads * config.head_dim * pairs
        return 2 * (tokens * self._layers + draws * self._head) + attention

    def prompt_seconds(self, tokens: int, draws: int = 1, history: int = 0) -> float:
        reading = self._step_bytes(history) / bandwidth()
        return max(self.operations(tokens, draws, history) / flops(), reading)

    def picture_seconds(self, tokens: int) -> float:
        """Of one tile, and a prompt that has these tokens with it."""
        tower = self.config.vision.tower
        patches, width = (tower.image_size // tower.patch_size) ** 2, tower.hidden_size
        layer = 2 * patches * width * (4 * width + 2 * tower.intermediate_size + 2 * patches)
        return tower.num_hidden_layers * layer / flops() + self.prompt_seconds(tokens)

    def lone_rate(self, context: float) -> float:
        """With no speculation, each token reads every weight."""
        return bandwidth() / self._step_bytes(context)

    def throughput(self, streams: int, prompt: int, output: int) -> float:
        computing = streams * self.operations(prompt + output - 1, output) / flops()
        reading = output * self._step_bytes(streams * (prompt + output / 2)) / bandwidth()
        return streams * output / max(computing, reading)

    def _step_bytes(self, context: float) -> float:
        return 2 * (self._layers + self._head) + context * self.config.kv_bytes_per_token


def _best_seconds(work: Callable[[int], object]) -> float:
    """Of one call on each core, all at once."""

    def pinned(share: int) -> None:
        os.sched_setaffinity(0, [CORES[share]])
        work(share)

    times = []
    with ThreadPoolExecutor(len(CORES)) as threads:
        while sum(times[1:]) < SECONDS:  # the first try also compiles
            started = time.perf_counter()
            list(threads.map(pinned, range(len(CORES))))
            times.append(time.perf_counter() - started)
    return min(times)


@numba.njit(nogil=True)
def _add_up(a, b, c, d):
    result = 0
    for i in range(len(a)):
        result += a[i] + b[i] + c[i] + d[i]
    return result


@numba.njit(nogil=True)
def _multiply_add(seeds, steps):
    """Enough separate chains to hide the latency, and few enough to stay in registers."""
    a, b, c, d = splat(seeds[0]), splat(seeds[1]), splat(seeds[2]), splat(seeds[3])
    e, f, g, h = splat(seeds[4]), splat(seeds[5]), splat(seeds[6]), splat(seeds[7])
    for _ in range(steps):
        a, b, c, d = fma(a, a, a), fma(b, b, b), fma(c, c, c), fma(d, d, d)
        e, f, g, h = fma(e, e, e), fma(f, f, f), fma(g, g, g), fma(h, h, h)
    return total(a + b + c + d + e + f + g + h)
