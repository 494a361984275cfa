"""Shared memory: maps the peer's pool read-only."""

import numpy as np

from bootstrap.peer_files import map_peer_file, path_for_peers
from bootstrap.transports.contract import check_inside
from engine_core.kv_pool import HostKvPool


class SharedMemory:
    def __init__(self, pool: HostKvPool) -> None:
        if pool.fd is None:
            raise OSError("this system has no memfd")
        self._ours = np.frombuffer(pool.memory, np.uint8)
        self.door = path_for_peers(pool.fd)

    def connect(self, door: str) -> "_Reader":
        return _Reader(np.frombuffer(map_peer_file(door), np.uint8), self._ours)

    def close(self) -> None:
        pass


class _Reader:
    def __init__(self, theirs: np.ndarray, ours: np.ndarray) -> None:
        self._theirs = theirs
        self._ours = ours

    def read(self, sources: list[int], targets: list[int], size: int) -> None:
        check_inside(sources, size, len(self._theirs))
        for source, target in zip(sources, targets, strict=True):
            # This releases the GIL.
            self._ours[target : target + size] = self._theirs[source : source + size]

    def close(self) -> None:
        pass  # the mapping ends with the last reference, which a copy in progress may hold
