"""The two passes over a whole row that torch has no fast form of on a CPU."""

import math

import numba
import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

NO_TOKEN = -1

_BLOCK = 128
_UINT64 = 2**64 - 1
_NOISE_BITS = 31
# Read as an integer, a float32 is a lower bound on its own logarithm, scaled and shifted.
_LOG_PER_BIT = np.float32(math.log(2) / 2**23)
_LOG_SHIFT = np.float32(math.log(2) * (127 + _NOISE_BITS) + 0.01)


def largest_values(logits: Tensor, count: int) -> Tensor:
    """Each row's `count` largest values, best first. NumPy selects and sorts with SIMD."""
    values = np.partition(logits.numpy(), -count)[:, -count:]
    return torch.from_numpy(np.sort(values)[:, ::-1].copy())


def noise_key(seed: int, position: int) -> int:
    return _splitmix64(_splitmix64(seed) + position)


def gumbel_max(
    logits: Tensor, bounds: Tensor, rows: list[int], temperatures: list[float], keys: list[int]
) -> list[int]:
    """Draw i takes the best `logit + temperature * noise(key, token)` of `logits[rows[i]]`.

    Only finite logits within the row's (low, high) `bounds` compete; with none, it is `NO_TOKEN`.
    A token's noise depends on nothing else, so a change in the logits' last bits moves the draw
    only when the best two scores are that close.
    """
    table, limits = logits.numpy(), bounds.tolist()
    return [
        _best_token(table[row], *limits[row], float(temperature), key >> 32, key & 0xFFFFFFFF)
        for row, temperature, key in zip(rows, temperatures, keys, strict=True)
    ]


def _splitmix64(value: int) -> int:
    value = (value + 0x9E3779B97F4A7C15) & _UINT64
    value = ((value ^ value >> 30) * 0xBF58476D1CE4E5B9) & _UINT64
    value = ((value ^ value >> 27) * 0x94D049BB133111EB) & _UINT64
    return value ^ value >> 31


@numba.njit(inline="always")
def _mix32(value: np.uint32) -> np.uint32:
    # The casts keep numba from widening to 64 bits, which would not vectorize.
    value = np.uint32(np.uint32(value ^ value >> np.uint32(16)) * np.uint32(0x85EBCA6B))
    value = np.uint32(np.uint32(value ^ value >> np.uint32(13)) * np.uint32(0xC2B2AE35))
    return np.uint32(value ^ value >> np.uint32(16))


@numba.njit(inline="always")
def _random_bits(token: int, key_high: int, key_low: int) -> np.int32:
    mixed = _mix32(np.uint32(token ^ key_low))
    return np.int32(_mix32(np.uint32(mixed + key_high)) >> np.uint32(32 - _NOISE_BITS))


@numba.njit(inline="always")
def _noise_ceiling(bits: np.int32) -> np.float32:
    """Gumbel noise is at most -log(u), and this is a little more, with no logarithm taken."""
    return _LOG_SHIFT - _LOG_PER_BIT * np.float32(np.float32(bits).view(np.int32))


@numba.njit(cache=True, nogil=True)
def _best_token(
    row: NDArray[np.float32],
    low: float,
    high: float,
    temperature: float,
    key_high: int,
    key_low: int,
) -> int:
    least, most, scale = np.float32(low), np.float32(high), np.float32(temperature)
    winner, best = NO_TOKEN, -math.inf
    hopeful = np.empty(_BLOCK, np.int32)
    for start in range(0, len(row), _BLOCK):
        block = row[start : start + _BLOCK]
        # A vectorized pass rules out nearly every token, so few pay for the two logarithms.
        to_beat = np.float32(best - 1e-6 * abs(best))
        any_hopeful = np.int32(0)
        for i in range(len(block)):
            ceiling = block[i] + scale * _noise_ceiling(_random_bits(start + i, key_high, key_low))
            hopeful[i] = (ceiling > to_beat) & (block[i] >= least) & (block[i] <= most)
            any_hopeful = np.int32(any_hopeful | hopeful[i])
        if not any_hopeful:
            continue
        for i in range(len(block)):
            if hopeful[i]:
                uniform = (_random_bits(start + i, key_high, key_low) + 0.5) / 2**_NOISE_BITS
                score = block[i] - temperature * math.log(-math.log1p(-uniform))
                if score > best:
                    winner, best = start + i, score
    return winner
