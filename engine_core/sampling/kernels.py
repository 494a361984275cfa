"""The passes over a whole row that torch has no fast form of. On a GPU they call Triton."""

import math

import numba
import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

NO_TOKEN = -1

_LEAST_GROUPS = 1024
_LOWEST_FINITE = np.finfo(np.float32).min
_BLOCK = 256
_IN_BLOCK = np.arange(_BLOCK, dtype=np.uint32)
_NOISE_BITS = 31
_MAX_NOISE = np.float32(math.log(2) * (_NOISE_BITS + 1) + 0.01)
# Read as an integer, a float32 is a lower bound on its own logarithm, scaled and shifted.
_LOG_PER_BIT = np.float32(math.log(2) / 2**23)
_LOG_SHIFT = np.float32(math.log(2) * (127 + _NOISE_BITS) + 0.01)


def largest(logits: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Returns `logits.topk(count)`, except that the ids beside -inf values mean nothing.

    Split a row into groups. At least `count` tokens reach the count-th best of the groups' maxima,
    and few more do, so only those are sorted.
    """
    if on_gpu(logits):
        return logits.topk(count)
    table = logits.numpy()
    rows, vocab_size = table.shape
    groups = min(max(4 * count, _LEAST_GROUPS), vocab_size)
    maxima = table[:, : vocab_size - vocab_size % groups].reshape(rows, -1, groups).max(1)
    thresholds = np.sort(maxima)[:, -count].clip(min=_LOWEST_FINITE)
    values = np.full((rows, count), -np.inf, np.float32)
    ids = np.zeros((rows, count), np.int64)
    for index, row in enumerate(table):
        reaching = (row >= thresholds[index]).nonzero()[0]
        best = reaching[(-row[reaching]).argsort()[:count]]
        values[index, : len(best)], ids[index, : len(best)] = row[best], best
    return torch.from_numpy(values), torch.from_numpy(ids)


def apply_bitmasks(logits: Tensor, masks: dict[int, bytes]) -> None:
    """In each row that has a mask, sets the logits of the tokens whose bit is clear to -inf."""
    if on_gpu(logits):
        from engine_core.ops.cuda import sampling

        sampling.apply_bitmasks(logits, masks)
        return
    table = logits.numpy()
    for row, mask in masks.items():
        packed = np.frombuffer(mask, np.uint8)
        _keep_allowed(table[row], np.unpackbits(packed, count=table.shape[1], bitorder="little"))


@numba.njit(cache=True)
def noise_keys(seeds: NDArray[np.uint64], positions: NDArray[np.uint64]) -> NDArray[np.uint64]:
    return _splitmix64(_splitmix64(seeds) + positions)


def gumbel_max(
    logits: Tensor,
    bounds: Tensor,
    rows: NDArray[np.int64],
    temperatures: NDArray[np.float64],
    keys: NDArray[np.uint64],
) -> Tensor:
    """Draw i takes the best `logit + temperature * noise(key, token)` of `logits[rows[i]]`.

    Only finite logits within the row's (low, high) `bounds` compete; with none, it is `NO_TOKEN`.
    A token's noise depends on nothing else, so a change in the logits' last bits moves the draw
    only when the best two scores are that close.
    """
    if on_gpu(logits):
        from engine_core.ops.cuda import sampling

        return sampling.best_tokens(logits, bounds, rows, temperatures, keys, NO_TOKEN)
    table, (lows, highs) = logits.numpy(), zip(*bounds.tolist(), strict=True)
    drawn = [
        _best_token(table[row], lows[row], highs[row], temperature, divmod(key, 2**32))
        for row, temperature, key in zip(
            rows.tolist(), temperatures.tolist(), keys.tolist(), strict=True
        )
    ]
    return torch.from_numpy(np.array(drawn, np.int64))


def on_gpu(logits: Tensor) -> bool:
    return logits.is_cuda


@numba.njit(inline="always")
def _splitmix64(value: NDArray[np.uint64]) -> NDArray[np.uint64]:
    value = value + np.uint64(0x9E3779B97F4A7C15)
    value = (value ^ value >> np.uint64(30)) * np.uint64(0xBF58476D1CE4E5B9)
    value = (value ^ value >> np.uint64(27)) * np.uint64(0x94D049BB133111EB)
    value ^= value >> np.uint64(31)
    return value


@numba.njit(cache=True, nogil=True)
def _keep_allowed(row: NDArray[np.float32], allowed: NDArray[np.uint8]) -> None:
    for i in range(len(row)):
        row[i] = row[i] if allowed[i] else np.float32(-np.inf)


@numba.njit(inline="always")
def _mix32(value: np.uint32) -> np.uint32:
    # The casts keep numba from widening to 64 bits, which would not vectorize.
    value = np.uint32(np.uint32(value ^ value >> np.uint32(16)) * np.uint32(0x85EBCA6B))
    value = np.uint32(np.uint32(value ^ value >> np.uint32(13)) * np.uint32(0xC2B2AE35))
    return np.uint32(value ^ value >> np.uint32(16))


@numba.njit(inline="always")
def _random_bits(token: np.uint32, key_high: np.uint32, key_low: np.uint32) -> np.int32:
    mixed = _mix32(np.uint32(token ^ key_low))
    return np.int32(_mix32(np.uint32(mixed + key_high)) >> np.uint32(32 - _NOISE_BITS))


@numba.njit(inline="always")
def _noise_ceiling(bits: np.int32) -> np.float32:
    """Bounds Gumbel noise from above by a little more than -log(u), with no logarithm taken."""
    return _LOG_SHIFT - _LOG_PER_BIT * np.float32(np.float32(bits).view(np.int32))


@numba.njit(cache=True, nogil=True)
def _best_token(
    row: NDArray[np.float32], low: float, high: float, temperature: float, key: tuple[int, int]
) -> int:
    """Two vectorized passes rule out nearly every token, so few pay for the exact noise."""
    least, most, scale = np.float32(low), np.float32(high), np.float32(temperature)
    key_high, key_low = np.uint32(key[0]), np.uint32(key[1])
    winner, best = NO_TOKEN, -math.inf
    to_beat = _LOWEST_FINITE  # This is `best`, less what rounding to fp32 could cost a rival.
    ceilings = np.empty(_BLOCK, np.float32)
    for start in range(0, len(row), _BLOCK):
        block = row[start : start + _BLOCK]
        if not _reaches(block, max(least, to_beat - scale * _MAX_NOISE)):
            continue
        first = np.uint32(start)
        for i in range(len(block)):
            bits = _random_bits(np.uint32(first + _IN_BLOCK[i]), key_high, key_low)
            ceilings[i] = block[i] + scale * _noise_ceiling(bits)
        if not _reaches(ceilings[: len(block)], to_beat):
            continue
        for i in range(len(block)):
            if ceilings[i] > to_beat and least <= block[i] <= most:
                bits = _random_bits(np.uint32(start + i), key_high, key_low)
                uniform = (bits + 0.5) / 2**_NOISE_BITS
                score = block[i] - temperature * math.log(-math.log1p(-uniform))
                if score > best:
                    winner, best = start + i, score
                    to_beat = np.float32(best - 1e-6 * abs(best))
    return winner


@numba.njit(inline="always")
def _reaches(values: NDArray[np.float32], threshold: np.float32) -> bool:
    found = False
    for i in range(len(values)):
        found |= values[i] >= threshold
    return found
