"""The stage that finds the card's table of tilings. Other processes compile while this one times.

It rewrites that table in engine_core/ops/cuda/tilings/, so later stages use what it found.
`SWEEP_ONLY` may hold a pattern for the names of the entries to sweep.
"""

import json
import os
import re
import tempfile
from concurrent.futures import Future, ProcessPoolExecutor, wait
from dataclasses import replace
from multiprocessing import get_context
from pathlib import Path
from statistics import geometric_mean
from typing import Any

import torch

from benchmarks.gpu import sweep_space
from benchmarks.gpu.models import MODELS, write_config
from benchmarks.gpu.report import Report
from benchmarks.gpu.sweep_cases import Case
from benchmarks.gpu.sweep_space import Entry
from benchmarks.gpu.timing import graph_seconds
from engine_core.config.model import ModelConfig
from engine_core.ops.cuda import device
from engine_core.ops.cuda.tuning import Tuning

REFINED = 2  # This many of the best candidates are refined.
TOLERANCE = 0.1  # This fraction of the norm must allow for torch's rounding of inputs to fp8.

Tiling = tuple[int, ...] | None  # None is the default, which for a linear layer is torch's product


def run(report: Report) -> None:
    gpu, configs = device.Gpu(0), []
    for keys in MODELS.values():
        with tempfile.TemporaryDirectory() as folder:
            configs.append(ModelConfig.load(write_config(keys, Path(folder), report.emulated)))
    space = sweep_space.toy_entries if report.emulated else sweep_space.entries
    entries = [e for e in space(*configs) if gpu.has_fp8 or "fp8" not in e.name]
    entries = [e for e in entries if re.search(os.environ.get("SWEEP_ONLY", ""), e.name)]
    with _Compilers(gpu, report.emulated) as compilers:
        sweep = _Sweep(report, gpu)
        compiling = [compilers.start(entry, entry.candidates) for entry in entries]
        refining = []
        for entry, jobs in zip(entries, compiling, strict=True):
            with report.attempt(entry.name):
                wait(jobs)
                field, values = entry.refined
                best = [each for each in sweep.race(entry, [None, *entry.candidates]) if each]
                more = [each._replace(**{field: v}) for each in best[:REFINED] for v in values]
                refining.append((entry, more, compilers.start(entry, more)))
        for entry, more, jobs in refining:
            with report.attempt(entry.name):
                wait(jobs)
                sweep.race(entry, more)
                sweep.conclude(entry)
    report.row("Tilings swept", f"{sweep.tried} for {len(entries)} entries")
    report.verdict("Tilings that gave wrong results", f"{sweep.wrong}", "none", not sweep.wrong)


class _Sweep:
    def __init__(self, report: Report, gpu: device.Gpu) -> None:
        self.tried, self.wrong = 0, 0
        self._report, self._gpu = report, gpu
        self._tilings: dict[str, Any] = Tuning(gpu.capability, gpu.processors).tilings
        self._times: dict[str, dict[Tiling, list[float]]] = {}

    def race(self, entry: Entry, candidates: list[Any]) -> list[Any]:
        """Returns every candidate that has run so far, by the geometric mean of its times."""
        times = self._times.setdefault(entry.name, {})
        own: dict[Tiling, list[float]] = {candidate: [] for candidate in candidates}
        for case in entry.cases:
            case = replace(case, gpu=self._gpu)  # The copy's data is freed before the next case.
            expected = case.work(self._tuning(entry.name, None))().float()
            for candidate in [*own]:
                try:
                    work = case.work(self._tuning(entry.name, candidate))
                    error = (work().float() - expected).norm() / expected.norm()
                except Exception as failure:  # Most often it needs too much shared memory.
                    print(entry.name, candidate, repr(failure)[:200])
                    del own[candidate]
                    continue
                if error < TOLERANCE:
                    own[candidate].append(graph_seconds(work) / case.layers * 1e6)
                else:
                    print(entry.name, candidate, f"is off by {error:.3f} on {case.label}")
                    self.wrong += 1
                    del own[candidate]
        self.tried += len(candidates)
        times |= own
        ranked = sorted(times, key=lambda candidate: geometric_mean(times[candidate]))
        self._tilings[entry.name] = ranked[0]
        self._save(self._tuning(entry.name, ranked[0]))
        by_candidate = {str(c and tuple(c)): [round(t, 1) for t in times[c]] for c in ranked}
        self._report.detail(
            entry.name, {"cases": [c.label for c in entry.cases], "us": by_candidate}
        )
        return ranked

    def conclude(self, entry: Entry) -> None:
        """Times the best candidate's yardsticks."""
        best = self._times[entry.name][self._tilings[entry.name]]
        for case, ours in zip(entry.cases, best, strict=True):
            if "gate and up" not in entry.name and (
                other := replace(case, gpu=self._gpu).yardstick()
            ):
                theirs = graph_seconds(other[1]) / case.layers * 1e6
                times = {"ours": round(ours, 1), other[0]: round(theirs, 1)}
                self._report.detail(f"{entry.name}, {case.label}, us", times)

    def _save(self, tuning: Tuning) -> None:
        self._report.detail("tilings", tuning.tilings)
        if not self._report.emulated:
            lines = (f'  "{name}": {json.dumps(best)}' for name, best in tuning.tilings.items())
            tuning.path.write_text("{\n" + ",\n".join(lines) + "\n}\n")

    def _tuning(self, name: str, candidate: Tiling) -> Tuning:
        tuning = Tuning(self._gpu.capability, self._gpu.processors)
        tilings = self._tilings | {name: candidate}
        tuning.tilings = {name: tiling for name, tiling in tilings.items() if tiling}
        return tuning


class _Compilers(ProcessPoolExecutor):
    """Fills Triton's cache on disk, without touching the card."""

    def __init__(self, gpu: device.Gpu, emulated: bool) -> None:
        workers = max(len(os.sched_getaffinity(0)) - 1, 1)
        super().__init__(workers, get_context("spawn"), _become_compiler, (gpu.capability,))
        self._emulated = emulated

    def start(self, entry: Entry, candidates: list[Any]) -> list[Future[None]]:
        if self._emulated:
            return []
        return [self.submit(_compile, entry.name, entry.cases, each) for each in candidates]


def _become_compiler(capability: int) -> None:
    from tests.support.compile_kernels import compile_instead_of_launching

    torch.set_num_threads(1)
    compile_instead_of_launching(capability)


def _compile(name: str, cases: list[Case], candidate: list[int]) -> None:
    gpu = device.Gpu(0)
    tuning = Tuning(gpu.capability, gpu.processors)
    tuning.tilings = {name: candidate}
    for case in cases:
        replace(case, gpu=gpu, layers=1).work(tuning)()
