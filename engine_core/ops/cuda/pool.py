"""A KV pool in a GPU's memory, and the ways in which bytes enter and leave it."""

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch
import triton
import triton.language as tl

from engine_core.batch import PAGE_TOKENS
from engine_core.kv_pool import PROBE_PAGES, KvPool
from engine_core.model_config import ModelConfig
from engine_core.ops.cuda.device import Gpu

SCRATCH_ROWS = 256
COPY_WORDS = 4096


class GpuKvPool(KvPool):
    """Keys and values are both [token][head_dim]. A slot is `page * PAGE_TOKENS + token`.

    After the probes come scratch slots, for tokens that have no page yet.
    """

    order = "keys[token,dim]"
    extra_pages = PROBE_PAGES + SCRATCH_ROWS // PAGE_TOKENS

    def __init__(self, config: ModelConfig, pages: int, gpu: Gpu) -> None:
        self.gpu = gpu
        super().__init__(config, pages)

    @property
    def first_scratch_slot(self) -> int:
        return (self.pages + PROBE_PAGES) * PAGE_TOKENS

    def pull(self, sources: list[int], targets: list[int], size: int) -> None:
        """Copies `size` bytes from each address to each offset in the pool, with one launch."""
        assert size % 16 == 0
        offsets = np.array([sources, targets], np.int64).T - np.array([self.tensor.data_ptr(), 0])
        words = self.tensor.view(-1).view(torch.int32)
        with self.gpu.beside_compute():
            pieces = self.gpu.upload(np.ascontiguousarray(offsets // 16))
            grid = (len(sources), triton.cdiv(size // 4, COPY_WORDS))
            _copy_pieces[grid](words, pieces, size // 4, COPY_WORDS)

    def adopt_thread(self) -> None:
        self.gpu.adopt_thread()

    def window(self) -> "_PinnedWindow":
        return _PinnedWindow(self)

    def _allocate(self, size: int) -> torch.Tensor:
        return torch.empty(size // 2, dtype=self.gpu.dtype, device=self.gpu.device)


class _PinnedWindow:
    def __init__(self, pool: GpuKvPool) -> None:
        self._gpu = pool.gpu
        self._bytes = pool.tensor.view(-1).view(torch.uint8)
        self._staging = pool.gpu.pinned_bytes(pool.page_bytes)

    def read(self, offset: int, size: int) -> memoryview:
        with self._gpu.beside_compute():
            self._staging[:size].copy_(self._bytes[offset : offset + size], non_blocking=True)
        return self._staging[:size].numpy().data

    @contextmanager
    def write(self, offset: int, size: int) -> Iterator[memoryview]:
        yield self._staging[:size].numpy().data
        with self._gpu.beside_compute():
            self._bytes[offset : offset + size].copy_(self._staging[:size], non_blocking=True)


@triton.jit
def _copy_pieces(pool, pieces, words, BLOCK: tl.constexpr):
    """Pieces are counted from `pool` in units of 16 bytes, so that the loads are that wide."""
    piece = pieces + 2 * tl.program_id(0)
    word = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    values = tl.load(pool + tl.load(piece) * 4 + word, word < words)
    tl.store(pool + tl.load(piece + 1) * 4 + word, values, word < words)
