"""int8 and fp8, to which 16-bit weights are rounded as they load, with a scale for each output."""

import torch
from torch import Tensor

from engine_core.quantization.base import LinearMethod, Projection


class RoundedMethod(LinearMethod):
    def __init__(self, dtype: torch.dtype, largest: float) -> None:
        self.dtype, self.largest = dtype, largest

    def round(
        self, part: Projection, outputs: slice, device: torch.device | None = None
    ) -> tuple[Tensor, Tensor]:
        """An output's scale is `max(abs(weights)) / largest`.

        The maximum is over the whole matrix, so every `--tp-size` rounds a weight the same way.
        """
        whole = part.weight if part.whole is None else part.whole
        scales = whole[outputs].to(device).abs().amax(1).float().clamp_(min=1e-30) / self.largest
        values = part.weight[outputs].to(device) / scales[:, None]
        return (values if self.dtype.is_floating_point else values.round_()).to(self.dtype), scales

    def quantize(
        self, part: Projection, outputs: slice, device: torch.device | None = None
    ) -> Projection:
        values, scales = self.round(part, outputs, device)
        return Projection(values, method=self, scales=scales)

    def dequantize(self, piece: Projection) -> Tensor:
        assert piece.scales is not None
        return piece.weight.float() * piece.scales[:, None]


INT8 = RoundedMethod(torch.int8, 127)
FP8 = RoundedMethod(torch.float8_e4m3fn, torch.finfo(torch.float8_e4m3fn).max)
