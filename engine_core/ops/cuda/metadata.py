"""Where a step's rows are in the pool, and how its attention is cut up, in one upload."""

from itertools import chain
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from engine_core.batch import PAGE_TOKENS
from engine_core.config.cache_spec import CacheSpec
from engine_core.config.model import ModelConfig
from engine_core.kv_cache.page_tables import TableWrite
from engine_core.ops.cuda import rowwise
from engine_core.ops.cuda.attention import PagedAttention
from engine_core.ops.cuda.pool import GpuKvPool
from engine_core.ops.cuda.work_list import ITEM_FIELDS, JOIN_FIELDS, Ints
from engine_core.ops.indices import expand
from engine_core.ops.interface import Segment
from engine_core.ops.rope import Rotations

ALIGNMENT = 4  # Arrays start at multiples of this many words, or Triton would compile again.
LIST_WIDTHS = (ITEM_FIELDS, ITEM_FIELDS, JOIN_FIELDS)


class CudaMetadata(NamedTuple):
    positions: Tensor
    slots: Tensor
    rotations: Tensor
    work_lists: dict[CacheSpec, list[Tensor]]  # Each cache group's spec has its own lists.


class MetadataBuilder:
    """Metadata is made as arrays: each row's position, each row's table, then the work lists.

    Those are packed into one buffer, where a graph gives each more room than it needs.
    """

    def __init__(
        self,
        config: ModelConfig,
        attention: dict[CacheSpec, PagedAttention],
        rope: Rotations,
        pool: GpuKvPool,
        tables: int,
    ) -> None:
        self._attention = attention
        self._gpu = gpu = pool.gpu
        self._rope = rope
        width, groups = -(-config.max_positions // PAGE_TOKENS), len(pool.groups)
        self.page_tables = torch.zeros(tables, width, groups, dtype=torch.int32, device=gpu.device)

    def write_tables(self, writes: list[TableWrite]) -> None:
        places: list[int] = []
        entries: list[int] = []
        tables, width = len(self.page_tables), self.page_tables.stride(0)
        for table, first, pages in writes:
            if table >= tables or first + len(pages) > width:
                raise IndexError("A step has too many sequences, or one that is too long.")
            places += range(table * width + first, table * width + first + len(pages))
            entries += pages
        index, values = self._gpu.upload(np.array([places, entries], np.int64))
        self.page_tables.view(-1).index_copy_(0, index, values.int())

    def arrays(self, segments: list[Segment]) -> list[Ints]:
        flat = np.fromiter(chain.from_iterable(segments), np.int64, 3 * len(segments))
        tables, starts, ends = flat.reshape(-1, 3).T
        if ends.max(initial=0) > self.page_tables.shape[1] * PAGE_TOKENS:
            raise IndexError("A sequence is longer than the model allows.")
        counts = ends - starts
        owner, index = expand(counts)
        described = np.stack([counts.cumsum() - counts, tables, starts, ends], 1)
        work_lists = (a.work_lists(described, s.window) for s, a in self._attention.items())
        return [starts[owner] + index, tables[owner], *chain.from_iterable(work_lists)]

    def graph_lengths(self, rows: int, wide: bool) -> list[int]:
        """Returns the most entries that each array can have, in a step of up to that many rows."""
        longest = (each.longest_lists(rows, wide) for each in self._attention.values())
        return [rows, rows, *chain.from_iterable(longest)]

    def pack(self, arrays: list[Ints], lengths: list[int]) -> Tensor:
        """Uploads the arrays, padded to `lengths` with rows that have no table and empty items."""
        places = self._places(lengths)
        packed = np.zeros(places[-1].stop, np.int32)
        packed[places[1]] = rowwise.NO_TABLE
        for array, place in zip(arrays, places, strict=True):
            packed[place][: array.size] = array.ravel()
        return self._gpu.upload(packed)

    def unpack(self, packed: Tensor, lengths: list[int]) -> CudaMetadata:
        """Launches the lookup of each row's slot, so a graph must include this call."""
        positions, tables, *flat = (packed[place] for place in self._places(lengths))
        lists = iter(flat)
        work_lists = {
            spec: [next(lists).view(-1, width) for width in LIST_WIDTHS] for spec in self._attention
        }
        slots, rotations = rowwise.locate(positions, tables, self.page_tables, self._rope)
        return CudaMetadata(positions, slots, rotations, work_lists)

    def _places(self, lengths: list[int]) -> list[slice]:
        places, start = [], 0
        for length, width in zip(lengths, (1, 1, *LIST_WIDTHS * len(self._attention)), strict=True):
            places.append(slice(start, start + length * width))
            start += length * width + -(length * width) % ALIGNMENT
        return places


def rewind(packed: Tensor, rewinds: Tensor | None) -> None:
    """Moves rows back to their real positions, which come first in the packed buffer."""
    if rewinds is not None:
        packed[: len(rewinds)].sub_(rewinds)
