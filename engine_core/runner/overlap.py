"""Overlap scheduling: a GPU computes one step while the rank reports the last and plans the next.

A step's forward pass is launched before the host has seen the tokens that it starts from, since
those stay on the device. Its draws are launched one call later, when the host has seen them. So
grammars, penalties and stops work as they do without overlap.
"""

import logging
from collections.abc import Callable
from typing import NamedTuple, TypeVar

from engine_core.batch import Batch, SpanResult
from engine_core.runner.isolation import run_isolated
from engine_core.runner.model_runner import Launched, Runner
from wire_protocol.errors import RankError

log = logging.getLogger(__name__)

T = TypeVar("T")


class _InFlight(NamedTuple):
    batch: Batch
    launched: Launched | None  # This is None if the launch raised.


class Overlap:
    def __init__(self, runner: Runner) -> None:
        self._runner = runner
        self._last: _InFlight | None = None

    def run(self, batch: Batch | None) -> tuple[Batch, list[SpanResult]] | None:
        """Launches `batch`, and returns the batch of the last call, whose pages are now written."""
        last, self._last = self._last, None
        drawn = _attempt(self._runner.draw, last.launched) if last and last.launched else None
        # A step that broke is done again before the next, which may read the KV that it writes.
        results = run_isolated(self._runner, last.batch) if last and not drawn else []
        if batch:
            self._last = _InFlight(batch, _attempt(self._runner.launch, batch, drawn))
        return last and (last.batch, self._runner.collect(drawn) if drawn else results)


def _attempt(stage: Callable[..., T], *arguments: object) -> T | None:
    """Returns None on an error, which is left for `run_isolated` to pin on a request."""
    try:
        return stage(*arguments)
    except RankError:
        raise
    except Exception:
        log.exception("a step broke, and is done again without overlap")
        return None
