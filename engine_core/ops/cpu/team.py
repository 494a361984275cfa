"""Shares a kernel's items among threads, at a cost of well under a microsecond.

Threads take items one by one and the caller takes part, so a helper whose core is busy delays
only the item that it holds. Helpers spin during a step and sleep between steps.
"""

import functools
import os
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types

from engine_core.ops.cpu import simd
from engine_core.ops.cpu.jit import INT, INTS, entry_point, inline, instruction, job_layout

# Words of the board that the threads share. Those that change often have a cache line each.
STEP, TASK, ITEMS, UNTAKEN, FINISHED, JOB, BOARD_WORDS = 0, 1, 2, 16, 32, 48, 96

MAX_HELPERS = 255

_layout = functools.cache(job_layout)


class Team:
    def __init__(self) -> None:
        self.threads = 1
        self._board = np.zeros(BOARD_WORDS, np.int64)
        self._bytes = self._board.data
        self._address = self._board.ctypes.data
        self._helpers = ThreadPoolExecutor(MAX_HELPERS, thread_name_prefix="kernels")

    @contextmanager
    def working(self, threads: int) -> Iterator[None]:
        """Helpers join in, on the cores that the calling thread may use at this moment."""
        self.threads = threads
        for _ in range(threads - 1):
            cores = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else None
            self._helpers.submit(self._help, int(self._board[STEP]), cores)
        try:
            yield
        finally:
            self._board[STEP] += 1
            self.threads = 1

    def run(self, task: Any, job: tuple[Any, ...], items: int) -> None:
        _layout(type(job)).pack_into(self._bytes, JOB * 8, *job)
        _lead(self._address, task.address, items)

    def _help(self, step: int, cores: set[int] | None) -> None:
        if cores:
            os.sched_setaffinity(0, cores)
        _follow(self._address, step)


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
def _call(builder: ir.IRBuilder, address: ir.Value, job: ir.Value, item: ir.Value) -> None:
    signature = ir.FunctionType(ir.VoidType(), [job.type, item.type])
    builder.call(builder.inttoptr(address, signature.as_pointer()), [job, item])


@instruction(types.void())
def _yield_core(builder: ir.IRBuilder) -> None:
    simd.call(builder, "sched_yield", simd.I32)


@inline
def _take_item(board: Any) -> bool:
    if _read(board + UNTAKEN) <= 0:
        return False
    untaken = _fetch_and_add(board + UNTAKEN, -1)
    if untaken > 0:  # the job cannot change until this item is finished
        _call(board[TASK], board + JOB, board[ITEMS] - untaken)
        _fetch_and_add(board + FINISHED, 1)
    return True


@entry_point(types.void(INT, INT, INT))
def _lead(address: int, task: int, items: int) -> None:
    board = _pointer(address)
    board[TASK], board[ITEMS], board[FINISHED] = task, items, 0
    _write(board + UNTAKEN, items)
    while _read(board + FINISHED) < items:
        if not _take_item(board):
            _yield_core()


@entry_point(types.void(INT, INT))
def _follow(address: int, step: int) -> None:
    board = _pointer(address)
    while _read(board + STEP) == step:
        if not _take_item(board):
            _yield_core()
