"""MiniMax-M2, and its later versions up to M2.7."""

from dataclasses import replace
from typing import Any

from engine_core.config.decoder import DecoderConfig, Family, read_experts, skip_draft_layers
from engine_core.config.keys import ConfigKeys, Size
from engine_core.config.rope import PARTIAL

FULL_ATTENTION = 1


def _respell(content: dict[str, Any]) -> dict[str, Any]:
    turning, head_dim = content.get("rotary_dim"), content["head_dim"]
    if isinstance(turning, int) and isinstance(head_dim, int) and head_dim > 0:
        content.setdefault(PARTIAL, content.pop("rotary_dim") / head_dim)
    return content


def _read(keys: ConfigKeys, config: DecoderConfig) -> DecoderConfig:
    if set(keys.take("attn_type_list", list[int] | None) or ()) - {FULL_ATTENTION}:
        keys.refuse("attn_type_list", f"only full attention, {FULL_ATTENTION}, is supported")
    config = skip_draft_layers(config, keys.take("num_mtp_modules", Size, 0))
    experts = replace(
        read_experts(keys, config), sigmoid=True, module="block_sparse_moe.experts.0.w2"
    )
    return replace(config, joint_qk_norm=True, experts=experts)


MINIMAX_M2 = Family(
    model_type="minimax_m2",
    architecture="MiniMaxM2ForCausalLM",
    model="engine_core.models.mixtral",
    read=_read,
    defaults={
        "head_dim": 128,
        "max_position_embeddings": 196608,
        "num_key_value_heads": 8,
        "rope_theta": 5e6,
    },
    rope_keys=(PARTIAL,),
    respell=_respell,
    harmless=(
        *("auto_map", "layernorm_linear_attention_beta", "mlp_intermediate_size"),
        *("mtp_transformer_layers", "shared_moe_mode", "use_mtp"),
    ),
    neutral={
        "layernorm_full_attention_beta": 1,
        "layernorm_mlp_beta": 1,
        "qk_norm_type": "per_layer",
        "scoring_func": "sigmoid",
        "shared_intermediate_size": 0,
        "use_qk_norm": True,
        "use_routing_bias": True,
    },
)
