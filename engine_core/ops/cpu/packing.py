"""Lays a checkpoint's matrices out as the linear kernels read them."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from engine_core.ops.cpu.products import GROUP_COLUMNS, GROUP_PANELS
from engine_core.ops.cpu.simd import LANES
from engine_core.ops.interface import Projection

ARENA_BYTES = 256 << 20
CACHE_LINE = 64
PIECE_VALUES = 1 << 17  # converted at a time, so that the temporary copy stays in the cache
LARGEST_INT8 = 127


@dataclass(frozen=True, slots=True)
class PackedMatrix:
    # [panels, depth, 16], padded with zeros to whole groups. Each is an fp16 weight, or else the
    # int8 weights of two consecutive inputs.
    panels: Tensor
    scales: Tensor | None  # [panels, 16], of int8 weights
    bias: Tensor | None  # [panels, 16]
    inputs: int
    depth: int
    outputs: int
    groups: int
    gated: bool

    def rows(self, outputs: list[int]) -> Tensor:
        """The weights of some outputs, in fp32."""
        panel, lane = np.divmod(outputs, LANES)
        packed = torch.from_numpy(np.ascontiguousarray(self.panels.numpy()[panel, :, lane]))
        if self.scales is None:
            return packed.view(torch.float16).float()
        scales = torch.from_numpy(self.scales.numpy()[panel, lane, None])
        return packed.view(torch.int8)[:, : self.inputs] * scales


class Packer:
    """Puts matrices end to end, so that prefetching runs from one into the next."""

    def __init__(self) -> None:
        self._free = torch.empty(0, dtype=torch.uint8)

    def side_by_side(self, parts: tuple[Projection, ...], int8: bool) -> PackedMatrix:
        sizes = [len(part.weight) for part in parts]
        assert all(size % LANES == 0 for size in sizes[:-1])
        matrix = self._zeros(parts, sum(sizes), int8, gated=False)
        for index, part in enumerate(parts):
            _fill(matrix, slice(sum(sizes[:index]) // LANES, None), part)
        return matrix

    def gated(self, gate: Projection, up: Projection, int8: bool) -> PackedMatrix:
        matrix = self._zeros((gate, up), len(gate.weight), int8, gated=True)
        _fill(matrix, slice(0, None, 2), gate)
        _fill(matrix, slice(1, None, 2), up)
        return matrix

    def _zeros(
        self, parts: tuple[Projection, ...], outputs: int, int8: bool, gated: bool
    ) -> PackedMatrix:
        inputs = parts[0].weight.shape[1]
        depth = (inputs + -inputs % LANES) // 2 if int8 else inputs
        groups = -(-outputs * (2 if gated else 1) // GROUP_COLUMNS)
        size = 2 * groups * GROUP_COLUMNS * depth
        if size > len(self._free):
            # numpy asks the system for huge pages, and leaves them untouched until they are used.
            arena = torch.from_numpy(np.zeros(max(size, ARENA_BYTES) + CACHE_LINE, np.uint8))
            self._free = arena[-arena.data_ptr() % CACHE_LINE :]
        memory, self._free = self._free[:size], self._free[size:]
        panels = memory.view(torch.int16).view(groups * GROUP_PANELS, depth, LANES)
        scales = torch.zeros(len(panels), LANES) if int8 else None
        has_bias = any(part.bias is not None for part in parts)
        bias = torch.zeros(len(panels), LANES) if has_bias else None
        return PackedMatrix(panels, scales, bias, inputs, depth, outputs, groups, gated)


def _fill(matrix: PackedMatrix, which: slice, part: Projection) -> None:
    step = max(PIECE_VALUES // (LANES * matrix.inputs), 1)
    for panel in range(0, -(-len(part.weight) // LANES), step):
        outputs = slice(panel * LANES, (panel + step) * LANES)
        if matrix.scales is None:
            piece = part.weight[outputs].to(torch.float16)
        else:
            scaled, scales = part.scaled(LARGEST_INT8, outputs)
            _put(scales, matrix.scales[which][panel:])
            padding = (0, 2 * matrix.depth - matrix.inputs)
            piece = torch.nn.functional.pad(scaled.round_().to(torch.int8), padding)
        _put(piece.contiguous().view(torch.int16), matrix.panels[which][panel:].transpose(1, 2))
    if matrix.bias is not None and part.bias is not None:
        _put(part.bias, matrix.bias[which])


def _put(rows: Tensor, panels: Tensor) -> None:
    """Copies rows, 16 to a panel, to the start of `panels`."""
    if padding := -len(rows) % LANES:
        rows = torch.cat([rows, rows.new_zeros(padding, *rows.shape[1:])])
    panels[: len(rows) // LANES] = rows.unflatten(0, (-1, LANES))
