"""Quantizes a model with compressed-tensors: `python -m benchmarks.pack MODEL FOLDER`.

Each weight is rounded to the nearest code, with no calibration. That is enough for timing.
"""

import argparse
import shutil
from pathlib import Path
from typing import Any

import torch
from compressed_tensors.compressors import BaseCompressor, ModelCompressor
from compressed_tensors.compressors.format import infer_module_format
from compressed_tensors.quantization import (
    QuantizationArgs,
    QuantizationConfig,
    QuantizationScheme,
    preset_name_to_scheme,
)
from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam
from compressed_tensors.utils.match import match_name
from safetensors.torch import load_file, save_file
from torch import Tensor

from engine_core.loading.model_files import SMALL_FILES, WEIGHTS_FILE, fetch_model, weight_files

LEFT_ALONE = ("lm_head", r"re:.*\.(gate|router|router\.layer|router\.proj)$")


def is_linear(name: str, tensor: Tensor, ignore: tuple[str, ...] = LEFT_ALONE) -> bool:
    module, _, kind = name.rpartition(".")
    is_matrix = kind == "weight" and tensor.ndim == 2 and "embed_tokens" not in module
    return is_matrix and not any(match_name(module, pattern) for pattern in ignore)


def observe(weight: Tensor, args: QuantizationArgs) -> dict[str, Tensor]:
    """Returns a module's state before it is compressed, with scales from each block's range."""
    outputs, inputs = weight.shape
    height, width = args.block_structure or (1, max(args.group_size or 0, 0) or inputs)
    height = outputs if args.strategy == "tensor" else height
    padded = torch.nn.functional.pad(weight.float(), (0, -inputs % width, 0, -outputs % height))
    blocks = padded.unflatten(1, (-1, width)).unflatten(0, (-1, height))
    lowest, highest = blocks.amin((1, 3)), blocks.amax((1, 3))
    state = {"weight": weight.float()}
    if args.strategy == "tensor_group":
        state["weight_global_scale"] = generate_gparam(lowest.min(), highest.max())
    scales, zeros = calculate_qparams(lowest, highest, args, state.get("weight_global_scale"))
    if args.strategy == "tensor":
        scales, zeros = scales.flatten(), zeros.flatten()
    return state | {"weight_scale": scales.to(weight.dtype), "weight_zero_point": zeros}


def compress(state: dict[str, Tensor], scheme: QuantizationScheme) -> dict[str, Tensor]:
    compressor: Any = BaseCompressor.get_value_from_registry(_format(scheme))
    return dict(compressor.compress(state, scheme))


def describe(
    folder: Path, scheme: QuantizationScheme, ignore: tuple[str, ...] = LEFT_ALONE
) -> None:
    """Adds the `quantization_config` to a folder's config.json."""
    config = QuantizationConfig(
        config_groups={"group_0": scheme},
        format=_format(scheme),
        ignore=list(ignore),
        quantization_status="compressed",
    )
    ModelCompressor(config).update_config(str(folder))


def _format(scheme: QuantizationScheme) -> str:
    return str(infer_module_format(torch.nn.Linear, scheme).value)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("folder", type=Path)
    parser.add_argument("--scheme", default="W4A16", help="a preset of compressed-tensors")
    args = parser.parse_args()
    source, scheme = fetch_model(args.model), preset_name_to_scheme(args.scheme, ["Linear"])
    tensors = {}
    for path in weight_files(source):
        for name, tensor in load_file(path).items():
            if is_linear(name, tensor):
                packed = compress(observe(tensor, scheme.weights), scheme)
                tensors |= {name.removesuffix("weight") + key: x for key, x in packed.items()}
            else:
                tensors[name] = tensor
    args.folder.mkdir(parents=True, exist_ok=True)
    for name in ("config.json", *SMALL_FILES):
        if (source / name).exists():
            (args.folder / name).parent.mkdir(exist_ok=True)
            shutil.copyfile(source / name, args.folder / name)
    save_file(tensors, args.folder / WEIGHTS_FILE, {"format": "pt"})
    describe(args.folder, scheme)


if __name__ == "__main__":
    main()
