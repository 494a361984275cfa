"""CUDA IPC: maps the peer's pool into our GPU's addresses, and copies from it with one kernel."""

import threading
from pathlib import Path

import msgspec

from bootstrap.transports.contract import check_inside
from engine_core.ops.cuda.pool import GpuKvPool


class _Endpoint(msgspec.Struct):
    boot: str  # of the host's kernel, which containers share
    gpu: str  # a UUID, since every process numbers the GPUs in its own way
    handle: bytes
    offset: int
    size: int


class CudaIpc:
    def __init__(self, pool: GpuKvPool) -> None:
        self._pool = pool
        self._boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        handle, offset = pool.gpu.export(pool.tensor)
        endpoint = _Endpoint(self._boot, pool.gpu.uuid, handle, offset, pool.tensor.nbytes)
        self.endpoint = msgspec.json.encode(endpoint).decode()

    def connect(self, endpoint: str) -> "_Reader":
        theirs = msgspec.json.decode(endpoint, type=_Endpoint)
        if theirs.boot != self._boot:
            raise OSError("the peer is not on this host")
        try:
            return _Reader(self._pool, theirs)
        except OSError as error:
            raise OSError(f"{self._pool.gpu.uuid} cannot map {theirs.gpu}: {error}") from error

    def close(self) -> None:
        pass


class _Reader:
    def __init__(self, pool: GpuKvPool, endpoint: _Endpoint) -> None:
        self._pool = pool
        self._endpoint = endpoint
        self._base: int | None = pool.gpu.map(endpoint.handle)
        self._turn = threading.Lock()

    def read(self, sources: list[int], targets: list[int], size: int) -> None:
        check_inside(sources, size, self._endpoint.size)  # a stray read would end this process
        with self._turn:
            if self._base is None:
                raise OSError("the peer has gone")
            start = self._base + self._endpoint.offset
            self._pool.pull([start + source for source in sources], targets, size)

    def close(self) -> None:
        with self._turn:
            if self._base is not None:
                base, self._base = self._base, None
                self._pool.gpu.unmap(base)
