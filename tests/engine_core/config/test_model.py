import json
import re
import subprocess
import sys

import pytest

from engine_core.config.keys import overridden
from engine_core.config.model import ModelConfig
from engine_core.config.rope import Llama3Rope, YarnRope
from engine_core.loading.model_files import fetch_model
from engine_core.ops.rope import Rotations
from tests.support.tiny_models import REAL_MODEL
from wire_protocol.errors import StartupError

LLAMA = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "vocab_size": 128256,
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "max_position_embeddings": 32768,
}
MISTRAL = LLAMA | {"architectures": ["MistralForCausalLM"], "model_type": "mistral"}
QWEN2 = LLAMA | {"architectures": ["Qwen2ForCausalLM"], "model_type": "qwen2"}


@pytest.fixture
def load(tmp_path):
    def load(content, overrides=None):
        (tmp_path / "config.json").write_text(json.dumps(content))
        return ModelConfig.load(tmp_path, overrides=overrides)

    return load


def test_the_real_model():
    folder = fetch_model(REAL_MODEL)
    config = ModelConfig.load(folder)
    assert (config.layers, config.heads, config.kv_heads, config.head_dim) == (30, 9, 3, 64)
    assert (config.max_positions, config.eos_token_ids) == (8192, {2})
    assert config.kv_bytes_per_token == 23040
    file_bytes = (folder / "model.safetensors").stat().st_size
    assert config.weight_bytes == pytest.approx(file_bytes, rel=0.001)


def test_both_spellings_of_rope_mean_the_same(load):
    scaling = {
        "rope_type": "llama3",
        "factor": 8.0,
        "low_freq_factor": 1.0,
        "high_freq_factor": 4.0,
        "original_max_position_embeddings": 8192,
    }
    old = load(LLAMA | {"rope_theta": 500000, "rope_scaling": scaling})
    assert isinstance(old.rope, Llama3Rope)
    assert old == load(LLAMA | {"rope_parameters": scaling | {"rope_theta": 500000.0}})


def test_yarn_lengthens_the_context(load):
    config = load(QWEN2 | {"rope_scaling": {"type": "yarn", "factor": 4.0}})
    assert isinstance(config.rope, YarnRope)
    assert config.max_positions == 4 * 32768


@pytest.mark.parametrize(
    ("content", "windows"),
    [
        (MISTRAL, (4096,) * 32),
        (MISTRAL | {"sliding_window": None}, (None,) * 32),
        (QWEN2 | {"sliding_window": 99, "use_sliding_window": False}, (None,) * 32),
        (QWEN2 | {"sliding_window": 99, "use_sliding_window": True}, (None,) * 28 + (99,) * 4),
    ],
)
def test_windows(load, content, windows):
    assert tuple(spec.window for spec in load(content).cache_specs) == windows


def test_eos_comes_from_both_files(load, tmp_path):
    (tmp_path / "generation_config.json").write_text('{"eos_token_id": [7, 8]}')
    assert load(LLAMA | {"eos_token_id": 0}).eos_token_ids == {0, 7, 8}


@pytest.mark.parametrize(
    "files",
    [
        {"tokenizer_config": {"eos_token": "<e>", "added_tokens_decoder": {2: {"content": "<e>"}}}},
        {
            "special_tokens_map": {"eos_token": {"content": "<e>"}},
            "tokenizer": {"added_tokens": [{"id": 2, "content": "<e>"}]},
        },
        {"tokenizer_config": {"eos_token": "<e>"}, "tokenizer": {"model": {"vocab": {"<e>": 2}}}},
        {
            "tokenizer_config": {"eos_token": "<e>"},
            "tokenizer": {"model": {"vocab": [["a", 0], ["b", -1.5], ["<e>", 0]]}},
        },
    ],
)
def test_the_tokenizers_eos_counts_if_the_model_can_draw_it(load, tmp_path, files):
    for name, content in files.items():
        (tmp_path / f"{name}.json").write_text(json.dumps(content))
    assert load(LLAMA | {"eos_token_id": 0}).eos_token_ids == {0, 2}
    assert load(LLAMA | {"eos_token_id": 0, "vocab_size": 2}).eos_token_ids == {0}


def test_attn_factor_multiplies_yarns_scale(load):
    config = load(QWEN2 | {"rope_scaling": {"type": "yarn", "factor": 4.0, "attn_factor": 0.5}})
    assert Rotations(config).magnitudes[0] == pytest.approx(0.5 * 1.138629)


def test_keys_that_restate_the_family_are_accepted(load):
    plain = LLAMA | {"architectures": ["Qwen3MoeForCausalLM"], "model_type": "qwen3_moe"}
    plain |= {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 64}
    restated = {"qkv_bias": False, "use_qk_norm": True, "shared_expert_intermediate_size": 0}
    assert load(plain | restated) == load(plain)


def test_every_bad_key_is_named_at_once_and_no_other(load):
    bad = {"num_attention_heads": "many", "hidden_act": "gelu", "novel": 1}
    rope = {"type": "yarn", "factor": 2, "mscale": 1, "mscale_all_dim": 1}
    with pytest.raises(StartupError) as refusal:
        load(LLAMA | bad | {"rope_scaling": rope})
    named = set(re.findall(r"(?:honour|Nor) `(.+?)`", str(refusal.value)))
    assert named == {*bad, "rope_scaling.mscale", "rope_scaling.mscale_all_dim"}


@pytest.mark.parametrize("overriding", ["rope_scaling", "rope_parameters"])
@pytest.mark.parametrize("saved", ["rope_scaling", "rope_parameters"])
def test_an_override_replaces_rope_in_either_spelling_and_keeps_theta(load, saved, overriding):
    content = QWEN2 | {saved: {"rope_type": "linear", "factor": 2, "rope_theta": 1e6}}
    rope = load(content, {overriding: {"rope_type": "yarn", "factor": 4}}).rope
    assert rope == YarnRope(rope_theta=1e6, factor=4, original_max_position_embeddings=32768)
    assert load(content, {"rope_theta": 5}).rope.rope_theta == 5


def test_overrides_are_checked_and_null_removes_a_key(load):
    assert load(LLAMA | {"novel": 1}, {"novel": None}) == load(LLAMA)
    with pytest.raises(StartupError, match="novel"):
        load(LLAMA, {"novel": 1})


def test_an_override_updates_a_nested_config():
    content = {"text_config": {"a": 1, "b": 2}, "other": {"a": 1}}
    overrides = {"text_config": {"b": 3}, "other": {"b": 3}}
    assert overridden(content, overrides) == {"text_config": {"a": 1, "b": 3}, "other": {"b": 3}}


def test_keys_that_ask_for_nothing_are_accepted(load):
    extras = {"_name_or_path": "x", "use_mrope": False, "quantization_config": None}
    assert load(QWEN2 | extras) == load(QWEN2)


@pytest.mark.parametrize(
    ("content", "named"),
    [
        (LLAMA | {"architectures": ["Gemma2ForCausalLM"]}, "Gemma2ForCausalLM"),
        (LLAMA | {"architectures": ["LlamaForSequenceClassification"]}, "SequenceClassification"),
        ({"model_type": "gpt2"}, "gpt2"),
        (LLAMA | {"model_type": "granite"}, "model_type"),
        (LLAMA | {"quantization_config": {"bits": 4}}, "quantization_config"),
        (LLAMA | {"hidden_act": "gelu"}, "hidden_act"),
        (LLAMA | {"attn_logit_softcapping": 50.0}, "attn_logit_softcapping"),
        (LLAMA | {"sliding_window": 128}, "sliding_window"),
        (LLAMA | {"rope_interleaved": True}, "rope_interleaved"),
        (LLAMA | {"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        (LLAMA | {"rope_scaling": {"type": "dynamic", "factor": 2.0}}, "dynamic"),
        (LLAMA | {"rope_scaling": {"type": "yarn", "factor": 2.0, "mscale": 0.7}}, "mscale"),
        (LLAMA | {"rope_parameters": {"rope_type": "llama3", "factor": 8.0}}, "low_freq_factor"),
        (LLAMA | {"num_key_value_heads": 5}, "num_key_value_heads"),
        (LLAMA | {"head_dim": 100}, "head_dim"),
        (LLAMA | {"head_dim": 528}, "head_dim"),
        (LLAMA | {"hidden_size": "big"}, "hidden_size"),
        (LLAMA | {"num_hidden_layers": 0}, "num_hidden_layers"),
        (LLAMA | {"use_qk_norm": True}, "use_qk_norm"),
        (QWEN2 | {"qkv_bias": False}, "qkv_bias"),
        (QWEN2 | {"shared_expert_intermediate_size": 64}, "shared_expert_intermediate_size"),
        (MISTRAL | {"attention_bias": True}, "attention_bias"),
        (QWEN2 | {"layer_types": ["linear_attention"] * 32}, "linear_attention"),
        (QWEN2 | {"layer_types": ["full_attention"]}, "layer_types"),
        ([], "JSON object"),
    ],
)
def test_what_we_would_not_honour_is_refused_by_name(load, content, named):
    with pytest.raises(StartupError, match=named):
        load(content)


def test_reading_a_config_imports_nothing_heavy():
    script = (
        "import sys, engine_core.config.model;"
        "print(sorted({'torch', 'numba', 'numpy', 'huggingface_hub'} & set(sys.modules)))"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "[]"
