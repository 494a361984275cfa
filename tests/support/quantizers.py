"""Quantizes a tiny model in each format, beside an fp32 model of the same weights for the oracle.

compressed-tensors does all the rounding, and writes its own formats. The rest are its tensors, as
the other quantizers lay them out.
"""

import asyncio
import json
import shutil
import threading
from functools import partial
from types import SimpleNamespace

import torch
from compressed_tensors.compressors.pack_quantized.helpers import pack_to_int32, unpack_from_int32
from compressed_tensors.quantization import QuantizationScheme, preset_name_to_scheme
from compressed_tensors.quantization.lifecycle.forward import fake_quantize
from safetensors.torch import load_file, save_file

from benchmarks import pack
from engine_core.config.model import ModelConfig
from engine_core.loading.weights import Checkpoint
from engine_core.quantization.layouts import load_quantized
from tests.support.cluster import Answer, cluster, make_request, until
from tests.support.rig import assert_matches_oracle, prompt_of
from tests.support.tiny_models import make_tiny_model
from wire_protocol.ranks import Role


def scheme_of(preset, **changes):
    scheme = preset_name_to_scheme(preset, ["Linear"]).model_dump()
    return QuantizationScheme(**scheme | {"weights": scheme["weights"] | changes})


def _fp8_blocks(tensors):
    return {"weight": tensors["weight"], "weight_scale_inv": tensors["weight_scale"].float()}


def _fp8_tensor(tensors, scale="weight_scale", inputs="input_scale"):
    one = tensors["weight_scale"].float().squeeze()
    return {"weight": tensors["weight"], scale: one, inputs: torch.tensor(0.5)}


def _modelopt_nvfp4(tensors):
    return {
        "weight": tensors["weight_packed"],
        "weight_scale": tensors["weight_scale"],
        "weight_scale_2": 1 / tensors["weight_global_scale"].squeeze(),
        "input_scale": torch.tensor(0.5),
    }


def _integers(tensors, bits):
    """Returns codes, zero points and scales, each with outputs innermost."""
    codes = unpack_from_int32(tensors["weight_packed"], bits, tensors["weight_shape"])
    scales = tensors["weight_scale"]
    zeros = torch.zeros(scales.shape, dtype=torch.int8)
    if "weight_zero_point" in tensors:
        zeros = unpack_from_int32(tensors["weight_zero_point"], bits, scales.shape, packed_dim=0)
    return codes.T, zeros.T, scales.T.half()


def _awq(tensors):
    def words(values):
        return pack_to_int32(
            values.unflatten(1, (-1, 8))[..., [0, 2, 4, 6, 1, 3, 5, 7]].flatten(1), 4
        )

    codes, zeros, scales = _integers(tensors, 4)
    return {"qweight": words(codes), "qzeros": words(zeros), "scales": scales}


def _gptq(tensors, bits=4, ones=0x11111111):
    codes, zeros, scales = _integers(tensors, bits)
    return {
        "qweight": pack_to_int32(codes, bits, packed_dim=0),
        "qzeros": pack_to_int32(zeros, bits) - ones,
        "scales": scales,
        "g_idx": torch.arange(len(codes), dtype=torch.int32) // (len(codes) // len(scales)),
    }


# A served answer has no fixed length, so it could reach two experts that tie to within rounding.
EVERY_EXPERT = {"num_experts": 4, "num_experts_per_tok": 4}
_ROUTERS = ["gate", "router"]
_FP8 = {"quant_method": "fp8", "modules_to_not_convert": _ROUTERS}
_GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 32, "dynamic": {r"-:.*\.gate$": {}}}
_EXCLUDED = ["lm_head", "*.gate"]
# Each has a scheme, and unless compressed-tensors writes it, a layout and a config.
FORMATS = {
    "fp8-blocks": (
        scheme_of("FP8_BLOCK", block_structure=[48, 64]),
        _fp8_blocks,
        _FP8 | {"weight_block_size": [48, 64], "activation_scheme": "dynamic", "fmt": "e4m3"},
    ),
    "fp8-tensor": (scheme_of("FP8"), _fp8_tensor, _FP8 | {"activation_scheme": "static"}),
    "fp8-tensor-inv": (
        scheme_of("FP8"),
        partial(_fp8_tensor, scale="weight_scale_inv", inputs="activation_scale"),
        _FP8 | {"weight_block_size": None},
    ),
    "ct-fp8-blocks": (scheme_of("FP8_BLOCK", block_structure=[32, 32]),),
    "ct-fp8-channels": (scheme_of("FP8_DYNAMIC"),),
    "ct-fp8-tensor": (scheme_of("FP8"),),
    "ct-int8": (scheme_of("W8A8"),),
    "ct-int8-packed": (scheme_of("W8A16", strategy="group", group_size=32),),
    "ct-int4": (scheme_of("W4A16", group_size=32),),
    "ct-int4-zeros": (scheme_of("W4A16_ASYM", group_size=32),),
    "ct-mxfp4": (scheme_of("MXFP4A16"),),
    "ct-nvfp4": (scheme_of("NVFP4A16"),),
    "awq": (
        scheme_of("W4A16_ASYM", group_size=32),
        _awq,
        {"quant_method": "awq", "group_size": 32, "modules_to_not_convert": _ROUTERS},
    ),
    "gptq": (scheme_of("W4A16", group_size=32), _gptq, _GPTQ),
    "gptq-zeros": (scheme_of("W4A16_ASYM", group_size=32), _gptq, _GPTQ | {"sym": False}),
    "gptq-v2-int8": (
        scheme_of("W8A16", strategy="channel", group_size=None, symmetric=False),
        partial(_gptq, bits=8, ones=0),
        _GPTQ | {"bits": 8, "group_size": -1, "sym": False, "checkpoint_format": "gptq_v2"},
    ),
    "modelopt-fp8": (
        scheme_of("FP8"),
        _fp8_tensor,
        {"quant_method": "modelopt", "quant_algo": "FP8", "ignore": _EXCLUDED},
    ),
    "modelopt-nvfp4": (
        scheme_of("NVFP4A16"),
        _modelopt_nvfp4,
        {"quantization": {"quant_algo": "NVFP4", "group_size": 16, "exclude_modules": _EXCLUDED}},
    ),
}


def quantize_matrix(weight, form):
    """Returns a module's tensors, and the weights that they stand for."""
    scheme, layout, *_ = *FORMATS[form], dict
    state = pack.observe(weight.bfloat16(), scheme.weights)
    scales, zeros = state["weight_scale"].float(), state["weight_zero_point"]
    exact = fake_quantize(
        state["weight"],
        scales,
        zeros,
        scheme.weights,
        global_scale=state.get("weight_global_scale"),
    )
    tensors = layout(pack.compress(state, scheme))
    return {key: x.contiguous() for key, x in tensors.items()}, exact.contiguous()


def load_matrix(form, outputs, inputs, folder):
    """Returns a random matrix as the server reads it, and the weights that it stands for."""
    torch.manual_seed(0)
    tensors, exact = quantize_matrix(torch.randn(outputs, inputs) / inputs**0.5, form)
    describe(make_tiny_model("llama", folder), form)
    save_file({f"m.{key}": x for key, x in tensors.items()}, path := folder / "matrix.safetensors")
    weight_format = ModelConfig.load(folder).format_of("m")
    return load_quantized(Checkpoint([path]), "m", weight_format, *exact.shape), exact


def make_quantized_model(family, root, form, ignore=pack.LEFT_ALONE, **overrides):
    """Returns the folders of a quantized model and of its twin in fp32."""
    folder, twin = _quantize(family, root, lambda name: form, ignore, overrides)
    describe(folder, form, ignore)
    return folder, twin


def make_mixed_model(root, forms):
    """The same, with each of compressed-tensors' `forms` in a dense layer and in one of experts."""
    overrides = {"num_hidden_layers": 2 * len(forms), "mlp_only_layers": [*range(len(forms))]}
    overrides |= EVERY_EXPERT
    folder, twin = _quantize(
        "qwen3_moe",
        root,
        lambda name: forms[int(name.split(".")[2]) % len(forms)],
        pack.LEFT_ALONE,
        overrides,
    )
    groups = {}
    for index, form in enumerate(forms):
        describe(folder, form)
        config = json.loads((folder / "config.json").read_text())
        own, targets = (
            config["quantization_config"],
            [rf"re:model.layers.({index}|{index + len(forms)})\."],
        )
        groups[form] = own["config_groups"]["group_0"] | {
            "format": own["format"],
            "targets": targets,
        }
    own |= {"format": "mixed-precision", "config_groups": groups}
    (folder / "config.json").write_text(json.dumps(config))
    return folder, twin


def _quantize(family, root, form_of, ignore, overrides):
    # Two shards divide 96 inputs inside a group.
    widths = {"intermediate_size": 96}
    widths |= {"moe_intermediate_size": 32} if family in ("qwen3_moe", "glm4_moe") else {}
    twin = make_tiny_model(family, root / "fp32", **widths | overrides)
    folder = shutil.copytree(twin, root / "quantized")
    packed, plain = {}, {x: y.clone() for x, y in load_file(twin / "model.safetensors").items()}
    for name, tensor in plain.items():
        if pack.is_linear(name, tensor, ignore):
            tensors, plain[name] = quantize_matrix(tensor, form_of(name))
            packed |= {name.removesuffix("weight") + key: x for key, x in tensors.items()}
        else:
            packed[name] = tensor
    save_file(packed, folder / "model.safetensors", {"format": "pt"})
    save_file(plain, twin / "model.safetensors", {"format": "pt"})
    return folder, twin


def describe(folder, form, ignore=pack.LEFT_ALONE):
    scheme, *others = FORMATS[form]
    if not others:
        pack.describe(folder, scheme, ignore)
    elif "quantization" in others[1]:
        (folder / "hf_quant_config.json").write_text(json.dumps(others[1]))
    else:
        config = json.loads((folder / "config.json").read_text())
        (folder / "config.json").write_text(json.dumps(config | {"quantization_config": others[1]}))


def assert_served_like(folder, twin, prefill_tp, decode_tp):
    """Hands a prompt off, and loses the decode rank mid-answer."""
    prompt, stops = prompt_of(40), {role: threading.Event() for role in Role}
    pools = {Role.PREFILL: {"tp_size": prefill_tp}, Role.DECODE: {"tp_size": decode_tp}}

    async def serve():
        async with cluster(folder, pools=pools, stops=stops) as router:
            answer = Answer(router, make_request(prompt, 1900, return_logprob=True))
            await until(lambda: len(answer.ids()) > 4)
            assert answer.route.transferred_tokens == len(prompt)
            stops[Role.DECODE].set()
            await until(lambda: answer.route.attempts > 1)
            before = len(answer.ids())
            await until(lambda: len(answer.ids()) > before + 4)
            answer.handle.cancel()
            return answer.tokens[0]

    tokens = asyncio.run(serve())
    sequence = SimpleNamespace(tokens=prompt + [token.id for token in tokens])
    assert_matches_oracle(twin, sequence, tokens, tolerance=0.02)
