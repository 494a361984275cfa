"""Random weights in transformers' own model, made on the device and the same each time."""

import copy
import math
import zlib
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedModel
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from benchmarks.gpu.models import write_config

# Sharp attention makes the output depend on single keys, even in a long context. A sharp router
# gives little weight to the last expert chosen, which is the one that rounding may swap.
GAINS = {"q_proj": 2.5, "q_norm": 2.5, "gate": 3.0, "router": 3.0, "embed_tokens": 2.0}
MXFP4_BLOCK = 32  # This many values share a scale.
MXFP4_ONE = 127  # the exponent of a scale of 1
MXFP4_SPREAD = 3.9  # This is the spread of random values whose scales are a half, 1 and 2.


@torch.no_grad()
def random_model(config: dict[str, Any], device: str) -> PreTrainedModel:
    """Makes the model in bf16, so that a copy in fp32 has exactly the same weights."""
    with torch.device(device):
        model = AutoModelForCausalLM.from_config(
            AutoConfig.for_model(**copy.deepcopy(config)),
            dtype=torch.bfloat16,
            attn_implementation="eager",
            experts_implementation="eager",
        )
    for name, parameter in model.named_parameters():
        *_, module, kind = name.split(".")
        gain, generator = GAINS.get(module, 1.0), _generator(name, parameter)
        if _is_packed(model, name):
            parameter.copy_(convert_moe_packed_tensors(*_random_mxfp4(name, parameter)))
        elif kind == "sinks":
            parameter.normal_(5.0, 3.0, generator=generator)  # to rival the best keys
        elif kind.endswith("bias"):
            parameter.normal_(0.0, 0.1, generator=generator)
        elif parameter.ndim == 1:
            parameter.normal_(gain, 0.2 * gain, generator=generator)
        else:
            parameter.normal_(0.0, gain / parameter.shape[-1] ** 0.5, generator=generator)
    return model.eval()


def write_checkpoint(config: dict[str, Any], device: str, folder: Path, mxfp4: bool) -> None:
    """transformers writes it, so its tensors have the names that published checkpoints have."""
    model = random_model(config, device)
    tensors = model.state_dict()
    if mxfp4:
        config = config | {"quantization_config": {"quant_method": "mxfp4"}}
        for name in [name for name in tensors if _is_packed(model, name)]:
            packed = _random_mxfp4(name, tensors.pop(name))
            tensors[f"{name}_blocks"], tensors[f"{name}_scales"] = packed
    # Reversing transformers' conversions would only rename the packed tensors.
    model.save_pretrained(folder, state_dict=tensors, save_original_format=not mxfp4)
    write_config(config, folder, toy=False)


def _is_packed(model: nn.Module, name: str) -> bool:
    """gpt-oss's experts are drawn in MXFP4, so that one reference serves both its formats."""
    return model.config.model_type == "gpt_oss" and name.endswith("_proj")


def _random_mxfp4(name: str, weight: Tensor) -> tuple[Tensor, Tensor]:
    """Returns the blocks and scales for a weight of [experts, inputs, outputs]."""
    experts, inputs, outputs = weight.shape
    shape, generator = (experts, outputs, inputs // MXFP4_BLOCK), _generator(name, weight)
    blocks = weight.new_empty(*shape, MXFP4_BLOCK // 2, dtype=torch.uint8)
    middle = MXFP4_ONE - round(math.log2(MXFP4_SPREAD * inputs**0.5))
    scales = blocks.new_empty(shape).random_(middle - 1, middle + 2, generator=generator)
    return blocks.random_(generator=generator), scales


def _generator(name: str, tensor: Tensor) -> torch.Generator:
    return torch.Generator(tensor.device).manual_seed(zlib.crc32(name.encode()))
