"""The memory that holds a shard's KV pages."""

import mmap
import os
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from engine_core.batch import PAGE_TOKENS
from engine_core.config.cache_spec import CacheSpec

PROBE_PAGES = 2

# A visitor is given one or more whole pieces in host memory, which it must not keep.
Visit = Callable[[memoryview], object]


class KvPool(ABC):
    """A page is [KV head][layer][keys, values], in 16-bit floats. Pages are never cleared.

    Two more pages are for probing transports, and the runner never touches them: peers read the
    one whose index is `pages`, and what we read from peers lands in the next.
    """

    # One head and layer has values of [token][head_dim]. So are its keys, unless transposed.
    transposes_keys: bool

    def __init__(self, specs: Sequence[CacheSpec], pages: int) -> None:
        shapes = {(spec.kv_heads, spec.head_dim) for spec in specs}
        assert len(shapes) == 1, "this layout needs the same heads in every layer"
        kv_heads, head_dim = shapes.pop()
        self.page_bytes = PAGE_TOKENS * sum(spec.bytes_per_token for spec in specs)
        self.head_bytes = self.page_bytes // kv_heads
        self._page_shape = (kv_heads, len(specs), 2, PAGE_TOKENS * head_dim)
        self.resize(pages)

    @property
    def layout(self) -> str:
        """A text that is equal for pools that can exchange a head's bytes, whatever their heads."""
        order = "keys[dim,token]" if self.transposes_keys else "keys[token,dim]"
        return f"{self.tensor.dtype} {order} token={PAGE_TOKENS}"

    def keys_and_values(self, layer: int) -> tuple[Tensor, Tensor]:
        """Returns views of a layer's cache, each of [page, token, KV head, head_dim]."""
        keys, values = torch.unflatten(self.tensor[:, :, layer], -1, (PAGE_TOKENS, -1)).unbind(2)
        if self.transposes_keys:
            keys = keys.view(*keys.shape[:2], -1, PAGE_TOKENS).mT
        return keys.transpose(1, 2), values.transpose(1, 2)

    def resize(self, pages: int) -> None:
        """Allocates the pool anew, and so forgets what it held."""
        self.pages = pages
        memory = self._allocate((pages + PROBE_PAGES) * self.page_bytes)
        self.tensor = memory.view(-1, *self._page_shape)

    def copy_page(self, source: int, target: int) -> None:
        self.tensor[target] = self.tensor[source]

    def adopt_thread(self) -> None:  # noqa: B027 (host memory needs nothing)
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
    """A pool in host memory, which peers on the same host can map through `fd`."""

    transposes_keys = True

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
