"""Shared memory: maps the peer's pool read-only. The pool has no name, so none is left behind."""

import mmap
import os
import stat
from pathlib import Path

import numpy as np

from bootstrap.transports.contract import Pool


def path_for_peers(fd: int) -> str:
    return f"/proc/{os.getpid()}/fd/{fd}"


def map_peer_file(path: str) -> mmap.mmap:
    """On another host the same path can name anything, so the caller must check what it holds."""
    found = Path(path).stat()
    if not stat.S_ISREG(found.st_mode) or not found.st_size:  # opening a pipe would block
        raise OSError("the peer is not on this host")
    with Path(path).open("rb") as file:
        return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)


class SharedMemory:
    def __init__(self, pool: Pool) -> None:
        self._page_bytes = pool.page_bytes
        self.door = None if pool.fd is None else path_for_peers(pool.fd)

    def connect(self, door: str) -> "_Reader":
        memory = map_peer_file(door)
        if len(memory) % self._page_bytes:
            raise OSError("the peer is not on this host")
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
