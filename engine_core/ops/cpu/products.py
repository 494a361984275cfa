"""The matrix products that kernels call, each for up to `TILE_ROWS` rows.

While one reads its matrix, it prefetches `ahead_step` values at `ahead` for each row of a panel,
so that memory works while the core computes. Each panel has a stream of its own, since a core reads
several a third faster than it reads one.
"""

from llvmlite import ir
from numba import types

from engine_core.batch import PAGE_TOKENS
from engine_core.ops.cpu.jit import FLOATS, HALVES, INT, INTS, Function, instruction
from engine_core.ops.cpu.simd import LANES, prefetch
from engine_core.ops.cpu.tile import I64, Int8Tile, Int16Tile, Tile, at, loop, pieces, smaller

GROUP_PANELS = 4  # A group of panels stays in the cache while every row passes over it.
GROUP_COLUMNS = GROUP_PANELS * LANES
BLOCK_INPUTS = 128  # This many inputs are summed as integers, and those sums as floats.


def _add_terms(
    builder: ir.IRBuilder,
    tile: Tile,
    arguments: tuple[ir.Value, ...],
    first: ir.Value,
    end: ir.Value,
) -> None:
    x, _, depth, group, _, ahead, ahead_step = arguments
    starts = [builder.mul(panel, depth) for panel in tile.panels]
    width = tile.panel_width
    with loop(builder, first, end) as k:
        for start in starts:
            prefetch(builder, at(builder, ahead, (width, start), (k, ahead_step)))
        weights = [at(builder, group, (width, start), (width, k)) for start in starts]
        tile.add(at(builder, x, (1, k)), depth, weights)


_OVER_GROUP = (FLOATS, INT, INT, HALVES, FLOATS, HALVES, INT)


@instruction(types.void(*_OVER_GROUP))
def multiply_fp16(builder: ir.IRBuilder, *arguments: ir.Value) -> None:
    """sums[rows][64] = x[rows][depth] @ a group of panels, which are each [depth][16]."""
    _, rows, depth, _, sums, _, _ = arguments
    for tile in Tile.covering(builder, rows, I64(GROUP_PANELS)):
        _add_terms(builder, tile, arguments, I64(0), depth)
        tile.store(sums, I64(GROUP_COLUMNS))


def _integer_product(kind: type[Int16Tile]) -> Function:
    @instruction(types.void(*_OVER_GROUP, FLOATS))
    def multiply(builder: ir.IRBuilder, *arguments: ir.Value) -> None:
        """Adds to `sums`. `depth` counts pairs, and `scales` has one for each block of each row."""
        _, rows, depth, _, sums, _, _, scales = arguments
        pairs = I64(BLOCK_INPUTS // 2)
        blocks = pieces(builder, depth, pairs)
        for tile in kind.covering(builder, rows, I64(GROUP_PANELS)):
            with loop(builder, I64(0), blocks) as block:
                first = builder.mul(block, pairs)
                end = smaller(builder, builder.add(first, pairs), depth)
                _add_terms(builder, tile, arguments[:-1], first, end)
                tile.empty_into(sums, I64(GROUP_COLUMNS), (at(builder, scales, (1, block)), blocks))

    return multiply


multiply_int16 = _integer_product(Int16Tile)
multiply_int8 = _integer_product(Int8Tile)

# In both of these, a page is at `pool + pages[i]`, and the one to prefetch at `ahead + later[i]`.
_OVER_PAGES = types.void(FLOATS, INT, INT, INT, INT, HALVES, INTS, FLOATS, INT, HALVES, INTS, INT)


@instruction(_OVER_PAGES)
def multiply_keys(builder: ir.IRBuilder, *arguments: ir.Value) -> None:
    """Computes queries @ keys. Each page is one panel, [dim][16], and the last is read whole."""
    queries, query_stride, rows, dim, tokens, pool, pages, scores, score_stride = arguments[:9]
    ahead, later, ahead_step = arguments[9:]
    for tile in Tile.covering(builder, rows, pieces(builder, tokens, I64(PAGE_TOKENS))):
        keys = [_page(builder, pool, pages, panel) for panel in tile.panels]
        coming = [_page(builder, ahead, later, panel) for panel in tile.panels]
        with loop(builder, I64(0), dim) as k:
            for page in coming:
                prefetch(builder, at(builder, page, (k, ahead_step)))
            rows_of_keys = [at(builder, page, (LANES, k)) for page in keys]
            tile.add(at(builder, queries, (1, k)), query_stride, rows_of_keys)
        tile.store(scores, score_stride)


@instruction(_OVER_PAGES)
def multiply_values(builder: ir.IRBuilder, *arguments: ir.Value) -> None:
    """Computes weights @ values. Pages are [16][dim]. Slots past `tokens` may hold NaN."""
    weights, weight_stride, rows, dim, tokens, pool, pages, mixed, mixed_stride = arguments[:9]
    ahead, later, ahead_step = arguments[9:]
    for tile in Tile.covering(builder, rows, builder.udiv(dim, I64(LANES))):
        with loop(builder, I64(0), pieces(builder, tokens, I64(PAGE_TOKENS))) as page:
            values, coming = _page(builder, pool, pages, page), _page(builder, ahead, later, page)
            left = builder.sub(tokens, builder.mul(page, I64(PAGE_TOKENS)))
            with loop(builder, I64(0), smaller(builder, left, I64(PAGE_TOKENS))) as k:
                for panel in tile.panels:
                    stream = (PAGE_TOKENS * LANES, panel)
                    prefetch(builder, at(builder, coming, stream, (k, ahead_step)))
                columns = [at(builder, values, (k, dim), (LANES, panel)) for panel in tile.panels]
                tile.add(at(builder, weights, (PAGE_TOKENS, page), (1, k)), weight_stride, columns)
        tile.store(mixed, mixed_stride)


def _page(builder: ir.IRBuilder, base: ir.Value, offsets: ir.Value, index: ir.Value) -> ir.Value:
    return builder.gep(base, [builder.load(builder.gep(offsets, [index]))])
