"""Vectors of 16 floats for numba, as portable LLVM IR.

LLVM maps one to a single AVX-512 register, two of AVX2 or four of NEON.
"""

import math
import operator
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.datamodel.registry import default_manager
from numba.extending import models, register_model

from engine_core.ops.cpu.jit import FLOATS, HALVES, INT, INTS, Function, instruction
from engine_core.ops.cpu.target import LOOKUP_BYTES

LANES = 16

Vector = Any  # A vector exists only inside kernels.

I32 = ir.IntType(32)
FLOAT_VECTOR = ir.VectorType(ir.FloatType(), LANES)
HALF_VECTOR = ir.VectorType(ir.HalfType(), LANES)
INT_VECTOR = ir.VectorType(I32, LANES)
SHORT_VECTOR = ir.VectorType(ir.IntType(16), LANES)

_ROUNDER = 1.5 * 2**23  # Adding this to a float leaves the nearest integer in the low bits.


class VectorType(types.Type):
    pass


VECTOR = VectorType("float32x16")
FLOAT = types.float32
register_model(VectorType)(lambda manager, kind: models.PrimitiveModel(manager, kind, FLOAT_VECTOR))


def call(builder: ir.IRBuilder, name: str, result: ir.Type, *arguments: ir.Value) -> ir.Value:
    signature = ir.FunctionType(result, [argument.type for argument in arguments])
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, name), arguments)


def constant(value: float) -> ir.Value:
    return FLOAT_VECTOR([value] * LANES)


for _pointer in (FLOATS, HALVES, INTS):
    instruction(_pointer(_pointer, INT), operator.add)(lambda b, base, i: b.gep(base, [i]))
for _operator, _emit in {
    operator.add: ir.IRBuilder.fadd,
    operator.sub: ir.IRBuilder.fsub,
    operator.mul: ir.IRBuilder.fmul,
    operator.truediv: ir.IRBuilder.fdiv,
}.items():
    instruction(VECTOR(VECTOR, VECTOR), _operator)(_emit)


def scratch(count: int, pointer: Any = FLOATS) -> Function:
    """Returns an instruction that reserves `count` values on the stack."""

    @instruction(pointer())
    def reserve(builder: ir.IRBuilder) -> ir.Value:
        with builder.goto_entry_block():
            memory = builder.alloca(default_manager[pointer.dtype].get_value_type(), count)
        memory.align = 64
        return memory

    return reserve


@instruction(VECTOR(FLOATS))
def load(builder: ir.IRBuilder, address: ir.Value) -> ir.Value:
    return builder.load(builder.bitcast(address, FLOAT_VECTOR.as_pointer()), align=4)


@instruction(types.void(FLOATS, VECTOR))
def store(builder: ir.IRBuilder, address: ir.Value, vector: ir.Value) -> None:
    builder.store(vector, builder.bitcast(address, FLOAT_VECTOR.as_pointer()), align=4)


@instruction(VECTOR(HALVES))
def load_halves(builder: ir.IRBuilder, address: ir.Value) -> ir.Value:
    halves = builder.load(builder.bitcast(address, HALF_VECTOR.as_pointer()), align=2)
    return builder.fpext(halves, FLOAT_VECTOR)


@instruction(types.void(HALVES, INT, VECTOR))
def store_halves(
    builder: ir.IRBuilder, address: ir.Value, stride: ir.Value, vector: ir.Value
) -> None:
    bits = builder.bitcast(builder.fptrunc(vector, HALF_VECTOR), SHORT_VECTOR)
    for lane in range(LANES):
        target = builder.gep(address, [builder.mul(stride, stride.type(lane))])
        builder.store(builder.extract_element(bits, I32(lane)), target)


@instruction(types.void(HALVES, VECTOR))
def store_rounded(builder: ir.IRBuilder, address: ir.Value, vector: ir.Value) -> None:
    """Stores the nearest 16-bit integers."""
    shifted = builder.fadd(vector, constant(_ROUNDER))
    shorts = builder.trunc(builder.bitcast(shifted, INT_VECTOR), SHORT_VECTOR)
    builder.store(shorts, builder.bitcast(address, SHORT_VECTOR.as_pointer()), align=2)


@instruction(types.void(HALVES))
def prefetch(builder: ir.IRBuilder, address: ir.Value) -> None:
    for_reading, into_level_2, data = I32(0), I32(2), I32(1)
    call(builder, "llvm.prefetch.p0", ir.VoidType(), address, for_reading, into_level_2, data)


@instruction(VECTOR(FLOAT))
def splat(builder: ir.IRBuilder, value: ir.Value) -> ir.Value:
    single = builder.insert_element(ir.VectorType(value.type, LANES)(ir.Undefined), value, I32(0))
    return builder.shuffle_vector(single, single, INT_VECTOR(None))


@instruction(VECTOR(VECTOR, VECTOR, VECTOR))
def multiply_add(builder: ir.IRBuilder, a: ir.Value, b: ir.Value, c: ir.Value) -> ir.Value:
    return call(builder, f"llvm.fmuladd.v{LANES}f32", FLOAT_VECTOR, a, b, c)


def pairs(bits: int) -> ir.VectorType:
    return ir.VectorType(ir.IntType(bits), 2 * LANES)


def multiply_add_pairs(builder: ir.IRBuilder, a: ir.Value, b: ir.Value, c: ir.Value) -> ir.Value:
    """Adds two products to each lane of `c`. A lane of `a` holds two int16, and `b` is `pairs`."""
    left = builder.sext(builder.bitcast(a, pairs(16)), pairs(32))
    products = builder.mul(left, builder.sext(b, pairs(32)))
    even, odd = (
        builder.shuffle_vector(products, products, INT_VECTOR([*range(i, 2 * LANES, 2)]))
        for i in range(2)
    )
    return builder.add(c, builder.add(even, odd))


def look_up_bytes(builder: ir.IRBuilder, table: list[int], indices: ir.Value) -> ir.Value:
    """Replaces each of 64 bytes with its entry in a table of 16."""

    def vector(bits: int, values: list[int]) -> ir.Value:
        return ir.VectorType(ir.IntType(bits), len(values))(values)

    result = indices = builder.bitcast(indices, ir.VectorType(ir.IntType(8), 64))
    if not LOOKUP_BYTES:  # LLVM has no portable form of the instruction.
        for lane in map(I32, range(64)):
            entry = builder.extract_element(
                vector(8, table), builder.extract_element(indices, lane)
            )
            result = builder.insert_element(result, entry, lane)
        return result
    tables = vector(8, table * (LOOKUP_BYTES // 16))
    if LOOKUP_BYTES == 64:
        return call(builder, "llvm.x86.avx512.pshuf.b.512", tables.type, tables, indices)
    lanes = [*range(64)]
    halves = (
        builder.shuffle_vector(indices, indices, vector(32, lanes[i : i + 32])) for i in (0, 32)
    )
    found = (call(builder, "llvm.x86.avx2.pshuf.b", tables.type, tables, half) for half in halves)
    return builder.shuffle_vector(*found, vector(32, lanes))


@instruction(VECTOR(VECTOR, VECTOR))
def maximum(builder: ir.IRBuilder, a: ir.Value, b: ir.Value) -> ir.Value:
    return builder.select(builder.fcmp_ordered(">", a, b), a, b)


@instruction(VECTOR(VECTOR, VECTOR))
def minimum(builder: ir.IRBuilder, a: ir.Value, b: ir.Value) -> ir.Value:
    return builder.select(builder.fcmp_ordered("<", a, b), a, b)


@instruction(VECTOR(VECTOR))
def magnitude(builder: ir.IRBuilder, vector: ir.Value) -> ir.Value:
    return call(builder, f"llvm.fabs.v{LANES}f32", FLOAT_VECTOR, vector)


def _fold(builder: ir.IRBuilder, vector: ir.Value, combine: Function) -> ir.Value:
    for distance in (8, 4, 2, 1):
        partners = INT_VECTOR([lane ^ distance for lane in range(LANES)])
        vector = combine(builder, vector, builder.shuffle_vector(vector, vector, partners))
    return builder.extract_element(vector, I32(0))


@instruction(FLOAT(VECTOR))
def total(builder: ir.IRBuilder, vector: ir.Value) -> ir.Value:
    return _fold(builder, vector, ir.IRBuilder.fadd)


@instruction(FLOAT(VECTOR))
def largest(builder: ir.IRBuilder, vector: ir.Value) -> ir.Value:
    return _fold(builder, vector, maximum)


# This polynomial fits 2**x on [-0.5, 0.5] to 2e-7. The highest power comes first.
_POWER_OF_TWO = (1.32647e-3, 9.671513e-3, 5.5507337e-2, 0.24022242, 0.69314698, 1.0)
_EXPONENT_BIAS = 127
LOG2_E = math.log2(math.e)


@instruction(VECTOR(VECTOR))
def exp2(builder: ir.IRBuilder, x: ir.Value) -> ir.Value:
    """Computes 2**x for x up to 127. It is exactly 1 at 0, and exactly 0 from -127 down."""
    x = maximum(builder, constant(-127.0), x)
    rounder = constant(_ROUNDER + _EXPONENT_BIAS)
    shifted = builder.fadd(x, rounder)
    fraction = builder.fsub(x, builder.fsub(shifted, rounder))
    result = constant(_POWER_OF_TWO[0])
    for coefficient in _POWER_OF_TWO[1:]:
        result = multiply_add(builder, result, fraction, constant(coefficient))
    exponent = builder.shl(builder.bitcast(shifted, INT_VECTOR), INT_VECTOR([23] * LANES))
    return builder.fmul(result, builder.bitcast(exponent, FLOAT_VECTOR))
