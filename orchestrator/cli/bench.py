"""`twinpool bench` is the load generator."""

from pathlib import Path
from typing import Annotated

import msgspec
import typer

from orchestrator.cli.flags import InputScale, OutputScale, TimeScale, positive
from wire_protocol.config.settings import ENV_PREFIX
from wire_protocol.errors import StartupError

DEFAULT_CONCURRENCY = 8


def bench(
    url: Annotated[str, typer.Argument(metavar="URL", help="Such as http://127.0.0.1:8000.")],
    requests: Annotated[
        int | None, positive("N", "How many to send.  [default: 32, or a whole trace]")
    ] = None,
    rate: Annotated[float | None, positive("R", "Mean arrivals, in requests a second.")] = None,
    concurrency: Annotated[
        int | None,
        positive("N", f"Requests kept running, with no --rate.  [default: {DEFAULT_CONCURRENCY}]"),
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
    ttft_target: Annotated[float, positive("S", "Goodput's limit on TTFT.")] = 2.0,
    gap_target: Annotated[float, positive("S", "Goodput's limit on a request's mean gap.")] = 0.1,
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
    timeout: Annotated[float, positive("S", "How long one request may take.")] = 600.0,
    as_json: Annotated[bool, typer.Option("--json", help="Print the report as JSON.")] = False,
) -> None:
    """Load any OpenAI-compatible server, and report latency, throughput and goodput."""
    import uvloop

    from orchestrator.tools.bench.load import Endpoint, run_load
    from orchestrator.tools.bench.report import GoodputTargets, print_report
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
    report = uvloop.run(
        run_load(endpoint, workload, limit, GoodputTargets(ttft_target, gap_target))
    )
    if as_json:
        print(msgspec.json.format(msgspec.json.encode(report)).decode())
    else:
        print_report(report)
    if not report.completed:
        raise typer.Exit(1)
