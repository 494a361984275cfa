"""Turns a run's answers into figures."""

import itertools
import math
import statistics
from collections import Counter

import msgspec
from rich.console import Console
from rich.table import Table

from orchestrator.tools.bench.client import Answer, Failure

REASONS_SHOWN = 10


class GoodputTargets(msgspec.Struct, frozen=True):
    ttft_s: float
    gap_s: float

    def met_by(self, answer: Answer) -> bool:
        first, last = answer.times[0], answer.times[-1]
        mean_gap = (last - first) / max(1, answer.output_tokens - 1)
        return first <= self.ttft_s and mean_gap <= self.gap_s


class Spread(msgspec.Struct):
    mean: float
    p50: float
    p90: float
    p99: float
    max: float


class Report(msgspec.Struct, kw_only=True):
    model: str
    requests: int
    completed: int
    failed: int
    failures: dict[str, int]
    duration_s: float
    input_tokens: int
    output_tokens: int
    requests_per_s: float
    input_tokens_per_s: float
    output_tokens_per_s: float
    targets: GoodputTargets
    met_targets: int
    goodput_per_s: float
    ttft_s: Spread | None
    gap_s: Spread | None
    latency_s: Spread | None


def spread(values: list[float]) -> Spread | None:
    """Takes percentiles by nearest rank, so each is a value that was measured."""
    if not values:
        return None
    ordered = sorted(values)
    ranks = (math.ceil(len(ordered) * percent / 100) for percent in (50, 90, 99, 100))
    return Spread(statistics.fmean(ordered), *(ordered[rank - 1] for rank in ranks))


def summarize(
    model: str, outcomes: list[Answer | Failure], seconds: float, targets: GoodputTargets
) -> Report:
    answers = [outcome for outcome in outcomes if isinstance(outcome, Answer)]
    failures = Counter(str(outcome) for outcome in outcomes if isinstance(outcome, Failure))
    input_tokens = sum(answer.input_tokens for answer in answers)
    output_tokens = sum(answer.output_tokens for answer in answers)
    met_targets = sum(map(targets.met_by, answers))
    gaps = [end - start for answer in answers for start, end in itertools.pairwise(answer.times)]
    return Report(
        model=model,
        requests=len(outcomes),
        completed=len(answers),
        failed=failures.total(),
        failures=dict(failures.most_common()),
        duration_s=seconds,
        input_tokens=input_tokens,
        output_tokens=output_tokens,
        requests_per_s=len(answers) / seconds,
        input_tokens_per_s=input_tokens / seconds,
        output_tokens_per_s=output_tokens / seconds,
        targets=targets,
        met_targets=met_targets,
        goodput_per_s=met_targets / seconds,
        ttft_s=spread([answer.times[0] for answer in answers]),
        gap_s=spread(gaps),
        latency_s=spread([answer.times[-1] for answer in answers]),
    )


def print_report(report: Report) -> None:
    console = Console(markup=False, emoji=False, highlight=False, soft_wrap=True)
    console.print(
        f"{report.model}: {report.completed} of {report.requests} requests completed "
        f"in {report.duration_s:.1f} s\n"
    )
    table = Table("ms", box=None, pad_edge=False)
    for name in Spread.__struct_fields__:
        table.add_column(name, justify="right", min_width=8)
    rows = {"TTFT": report.ttft_s, "Token gap": report.gap_s, "Whole request": report.latency_s}
    for name, row in rows.items():
        if row:
            table.add_row(name, *(f"{1000 * value:,.1f}" for value in msgspec.structs.astuple(row)))
    console.print(table)
    console.print(
        f"\nThroughput: {report.requests_per_s:.2f} requests/s, "
        f"{report.input_tokens_per_s:,.1f} input and {report.output_tokens_per_s:,.1f} output "
        "tokens/s"
    )
    console.print(
        f"Goodput: {report.goodput_per_s:.2f} requests/s ({report.met_targets} of "
        f"{report.requests} had a TTFT within {report.targets.ttft_s:g} s and a mean gap within "
        f"{report.targets.gap_s:g} s)"
    )
    reasons = list(report.failures.items())
    for reason, count in reasons[:REASONS_SHOWN]:
        console.print(f"{count} failed: {reason}", style="red")
    if others := sum(count for _, count in reasons[REASONS_SHOWN:]):
        console.print(f"{others} failed for other reasons, which --json lists", style="red")
