"""The collectives of the processes that step together: NCCL on GPUs, gloo on CPUs.

They are all on one host, so they meet through a file and talk over loopback.
"""

import os
from datetime import timedelta
from typing import Any

import torch.distributed as dist
from torch import Tensor
from torch.distributed import FileStore, PrefixStore  # type: ignore[attr-defined]

from engine_core.distributed.sharding import Shard

COLLECTIVE_SECONDS = 60.0  # A process that keeps the others waiting this long ends them all.
LOADING_SECONDS = 3600.0


class ProcessGroups:
    """A process on its own needs no `rendezvous` file, and all its collectives do nothing."""

    def __init__(self, shard: Shard, rendezvous: str = "", on_gpu: bool = False) -> None:
        self.shard = shard
        self._shards = self._ranks = None
        if shard.count == 1:
            return
        self._store = FileStore(rendezvous)
        self._store.set_timeout(timedelta(seconds=LOADING_SECONDS))
        self.compare("started", 0)
        if shard.tp_size > 1:
            self._shards = self._join(f"rank{shard.dp_rank}", shard.tp_rank, shard.tp_size, on_gpu)
        if shard.dp_size > 1:
            self._ranks = self._join(f"shard{shard.tp_rank}", shard.dp_rank, shard.dp_size, on_gpu)

    def compare(self, topic: str, value: int) -> list[int]:
        """Returns every process's value. It is for start-up, when some may be minutes behind."""
        if self.shard.count == 1:
            return [value]
        self._store.set(f"{topic}/{self.shard.index}", str(value))
        return [int(self._store.get(f"{topic}/{index}")) for index in range(self.shard.count)]

    def copy_from_leader(self, tensor: Tensor) -> None:
        if self._shards:
            self._shards.broadcast(tensor, 0).wait()

    def tp_all_reduce(self, tensor: Tensor) -> None:
        if self._shards:
            self._shards.allreduce([tensor]).wait()

    def dp_all_reduce(self, tensor: Tensor) -> None:
        if self._ranks:
            self._ranks.allreduce([tensor]).wait()

    def _join(self, name: str, index: int, size: int, on_gpu: bool) -> Any:
        # The group is made directly, as `init_process_group` would listen on an outward address.
        options: Any
        if on_gpu:
            # NCCL checks no secret, and GPU images often name an outward interface here.
            os.environ["NCCL_SOCKET_IFNAME"] = "lo"
            os.environ.setdefault("NCCL_RAS_ENABLE", "0")  # It would listen on a fixed port.
            backend: Any = dist.ProcessGroupNCCL
            options = backend.Options()
        else:
            backend = dist.ProcessGroupGloo
            options = backend._Options()
            options._devices = [backend.create_device(hostname="127.0.0.1")]
        options._timeout = timedelta(seconds=COLLECTIVE_SECONDS)
        return backend(PrefixStore(name, self._store), index, size, options)
