"""Llama, Mistral, Mixtral, Ministral 3 and SmolLM3."""

from dataclasses import replace

from engine_core.config.decoder import (
    DecoderConfig,
    Family,
    read_attention_bias,
    read_experts,
    read_layer_types,
)
from engine_core.config.keys import ConfigKeys, Count


def read_llama(keys: ConfigKeys, config: DecoderConfig) -> DecoderConfig:
    return replace(read_attention_bias(keys, config), mlp_bias=keys.take("mlp_bias", bool, False))


def _read_mistral(keys: ConfigKeys, config: DecoderConfig) -> DecoderConfig:
    return config.with_window(keys.take("sliding_window", Count | None, 4096))


def _read_mixtral(keys: ConfigKeys, config: DecoderConfig) -> DecoderConfig:
    experts = replace(read_experts(keys, config), module="block_sparse_moe.experts.0.w2")
    return replace(_read_mistral(keys, config), experts=experts)


def _read_smollm3(keys: ConfigKeys, config: DecoderConfig) -> DecoderConfig:
    every, layers = keys.take("no_rope_layer_interval", Count, 4), range(config.layers)
    # Despite the key's name, a layer with a 1 has RoPE.
    turns = keys.take("no_rope_layers", list[int] | None) or [(i + 1) % every for i in layers]
    if len(turns) < config.layers:
        reason = f"it needs one entry for each of the {config.layers} layers"
        keys.refuse("no_rope_layers", reason, given=["num_hidden_layers"])
    ropes = tuple(config.rope if turn else None for turn in turns[: config.layers])
    window = keys.take("sliding_window", Count | None)
    window = window if keys.take("use_sliding_window", bool | None) else None
    config = read_layer_types(keys, config, window, (i for i, x in enumerate(ropes) if not x))
    return replace(read_llama(keys, config), layer_ropes=ropes)


LLAMA = Family(
    model_type="llama",
    architecture="LlamaForCausalLM",
    model="engine_core.models.llama",
    read=read_llama,
    defaults={"max_position_embeddings": 2048},
)
MISTRAL = Family(
    model_type="mistral",
    architecture="MistralForCausalLM",
    model="engine_core.models.llama",
    read=_read_mistral,
    defaults={"num_key_value_heads": 8, "max_position_embeddings": 131072},
)
MIXTRAL = Family(
    model_type="mixtral",
    architecture="MixtralForCausalLM",
    model="engine_core.models.mixtral",
    read=_read_mixtral,
    defaults={**MISTRAL.defaults, "rms_norm_eps": 1e-5, "rope_theta": 1e6, "sliding_window": None},
)
MINISTRAL3 = Family(
    model_type="ministral3",
    architecture="Ministral3ForCausalLM",
    model="engine_core.models.llama",
    read=_read_mistral,
    defaults={
        "head_dim": 128,
        "max_position_embeddings": 262144,
        "num_key_value_heads": 8,
        "rms_norm_eps": 1e-5,
        "sliding_window": None,
    },
    default_rope={
        "rope_type": "yarn",
        "rope_theta": 1e6,
        "factor": 16.0,
        "original_max_position_embeddings": 16384,
        "mscale": 1.0,
        "mscale_all_dim": 1.0,
        "llama_4_scaling_beta": 0.1,
    },
    rope_keys=("mscale", "mscale_all_dim", "llama_4_scaling_beta"),
)
SMOLLM3 = Family(
    model_type="smollm3",
    architecture="SmolLM3ForCausalLM",
    model="engine_core.models.llama",
    read=_read_smollm3,
    defaults={
        "max_position_embeddings": 32768,
        "num_key_value_heads": 4,
        "rope_theta": 2e6,
        "tie_word_embeddings": True,
    },
    harmless=("max_window_layers",),
)
