"""Tries a long grammar in a process of its own, which gives up when it costs too much.

llguidance's fuel does not cover all of compilation: some shapes take time and memory that grow with
the square of their length, and a thread cannot be stopped.
"""

import os
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path

import msgspec
import psutil

from engine_core.sampling.grammars import GrammarCompiler
from engine_core.sampling.vocabulary import Vocabulary
from wire_protocol.errors import RequestError
from wire_protocol.request import SamplingParams

LONGEST_UNTRIED = 2**14

_MAX_CPU_SECONDS = 5
_MAX_MEBIBYTES = 512
_POLL_SECONDS = 0.02
_TOO_COSTLY = 3


class _Trial(msgspec.Struct):
    folder: bytes
    vocab_size: int
    eos_token_ids: frozenset[int]
    field: str
    text: bytes


def refuse_if_costly(vocabulary: Vocabulary, field: str, text: str) -> None:
    """Other faults pass: compiling the grammar here is then safe, and names them."""
    trial = _Trial(
        bytes(vocabulary.folder.resolve()),
        vocabulary.size,
        vocabulary.eos_token_ids,
        field,
        text.encode(errors="replace"),
    )
    outcome = subprocess.run(
        [sys.executable, "-m", __name__],
        input=msgspec.msgpack.encode(trial),
        cwd=Path(__file__).parents[2],
    )
    if outcome.returncode == _TOO_COSTLY:
        limits = f"{_MAX_CPU_SECONDS} s of CPU or {_MAX_MEBIBYTES} MiB"
        raise RequestError(f"Cannot follow {field}: compiling it takes over {limits}.", field)
    if outcome.returncode:
        raise RequestError(f"The trial compilation of {field} crashed.", field, 500)


def _main() -> None:
    trial = msgspec.msgpack.decode(sys.stdin.buffer.read(), type=_Trial)
    vocabulary = Vocabulary(Path(os.fsdecode(trial.folder)), trial.vocab_size, trial.eos_token_ids)
    params = msgspec.structs.replace(SamplingParams(), **{trial.field: trial.text.decode()})
    compiling = ThreadPoolExecutor(1).submit(GrammarCompiler(vocabulary).start, params)
    while wait([compiling], _POLL_SECONDS).not_done:
        too_large = psutil.Process().memory_info().rss > _MAX_MEBIBYTES * 2**20
        if too_large or time.process_time() > _MAX_CPU_SECONDS:
            os._exit(_TOO_COSTLY)  # a plain exit would wait for the compiling thread


if __name__ == "__main__":
    _main()
