"""The stages of the check, and which of them may have the card at the same time."""

from collections.abc import Iterable
from typing import NamedTuple


class Stage(NamedTuple):
    name: str
    function: str  # as "module:function"
    seconds: float  # The stage is killed after this long.
    gib: float | None = None  # It uses at most this much of the card. With None, it runs alone.


STAGES = (
    Stage("sweep", "benchmarks.gpu.sweep:run", 400),  # first, so that the rest check its tilings
    Stage("tests", "benchmarks.gpu.tests:run", 180, gib=12),
    Stage("parity", "benchmarks.gpu.parity.stage:run", 180, gib=52),
    Stage("nccl", "benchmarks.gpu.transfer:nccl", 90, gib=3),
    Stage("soak", "benchmarks.gpu.soak:run", 180, gib=10),
    Stage("pool", "benchmarks.gpu.parity.comparison:full_pool", 75),
    Stage("ipc", "benchmarks.gpu.transfer:ipc", 75),
    Stage("speed", "benchmarks.gpu.speed:run", 330),
    Stage("host", "benchmarks.gpu.host:run", 90),
    Stage("served", "benchmarks.gpu.served:run", 150),
)


def waves(stages: Iterable[Stage], card_gib: float) -> list[list[Stage]]:
    """The stages of a wave run side by side."""
    planned: list[list[Stage]] = []
    spare = 0.0
    for stage in stages:
        if stage.gib is None or stage.gib > spare:
            planned.append([])
            spare = card_gib
        planned[-1].append(stage)
        spare -= card_gib if stage.gib is None else stage.gib
    return planned
