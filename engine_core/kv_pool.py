"""The memory that holds a shard's KV pages."""

import mmap
import os
import weakref
from abc import ABC, abstractmethod
from contextlib import AbstractContextManager, nullcontext
from typing import Protocol

import torch
from torch import Tensor

from engine_core.batch import PAGE_TOKENS
from engine_core.model_config import ModelConfig

PROBE_PAGES = 2


class Window(Protocol):
    """Shows one thread up to a page of the pool at a time, as bytes in host memory."""

    def read(self, offset: int, size: int) -> memoryview: ...

    def write(self, offset: int, size: int) -> AbstractContextManager[memoryview]: ...


class KvPool(ABC):
    """A page is [KV head][layer][keys, values], in 16-bit floats. Pages are never cleared.

    Two more pages are for probing transports, and the runner never touches them: peers read the
    one whose index is `pages`, and what we read from peers lands in the next.
    """

    order: str  # of the keys of one head and layer. Values are [token][head_dim]
    extra_pages = PROBE_PAGES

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
        memory = self._allocate((pages + self.extra_pages) * self.page_bytes)
        self.tensor = memory.view(-1, *self._page_shape)

    def copy_page(self, source: int, target: int) -> None:
        self.tensor[target] = self.tensor[source]

    @abstractmethod
    def adopt_thread(self) -> None:
        """Lets a library reach the pool by its address, from the calling thread."""

    @abstractmethod
    def window(self) -> Window: ...

    @abstractmethod
    def _allocate(self, size: int) -> Tensor: ...


class HostKvPool(KvPool):
    """Peers on the same host can map it through `fd`."""

    order = "keys[dim,token]"

    def adopt_thread(self) -> None:
        pass

    def window(self) -> Window:
        return self

    def read(self, offset: int, size: int) -> memoryview:
        return self.memory[offset : offset + size]

    def write(self, offset: int, size: int) -> AbstractContextManager[memoryview]:
        return nullcontext(self.read(offset, size))

    def _allocate(self, size: int) -> Tensor:
        self.fd: int | None = None
        if hasattr(os, "memfd_create"):
            self.fd = os.memfd_create("twinpool-kv")
            weakref.finalize(self, os.close, self.fd)
            os.ftruncate(self.fd, size)
        self.memory = memoryview(mmap.mmap(-1 if self.fd is None else self.fd, size))
        return torch.frombuffer(self.memory, dtype=torch.float16)
