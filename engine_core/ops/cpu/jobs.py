"""Packs jobs as the words that a team reads, so that many run in one call, and can run again."""

import struct
from typing import Any, NamedTuple

import numpy as np

from engine_core.ops.cpu.jit import job_layout

TASK, ITEMS, FIELDS, JOB_WORDS = 0, 1, 2, 32  # A job fills whole cache lines.
_HEADER = struct.Struct("Pq")


class KernelJob(NamedTuple):
    task: Any
    fields: tuple[Any, ...]
    items: int


class JobTable:
    def __init__(self, count: int) -> None:
        self.count = count
        self._words = np.zeros(count * JOB_WORDS, np.int64)
        self._bytes = self._words.data
        self.address = self._words.ctypes.data

    def write(self, index: int, job: KernelJob) -> None:
        start = index * JOB_WORDS * 8
        _HEADER.pack_into(self._bytes, start, job.task.address, job.items)
        job_layout(type(job.fields)).pack_into(self._bytes, start + FIELDS * 8, *job.fields)


class Recording(JobTable):
    """Jobs that can be moved from the `buffers` at these addresses to others of the same shapes."""

    def __init__(self, jobs: list[KernelJob], buffers: list[int]) -> None:
        super().__init__(len(jobs))
        codes = ""
        for index, job in enumerate(jobs):
            self.write(index, job)
            codes += (FIELDS * " " + job_layout(type(job.fields)).format).ljust(JOB_WORDS)
        assert len(codes) == len(self._words)
        is_address = np.frombuffer(codes.encode(), "S1") == b"P"
        addresses = np.flatnonzero(is_address & (self._words != 0))
        found, self._buffer_of_place = np.nonzero(self._words[addresses, None] == buffers)
        self._places = addresses[found]

    def move_to(self, buffers: list[int]) -> None:
        self._words[self._places] = np.array(buffers)[self._buffer_of_place]
