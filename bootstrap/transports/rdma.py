"""NIXL: one-sided reads of the peer's registered pool, over RDMA where the hardware has it."""

import os
import secrets
import threading
import time
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import psutil

from engine_core.kv_cache.kv_pool import KvPool
from wire_protocol.loopback import is_loopback
from wire_protocol.ranks import SILENCE_SECONDS

POLL_SECONDS = 0.0001  # while a read is under way
PROGRESS_SECONDS = 0.001  # NIXL's own progress thread would take a whole core
MIN_BYTES_PER_SECOND = 20e6  # a slower read is given up
RDMA_DEVICES = Path("/sys/class/infiniband")


class _Endpoint(msgspec.Struct):
    metadata: bytes  # compressed, as every heartbeat carries it
    address: int
    device: int
    memory: str


class Nixl:
    def __init__(self, pool: KvPool, host: str) -> None:
        if devices := network_devices(host):
            os.environ.setdefault("UCX_NET_DEVICES", ",".join(devices))
        os.environ.setdefault("NIXL_LOG_LEVEL", "WARN")
        try:
            import nixl
        except ImportError as error:
            raise OSError("it needs: pip install 'twinpool[nixl]'") from error

        self._pool, tensor = pool, pool.tensor
        self._lock = threading.Lock()
        self._closed = threading.Event()
        memory, device = ("VRAM", tensor.device.index) if tensor.is_cuda else ("DRAM", 0)
        config = nixl.nixl_agent_config(enable_prog_thread=False)
        with _as_os_error():
            pool.adopt_thread()
            self._agent = nixl.nixl_agent(secrets.token_hex(8), config)
            self._agent.register_memory([(tensor.data_ptr(), tensor.nbytes, device, "")], memory)
            metadata = zlib.compress(self._agent.get_agent_metadata())
        self.own = _Endpoint(metadata, tensor.data_ptr(), device, memory)
        self.endpoint = msgspec.json.encode(self.own).decode()
        self._progress = threading.Thread(target=self._make_progress, name="nixl", daemon=True)
        self._progress.start()

    @contextmanager
    def agent(self) -> Iterator[Any]:
        """Yields the NIXL agent, to one thread at a time."""
        with self._lock, _as_os_error():
            self._pool.adopt_thread()
            yield self._agent

    def connect(self, endpoint: str) -> "_Reader":
        return _Reader(self, msgspec.json.decode(endpoint, type=_Endpoint))

    def close(self) -> None:
        self._closed.set()
        self._progress.join()

    def _make_progress(self) -> None:
        """Polls the agent, since without RDMA it serves a peer's read only while it is called."""
        while not self._closed.wait(PROGRESS_SECONDS):
            with suppress(OSError), self.agent() as agent:
                agent.get_new_notifs()


class _Reader:
    def __init__(self, nixl: Nixl, endpoint: _Endpoint) -> None:
        self._nixl = nixl
        self._endpoint = endpoint
        self._turn = threading.Lock()
        with nixl.agent() as agent:
            self._name = agent.add_remote_agent(zlib.decompress(endpoint.metadata))

    def read(self, sources: list[int], targets: list[int], size: int) -> None:
        with self._turn:
            deadline = (
                time.monotonic() + SILENCE_SECONDS + len(sources) * size / MIN_BYTES_PER_SECOND
            )
            with self._nixl.agent() as agent:
                ours = _pieces(agent, self._nixl.own, targets, size)
                theirs = _pieces(agent, self._endpoint, sources, size)
                handle = agent.initialize_xfer("READ", ours, theirs, self._name)
                state = agent.transfer(handle)
            while state == "PROC":
                time.sleep(POLL_SECONDS)
                if time.monotonic() > deadline and self._cancelled(handle):
                    raise TimeoutError("the peer does not answer")
                with self._nixl.agent() as agent:
                    state = agent.check_xfer_state(handle)
            with self._nixl.agent() as agent:
                agent.release_xfer_handle(handle)
            if state != "DONE":
                raise OSError("NIXL could not read the pages")

    def close(self) -> None:
        with self._turn, suppress(OSError), self._nixl.agent() as agent:
            agent.remove_remote_agent(self._name)

    def _cancelled(self, handle: Any) -> bool:
        """Tries to cancel a read. NIXL refuses if it cannot stop it, and then we must wait."""
        with suppress(OSError), self._nixl.agent() as agent:
            agent.release_xfer_handle(handle)
            agent.remove_remote_agent(self._name)  # so that no late answer has a way in
            return True
        return False


def network_devices(host: str) -> list[str]:
    """Returns the interface of `host`, and the RDMA ports. Unless told, UCX listens on all."""
    if is_loopback(host):
        return ["lo"]
    for interface, addresses in psutil.net_if_addrs().items():
        if any(each.address == host for each in addresses):
            ports = sorted(RDMA_DEVICES.glob("*/ports/*"))
            return [interface, *(f"{port.parents[1].name}:{port.name}" for port in ports)]
    return []


def _pieces(agent: Any, endpoint: _Endpoint, offsets: list[int], size: int) -> Any:
    rows = [(endpoint.address + offset, size, endpoint.device) for offset in offsets]
    return agent.get_xfer_descs(np.array(rows, np.uint64), endpoint.memory)


@contextmanager
def _as_os_error() -> Iterator[None]:
    try:
        yield
    except Exception as error:  # NIXL's errors have no common base
        raise OSError(f"{type(error).__name__}: {error}") from error
