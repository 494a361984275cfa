"""Llama, Mistral and Mixtral."""

from dataclasses import replace

from engine_core.config.decoder import DecoderConfig, Family, read_attention_bias, read_experts
from engine_core.config.keys import ConfigKeys, Count


def _read_llama(keys: ConfigKeys, config: DecoderConfig) -> DecoderConfig:
    return replace(read_attention_bias(keys, config), mlp_bias=keys.take("mlp_bias", bool, False))


def _read_mistral(keys: ConfigKeys, config: DecoderConfig) -> DecoderConfig:
    return config.with_window(keys.take("sliding_window", Count | None, 4096))


def _read_mixtral(keys: ConfigKeys, config: DecoderConfig) -> DecoderConfig:
    experts = replace(read_experts(keys, config), module="block_sparse_moe.experts.0.w2")
    return replace(_read_mistral(keys, config), experts=experts)


LLAMA = Family(
    model_type="llama",
    architecture="LlamaForCausalLM",
    model="engine_core.models.llama",
    read=_read_llama,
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
