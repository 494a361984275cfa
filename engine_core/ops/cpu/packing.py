"""Lays a checkpoint's matrices out as the linear kernels read them."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from engine_core.ops.cpu.linear import FP16, INT8, INT16
from engine_core.ops.cpu.products import BLOCK_INPUTS, GROUP_COLUMNS, GROUP_PANELS
from engine_core.ops.cpu.rounding import LARGEST_INT16, LEAST_SCALE
from engine_core.ops.cpu.simd import LANES
from engine_core.quantization import rounded
from engine_core.quantization.base import Projection

ARENA_BYTES = 256 << 20
CACHE_LINE = 64
PIECE_VALUES = 1 << 17  # This many are converted at a time, so that they stay in the cache.
SAMPLED_OUTPUTS = 32
FEW_STEPS = 64  # A weight below this multiple of its scale keeps fewer than 7 bits.
WEIGHT_TYPES = {FP16: torch.float16, INT16: torch.int16, INT8: torch.int8}


@dataclass(frozen=True, slots=True)
class PackedMatrix:
    # [panels, depth, 16], padded with zeros to whole groups. Each holds the bits of an fp16 weight,
    # or else of two consecutive inputs' integer weights.
    panels: Tensor
    kind: int
    scales: Tensor | None  # [panels, 16], of integer weights
    bias: Tensor | None  # [panels, 16]
    inputs: int
    depth: int
    outputs: int
    groups: int
    gated: bool

    def rows(self, outputs: list[int]) -> Tensor:
        """Returns the weights of some outputs, in fp32."""
        panel, lane = np.divmod(outputs, LANES)
        packed = torch.from_numpy(np.ascontiguousarray(self.panels.numpy()[panel, :, lane]))
        weights = packed.view(WEIGHT_TYPES[self.kind])[:, : self.inputs].float()
        if self.scales is not None:
            weights = weights * torch.from_numpy(self.scales.numpy()[panel, lane, None])
        return weights


class Packer:
    """Puts matrices end to end, so that prefetching runs from one into the next."""

    def __init__(self) -> None:
        self._free = torch.empty(0, dtype=torch.uint8)

    def pack(self, parts: tuple[Projection, ...], kind: int, gated: bool) -> PackedMatrix:
        """Lays the parts side by side, or alternates the panels of a gated layer's two parts."""
        sizes = [len(part.weight) for part in parts]
        assert gated or all(size % LANES == 0 for size in sizes[:-1])
        matrix = self._zeros(parts, sizes[0] if gated else sum(sizes), kind, gated)
        for index, part in enumerate(parts):
            panels = slice(index, None, 2) if gated else slice(sum(sizes[:index]) // LANES, None)
            _fill(matrix, panels, part)
        return matrix

    def _zeros(
        self, parts: tuple[Projection, ...], outputs: int, kind: int, gated: bool
    ) -> PackedMatrix:
        inputs = parts[0].weight.shape[1]
        depth = inputs if kind == FP16 else (inputs + -inputs % LANES) // 2
        word = torch.int32 if kind == INT16 else torch.int16
        groups = -(-outputs * (2 if gated else 1) // GROUP_COLUMNS)
        size = word.itemsize * groups * GROUP_COLUMNS * depth
        if size > len(self._free):
            # numpy asks the system for huge pages, and leaves them untouched until they are used.
            arena = torch.from_numpy(np.zeros(max(size, ARENA_BYTES) + CACHE_LINE, np.uint8))
            self._free = arena[-arena.data_ptr() % CACHE_LINE :]
        memory, self._free = self._free[:size], self._free[size:]
        panels = memory.view(word).view(groups * GROUP_PANELS, depth, LANES)
        scales = None if kind == FP16 else torch.zeros(len(panels), LANES)
        has_bias = any(part.bias is not None for part in parts)
        bias = torch.zeros(len(panels), LANES) if has_bias else None
        return PackedMatrix(panels, kind, scales, bias, inputs, depth, outputs, groups, gated)


def suits_int16(part: Projection) -> bool:
    """Returns False if most of some input's weights would be coarse as 16-bit integers.

    Models pair tiny weights with huge inputs, which magnify their rounding, and leave few bits for
    the other inputs of a block. A huge input with usual weights outweighs the error that it causes.
    """
    steps, _ = _to_16_bits(part.weight[:: max(len(part.weight) // SAMPLED_OUTPUTS, 1)])
    coarse = (steps.abs_() < FEW_STEPS).sum(0)
    return 2 * int(coarse.max()) <= len(steps)


def _fill(matrix: PackedMatrix, which: slice, part: Projection) -> None:
    step = max(PIECE_VALUES // (LANES * matrix.inputs), 1)
    for panel in range(0, -(-len(part.weight) // LANES), step):
        outputs = slice(panel * LANES, (panel + step) * LANES)
        piece = part.weight[outputs]
        if matrix.scales is not None:
            if matrix.kind == INT16:
                piece, scales = _to_16_bits(piece)
                piece.round_()
            else:
                piece, scales = rounded.INT8.quantize(part, outputs)
            _put(scales, matrix.scales[which][panel:])
            if padding := 2 * matrix.depth - matrix.inputs:
                piece = torch.nn.functional.pad(piece, (0, padding))
        words = piece.to(WEIGHT_TYPES[matrix.kind]).contiguous().view(matrix.panels.dtype)
        _put(words, matrix.panels[which][panel:].transpose(1, 2))
    if matrix.bias is not None and part.bias is not None:
        _put(part.bias, matrix.bias[which])


def _to_16_bits(weight: Tensor) -> tuple[Tensor, Tensor]:
    """Returns scaled weights, of which no block has a norm past the largest int16, and the scales.

    Each scale is a power of two, so all but the smallest of bf16 weights stay exact.
    """
    values = weight.to(torch.float32, copy=True)
    lengths = torch.stack([block.norm(dim=1) for block in values.split(BLOCK_INPUTS, dim=1)])
    scales = (lengths.amax(0) / LARGEST_INT16 + LEAST_SCALE).log2().ceil().exp2()
    return values.div_(scales[:, None]), scales


def _put(rows: Tensor, panels: Tensor) -> None:
    """Copies rows, 16 to a panel, to the start of `panels`."""
    if padding := -len(rows) % LANES:
        rows = torch.cat([rows, rows.new_zeros(padding, *rows.shape[1:])])
    panels[: len(rows) // LANES] = rows.unflatten(0, (-1, LANES))
