"""GLM-4.5, GLM-4.6 and GLM-4.7."""

from dataclasses import replace

from engine_core.config.decoder import DecoderConfig, Family, read_experts, skip_draft_layers
from engine_core.config.keys import ConfigKeys, Count, Positive, Size
from engine_core.config.rope import PARTIAL


def _read(keys: ConfigKeys, config: DecoderConfig) -> DecoderConfig:
    inner_size = keys.take("moe_intermediate_size", Count)
    experts = replace(
        read_experts(keys, config, count_key="n_routed_experts"),
        inner_size=inner_size,
        layers=tuple(range(keys.take("first_k_dense_replace", Size, 1), config.layers)),
        normalized=keys.take("norm_topk_prob", bool, True),
        sigmoid=True,
        scale=keys.take("routed_scaling_factor", Positive, 1.0),
        shared_size=inner_size * keys.take("n_shared_experts", Size, 1),
    )
    # A checkpoint may keep its draft layer even where its config counts none.
    drafts = max(keys.take(key, Size, 1) for key in ("num_nextn_predict_layers", "num_mtp_layers"))
    return replace(
        skip_draft_layers(config, drafts),
        qkv_bias=keys.take("attention_bias", bool, False),
        qk_norm=keys.take("use_qk_norm", bool, False),
        experts=experts,
    )


GLM4_MOE = Family(
    model_type="glm4_moe",
    architecture="Glm4MoeForCausalLM",
    model="engine_core.models.glm4_moe",
    read=_read,
    defaults={
        "max_position_embeddings": 131072,
        "num_key_value_heads": 8,
        "rms_norm_eps": 1e-5,
        PARTIAL: 0.5,
    },
    rope_keys=(PARTIAL,),
    neutral={"n_group": 1, "topk_group": 1, "scoring_func": "sigmoid", "topk_method": "noaux_tc"},
)
