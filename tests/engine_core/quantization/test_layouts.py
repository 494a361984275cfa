"""Quantized checkpoints, against fp32 transformers on the weights that they stand for."""

import json

import pytest
import torch
from compressed_tensors.entrypoints.convert.converters.autoawq import AutoAWQConverter
from safetensors.torch import load_file, save_file
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from engine_core.config.model import ModelConfig
from engine_core.quantization.base import Projection
from engine_core.quantization.grouped import MXFP4
from engine_core.runner.engine import Engine
from tests.support.quantizers import (
    FORMATS,
    assert_served_like,
    describe,
    load_matrix,
    make_mixed_model,
    make_quantized_model,
    quantize_matrix,
)
from tests.support.rig import EVERYTHING, VARIANTS, Rig, assert_matches_oracle, prompt_of, tokens_of
from tests.support.tiny_models import make_tiny_model
from wire_protocol.errors import StartupError

# Between them, these have every kind of code and of scale, and zero points.
KINDS = ["ct-fp8-blocks", "ct-int8", "ct-int4", "ct-int4-zeros", "ct-mxfp4", "ct-nvfp4"]


def assert_matches(folder, twin, **options):
    rig = Rig(folder, **options)
    sequence = rig.sequence(prompt_of(30), **EVERYTHING)
    [results] = rig.finish([sequence], new_tokens=3, chunks=(11,))
    assert_matches_oracle(twin, sequence, tokens_of(results), tolerance=0.02)


def edit(folder, changes):
    path = folder / "model.safetensors"
    tensors = {name: tensor.clone() for name, tensor in load_file(path).items()}
    save_file(tensors | changes(tensors), path)


@pytest.mark.parametrize("form", FORMATS)
def test_any_share_of_a_matrix_has_the_quantizers_weights(form, tmp_path):
    whole, exact = load_matrix(form, 104, 192, tmp_path)
    for first, end in ((0, 192), (0, 48), (48, 112), (96, 192), (176, 192)):
        part = whole.method.select_inputs(whole.select(slice(20, 90)), slice(first, end))
        found = part.method.dequantize(part.method.quantize(part, slice(None)))
        torch.testing.assert_close(found, exact[20:90, first:end], atol=1e-7, rtol=1e-5)


@pytest.mark.parametrize("form", FORMATS)
def test_a_dense_layer_and_experts_match_transformers(form, tmp_path):
    assert_matches(*make_quantized_model("qwen3_moe", tmp_path, form, mlp_only_layers=[0]))


def test_every_kind_through_a_handoff_between_unequal_shards_and_a_recovery(tmp_path):
    assert_served_like(*make_mixed_model(tmp_path, KINDS), prefill_tp=2, decode_tp=1)


@pytest.mark.parametrize("variant", ["gemma4-dense", "glm4", "granite-moe-shared", "phi3-window"])
def test_fused_and_shared_matrices_of_other_families(variant, tmp_path):
    family, overrides = VARIANTS[variant]
    assert_matches(*make_quantized_model(family, tmp_path, "ct-nvfp4", **overrides))


def test_gpt_oss_in_mxfp4(tmp_path):
    packing = {"quant_method": "mxfp4"}
    folder = make_tiny_model("gpt_oss", tmp_path / "packed", quantization_config=packing)
    assert_matches(folder, make_tiny_model("gpt_oss", tmp_path))


def test_mxfp4_widens_as_in_transformers():
    torch.manual_seed(0)
    blocks = torch.randint(256, (2, 5, 3, 16), dtype=torch.uint8)
    scales = torch.randint(110, 140, (2, 5, 3), dtype=torch.uint8)
    found = MXFP4.dequantize(Projection(blocks.flatten(2), scales=scales))
    assert torch.equal(found.mT, convert_moe_packed_tensors(blocks, scales).float())


def test_the_awq_that_tests_write_is_what_compressed_tensors_reads():
    weight = torch.randn(24, 64)
    ours, theirs = (quantize_matrix(weight, form)[0] for form in ("awq", "ct-int4-zeros"))
    converted = AutoAWQConverter(group_size=32).process({f"m.{key}": x for key, x in ours.items()})
    for key in ("weight_packed", "weight_zero_point"):
        assert torch.equal(converted[f"m.{key}"], theirs[key])


@pytest.mark.parametrize("ignore", [(), ("lm_head", "re:.*self_attn", "model.layers.1.mlp.gate")])
def test_the_head_and_routers_may_be_quantized_and_any_layer_left_alone(ignore, tmp_path):
    folder, twin = make_quantized_model("qwen3_moe", tmp_path, "ct-int4", ignore)
    assert_matches(folder, twin)
    assert_matches(folder, twin, reference=True)


@pytest.mark.parametrize("form", [*KINDS, "awq", "gptq-zeros", "modelopt-nvfp4", "fp8-tensor"])
def test_dummy_weights_have_the_format_and_give_finite_logprobs(form, tmp_path):
    describe(make_tiny_model("llama", tmp_path, intermediate_size=96), form)
    rig = Rig(tmp_path, dummy=True)
    [results] = rig.finish([rig.sequence(prompt_of(5), **EVERYTHING)], new_tokens=1)
    assert all(-20 < token.logprob < 0 for token in tokens_of(results))


@pytest.mark.parametrize("form", ["ct-int4", "ct-nvfp4", "ct-mxfp4", "ct-int8", "awq"])
def test_the_size_in_memory_is_about_that_of_the_file(form, tmp_path):
    ignore = ("lm_head", r"re:.*\.gate$", *["re:.*layers.0.self_attn"] * form.startswith("ct"))
    widths = {"hidden_size": 256, "moe_intermediate_size": 128}
    folder, _ = make_quantized_model("qwen3_moe", tmp_path, form, ignore, **widths)
    size = sum(tensor.nbytes for tensor in load_file(folder / "model.safetensors").values())
    assert ModelConfig.load(folder).weight_bytes == pytest.approx(size, rel=0.02)


def test_the_fingerprint_follows_how_the_same_tensors_are_read(tmp_path):
    folder, _ = make_quantized_model("llama", tmp_path, "gptq-zeros")
    second = FORMATS["gptq-zeros"][2] | {"checkpoint_format": "gptq_v2"}
    configs = [ModelConfig.load(folder, None, x) for x in ({}, {"quantization_config": second})]
    assert len({Engine(folder, config, 2).fingerprint for config in configs}) == 2


MODULE = "model.layers.1.self_attn.k_proj"


@pytest.mark.parametrize(
    ("form", "name", "change", "cause"),
    [
        ("gptq", "g_idx", lambda x: x.flip(0), "g_idx reorders"),
        ("awq", "scales", lambda x: x[:1].clone(), r"scales has the shape \[1, 32\]"),
        ("awq", "scales", lambda x: x * torch.nan, "scales has values"),
        ("fp8-blocks", "weight", lambda x: x.fill_(torch.nan), "weight has values"),
        ("ct-mxfp4", "weight_scale", lambda x: x.fill_(255), "weight_scale has values"),
        ("ct-int8", "weight", lambda x: x.float(), "weight has the unsupported type"),
    ],
)
def test_a_bad_tensor_is_named(form, name, change, cause, tmp_path):
    folder, _ = make_quantized_model("llama", tmp_path, form)
    edit(folder, lambda tensors: {f"{MODULE}.{name}": change(tensors[f"{MODULE}.{name}"])})
    with pytest.raises(StartupError, match=f"{MODULE}.{cause}"):
        Engine(folder, ModelConfig.load(folder), 2)


def test_a_bias_that_the_model_lacks_is_taken_only_if_it_is_zero(tmp_path):
    folder, twin = make_quantized_model("llama", tmp_path, "gptq")
    edit(folder, lambda tensors: {f"{MODULE}.bias": 0 * tensors[f"{MODULE}.scales"][0]})
    assert_matches(folder, twin)
    edit(folder, lambda tensors: {f"{MODULE}.bias": 1 + tensors[f"{MODULE}.bias"]})
    with pytest.raises(StartupError, match=f"{MODULE}.bias is not zero"):
        Engine(folder, ModelConfig.load(folder), 2)


def test_scales_of_kv_are_skipped_but_one_of_inputs_that_changes_the_answer_is_not(tmp_path):
    folder, _ = make_quantized_model("llama", tmp_path, "modelopt-nvfp4")
    edit(folder, lambda _: {f"{MODULE}.{x}_scale": torch.ones(1) for x in ("k", "pre_quant")})
    with pytest.raises(StartupError, match=rf"unused: {MODULE}.pre_quant_scale\.$"):
        Engine(folder, ModelConfig.load(folder), 2)


def test_formats_must_be_alike_in_a_product_and_named_in_the_config(tmp_path):
    folder, _ = make_quantized_model("llama", tmp_path, "ct-int4", ("lm_head", MODULE))
    with pytest.raises(StartupError, match="must be quantized alike"):
        Engine(folder, ModelConfig.load(folder), 2)
    config = json.loads((folder / "config.json").read_text()) | {"quantization_config": None}
    with pytest.raises(StartupError, match="q_proj is quantized, but"):
        Engine(folder, ModelConfig.load(folder, None, config), 2)
