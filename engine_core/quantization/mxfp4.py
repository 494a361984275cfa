"""MXFP4, as gpt-oss stores its experts. A weight is `e2m1 * 2 ** (scale - 127)`.

Each byte holds two e2m1 codes, the low one first, and each block of inputs shares one scale.
"""

import math

import torch
from torch import Tensor

from engine_core.loading.weights import Checkpoint
from engine_core.quantization.base import LinearMethod, Projection

MXFP4_BLOCK = 32
SCALE_OF_ONE = 127
E2M1_RMS = 2.9  # This is the root mean square of random codes.


class Mxfp4Method(LinearMethod):
    def load_stacked(
        self, checkpoint: Checkpoint, name: str, experts: int, outputs: int, inputs: int
    ) -> Projection:
        shape = experts, outputs, inputs // MXFP4_BLOCK
        blocks = checkpoint.take(f"{name}_blocks", *shape, MXFP4_BLOCK // 2, packed=True)
        # With this scale, random codes give outputs that are as large as the inputs.
        dummy = SCALE_OF_ONE - round(math.log2(E2M1_RMS * inputs**0.5))
        scales = checkpoint.take(f"{name}_scales", *shape, packed=True, dummy=dummy)
        return Projection(blocks.flatten(2), method=self, scales=scales)

    def dequantize(self, values: Tensor, scales: Tensor | None) -> Tensor:
        assert scales is not None
        magnitudes = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6], device=values.device)
        codes = torch.stack([values & 15, values >> 4], -1).flatten(-2).int()
        powers = (scales.float() - SCALE_OF_ONE).exp2().repeat_interleave(MXFP4_BLOCK, -1)
        return torch.cat([magnitudes, -magnitudes])[codes] * powers


MXFP4 = Mxfp4Method()
