"""Shared memory: maps the peer's pool read-only."""

import numpy as np
from llvmlite import ir
from numba import types

from bootstrap.peer_files import map_peer_file, path_for_peers
from bootstrap.transports.contract import check_inside
from engine_core.kv_cache.kv_pool import HostKvPool
from engine_core.ops.cpu.jit import INT, entry_point, instruction

_LINE_BYTES = 64
_LINE = ir.VectorType(ir.IntType(64), _LINE_BYTES // 8)


class SharedMemory:
    def __init__(self, pool: HostKvPool) -> None:
        if pool.fd is None:
            raise OSError("this system has no memfd")
        self._ours = np.frombuffer(pool.memory, np.uint8)
        self.endpoint = path_for_peers(pool.fd)

    def connect(self, endpoint: str) -> "_Reader":
        return _Reader(np.frombuffer(map_peer_file(endpoint), np.uint8), self._ours)

    def close(self) -> None:
        pass


class _Reader:
    def __init__(self, theirs: np.ndarray, ours: np.ndarray) -> None:
        self._theirs = theirs
        self._ours = ours

    def read(self, sources: list[int], targets: list[int], size: int) -> None:
        check_inside(sources, size, len(self._theirs))
        assert all(0 <= target <= len(self._ours) - size for target in targets)
        assert not any(number % _LINE_BYTES for number in (size, *targets))
        pieces = np.array([sources, targets], np.int64)
        _copy_pieces(self._theirs.ctypes.data, self._ours.ctypes.data, pieces, size)

    def close(self) -> None:
        pass  # the mapping ends with the last reference, which a copy in progress may hold


@instruction(types.void(INT, INT))
def _copy_line(builder: ir.IRBuilder, source: ir.Value, target: ir.Value) -> None:
    line = builder.load(builder.inttoptr(source, _LINE.as_pointer()), align=1)
    store = builder.store(line, builder.inttoptr(target, _LINE.as_pointer()), align=_LINE_BYTES)
    store.set_metadata("nontemporal", builder.module.add_metadata([ir.IntType(32)(1)]))


@instruction(types.void())
def _finish_stores(builder: ir.IRBuilder) -> None:
    builder.fence("seq_cst")


@entry_point(types.void(INT, INT, types.int64[:, ::1], INT))
def _copy_pieces(theirs: int, ours: int, pieces: np.ndarray, size: int) -> None:
    """Writes past the cache, so a target is not read first. memcpy does so only for huge pieces."""
    for piece in range(pieces.shape[1]):
        source, target = theirs + pieces[0, piece], ours + pieces[1, piece]
        for start in range(0, size, _LINE_BYTES):
            _copy_line(source + start, target + start)
    _finish_stores()
