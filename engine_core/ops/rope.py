"""Rotary position embeddings: the angle by which each pair of a head's values turns."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from engine_core.config.decoder import DecoderConfig
from engine_core.config.rope import (
    LinearRope,
    Llama3Rope,
    LongRope,
    ProportionalRope,
    Rope,
    YarnRope,
)


class LayerRotation(NamedTuple):
    """Value i of a head turns with value `pairs + i`, by angle `first + i`. The rest stay."""

    first: int
    pairs: int
    query_scale: float  # With this, the softmax's own `head_dim ** -0.5` gives the model's scale.


class Rotations:
    """The angles of every distinct RoPE in a model, side by side, so a step computes them once."""

    def __init__(self, config: DecoderConfig, device: torch.device | None = None) -> None:
        self.of_layer: list[LayerRotation] = []
        firsts: dict[tuple[Rope, int], int] = {}
        frequencies, magnitudes = torch.empty(0), torch.empty(0)
        for layer, spec in enumerate(config.cache_specs):
            rope, first, width = config.rope_of(layer), 0, 0
            if rope:
                width = rope.width(spec.head_dim)
                first = firsts.setdefault((rope, width), len(frequencies))
                if first == len(frequencies):
                    own = _frequencies(rope, width)
                    frequencies = torch.cat([frequencies, own])
                    magnitudes = torch.cat([magnitudes, torch.full_like(own, _magnitude(rope))])
            scale = config.attention_scale * spec.head_dim**0.5 if config.attention_scale else 1.0
            self.of_layer.append(LayerRotation(first, width // 2, scale))
        self.frequencies, self.magnitudes = frequencies.to(device), magnitudes.to(device)
        self.angles = len(frequencies)
        # Queries grow by `1 + beta * log(1 + position // period)`, if this has (beta, period).
        self.growth: tuple[float, int] | None = None
        if isinstance(rope := config.rope, YarnRope) and rope.llama_4_scaling_beta:
            self.growth = rope.llama_4_scaling_beta, rope.original_max_position_embeddings
        self.width = 2 * self.angles + bool(self.growth)

    def at(self, positions: Tensor) -> Tensor:
        """Returns a row for each position: its cosines, its sines, and any growth of queries."""
        angles = torch.outer(positions, self.frequencies)
        columns = [angles.cos() * self.magnitudes, angles.sin() * self.magnitudes]
        if self.growth:
            beta, period = self.growth
            columns.append(1 + beta * (positions // period).log1p()[:, None])
        return torch.cat(columns, dim=1)


def _frequencies(rope: Rope, width: int) -> Tensor:
    # This is in fp32, as in transformers, since a frequency's rounding shows at late positions.
    plain: Tensor = 1.0 / rope.rope_theta ** (torch.arange(0, width, 2).float() / width)
    match rope:
        case LinearRope():
            return plain / rope.factor
        case Llama3Rope():
            return torch.lerp(plain / rope.factor, plain, _llama3_kept(rope, plain))
        case YarnRope():
            return torch.lerp(plain / rope.factor, plain, _yarn_kept(rope, width))
        case LongRope():
            return plain / torch.tensor(rope.long_factor)
        case ProportionalRope():
            plain[int(rope.partial_rotary_factor * width) // 2 :] = 0
            return plain / rope.factor
    return plain


def _magnitude(rope: Rope) -> float:
    match rope:
        case YarnRope():
            growth = 0.1 * math.log(max(rope.factor, 1))
            scale = 1 + growth
            if rope.mscale and rope.mscale_all_dim:
                scale = (1 + growth * rope.mscale) / (1 + growth * rope.mscale_all_dim)
            return (rope.attention_factor or scale) * rope.attn_factor
        case LongRope():
            growth = math.log(max(rope.factor, 1), rope.original_max_position_embeddings)
            return rope.attention_factor or math.sqrt(1 + growth)
    return 1.0


def _llama3_kept(rope: Llama3Rope, frequencies: Tensor) -> Tensor:
    """Returns 1 for a pair that keeps its frequency, down to 0 for one that is slowed fully."""
    turns = frequencies * rope.original_max_position_embeddings / math.tau
    ramp = (turns - rope.low_freq_factor) / max(rope.high_freq_factor - rope.low_freq_factor, 1e-9)
    return ramp.clamp(0, 1)


def _yarn_kept(rope: YarnRope, width: int) -> Tensor:
    """Is like `_llama3_kept`, but YaRN's ramp is linear in the pair's index."""

    def pair_with(turns: float) -> float:
        inverse_frequency = rope.original_max_position_embeddings / (turns * math.tau)
        return width / 2 * math.log(inverse_frequency, rope.rope_theta)

    fast, slow = pair_with(rope.beta_fast), pair_with(rope.beta_slow)
    if rope.truncate:
        fast, slow = math.floor(fast), math.ceil(slow)
    fast, slow = max(fast, 0), min(slow, width - 1)
    ramp = (torch.arange(width // 2) - fast) / (slow - fast or 0.001)
    return 1 - ramp.clamp(0, 1)
