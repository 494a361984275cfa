"""A leader's side of a forward pass: it agrees on it with other ranks, and orders its shards."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from torch import Tensor

from engine_core.batch import Span
from engine_core.kv_cache.page_tables import SequenceTables
from engine_core.runner.engine import Engine, Step
from wire_protocol.errors import RankError


class TpGroup:
    """The other processes that step with a leader. This base class stands for none."""

    def agree(self, rows: int) -> list[int]:
        """Calls the ranks that share our experts to a step, and returns the rows of each."""
        return [rows]

    def order(self, step: Step) -> None:
        """Has the rank's other shards follow the step."""

    def mark(self) -> Callable[[], None]:
        """Returns a function that waits until they have ended every step ordered so far."""
        return lambda: None


class Executor:
    def __init__(self, engine: Engine, tp_group: TpGroup) -> None:
        self._engine = engine
        self._tp_group = tp_group
        self._tables = SequenceTables(engine.pool.pages, len(engine.pool.groups))

    def copy(self, copies: list[tuple[int, int]]) -> None:
        """Launches a step that computes nothing, and so needs no other rank."""
        self._launch(Step(copies=copies), self._engine.ops.empty(0), None)

    def forward(
        self,
        x: Tensor,
        spans: list[Span],
        wanted: list[int],
        copies: list[tuple[int, int]],
        rewinds: Tensor | None = None,
    ) -> tuple[Tensor, set[int]]:
        """Launches `Engine.forward` on every shard, for the spans whose embedded rows are `x`."""
        try:
            tables, writes = self._tables.assign(spans)
            segments = [
                (table, span.start, span.end + len(span.draft))
                for table, span in zip(tables, spans, strict=True)
            ]
            with self._in_lockstep():
                rows = self._tp_group.agree(len(x))
            step = Step(
                copies=copies,
                table_writes=writes,
                segments=segments,
                wanted=wanted,
                rows=rows,
                rewinds=rewinds is not None,
            )
            return self._launch(step, x, rewinds)
        except Exception:
            self._tables.forget()
            raise

    def mark(self) -> Callable[[], None]:
        """Returns a function that waits until every shard has done what was launched so far.

        Only then may the pages that it writes be offered or freed.
        """
        with self._on_device():
            own, others = self._engine.ops.mark(), self._tp_group.mark()

        def wait() -> None:
            with self._on_device():
                own()
            with self._in_lockstep():
                others()

        return wait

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
            self.mark()()
            raise

    def _launch(self, step: Step, x: Tensor, rewinds: Tensor | None) -> tuple[Tensor, set[int]]:
        with self._in_lockstep():
            self._tp_group.order(step)
            return self._engine.forward(step, x, rewinds)

    @contextmanager
    def _on_device(self) -> Iterator[None]:
        try:
            yield
        except RuntimeError as error:
            raise RankError(f"Its device has failed: {error!r}") from error

    @contextmanager
    def _in_lockstep(self) -> Iterator[None]:
        """An error in here ends a group of processes, as the others may be in a collective."""
        try:
            yield
        except Exception as error:
            if self._engine.process_groups.shard.count > 1:
                raise RankError(f"Its group fell out of step: {error!r}") from error
            raise
