"""Decode steps as CUDA graphs: one for each of a few batch sizes, over buffers that never move."""

from bisect import bisect_left
from collections.abc import Callable
from functools import partial

import numpy as np
import torch
from torch import Tensor

from engine_core.batch import PAGE_TOKENS
from engine_core.model_config import ModelConfig
from engine_core.ops.cuda.attention import Tile
from engine_core.ops.cuda.backend import CudaOps, CudaPlan
from engine_core.ops.cuda.pool import SCRATCH_ROWS
from engine_core.ops.cuda.rowwise import NO_SLOT
from engine_core.ops.interface import Segment

SIZES = (1, 2, 4, 8, 16, 24, 32, 48, *range(64, SCRATCH_ROWS + 1, 32))


class DecodeGraphs:
    """A batch is padded to the next size with rows that read and write no KV."""

    def __init__(
        self,
        config: ModelConfig,
        ops: CudaOps,
        forward: Callable[[Tensor, CudaPlan], Tensor],
    ) -> None:
        self.max_rows = rows = SIZES[-1]
        self._ops = ops
        pool = ops.pool
        self._forward = forward
        integers = partial(torch.zeros, dtype=torch.int32, device=pool.gpu.device)
        longest = min(pool.pages, -(-config.max_positions // PAGE_TOKENS))
        tiles = integers(rows, len(Tile._fields))
        self._plan = CudaPlan(integers(rows, 2), tiles, tiles[:0], integers(rows * longest))
        self._x = ops.empty(rows, config.hidden_size)
        self._stage([], rows, scratch=False)
        # The largest goes first, so that the others fit in the memory that it used.
        self._replays = {size: pool.gpu.capture(partial(self._run, size)) for size in SIZES[::-1]}

    def stage(
        self, segments: list[Segment], busiest: int, scratch: bool
    ) -> Callable[[Tensor], Tensor]:
        """Returns what runs the segments, given their embedded rows.

        `busiest` is the most rows of any rank that shares our experts, as all need the same size.
        """
        size = SIZES[bisect_left(SIZES, busiest)]
        self._stage(segments, size, scratch)

        def replay(x: Tensor) -> Tensor:
            self._x[: len(x)] = x
            self._replays[size]()
            return self._x[: len(x)].clone()

        return replay

    def keep(self, kept: list[tuple[int, int]]) -> None:
        """Copies the KV of each (row of the last step with `scratch`, slot)."""
        pool = self._ops.pool
        slots = np.array(kept).T + np.array([[pool.first_scratch_slot], [0]])
        pages, tokens = pool.gpu.upload(np.stack(np.divmod(slots, PAGE_TOKENS)))
        by_token = pool.tensor.unflatten(-1, (PAGE_TOKENS, -1)).flatten(1, 3)
        by_token[pages[1], :, tokens[1]] = by_token[pages[0], :, tokens[0]]

    def _stage(self, segments: list[Segment], size: int, scratch: bool) -> None:
        if segments:
            for fixed, values in zip(self._plan, self._ops.plan(segments, scratch), strict=True):
                fixed[: len(values)] = values
        if len(segments) < size:
            padding = slice(len(segments), size)
            self._plan.places[padding].fill_(NO_SLOT)
            self._plan.decode_tiles[padding].zero_()
            self._x[padding].zero_()

    def _run(self, size: int) -> None:
        places, tiles = self._plan.places[:size], self._plan.decode_tiles[:size]
        plan = self._plan._replace(places=places, decode_tiles=tiles)
        self._x[:size] = self._forward(self._x[:size], plan)
