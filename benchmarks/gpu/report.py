"""What a stage is given. A stage is a function of one `Report`, which runs in its own process."""

import json
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any


@dataclass(frozen=True)
class Report:
    """Each record is written at once, so a stage that dies keeps what it had measured."""

    path: Path  # This file has one JSON record on each line.
    emulated: bool  # The stage runs at toy sizes on the CPU, in Triton's interpreter.

    def row(self, figure: str, measured: str, target: str = "", met: bool | None = None) -> None:
        """Adds a line to the final table. A `met` of False is a missed speed target."""
        self._write(kind="row", figure=figure, measured=measured, target=target, met=met)

    def verdict(self, figure: str, measured: str, target: str, passed: bool) -> None:
        """Adds a line about correctness, whose failure makes the whole check fail."""
        self._write(kind="verdict", figure=figure, measured=measured, target=target, met=passed)

    def detail(self, name: str, value: Any) -> None:
        """Saves a value in the JSON, but leaves it out of the table."""
        self._write(kind="detail", name=name, value=value)

    @contextmanager
    def attempt(self, figure: str) -> Iterator[None]:
        """Turns an exception into a failed verdict, so that the stage goes on."""
        try:
            yield
        except Exception as error:
            traceback.print_exc()
            self.verdict(figure, f"{type(error).__name__}: {error}"[:200], "no error", False)

    def _write(self, **record: Any) -> None:
        with self.path.open("a") as file:
            file.write(json.dumps(record) + "\n")
