"""`twinpool plan` is the capacity planner."""

from pathlib import Path
from typing import Annotated

import msgspec
import typer

from orchestrator.cli.flags import InputScale, OutputScale, TimeScale, positive
from wire_protocol.config.settings import ModelOptions
from wire_protocol.config.sources import load_settings


def plan(
    model: Annotated[
        str, typer.Argument(metavar="MODEL", help="A hub name, a folder or a config.json.")
    ],
    trace: Annotated[Path, typer.Option(metavar="FILE", help="A Mooncake or Azure trace.")],
    workers: Annotated[int, positive("N", "Workers in both pools together.")],
    gpu: Annotated[
        str | None, typer.Option(metavar="NAME", help="Estimate for this GPU.  [default: h100]")
    ] = None,
    tp_size: Annotated[int | None, positive("N", "GPUs in each worker.  [default: 1]")] = None,
    profile: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Instead, a server's GET /profile.")
    ] = None,
    revision: Annotated[str | None, typer.Option(metavar="TEXT", help="As in serve.")] = None,
    hf_overrides: Annotated[str | None, typer.Option(metavar="JSON", help="As in serve.")] = None,
    ttft_target: Annotated[float | None, positive("S", "As in serve.")] = None,
    gap_target: Annotated[float | None, positive("S", "As in serve.")] = None,
    requests: Annotated[
        int | None, positive("N", "Replay the first N.  [default: an excerpt of a long trace]")
    ] = None,
    time_scale: TimeScale = None,
    input_scale: InputScale = None,
    output_scale: OutputScale = None,
    jobs: Annotated[int | None, positive("N", "Processes.  [default: one for each core]")] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print the plan as JSON.")] = False,
) -> None:
    """Simulate each split of the workers on a trace, and recommend how to serve it."""
    from orchestrator.router.policy.targets import Targets
    from orchestrator.tools.planner.plan import Question, make_plan
    from orchestrator.tools.planner.report import print_plan
    from orchestrator.tools.workloads import read_trace

    items = read_trace(trace, None, time_scale or 1, input_scale or 1, output_scale or 1)
    given = {"revision": revision, "hf_overrides": hf_overrides}
    question = Question(
        model=model,
        model_options=load_settings(given, {}, kind=ModelOptions),
        workers=workers,
        gpu=gpu,
        tp_size=tp_size,
        profile=profile,
        targets=Targets(ttft_target, gap_target),
        requests=requests,
        jobs=jobs,
    )
    outcome = make_plan(question, items)
    if as_json:
        print(msgspec.json.format(msgspec.json.encode(outcome)).decode())
    else:
        print_plan(outcome)
