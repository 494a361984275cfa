"""A quantized checkpoint's codes and group scales, which a product widens a tile at a time.

4-bit codes are laid out as MXFP4's are. Codes become floats by their bits alone, since a GPU's
conversions are slow, and Ampere has none from fp8.
"""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from engine_core.ops.cuda import mxfp4
from engine_core.quantization.base import Projection
from engine_core.quantization.grouped import GroupedMethod

PIECE_ROWS = 4096  # This many are converted at a time, so that loading needs little memory.
CODE_IDS = {"int4": 1, "e2m1": 2, "int8": 3, "e4m3": 4}
INT4, E2M1, INT8, E4M3 = map(tl.constexpr, CODE_IDS.values())


def join_codes(parts: Sequence[Projection], device: torch.device) -> Tensor:
    """Returns the parts' bytes, one after the other. Rows are padded to whole blocks."""
    method = parts[0].method
    assert isinstance(method, GroupedMethod)
    width = method.inputs(parts[0]) * method.bits // 8
    shape = sum(len(part.weight) for part in parts), width + -width % mxfp4.BLOCK_BYTES
    codes, end = torch.zeros(shape, dtype=torch.uint8, device=device), 0
    for part in parts:
        for first in range(0, len(part.weight), PIECE_ROWS):
            piece = method.quantize(part, slice(first, first + PIECE_ROWS), device).weight
            start, end = end, end + len(piece)
            codes[start:end, :width] = piece
    return codes


def join(tensors: Sequence[Tensor | None], device: torch.device) -> Tensor | None:
    """Joins scales, zero points or factors. Kernels take e4m3 as int8."""
    given = [tensor.to(device) for tensor in tensors if tensor is not None]
    given = [x.view(torch.int8) if x.dtype == torch.float8_e4m3fn else x for x in given]
    return torch.cat(given).contiguous() if given else None


@triton.jit
def widen(codes, scales, zeros, outputs, start, SHAPE: tl.constexpr, DEPTH: tl.constexpr, FIRST):
    """Returns a tile's weights in fp32, without their factors.

    The tile spans `DEPTH` inputs from `start`. A tile of nibbles has 8 of each 32, from `FIRST`.
    """
    GROUPS: tl.constexpr = SHAPE[3]
    CODES: tl.constexpr = SHAPE[4]
    GROUP: tl.constexpr = SHAPE[5]
    # Within each run of this many inputs, the tile's columns share a scale.
    RUN: tl.constexpr = max(min(GROUP & -GROUP, DEPTH), 32 if CODES <= E2M1 else 16)
    groups = (start + tl.arange(0, DEPTH // RUN) * RUN + (FIRST if GROUP % RUN else 0)) // GROUP
    places = outputs[:, None] * GROUPS + tl.minimum(groups, GROUPS - 1)[None, :]
    if CODES == E4M3:
        values = _from_e4m3(codes)
    elif CODES == E2M1:
        bits = (codes & 8) << 12 | (codes & 7) << 9
        values = bits.to(tl.int16).to(tl.float16, bitcast=True).to(tl.float32) * 2.0**14
    else:
        # With its sign flipped, an integer is the last bits of a float just above 2^23.
        SIGN: tl.constexpr = 8 if CODES == INT4 else 128
        bits = codes.to(tl.int32) & (2 * SIGN - 1) ^ (0x4B000000 | SIGN)
        values = bits.to(tl.float32, bitcast=True) - (2.0**23 + SIGN)
        if zeros is not None:
            values -= _spread(tl.load(zeros + places).to(tl.float32), codes.shape[1])
    stored = tl.load(scales + places)
    if stored.dtype == tl.uint8:
        stored = (stored.to(tl.int32) << 23).to(tl.float32, bitcast=True)
    elif stored.dtype == tl.int8:
        stored = _from_e4m3(stored)
    return values * _spread(stored.to(tl.float32), codes.shape[1])


@triton.jit
def _from_e4m3(codes):
    """As fp16, an e4m3's bits are its value over 256."""
    bits = codes.to(tl.int8, bitcast=True).to(tl.int16) << 7 & ~0x4000
    return bits.to(tl.float16, bitcast=True).to(tl.float32) * 256.0


@triton.jit
def _spread(values, COLUMNS: tl.constexpr):
    ROWS: tl.constexpr = values.shape[0]
    RUNS: tl.constexpr = values.shape[1]
    return values[:, :, None].broadcast_to([ROWS, RUNS, COLUMNS // RUNS]).reshape([ROWS, COLUMNS])
