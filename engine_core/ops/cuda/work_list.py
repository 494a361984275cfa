"""Cuts a step's attention into items of about equal work, however uneven its contexts are.

A tile is a few consecutive tokens of one sequence. An item is a tile and a piece of its context,
and runs as one program for each KV head. A tile that has several pieces needs them joined.
"""

from typing import NamedTuple

import numba
import numpy as np
from numpy.typing import NDArray

Ints = NDArray[np.int64]

WHOLE = -1  # An item with this as its `part` has its tile's whole context.


class WorkItem(NamedTuple):
    row: int  # This is the row of the tile's first token.
    tokens: int  # This is 0 in an item that only pads a graph's list.
    table: int
    first_key: int  # This is 0 in a tile's first piece, whatever its window.
    end_key: int
    part: int  # Its first token has this row among the partial results.


class Join(NamedTuple):
    row: int
    first_part: int
    stride: int
    parts: int  # This is 0 in a join that only pads a graph's list.


ITEM_FIELDS, JOIN_FIELDS = len(WorkItem._fields), len(Join._fields)


class Cutter(NamedTuple):
    least_tokens: int  # Shorter segments are left out.
    most_tokens: int  # Longer segments are left out too.
    tile_tokens: int
    block_keys: int  # Pieces are whole blocks of this many keys.
    least_blocks: int  # A piece has at least this many blocks.
    wanted_items: int  # This many items fill the GPU.

    @property
    def most_parts(self) -> int:
        """A tile of b > n blocks has ceil(b / n) < 2 b / n pieces, and n >= all blocks / wanted."""
        return 2 * self.wanted_items * self.tile_tokens


@numba.njit(cache=True)
def cut(cutter: Cutter, segments: Ints, window: int, first_part: int) -> tuple[Ints, Ints]:
    """Returns arrays with the columns of `WorkItem`, longest first, and with those of `Join`.

    `segments` has the columns (first row, table, start, end). A start may prove lower on the
    device, where the kernel clips each piece to what its tile really sees.
    """
    size, tiles, all_blocks = cutter.block_keys, [], 0
    for row, table, start, end in segments:
        if not cutter.least_tokens <= end - start <= cutter.most_tokens:
            continue
        for position in range(start, end, cutter.tile_tokens):
            tokens = min(cutter.tile_tokens, end - position)
            first_block = max(position - window + 1, 0) // size
            blocks = (position + tokens - 1) // size + 1 - first_block
            tiles.append((row + position - start, tokens, table, first_block, blocks))
            all_blocks += blocks

    longest = max(-(-all_blocks // cutter.wanted_items), cutter.least_blocks)
    items = np.empty((len(tiles) + cutter.wanted_items, ITEM_FIELDS), np.int64)
    joins = np.empty((cutter.wanted_items * cutter.tile_tokens, JOIN_FIELDS), np.int64)
    shortness = np.empty(len(items), np.int64)
    count, join_count, part = 0, 0, first_part
    for row, tokens, table, first_block, blocks in tiles:
        pieces = -(-blocks // longest)
        for token in range(tokens if pieces > 1 else 0):
            joins[join_count] = row + token, part + token, tokens, pieces
            join_count += 1
        for piece in range(pieces):
            low = (first_block + blocks * piece // pieces) * size
            high = (first_block + blocks * (piece + 1) // pieces) * size
            own_part = part if pieces > 1 else WHOLE
            items[count] = row, tokens, table, low if piece else 0, high, own_part
            shortness[count] = low - high
            count += 1
            part += tokens if pieces > 1 else 0
    return items[np.argsort(shortness[:count], kind="mergesort")], joins[:join_count]
