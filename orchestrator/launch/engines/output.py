"""Passes an engine's output on, and picks out the line that says why it failed."""

import re
import sys
from collections.abc import Iterable

LONGEST_REASON = 600
_ERROR = re.compile(r"(?:\b\w+(?:Error|Exception)|: error): (?P<text>\S.*)")
# Each process that outlives the first failure ends with an error that only points to it.
_CONSEQUENCE = re.compile("root cause|initialization failed", re.IGNORECASE)
# Pydantic puts the cause of a bad value on the lines that follow, among links and the input.
_INVALID = re.compile(r"\d+ validation errors? for \w+$")
_INVALID_DETAIL = re.compile(r" {2}(?P<text>\S.*?) \[type=")
_COLOUR = re.compile(r"\x1b\[[0-9;]*m")


class EngineOutput:
    def __init__(self) -> None:
        self.reason = ""

    def follow(self, lines: Iterable[str]) -> None:
        for line in lines:
            sys.stderr.write(line)
            sys.stderr.flush()
            self._read(_COLOUR.sub("", line[: 4 * LONGEST_REASON]).rstrip())

    def _read(self, line: str) -> None:
        pattern = _INVALID_DETAIL if _INVALID.search(self.reason) else _ERROR
        if (found := pattern.search(line)) and not (self.reason and _CONSEQUENCE.search(line)):
            self.reason = found["text"][:LONGEST_REASON]
