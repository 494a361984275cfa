"""Reads the `quantization_config` of each `quant_method`.

Keys about rounding activations or the KV cache are accepted, as more bits for those do no harm. Any
other unknown key describes calibration, or else brings tensors that go unused and are refused.
"""

import fnmatch
import re
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Struct

from engine_core.config.keys import ConfigKeys, Count
from engine_core.config.quantization import (
    INPUT_ALIGNMENT,
    STACKED_MXFP4,
    CheckpointQuantization,
    Codes,
    WeightFormat,
)
from engine_core.loading.model_files import MODELOPT_CONFIG, read_json

EVERY_MODULE = ""
NVFP4_GROUP = 16
_NO_MODULE = "(?!)"
_INTEGERS: dict[int, Codes] = {4: "int4", 8: "int8"}

Group = Annotated[int, msgspec.Meta(gt=0, multiple_of=INPUT_ALIGNMENT)]


def read_quantization(keys: ConfigKeys, folder: Path) -> CheckpointQuantization | None:
    key, content = "quantization_config", keys.take("quantization_config", dict | None)
    if older := keys.take("compression_config", dict | None):  # compressed-tensors once wrote this.
        key, content = (key, content) if content else ("compression_config", older)
    if not content and (folder / MODELOPT_CONFIG).exists():
        key, content = MODELOPT_CONFIG, read_json(folder / MODELOPT_CONFIG)
    if not content:
        return None
    by_modelopt = "quantization" in content or "quant_algo" in content
    method = str(content.get("quant_method", "modelopt" if by_modelopt else None)).lower()
    try:
        if method not in _METHODS:
            raise ValueError(f"its `quant_method` {method!r} is not one of {list(_METHODS)}")
        quantization = _METHODS[method](content)
        for pattern in (quantization.left_alone, *(pattern for pattern, _ in quantization.formats)):
            re.compile(pattern)
        return quantization
    except ValueError as error:  # So are msgspec's errors.
        keys.refuse(key, str(error))
    except re.error as error:
        keys.refuse(key, f"one of its patterns for modules is bad: {error.msg}")
    return None


def _require(key: str, value: Any, supported: Iterable[Any]) -> None:
    if value not in supported:
        raise ValueError(f"its `{key}` is {value!r}, which is not one of {list(supported)}")


def _group(size: int | None) -> int | None:
    if size is None or size == -1:
        return None
    if size < 1 or size % INPUT_ALIGNMENT:
        raise ValueError(f"its `group_size` {size} is not a multiple of {INPUT_ALIGNMENT}")
    return size


def _any_of(patterns: Iterable[str]) -> str:
    return "|".join(f"(?:{pattern})" for pattern in patterns) or _NO_MODULE


def _with_parts(names: list[str] | None) -> list[str]:
    """Returns patterns for the modules that have one of these among their dotted parts."""
    escaped = (re.escape(name).replace(r"\*", ".*") for name in names or ())
    return [rf"(?:.*\.)?{name}(?:\.|$)" for name in escaped]


def _one_format(form: WeightFormat, left_alone: list[str]) -> CheckpointQuantization:
    return CheckpointQuantization(((EVERY_MODULE, form),), _any_of(left_alone))


class _Fp8(Struct):
    fmt: Literal["e4m3", "float8_e4m3fn"] = "e4m3"
    weight_block_size: tuple[Count, Group] | None = None
    modules_to_not_convert: list[str] | None = None
    ignored_layers: list[str] | None = None


def _fp8(content: dict[str, Any]) -> CheckpointQuantization:
    config = msgspec.convert(content, _Fp8)
    outputs, group = config.weight_block_size or (None, None)
    names = [*(config.modules_to_not_convert or ()), *(config.ignored_layers or ()), "lm_head"]
    form = WeightFormat("fp8", "e4m3", group, outputs, fp8_inputs=True)
    return _one_format(form, _with_parts(names))


class _Mxfp4(Struct):
    modules_to_not_convert: list[str] | None = None


def _mxfp4(content: dict[str, Any]) -> CheckpointQuantization:
    names = msgspec.convert(content, _Mxfp4).modules_to_not_convert
    experts = r".*\.experts\.", STACKED_MXFP4
    return CheckpointQuantization((experts,), _any_of(_with_parts(names)))


class _Awq(Struct):
    bits: int = 4
    group_size: int = 128
    zero_point: bool = True
    version: str = "gemm"
    format: str = "gemm"
    modules_to_not_convert: list[str] | None = None


def _awq(content: dict[str, Any]) -> CheckpointQuantization:
    config = msgspec.convert(content, _Awq)
    _require("bits", config.bits, [4])
    _require("version", config.version.lower(), ["gemm"])
    _require("format", config.format.lower(), ["gemm"])
    group = _group(config.group_size)
    names = [*(config.modules_to_not_convert or ()), "lm_head"]
    form = WeightFormat("awq", "int4", group, has_zeros=config.zero_point)
    return _one_format(form, _with_parts(names))


class _Gptq(Struct):
    bits: int
    group_size: int = 128
    sym: bool = True
    desc_act: bool = False
    static_groups: bool = False
    checkpoint_format: str | None = None
    format: str = "gptq"
    pack_dtype: Literal["int32"] = "int32"
    lm_head: bool = False
    rotation: None = None
    dynamic: dict[str, dict[str, Any]] | None = None
    modules_in_block_to_quantize: list[list[str]] | None = None


def _gptq(content: dict[str, Any]) -> CheckpointQuantization:
    config = msgspec.convert(content, _Gptq)
    formats, left_alone = [], [] if config.lm_head else ["lm_head"]
    for pattern, changes in (config.dynamic or {}).items():
        if pattern.startswith("-:"):
            left_alone.append(pattern.removeprefix("-:"))
        else:
            changed = msgspec.convert(content | changes, _Gptq)
            formats.append((pattern.removeprefix("+:"), _gptq_format(changed)))
    if blocks := config.modules_in_block_to_quantize:
        listed = _any_of(_with_parts([name for block in blocks for name in block]))
        left_alone.append(f"(?!{listed}|lm_head)")
    formats.append((EVERY_MODULE, _gptq_format(config)))
    return CheckpointQuantization(tuple(formats), _any_of(left_alone))


def _gptq_format(config: _Gptq) -> WeightFormat:
    layout, group = config.checkpoint_format or config.format, _group(config.group_size)
    _require("bits", config.bits, _INTEGERS)
    _require("checkpoint_format", layout, ["gptq", "gptq_v2"])
    if group and not config.static_groups:  # A group's inputs would be scattered over the row.
        _require("desc_act", config.desc_act, [False])
    return WeightFormat(layout, _INTEGERS[config.bits], group, has_zeros=not config.sym)


class _ModelOpt(Struct):
    quant_algo: str
    exclude_modules: list[str] = []
    ignore: list[str] = []


_MODELOPT_FORMATS = {
    "FP8": WeightFormat("fp8", "e4m3", block_outputs=None, fp8_inputs=True),
    "FP8_PER_CHANNEL_PER_TOKEN": WeightFormat("fp8", "e4m3", fp8_inputs=True),
    "FP8_PB_WO": WeightFormat("fp8", "e4m3", 128, 128),
    "NVFP4": WeightFormat("modelopt-nvfp4", "e2m1", NVFP4_GROUP),
    "W4A16_NVFP4": WeightFormat("modelopt-nvfp4", "e2m1", NVFP4_GROUP),
}


def _modelopt(content: dict[str, Any]) -> CheckpointQuantization:
    config = msgspec.convert(content.get("quantization", content), _ModelOpt)
    _require("quant_algo", config.quant_algo.upper(), _MODELOPT_FORMATS)
    globs = [*config.exclude_modules, *config.ignore]
    left_alone = [fnmatch.translate(glob) for name in globs for glob in (name, f"{name}.*")]
    return _one_format(_MODELOPT_FORMATS[config.quant_algo.upper()], left_alone)


class _Weights(Struct):
    num_bits: int = 8
    type: str = "int"
    symmetric: bool = True
    strategy: str | None = None
    group_size: int | None = None
    block_structure: tuple[Count, Group] | None = None
    actorder: str | bool | None = None


class _ConfigGroup(Struct):
    targets: list[str]
    weights: _Weights | None = None
    input_activations: dict[str, Any] | None = None
    format: str | None = None


class _CompressedTensors(Struct):
    config_groups: dict[str, _ConfigGroup] = {}
    format: str = "dense"
    ignore: list[str] | None = None
    sparsity_config: dict[str, Any] | None = None
    transform_config: dict[str, Any] | None = None


# These are the codes that each `format` may hold.
_COMPRESSED_FORMATS: dict[str, tuple[Codes, ...]] = {
    "float-quantized": ("e4m3",),
    "int-quantized": ("int8",),
    "naive-quantized": ("int8", "e4m3"),
    "pack-quantized": ("int4", "int8"),
    "mxfp4-pack-quantized": ("e2m1",),
    "nvfp4-pack-quantized": ("e2m1",),
}
_TYPES = {"int4": "int4", "int8": "int8", "e2m1": "float4", "e4m3": "float8"}


def _compressed_tensors(content: dict[str, Any]) -> CheckpointQuantization:
    config = msgspec.convert(content, _CompressedTensors)
    _require(
        "sparsity_config.format", (config.sparsity_config or {}).get("format", "dense"), ["dense"]
    )
    if config.transform_config:
        raise ValueError("its `transform_config` rotates the weights, which is not supported")
    targets = [
        (target, _compressed_format(group, group.format or config.format))
        for group in config.config_groups.values()
        if group.weights
        for target in group.targets
    ]
    # A module's own name comes before a pattern, and a pattern before a class.
    targets.sort(key=lambda pair: (pair[0] == "Linear", pair[0].startswith("re:"), pair[0]))
    formats = tuple((_target_pattern(target), form) for target, form in targets)
    return CheckpointQuantization(formats, _any_of(map(_target_pattern, config.ignore or ())))


def _target_pattern(target: str) -> str:
    if target.startswith("re:"):
        return target.removeprefix("re:")
    return EVERY_MODULE if target == "Linear" else f"{re.escape(target)}$"


def _compressed_format(scheme: _ConfigGroup, name: str) -> WeightFormat:
    weights = scheme.weights
    assert weights
    _require("format", name, _COMPRESSED_FORMATS)
    kinds = {_TYPES[codes]: codes for codes in _COMPRESSED_FORMATS[name]}
    _require("type` with `num_bits", kind := f"{weights.type}{weights.num_bits}", kinds)
    _require("actorder", weights.actorder, [None, False, "weight", "static"])
    if weights.type != "int":
        _require("symmetric", weights.symmetric, [True])
    group = _group(weights.group_size)
    shapes = {
        "tensor": (None, None),
        "channel": (1, None),
        "group": (1, group),
        "tensor_group": (1, group),
        "block": weights.block_structure or (None, None),
    }
    _require("strategy", weights.strategy, shapes)
    outputs, group = shapes[str(weights.strategy)]
    fp8_inputs = kinds[kind] == "e4m3" and bool(scheme.input_activations)
    return WeightFormat(name, kinds[kind], group, outputs, not weights.symmetric, fp8_inputs)


_METHODS: dict[str, Callable[[dict[str, Any]], CheckpointQuantization]] = {
    "awq": _awq,
    "compressed-tensors": _compressed_tensors,
    "fp8": _fp8,
    "gptq": _gptq,
    "modelopt": _modelopt,
    "mxfp4": _mxfp4,
}
