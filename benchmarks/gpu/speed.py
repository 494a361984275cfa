"""The stage that times whole steps of random-weight models, against the card's own limits.

A decode step's floor is the time to read, at the copy bandwidth, the weights that it uses and its
streams' KV. A prompt's is the time for its matrix products, at the rate of one large product.
"""

import random
import statistics
import tempfile
import time
from collections.abc import Iterator
from dataclasses import replace
from itertools import islice, pairwise
from multiprocessing import get_context
from pathlib import Path
from typing import Any, NamedTuple

import torch

from benchmarks.gpu.models import MODELS, write_config
from benchmarks.gpu.report import Report
from benchmarks.gpu.sweep_space import uneven_contexts
from benchmarks.gpu.timing import card_limits, kernel_microseconds
from engine_core.batch import PAGE_TOKENS, Batch, Sequence, Span
from engine_core.config.model import ModelConfig
from engine_core.ops.cuda import device
from engine_core.runner.engine import Engine
from engine_core.runner.model_runner import Runner
from engine_core.runner.overlap import Overlap
from wire_protocol.request import SamplingParams, TokenizedGenerateReqInput
from worker_host.heap import freeze_heap

STEPS = 24  # This many steps are timed for each batch.
LONGEST_PROMPT = 32768
QUANTIZED = {
    "AWQ": {"quant_method": "awq"},
    "FP8 blocks": {"quant_method": "fp8", "weight_block_size": [128, 128]},
}


class Subject(NamedTuple):
    model: str
    quantization: str | None = None
    decode_target: float | None = None
    prefill_targets: tuple[float | None, float | None] = (None, None)
    checkpoint: str | None = None  # This is a key of `QUANTIZED`.

    def __str__(self) -> str:
        form = self.quantization or self.checkpoint
        return f"{self.model} in {form}" if form else self.model


SUBJECTS = (
    Subject("Llama-3.1-8B", None, 0.8, (0.7, 0.55)),
    Subject("Qwen3-30B-A3B", None, 0.7),
    Subject("gpt-oss-20b", None, 0.7),
    Subject("Llama-3.1-8B", "fp8"),
    Subject("Qwen3-30B-A3B", "fp8"),
    Subject("Llama-3.1-8B", checkpoint="AWQ"),
    Subject("Qwen3-30B-A3B", checkpoint="FP8 blocks"),
)


def run(report: Report) -> None:
    """Each subject has a process. They compile side by side, and then take turns on the card."""
    if report.emulated:
        _Timer(report, SUBJECTS[1]).measure()
        return
    context = get_context("spawn")
    has_fp8 = torch.cuda.get_device_capability() >= device.FP8_CAPABILITY
    subjects = [each for each in SUBJECTS if has_fp8 or not each.quantization]
    pipes = [context.Pipe() for _ in subjects]
    processes = [
        context.Process(target=_compile_then_measure, args=(report, subject, theirs))
        for subject, (_, theirs) in zip(subjects, pipes, strict=True)
    ]
    for process, (_, theirs) in zip(processes, pipes, strict=True):
        process.start()
        theirs.close()
    for ours, _ in pipes:
        ours.poll(None)
    for subject, process, (ours, _) in zip(subjects, processes, pipes, strict=True):
        with report.attempt(str(subject)):
            ours.send_bytes(b"")
            process.join()
            assert not process.exitcode, f"its process ended with {process.exitcode}"


def _compile_then_measure(report: Report, subject: Subject, turn: Any) -> None:
    Runner(_load(subject, toy=False, layers=2)).warm_up()
    freeze_heap()
    torch.cuda.empty_cache()
    turn.send_bytes(b"")
    turn.recv_bytes()
    _Timer(report, subject).measure()


def _load(subject: Subject, toy: bool, layers: int | None = None) -> Engine:
    keys = MODELS[subject.model] | ({"num_hidden_layers": layers} if layers else {})
    if subject.checkpoint:
        keys["quantization_config"] = QUANTIZED[subject.checkpoint]
    with tempfile.TemporaryDirectory() as name:
        folder = write_config(keys, Path(name), toy)
        config = ModelConfig.load(folder, subject.quantization)
        return Engine(folder, config, 64 if layers or toy else None, "cuda", dummy=True)


class _Timer:
    def __init__(self, report: Report, subject: Subject) -> None:
        self._report, self._subject = report, subject
        self._limits = limits = card_limits(device.Gpu(0).device)
        report.detail(f"{subject}: limits", limits._asdict())
        if subject == SUBJECTS[0]:
            rates = f"{limits.bandwidth / 1e9:,.0f} GB/s, {limits.rate / 1e12:,.0f} TFLOP/s"
            report.row("The card's copy bandwidth and matrix rate", rates)
        started = time.perf_counter()
        self._engine = _load(subject, report.emulated)
        report.detail(f"{subject}: seconds to load", round(time.perf_counter() - started, 1))
        self._config = self._engine.config
        self._runner = Runner(self._engine)
        self._runner.warm_up()
        for piece in self._runner.pool.tensor.split(512):
            piece.normal_()  # This stands in for the KV of prompts.
        self._rng = random.Random(0)

    def measure(self) -> None:
        batches = {f"{streams} x 1,024": [1024] * streams for streams in (1, 8, 64, 256)}
        batches |= {f"{n} uneven": uneven_contexts(n, 750) for n in (64, 256)}
        batches["32k among 127 x 256"] = [32768] + [256] * 127
        prompts, steps = (4096, LONGEST_PROMPT), STEPS
        if self._report.emulated:
            batches, prompts, steps = {"2 uneven": [3, 20]}, (14,), 2
        room = self._runner.pool.pages // len(self._runner.pool.groups) * PAGE_TOKENS
        for label, contexts in [*batches.items()]:
            # A large model leaves too little memory for some, whose contexts are then halved.
            while sum(contexts) + len(contexts) * (STEPS + 2 * PAGE_TOKENS) > room:
                contexts = [-(-length // 2) for length in batches.pop(label)]
                batches[label := f"{label}, halved"] = contexts
        for label, contexts in batches.items():
            with self._report.attempt(f"{self._subject}, decode, {label}"):
                self._time_decode(label, contexts, steps)
        for tokens, target in zip(prompts, self._subject.prefill_targets, strict=False):
            with self._report.attempt(f"{self._subject}, prefill of {tokens:,}"):
                self._time_prefill(tokens, target)
        if self._subject == SUBJECTS[0]:
            self._time_variants()
        # This comes last, since the profiler slows every later launch.
        for label, contexts in batches.items():
            decoding = self._decode(self._streams(contexts))
            next(decoding)
            times = kernel_microseconds(lambda: [*islice(decoding, 4)])  # noqa: B023
            self._report.detail(f"{self._subject}: kernels of 4 decode steps, {label}", times)
        for tokens in prompts:
            times = kernel_microseconds(lambda: self._prefill(tokens))  # noqa: B023
            self._report.detail(f"{self._subject}: kernels of a prefill of {tokens}", times)

    @property
    def _windows(self) -> list[int | None]:
        return [spec.window for spec in self._config.cache_specs]

    def _time_decode(self, label: str, contexts: list[int], steps: int) -> None:
        seconds = self._step_seconds(self._decode(self._streams(contexts)), steps)
        config = self._config
        tokens = sum(min(n + steps // 2, w or 1 << 30) for n in contexts for w in self._windows)
        kv = tokens * config.kv_bytes_per_token / config.layers
        if experts := config.experts:
            config = replace(config, experts=replace(experts, count=self._experts_used(contexts)))
            self._report.detail(f"{self._subject}: experts used, {label}", config.experts.count)
        weights = replace(config, tied_embeddings=True).weight_bytes  # a step reads no embeddings
        share = (weights + kv) / self._limits.bandwidth / seconds
        self._row(f"decode, {label}", seconds, share, "the floor", self._subject.decode_target)

    def _time_prefill(self, tokens: int, target: float | None) -> None:
        seconds = statistics.median(self._prefill(tokens) for _ in range(5 if tokens < 9999 else 2))
        config = self._config
        inner = (
            config.experts.chosen * config.experts.inner_size
            if config.experts
            else config.intermediate_size
        )
        width = 2 * (config.heads + config.kv_heads) * config.head_dim + 3 * inner
        pairs = sum(min(w or tokens, tokens / 2) * tokens for w in self._windows)
        operations = 2 * tokens * config.layers * config.hidden_size * width
        operations += 4 * pairs * config.heads * config.head_dim
        share = operations / self._limits.rate / seconds
        self._row(f"prefill of {tokens:,}", seconds, share, "the matrix rate", target)

    def _time_variants(self) -> None:
        for streams in (1, 64):
            decoding = self._decode(self._streams([1024] * streams, top_p=0.9))
            self._row(f"decode with top-p, {streams} x 1,024", self._step_seconds(decoding, STEPS))
        for chunk in (64, 256, 1024):
            *streams, prompt = self._streams([1024] * 64 + [chunk])
            decoding = self._decode(streams, lambda: [Span(prompt, 0, chunk, 1)])  # noqa: B023
            self._row(f"64 x 1,024 beside a prompt of {chunk}", self._step_seconds(decoding, 12))

    def _row(
        self,
        figure: str,
        seconds: float,
        share: float = 0,
        of: str = "",
        target: float | None = None,
    ) -> None:
        measured = f"{seconds * 1e3:,.2f} ms" + (f", {share:.0%} of {of}" if of else "")
        judged = (f"{target:.0%}", share >= target) if target else ()
        self._report.row(f"{self._subject}, {figure}", measured, *judged)

    def _streams(self, contexts: list[int], **params: Any) -> list[Sequence]:
        """Makes streams that sample at temperature 1, on pages from all over the pool."""
        free = self._rng.sample(range(self._runner.pool.pages), self._runner.pool.pages)
        sequences = []
        for seed, length in enumerate(contexts):
            tokens = self._rng.choices(range(self._config.vocab_size), k=length)
            sampling = SamplingParams(max_new_tokens=999, seed=seed, **params)
            request = TokenizedGenerateReqInput(input_ids=tokens, sampling_params=sampling)
            cells = -(-(length + STEPS + 8) // PAGE_TOKENS) * len(self._runner.pool.groups)
            pages = [free.pop() for _ in range(cells)]
            sequences.append(Sequence(request, tokens, length - 1, pages=pages))
        return sequences

    def _decode(self, streams: list[Sequence], beside: Any = list) -> Iterator[float]:
        """Steps them as a rank does, and yields the time at which each step's tokens arrive."""
        overlap, ahead = Overlap(self._runner), 0
        while True:
            ends = [len(each.tokens) + ahead for each in streams]
            spans = [
                Span(each, end - 1, end, 1, bool(ahead))
                for each, end in zip(streams, ends, strict=True)
            ]
            if ended := overlap.run(Batch(spans + beside())):
                for sequence, result in zip(streams, ended[1], strict=False):
                    sequence.tokens.append(result.drawn[0].id)
                yield time.perf_counter()
            ahead = 1

    def _step_seconds(self, decoding: Iterator[float], steps: int) -> float:
        times = [*islice(decoding, 2, steps + 2)]
        return statistics.mean(later - earlier for earlier, later in pairwise(times))

    def _prefill(self, tokens: int) -> float:
        """Returns the time to the first token."""
        (sequence,), size = self._streams([tokens]), self._engine.step_tokens
        sequence.prompt_length = tokens
        overlap = Overlap(self._runner)
        self._engine.ops.mark()()
        started = time.perf_counter()
        for start in range(0, tokens, size):
            end = min(start + size, tokens)
            overlap.run(Batch([Span(sequence, start, end, int(end == tokens))]))
        assert overlap.run(None)[1][0].drawn
        return time.perf_counter() - started

    def _experts_used(self, contexts: list[int]) -> float:
        """Returns the mean number of experts that a layer reads, in a step that is not a graph."""
        engine, used = self._engine, []
        graphs, mix = engine.graphs, engine.ops.mix

        def counting(x: torch.Tensor, scores: torch.Tensor, *rest: Any) -> None:
            used.append(len(scores.topk(self._config.experts.chosen).indices.unique()))
            mix(x, scores, *rest)

        engine.graphs, engine.ops.mix = None, counting
        spans = [Span(s, len(s.tokens) - 1, len(s.tokens), 1) for s in self._streams(contexts)]
        self._runner.run(Batch(spans))
        engine.graphs, engine.ops.mix = graphs, mix
        return statistics.mean(used)
