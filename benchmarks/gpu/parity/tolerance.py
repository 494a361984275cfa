"""Judges our errors by those that transformers makes on the same rows with the same rounding.

A row's error is the root mean square over its probed logprobs. We round less often than
transformers does, so a sound result is the smaller of the two, and a row from wrong keys is many
times larger. Experts that tie flip on both sides, so they widen the limits only where they occur.
There a worst row can be as bad as a wrong one, and it is the medians that find a fault.
"""

from collections import defaultdict
from collections.abc import Hashable, Iterable
from typing import NamedTuple

from torch import Tensor

from benchmarks.gpu.parity.driver import Case

TYPICAL_SLACK = 1.5
WORST_SLACK = 2.5  # the largest of many errors varies more than their median
LEAST_ROWS = 8  # A median of fewer rows would mean little.


class Limit(NamedTuple):
    what: str
    error: float
    allowed: float

    @property
    def used(self) -> float:
        return self.error / self.allowed


def row_errors(logprobs: Tensor, exact: Tensor) -> Tensor:
    return (logprobs - exact).square().mean(1).sqrt().nan_to_num(float("inf"))


def limits(cases: list[Case], ours: Tensor, theirs: Tensor) -> list[Limit]:
    """A slight fault moves a group's median, one in a graph a case's, and one in a row a worst."""
    if not theirs.isfinite().all():
        raise ValueError("transformers' own logprobs are not finite")
    groups, found = _rows_by(case.group for case in cases), []

    def add(what: str, error: Tensor, allowed: Tensor) -> None:
        found.append(Limit(what, float(error), float(allowed)))

    for group, rows in groups.items():
        if len(rows) >= LEAST_ROWS:
            add(f"{group}: median", ours[rows].median(), TYPICAL_SLACK * theirs[rows].median())
    for (group, name), rows in _rows_by(cases).items():
        add(f"{group}, {name}: worst", ours[rows].max(), WORST_SLACK * theirs.max())
        if len(rows) >= LEAST_ROWS:
            high = theirs[groups[group]].quantile(0.9)
            add(f"{group}, {name}: median", ours[rows].median(), TYPICAL_SLACK * high)
    return found


def _rows_by(keys: Iterable[Hashable]) -> dict[Hashable, list[int]]:
    rows = defaultdict(list)
    for row, key in enumerate(keys):
        rows[key].append(row)
    return rows
