"""A KV pool in a GPU's memory, and the ways in which bytes enter and leave it."""

import math
from collections.abc import Sequence

import numpy as np
import torch
import triton
import triton.language as tl

from engine_core.config.cache_spec import CacheSpec
from engine_core.kv_cache.kv_pool import KvPool, Visit
from engine_core.ops.cuda import staging
from engine_core.ops.cuda.device import Gpu

# A pull has priority over compute, so it gets one program for only this share of the processors.
PULL_SHARE = 1 / 4
COPY_WORDS = 16384  # each program has these in flight, since 1 TB/s needs over 1 MB in all


class GpuKvPool(KvPool):
    """Keys and values are both [token][head_dim]. A slot is `page * PAGE_TOKENS + token`."""

    transposes_keys = False

    def __init__(self, specs: Sequence[CacheSpec], pages: int, gpu: Gpu, tp_size: int = 1) -> None:
        self.gpu = gpu
        super().__init__(specs, pages, tp_size)

    def pull(self, sources: list[int], targets: list[int], size: int) -> None:
        """Copies `size` bytes from each address to each offset in the pool, with one launch."""
        assert size % 16 == 0
        offsets = np.array([sources, targets], np.int64).T - np.array([self.tensor.data_ptr(), 0])
        words = self.tensor.view(-1).view(torch.int32)
        tiles = len(sources) * triton.cdiv(size // 4, COPY_WORDS)
        grid = (min(tiles, math.ceil(PULL_SHARE * self.gpu.processors)),)
        with self.gpu.beside_compute():
            pieces = self.gpu.upload(np.ascontiguousarray(offsets // 16))
            _copy_pieces[grid](words, pieces, tiles, size // 4, COPY_WORDS, num_warps=8)

    def adopt_thread(self) -> None:
        self.gpu.adopt_thread()

    def read(self, offsets: list[int], size: int, take: Visit) -> None:
        staging.download(self.gpu, self.tensor, offsets, size, take)

    def write(self, offsets: list[int], size: int, fill: Visit) -> None:
        staging.upload(self.gpu, self.tensor, offsets, size, fill)

    def _allocate(self, size: int) -> torch.Tensor:
        return torch.empty(size // 2, dtype=self.gpu.dtype, device=self.gpu.device)


@triton.jit(do_not_specialize=["tiles"])  # or a pull of a new length could wait for the compiler
def _copy_pieces(pool, pieces, tiles, words, BLOCK: tl.constexpr):
    """Pieces are counted from `pool` in units of 16 bytes, so that the loads are that wide."""
    tiles_a_piece = tl.cdiv(words, BLOCK)
    for tile in range(tl.program_id(0), tiles, tl.num_programs(0)):
        piece = pieces + 2 * (tile // tiles_a_piece)
        source, target = pool + tl.load(piece) * 4, pool + tl.load(piece + 1) * 4
        word = tile % tiles_a_piece * BLOCK + tl.arange(0, BLOCK)
        tl.store(target + word, tl.load(source + word, word < words), word < words)
