"""Forward passes as a rank's leader sees them: each is agreed with, and told to, the others."""

from collections.abc import Iterator
from contextlib import contextmanager

from torch import Tensor

from engine_core.engine import Engine, Finish, Step
from wire_protocol.errors import RankError


class Crew:
    """The other processes that step with a leader. This one is for a leader that has none."""

    def agree(self, rows: int, decoding: bool) -> list[tuple[int, bool]]:
        """Calls the ranks that share our experts to a step, and returns what each brings."""
        return [(rows, decoding)]

    def order(self, step: Step) -> None:
        """Has the rank's other shards follow the step."""

    def wait(self) -> None:
        """Until they have ended every step that is not `ahead`."""


class Passes:
    def __init__(self, engine: Engine, crew: Crew) -> None:
        self._engine = engine
        self._crew = crew

    def begin(self, step: Step, computes: bool = True) -> Finish:
        """Fills in the step's `rows` and `decoding`. If it computes, it must be finished."""
        with self._together():
            if computes:
                rows = sum(segment.end - segment.start for segment in step.segments)
                ranks = self._crew.agree(rows, rows == len(step.segments) == sum(step.wanted))
                step.rows = [count for count, _ in ranks]
                step.decoding = all(decoding for _, decoding in ranks)
            self._crew.order(step)
            finish = self._engine.begin(step)

        def finish_together(x: Tensor) -> tuple[Tensor, set[int]]:
            with self._together():
                return finish(x)

        return finish_together

    def wait(self) -> None:
        """Until every shard's pages are written, so that they may be offered or freed."""
        try:
            self._engine.ops.wait()
        except RuntimeError as error:
            raise RankError(f"Its device has failed: {error!r}") from error
        with self._together():
            self._crew.wait()

    @contextmanager
    def settling(self) -> Iterator[None]:
        """After an error, waits for what was launched. That also shows if the device has failed.

        A GPU reports a kernel's fault at any later call, and then fails every call for good.
        """
        try:
            yield
        except RankError:
            raise
        except Exception:
            self.wait()
            raise

    @contextmanager
    def _together(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if self._engine.mesh.shard.count > 1:
                raise RankError(f"Its group fell out of step: {error!r}") from error
            raise
