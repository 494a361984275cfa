"""Shares a kernel's items among threads, at a cost of well under a microsecond.

Each thread has a seat, with a range of consecutive items, so that what one item prefetches is what
the thread needs next. It then takes what is left at the other seats. The caller takes part, so a
helper whose core is busy delays only the item that it holds. Helpers spin during a step and sleep
between steps.
"""

import os
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types

from engine_core.ops.cpu import simd
from engine_core.ops.cpu.jit import INT, INTS, entry_point, inline, instruction
from engine_core.ops.cpu.jobs import FIELDS, ITEMS, JOB_WORDS, TASK, JobTable

MAX_THREADS = 256

# These index the words of the board that threads share. Busy ones are cache lines apart.
APART = 16
STEP, POSTED, JOB, SEATS, FINISHED, UNTAKEN = 0, 1, 2, 3, APART, 2 * APART


class Team:
    def __init__(self) -> None:
        self.threads = 1
        self._board = np.zeros(UNTAKEN + MAX_THREADS * APART, np.int64)
        self._address = self._board.ctypes.data
        self._helpers = ThreadPoolExecutor(MAX_THREADS - 1, thread_name_prefix="kernels")

    @contextmanager
    def working(self, threads: int) -> Iterator[None]:
        """Wakes helper threads, on the cores that the calling thread may use at this moment."""
        self.threads = min(threads, MAX_THREADS)
        cores = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else None
        try:
            for seat in range(1, self.threads):
                self._helpers.submit(self._help, int(self._board[STEP]), seat, cores)
            yield
        finally:
            self._board[STEP] += 1
            self.threads = 1

    def run(self, jobs: JobTable) -> None:
        """Runs the jobs one after the other, and returns when all have ended."""
        _lead(self._address, jobs.address, jobs.count, self.threads)

    def _help(self, step: int, seat: int, cores: set[int] | None) -> None:
        if cores:
            os.sched_setaffinity(0, cores)
        _follow(self._address, step, seat)


@instruction(INTS(INT))
def _pointer(builder: ir.IRBuilder, address: ir.Value) -> ir.Value:
    return builder.inttoptr(address, address.type.as_pointer())


@instruction(INT(INTS))
def _read(builder: ir.IRBuilder, word: ir.Value) -> ir.Value:
    return builder.load_atomic(word, "acquire", 8)


@instruction(types.void(INTS, INT))
def _write(builder: ir.IRBuilder, word: ir.Value, value: ir.Value) -> None:
    builder.store_atomic(value, word, "release", 8)


@instruction(INT(INTS, INT))
def _fetch_and_add(builder: ir.IRBuilder, word: ir.Value, amount: ir.Value) -> ir.Value:
    return builder.atomic_rmw("add", word, amount, "acq_rel")


@instruction(types.void(INT, INTS, INT))
def call_task(builder: ir.IRBuilder, address: ir.Value, job: ir.Value, item: ir.Value) -> None:
    signature = ir.FunctionType(ir.VoidType(), [job.type, item.type])
    builder.call(builder.inttoptr(address, signature.as_pointer()), [job, item])


@instruction(types.void())
def _yield_core(builder: ir.IRBuilder) -> None:
    simd.call(builder, "sched_yield", simd.I32)


@inline
def _end_of_seat(items: int, seat: int, seats: int) -> int:
    return -(-items * (seat + 1) // seats)


@inline
def _take_items(board: Any, own_seat: int) -> None:
    """A helper may come late, even by a step. So it reads the job only once it holds an item."""
    seats = _read(board + SEATS)
    for turn in range(seats):
        seat = (own_seat + turn) % seats
        untaken, finished = board + (UNTAKEN + seat * APART), 0
        while _read(untaken) > 0:
            left = _fetch_and_add(untaken, -1)
            if left <= 0:
                break
            job = _pointer(board[JOB])  # The job cannot change until we report `finished`.
            call_task(job[TASK], job + FIELDS, _end_of_seat(job[ITEMS], seat, board[SEATS]) - left)
            finished += 1
        if finished:
            _fetch_and_add(board + FINISHED, finished)


@entry_point(types.void(INT, INT, INT, INT))
def _lead(address: int, jobs: int, count: int, seats: int) -> None:
    board = _pointer(address)
    _write(board + SEATS, seats)
    for job_address in range(jobs, jobs + count * JOB_WORDS * 8, JOB_WORDS * 8):
        job = _pointer(job_address)
        items = job[ITEMS]
        if items == 1 or seats == 1:
            for item in range(items):
                call_task(job[TASK], job + FIELDS, item)
            continue
        board[JOB], board[FINISHED] = job_address, 0
        for seat in range(seats):
            own = _end_of_seat(items, seat, seats) - _end_of_seat(items, seat - 1, seats)
            _write(board + (UNTAKEN + seat * APART), own)
        _write(board + POSTED, board[POSTED] + 1)
        _take_items(board, 0)
        while _read(board + FINISHED) < items:
            _yield_core()


@entry_point(types.void(INT, INT, INT))
def _follow(address: int, step: int, seat: int) -> None:
    board = _pointer(address)
    served = -1
    while _read(board + STEP) == step:
        posted = _read(board + POSTED)
        if posted == served:
            _yield_core()
        else:
            served = posted
            _take_items(board, seat)
