"""Linear layers over a quantized checkpoint's codes, which are widened in registers.

Integers and e2m1 become 16-bit integers, and e4m3 becomes floats. A block of inputs is summed
first, and then multiplied by its group's scale. Each kind of matrix has a kernel of its own, which
is compiled when a model first needs it.

A panel is a run of cache lines. With 4-bit codes, a line has 32 bits for each of the 16 outputs,
and nibble j of the two halves holds inputs 2 j and 2 j + 1. With 8-bit codes, it has two rows of
16 pairs.
"""

import functools
from typing import Any

import torch
from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from engine_core.ops.cpu import simd
from engine_core.ops.cpu.jit import FLOATS, HALVES, INT, Ints, task
from engine_core.ops.cpu.linear import finish_row, read_job, tile_of_sums, tile_rows
from engine_core.ops.cpu.products import BLOCK_INPUTS, GROUP_COLUMNS, GROUP_PANELS
from engine_core.ops.cpu.simd import LANES, splat, store
from engine_core.ops.cpu.tile import I64, Tile, at, forget_memory, loop, pieces, smaller
from engine_core.quantization.grouped import E2M1_MAGNITUDES, POWER_SCALES, GroupedMethod

LINE = 32  # A cache line has this many 16-bit words.
# The kernel's values are this many times those of the codes.
GAINS = {"int4": 1, "int8": 1, "e2m1": 2, "e4m3": 2**-8}

_PAIRS = simd.pairs(16)
_E2M1_DOUBLED = [int(2 * sign * value) for sign in (1, -1) for value in E2M1_MAGNITUDES]


def _load(builder: ir.IRBuilder, address: ir.Value, kind: ir.Type) -> ir.Value:
    return builder.load(builder.bitcast(address, kind.as_pointer()), align=1)


def _each(vector: ir.Value, value: int) -> ir.Value:
    return vector.type([value] * vector.type.count)


def _int4(builder: ir.IRBuilder, line: ir.Value, step: int) -> ir.Value:
    words = _load(builder, line, _PAIRS)
    return builder.ashr(builder.shl(words, _each(words, 12 - 4 * step)), _each(words, 12))


def _e2m1(builder: ir.IRBuilder, line: ir.Value, step: int) -> ir.Value:
    words = _load(builder, line, _PAIRS)
    nibbles = builder.and_(builder.lshr(words, _each(words, 4 * (step % 2))), _each(words, 0x0F0F))
    words = builder.bitcast(simd.look_up_bytes(builder, _E2M1_DOUBLED, nibbles), _PAIRS)
    return builder.ashr(builder.shl(words, _each(words, 8 - 8 * (step // 2))), _each(words, 8))


def _int8(builder: ir.IRBuilder, line: ir.Value, step: int) -> ir.Value:
    row = at(builder, line, (step, I64(LANES)))
    return builder.sext(_load(builder, row, simd.pairs(8)), _PAIRS)


def _e4m3(builder: ir.IRBuilder, line: ir.Value, step: int) -> ir.Value:
    words = _load(builder, at(builder, line, (step // 2, I64(LANES))), simd.SHORT_VECTOR)
    return _from_e4m3(builder, builder.shl(words, _each(words, 8 - 8 * (step % 2))))


def _from_e4m3(builder: ir.IRBuilder, words: ir.Value) -> ir.Value:
    """Widens the upper bytes. As fp16, an e4m3's bits are its value over 256."""
    bits = builder.and_(builder.ashr(words, _each(words, 1)), _each(words, 0xBF80))
    return builder.fpext(builder.bitcast(bits, simd.HALF_VECTOR), simd.FLOAT_VECTOR)


# Each kind of code has a function that gives one step's weights, and this many steps in a line.
_WIDENERS = {"int4": (_int4, 4), "e2m1": (_e2m1, 4), "int8": (_int8, 2), "e4m3": (_e4m3, 4)}


def _scales(builder: ir.IRBuilder, address: ir.Value, dtype: torch.dtype) -> ir.Value:
    if dtype == torch.float32:
        return _load(builder, address, simd.FLOAT_VECTOR)
    if dtype == torch.float16:
        return simd.load_halves(builder, address)
    bits = _load(builder, address, ir.VectorType(ir.IntType(8 * dtype.itemsize), LANES))
    if dtype == torch.float8_e4m3fn:
        words = builder.zext(bits, simd.SHORT_VECTOR)
        scales = _from_e4m3(builder, builder.shl(words, _each(words, 8)))
        return builder.fmul(scales, simd.constant(1 / GAINS["e4m3"]))
    words = builder.zext(bits, simd.INT_VECTOR)
    shift = _each(words, 23 if dtype == POWER_SCALES else 16)
    return builder.bitcast(builder.shl(words, shift), simd.FLOAT_VECTOR)


def _zero_pairs(builder: ir.IRBuilder, address: ir.Value) -> ir.Value:
    zeros = builder.sext(
        _load(builder, address, ir.VectorType(ir.IntType(8), LANES)), simd.SHORT_VECTOR
    )
    twice = simd.pairs(32)([index // 2 for index in range(2 * LANES)])
    return builder.shuffle_vector(zeros, zeros, twice)


class _FloatTile(Tile):
    """Takes B as vectors that are already widened."""

    def _multiply_add(self, a: ir.Value, b: ir.Value, sums: ir.Value) -> ir.Value:
        builder = self._builder
        return simd.multiply_add(builder, simd.splat(builder, builder.load(a)), b, sums)


class _IntegerTile(Tile):
    zeros = simd.INT_VECTOR(None)

    def _multiply_add(self, a: ir.Value, b: ir.Value, sums: ir.Value) -> ir.Value:
        pair = simd.splat(self._builder, _load(self._builder, a, simd.I32))
        return simd.multiply_add_pairs(self._builder, pair, b, sums)


def _emit_product(builder: ir.IRBuilder, method: GroupedMethod, *arguments: ir.Value) -> None:
    x, rows, depth, weights, sums, ahead, ahead_step, x_scales, scales, zeros = arguments[:10]
    group, block = arguments[10:]
    widen, steps = _WIDENERS[method.codes]
    kind = _FloatTile if method.codes == "e4m3" else _IntegerTile
    line_inputs = 32 // method.bits
    lines = builder.udiv(depth, I64(steps))
    block_lines, group_lines = (builder.udiv(size, I64(line_inputs)) for size in (block, group))
    groups = pieces(builder, lines, group_lines)
    rounded_lines = I64(BLOCK_INPUTS // line_inputs)
    rounded_blocks = pieces(builder, lines, rounded_lines)
    scale_words = LANES * method.scale_type.itemsize // 2

    for tile in kind.covering(builder, rows, I64(GROUP_PANELS)):
        starts = [builder.mul(panel, lines) for panel in tile.panels]
        with loop(builder, I64(0), lines, block_lines) as first:
            own_group = builder.udiv(first, group_lines)
            places = [builder.add(builder.mul(panel, groups), own_group) for panel in tile.panels]
            own_scales = [at(builder, scales, (scale_words, place)) for place in places]
            for address in own_scales:
                simd.prefetch(builder, at(builder, address, (GROUP_PANELS * scale_words, groups)))
            offsets = [
                _zero_pairs(builder, at(builder, zeros, (LANES // 2, place)))
                for place in (places if method.has_zeros else ())
            ]
            end = smaller(builder, builder.add(first, block_lines), lines)
            with loop(builder, first, end) as k:
                for start in starts:
                    simd.prefetch(builder, at(builder, ahead, (LINE, start), (k, ahead_step)))
                for step in range(steps):
                    if tile.fills_registers:  # LLVM would keep each line, and spill sums.
                        forget_memory(builder, weights)
                    addresses = (at(builder, weights, (LINE, start), (LINE, k)) for start in starts)
                    values = [widen(builder, address, step) for address in addresses]
                    if offsets:
                        values = [*map(builder.sub, values, offsets)]
                    tile.add(at(builder, x, (steps, k), (step, I64(1))), depth, values)
            columns = [_scales(builder, address, method.scale_type) for address in own_scales]
            row_scales = at(builder, x_scales, (1, builder.udiv(first, rounded_lines)))
            by_row = (row_scales, rounded_blocks) if kind is _IntegerTile else None
            tile.empty_into(sums, I64(GROUP_COLUMNS), by_row, columns)


_METHODS: dict[str, GroupedMethod] = {}
_ARGUMENTS = types.Tuple(
    (FLOATS, INT, INT, HALVES, FLOATS, HALVES, INT, FLOATS, HALVES, HALVES, INT, INT)
)


@intrinsic(prefer_literal=True)
def _multiply(_: Any, name: Any, arguments: Any) -> Any:
    """The method goes by its name, since numba's cache can tell only plain constants apart."""

    def emit(_: Any, builder: ir.IRBuilder, __: Any, values: list[ir.Value]) -> None:
        unpacked = (builder.extract_value(values[1], index) for index in range(len(_ARGUMENTS)))
        _emit_product(builder, _METHODS[name.literal_value], *unpacked)

    return types.void(name, _ARGUMENTS), emit


def quantized_task(method: GroupedMethod) -> Any:
    name = f"{method.codes}_{method.scale_type}_{method.has_zeros}".replace("torch.", "")
    _METHODS[name] = method
    return _compile(name, _WIDENERS[method.codes][1], method.scale_type.itemsize)


@functools.cache
def _compile(name: str, steps: int, scale_bytes: int) -> Any:
    def run(address: Ints, item: int) -> None:
        job = read_job(address)
        group, tile, tiles, row, rows = tile_rows(job, item)
        panel, sums = job.depth // steps * LINE, tile_of_sums()
        weights = job.weights + group * GROUP_PANELS * panel
        # Each tile of rows prefetches its share of the next group.
        ahead = weights + (GROUP_PANELS * panel + tile * panel // tiles)
        for i in range(0, rows * GROUP_COLUMNS, LANES):
            store(sums + i, splat(0.0))
        scales = group * GROUP_COLUMNS * job.input_groups
        _multiply(  # type: ignore[call-arg]
            name,
            (
                job.x + row * job.depth,
                rows,
                job.depth,
                weights,
                sums,
                ahead,
                (LINE + tiles - 1) // tiles,
                job.x_scales + row * ((2 * job.depth + BLOCK_INPUTS - 1) // BLOCK_INPUTS),
                job.group_scales + scales * scale_bytes // 2,
                job.zeros + scales // 2,
                job.group_inputs,
                min(job.group_inputs & -job.group_inputs, BLOCK_INPUTS),
            ),
        )
        for i in range(rows):
            finish_row(job, sums + i * GROUP_COLUMNS, row + i, group)

    run.__qualname__ = f"quantized_task_{name}"
    return task(run)
