"""The steps that every model is put through."""

import random
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise

from benchmarks.gpu.parity.driver import Case, Driver, Stream
from engine_core.ops.cuda import graphs
from wire_protocol.config.settings import MAX_NUM_SEQS


@dataclass(frozen=True)
class Sizes:
    pages: int
    streams: int
    short_prompts: range
    longer_prompts: tuple[int, ...]
    context: int
    turn: int  # A next turn adds this many tokens to that context.
    case_rows: int  # Small steps are repeated until they have this many rows.


REAL = Sizes(
    6144, MAX_NUM_SEQS, range(1, 65), (130, 300, 990, 2100), context=32768, turn=32, case_rows=8
)
TOY = Sizes(16, 4, range(1, 3), (9,), context=14, turn=2, case_rows=1)


def run_steps(driver: Driver, sizes: Sizes) -> None:
    picks, count = random.Random(0), sizes.streams
    lengths = [*sizes.longer_prompts, *picks.choices(sizes.short_prompts, k=count)][:count]
    streams = [driver.prompt(driver.stream(), length) for length in lengths]
    _prefill(driver, Case("prefill", "many prompts"), streams)

    reader = driver.stream()
    for rows, is_padded in _graph_rows():
        for _ in range(0, sizes.case_rows, rows):
            decoding = picks.sample(streams, min(rows, count))
            for index, stream in enumerate(decoding):
                if (share := len(range(index, rows, count))) > 1:  # as a stream with a draft has
                    driver.prompt(stream, share, scored=share)
            driver.step({Case("decode", f"{rows} rows"): decoding})
        if rows > 2:
            decoding = picks.sample(streams, min(rows // 2, count) if is_padded else 1 + rows // 16)
            chunk = rows - len(decoding)
            # A chunk that is not scored is checked by its draw, and by those that read its KV.
            driver.prompt(reader, chunk, scored=chunk if is_padded else 0)
            driver.step({Case("mixed", f"{rows} rows"): [*decoding, reader]})

    _long_context(driver, sizes, streams[: count // 2 - 1])


def _graph_rows() -> Iterator[tuple[int, bool]]:
    """Yields each graph size when it is full, and with the most padding."""
    for smaller, size in pairwise((0, *graphs.SIZES)):
        yield size, False
        if smaller + 1 < size:
            yield smaller + 1, True


def _prefill(driver: Driver, case: Case, streams: list[Stream]) -> None:
    """Prefills the streams, in steps that are as full as whole chunks allow."""
    waiting = list(streams)
    while waiting:
        batch, room = [], driver.chunk_tokens
        for stream in waiting:
            if (rows := min(stream.pending, driver.chunk_tokens)) <= room:
                batch.append(stream)
                room -= rows
        ending = [stream for stream in batch if stream.pending <= driver.chunk_tokens]
        driver.step({case: batch}, driver.chunk_tokens)
        waiting = [stream for stream in waiting if stream not in ending]


def _long_context(driver: Driver, sizes: Sizes, others: list[Stream]) -> None:
    stream, chunk = driver.stream(), min(driver.chunk_tokens, sizes.context // 2)
    driver.step({Case("prefill", "a whole chunk"): [driver.prompt(stream, chunk, scored=chunk)]})
    driver.prompt(stream, sizes.context - chunk, scored=4 * sizes.turn)
    _prefill(driver, Case("long", "chunks"), [stream])
    for scored in (0, sizes.turn):
        _prefill(driver, Case("long", "next turn"), [driver.prompt(stream, sizes.turn, scored)])
    for _ in range(sizes.case_rows):
        driver.step({Case("long", "decode alone"): [stream]})
    for _ in range(sizes.case_rows):
        beside = {Case("decode", "beside a long stream"): others}
        driver.step(beside | {Case("long", "decode beside short streams"): [stream]})
