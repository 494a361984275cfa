import json
import subprocess
import sys

import pytest

from engine_core.model_config import Llama3Rope, ModelConfig, YarnRope
from engine_core.model_files import fetch_model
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
    def load(content):
        (tmp_path / "config.json").write_text(json.dumps(content))
        return ModelConfig.load(tmp_path)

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
    assert load(content).windows == windows


def test_eos_comes_from_both_files(load, tmp_path):
    (tmp_path / "generation_config.json").write_text('{"eos_token_id": [7, 8]}')
    assert load(LLAMA | {"eos_token_id": 0}).eos_token_ids == {0, 7, 8}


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
        (LLAMA | {"head_dim": 512}, "head_dim"),
        (LLAMA | {"hidden_size": "big"}, "hidden_size"),
        (LLAMA | {"num_hidden_layers": 0}, "num_hidden_layers"),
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
        "import sys, engine_core.model_config;"
        "print(sorted({'torch', 'numba', 'numpy', 'huggingface_hub'} & set(sys.modules)))"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "[]"
