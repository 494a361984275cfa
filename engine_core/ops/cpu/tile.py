"""The inner loop of every matrix product: a tile of sums that stays in registers.

Each output is summed from first term to last, whatever the tile's shape. So a row's result does
not depend on the batch that it is in, or on the number of threads.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from llvmlite import binding, ir
from numba import types
from numba.core import cgutils

from engine_core.ops.cpu import simd
from engine_core.ops.cpu.jit import FLOATS, HALVES, INT, instruction

TILE_ROWS = 6

# For each number of rows, how many panels are summed at once: enough to hide the latency of a
# multiply-add, and few enough to stay in registers.
if binding.get_host_cpu_features().get("avx512f"):
    PANELS_AT_ONCE = {1: 4, 2: 4, 3: 4, 4: 4, 5: 4, 6: 4}
else:
    PANELS_AT_ONCE = {1: 4, 2: 2, 3: 1, 4: 1, 5: 1, 6: 1}

I64 = ir.IntType(64)


class _Operands(NamedTuple):
    depth: ir.Value
    a: ir.Value
    a_stride: ir.Value
    b: ir.Value
    b_stride: ir.Value
    panel_stride: ir.Value
    c: ir.Value
    c_stride: ir.Value
    add: ir.Value
    ahead: ir.Value
    ahead_step: ir.Value


@instruction(
    types.void(
        INT, INT, INT, FLOATS, INT, HALVES, INT, INT, FLOATS, INT, types.boolean, HALVES, INT
    )
)
def multiply(builder: ir.IRBuilder, rows: ir.Value, panels: ir.Value, *rest: ir.Value) -> None:
    """C = A @ B, or C += A @ B, for up to `TILE_ROWS` rows and any number of 16-column panels.

    The arguments are `rows`, `panels` and the fields of `_Operands`. Row k of panel p of B is at
    `b + p * panel_stride + k * b_stride`. While reading it, the loop prefetches
    `ahead + p * depth * 16 + k * ahead_step`, so that memory works while the core computes.
    """
    operands = _Operands(*rest)
    for height, width in PANELS_AT_ONCE.items():
        with builder.if_then(builder.icmp_signed("==", rows, I64(height))):
            wide_end = builder.and_(panels, I64(-width))
            with _loop(builder, I64(0), wide_end, width) as panel:
                _emit_tile(builder, operands, panel, height, width)
            with _loop(builder, wide_end, panels) as panel:
                _emit_tile(builder, operands, panel, height, 1)


def _emit_tile(
    builder: ir.IRBuilder, op: _Operands, first_panel: ir.Value, height: int, width: int
) -> None:
    def at(base: ir.Value, *terms: tuple[ir.Value, ir.Value]) -> ir.Value:
        for index, stride in terms:
            base = builder.gep(base, [builder.mul(index, stride)])
        return base

    panels = [builder.add(first_panel, I64(offset)) for offset in range(width)]
    cells = [(row, panel) for panel in range(width) for row in range(height)]
    outputs, sums = {}, {}
    for row, panel in cells:
        output = at(op.c, (I64(row), op.c_stride), (panels[panel], I64(simd.LANES)))
        initial = builder.select(op.add, simd.load(builder, output), simd.constant(0.0))
        outputs[row, panel] = output
        sums[row, panel] = cgutils.alloca_once_value(builder, initial)

    panel_size = builder.mul(op.depth, I64(simd.LANES))
    with _loop(builder, I64(0), op.depth) as k:
        for panel in panels:  # a core reads several streams a third faster than it reads one
            _prefetch(builder, at(op.ahead, (panel, panel_size), (k, op.ahead_step)))
        for row, panel in cells:
            a = builder.load(at(op.a, (I64(row), op.a_stride), (k, I64(1))))
            b = at(op.b, (panels[panel], op.panel_stride), (k, op.b_stride))
            factors = simd.splat(builder, a), simd.load_halves(builder, b)
            cell = sums[row, panel]
            builder.store(simd.multiply_add(builder, *factors, builder.load(cell)), cell)

    for cell in cells:
        simd.store(builder, outputs[cell], builder.load(sums[cell]))


@contextmanager
def _loop(
    builder: ir.IRBuilder, start: ir.Value, stop: ir.Value, step: int = 1
) -> Iterator[ir.Value]:
    """A loop that LLVM may not unroll, as it would then spill the sums and lose a third."""
    with cgutils.for_range_slice(builder, start, stop, I64(step)) as (index, _):
        yield index
        last_block = builder.block
    module = builder.module
    identity = ir.MDValue(module, [], name=str(len(module.metadata)))
    identity.operands = (identity, module.add_metadata(["llvm.loop.unroll.disable"]))
    last_block.terminator.set_metadata("llvm.loop", identity)


def _prefetch(builder: ir.IRBuilder, address: ir.Value) -> None:
    for_reading, into_level_2, data = simd.I32(0), simd.I32(2), simd.I32(1)
    simd.call(builder, "llvm.prefetch.p0", ir.VoidType(), address, for_reading, into_level_2, data)
