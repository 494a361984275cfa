"""The one form in memory of every quantized checkpoint: codes, with a scale for each group.

A weight is `(value of its code - zero point) * scale * factor`. A group is a run of one output's
inputs, and a factor belongs to a whole output. Scales keep the type that the checkpoint gave them.
"""

import math
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from engine_core.config.quantization import CODE_BITS, INPUT_ALIGNMENT, MX_GROUP, Codes
from engine_core.quantization.base import LinearMethod, Projection
from wire_protocol.errors import StartupError

E2M1_MAGNITUDES = (0, 0.5, 1, 1.5, 2, 3, 4, 6)
POWER_SCALES = torch.uint8  # Such a scale is 2 ** (byte - SCALE_OF_ONE).
SCALE_OF_ONE = 127
WHOLE_ROW = 1 << 30  # This is the group of a matrix with one scale for each output.

_NIBBLE_VALUES = {
    "int4": [*range(8), *range(-8, 0)],
    "e2m1": [*E2M1_MAGNITUDES, *(-magnitude for magnitude in E2M1_MAGNITUDES)],
}


@dataclass(frozen=True)
class GroupedMethod(LinearMethod):
    """`quantize` gives bytes, with the lower nibble first and integers in two's complement.

    Until then, integers may also be in words of int32, where each is stored plus half its range.
    """

    codes: Codes
    group: int
    scale_type: torch.dtype
    has_zeros: bool = False
    fp8_inputs: bool = False

    @property
    def bits(self) -> int:
        return CODE_BITS[self.codes]

    def inputs(self, part: Projection) -> int:
        return part.weight.shape[-1] * self._codes_per_element(part)

    def select_inputs(self, part: Projection, inputs: slice) -> Projection:
        """Where the shard starts inside a group, its groups are smaller and repeat their scales."""
        if inputs.start % INPUT_ALIGNMENT or inputs.stop % INPUT_ALIGNMENT:
            raise StartupError(
                f"This --tp-size does not divide the {self.inputs(part)} inputs of a quantized "
                f"matrix into multiples of {INPUT_ALIGNMENT}. Use a smaller one."
            )
        each = self._codes_per_element(part)
        part = part._replace(weight=part.weight[:, inputs.start // each : inputs.stop // each])
        if self.group == WHOLE_ROW:
            return part
        group = math.gcd(self.group, inputs.start)
        own = (
            torch.arange(inputs.start, inputs.stop, group, device=part.weight.device) // self.group
        )
        scales, zeros = (None if x is None else x[:, own] for x in (part.scales, part.zeros))
        return part._replace(method=replace(self, group=group), scales=scales, zeros=zeros)

    def quantize(
        self, part: Projection, outputs: slice, device: torch.device | None = None
    ) -> Projection:
        piece = super().quantize(part, outputs, device)
        codes = piece.weight.contiguous().view(torch.uint8)
        if piece.weight.dtype == torch.int32:
            codes = codes ^ (0x88 if self.bits == 4 else 0x80)
        return piece._replace(weight=codes)

    def dequantize(self, piece: Projection) -> Tensor:
        assert piece.scales is not None
        codes = piece.weight
        if self.bits == 4:
            table = torch.tensor(_NIBBLE_VALUES[self.codes], device=codes.device).float()
            values = table[torch.stack([codes & 15, codes >> 4], -1).flatten(-2).int()]
        else:
            values = codes.view(torch.int8 if self.codes == "int8" else torch.float8_e4m3fn).float()
        groups = torch.arange(values.shape[-1], device=codes.device) // self.group
        if piece.zeros is not None:
            values -= piece.zeros[..., groups]
        scales = piece.scales.float()
        if self.scale_type == POWER_SCALES:
            scales = (scales - SCALE_OF_ONE).exp2()
        values *= scales[..., groups]
        return values if piece.factors is None else values * piece.factors[..., None]

    def _codes_per_element(self, part: Projection) -> int:
        return 8 * part.weight.element_size() // self.bits


MXFP4 = GroupedMethod("e2m1", MX_GROUP, POWER_SCALES)
