"""Linear layers over fp8 weights, which have a scale for each output, on torch's scaled product.

Each row of inputs is rounded to fp8 with a scale of its own, so no row affects another.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from engine_core.quantization.base import Projection
from engine_core.quantization.rounded import FP8

ALIGNMENT = 16  # Both sides of a matrix are padded with zeros to a multiple of this.
PIECE_ROWS = 1024  # This many are converted at a time, so that loading needs little memory.


def round_weight(parts: tuple[Projection, ...], device: torch.device) -> tuple[Tensor, Tensor]:
    """Returns values of [outputs, inputs] and scales of [1, outputs], both padded."""
    outputs, inputs = sum(len(part.weight) for part in parts), parts[0].weight.shape[1]
    shape = [size + -size % ALIGNMENT for size in (outputs, inputs)]
    values = torch.zeros(shape, dtype=FP8.dtype, device=device)
    scales = torch.ones(1, len(values), dtype=torch.float32, device=device)
    end = 0
    for part in parts:
        for first in range(0, len(part.weight), PIECE_ROWS):
            scaled, divisors = FP8.round(part, slice(first, first + PIECE_ROWS), device)
            start, end = end, end + len(scaled)
            values[start:end, :inputs] = scaled
            scales[0, start:end] = divisors
    return values, scales


def lay_out(codes: Tensor, scales: Tensor) -> tuple[Tensor, Tensor]:
    """Does the same for a checkpoint's bytes, whose scales are [outputs, 1]."""
    if padding := -len(codes) % ALIGNMENT:
        codes, scales = (torch.nn.functional.pad(x, (0, 0, 0, padding)) for x in (codes, scales))
    return codes.view(FP8.dtype), scales.float().view(1, -1)


def product(x: Tensor, weight: Tensor, weight_scales: Tensor, outputs: int) -> Tensor:
    rows, columns = x.shape
    padded = weight.shape[1]
    rounded = x.new_empty(rows, padded, dtype=FP8.dtype)
    scales = x.new_empty(rows, 1, dtype=torch.float32)
    block = triton.next_power_of_2(padded)
    warps = 8 if block > 2048 else 4
    _round_rows[(rows,)](x, rounded, scales, FP8.largest, columns, padded, block, num_warps=warps)
    result = torch._scaled_mm(rounded, weight.T, scales, weight_scales, out_dtype=x.dtype)
    return result[:, :outputs].contiguous()


@triton.jit
def _round_rows(
    x,
    rounded,
    scales,
    LARGEST: tl.constexpr,
    COLUMNS: tl.constexpr,
    PADDED: tl.constexpr,
    BLOCK: tl.constexpr,
):
    row, columns = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    values = tl.load(x + row * COLUMNS + columns, columns < COLUMNS, 0.0).to(tl.float32)
    scale = tl.maximum(tl.max(tl.abs(values), 0), 1e-30) / LARGEST
    tl.store(scales + row, scale)
    tl.store(rounded + row * PADDED + columns, (values / scale).to(tl.float8e4nv), columns < PADDED)
