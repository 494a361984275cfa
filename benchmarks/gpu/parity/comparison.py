"""One family against transformers, in each of its weight formats."""

import fcntl
import gc
import random
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch
import transformers
from torch import Tensor

from benchmarks.gpu.parity import reference, steps
from benchmarks.gpu.parity.driver import Driver, Observation
from benchmarks.gpu.parity.families import FAMILIES, shortened, weight_formats
from benchmarks.gpu.parity.tolerance import limits, row_errors
from benchmarks.gpu.parity.weights import random_model, write_checkpoint
from benchmarks.gpu.report import Report
from engine_core.config.model import ModelConfig
from engine_core.runner.engine import Engine
from engine_core.runner.model_runner import Runner

PROBES = 32  # The logprobs of this many tokens are compared at each row.
REFERENCES_AT_ONCE = 3  # each takes up to 13 GB of the card
CPU_THREADS = 2


def check_family(report: Report, family: str) -> None:
    with tempfile.TemporaryDirectory() as folder:
        comparison = Comparison(report, family, Path(folder))
        for weight_format in weight_formats(family):
            with report.attempt(figure := f"{family} in {weight_format}"):
                comparison.check(figure, weight_format)


def full_pool(report: Report) -> None:
    """Its offsets are far beyond 32 bits, and its steps get only the memory that it left."""
    with tempfile.TemporaryDirectory() as folder:
        comparison = Comparison(report, "llama", Path(folder))
        comparison.check("The last pages of a full pool", "bf16", fills_card=True)


class Comparison:
    def __init__(self, report: Report, family: str, folder: Path) -> None:
        torch.set_num_threads(CPU_THREADS)
        transformers.logging.disable_progress_bar()
        self._report = report
        self._folder = folder
        self._device = "cpu" if report.emulated else "cuda"
        self._sizes = steps.TOY if report.emulated else steps.REAL
        self._config = shortened(family, folder, report.emulated)
        self._probes = random.Random(0).sample(range(self._config["vocab_size"]), PROBES)
        self._lock = report.path.with_name(f"{list(FAMILIES).index(family) % REFERENCES_AT_ONCE}")
        self._texts: list[list[int]] = []
        self._references: dict[str, Tensor] = {}

    def check(self, figure: str, weight_format: str, fills_card: bool = False) -> None:
        is_fp8 = weight_format == "fp8"
        folder = self._folder / ("bf16" if is_fp8 else weight_format)
        if not folder.exists():
            with _phase(f"{figure}: checkpoint"):
                write_checkpoint(self._config, self._device, folder, weight_format == "mxfp4")
        with _phase(f"{figure}: engine and steps"):
            seen = self._observe(folder, "fp8" if is_fp8 else None, fills_card)
        exact = self._reference(figure, "fp32", seen)
        theirs = row_errors(self._reference(figure, "fp8" if is_fp8 else "bf16", seen), exact)
        ours = row_errors(torch.tensor([each.logprobs for each in seen]), exact)

        found = limits([each.case for each in seen], ours, theirs)
        found.sort(key=lambda limit: -limit.used)
        errors = {what: f"{error:.4f} of {allowed:.4f}" for what, error, allowed in found}
        self._report.detail(figure, errors)
        measured = (
            f"error {ours.median():.3f}, worst {ours.max():.3f} (transformers' "
            f"{theirs.median():.3f}, {theirs.max():.3f}); {found[0].used:.0%} at {found[0].what}"
        )
        self._report.verdict(figure, measured, "100% of each limit", found[0].used <= 1)

    def _observe(
        self, folder: Path, quantization: str | None, fills_card: bool
    ) -> list[Observation]:
        config, used = ModelConfig.load(folder, quantization), self._sizes.pages
        pages, share = (None, 1.0) if fills_card else (used, None)
        runner = Runner(Engine(folder, config, pages, "cuda", gpu_share=share))
        runner.warm_up()
        pool = runner.pool
        print(f"{config.family}: {pool.pages:,} pages, {pool.tensor.nbytes / 2**30:.1f} GiB")
        with torch.inference_mode():
            pool.tensor.fill_(torch.nan)
        last, used = pool.pages - 1, used * len(pool.groups)
        free = [*random.Random(0).sample(range(pool.pages - used, last), used - 1), last]
        driver = Driver(runner, free, config.vocab_size, self._probes, self._texts)
        steps.run_steps(driver, self._sizes)
        return driver.observations

    def _reference(self, figure: str, precision: str, seen: list[Observation]) -> Tensor:
        if precision not in self._references:
            places = [(each.text, each.position) for each in seen]
            with self._lock.open("w") as lock:
                fcntl.flock(lock, fcntl.LOCK_EX)
                with _phase(f"{figure}: transformers in {precision}"):
                    self._references[precision] = reference.logprobs(
                        random_model(self._config, self._device),
                        precision,
                        self._texts,
                        places,
                        self._probes,
                    )
        return self._references[precision]


@contextmanager
def _phase(name: str) -> Iterator[None]:
    """Logs its time, and gives its memory back to the card, which other processes share."""
    _release_memory()  # in case the last phase failed
    if torch.cuda.is_initialized():
        torch.cuda.reset_peak_memory_stats()  # or an engine would take them for its own step's
    started = time.perf_counter()
    yield
    peak = torch.cuda.max_memory_reserved() / 2**30 if torch.cuda.is_initialized() else 0
    _release_memory()
    print(f"{name} took {time.perf_counter() - started:.1f} s and {peak:.1f} GiB")


def _release_memory() -> None:
    gc.collect()
    torch.cuda.empty_cache()
