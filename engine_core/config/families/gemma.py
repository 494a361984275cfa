"""The text models of Gemma 3 and Gemma 4, whose sliding and full layers each have their RoPE."""

from dataclasses import replace
from typing import Any

from engine_core.config.activation import GELU_TANH
from engine_core.config.decoder import (
    DecoderConfig,
    Family,
    read_attention_bias,
    read_layer_types,
)
from engine_core.config.keys import ConfigKeys, Count, Positive
from engine_core.config.rope import parse_rope

_SLIDING_ROPE = "rope_parameters.sliding_attention"


def _respell(content: dict[str, Any]) -> dict[str, Any]:
    """Leaves the RoPE of the full layers where other families have their only one."""
    ropes = content.get("rope_parameters")
    if isinstance(ropes, dict) and ropes.keys() <= {"full_attention", "sliding_attention"}:
        content["rope_parameters"] = ropes.get("full_attention")
        content[_SLIDING_ROPE] = ropes.get("sliding_attention")
    return content


def _read_common(keys: ConfigKeys, config: DecoderConfig) -> DecoderConfig:
    """Reads what both generations have. `config` already has its windows."""
    given = {"rope_theta": keys.take("rope_local_base_freq", Positive, 10000.0)}
    given |= keys.take(_SLIDING_ROPE, dict | None) or {}
    sliding = parse_rope(keys, _SLIDING_ROPE, given, config.max_positions)
    return replace(
        read_attention_bias(keys, config),
        layer_ropes=tuple(sliding if spec.window else config.rope for spec in config.cache_specs),
        qk_norm=True,
        activation=GELU_TANH,
        embedding_scale=config.hidden_size**0.5,
        logit_cap=keys.take("final_logit_softcapping", Positive | None),
    )


def _read_gemma3(keys: ConfigKeys, config: DecoderConfig) -> DecoderConfig:
    every = keys.take("sliding_window_pattern", Count | None) or 6
    window = keys.take("sliding_window", Count | None, 4096)
    sliding = (layer for layer in range(config.layers) if (layer + 1) % every)
    config = _read_common(keys, read_layer_types(keys, config, window, sliding))
    scale = keys.take("query_pre_attn_scalar", Positive, 256) ** -0.5
    return replace(config, attention_scale=scale, norm_offset=1.0)


GEMMA3 = Family(
    model_type="gemma3_text",
    architecture="Gemma3ForCausalLM",
    model="engine_core.models.gemma3",
    read=_read_gemma3,
    # The published `text_config`s leave out whatever has its default.
    defaults={
        "head_dim": 256,
        "hidden_size": 2304,
        "intermediate_size": 9216,
        "max_position_embeddings": 131072,
        "num_attention_heads": 8,
        "num_hidden_layers": 26,
        "num_key_value_heads": 4,
        "rope_theta": 1e6,
        "tie_word_embeddings": True,
        "vocab_size": 262208,
    },
    respell=_respell,
    neutral={
        "hidden_act": "gelu_pytorch_tanh",
        "hidden_activation": "gelu_pytorch_tanh",
        "use_bidirectional_attention": False,
    },
)
