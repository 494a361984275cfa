"""Granite: dense, with experts, with a shared MLP too, and hybrids that have no Mamba layer."""

from dataclasses import replace

from engine_core.config.decoder import DecoderConfig, Family, read_attention_bias, read_experts
from engine_core.config.keys import ConfigKeys, Count, Positive, Size

_MAMBA_KEYS = (
    *("mamba_chunk_size", "mamba_conv_bias", "mamba_d_conv", "mamba_d_head", "mamba_d_state"),
    *("mamba_expand", "mamba_n_groups", "mamba_n_heads", "mamba_proj_bias", "time_step_limit"),
)


def _read_multipliers(keys: ConfigKeys, config: DecoderConfig) -> DecoderConfig:
    """Keeps the residual stream divided by `residual_multiplier`, so that no block multiplies.

    Only norms read the stream, and with their epsilon scaled too, they give what they would have.
    """
    residual = keys.take("residual_multiplier", Positive, 1.0)
    return replace(
        read_attention_bias(keys, config),
        input_scale=keys.take("embedding_multiplier", Positive, 1.0) / residual,
        norm_eps=config.norm_eps / residual**2,
        attention_scale=keys.take("attention_multiplier", Positive, 1.0),
        logit_scale=1 / keys.take("logits_scaling", Positive, 1.0),
    )


def _read_dense(keys: ConfigKeys, config: DecoderConfig) -> DecoderConfig:
    return replace(_read_multipliers(keys, config), mlp_bias=keys.take("mlp_bias", bool, False))


def _read_moe(keys: ConfigKeys, config: DecoderConfig) -> DecoderConfig:
    return replace(_read_multipliers(keys, config), experts=read_experts(keys, config))


def _read_shared(keys: ConfigKeys, config: DecoderConfig) -> DecoderConfig:
    shared = keys.take("shared_intermediate_size", Size, 0)
    experts = replace(read_experts(keys, config), shared_size=shared)
    return replace(_read_multipliers(keys, config), experts=experts)


def _read_hybrid(keys: ConfigKeys, config: DecoderConfig) -> DecoderConfig:
    kinds = keys.take("layer_types", list[str] | None) or ["mamba"]
    if others := sorted(set(kinds) - {"attention", "full_attention"}):
        keys.refuse("layer_types", f"it has {others[0]!r} layers, and only attention is supported")
    if keys.take("position_embedding_type", str | None) != "rope":
        config = replace(config, layer_ropes=(None,) * config.layers)
    if keys.peek("num_local_experts"):
        return _read_shared(keys, config)
    keys.skip("num_local_experts", "num_experts_per_tok")
    shared = keys.take("shared_intermediate_size", Count)
    return replace(_read_multipliers(keys, config), intermediate_size=shared)


_DENSE = Family(
    model_type="granite",
    architecture="GraniteForCausalLM",
    model="engine_core.models.llama",
    read=_read_dense,
    defaults={"max_position_embeddings": 2048},
    harmless=("init_method",),
)
_MOE = replace(
    _DENSE,
    model_type="granitemoe",
    architecture="GraniteMoeForCausalLM",
    model="engine_core.models.granite_moe",
    read=_read_moe,
    defaults={**_DENSE.defaults, "num_local_experts": 8, "num_experts_per_tok": 2},
)
_SHARED = replace(
    _MOE,
    model_type="granitemoeshared",
    architecture="GraniteMoeSharedForCausalLM",
    read=_read_shared,
)
_HYBRID = replace(
    _MOE,
    model_type="granitemoehybrid",
    architecture="GraniteMoeHybridForCausalLM",
    read=_read_hybrid,
    defaults={**_MOE.defaults, "shared_intermediate_size": 1024},
    harmless=(*_DENSE.harmless, *_MAMBA_KEYS),
    neutral={"normalization_function": "rmsnorm"},
)
GRANITES = _DENSE, _MOE, _SHARED, _HYBRID
