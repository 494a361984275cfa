"""Moves pieces of a GPU's memory through two pinned buffers, which the host and GPU use in turn.

The copy engines do the work, so no processor is taken from compute. The buffers come from torch's
cache of pinned memory and go back to it, so an idle peer holds none.
"""

from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from engine_core.kv_cache.kv_pool import Visit
from engine_core.ops.cuda.device import Gpu

BUFFER_BYTES = 4 << 20  # A buffer has this size, or that of one piece if it is more.


def download(gpu: Gpu, memory: Tensor, offsets: list[int], size: int, take: Visit) -> None:
    def hand_over(buffer: Tensor, wait: Callable[[], None]) -> None:
        wait()
        take(buffer.numpy().data)

    with gpu.beside_compute():
        pending = []
        for buffer, pieces in _batches(gpu, memory, offsets, size):
            for staged, piece in zip(buffer.split(size), pieces, strict=True):
                staged.copy_(piece, non_blocking=True)
            pending.append((buffer, gpu.mark()))
            if len(pending) == 2:
                hand_over(*pending.pop(0))
        if pending:
            hand_over(*pending.pop())


def upload(gpu: Gpu, memory: Tensor, offsets: list[int], size: int, fill: Visit) -> None:
    with gpu.beside_compute():
        pending: list[Callable[[], None]] = []
        for buffer, pieces in _batches(gpu, memory, offsets, size):
            if len(pending) == 2:
                pending.pop(0)()  # the GPU has emptied this buffer
            fill(buffer.numpy().data)
            for staged, piece in zip(buffer.split(size), pieces, strict=True):
                piece.copy_(staged, non_blocking=True)
            pending.append(gpu.mark())


def _batches(
    gpu: Gpu, memory: Tensor, offsets: list[int], size: int
) -> Iterator[tuple[Tensor, list[Tensor]]]:
    """Yields the part of the next buffer that a batch of pieces fills, and those pieces."""
    memory = memory.view(-1).view(torch.uint8)
    buffers = gpu.pinned_bytes(2 * max(BUFFER_BYTES, size)).view(2, -1)
    count = buffers.shape[1] // size
    for turn, first in enumerate(range(0, len(offsets), count)):
        pieces = [memory[offset : offset + size] for offset in offsets[first : first + count]]
        yield buffers[turn % 2, : len(pieces) * size], pieces
