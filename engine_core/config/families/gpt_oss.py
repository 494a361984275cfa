"""gpt-oss, whose layers alternate between a sliding window and full attention."""

from dataclasses import replace

from engine_core.config.activation import Activation
from engine_core.config.decoder import (
    DecoderConfig,
    Family,
    read_attention_bias,
    read_experts,
    read_layer_types,
)
from engine_core.config.keys import ConfigKeys, Count, Positive

SWIGLU_ALPHA = 1.702


def _read(keys: ConfigKeys, config: DecoderConfig) -> DecoderConfig:
    experts = read_experts(keys, config)
    if keys.take("experts_per_token", Count, experts.chosen) != experts.chosen:
        reason = "it differs from `num_experts_per_tok`"
        keys.refuse("experts_per_token", reason, given=["num_experts_per_tok"])
    activation = Activation(slope=SWIGLU_ALPHA, limit=keys.take("swiglu_limit", Positive, 7.0))
    window = keys.take("sliding_window", Count | None, 128)
    config = read_layer_types(keys, config, window, default=range(0, config.layers, 2))
    config = read_attention_bias(keys, config)
    return replace(config, sinks=True, activation=activation, experts=experts)


GPT_OSS = Family(
    model_type="gpt_oss",
    architecture="GptOssForCausalLM",
    model="engine_core.models.gpt_oss",
    read=_read,
    defaults={
        "attention_bias": True,
        "head_dim": 64,
        "max_position_embeddings": 131072,
        "num_key_value_heads": 8,
        "rms_norm_eps": 1e-5,
        "rope_theta": 150000.0,
    },
    default_rope={
        "rope_type": "yarn",
        "factor": 32.0,
        "truncate": False,
        "original_max_position_embeddings": 4096,
    },
    neutral={"swiglu_alpha": SWIGLU_ALPHA},
)
