"""Short steps as CUDA graphs, over buffers that never move."""

from bisect import bisect_left
from collections.abc import Callable
from functools import partial

from torch import Tensor

from engine_core.config.model import ModelConfig
from engine_core.ops.cuda.attention import NARROW_TOKENS
from engine_core.ops.cuda.backend import CudaOps
from engine_core.ops.cuda.metadata import CudaMetadata, rewind
from engine_core.ops.interface import Segment

# These are in rows. A longer step keeps the GPU busy for longer than its kernels take to launch.
SIZES = (*range(1, 9), 12, 16, 24, *range(32, 128, 16), *range(128, 256, 32), *range(256, 513, 64))


class StepGraphs:
    """A step is padded to the next size with rows that read and write no KV.

    Each size has a graph for steps with prompts, and one that leaves out their attention kernel.
    """

    def __init__(
        self, ops: CudaOps, config: ModelConfig, forward: Callable[[Tensor, CudaMetadata], Tensor]
    ) -> None:
        self.max_rows = SIZES[-1]
        self._builder = builder = ops.builder
        self._forward = forward
        self._x = ops.empty(self.max_rows, config.input_width).zero_()
        self._hidden = ops.empty(self.max_rows, config.hidden_size)
        self._packed = builder.pack(builder.arrays([]), builder.graph_lengths(self.max_rows, True))
        self._replays = {}
        for size in reversed(SIZES):  # The smaller graphs reuse the largest one's memory.
            for wide in {size > NARROW_TOKENS, False}:
                self._stage([], size, wide)
                self._replays[size, wide] = ops.pool.gpu.capture(partial(self._run, size, wide))

    def replay(
        self, x: Tensor, segments: list[Segment], rewinds: Tensor | None, busiest: int
    ) -> Tensor:
        """Returns every row's final state, which the next replay overwrites.

        `busiest` is the most rows of any rank that shares our experts, as all need the same size.
        """
        size = SIZES[bisect_left(SIZES, busiest)]
        wide = len(x) > len(segments) and any(e - s > NARROW_TOKENS for _, s, e in segments)
        self._stage(segments, size, wide)
        rewind(self._packed, rewinds)
        self._x[: len(x)] = x
        if len(x) < size:
            self._x[len(x) : size].zero_()
        self._replays[size, wide]()
        return self._hidden[: len(x)]

    def _stage(self, segments: list[Segment], size: int, wide: bool) -> None:
        builder = self._builder
        packed = builder.pack(builder.arrays(segments), builder.graph_lengths(size, wide))
        self._packed[: len(packed)] = packed

    def _run(self, size: int, wide: bool) -> None:
        metadata = self._builder.unpack(self._packed, self._builder.graph_lengths(size, wide))
        self._hidden[:size] = self._forward(self._x[:size], metadata)
