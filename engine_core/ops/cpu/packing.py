"""Lays a checkpoint's matrices out as the linear kernels read them."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from engine_core.config.activation import Activation
from engine_core.ops.cpu.linear import FP16, INT8, INT16, QUANTIZED, LinearJob, linear_task
from engine_core.ops.cpu.products import BLOCK_INPUTS, GROUP_COLUMNS, GROUP_PANELS
from engine_core.ops.cpu.quantized import GAINS, quantized_task
from engine_core.ops.cpu.rounding import LARGEST_INT16, LEAST_SCALE
from engine_core.ops.cpu.simd import LANES
from engine_core.quantization import rounded
from engine_core.quantization.base import Projection
from engine_core.quantization.grouped import GroupedMethod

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
    task: Any = linear_task
    # These are of a quantized checkpoint, whose panels are as `quantized.py` describes.
    method: GroupedMethod | None = None
    group_scales: Tensor | None = None  # [panels, groups of inputs, 16]
    zeros: Tensor | None = None  # The same.

    @property
    def takes_integers(self) -> bool:
        return self.kind != FP16 and not (self.method and self.method.codes == "e4m3")

    def job(
        self, x: int, x_scales: int, out: int, rows: int, add: bool, activation: Activation
    ) -> LinearJob:
        """Takes addresses. The inputs must be rounded if the matrix `takes_integers`."""
        return LinearJob(
            x=x,
            out=out,
            rows=rows,
            add=add,
            weights=self.panels.data_ptr(),
            kind=self.kind,
            bias=address(self.bias),
            has_bias=self.bias is not None,
            gated=self.gated,
            slope=activation.slope,
            cubic=activation.cubic,
            limit=activation.limit,
            depth=self.depth,
            outputs=self.outputs,
            x_scales=x_scales,
            column_scales=address(self.scales),
            group_scales=address(self.group_scales),
            zeros=address(self.zeros),
            group_inputs=self.method.group if self.method else 0,
            input_groups=0 if self.group_scales is None else self.group_scales.shape[1],
        )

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
        method = parts[0].method
        inputs = method.inputs(parts[0])
        depth = words = inputs if kind == FP16 else (inputs + -inputs % LANES) // 2
        word = torch.int32 if kind == INT16 else torch.int16
        if isinstance(method, GroupedMethod):
            depth = inputs if method.codes == "e4m3" else depth
            word, words = (torch.int32, inputs // 8) if method.bits == 4 else (word, words)
        groups = -(-outputs * (2 if gated else 1) // GROUP_COLUMNS)
        size = word.itemsize * groups * GROUP_COLUMNS * words
        if size > len(self._free):
            # numpy asks the system for huge pages, and leaves them untouched until they are used.
            arena = torch.from_numpy(np.zeros(max(size, ARENA_BYTES) + CACHE_LINE, np.uint8))
            self._free = arena[-arena.data_ptr() % CACHE_LINE :]
        memory, self._free = self._free[:size], self._free[size:]
        panels = memory.view(word).view(groups * GROUP_PANELS, words, LANES)
        scales = None if kind == FP16 else torch.zeros(len(panels), LANES)
        has_bias = any(part.bias is not None for part in parts)
        bias = torch.zeros(len(panels), LANES) if has_bias else None
        matrix = PackedMatrix(panels, kind, scales, bias, inputs, depth, outputs, groups, gated)
        if not isinstance(method, GroupedMethod):
            return matrix
        shape = len(panels), -(-inputs // method.group), LANES
        return replace(
            matrix,
            task=quantized_task(method),
            method=method,
            group_scales=torch.zeros(shape, dtype=method.scale_type),
            zeros=torch.zeros(shape, dtype=torch.int8) if method.has_zeros else None,
        )


def address(tensor: Tensor | None) -> int:
    return 0 if tensor is None else tensor.data_ptr()


def suits_int16(part: Projection) -> bool:
    """Returns False if most of some input's weights would be coarse as 16-bit integers.

    Models pair tiny weights with huge inputs, which magnify their rounding, and leave few bits for
    the other inputs of a block. A huge input with usual weights outweighs the error that it causes.
    """
    steps, _ = _to_16_bits(part.weight[:: max(len(part.weight) // SAMPLED_OUTPUTS, 1)])
    coarse = (steps.abs_() < FEW_STEPS).sum(0)
    return 2 * int(coarse.max()) <= len(steps)


def _fill(matrix: PackedMatrix, which: slice, part: Projection) -> None:
    (_fill_codes if matrix.kind == QUANTIZED else _fill_weights)(matrix, which, part)
    if matrix.bias is not None and part.bias is not None:
        _put(part.bias, matrix.bias[which])


def _fill_codes(matrix: PackedMatrix, which: slice, part: Projection) -> None:
    method = matrix.method
    assert method and matrix.scales is not None
    step = max(PIECE_VALUES // matrix.panels[0].numel(), 1)
    for panel in range(0, -(-len(part.weight) // LANES), step):
        piece = method.quantize(part, slice(panel * LANES, (panel + step) * LANES))
        words = piece.weight.view(matrix.panels.dtype)
        if method.bits == 4:
            # The even nibbles go to the lower half of each word, and the odd ones to the upper.
            for shift, mask in ((4, 0x00F000F0), (8, 0x0000FF00)):
                swapped = (words >> shift).bitwise_xor_(words).bitwise_and_(mask)
                words = (swapped << shift).bitwise_xor_(swapped).bitwise_xor_(words)
        _put(words, matrix.panels[which][panel:].transpose(1, 2))
    for values, packed in ((part.scales, matrix.group_scales), (part.zeros, matrix.zeros)):
        if values is not None and packed is not None:
            _put(values, packed[which].transpose(1, 2))
    factors = torch.ones(len(part.weight)) if part.factors is None else part.factors
    _put(factors / GAINS[method.codes], matrix.scales[which])


def _fill_weights(matrix: PackedMatrix, which: slice, part: Projection) -> None:
    step = max(PIECE_VALUES // (LANES * matrix.inputs), 1)
    for panel in range(0, -(-len(part.weight) // LANES), step):
        outputs = slice(panel * LANES, (panel + step) * LANES)
        piece = part.weight[outputs]
        if matrix.scales is not None:
            if matrix.kind == INT16:
                piece, scales = _to_16_bits(piece)
                piece.round_()
            else:
                piece, scales = rounded.INT8.round(part, outputs)
            _put(scales, matrix.scales[which][panel:])
            if padding := 2 * matrix.depth - matrix.inputs:
                piece = torch.nn.functional.pad(piece, (0, padding))
        words = piece.to(WEIGHT_TYPES[matrix.kind]).contiguous().view(matrix.panels.dtype)
        _put(words, matrix.panels[which][panel:].transpose(1, 2))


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
