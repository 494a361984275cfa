"""The memory that holds a shard's KV pages."""

import mmap
import os
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from engine_core.batch import PAGE_TOKENS
from engine_core.config.cache_spec import CacheSpec, group_layers, page_bytes_per_token

PROBE_PAGES = 2

# A visitor is given one or more whole pieces in host memory, which it must not keep.
Visit = Callable[[memoryview], object]


class KvPool(ABC):
    """A page holds one cache group, as [KV head][layer][keys, values]. It is never cleared.

    Two more pages are for probing transports, and the runner never touches them: peers read the
    one whose index is `pages`, and what we read from peers lands in the next.
    """

    # One head and layer has values of [token][head_dim]. So are its keys, unless transposed.
    transposes_keys: bool

    def __init__(self, specs: Sequence[CacheSpec], pages: int, tp_size: int = 1) -> None:
        """`specs` are the whole model's, of which this pool has one shard's heads."""
        self.groups = group_layers(specs)
        self.page_bytes = PAGE_TOKENS * page_bytes_per_token(self.groups, tp_size)
        self._tp_size = tp_size
        self._sources = [i if spec.source is None else spec.source for i, spec in enumerate(specs)]
        stored = {layer: i for i, group in enumerate(self.groups) for layer in group.layers}
        self.group_of = [stored[source] for source in self._sources]
        self._scales = torch.ones(len(specs), 2)
        self.resize(pages)

    @property
    def layout(self) -> str:
        """A text that is equal for pools that can exchange a head's bytes, whatever their heads."""
        order = "keys[dim,token]" if self.transposes_keys else "keys[token,dim]"
        return f"{self.tensor.dtype} {order} token={PAGE_TOKENS} {self._scales.tolist()}"

    def scales(self, layer: int) -> Tensor:
        """Returns a view of the factors by which a CPU stores a layer's keys, and its values."""
        return self._scales[self._sources[layer]]

    def group_pages(self, index: int) -> Tensor:
        """Returns the pool as one group sees it: [page, KV head, layer, 2, tokens * head_dim]."""
        group = self.groups[index]
        heads, tile = group.shard_heads(self._tp_size), PAGE_TOKENS * group.spec.head_dim
        used = self.tensor[:, : heads * len(group.layers) * 2 * tile]
        return used.view(len(used), heads, len(group.layers), 2, tile)

    def layer_pages(self, layer: int) -> Tensor:
        """Returns a view of the KV that a layer reads: [page, KV head, 2, tokens * head_dim]."""
        if layer not in self._views:
            group = self.group_of[layer]
            place = self.groups[group].layers.index(self._sources[layer])
            self._views[layer] = self.group_pages(group)[:, :, place]
        return self._views[layer]

    def keys_and_values(self, layer: int) -> tuple[Tensor, Tensor]:
        """Returns views of a layer's cache, each of [page, token, KV head, head_dim]."""
        keys, values = torch.unflatten(self.layer_pages(layer), -1, (PAGE_TOKENS, -1)).unbind(2)
        if self.transposes_keys:
            keys = keys.view(*keys.shape[:2], -1, PAGE_TOKENS).mT
        return keys.transpose(1, 2), values.transpose(1, 2)

    def resize(self, pages: int) -> None:
        """Allocates the pool anew, and so forgets what it held."""
        self.pages = pages
        self._views: dict[int, Tensor] = {}
        memory = self._allocate((pages + PROBE_PAGES) * self.page_bytes)
        self.tensor = memory.view(pages + PROBE_PAGES, -1)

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
