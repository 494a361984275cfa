"""Tiny random models that the whole server can serve. Making one does not import transformers."""

import json
from pathlib import Path

from safetensors.torch import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from engine_core.config.registry import FAMILIES
from tests.support.random_weights import random_weights

REAL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"

SPECIAL_TOKENS = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
EOS_TOKEN_ID = 2
VOCAB_SIZE = len(SPECIAL_TOKENS) + 256  # then one token for each byte
CHAT_TEMPLATE = (
    "{% for message in messages %}"
    "{{ '<|im_start|>' + message.role + '\\n' + message.content + '<|im_end|>\\n' }}"
    "{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"
)

BASE_CONFIG = {
    "vocab_size": VOCAB_SIZE,
    "hidden_size": 64,
    "intermediate_size": 112,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 2048,
    "rms_norm_eps": 1e-5,
    "rope_theta": 10000.0,
    "hidden_act": "silu",
    "tie_word_embeddings": False,
    "bos_token_id": 1,
    "eos_token_id": EOS_TOKEN_ID,
    "dtype": "bfloat16",
}
_GRANITE = {
    "attention_multiplier": 0.2,
    "embedding_multiplier": 3,
    "logits_scaling": 1.5,
    "residual_multiplier": 0.6,
    "rms_norm_eps": 0.05,  # large enough to matter
}
_EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2}
_GEMMA4 = {
    "attention_k_eq_v": True,
    "final_logit_softcapping": 6.0,
    "global_head_dim": 32,
    "head_dim": 16,
    "hidden_act": "gelu_pytorch_tanh",
    "layer_types": ["sliding_attention", "full_attention"],
    "num_global_key_value_heads": 1,
    "rope_parameters": {
        "full_attention": {
            "rope_type": "proportional",
            "partial_rotary_factor": 0.25,
            "rope_theta": 50.0,
        },
        "sliding_attention": {"rope_type": "default", "rope_theta": 300.0},
    },
    "sliding_window": 12,
}
FAMILY_CONFIG = {
    "gemma3_text": {
        "head_dim": 32,
        "hidden_act": "gelu_pytorch_tanh",
        "query_pre_attn_scalar": 20,
        "rope_local_base_freq": 100.0,
        "rope_scaling": {"rope_type": "linear", "factor": 8.0},
        "sliding_window": 12,
        "sliding_window_pattern": 2,
    },
    "gemma4_text": {
        **_GEMMA4,
        "enable_moe_block": True,
        "hidden_size_per_layer_input": 0,
        "moe_intermediate_size": 40,
        "num_experts": 5,
        "top_k_experts": 3,
    },
    "gemma4_unified_text": _GEMMA4,
    "glm4_moe": {
        "attention_bias": True,
        "first_k_dense_replace": 1,
        "head_dim": 32,
        "moe_intermediate_size": 40,
        "n_routed_experts": 5,
        "n_shared_experts": 2,
        "num_experts_per_tok": 2,
        "routed_scaling_factor": 1.7,
        "use_qk_norm": True,
    },
    "gpt_oss": {
        "attention_bias": True,
        "head_dim": 16,
        "intermediate_size": 96,
        "num_experts_per_tok": 2,
        "num_local_experts": 4,
        "sliding_window": 12,
        "swiglu_limit": 1.5,
    },
    "granite": _GRANITE,
    "granitemoe": _GRANITE | _EXPERTS,
    "granitemoehybrid": {
        **_GRANITE,
        "layer_types": ["attention"] * 2,
        "mamba_n_heads": 4,
        "num_experts_per_tok": 0,
        "num_local_experts": 0,
        "position_embedding_type": "rope",
        "shared_intermediate_size": 80,
    },
    "granitemoeshared": _GRANITE | _EXPERTS | {"shared_intermediate_size": 80},
    "minimax_m2": _EXPERTS | {"head_dim": 32, "rotary_dim": 8},
    "ministral3": {
        "head_dim": 16,
        "rope_parameters": {
            "rope_type": "yarn",
            "factor": 16.0,
            "llama_4_scaling_beta": 0.2,
            "mscale": 1.0,
            "mscale_all_dim": 0.8,
            "original_max_position_embeddings": 16,
        },
    },
    "mistral": {"sliding_window": 40},
    "mixtral": _EXPERTS,
    "phi3": {"pad_token_id": 0, "partial_rotary_factor": 0.75, "sliding_window": 17},
    "qwen3": {"head_dim": 32},
    "qwen3_moe": {"num_experts": 5, "num_experts_per_tok": 3, "moe_intermediate_size": 40},
    "smollm3": {"no_rope_layer_interval": 2, "pad_token_id": 0},
}


def make_tiny_model(family: str, folder: Path, *, seed=0, shards=1, **overrides) -> Path:
    """Writes a model of one of `FAMILIES`. `overrides` are keys of config.json."""
    config = {"architectures": [FAMILIES[family].architecture], "model_type": family}
    config |= BASE_CONFIG | FAMILY_CONFIG.get(family, {}) | overrides
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    _write_weights(folder, random_weights(config, seed), shards)
    _write_tokenizer(folder)
    return folder


def _write_weights(folder, weights, shards):
    if shards == 1:
        save_file(weights, folder / "model.safetensors", {"format": "pt"})
        return
    weight_map = {}
    for shard in range(shards):
        file = f"model-{shard + 1:05}-of-{shards:05}.safetensors"
        names = list(weights)[shard::shards]
        save_file({name: weights[name] for name in names}, folder / file, {"format": "pt"})
        weight_map |= dict.fromkeys(names, file)
    index = {"metadata": {}, "weight_map": weight_map}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))


def _write_tokenizer(folder):
    pieces = SPECIAL_TOKENS + sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({piece: i for i, piece in enumerate(pieces)}, merges=[]))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(SPECIAL_TOKENS)
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "bos_token": SPECIAL_TOKENS[1],
        "eos_token": SPECIAL_TOKENS[EOS_TOKEN_ID],
        "chat_template": CHAT_TEMPLATE,
    }
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
