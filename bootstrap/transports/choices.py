"""Opens the transports that can reach a pool, fastest first."""

import importlib.util
import logging
from collections.abc import Callable

from bootstrap.transports.contract import Transport
from bootstrap.transports.rdma import Nixl
from bootstrap.transports.shm import SharedMemory
from bootstrap.transports.tcp import Tcp
from engine_core.kv_cache.kv_pool import HostKvPool, KvPool
from wire_protocol.errors import StartupError

log = logging.getLogger(__name__)

FASTEST_FIRST = ("cuda-ipc", "shm", "nixl", "tcp")


def open_transports(pool: KvPool, host: str, secret: bytes, choice: str) -> dict[str, Transport]:
    makers: dict[str, Callable[[], Transport]] = {}
    if isinstance(pool, HostKvPool):
        makers["shm"] = lambda: SharedMemory(pool)
    else:
        makers["cuda-ipc"] = lambda: _cuda_ipc(pool)
    # Between CPUs, NIXL is slower than our TCP without RDMA, so there it must be asked for.
    if choice == "nixl" or ("cuda-ipc" in makers and importlib.util.find_spec("nixl")):
        makers["nixl"] = lambda: Nixl(pool, host)
    makers["tcp"] = lambda: Tcp(pool, host, secret)
    if choice not in ("auto", *makers):
        raise StartupError(f"--transport {choice} cannot reach KV on this rank's device.")

    transports = {}
    for name in makers if choice == "auto" else [choice]:
        try:
            transports[name] = makers[name]()
        except OSError as error:
            if name in (choice, "tcp"):
                raise StartupError(f"Cannot use the transport {name}: {error}.") from error
            log.warning("KV cannot move by %s here, so a slower way is used: %s", name, error)
    return transports


def _cuda_ipc(pool: KvPool) -> Transport:
    from bootstrap.transports.cuda_ipc import CudaIpc  # it needs Triton
    from engine_core.ops.cuda.pool import GpuKvPool

    assert isinstance(pool, GpuKvPool)
    return CudaIpc(pool)
