"""MXFP4 weights, laid out so that they widen to bf16 in the registers that a tensor core reads.

A block of 32 inputs is 8 words of 16 bits, and nibble j of word i holds input 8 j + i. So the j-th
nibbles of a tile's words multiply runs of 8 inputs, and no value moves between threads.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from engine_core.config.quantization import MX_GROUP

BLOCK_BYTES = MX_GROUP // 2
SCALE_ALIGNMENT = 16  # A row of scales is padded to this, so that they can be loaded ahead.
PIECE_ROWS = 16384  # This many are laid out at a time, so that loading needs little memory.
# A code's bits, placed in a bf16, are its value times 2^-126. One product by its scale must fit
# bf16 too, so weights come out 2^64 too small, and their sums are multiplied back.
SHORTFALL = tl.constexpr(2.0**64)
_SCALE_SHIFT = 126 - 64

_WORDS = tl.constexpr(MX_GROUP // 4)
# Each product copies a nibble to bits 12 and 6, and the mask keeps its sign and its magnitude.
_WIDEN = tl.constexpr(
    "{ .reg .b32 high, x, zero; mov.b32 zero, 0x80008000; shr.u32 high, $4, 8;"
    + "".join(
        f" and.b32 x, {source}, {mask}; mul.lo.u32 x, x, {copies}; and.b32 x, x, 0x81C081C0;"
        f" fma.rn.bf16x2 ${nibble}, x, $5, zero;"
        for nibble, (source, (mask, copies)) in enumerate(
            (source, pair)
            for source in ("$4", "high")
            for pair in (("0x000F000F", "0x1040"), ("0x00F000F0", "0x0104"))
        )
    )
    + " }"
)


def lay_out_codes(packed: Tensor) -> Tensor:
    """Takes bytes as checkpoints have them, and overwrites them with words."""
    for piece in packed.split(PIECE_ROWS):
        codes = torch.stack([piece & 15, piece >> 4], -1).view(len(piece), -1, 4, _WORDS.value).mT
        piece.copy_((codes[..., ::2] | codes[..., 1::2] << 4).flatten(1))
    return packed.view(torch.int16)


def lay_out(packed: Tensor, scales: Tensor) -> tuple[Tensor, Tensor]:
    scales = scales.clamp(max=254 - _SCALE_SHIFT) + _SCALE_SHIFT
    padding = -scales.shape[1] % SCALE_ALIGNMENT
    return lay_out_codes(packed), torch.nn.functional.pad(scales, (0, padding))


@triton.jit
def widen(words, scales):
    """Returns the four tiles of nibbles, in bf16. `scales` has one column for each block."""
    powers = (scales.to(tl.int16) << 7)[:, :, None]
    powers = powers.broadcast_to([scales.shape[0], scales.shape[1], _WORDS]).reshape(words.shape)
    return tl.inline_asm_elementwise(
        _WIDEN,
        "=r,=r,=r,=r,r,r",
        [words, powers],
        (tl.bfloat16, tl.bfloat16, tl.bfloat16, tl.bfloat16),
        is_pure=True,
        pack=2,
    )


@triton.jit
def inputs_of(nibble: tl.constexpr, WORDS: tl.constexpr):
    """Returns the inputs that one nibble of each of a tile's words multiplies."""
    word = tl.arange(0, WORDS)
    return (word // _WORDS * 4 + nibble) * _WORDS + word % _WORDS
