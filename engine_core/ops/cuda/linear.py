"""Our own matrix product, with the bias, the gate and the residual applied as it ends.

It serves every expert, every matrix with group scales, and the other linear layers of steps with
few rows, where the card's table says that it beats torch. Quantized weights are widened in
registers, so their inputs are not rounded.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from engine_core.config.activation import SILU, Activation
from engine_core.config.quantization import MX_GROUP
from engine_core.ops.cuda import mxfp4, quantized
from engine_core.ops.cuda.rowwise import gated_activation
from engine_core.ops.cuda.tuning import Tuning, await_previous, prefetch
from engine_core.quantization.grouped import GroupedMethod

MOST_ROWS = 64
FORMATS = {torch.float8_e4m3fn: "fp8", torch.int16: "mxfp4"}

BLOCK = tl.constexpr(MX_GROUP)


class CudaMatrix(NamedTuple):
    """A gated matrix has all the gate's outputs and then all of `up`'s. Experts lie end to end."""

    values: Tensor  # [outputs, inputs], perhaps padded. 4-bit codes are four to a word
    scales: Tensor | None  # fp8 has one for each output, and the rest one for each group
    bias: Tensor | None
    gated: bool = False
    activation: Activation = SILU
    # These are for a checkpoint's codes, unless they are held as fp8 or MXFP4.
    method: GroupedMethod | None = None
    zeros: Tensor | None = None
    factors: Tensor | None = None

    @property
    def format(self) -> str:
        return self.method.codes if self.method else FORMATS.get(self.values.dtype, "bf16")


class ProductTiling(NamedTuple):
    rows: int
    columns: int  # These are columns of weights, so a gated tile has half as many outputs.
    depth: int
    warps: int
    stages: int
    prefetched: int = 0  # This many 128-byte lines of each output's weights are prefetched.


def tiling_name(form: str, rows: int, outputs: int) -> str:
    outputs = min(max(triton.next_power_of_2(outputs), 256), 16384)
    return f"linear, {form}, {max(triton.next_power_of_2(rows), 16)} x {outputs}"


def multiply(x: Tensor, matrix: CudaMatrix, out: Tensor, add: bool, tuning: Tuning) -> bool:
    """Returns False, having done nothing, where torch's product is the one to use."""
    rows, outputs = len(x), len(matrix.values)
    entry = rows <= MOST_ROWS and tuning.tilings.get(tiling_name(matrix.format, rows, outputs))
    if not entry and matrix.format in ("bf16", "fp8"):
        return False
    tiling = ProductTiling(*entry) if entry else _default_tiling(rows)
    programs, arguments = product_arguments(x, matrix, out, tiling)
    grid = programs, triton.cdiv(rows, tiling.rows)
    _linear[grid](x, out, rows, ADD=add, **arguments, **tuning.launch)
    return True


def _default_tiling(rows: int) -> ProductTiling:
    """With few rows, tiles are narrow, so that every processor has weights to read."""
    if rows > MOST_ROWS:
        return ProductTiling(128, 128, 64, 8, 3)
    return ProductTiling(max(triton.next_power_of_2(rows), 16), 32, 128, 4, 4)


def product_arguments(
    x: Tensor, matrix: CudaMatrix, out: Tensor, tiling: ProductTiling
) -> tuple[int, dict[str, object]]:
    """Returns how many tiles cover the outputs, and what a kernel passes on to `tile_product`."""
    values, scales, bias, gated, activation, method, zeros, factors = matrix
    return triton.cdiv(out.shape[1] * (1 + gated), tiling.columns), {
        "values": values,
        "scales": scales,
        "bias": bias,
        "zeros": zeros,
        "factors": factors,
        "SHAPE": (
            x.shape[1],
            out.shape[1],
            values.stride(0),
            0 if scales is None else scales.stride(0),
            quantized.CODE_IDS[method.codes] if method else 0,
            method.group if method else 0,
        ),
        "TILING": tuple(tiling),
        "GATED": gated,
        "ACTIVATION": tuple(activation),
        "num_warps": tiling.warps,
        "num_stages": tiling.stages,
    }


@triton.jit(do_not_specialize=["rows"])
def _linear(
    x,
    out,
    rows,
    values,
    scales,
    bias,
    zeros,
    factors,
    SHAPE: tl.constexpr,
    TILING: tl.constexpr,
    GATED: tl.constexpr,
    ACTIVATION: tl.constexpr,
    ADD: tl.constexpr,
):
    outputs = tile_outputs(values, 0, SHAPE, TILING, GATED)
    await_previous()
    row = tl.program_id(1) * TILING[0] + tl.arange(0, TILING[0])
    matrix = values, scales, bias, zeros, factors
    tile_product(
        x, row, out, row, row < rows, matrix, outputs, SHAPE, TILING, GATED, ACTIVATION, ADD
    )


@triton.jit
def tile_outputs(values, expert, SHAPE: tl.constexpr, TILING: tl.constexpr, GATED: tl.constexpr):
    """Returns the rows of weights for this program's tile, and starts to fetch them."""
    OUTPUTS: tl.constexpr = SHAPE[1]
    STRIDE: tl.constexpr = SHAPE[2]
    column = tl.program_id(0) * TILING[1] + tl.arange(0, TILING[1])
    # Columns past the end repeat the last one, which spares the loads a mask.
    if GATED:
        outputs = (2 * expert + column % 2) * OUTPUTS + tl.minimum(column // 2, OUTPUTS - 1)
    else:
        outputs = expert * OUTPUTS + tl.minimum(column, OUTPUTS - 1)
    outputs = outputs.to(tl.int64)
    if TILING[5] > 0:
        LINE: tl.constexpr = 1024 // values.dtype.element_ty.primitive_bitwidth
        lines = tl.minimum(tl.arange(0, TILING[5]) * LINE, STRIDE - 1)
        prefetch(values + outputs[:, None] * STRIDE + lines[None, :])
    return outputs


@triton.jit
def tile_product(
    x,
    x_rows,
    out,
    out_rows,
    real,
    matrix,
    outputs,
    SHAPE: tl.constexpr,
    TILING: tl.constexpr,
    GATED: tl.constexpr,
    ACTIVATION: tl.constexpr,
    ADD: tl.constexpr,
):
    INPUTS: tl.constexpr = SHAPE[0]
    OUTPUTS: tl.constexpr = SHAPE[1]
    ROWS: tl.constexpr = TILING[0]
    COLUMNS: tl.constexpr = TILING[1]
    DEPTH: tl.constexpr = TILING[2]
    BLOCKS: tl.constexpr = DEPTH // BLOCK.value
    values, scales, bias, zeros, factors = matrix
    GROUPED: tl.constexpr = SHAPE[4] > 0
    NIBBLES: tl.constexpr = values.dtype.element_ty == tl.int16
    MXFP4: tl.constexpr = NIBBLES and not GROUPED
    # Tensor cores want 64 rows on the left, and only that side may come from registers.
    WEIGHTS_LEFT: tl.constexpr = ROWS < 64 or scales is not None
    weight_rows = values + outputs[:, None] * SHAPE[2]
    input_rows = x + x_rows.to(tl.int64)[:, None] * INPUTS

    sums = tl.zeros([COLUMNS, ROWS] if WEIGHTS_LEFT else [ROWS, COLUMNS], tl.float32)
    for start in range(0, INPUTS, DEPTH):
        if NIBBLES:
            words = _columns(
                weight_rows, True, start // 4, tl.arange(0, DEPTH // 4), SHAPE[2], DEPTH // 4
            )
            if MXFP4:
                scale_rows, blocks = scales + outputs[:, None] * SHAPE[3], tl.arange(0, BLOCKS)
                tiles = mxfp4.widen(
                    words, _columns(scale_rows, True, start // BLOCK, blocks, SHAPE[3], BLOCKS)
                )
            for nibble in tl.static_range(4):
                own = mxfp4.inputs_of(nibble, DEPTH // 4)
                inputs = _columns(input_rows, real[:, None], start, own, INPUTS, DEPTH)
                if MXFP4:
                    sums = tl.dot(tiles[nibble], inputs.to(tl.bfloat16).T, sums)
                else:
                    codes = words >> 4 * nibble
                    weights = quantized.widen(
                        codes, scales, zeros, outputs, start, SHAPE, DEPTH, 8 * nibble
                    )
                    sums = tl.dot(weights.to(inputs.dtype), inputs.T, sums)
        else:
            inputs = _columns(input_rows, real[:, None], start, tl.arange(0, DEPTH), INPUTS, DEPTH)
            weights = _columns(weight_rows, True, start, tl.arange(0, DEPTH), INPUTS, DEPTH)
            if GROUPED:
                weights = quantized.widen(weights, scales, zeros, outputs, start, SHAPE, DEPTH, 0)
            if scales is not None:  # A cast straight to bf16 would take a slow instruction.
                weights = weights.to(tl.float32).to(inputs.dtype)
            if WEIGHTS_LEFT:
                sums = tl.dot(weights, inputs.T, sums)
            else:
                sums = tl.dot(inputs, weights.T, sums)
    product = sums.T if WEIGHTS_LEFT else sums

    if MXFP4:
        product *= mxfp4.SHORTFALL
    elif factors is not None:
        product *= tl.load(factors + outputs)[None, :]
    elif scales is not None and not GROUPED:
        product *= tl.load(scales + outputs)[None, :]
    if bias is not None:
        product += tl.load(bias + outputs).to(tl.float32)[None, :]
    if GATED:
        gate, up = tl.split(tl.reshape(product, [ROWS, COLUMNS // 2, 2]))
        product = gated_activation(gate, up, ACTIVATION)
    WIDTH: tl.constexpr = product.shape[1]
    columns = (tl.program_id(0) * WIDTH + tl.arange(0, WIDTH))[None, :]
    places = out + out_rows.to(tl.int64)[:, None] * OUTPUTS + columns
    inside = real[:, None] & (columns < OUTPUTS)
    if ADD:
        product += tl.load(places, inside).to(tl.float32)
    tl.store(places, product, inside)


@triton.jit
def _columns(rows, real, start, offsets, TOTAL: tl.constexpr, STEP: tl.constexpr):
    columns = tl.multiple_of(start, STEP) + offsets[None, :]
    if TOTAL % STEP:
        real &= columns < TOTAL
    return tl.load(rows + columns, real, 0.0)
