"""Rotary position embeddings: the angle by which each pair of a head's values turns."""

import math

import torch
from torch import Tensor

from engine_core.config.rope import LinearRope, Llama3Rope, Rope, YarnRope


class Rotations:
    def __init__(self, rope: Rope, head_dim: int, device: torch.device | None = None) -> None:
        # This is in fp32, as in transformers, since a frequency's rounding shows at late positions.
        plain = 1.0 / rope.rope_theta ** (torch.arange(0, head_dim, 2).float() / head_dim)
        self.frequencies: Tensor = plain
        self.magnitude = 1.0
        match rope:
            case LinearRope():
                self.frequencies = plain / rope.factor
            case Llama3Rope():
                self.frequencies = torch.lerp(plain / rope.factor, plain, _llama3_kept(rope, plain))
            case YarnRope():
                kept = _yarn_kept(rope, head_dim)
                self.frequencies = torch.lerp(plain / rope.factor, plain, kept)
                scale = rope.attention_factor or 1 + 0.1 * math.log(max(rope.factor, 1))
                self.magnitude = scale * rope.attn_factor
        self.frequencies = self.frequencies.to(device)

    def at(self, positions: Tensor) -> Tensor:
        """Returns [positions, head_dim]: the cosines of a position's angles, then their sines."""
        angles = torch.outer(positions, self.frequencies)
        return torch.cat([angles.cos(), angles.sin()], dim=1) * self.magnitude


def _llama3_kept(rope: Llama3Rope, frequencies: Tensor) -> Tensor:
    """Returns 1 for a pair that keeps its frequency, down to 0 for one that is slowed fully."""
    turns = frequencies * rope.original_max_position_embeddings / math.tau
    ramp = (turns - rope.low_freq_factor) / max(rope.high_freq_factor - rope.low_freq_factor, 1e-9)
    return ramp.clamp(0, 1)


def _yarn_kept(rope: YarnRope, head_dim: int) -> Tensor:
    """Is like `_llama3_kept`, but YaRN's ramp is linear in the pair's index."""

    def pair_with(turns: float) -> float:
        inverse_frequency = rope.original_max_position_embeddings / (turns * math.tau)
        return head_dim / 2 * math.log(inverse_frequency, rope.rope_theta)

    fast, slow = pair_with(rope.beta_fast), pair_with(rope.beta_slow)
    if rope.truncate:
        fast, slow = math.floor(fast), math.ceil(slow)
    fast, slow = max(fast, 0), min(slow, head_dim - 1)
    ramp = (torch.arange(head_dim // 2) - fast) / (slow - fast or 0.001)
    return 1 - ramp.clamp(0, 1)
