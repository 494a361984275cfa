"""Shared memory: maps the peer's pool read-only. The pool has no name, so none is left behind."""

import mmap
import os
import stat
from pathlib import Path

import numpy as np

from bootstrap.transports.contract import Pool


class SharedMemory:
    def __init__(self, pool: Pool) -> None:
        self._page_bytes = pool.page_bytes
        self.door = None if pool.fd is None else f"/proc/{os.getpid()}/fd/{pool.fd}"

    def connect(self, door: str) -> "_Reader":
        # On another host the same path can name anything, and opening a pipe would block.
        path = Path(door)
        found = path.stat()
        if not stat.S_ISREG(found.st_mode) or not found.st_size or found.st_size % self._page_bytes:
            raise OSError("the peer's pool is not on this host")
        with path.open("rb") as file:
            memory = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        return _Reader(np.frombuffer(memory, np.uint8).reshape(-1, self._page_bytes))

    def close(self) -> None:
        pass


class _Reader:
    def __init__(self, pages: np.ndarray) -> None:
        self._pages = pages

    def read(self, sources: list[int], targets: list[memoryview]) -> None:
        if not all(0 <= page < len(self._pages) for page in sources):
            raise OSError("no such page in the peer's pool")
        for source, target in zip(sources, targets, strict=True):
            np.copyto(np.frombuffer(target, np.uint8), self._pages[source])  # releases the GIL

    def close(self) -> None:
        pass  # the mapping ends with the last reference, which a copy in progress may hold
