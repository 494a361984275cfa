"""The `twinpool` command. Each subcommand imports its own code, which keeps `--help` quick."""

import math
import os
import sys
from pathlib import Path
from typing import Annotated, Any

import msgspec
import typer

from orchestrator.cli.clients import commands as clients
from orchestrator.cli.flags import HintingCommand, with_settings
from wire_protocol.config.settings import (
    ENV_PREFIX,
    ModelOptions,
    RouteSettings,
    ServeSettings,
    WorkerSettings,
)
from wire_protocol.config.sources import load_settings
from wire_protocol.errors import StartupError

ConfigFile = Annotated[
    Path | None,
    typer.Option(
        envvar=ENV_PREFIX + "CONFIG", metavar="FILE", help="A YAML or TOML file of options."
    ),
]

DEFAULT_CONCURRENCY = 8

app = typer.Typer(
    help="Serve an LLM from a prefill pool and a decode pool.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)


def _show_version(asked: bool) -> None:
    if asked:
        from orchestrator.version import version

        print("twinpool", version())
        raise typer.Exit


@app.callback()
def _before_any_command(
    _: Annotated[
        bool,
        typer.Option("--version", callback=_show_version, is_eager=True, help="Print the version."),
    ] = False,
) -> None:
    pass


@app.command(cls=HintingCommand)
@with_settings(ServeSettings)
def serve(config: ConfigFile = None, **flags: Any) -> None:
    """Serve MODEL over HTTP, with both pools as Ray actors.

    Each option can also come from the config file, or from a variable such as TWINPOOL_DP_SIZE.
    """
    settings = load_settings(flags, os.environ, config, ServeSettings)
    from orchestrator.api.http.listener import listen

    listener = listen(settings, settings.grpc_port)
    from orchestrator.server.on_ray import RayServer

    RayServer(settings, listener).run()


@app.command(cls=HintingCommand)
@with_settings(WorkerSettings)
def worker(config: ConfigFile = None, **flags: Any) -> None:
    """Run one worker group of MODEL with no Ray, under `twinpool route` or an SGLang router."""
    settings = load_settings(flags, os.environ, config, WorkerSettings)
    from orchestrator.api.http.listener import listen

    listener = listen(settings)
    from orchestrator.standalone.server import WorkerServer

    WorkerServer(settings, listener).run()


@app.command(cls=HintingCommand)
@with_settings(RouteSettings)
def route(config: ConfigFile = None, **flags: Any) -> None:
    """Run the router alone, before Twinpool, SGLang or vLLM workers."""
    settings = load_settings(flags, os.environ, config, RouteSettings)
    from orchestrator.api.http.listener import listen

    listener = listen(settings, settings.grpc_port)
    from orchestrator.server.listed import RouteServer

    RouteServer(settings, listener).run()


def _positive(value: float | None) -> float | None:
    if value is not None and not 0 < value < math.inf:
        raise typer.BadParameter("it must be above 0")
    return value


def _number(metavar: str, described: str) -> Any:
    return typer.Option(metavar=metavar, help=described, callback=_positive)


TimeScale = Annotated[float | None, _number("X", "Multiplies the trace's times; 0.5 is faster.")]
InputScale = Annotated[float | None, _number("X", "Multiplies the trace's prompt lengths.")]
OutputScale = Annotated[float | None, _number("X", "Multiplies the trace's output lengths.")]


@app.command()
def bench(
    url: Annotated[str, typer.Argument(metavar="URL", help="Such as http://127.0.0.1:8000.")],
    requests: Annotated[
        int | None, _number("N", "How many to send.  [default: 32, or a whole trace]")
    ] = None,
    rate: Annotated[float | None, _number("R", "Mean arrivals, in requests a second.")] = None,
    concurrency: Annotated[
        int | None,
        _number("N", f"Requests kept running, with no --rate.  [default: {DEFAULT_CONCURRENCY}]"),
    ] = None,
    input_len: Annotated[
        str | None, typer.Option(metavar="N[-M]", help="Prompt tokens.  [default: 64-256]")
    ] = None,
    output_len: Annotated[
        str | None, typer.Option(metavar="N[-M]", help="Output tokens.  [default: 32-128]")
    ] = None,
    seed: Annotated[int, typer.Option(metavar="N", help="Fixes the lengths and arrivals.")] = 0,
    trace: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Replay a Mooncake or Azure trace.")
    ] = None,
    time_scale: TimeScale = None,
    input_scale: InputScale = None,
    output_scale: OutputScale = None,
    ttft_target: Annotated[float, _number("S", "Goodput's limit on TTFT.")] = 2.0,
    gap_target: Annotated[float, _number("S", "Goodput's limit on a request's mean gap.")] = 0.1,
    model: Annotated[
        str | None, typer.Option(metavar="NAME", help="By default, the first that is listed.")
    ] = None,
    api_key: Annotated[
        str | None,
        typer.Option(metavar="TEXT", envvar=ENV_PREFIX + "API_KEY", help="The bearer token."),
    ] = None,
    chat: Annotated[bool, typer.Option("--chat", help="Send chats, not completions.")] = False,
    ignore_eos: Annotated[
        bool, typer.Option(help="Send `ignore_eos`, so that outputs reach their length.")
    ] = True,
    timeout: Annotated[float, _number("S", "How long one request may take.")] = 600.0,
    as_json: Annotated[bool, typer.Option("--json", help="Print the report as JSON.")] = False,
) -> None:
    """Load any OpenAI-compatible server, and report latency, throughput and goodput."""
    import uvloop

    from orchestrator.tools.bench.load import Endpoint, run_load
    from orchestrator.tools.bench.report import Targets, print_report
    from orchestrator.tools.bench.workload import at_rate, parse_lengths, synthetic_mix
    from orchestrator.tools.workloads import read_trace

    if sum(map(bool, (rate, concurrency, time_scale))) > 1:
        raise StartupError("--rate, --concurrency and --time-scale each set the pace. Give one.")
    if trace:
        if input_len or output_len or seed:
            raise StartupError("--input-len, --output-len and --seed do not apply to --trace.")
        pace = 0 if concurrency else time_scale or 1
        workload = read_trace(trace, requests, pace, input_scale or 1, output_scale or 1)
        workload = at_rate(workload, rate) if rate else workload
    elif time_scale or input_scale or output_scale:
        raise StartupError("--time-scale, --input-scale and --output-scale need --trace.")
    else:
        inputs = parse_lengths(input_len or "64-256", "--input-len")
        outputs = parse_lengths(output_len or "32-128", "--output-len")
        workload = synthetic_mix(requests or 32, rate, inputs, outputs, seed)
    endpoint = Endpoint(
        url=url, model=model, api_key=api_key, chat=chat, ignore_eos=ignore_eos, timeout=timeout
    )
    limit = concurrency if rate or trace else concurrency or DEFAULT_CONCURRENCY
    report = uvloop.run(run_load(endpoint, workload, limit, Targets(ttft_target, gap_target)))
    if as_json:
        print(msgspec.json.format(msgspec.json.encode(report)).decode())
    else:
        print_report(report)
    if not report.completed:
        raise typer.Exit(1)


@app.command()
def plan(
    model: Annotated[
        str, typer.Argument(metavar="MODEL", help="A hub name, a folder or a config.json.")
    ],
    trace: Annotated[Path, typer.Option(metavar="FILE", help="A Mooncake or Azure trace.")],
    workers: Annotated[int, _number("N", "Workers in both pools together.")],
    gpu: Annotated[
        str | None, typer.Option(metavar="NAME", help="Estimate for this GPU.  [default: h100]")
    ] = None,
    tp_size: Annotated[int | None, _number("N", "GPUs in each worker.  [default: 1]")] = None,
    profile: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Instead, a server's GET /profile.")
    ] = None,
    revision: Annotated[str | None, typer.Option(metavar="TEXT", help="As in serve.")] = None,
    hf_overrides: Annotated[str | None, typer.Option(metavar="JSON", help="As in serve.")] = None,
    ttft_target: Annotated[float | None, _number("S", "As in serve.")] = None,
    gap_target: Annotated[float | None, _number("S", "As in serve.")] = None,
    requests: Annotated[
        int | None, _number("N", "Replay the first N.  [default: an excerpt of a long trace]")
    ] = None,
    time_scale: TimeScale = None,
    input_scale: InputScale = None,
    output_scale: OutputScale = None,
    jobs: Annotated[int | None, _number("N", "Processes.  [default: one for each core]")] = None,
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


for _command in (clients.status, clients.drain, clients.chat):
    app.command()(_command)


def main() -> None:
    status = 0
    try:
        app(prog_name="twinpool")
    except StartupError as error:
        print("twinpool:", *str(error).splitlines(), file=sys.stderr)
        status = 1
    except SystemExit as ending:
        status = int(ending.code or 0)
    # A normal exit would wait for the threads of an interrupted download.
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(status)
