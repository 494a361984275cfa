"""`twinpool plan`: from its options to a recommendation."""

import json
import multiprocessing
import os
import shlex
import signal
import sys
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeElapsedColumn

from engine_core.batch import PAGE_TOKENS
from engine_core.config.model import ModelConfig
from engine_core.loading.model_files import fetch_model, read_json
from orchestrator.router.policy.targets import Targets
from orchestrator.router.profile import Profile
from orchestrator.tools.planner.replay import Arrangement
from orchestrator.tools.planner.report import PlanReport
from orchestrator.tools.planner.roofline import estimate
from orchestrator.tools.planner.search import (
    PRECISION,
    Curve,
    Study,
    Task,
    goodput,
    least_requests,
    sweep,
)
from orchestrator.tools.workloads import Item
from wire_protocol.config.settings import ModelOptions
from wire_protocol.errors import StartupError

_AS_PUBLISHED = ModelOptions()
MOST_WORKERS = 1024
MOST_PROCESSES = 16  # No more arrangements than this are tried at once.
DEFAULT_GPU = "h100"


@dataclass(frozen=True, kw_only=True)
class Question:
    model: str
    workers: int
    gpu: str | None
    tp_size: int | None
    profile: Path | None
    targets: Targets
    requests: int | None
    jobs: int | None
    model_options: ModelOptions = _AS_PUBLISHED


def make_plan(question: Question, trace: list[Item]) -> PlanReport:
    if not 2 <= question.workers <= MOST_WORKERS:
        raise StartupError(f"--workers must be from 2 to {MOST_WORKERS}.")
    config = load_config(question.model, question.model_options)
    profile, hardware = _hardware(question, config)
    pages, groups = profile.page_pool(PAGE_TOKENS)
    context = min(config.max_positions, groups.longest(pages) * PAGE_TOKENS)
    taken = trace[: question.requests]
    fits = fitting(taken, context)
    least = len(fits) if question.requests else least_requests(fits, question.workers)
    study = Study(fits, profile, question.targets, least)
    curves = _measure(study, question.workers, question.jobs)
    rates = {arrangement: goodput(curve) for arrangement, curve in curves.items()}
    splits = [arrangement for arrangement in rates if arrangement.disaggregate == "always"]
    # Auto comes first, and wins a tie or a loss by one step: it alone follows the traffic.
    best = next(choice for choice in rates if rates[choice] * PRECISION**1.5 >= max(rates.values()))
    return PlanReport(
        model=question.model,
        hardware=hardware,
        workers=question.workers,
        profile=profile,
        requests_in_trace=len(trace),
        requests=len(study.items),
        too_long=len(taken) - len(fits),
        context_length=context,
        too_slow_alone=study.too_slow_alone(),
        recorded_rate=study.recorded_rate,
        ttft_target_s=study.targets.ttft,
        shortest_ttft_target_s=study.targets.first_token(profile.costs, 1),
        gap_target_s=study.targets.token_gap(profile.costs),
        goodput={choice.name: rate for choice, rate in rates.items()},
        curves={choice.name: list(curve.items()) for choice, curve in curves.items()},
        best_split=max(splits, key=rates.__getitem__).name,
        recommended=best.name if rates[best] else None,
        serve=_serve_line(question, best) if rates[best] else None,
    )


def load_config(model: str, options: ModelOptions = _AS_PUBLISHED) -> ModelConfig:
    path = Path(model).expanduser()
    # A plan may use the model's longest context, even where `serve` must be asked for it.
    load = partial(ModelConfig.load, overrides=options.hf_overrides, max_model_len=sys.maxsize)
    if not path.is_file():
        found = fetch_model(model, weights=False, revision=options.revision)
        return load(found)
    if options.revision:
        raise StartupError(
            f"The model {model} is a file, so it has no revision {options.revision}."
        )
    with tempfile.TemporaryDirectory() as folder:
        (Path(folder) / "config.json").write_text(json.dumps(read_json(path)))
        return load(Path(folder))


def fitting(items: list[Item], context: int) -> list[Item]:
    fits = [item for item in items if item.input_tokens + item.output_tokens <= context]
    if not fits:
        raise StartupError(f"No request fits in {context:,} tokens. Lower --input-scale.")
    if fits[0].arrival == fits[-1].arrival:
        raise StartupError("The trace needs requests that arrive at different times.")
    return fits


def _hardware(question: Question, config: ModelConfig) -> tuple[Profile, str]:
    if not question.profile:
        gpu, tp_size = question.gpu or DEFAULT_GPU, question.tp_size or 1
        return estimate(config, gpu, tp_size), f"{tp_size} x {gpu} each, by a roofline estimate"
    if question.gpu or question.tp_size:
        raise StartupError("--profile stands for the hardware. Leave out --gpu and --tp-size.")
    profile = Profile.load(question.profile)
    measured = f", measured on {profile.model}" if profile.model else ""
    return profile, f"{question.profile}{measured}"


def _measure(study: Study, workers: int, jobs: int | None) -> dict[Arrangement, Curve]:
    console = Console(stderr=True)
    columns = "Simulating", BarColumn(), MofNCompleteColumn(), "arrangements", TimeElapsedColumn()
    progress = Progress(*columns, console=console, transient=True, disable=not console.is_terminal)
    bar = progress.add_task("", total=0)

    def measure(tasks: list[Task]) -> Iterator[Curve]:
        progress.update(bar, total=progress.tasks[0].completed + len(tasks))
        for curve in pool.imap(study.curve, tasks):
            progress.advance(bar)
            yield curve

    processes = min(jobs or len(os.sched_getaffinity(0)), MOST_PROCESSES)
    ignore_ctrl_c = signal.SIGINT, signal.SIG_IGN  # This process gets it, and ends the others.
    with multiprocessing.Pool(processes, signal.signal, ignore_ctrl_c) as pool, progress:
        return sweep(workers, study.estimate, measure)


def _serve_line(question: Question, arrangement: Arrangement) -> str:
    path = Path(question.model).expanduser()
    overrides = question.model_options.hf_overrides
    options = {
        "--revision": question.model_options.revision,
        "--hf-overrides": overrides and json.dumps(overrides),
        "--prefill": arrangement.prefill,
        "--decode": arrangement.decode,
        "--disaggregate": arrangement.disaggregate,
        "--tp-size": question.tp_size,
        "--ttft-target": question.targets.ttft,
        "--gap-target": question.targets.gap,
    }
    words = [str(word) for option in options.items() if option[1] for word in option]
    model = str(path.parent) if path.is_file() else question.model
    return shlex.join(["twinpool", "serve", model, *words])
