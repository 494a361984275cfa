"""Our own matrix product, with the bias, the gate and the residual applied as it ends.

It serves every expert, and the linear layers of steps with few rows, where the card's table says
that it beats torch. Quantized weights are widened in registers, so their inputs are not rounded.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from engine_core.ops.cuda import mxfp4
from engine_core.ops.cuda.rowwise import gated_activation
from engine_core.ops.cuda.tuning import Tuning, await_previous, prefetch
from engine_core.quantization.mxfp4 import MXFP4_BLOCK

MOST_ROWS = 64
FORMATS = {torch.float8_e4m3fn: "fp8", torch.int16: "mxfp4"}

BLOCK = tl.constexpr(MXFP4_BLOCK)


class CudaMatrix(NamedTuple):
    """A gated matrix has all the gate's outputs and then all of `up`'s. Experts lie end to end."""

    values: Tensor  # [outputs, inputs], perhaps padded. MXFP4 has four inputs in each word
    scales: Tensor | None  # fp8 has one for each output, and MXFP4 one for each block of inputs
    bias: Tensor | None
    gated: bool = False

    @property
    def format(self) -> str:
        return FORMATS.get(self.values.dtype, "bf16")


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
    if not entry:
        return False
    programs, arguments = product_arguments(x, matrix, out, ProductTiling(*entry))
    _linear[(programs,)](x, out, rows, ADD=add, **arguments, **tuning.launch)
    return True


def product_arguments(
    x: Tensor, matrix: CudaMatrix, out: Tensor, tiling: ProductTiling
) -> tuple[int, dict[str, object]]:
    """Returns how many tiles cover the outputs, and what a kernel passes on to `tile_product`."""
    values, scales, bias, gated = matrix
    return triton.cdiv(out.shape[1] * (1 + gated), tiling.columns), {
        "values": values,
        "scales": scales,
        "bias": bias,
        "SHAPE": (
            x.shape[1],
            out.shape[1],
            values.stride(0),
            0 if scales is None else scales.stride(0),
        ),
        "TILING": tuple(tiling),
        "GATED": gated,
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
    SHAPE: tl.constexpr,
    TILING: tl.constexpr,
    GATED: tl.constexpr,
    ADD: tl.constexpr,
):
    outputs = tile_outputs(values, 0, SHAPE, TILING, GATED)
    await_previous()
    row = tl.arange(0, TILING[0])
    matrix = values, scales, bias
    tile_product(x, row, out, row, row < rows, matrix, outputs, SHAPE, TILING, GATED, None, ADD)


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
    LIMIT: tl.constexpr,
    ADD: tl.constexpr,
):
    INPUTS: tl.constexpr = SHAPE[0]
    OUTPUTS: tl.constexpr = SHAPE[1]
    ROWS: tl.constexpr = TILING[0]
    COLUMNS: tl.constexpr = TILING[1]
    DEPTH: tl.constexpr = TILING[2]
    values, scales, bias = matrix
    MXFP4: tl.constexpr = values.dtype.element_ty == tl.int16
    # Tensor cores want 64 rows on the left, and only that side may come from registers.
    WEIGHTS_LEFT: tl.constexpr = ROWS < 64 or scales is not None
    weight_rows = values + outputs[:, None] * SHAPE[2]
    input_rows = x + x_rows.to(tl.int64)[:, None] * INPUTS

    sums = tl.zeros([COLUMNS, ROWS] if WEIGHTS_LEFT else [ROWS, COLUMNS], tl.float32)
    for start in range(0, INPUTS, DEPTH):
        if MXFP4:
            words = _columns(
                weight_rows, True, start // 4, tl.arange(0, DEPTH // 4), INPUTS // 4, DEPTH // 4
            )
            scale_rows, blocks = scales + outputs[:, None] * SHAPE[3], tl.arange(0, DEPTH // BLOCK)
            tiles = mxfp4.widen(
                words,
                _columns(scale_rows, True, start // BLOCK, blocks, SHAPE[3], DEPTH // BLOCK.value),
            )
            for nibble in tl.static_range(4):
                own = mxfp4.inputs_of(nibble, DEPTH // 4)
                inputs = _columns(input_rows, real[:, None], start, own, INPUTS, DEPTH)
                sums = tl.dot(tiles[nibble], inputs.to(tl.bfloat16).T, sums)
        else:
            inputs = _columns(input_rows, real[:, None], start, tl.arange(0, DEPTH), INPUTS, DEPTH)
            weights = _columns(weight_rows, True, start, tl.arange(0, DEPTH), INPUTS, DEPTH)
            if scales is not None:  # A cast straight to bf16 would take a slow instruction.
                weights = weights.to(tl.float32).to(inputs.dtype)
            if WEIGHTS_LEFT:
                sums = tl.dot(weights, inputs.T, sums)
            else:
                sums = tl.dot(inputs, weights.T, sums)
    product = sums.T if WEIGHTS_LEFT else sums

    if MXFP4:
        product *= mxfp4.SHORTFALL
    elif scales is not None:
        product *= tl.load(scales + outputs)[None, :]
    if bias is not None:
        product += tl.load(bias + outputs).to(tl.float32)[None, :]
    if GATED:
        gate, up = tl.split(tl.reshape(product, [ROWS, COLUMNS // 2, 2]))
        product = gated_activation(gate, up, LIMIT)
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
