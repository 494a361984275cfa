"""The table's rows: one of our figures beside a peer's or a limit, and the ratio between them."""

import operator
import statistics
import traceback
from collections.abc import Callable, Sequence
from typing import Any

import msgspec

# A number, or the reason why there is none.
Figure = float | str

# Growth that is in proportion to the job still varies by this much between runs.
GROWTH_TARGET = 0.9
GROWTH, FAILED = "Growth: ", "FAILED: "
WIDTHS = (66, 8, 9, 25, 10, 5, 0)


class Row(msgspec.Struct):
    """With a ratio above 1 we are ahead, whether the unit is a rate or a cost."""

    name: str
    unit: str  # a rate's ends in "/s"
    ours: Figure
    beside: str = ""
    theirs: Figure = ""
    target: float | None = None  # the least ratio that will do

    @property
    def ratio(self) -> float | None:
        if isinstance(self.ours, str) or isinstance(self.theirs, str):
            return None
        more, less = self.ours, self.theirs
        if not self.unit.endswith("/s"):
            more, less = less, more
        return more / less if less else 1.0  # no cost at all meets any limit

    @property
    def verdict(self) -> str:
        if reason := next((f for f in (self.ours, self.theirs) if f and isinstance(f, str)), None):
            return reason
        if self.target is None or self.ratio is None:
            return ""
        return f"{'met' if self.ratio >= self.target else 'MISSED'} {self.target:g}"

    @property
    def failed(self) -> bool:
        return any(str(figure).startswith(FAILED) for figure in (self.ours, self.theirs))

    def record(self) -> dict[str, Any]:
        return msgspec.structs.asdict(self) | {"ratio": self.ratio, "verdict": self.verdict}

    def line(self) -> str:
        ratio = "" if self.ratio is None else f"{self.ratio:.2f}"
        cells = _number(self.ours), self.unit, self.beside, _number(self.theirs), ratio
        return _line(self.name, *cells, self.verdict)


def growth(name: str, usual: Figure, large: Figure, job: float) -> Row:
    """How much more the large job cost than the usual one, beside how much larger it is."""
    cost = combine(operator.truediv, large, usual)
    return Row(GROWTH + name, "times", cost, "the job's growth", job, GROWTH_TARGET)


def combine(function: Callable[..., float], *figures: Figure) -> Figure:
    """`function(*figures)`, or the reason why one of them is missing."""
    return next((each for each in figures if isinstance(each, str)), None) or function(*figures)


def inverse(rate: Figure, amount: float = 1) -> Figure:
    return combine(operator.truediv, amount, rate)


def heading(title: str) -> str:
    names = _line("Figure", "Twinpool", "Unit", "Beside", "Its figure", "Ratio", "Target")
    return f"\n## {title}\n\n{names}\n|---|--:|---|---|--:|--:|---|"


def attempt(measure: Callable[..., float], *arguments: Any) -> Figure:
    try:
        return measure(*arguments)
    except Exception as error:
        return failure(error)


def failure(error: Exception) -> str:
    traceback.print_exception(error)
    reason = " ".join(str(error).replace("|", " ").split())
    reason = reason if len(reason) < 200 else f"{reason[:40]} ... {reason[-150:]}"
    return f"{FAILED}{type(error).__name__}: {reason}"


def in_turns(measures: Sequence[Callable[[], float]], rounds: int) -> list[Figure]:
    """Each one's median. They take turns, to and fro, so that drift in the machine cancels."""
    turns: list[tuple[Callable[[], float], list[Figure]]] = [(each, []) for each in measures]
    for number in range(rounds):
        for measure, figures in turns[:: -1 if number % 2 else 1]:
            failed = figures and isinstance(figures[-1], str)
            figures.append(figures[-1] if failed else attempt(measure))
    return [each[-1] if isinstance(each[-1], str) else statistics.median(each) for _, each in turns]


def _number(figure: Figure) -> str:
    if isinstance(figure, str):
        return ""
    return f"{figure:,.0f}" if figure >= 100 else f"{figure:.3g}"


def _line(*cells: str) -> str:
    padded = (cell.ljust(width) for cell, width in zip(cells, WIDTHS, strict=True))
    return f"| {' | '.join(padded)} |"
