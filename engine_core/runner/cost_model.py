"""Fits a rank's `Costs` to the times that its steps and copies really take."""

import numpy as np
from msgspec.structs import replace

from engine_core.batch import Batch
from wire_protocol.costs import Costs, Work

MEMORY = 0.99  # Each new observation multiplies the weights of earlier ones by this.
LEAST_SECONDS = 1e-9  # A token costs at least this, so that its cost can be a divisor.
SURPRISE = 2.0  # A step counts as min(seconds, SURPRISE * prediction), since pauses happen.


def work_of(batch: Batch) -> Work:
    tokens = draws = pairs = context = 0
    for span in batch.spans:
        start, drafted = span.start, len(span.draft)
        size = span.end + drafted - start
        tokens += size
        draws += (span.draws > 0) + drafted
        context += start + size
        if size > 1:
            pairs += size * (2 * start + size) // 2
    return Work(1, tokens, draws, pairs, context)


class CostModel:
    """Costs that are given, and stay as they are."""

    def __init__(self, costs: Costs) -> None:
        self.costs = costs

    def observe_step(self, batch: Batch, seconds: float, width: float) -> None:
        pass

    def observe_copy(self, tokens: int, seconds: float) -> None:
        pass

    def refit(self) -> None:
        pass


class FittedCostModel(CostModel):
    """Minimizes the sum of ((costs . work - seconds) / predicted) ** 2, with no cost below zero.

    The warm-up samples are never forgotten: live steps alone may all have the same shape.
    """

    def __init__(self, samples: list[tuple[Work, float]], copy: float, chunk_tokens: int) -> None:
        super().__init__(Costs(0, 0, 0, 0, 0, copy, chunk_tokens))
        self._warm_up = sum(_moments(work, seconds, seconds) for work, seconds in samples)
        # Decode and prefill are kept apart, so that a long run of one does not wash out the other.
        self._live = np.zeros((2, len(Work._fields) + 1, len(Work._fields) + 1))
        self._copied = float(chunk_tokens), copy * chunk_tokens
        self._stale = True
        self.refit()

    def observe_step(self, batch: Batch, seconds: float, width: float) -> None:
        work = work_of(batch)
        predicted = self.costs.of(work)
        if width > 1:  # Such a step fits only the gain: speedup = 1 + gain * (width - 1).
            gain = min(max((predicted / seconds - 1) / (width - 1), 0), 1)
            borrowing = MEMORY * self.costs.borrowing + (1 - MEMORY) * gain
            self.costs = replace(self.costs, borrowing=borrowing)
            return
        self.observe(work, seconds)

    def observe(self, work: Work, seconds: float) -> None:
        predicted = self.costs.of(work)
        moments = self._live[int(work.tokens > work.draws)]
        moments *= MEMORY
        moments += _moments(work, min(seconds, SURPRISE * predicted), predicted)
        self._stale = True

    def observe_copy(self, tokens: int, seconds: float) -> None:
        self._copied = MEMORY * self._copied[0] + tokens, MEMORY * self._copied[1] + seconds
        self.costs = replace(self.costs, copy=self._copied[1] / self._copied[0])

    def refit(self) -> None:
        if self._stale:
            self._stale = False
            step, token, draw, pair, context = _solve(self._warm_up + self._live.sum(0))
            token = max(token, LEAST_SECONDS)
            self.costs = replace(
                self.costs, step=step, token=token, draw=draw, pair=pair, context=context
            )


def _moments(work: Work, seconds: float, scale: float) -> np.ndarray:
    row = np.array([*work, seconds]) / scale
    return np.outer(row, row)


def _solve(moments: np.ndarray) -> list[float]:
    """Solves the normal equations, leaving out each unit whose cost comes out negative."""
    units = np.flatnonzero(moments.diagonal()[:-1])
    while True:
        scale = np.sqrt(moments[units, units])
        gram = moments[np.ix_(units, units)] / np.outer(scale, scale)
        scaled = np.linalg.lstsq(gram, moments[units, -1] / scale)[0]
        if scaled.min() >= 0:
            costs = np.zeros(len(Work._fields))
            costs[units] = scaled / scale
            return [float(cost) for cost in costs]
        units = np.delete(units, scaled.argmin())
