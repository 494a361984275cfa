"""Reports the outcome of a plan, to a person or a script."""

import itertools
import math

import msgspec
from rich.console import Console
from rich.table import Table
from rich.text import Text

from orchestrator.router.profile import Profile
from orchestrator.tools.planner.search import ATTAINMENT

CHART_COLUMNS, CHART_ROWS, CHART_FLOOR = 64, 11, 0.8
MARKS = [("A", "green"), ("C", "cyan"), ("S", "yellow")]


class PlanReport(msgspec.Struct, kw_only=True):
    simulated: bool = True
    model: str
    hardware: str
    workers: int
    profile: Profile
    requests_in_trace: int
    requests: int  # Every replay had at least this many.
    too_long: int  # These were left out, as no worker could hold them.
    context_length: int
    too_slow_alone: int  # These were replayed, though even an idle worker would answer them late.
    recorded_rate: float
    ttft_target_s: float | None  # None means that it grows with the prompt
    shortest_ttft_target_s: float
    gap_target_s: float
    goodput: dict[str, float]
    curves: dict[str, list[tuple[float, float]]]  # A point is (requests a second, share in time).
    best_split: str
    recommended: str | None  # It is None if nothing meets the targets.
    serve: str | None


def print_plan(plan: PlanReport) -> None:
    console = Console(markup=False, emoji=False, highlight=False, soft_wrap=True)
    console.print(f"Simulated: {plan.model} on {plan.workers} workers ({plan.hardware})")
    for line in _conditions(plan):
        console.print(line)
    table = Table("Arrangement", box=None, pad_edge=False)
    table.add_column("Simulated goodput, requests/s", justify="right")
    table.add_column()
    best = max(plan.goodput.values())
    for name, rate in plan.goodput.items():
        bar = "#" * round(30 * rate / best) if best else ""
        table.add_row(name, f"{rate:,.2f}", bar, style="bold" if name == plan.recommended else None)
    console.print("", table, "", sep="\n")
    if not plan.recommended:
        console.print("No arrangement meets these targets at any rate. Loosen them.")
        return
    for row in _chart({name: plan.curves[name] for name in ("auto", "colocated", plan.best_split)}):
        console.print(row)
    rate = plan.goodput[plan.recommended]
    console.print(
        f"\nRecommended: {plan.recommended}, for a simulated {rate:,.2f} requests/s "
        f"({rate / plan.recorded_rate:,.2f}x the trace's rate)\n  {plan.serve}"
    )


def _conditions(plan: PlanReport) -> list[str]:
    ttft = f"{plan.shortest_ttft_target_s:.3g} s"
    if plan.ttft_target_s is None:
        ttft += " (more for long prompts)"
    lines = [
        f"Trace: at least {plan.requests:,} of {plan.requests_in_trace:,} requests "
        f"(see --requests), at {plan.recorded_rate:,.2f} a second",
        f"Goodput: the highest rate at which {ATTAINMENT:.0%} of requests get a first token within "
        f"{ttft} and a p95 token gap within {1000 * plan.gap_target_s:.3g} ms",
    ]
    if plan.too_long:
        lines.append(
            f"Left out: {plan.too_long:,} requests can never fit, as they pass "
            f"{plan.context_length:,} tokens"
        )
    if plan.too_slow_alone:
        lines.append(f"Always late: {plan.too_slow_alone:,} prompts, even on an idle worker")
    return lines


def _chart(curves: dict[str, list[tuple[float, float]]]) -> list[Text]:
    rates = [rate for curve in curves.values() for rate, _ in curve]
    low, high = 0.98 * min(rates), 1.02 * max(rates)
    grid = [[Text(" ")] * CHART_COLUMNS for _ in range(CHART_ROWS)]
    grid[_row(ATTAINMENT)] = [Text("-", "dim")] * CHART_COLUMNS
    legend = Text("Share within both targets, by requests/s (simulated):")
    for (name, curve), (mark, colour) in zip(curves.items(), MARKS, strict=True):
        legend.append(f"  {mark} {name}", colour)
        points = [(round((CHART_COLUMNS - 1) * (r - low) / (high - low)), s) for r, s in curve]
        for (left, before), (right, after) in itertools.pairwise(points):
            for column in range(left + 1, right):
                share = before + (after - before) * (column - left) / (right - left)
                if not grid[_row(share)][column].plain.isalpha():
                    grid[_row(share)][column] = Text(".", colour)
        for column, share in points:
            is_taken = grid[_row(share)][column].plain.isalpha()
            grid[_row(share)][column] = Text("*") if is_taken else Text(mark, colour)
    step = (1 - CHART_FLOOR) / (CHART_ROWS - 1)
    rows = [Text.assemble(f"{1 - n * step:5.0%} |", *row) for n, row in enumerate(grid)]
    ends = f"{low:<{CHART_COLUMNS // 2},.2f}{high:>{CHART_COLUMNS // 2},.2f}"
    return [legend, *rows, Text(f"{'+':>7}{'-' * CHART_COLUMNS}\n{'':7}{ends}")]


def _row(share: float) -> int:
    """Returns a share's row, rounded down so that a rate which fails is never on the line."""
    depth = (1 - share) / (1 - CHART_FLOOR) * (CHART_ROWS - 1)
    return min(CHART_ROWS - 1, math.ceil(round(depth, 6)))
