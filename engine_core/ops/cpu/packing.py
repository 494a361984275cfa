"""Lays a checkpoint's matrices out as the linear kernel reads them."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from engine_core.ops.cpu.linear import GROUP_COLUMNS, GROUP_PANELS
from engine_core.ops.cpu.simd import LANES
from engine_core.ops.interface import Projection

ARENA_BYTES = 256 << 20
CACHE_LINE = 64
PIECE_VALUES = 1 << 17  # converted at a time, so that the temporary copy stays in the cache


@dataclass(frozen=True, slots=True)
class PackedMatrix:
    panels: Tensor  # [panels, inputs, 16] in fp16, padded with zeros to whole groups
    bias: Tensor | None  # [panels, 16]
    inputs: int
    outputs: int
    groups: int
    gated: bool


class Packer:
    """Puts matrices end to end, so that prefetching runs from one into the next."""

    def __init__(self) -> None:
        self._free = torch.empty(0, dtype=torch.uint8)

    def side_by_side(self, parts: tuple[Projection, ...]) -> PackedMatrix:
        sizes = [len(part.weight) for part in parts]
        assert all(size % LANES == 0 for size in sizes[:-1])
        matrix = self._zeros(parts, columns=sum(sizes), outputs=sum(sizes), gated=False)
        for index, part in enumerate(parts):
            _fill(matrix, slice(sum(sizes[:index]) // LANES, None), part)
        return matrix

    def gated(self, gate: Projection, up: Projection) -> PackedMatrix:
        outputs = len(gate.weight)
        matrix = self._zeros((gate, up), columns=2 * outputs, outputs=outputs, gated=True)
        _fill(matrix, slice(0, None, 2), gate)
        _fill(matrix, slice(1, None, 2), up)
        return matrix

    def _zeros(
        self, parts: tuple[Projection, ...], columns: int, outputs: int, gated: bool
    ) -> PackedMatrix:
        inputs = parts[0].weight.shape[1]
        groups = -(-columns // GROUP_COLUMNS)
        size = 2 * groups * GROUP_COLUMNS * inputs
        if size > len(self._free):
            # numpy asks the system for huge pages, and leaves them untouched until they are used.
            arena = torch.from_numpy(np.zeros(max(size, ARENA_BYTES) + CACHE_LINE, np.uint8))
            self._free = arena[-arena.data_ptr() % CACHE_LINE :]
        memory, self._free = self._free[:size], self._free[size:]
        panels = memory.view(torch.float16).view(groups * GROUP_PANELS, inputs, LANES)
        has_bias = any(part.bias is not None for part in parts)
        bias = torch.zeros(len(panels), LANES) if has_bias else None
        return PackedMatrix(panels, bias, inputs, outputs, groups, gated)


def _fill(matrix: PackedMatrix, which: slice, part: Projection) -> None:
    panels = matrix.panels[which]
    step = max(PIECE_VALUES // (LANES * matrix.inputs), 1)
    for index, piece in enumerate(part.weight.split(step * LANES)):
        source = _in_panels(piece.to(torch.float16)).transpose(1, 2)
        panels[index * step :][: len(source)] = source
    if matrix.bias is not None and part.bias is not None:
        bias = _in_panels(part.bias)
        matrix.bias[which][: len(bias)] = bias


def _in_panels(rows: Tensor) -> Tensor:
    if padding := -len(rows) % LANES:
        rows = torch.cat([rows, rows.new_zeros(padding, *rows.shape[1:])])
    return rows.view(-1, LANES, *rows.shape[1:])
