"""The stage that measures what the host does for a step. It needs no GPU, and uses none.

A real rank and runner serve 256 streams, over a device whose kernels and graphs do nothing.
"""

import gc
import random
import statistics
import tempfile
import time
from collections import Counter
from contextlib import ExitStack
from pathlib import Path
from unittest.mock import patch

import msgspec
import numpy as np
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from triton.runtime.jit import KernelInterface

from benchmarks.gpu.models import LLAMA_8B, QWEN3_30B_A3B, write_config
from benchmarks.gpu.report import Report
from decode_worker.speculation.drafting import Drafting
from engine_core.batch import PAGE_TOKENS
from engine_core.config.model import ModelConfig
from engine_core.kv_cache.page_pool import PagePool
from engine_core.ops.cuda import device, graphs, sampling
from engine_core.ops.cuda.attention import PagedAttention
from engine_core.ops.cuda.tuning import Tuning
from engine_core.runner.cost_model import FittedCostModel
from engine_core.runner.engine import Engine
from engine_core.runner.model_runner import Runner
from engine_core.runner.overlap import Overlap
from engine_core.sampling import kernels
from tests.support.cluster import make_request
from tests.support.emulated_gpu import EmulatedGpu
from wire_protocol.config.settings import DRAFT_TOKENS
from wire_protocol.costs import GPU_CHUNK_TOKENS, Work
from wire_protocol.dispatch import Dispatch
from wire_protocol.ranks import RankSettings, Role
from wire_protocol.request import Address, Peer
from worker_host.heap import freeze_heap
from worker_host.heartbeat import Identity
from worker_host.rank import Rank

STREAMS, CONTEXT, STEPS = 256, 4096, 10_000
ANSWER_TOKENS = (1024, 4096)  # A stream that ends is replaced by a new prompt.
H100 = Tuning(capability=90, processors=132)
_NARROW = {"hidden_size": 16, "intermediate_size": 16, "vocab_size": 16, "head_dim": 16}
_ONE_LAYER = {"num_hidden_layers": 1, "num_attention_heads": 8, "num_key_value_heads": 8}


class _IdleGpu(EmulatedGpu):
    capability, processors, memory = 90, H100.processors, 80 << 30
    syncs = 0

    def upload(self, values: np.ndarray) -> torch.Tensor:
        return torch.from_numpy(values)

    def capture(self, work: object) -> object:
        return lambda: None

    def wait(self) -> None:
        _IdleGpu.syncs += 1


def run(report: Report) -> None:
    torch.set_num_threads(1)
    launches = Counter[str]()

    def count_launch(kernel: KernelInterface, grid: object) -> object:
        launches[kernel.fn.__name__] += 1
        return lambda *_, **__: None

    def best_tokens(*arguments: object, launch: object = sampling.best_tokens) -> torch.Tensor:
        return launch(*arguments).random_(_NARROW["vocab_size"])

    with ExitStack() as stack:
        for owner, name, stub in (
            (device, "Gpu", _IdleGpu),
            (KernelInterface, "__getitem__", count_launch),
            (kernels, "on_gpu", lambda logits: True),
            (sampling, "best_tokens", best_tokens),
            (torch, "mm", lambda *_, out: out.zero_()),
            (graphs, "SIZES", (STREAMS,)),
        ):
            stack.enter_context(patch.object(owner, name, stub))
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        _count_blocks(report)
        _count_expert_launches(report, folder, launches)
        _time_steps(
            report, folder, *((8, 64, 40) if report.emulated else (STREAMS, CONTEXT, STEPS))
        )


def _count_blocks(report: Report) -> None:
    heads = LLAMA_8B["num_attention_heads"], LLAMA_8B["num_key_value_heads"]
    attention = PagedAttention(*heads, 128, H100, torch.device("meta"))

    def blocks_among(short: int) -> int:
        contexts = enumerate([32768] + [short] * 127)
        segments = np.array([(row, row, length - 1, length) for row, length in contexts])
        return int((attention.work_lists(segments, None)[0][:, 0] == 0).sum()) * heads[1]

    figure, blocks = "Blocks for one 32k stream among 127 of", blocks_among(128)
    report.verdict(
        f"{figure} 128 tokens", str(blocks), "one for each SM", blocks >= H100.processors
    )
    # Here it is a fifth of the work, so the others keep the rest of the SMs busy.
    report.row(f"{figure} 1,024 tokens", str(blocks_among(1024)))


class _CountedOperations(TorchDispatchMode):
    """Counts those of torch's operations that launch a kernel."""

    def __init__(self, launches: Counter[str]) -> None:
        super().__init__()
        self._launches = launches

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        if not operation.is_view and "empty" not in operation.name():
            self._launches[operation.name()] += 1
        return operation(*args, **kwargs or {})


def _count_expert_launches(report: Report, folder: Path, launches: Counter[str]) -> None:
    keys = QWEN3_30B_A3B | _NARROW | _ONE_LAYER | {"moe_intermediate_size": 16}
    config = ModelConfig.load(write_config(keys, folder, toy=False))
    engine = Engine(folder, config, 1, "cuda", dummy=True, gpu_share=None)
    x = engine.ops.empty(STREAMS, config.hidden_size).zero_()
    launches.clear()
    with _CountedOperations(launches):
        engine.decoder.serve_experts(x, [STREAMS])
    report.detail("Launches in an expert layer", dict(launches))
    report.verdict(
        "Launches in an expert layer", str(launches.total()), "at most 6", launches.total() <= 6
    )


def _time_steps(report: Report, folder: Path, streams: int, context: int, steps: int) -> None:
    config = ModelConfig.load(write_config(LLAMA_8B | _NARROW | _ONE_LAYER, folder, toy=False))
    pages = PagePool(2 * streams * (context + ANSWER_TOKENS[1]) // PAGE_TOKENS, "")
    engine = Engine(folder, config, pages.total, "cuda", dummy=True, gpu_share=None)
    # The layers' own launches are in a graph, or else belong to a step with a prompt.
    engine.decoder.forward = lambda x, metadata, dp_rows, wanted: (
        x.zero_()[wanted.rows] if wanted else x
    )
    logits = engine.decoder.logits
    engine.decoder.logits = lambda hidden: logits(hidden).zero_()  # No kernel wrote them.
    nowhere = Address("", 0)
    settings = RankSettings(model="", group="", role=Role.DECODE, router=nowhere, kv_cache_tokens=0)
    samples = [(Work(1, 1, 1), 6e-3), (Work(1, 1024, 1), 30e-3)]
    rank = Rank(
        Identity(settings, Peer("", nowhere, "", (), 0, b""), 0, 0),
        pages,
        FittedCostModel(samples, 0, GPU_CHUNK_TOKENS),
        frozenset(),
        Drafting(pages, DRAFT_TOKENS),
        engine.step_tokens,
    )
    runner = Runner(engine)
    runner.warm_up()
    overlap, encoder, rng = Overlap(runner), msgspec.msgpack.Encoder(), random.Random(0)
    freeze_heap()
    clock: list[float] = []  # This has the times at which each collection starts and stops.
    gc.callbacks.append(lambda phase, details: clock.append(time.thread_time()))

    times, syncs, requests, answered = [], [], 0, 0
    for step in range(steps):
        for _ in range(streams - requests + answered if step % 64 == 0 else 0):
            requests += 1
            prompt = rng.choices(range(_NARROW["vocab_size"]), k=context)
            request = make_request(prompt, rng.randint(*ANSWER_TOKENS), rid=str(requests))
            rank.receive(Dispatch(request), 0)
        started, _IdleGpu.syncs = time.thread_time(), 0
        batch = rank.begin_step(0)
        if ended := overlap.run(batch):
            rank.end_step(*ended, 0.01)
        outputs = [action.message for action in rank.take_actions(0)]
        encoder.encode(outputs)
        seconds = time.thread_time() - started
        answered += sum(bool(getattr(e, "finish", None)) for each in outputs for e in each.events)
        if (
            batch
            and ended
            and all(
                len(b.spans) == streams == sum(s.draws for s in b.spans) for b in (batch, ended[0])
            )
        ):
            times.append(seconds)
            syncs.append(_IdleGpu.syncs)

    figure, median = (
        f"Host time for a decode step, {streams} x {context:,}",
        statistics.median(times),
    )
    report.detail("Full decode steps", len(times))
    report.row(figure, f"{median * 1e3:.2f} ms", "under 3 ms", median < 3e-3)
    report.verdict("Waits for the device in such a step", str(max(syncs)), "1", max(syncs) == 1)
    pause = max(
        (stop - start for start, stop in zip(clock[::2], clock[1::2], strict=True)), default=0
    )
    measured = f"{pause * 1e3:.2f} ms, of {len(clock) // 2} in {requests:,} requests"
    report.row(f"Longest collector pause in {steps:,} steps", measured, "under 5 ms", pause < 5e-3)
