"""Tries each new grammar in another process, which is killed when that costs too much.

llguidance's fuel does not cover all of compilation, and a thread cannot be stopped. Nor does length
tell the cost: folding the case of one short character class takes 10 ms.
"""

import atexit
import contextlib
import os
import select
import signal
import subprocess
import sys
import threading
from functools import lru_cache
from pathlib import Path

import msgspec
import psutil

from engine_core.sampling.grammars import GrammarCompiler
from engine_core.sampling.vocabulary import Vocabulary
from wire_protocol.errors import RequestError
from wire_protocol.request import SamplingParams

MAX_MEBIBYTES = 512

_POLL_SECONDS = 0.02
_MAX_KEPT_GROWTH = 2**26


class Abandoned(Exception):
    """Raised when nobody waits for the trial any more."""


class _Trial(msgspec.Struct):
    folder: bytes
    vocab_size: int
    eos_token_ids: frozenset[int]
    field: str
    text: str


class _TrialProcess:
    """A process that serves one trial after another, as starting it costs far more than most."""

    def __init__(self) -> None:
        self._process = psutil.Popen(
            [sys.executable, "-m", __name__],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            cwd=Path(__file__).parents[2],
        )
        self._first_size = 0

    @property
    def is_reusable(self) -> bool:
        """A large grammar leaves memory behind, which would count against the next."""
        return self._process.poll() is None and self._size() < self._first_size + _MAX_KEPT_GROWTH

    def finishes(self, trial: _Trial, seconds: float, abandoned: threading.Event) -> bool:
        self._process.stdin.write(msgspec.json.encode(trial) + b"\n")
        self._process.stdin.flush()
        while not self._has_replied(abandoned):
            pass  # Loading the tokenizer is not the grammar's cost.
        self._first_size = self._first_size or self._size()
        limit = self._cpu_seconds() + seconds
        while not self._has_replied(abandoned):
            if self._cpu_seconds() > limit or self._size() > MAX_MEBIBYTES * 2**20:
                return False
        return True

    def close(self) -> None:
        with contextlib.suppress(OSError, psutil.Error), self._process:
            self._process.kill()

    def _has_replied(self, abandoned: threading.Event) -> bool:
        if abandoned.is_set():
            raise Abandoned
        poller = select.poll()  # `select` fails on a busy router's high descriptors.
        poller.register(self._process.stdout, select.POLLIN)
        if not poller.poll(_POLL_SECONDS * 1000):
            return False
        if not os.read(self._process.stdout.fileno(), 1):
            raise BrokenPipeError
        return True

    def _cpu_seconds(self) -> float:
        return float(sum(self._process.cpu_times()[:2]))

    def _size(self) -> int:
        return int(self._process.memory_info().rss)


_idle: list[_TrialProcess] = []


def compiles_within(
    seconds: float, vocabulary: Vocabulary, field: str, text: str, abandoned: threading.Event
) -> bool:
    """Returns False only for a costly grammar. Other faults are safe to find by compiling here."""
    trial = _Trial(
        bytes(vocabulary.folder.resolve()),
        vocabulary.size,
        vocabulary.eos_token_ids,
        field,
        text.encode(errors="replace").decode(),
    )
    process, finished = _take_process(), False
    try:
        finished = process.finishes(trial, seconds, abandoned)
    except (OSError, psutil.Error) as error:
        raise RequestError(f"The trial compilation of {field} crashed.", field, 500) from error
    finally:
        if finished and process.is_reusable:
            _idle.append(process)
        else:
            process.close()
    return finished


def _take_process() -> _TrialProcess:
    with contextlib.suppress(IndexError):
        while not (process := _idle.pop()).is_reusable:
            process.close()
        return process
    return _TrialProcess()


@atexit.register
def _close_idle() -> None:
    while _idle:
        _idle.pop().close()


def _exit_with_router() -> None:
    """Ends this process with the router, since a killed router can no longer end a trial."""
    poller = select.poll()
    poller.register(sys.stdin, select.POLLHUP)
    poller.poll()
    os._exit(0)


def _main() -> None:
    threading.Thread(target=_exit_with_router, daemon=True).start()
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The router drains, then closes the pipe.
    vocabulary_of = lru_cache(1)(Vocabulary)
    for line in sys.stdin.buffer:
        trial = msgspec.json.decode(line, type=_Trial)
        folder = Path(os.fsdecode(trial.folder))
        vocabulary = vocabulary_of(folder, trial.vocab_size, trial.eos_token_ids)
        params = msgspec.structs.replace(SamplingParams(), **{trial.field: trial.text})
        with contextlib.suppress(RequestError):
            vocabulary.encode("")
        os.write(sys.stdout.fileno(), b".")
        with contextlib.suppress(RequestError):
            GrammarCompiler(vocabulary).start(params)
        os.write(sys.stdout.fileno(), b".")


if __name__ == "__main__":
    _main()
