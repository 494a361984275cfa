import json

import pytest

from engine_core.config.model import ModelConfig
from tests.support.tiny_models import BASE_CONFIG
from wire_protocol.errors import StartupError

INT4 = {"num_bits": 4, "type": "int", "strategy": "group", "group_size": 32}
GPTQ = {"quant_method": "gptq", "bits": 4}
MODULES = ["self_attn.q_proj", "mlp.gate", "mlp.gate_proj", "mlp.experts.0.up_proj"]


def load(folder, quantization):
    config = BASE_CONFIG | {"model_type": "llama", "quantization_config": quantization}
    (folder / "config.json").write_text(json.dumps(config))
    return ModelConfig.load(folder)


def compressed(form="pack-quantized", groups=None, weights=None, **keys):
    groups = groups or {"a": {"targets": ["Linear"], "weights": INT4 | (weights or {})}}
    return {"quant_method": "compressed-tensors", "format": form, "config_groups": groups, **keys}


@pytest.mark.parametrize(
    ("quantization", "left_alone"),
    [
        ({"quant_method": "fp8", "modules_to_not_convert": ["gate"]}, [1]),
        ({"quant_method": "fp8", "ignored_layers": ["model.layers.1.mlp"]}, [1, 2, 3]),
        ({"quant_method": "fp8", "ignored_layers": ["model.layers.10.mlp"]}, []),
        ({"quant_method": "awq", "modules_to_not_convert": ["model.layers.*.self_attn"]}, [0]),
        ({"quant_method": "mxfp4"}, [0, 1, 2]),
        (GPTQ | {"dynamic": {"-:.*attn.*": {}}}, [0]),
        (GPTQ | {"modules_in_block_to_quantize": [["self_attn.q_proj"]]}, [1, 2, 3]),
        ({"quant_algo": "NVFP4", "ignore": ["*.mlp.gate", "model.layers.1.self_attn*"]}, [0, 1]),
        (compressed(ignore=[r"re:.*mlp\.(gate|up)_proj.*"]), [2]),
        (compressed(ignore=["model.language_model.layers.1.mlp.gate"]), [1]),
    ],
)
def test_each_method_lists_what_it_left_alone_in_its_own_way(quantization, left_alone, tmp_path):
    config = load(tmp_path, quantization)
    formats = [config.format_of(f"model.layers.1.{module}") for module in MODULES]
    assert [index for index, form in enumerate(formats) if form is None] == left_alone


def test_the_older_key_of_compressed_tensors_is_read_too(tmp_path):
    expected = load(tmp_path, compressed())
    older = {"quantization_config": None, "compression_config": compressed()}
    assert ModelConfig.load(tmp_path, None, older) == expected


def test_a_module_has_the_format_of_its_most_specific_target(tmp_path):
    groups = {
        "a": {"targets": ["Linear"], "weights": INT4},
        "b": {"targets": ["re:.*mlp"], "weights": INT4 | {"num_bits": 8}},
        "c": {"targets": ["model.layers.1.mlp.gate"], "weights": INT4 | {"group_size": 64}},
    }
    dynamic = {"+:.*gate$": {"group_size": 64}, ".*mlp": {"bits": 8}}
    for quantization in compressed(groups=groups), GPTQ | {"group_size": 32, "dynamic": dynamic}:
        config = load(tmp_path, quantization)
        formats = [config.format_of(f"model.layers.1.{module}") for module in MODULES[:3]]
        assert [(x.codes, x.group) for x in formats] == [("int4", 32), ("int4", 64), ("int8", 32)]


@pytest.mark.parametrize(
    ("quantization", "cause"),
    [
        ({"quant_method": "bitsandbytes"}, "`quant_method` 'bitsandbytes' is not one of"),
        ({"quant_method": "fp8", "fmt": "e5m2"}, "fmt"),
        ({"quant_method": "fp8", "weight_block_size": [128, 24]}, "weight_block_size"),
        ({"quant_method": "awq", "version": "GEMV"}, "`version`"),
        (GPTQ | {"bits": 3}, "`bits`"),
        (GPTQ | {"desc_act": True}, "`desc_act`"),
        (GPTQ | {"group_size": 0}, "`group_size`"),
        (GPTQ | {"checkpoint_format": "marlin"}, "`checkpoint_format`"),
        ({"quant_algo": "W4A8_AWQ"}, "`quant_algo`"),
        (compressed("marlin-24"), "`format`"),
        (compressed(weights={"num_bits": 3}), "`num_bits`"),
        (compressed(weights={"actorder": "group"}), "`actorder`"),
        (compressed(transform_config={"config_groups": {"u": {}}}), "`transform_config`"),
        (compressed(sparsity_config={"format": "sparse-24-bitmask"}), "`sparsity_config"),
        (compressed(ignore=["re:("]), "pattern"),
    ],
)
def test_what_would_not_be_honoured_is_named(quantization, cause, tmp_path):
    with pytest.raises(StartupError, match=f"`quantization_config`.*{cause}"):
        load(tmp_path, quantization)
