"""The memory that holds a shard's KV pages."""

import mmap
import os
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable

import torch
from torch import Tensor

from engine_core.batch import PAGE_TOKENS
from engine_core.config.model import ModelConfig

PROBE_PAGES = 2

# It is given one or more whole pieces in host memory, which it must not keep.
Visit = Callable[[memoryview], object]


class KvPool(ABC):
    """A page is [KV head][layer][keys, values], in 16-bit floats. Pages are never cleared.

    Two more pages are for probing transports, and the runner never touches them: peers read the
    one whose index is `pages`, and what we read from peers lands in the next.
    """

    order: str  # of the keys of one head and layer. Values are [token][head_dim]

    def __init__(self, config: ModelConfig, pages: int) -> None:
        self.page_bytes = PAGE_TOKENS * config.kv_bytes_per_token
        self.head_bytes = self.page_bytes // config.kv_heads
        self._page_shape = (config.kv_heads, config.layers, 2, PAGE_TOKENS * config.head_dim)
        self.resize(pages)

    @property
    def layout(self) -> str:
        """The same for pools that can exchange a head's bytes, however many heads each has."""
        return f"{self.tensor.dtype} {self.order} token={PAGE_TOKENS}"

    def resize(self, pages: int) -> None:
        """Forgets what the pool held."""
        self.pages = pages
        memory = self._allocate((pages + PROBE_PAGES) * self.page_bytes)
        self.tensor = memory.view(-1, *self._page_shape)

    def copy_page(self, source: int, target: int) -> None:
        self.tensor[target] = self.tensor[source]

    @abstractmethod
    def adopt_thread(self) -> None:
        """Lets a library reach the pool by its address, from the calling thread."""

    @abstractmethod
    def read(self, offsets: list[int], size: int, take: Visit) -> None:
        """Shows `take` the `size` bytes at each offset, in order. `size` is at most a page."""

    @abstractmethod
    def write(self, offsets: list[int], size: int, fill: Visit) -> None:
        """Has `fill` supply those bytes. Nothing is written once this has returned or raised."""

    @abstractmethod
    def _allocate(self, size: int) -> Tensor: ...


class HostKvPool(KvPool):
    """Peers on the same host can map it through `fd`."""

    order = "keys[dim,token]"

    def adopt_thread(self) -> None:
        pass

    def read(self, offsets: list[int], size: int, take: Visit) -> None:
        for offset in offsets:
            take(self.memory[offset : offset + size])

    def write(self, offsets: list[int], size: int, fill: Visit) -> None:
        self.read(offsets, size, fill)

    def _allocate(self, size: int) -> Tensor:
        self.fd: int | None = None
        if hasattr(os, "memfd_create"):
            self.fd = os.memfd_create("twinpool-kv")
            weakref.finalize(self, os.close, self.fd)
            os.ftruncate(self.fd, size)
        self.memory = memoryview(mmap.mmap(-1 if self.fd is None else self.fd, size))
        return torch.frombuffer(self.memory, dtype=torch.float16)
