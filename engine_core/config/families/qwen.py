"""Qwen2, Qwen3 and Qwen3-MoE."""

from dataclasses import replace

from engine_core.config.decoder import (
    DecoderConfig,
    Family,
    read_attention_bias,
    read_experts,
    read_layer_types,
)
from engine_core.config.keys import ConfigKeys, Count


def _read_window(keys: ConfigKeys, config: DecoderConfig) -> tuple[int | None, range]:
    """Returns the sliding window, if it is turned on, and the layers that have it by default."""
    window = keys.take("sliding_window", Count | None, 4096)
    layers = range(keys.take("max_window_layers", int, 28), config.layers)
    return window if keys.take("use_sliding_window", bool | None) else None, layers


def _read_qwen2(keys: ConfigKeys, config: DecoderConfig) -> DecoderConfig:
    return replace(read_layer_types(keys, config, *_read_window(keys, config)), qkv_bias=True)


def _read_qwen3(keys: ConfigKeys, config: DecoderConfig) -> DecoderConfig:
    config = read_layer_types(keys, config, *_read_window(keys, config))
    return replace(read_attention_bias(keys, config), qk_norm=True)


def _read_qwen3_moe(keys: ConfigKeys, config: DecoderConfig) -> DecoderConfig:
    window, _ = _read_window(keys, config)  # transformers ignores `max_window_layers` here.
    every = keys.take("decoder_sparse_step", Count, 1)
    dense = keys.take("mlp_only_layers", list[int] | None) or []
    experts = replace(
        read_experts(keys, config),
        inner_size=keys.take("moe_intermediate_size", Count),
        normalized=keys.take("norm_topk_prob", bool, False),
        layers=tuple(i for i in range(every - 1, config.layers, every) if i not in dense),
    )
    config = read_attention_bias(keys, config).with_window(window)
    return replace(config, qk_norm=True, experts=experts)


QWEN2 = Family(
    model_type="qwen2",
    architecture="Qwen2ForCausalLM",
    model="engine_core.models.llama",
    read=_read_qwen2,
    defaults={"num_key_value_heads": 32, "max_position_embeddings": 32768},
)
QWEN3 = Family(
    model_type="qwen3",
    architecture="Qwen3ForCausalLM",
    model="engine_core.models.llama",
    read=_read_qwen3,
    defaults={**QWEN2.defaults, "head_dim": 128},
)
QWEN3_MOE = Family(
    model_type="qwen3_moe",
    architecture="Qwen3MoeForCausalLM",
    model="engine_core.models.qwen3_moe",
    read=_read_qwen3_moe,
    defaults={**QWEN2.defaults, "num_key_value_heads": 4, "intermediate_size": 6144},
)
