"""A published model of each family, cut to a few layers but with its real widths."""

import json
from pathlib import Path
from typing import Any

from benchmarks.gpu.models import LLAMA_8B, MODELS, write_config

LAYERS = 2
WINDOW, TOY_WINDOW = 1000, 12  # neither is whole pages, and even short streams outgrow them

_MISTRAL_7B = LLAMA_8B | {
    "architectures": ["MistralForCausalLM"],
    "model_type": "mistral",
    "vocab_size": 32000,
    "rope_theta": 10000.0,
    "sliding_window": WINDOW,
}
_MIXTRAL_8X7B = _MISTRAL_7B | {
    "architectures": ["MixtralForCausalLM"],
    "model_type": "mixtral",
    "num_hidden_layers": 1,  # which is already 3 GB
    "num_local_experts": 8,
    "num_experts_per_tok": 2,
    "rope_theta": 1e6,
    "sliding_window": None,
}
_QWEN2_7B = LLAMA_8B | {
    "architectures": ["Qwen2ForCausalLM"],
    "model_type": "qwen2",
    "vocab_size": 152064,
    "hidden_size": 3584,
    "intermediate_size": 18944,
    "num_attention_heads": 28,
    "num_key_value_heads": 4,
    "rope_theta": 1e6,
    "rms_norm_eps": 1e-6,
}
_QWEN3_4B = _QWEN2_7B | {
    "architectures": ["Qwen3ForCausalLM"],
    "model_type": "qwen3",
    "vocab_size": 151936,
    "hidden_size": 2560,
    "intermediate_size": 9728,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "head_dim": 128,
}
_GLM_4_5_AIR = LLAMA_8B | {
    "architectures": ["Glm4MoeForCausalLM"],
    "model_type": "glm4_moe",
    "vocab_size": 151552,
    "intermediate_size": 10944,
    "num_attention_heads": 96,
    "head_dim": 128,
    "attention_bias": True,
    "first_k_dense_replace": 1,
    "moe_intermediate_size": 1408,
    "n_routed_experts": 32,  # a quarter of its own
    "num_experts_per_tok": 8,
    "rope_theta": 1e6,
}
_GEMMA_4_26B = {
    "architectures": ["Gemma4ForCausalLM"],
    "model_type": "gemma4_text",
    "vocab_size": 262144,
    "hidden_size": 2816,
    "intermediate_size": 2112,
    "num_hidden_layers": LAYERS,
    "num_attention_heads": 16,
    "num_key_value_heads": 8,
    "head_dim": 256,
    "global_head_dim": 512,
    "num_global_key_value_heads": 2,
    "attention_k_eq_v": True,
    "max_position_embeddings": 262144,
    "sliding_window": WINDOW,
    "hidden_size_per_layer_input": 0,
    "enable_moe_block": True,
    "num_experts": 128,
    "top_k_experts": 8,
    "moe_intermediate_size": 704,
}
_OTHERS = _MISTRAL_7B, _MIXTRAL_8X7B, _QWEN2_7B, _QWEN3_4B, _GLM_4_5_AIR, _GEMMA_4_26B
FAMILIES: dict[str, dict[str, Any]] = {
    config["model_type"]: config for config in (*MODELS.values(), *_OTHERS)
}


def weight_formats(family: str) -> tuple[str, ...]:
    return "bf16", "mxfp4" if family == "gpt_oss" else "fp8"


def shortened(family: str, folder: Path, toy: bool) -> dict[str, Any]:
    """Returns a family's short config. Its head is tied, which halves the largest tensors."""
    config = json.loads((write_config(FAMILIES[family], folder, toy) / "config.json").read_text())
    layers = min(config["num_hidden_layers"], LAYERS)
    config |= {"num_hidden_layers": layers, "tie_word_embeddings": True}
    config.pop("quantization_config", None)
    if "layer_types" in config:
        config["layer_types"] = config["layer_types"][:layers]
    if toy and config.get("sliding_window"):
        config["sliding_window"] = TOY_WINDOW
    return config
