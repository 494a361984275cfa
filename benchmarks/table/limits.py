"""What this machine's cores and memory can do at best, and so the least time for a model's work."""

import os
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import cache

import numba
import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils

from benchmarks.table.rows import Row
from engine_core.config.model import ModelConfig
from engine_core.loading.model_files import fetch_model
from engine_core.ops.cpu import simd
from engine_core.ops.cpu.jit import INT, Function, instruction
from engine_core.ops.cpu.simd import LANES
from engine_core.ops.cpu.target import HAS_FAST_INTEGERS
from engine_core.ops.cpu.tile import I64, at, loop

ARITHMETIC, MEMORY, HARDWARE = "arithmetic limit", "memory's limit", "hardware's limit"
CORES = sorted(os.sched_getaffinity(0))
SECONDS = 1.0  # of tries, of which the best counts
READ_BYTES = 512 << 20  # far more than a cache holds
READ_STREAMS = 4  # a core fetches faster from several places at once
CHAINS = (6, 12)  # enough to hide latency, and few enough for the registers of AVX2 or AVX-512
CHAIN_STEPS = 10_000_000


def rows(_: object) -> Iterator[Row]:
    yield Row(f"The machine: fp32 FMA on {len(CORES)} cores", "GFLOP/s", "", "peak", flops() / 1e9)
    if HAS_FAST_INTEGERS:
        name = f"The machine: 16-bit integer multiply-adds on {len(CORES)} cores"
        yield Row(name, "GOP/s", "", "peak", layer_rate() / 1e9)
    yield Row("The machine: reading memory on all cores", "GB/s", "", "peak", bandwidth() / 1e9)


@cache
def flops() -> float:
    return 2 * LANES * max(_steps_per_second(_float_step, simd.FLOAT_VECTOR, n) for n in CHAINS)


@cache
def layer_rate() -> float:
    """Operations a second in the type that the layers multiply on this CPU."""
    if not HAS_FAST_INTEGERS:
        return flops()
    return 4 * LANES * max(_steps_per_second(_integer_step, simd.INT_VECTOR, n) for n in CHAINS)


@cache
def bandwidth() -> float:
    words = np.ones((len(CORES), READ_STREAMS, READ_BYTES // 8 // READ_STREAMS // len(CORES)), int)
    return words.nbytes / _best_seconds(lambda share: _add_up(*words[share]))


class Model:
    """Lower bounds for a dense model with 16-bit weights and KV."""

    def __init__(self, name: str) -> None:
        self.config = config = ModelConfig.load(fetch_model(name, weights=False))
        self._head = config.hidden_size * config.vocab_size
        weights = replace(config, vision=None).weight_bytes // 2
        self._layers = weights - self._head * (1 if config.tied_embeddings else 2)

    def operations(self, tokens: int, draws: int = 1, history: int = 0) -> tuple[float, float]:
        """Of the layers' matrices, and of attention and the head, which are always in floats.

        Past its keys and values, the last layer runs only for the last `draws` tokens.
        """
        config = self.config

        def pairs(last: int) -> float:
            return last * (history + tokens - (last - 1) / 2)

        keys_and_values = 2 * config.kv_heads * config.head_dim * config.hidden_size
        skipped = (tokens - draws) * (self._layers / config.layers - keys_and_values)
        attended = (config.layers - 1) * pairs(tokens) + pairs(draws)
        attention = 4 * config.heads * config.head_dim * attended
        return 2 * (tokens * self._layers - skipped), attention + 2 * draws * self._head

    def arithmetic_seconds(self, tokens: int, draws: int = 1, history: int = 0) -> float:
        layers, floats = self.operations(tokens, draws, history)
        return layers / layer_rate() + floats / flops()

    def prompt_seconds(self, tokens: int, draws: int = 1, history: int = 0) -> float:
        reading = self._step_bytes(history) / bandwidth()
        return max(self.arithmetic_seconds(tokens, draws, history), reading)

    def image_seconds(self, tokens: int) -> float:
        """Of one tile, and a prompt that has these tokens with it."""
        tower = self.config.vision.tower
        patches, width = (tower.image_size // tower.patch_size) ** 2, tower.hidden_size
        layer = 2 * patches * width * (4 * width + 2 * tower.intermediate_size + 2 * patches)
        return tower.num_hidden_layers * layer / flops() + self.prompt_seconds(tokens)

    def lone_rate(self, context: float) -> float:
        """With no speculation, each token reads every weight."""
        return bandwidth() / self._step_bytes(context)

    def throughput(self, streams: int, prompt: int, output: int) -> float:
        computing = streams * self.arithmetic_seconds(prompt + output - 1, output)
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


def _float_step(builder: ir.IRBuilder, value: ir.Value, factor: ir.Value) -> ir.Value:
    return simd.multiply_add(builder, value, factor, value)


def _integer_step(builder: ir.IRBuilder, value: ir.Value, factor: ir.Value) -> ir.Value:
    return simd.multiply_add_pairs(builder, value, builder.bitcast(factor, simd.pairs(16)), value)


def _steps_per_second(step: Function, vector: ir.VectorType, chains: int) -> float:
    """On all cores, of separate chains in which each step waits for the last."""

    @instruction(types.void(INT))
    def run_chains(builder: ir.IRBuilder, address: ir.Value) -> None:
        memory = builder.inttoptr(address, vector.as_pointer())
        places = [at(builder, memory, (1, I64(index))) for index in range(chains + 1)]
        factor, *starts = (builder.load(place, align=4) for place in places)
        cells = [cgutils.alloca_once_value(builder, start) for start in starts]
        with loop(builder, I64(0), I64(CHAIN_STEPS)):
            for cell in cells:
                builder.store(step(builder, builder.load(cell), factor), cell)
        for cell, place in zip(cells, places, strict=False):
            builder.store(builder.load(cell), place, align=4)

    run = numba.njit(nogil=True)(lambda address: run_chains(address))
    zeros = np.zeros((len(CORES), chains + 1, LANES), np.int32)
    seconds = _best_seconds(lambda share: run(zeros[share].ctypes.data))
    return chains * CHAIN_STEPS * len(CORES) / seconds
