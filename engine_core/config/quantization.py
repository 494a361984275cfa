"""Which matrices a checkpoint has quantized, how, and how large that makes them."""

import functools
import re
from dataclasses import dataclass
from typing import Literal

from engine_core.loading.model_files import DECODER_PREFIXES
from wire_protocol.errors import StartupError

UNQUANTIZED = "16-bit"
BYTES_PER_WEIGHT = {UNQUANTIZED: 2, "int8": 1, "fp8": 1}

Codes = Literal["int4", "int8", "e2m1", "e4m3"]
CODE_BITS = {"int4": 4, "int8": 8, "e2m1": 4, "e4m3": 8}
INPUT_ALIGNMENT = 16  # Groups, rows and a shard's share of a row are multiples of this.
MX_GROUP = 32


@dataclass(frozen=True)
class WeightFormat:
    """How a checkpoint stores one matrix. A weight is `(code - zero point) * scale`."""

    layout: str  # This names the reader of its tensors, in `quantization/layouts.py`.
    codes: Codes
    group: int | None = None  # This many inputs share a scale, or else all do.
    block_outputs: int | None = 1  # The same, of outputs.
    has_zeros: bool = False
    fp8_inputs: bool = False  # The checkpoint was made for inputs that are rounded to e4m3 too.

    @property
    def has_power_scales(self) -> bool:
        """Whether it is a microscaling format, whose scales are bytes that hold an exponent."""
        return self.codes in ("e2m1", "e4m3") and (self.group, self.block_outputs) == (MX_GROUP, 1)

    @property
    def bytes_per_weight(self) -> float:
        """The size in memory, where each output has its own copy of a block's scale."""
        scale = {"e2m1": 1, "e4m3": 1 if self.has_power_scales else 4}.get(self.codes, 2)
        scales = (scale + self.has_zeros) / self.group if self.group else 0
        return CODE_BITS[self.codes] / 8 + scales


STACKED_MXFP4 = WeightFormat("mxfp4", "e2m1", MX_GROUP)  # gpt-oss's experts are in this.


@dataclass(frozen=True)
class CheckpointQuantization:
    """A checkpoint's `quantization_config`. Patterns must match from the start of a name."""

    formats: tuple[tuple[str, WeightFormat], ...]  # The first pattern that matches applies.
    left_alone: str  # This pattern matches the modules that stay in 16 bits.

    def target_format(self, module: str) -> WeightFormat | None:
        """Returns the format that a module has, unless it was left alone."""
        return next((form for pattern, form in self.formats if _matches(pattern, module)), None)

    def format_of(self, module: str) -> WeightFormat | None:
        return None if _matches(self.left_alone, module) else self.target_format(module)


@functools.lru_cache(1 << 14)
def _matches(pattern: str, module: str) -> bool:
    """A config has the names that the checkpoint stores, which may have the decoder's prefix."""
    prefixes = (
        (stored, plain) for stored, plain in DECODER_PREFIXES.items() if module.startswith(plain)
    )
    names = [module, *(stored + module.removeprefix(plain) for stored, plain in prefixes)]
    return any(re.match(pattern, name) for name in names)


def check_quantization(quantization: str | None, on_gpu: bool) -> None:
    device, offered = ("a GPU", "fp8") if on_gpu else ("a CPU", "int8")
    if quantization not in (None, offered):
        raise StartupError(
            f"--quantization {quantization} does not run on {device}. "
            f"Use --quantization {offered}, or another --device."
        )
