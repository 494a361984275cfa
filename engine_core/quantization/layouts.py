"""Reads each quantizer's tensors as a `GroupedMethod`'s. Large ones stay views of their files."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from engine_core.config.quantization import CODE_BITS, INPUT_ALIGNMENT, MX_GROUP, WeightFormat
from engine_core.loading.weights import FLOAT_TYPES, Checkpoint
from engine_core.quantization.base import Projection
from engine_core.quantization.grouped import (
    MXFP4,
    POWER_SCALES,
    SCALE_OF_ONE,
    WHOLE_ROW,
    GroupedMethod,
)
from wire_protocol.errors import StartupError

E4M3 = torch.float8_e4m3fn
AWQ_ORDER = (0, 4, 1, 5, 2, 6, 3, 7)  # These nibbles of a word hold its eight outputs.
# Each is the root mean square of random codes.
_CODE_RMS = {"int4": 4.6, "int8": 74.0, "e2m1": 2.9, "e4m3": 0.6}


def is_quantized(checkpoint: Checkpoint, module: str) -> bool:
    return any(
        f"{module}.{x}" in checkpoint for x in ("weight_scale", "weight_scale_inv", "scales")
    )


def load_quantized(
    checkpoint: Checkpoint, module: str, form: WeightFormat, outputs: int, inputs: int
) -> Projection:
    if inputs % INPUT_ALIGNMENT:
        raise StartupError(
            f"{module} is quantized, so its {inputs} inputs must divide by {INPUT_ALIGNMENT}."
        )
    return _LAYOUTS[form.layout](_Module(checkpoint, module, form, outputs, inputs))


def load_stacked_mxfp4(
    checkpoint: Checkpoint, name: str, experts: int, outputs: int, inputs: int
) -> Projection:
    """Reads every expert's matrix as gpt-oss stores them. The result has experts outermost."""
    shape = experts, outputs, inputs // MX_GROUP
    blocks = checkpoint.take_packed(f"{name}_blocks", (*shape, MX_GROUP // 2), (torch.uint8,))
    dummy = _power_scale(_dummy_scale("e2m1", inputs))
    scales = checkpoint.take_packed(f"{name}_scales", shape, (POWER_SCALES,), dummy)
    return Projection(blocks.flatten(2), method=MXFP4, scales=scales)


def _dummy_scale(codes: str, inputs: int) -> float:
    """With this scale, random codes give outputs that are as large as the inputs."""
    return 1 / (_CODE_RMS[codes] * math.sqrt(inputs))


def _power_scale(scale: float) -> int:
    return SCALE_OF_ONE + round(math.log2(scale))


@dataclass
class _Module:
    checkpoint: Checkpoint
    name: str
    form: WeightFormat
    outputs: int
    inputs: int

    @property
    def bits(self) -> int:
        return CODE_BITS[self.form.codes]

    @property
    def groups(self) -> int:
        return -(-self.inputs // (self.form.group or self.inputs))

    @property
    def dummy_scale(self) -> float:
        return _dummy_scale(self.form.codes, self.inputs)

    def words(self, codes: int) -> int:
        return -(-codes * self.bits // 32)

    def has(self, tensor: str) -> bool:
        return f"{self.name}.{tensor}" in self.checkpoint

    def take(
        self, tensor: str, shape: tuple[int, ...], *dtypes: torch.dtype, dummy: float | None = None
    ) -> Tensor:
        return self.checkpoint.take_packed(f"{self.name}.{tensor}", shape, dtypes, dummy)

    def by_block(self, tensor: str, *dtypes: torch.dtype, dummy: float) -> Tensor:
        """Reads a value for each block of weights, and returns them as [outputs, groups]."""
        height = self.form.block_outputs or self.outputs
        values = self.take(tensor, (-(-self.outputs // height), self.groups), *dtypes, dummy=dummy)
        if values.dtype == torch.float8_e8m0fnu:
            values = values.view(POWER_SCALES)
        return values if height == 1 else values.repeat_interleave(height, 0)[: self.outputs]

    def scales(self, tensor: str = "weight_scale") -> Tensor:
        powers = POWER_SCALES, torch.float8_e8m0fnu
        if self.form.has_power_scales:
            return self.by_block(
                tensor, *powers, *FLOAT_TYPES, dummy=_power_scale(self.dummy_scale)
            )
        return self.by_block(tensor, *FLOAT_TYPES, *powers, dummy=self.dummy_scale)

    def zeros(self, words: Tensor, order: tuple[int, ...] | None = None) -> Tensor:
        """Unpacks zero points that are stored as [groups, words of outputs]."""
        places = torch.tensor(
            order or range(32 // self.bits), dtype=torch.int32, device=words.device
        )
        stored = words[..., None] >> self.bits * places & (1 << self.bits) - 1
        return (stored - (1 << self.bits - 1)).to(torch.int8).flatten(1)[:, : self.outputs].T

    def projection(
        self,
        codes: Tensor,
        scales: Tensor,
        zeros: Tensor | None = None,
        factor: Tensor | None = None,
    ) -> Projection:
        form = self.form
        fp8_inputs = form.fp8_inputs and scales.is_floating_point()
        group = form.group or WHOLE_ROW
        method = GroupedMethod(form.codes, group, scales.dtype, form.has_zeros, fp8_inputs)
        factors = None if factor is None else factor.float().expand(self.outputs)
        return Projection(codes, method=method, scales=scales, zeros=zeros, factors=factors)


def _bytes(module: _Module) -> Projection:
    """Reads one code in each byte. Despite its name, `weight_scale_inv` multiplies them."""
    dtype = E4M3 if module.form.codes == "e4m3" else torch.int8
    codes = module.take("weight", (module.outputs, module.inputs), dtype)
    scales = module.scales("weight_scale_inv" if module.has("weight_scale_inv") else "weight_scale")
    zeros = None
    if module.form.has_zeros:
        zeros = module.by_block("weight_zero_point", torch.int8, dummy=0)
    return module.projection(codes, scales, zeros)


def _packed_integers(module: _Module) -> Projection:
    codes = module.take("weight_packed", (module.outputs, module.words(module.inputs)), torch.int32)
    zeros = None
    if module.form.has_zeros and module.form.block_outputs != 1:
        zeros = module.by_block("weight_zero_point", torch.int8, dummy=0)
    elif module.form.has_zeros:
        shape = module.words(module.outputs), module.groups
        zeros = module.zeros(module.take("weight_zero_point", shape, torch.int32).T)
    return module.projection(codes, module.scales(), zeros)


def _e2m1(module: _Module, tensor: str = "weight_packed") -> Tensor:
    return module.take(tensor, (module.outputs, module.inputs // 2), torch.uint8)


def _mxfp4(module: _Module) -> Projection:
    return module.projection(_e2m1(module), module.scales())


def _nvfp4(module: _Module) -> Projection:
    divisor = module.take("weight_global_scale", (1,), *FLOAT_TYPES, dummy=1 / module.dummy_scale)
    scales = module.by_block("weight_scale", E4M3, dummy=1)
    return module.projection(_e2m1(module), scales, factor=1 / divisor.float())


def _modelopt_nvfp4(module: _Module) -> Projection:
    factor = module.take("weight_scale_2", (1,), *FLOAT_TYPES, dummy=module.dummy_scale)
    scales = module.by_block("weight_scale", E4M3, dummy=1)
    return module.projection(_e2m1(module, "weight"), scales, factor=factor)


def _scales_by_input(module: _Module) -> Tensor:
    shape = module.groups, module.outputs
    return module.take("scales", shape, *FLOAT_TYPES, dummy=module.dummy_scale).T


def _zero_words(module: _Module) -> Tensor:
    return module.take("qzeros", (module.groups, module.words(module.outputs)), torch.int32)


def _awq(module: _Module) -> Projection:
    """A word holds eight outputs of one input, so each square of 8 by 8 nibbles is transposed."""
    words = module.take("qweight", (module.inputs, module.words(module.outputs)), torch.int32)
    rows = [row.clone() for row in words.view(-1, 8, words.shape[1]).unbind(1)]
    for distance, mask in ((4, 0x0000FFFF), (2, 0x00FF00FF), (1, 0x0F0F0F0F)):
        for low in (row for row in range(8) if not row & distance):
            swapped = (rows[low] >> 4 * distance).bitwise_xor_(rows[low + distance])
            rows[low + distance] ^= swapped.bitwise_and_(mask)
            rows[low] ^= swapped.bitwise_left_shift_(4 * distance)
    codes = torch.stack([rows[place] for place in AWQ_ORDER], 2).flatten(1).T[: module.outputs]
    zeros = module.zeros(_zero_words(module), AWQ_ORDER) if module.form.has_zeros else None
    return module.projection(codes, _scales_by_input(module), zeros)


def _gptq(module: _Module) -> Projection:
    codes = module.take("qweight", (module.words(module.inputs), module.outputs), torch.int32).T
    if module.has("g_idx"):
        groups = module.take("g_idx", (module.inputs,), torch.int32, torch.int64)
        if (groups != torch.arange(module.inputs) // (module.form.group or WHOLE_ROW)).any():
            raise StartupError(
                f"{module.name}.g_idx reorders the inputs, as `desc_act` does. "
                "Use a checkpoint that was quantized without it."
            )
    zeros = None
    if module.form.has_zeros:
        # The first version of the format takes one from each zero point, by one subtraction a word.
        ones = 0 if module.form.layout == "gptq_v2" else 0xFFFFFFFF // ((1 << module.bits) - 1)
        zeros = module.zeros(_zero_words(module) + ones)
    elif module.has("qzeros"):
        _zero_words(module)  # They are all the middle of the range.
    return module.projection(codes, _scales_by_input(module), zeros)


_LAYOUTS: dict[str, Callable[[_Module], Projection]] = {
    "awq": _awq,
    "float-quantized": _bytes,
    "fp8": _bytes,
    "gptq": _gptq,
    "gptq_v2": _gptq,
    "int-quantized": _bytes,
    "modelopt-nvfp4": _modelopt_nvfp4,
    "mxfp4": _mxfp4,
    "mxfp4-pack-quantized": _mxfp4,
    "naive-quantized": _bytes,
    "nvfp4-pack-quantized": _nvfp4,
    "pack-quantized": _packed_integers,
}
