"""The matrix products that kernels call, each for up to `TILE_ROWS` rows.

While one reads its matrix, it prefetches `ahead_step` values at `ahead` for each 16 that it reads,
so that memory works while the core computes. Each panel has a stream of its own, since a core reads
several a third faster than it reads one.
"""

from llvmlite import ir
from numba import types

from engine_core.batch import PAGE_TOKENS
from engine_core.ops.cpu.jit import FLOATS, HALVES, INT, INTS, Function, instruction
from engine_core.ops.cpu.simd import LANES, prefetch
from engine_core.ops.cpu.tile import I64, IntegerTile, Tile, at, loop

GROUP_PANELS = 4  # a group of panels stays in the cache while every row passes over it
GROUP_COLUMNS = GROUP_PANELS * LANES


def _group_product(kind: type[Tile]) -> Function:
    @instruction(types.void(FLOATS, INT, INT, HALVES, FLOATS, HALVES, INT))
    def multiply(builder: ir.IRBuilder, *arguments: ir.Value) -> None:
        """sums[rows][64] = x[rows][depth] @ a group of panels, which are each [depth][16]."""
        x, rows, depth, group, sums, ahead, ahead_step = arguments
        for tile in kind.covering(builder, rows, I64(GROUP_PANELS)):
            starts = [builder.mul(panel, depth) for panel in tile.panels]
            with loop(builder, I64(0), depth) as k:
                for start in starts:
                    prefetch(builder, at(builder, ahead, (LANES, start), (k, ahead_step)))
                weights = [at(builder, group, (LANES, start), (LANES, k)) for start in starts]
                tile.add(at(builder, x, (1, k)), depth, weights)
            tile.store(sums, I64(GROUP_COLUMNS))

    return multiply


multiply_floats = _group_product(Tile)
multiply_integers = _group_product(IntegerTile)

# In both of these, a page is at `pool + pages[i]`, and the one to prefetch at `ahead + later[i]`.
_OVER_PAGES = types.void(FLOATS, INT, INT, INT, INT, HALVES, INTS, FLOATS, INT, HALVES, INTS, INT)


@instruction(_OVER_PAGES)
def multiply_keys(builder: ir.IRBuilder, *arguments: ir.Value) -> None:
    """scores = queries @ keys. Each page is one panel, [dim][16], and the last is read whole."""
    queries, query_stride, rows, dim, tokens, pool, pages, scores, score_stride = arguments[:9]
    ahead, later, ahead_step = arguments[9:]
    for tile in Tile.covering(builder, rows, _pages_of(builder, tokens)):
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
    """mixed = weights @ values. Pages are [16][dim]. Slots past `tokens` may hold NaN."""
    weights, weight_stride, rows, dim, tokens, pool, pages, mixed, mixed_stride = arguments[:9]
    ahead, later, ahead_step = arguments[9:]
    for tile in Tile.covering(builder, rows, builder.udiv(dim, I64(LANES))):
        with loop(builder, I64(0), _pages_of(builder, tokens)) as page:
            values, coming = _page(builder, pool, pages, page), _page(builder, ahead, later, page)
            left = builder.sub(tokens, builder.mul(page, I64(PAGE_TOKENS)))
            full = builder.icmp_signed(">", left, I64(PAGE_TOKENS))
            with loop(builder, I64(0), builder.select(full, I64(PAGE_TOKENS), left)) as k:
                for panel in tile.panels:
                    stream = (PAGE_TOKENS * LANES, panel)
                    prefetch(builder, at(builder, coming, stream, (k, ahead_step)))
                columns = [at(builder, values, (k, dim), (LANES, panel)) for panel in tile.panels]
                tile.add(at(builder, weights, (PAGE_TOKENS, page), (1, k)), weight_stride, columns)
        tile.store(mixed, mixed_stride)


def _pages_of(builder: ir.IRBuilder, tokens: ir.Value) -> ir.Value:
    return builder.udiv(builder.add(tokens, I64(PAGE_TOKENS - 1)), I64(PAGE_TOKENS))


def _page(builder: ir.IRBuilder, base: ir.Value, offsets: ir.Value, index: ir.Value) -> ir.Value:
    return builder.gep(base, [builder.load(builder.gep(offsets, [index]))])
