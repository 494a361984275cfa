"""KV pulls between two processes, beside memcpy and NIXL: `python -m benchmarks --only transports`.

Each pull takes fresh random pages at both ends, from pools far larger than the CPU's caches.
"""

import contextlib
import ctypes
import multiprocessing
import os
import random
import statistics
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from multiprocessing.connection import Connection
from typing import Any

import numpy as np

from benchmarks.table.rows import Figure, Row, failure, growth, inverse
from bootstrap.transports.choices import open_transports
from engine_core.batch import PAGE_TOKENS
from engine_core.config.cache_spec import CacheSpec
from engine_core.kv_cache.kv_pool import HostKvPool, KvPool

SECONDS = 0.25  # of pulls for each figure
LEAST_PULLS = 3
BARE_NIXL = "bare NIXL"
LOOPBACK_TCP = {"UCX_TLS": "tcp,self", "UCX_NET_DEVICES": "lo", "NIXL_LOG_LEVEL": "WARN"}

# Copies the pages at these offsets of the source's pool to those offsets of the reader's.
Read = Callable[[list[int], list[int], int], None]


@dataclass(frozen=True)
class Shape:
    """As much of a model's config as a pool needs, and what to pull from it."""

    name: str
    layers: int
    kv_heads: int
    head_dim: int
    pages: int
    pulls: tuple[int, ...]  # in pages

    @property
    def kv_bytes_per_token(self) -> int:
        return self.layers * self.kv_heads * self.head_dim * 4


SHAPES = (
    Shape("SmolLM2-135M", 30, 3, 64, pages=768, pulls=(1, 64, 640)),
    Shape("Llama-3.1-8B", 32, 8, 128, pages=128, pulls=(1, 64)),
)


def rows(_: object) -> Iterator[Row]:
    os.environ |= LOOPBACK_TCP
    for shape in SHAPES:
        yield from _rows_of(shape)
    yield Row("cuda-ipc", "GB/s", "needs a GPU, where `python -m benchmarks.gpu` times a handoff")


def _rows_of(shape: Shape) -> Iterator[Row]:
    with _source(shape) as source:
        pool = _filled_pool(shape, mark=0)

        def rates(way: str) -> dict[int, Figure]:
            try:
                with _reader(way, pool, source) as read:
                    return {pages: _pull_rate(read, pool, pages) for pages in shape.pulls}
            except Exception as error:
                return dict.fromkeys(shape.pulls, failure(error))

        memcpy = _memcpy_rates(shape, pool)
        shm, tcp, nixl, bare = map(rates, ("shm", "tcp", "nixl", BARE_NIXL))
    for pages in shape.pulls:
        size = f"{pages * PAGE_TOKENS:,} tokens of {shape.name}"
        size += f" ({pages} x {pool.page_bytes >> 10:,} KiB)"
        yield Row(f"shm, {size}", "GB/s", shm[pages], "one memcpy", memcpy[pages], 0.8)
        yield Row(f"tcp, {size}", "GB/s", tcp[pages], "NIXL's TCP", bare[pages], 2)
        yield Row(f"nixl over TCP, {size}", "GB/s", nixl[pages], "NIXL's TCP", bare[pages])
    for usual, large in ((n, 10 * n) for n in shape.pulls if 10 * n in shape.pulls):
        for way, rate in {"shm": shm, "tcp": tcp}.items():
            costs = (inverse(rate[pages], pages) for pages in (usual, large))
            yield growth(f"{way}, from {usual} to {large} pages", *costs, 10)


def _filled_pool(shape: Any, mark: int) -> HostKvPool:
    """Every word of page `n` is `mark * n`."""
    pool = HostKvPool([CacheSpec(shape.kv_heads, shape.head_dim)] * shape.layers, shape.pages)
    words = _words(pool)
    words[:] = mark * np.arange(len(words))[:, None]
    return pool


def _words(pool: HostKvPool) -> np.ndarray:
    return np.frombuffer(pool.memory, np.int64).reshape(len(pool.tensor), -1)


def _gigabytes_a_second(copy: Callable[[], float], size: int) -> float:
    """`copy` says how long it took."""
    times, deadline = [], time.perf_counter() + SECONDS
    while len(times) < LEAST_PULLS or time.perf_counter() < deadline:
        times.append(copy())
    return size / statistics.median(times) / 1e9


def _memcpy_rates(shape: Shape, pool: HostKvPool) -> dict[int, float]:
    """Within this process, and in one piece, which lets libc choose its fastest way."""
    other, size = _filled_pool(shape, mark=1), pool.page_bytes

    def copy(pages: int) -> float:
        target, source = (
            each.tensor.data_ptr() + random.randint(0, shape.pages - pages) * size
            for each in (pool, other)
        )
        started = time.perf_counter()
        ctypes.memmove(target, source, pages * size)
        return time.perf_counter() - started

    return {n: _gigabytes_a_second(lambda n=n: copy(n), n * size) for n in shape.pulls}


def _pull_rate(read: Read, pool: HostKvPool, pages: int) -> float:
    size, words = pool.page_bytes, _words(pool)

    def pull() -> float:
        sources, targets = (random.sample(range(pool.pages), pages) for _ in range(2))
        offsets = [page * size for page in sources], [page * size for page in targets]
        started = time.perf_counter()
        read(*offsets, size)
        seconds = time.perf_counter() - started
        assert (words[targets, 0] == sources).all() and (words[targets, -1] == sources).all()
        return seconds

    return _gigabytes_a_second(pull, pages * size)


@contextlib.contextmanager
def _source(shape: Shape) -> Iterator[Connection]:
    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe()
    process = context.Process(target=_lend, args=(shape, theirs))
    process.start()
    theirs.close()
    try:
        yield ours
    finally:
        process.kill()
        process.join()


def _lend(shape: Shape, reader: Connection) -> None:
    """The source's process. It keeps each way open from one message until the next."""
    pool = _filled_pool(shape, mark=1)
    while way := reader.recv():
        with contextlib.ExitStack() as stack:
            try:
                if way == BARE_NIXL:
                    agent = _nixl_agent("source", pool)
                    reader.send((agent.get_agent_metadata(), pool.tensor.data_ptr()))
                    while not reader.poll():
                        for _ in range(1000):
                            agent.get_new_notifs()
                else:
                    reader.send(stack.enter_context(_transport(way, pool)).endpoint)
            except Exception as error:
                reader.send(OSError(str(error)))
            reader.recv()


def _transport(way: str, pool: KvPool) -> Any:
    return contextlib.closing(open_transports(pool, "127.0.0.1", b"benchmark", way)[way])


@contextlib.contextmanager
def _reader(way: str, pool: HostKvPool, source: Connection) -> Iterator[Read]:
    with contextlib.ExitStack() as stack:
        source.send(way)
        stack.callback(source.send, "close")
        if isinstance(endpoint := source.recv(), OSError):
            raise endpoint
        if way == BARE_NIXL:
            read = _bare_nixl_read(pool, *endpoint)
        else:
            reader = stack.enter_context(_transport(way, pool)).connect(endpoint)
            read = stack.enter_context(contextlib.closing(reader)).read
        # As in a server that has been up for a while, every page has been mapped once.
        offsets = [page * pool.page_bytes for page in range(pool.pages)]
        read(offsets, offsets, pool.page_bytes)
        yield read


def _nixl_agent(name: str, pool: HostKvPool) -> Any:
    import nixl

    agent = nixl.nixl_agent(name, nixl.nixl_agent_config(enable_prog_thread=False))
    agent.register_memory([(pool.tensor.data_ptr(), pool.tensor.nbytes, 0, "")], "DRAM")
    return agent


def _bare_nixl_read(pool: HostKvPool, metadata: bytes, their_start: int) -> Read:
    """NIXL at its fastest: each end spins on a core, which our `nixl` transport does not do."""
    agent = _nixl_agent("reader", pool)
    peer = agent.add_remote_agent(metadata)

    def pieces(start: int, offsets: list[int], size: int) -> Any:
        described = [(start + offset, size, 0) for offset in offsets]
        return agent.get_xfer_descs(np.array(described, np.uint64), "DRAM")

    def read(sources: list[int], targets: list[int], size: int) -> None:
        ours = pieces(pool.tensor.data_ptr(), targets, size)
        handle = agent.initialize_xfer("READ", ours, pieces(their_start, sources, size), peer)
        state = agent.transfer(handle)
        while state == "PROC":
            state = agent.check_xfer_state(handle)
        agent.release_xfer_handle(handle)

    return read
