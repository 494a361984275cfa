"""The inner loop of every matrix product: a tile of sums that stays in registers.

Each output is summed from first term to last, whatever the tile's shape. So a row's result does
not depend on the batch that it is in, or on the number of threads.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import reduce
from typing import Self

from llvmlite import ir
from numba.core import cgutils

from engine_core.ops.cpu import simd
from engine_core.ops.cpu.simd import LANES
from engine_core.ops.cpu.target import HAS_WIDE_VECTORS

TILE_ROWS = 6

# For each number of rows, how many panels are summed at once: enough to hide the latency of a
# multiply-add, and few enough to stay in registers.
if HAS_WIDE_VECTORS:
    PANELS_AT_ONCE = {1: 4, 2: 4, 3: 4, 4: 4, 5: 4, 6: 4}
else:
    PANELS_AT_ONCE = {1: 4, 2: 2, 3: 2, 4: 1, 5: 1, 6: 1}

I64 = ir.IntType(64)


class Tile:
    """Emits C = A @ B for a few rows of floats in A, and a few panels of 16 fp16 columns in B."""

    zeros = simd.constant(0.0)
    panel_width = LANES  # This is in 16-bit words.

    def __init__(self, builder: ir.IRBuilder, height: int, first: ir.Value, width: int) -> None:
        self._builder, self._height = builder, height
        self.fills_registers = height * width > (16 if HAS_WIDE_VECTORS else 3)
        self.panels = [builder.add(first, I64(offset)) for offset in range(width)]
        self._sums = [
            [cgutils.alloca_once_value(builder, self.zeros) for _ in range(height)]
            for _ in self.panels
        ]

    @classmethod
    def covering(cls, builder: ir.IRBuilder, rows: ir.Value, panels: ir.Value) -> Iterator[Self]:
        """Yields each shape of tile, inside the branch and the loop that run it."""
        for height, width in PANELS_AT_ONCE.items():
            with builder.if_then(builder.icmp_signed("==", rows, I64(height))):
                wide_end = builder.and_(panels, I64(-width))
                with loop(builder, I64(0), wide_end, width) as first:
                    yield cls(builder, height, first, width)
                if width > 1 and getattr(panels, "constant", 1) % width:
                    with loop(builder, wide_end, panels) as first:
                        yield cls(builder, height, first, 1)

    def add(self, a: ir.Value, a_stride: ir.Value, b: list[ir.Value]) -> None:
        """Adds one term: the column of A that starts at `a`, times each panel's row at `b`."""
        builder = self._builder
        for address, sums in zip(b, self._sums, strict=True):
            if len(sums) == 3:  # LLVM would keep A in registers across panels, and spill a sum.
                forget_memory(builder, a)
            for row, cell in enumerate(sums):
                factor = at(builder, a, (row, a_stride))
                builder.store(self._multiply_add(factor, address, builder.load(cell)), cell)

    def store(self, c: ir.Value, c_stride: ir.Value) -> None:
        for _, cell, target in self._outputs(c, c_stride):
            simd.store(self._builder, target, self._builder.load(cell))

    def empty_into(
        self,
        c: ir.Value,
        c_stride: ir.Value,
        row_scales: tuple[ir.Value, ir.Value] | None,
        panel_scales: list[ir.Value] | None = None,
    ) -> None:
        """Adds the scaled sums to C, and starts them again.

        Sums of integers have `row_scales`: the address of the first row's scale, and their stride.
        """
        builder = self._builder
        for index, (row, cell, target) in enumerate(self._outputs(c, c_stride)):
            factors = [builder.load(cell)]
            if row_scales:
                first, stride = row_scales
                scale = simd.splat(builder, builder.load(at(builder, first, (row, stride))))
                factors = [builder.sitofp(factors[0], simd.FLOAT_VECTOR), scale]
            if panel_scales:
                factors = [reduce(builder.fmul, factors), panel_scales[index // self._height]]
            added = simd.multiply_add(builder, *factors, simd.load(builder, target))
            simd.store(builder, target, added)
            builder.store(self.zeros, cell)

    def _outputs(self, c: ir.Value, c_stride: ir.Value) -> Iterator[tuple[int, ir.Value, ir.Value]]:
        """Yields each vector of sums, with its row before it and its address in C after it."""
        for panel, sums in zip(self.panels, self._sums, strict=True):
            for row, cell in enumerate(sums):
                yield row, cell, at(self._builder, c, (row, c_stride), (LANES, panel))

    def _multiply_add(self, a: ir.Value, b: ir.Value, sums: ir.Value) -> ir.Value:
        builder = self._builder
        factors = simd.splat(builder, builder.load(a)), simd.load_halves(builder, b)
        return simd.multiply_add(builder, *factors, sums)


class Int16Tile(Tile):
    """Takes two terms at a time, as one x86 instruction does: A and B hold pairs of integers."""

    zeros = simd.INT_VECTOR(None)
    panel_width = 2 * LANES

    def _multiply_add(self, a: ir.Value, b: ir.Value, sums: ir.Value) -> ir.Value:
        builder = self._builder
        pair = builder.load(builder.bitcast(a, simd.I32.as_pointer()))
        row = simd.pairs(8 * self.panel_width // LANES)
        weights = builder.load(builder.bitcast(b, row.as_pointer()), align=2)
        return simd.multiply_add_pairs(builder, simd.splat(builder, pair), weights, sums)


class Int8Tile(Int16Tile):
    """An `Int16Tile` with 8-bit integers in B."""

    panel_width = LANES


def forget_memory(builder: ir.IRBuilder, address: ir.Value) -> None:
    """Emits an empty instruction that, for all LLVM knows, writes to `address`."""
    signature = ir.FunctionType(ir.VoidType(), [address.type])
    builder.asm(signature, "", "r,~{memory}", [address], side_effect=True)


def at(builder: ir.IRBuilder, base: ir.Value, *terms: tuple[int | ir.Value, ir.Value]) -> ir.Value:
    """Returns the address `base`, plus the product of each term's factors."""
    for count, stride in terms:
        count = I64(count) if isinstance(count, int) else count
        base = builder.gep(base, [builder.mul(count, stride)])
    return base


@contextmanager
def loop(
    builder: ir.IRBuilder, start: ir.Value, stop: ir.Value, step: int | ir.Value = 1
) -> Iterator[ir.Value]:
    """Emits a loop that LLVM may not unroll, as it would spill the sums and lose a third."""
    step = I64(step) if isinstance(step, int) else step
    with cgutils.for_range_slice(builder, start, stop, step) as (index, _):
        yield index
        last_block = builder.block
    module = builder.module
    identity = ir.MDValue(module, [], name=str(len(module.metadata)))
    identity.operands = (identity, module.add_metadata(["llvm.loop.unroll.disable"]))
    last_block.terminator.set_metadata("llvm.loop", identity)


def pieces(builder: ir.IRBuilder, count: ir.Value, size: ir.Value) -> ir.Value:
    return builder.udiv(builder.add(count, builder.sub(size, I64(1))), size)


def smaller(builder: ir.IRBuilder, a: ir.Value, b: ir.Value) -> ir.Value:
    return builder.select(builder.icmp_signed("<", a, b), a, b)
