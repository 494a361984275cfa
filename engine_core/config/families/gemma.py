"""The text models of Gemma 3 and Gemma 4, whose sliding and full layers each have their RoPE."""

from dataclasses import replace
from typing import Annotated, Any

import msgspec

from engine_core.config.activation import GELU_TANH
from engine_core.config.cache_spec import CacheSpec
from engine_core.config.decoder import (
    DecoderConfig,
    Family,
    check_head_dim,
    read_attention_bias,
    read_experts,
    read_layer_types,
)
from engine_core.config.keys import ConfigKeys, Count, Positive, Size
from engine_core.config.rope import PARTIAL, parse_rope

_SLIDING_ROPE = "rope_parameters.sliding_attention"
_GELU = dict.fromkeys(("hidden_act", "hidden_activation"), "gelu_pytorch_tanh")
FULL_LAYER_EVERY = 6

_Digits = Annotated[str, msgspec.Meta(pattern="^[0-9]{1,9}$")]


class _LayerShape(msgspec.Struct, forbid_unknown_fields=True):
    head_dim: Count | None = None
    num_key_value_heads: Count | None = None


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
    every = keys.take("sliding_window_pattern", Count | None) or FULL_LAYER_EVERY
    window = keys.take("sliding_window", Count | None, 4096)
    sliding = (layer for layer in range(config.layers) if (layer + 1) % every)
    config = _read_common(keys, read_layer_types(keys, config, window, sliding))
    scale = keys.take("query_pre_attn_scalar", Positive, 256) ** -0.5
    return replace(config, attention_scale=scale, norm_offset=1.0)


def _read_gemma4(keys: ConfigKeys, config: DecoderConfig) -> DecoderConfig:
    window = keys.take("sliding_window", Count)
    sliding = (layer for layer in range(config.layers) if (layer + 1) % FULL_LAYER_EVERY)
    config = read_layer_types(keys, config, window, sliding)
    config = _read_common(keys, config.with_window(None, [config.layers - 1]))  # As transformers.
    if keys.take("use_bidirectional_attention", str | None) not in (None, "vision"):
        keys.refuse("use_bidirectional_attention", "text must attend causally")
    keys_as_values = keys.take("attention_k_eq_v", bool, False)
    config = _read_shared_kv(keys, _read_shapes(keys, config, keys_as_values))
    layer_input_size = keys.take("hidden_size_per_layer_input", Size | None) or 0
    vocab_size = keys.take("vocab_size_per_layer_input", Size | None, config.vocab_size)
    if layer_input_size and vocab_size != config.vocab_size:
        keys.refuse("vocab_size_per_layer_input", "it differs from `vocab_size`", ["vocab_size"])
    experts = None
    if keys.take("enable_moe_block", bool, False):
        experts = replace(
            read_experts(keys, config, chosen_key="top_k_experts"),
            inner_size=keys.take(
                "moe_intermediate_size", Count, keys.peek("expert_intermediate_size")
            ),
            shared_size=config.intermediate_size,
            module="experts.0.down_proj",
        )
    keys.skip("num_experts", "top_k_experts", "moe_intermediate_size", "expert_intermediate_size")
    double_wide_mlp = keys.take("use_double_wide_mlp", bool, False)
    if double_wide_mlp and experts:
        keys.refuse("use_double_wide_mlp", "it is not supported together with experts")
    return replace(
        config,
        attention_scale=1.0,
        value_norm=True,
        keys_as_values=keys_as_values,
        layer_input_size=layer_input_size,
        double_wide_mlp=double_wide_mlp,
        experts=experts,
    )


def _read_shapes(keys: ConfigKeys, config: DecoderConfig, keys_as_values: bool) -> DecoderConfig:
    """The full layers have heads of their own, which transformers now saves layer by layer."""
    dim = keys.take("global_head_dim", Count | None, 512)
    heads = keys.take("num_global_key_value_heads", Count | None)
    full, key = _LayerShape(dim, heads if keys_as_values else None), "global_head_dim"
    shapes = {i: full for i, spec in enumerate(config.cache_specs) if not spec.window}
    if (listed := keys.take("per_layer_config", dict[_Digits, _LayerShape] | None)) is not None:
        shapes, key = {int(layer): shape for layer, shape in listed.items()}, "per_layer_config"
    specs = []
    for layer, spec in enumerate(config.cache_specs):
        shape = shapes.get(layer, _LayerShape())
        heads, dim = shape.num_key_value_heads or spec.kv_heads, shape.head_dim or spec.head_dim
        specs.append(CacheSpec(heads, dim, spec.window))
        if layer in shapes:
            check_head_dim(keys, key, dim)
        if config.heads % heads and heads != spec.kv_heads:
            reason = "it must divide `num_attention_heads`"
            keys.refuse("num_global_key_value_heads", reason, given=["num_attention_heads"])
    return replace(config, cache_specs=tuple(specs))


def _read_shared_kv(keys: ConfigKeys, config: DecoderConfig) -> DecoderConfig:
    """Each of the last layers reads the KV of the last layer of its kind that stores any."""
    storing = max(config.layers - keys.take("num_kv_shared_layers", Size, 0), 0)
    sources = {spec: layer for layer, spec in enumerate(config.cache_specs[:storing])}
    if not sources.keys() >= set(config.cache_specs):
        keys.refuse("num_kv_shared_layers", "it leaves a layer with no KV of its kind to read")
        return config
    readers = (replace(spec, source=sources[spec]) for spec in config.cache_specs[storing:])
    unused = (
        f"model.layers.{layer}.self_attn.{name}."
        for layer in range(storing, config.layers)
        for name in ("k_proj", "v_proj", "k_norm")
    )
    specs = (*config.cache_specs[:storing], *readers)
    return replace(config, cache_specs=specs, unused_tensors=tuple(unused))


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
    neutral={**_GELU, "use_bidirectional_attention": False},
)
GEMMA4 = Family(
    model_type="gemma4_text",
    architecture="Gemma4ForCausalLM",
    model="engine_core.models.gemma4",
    read=_read_gemma4,
    defaults={
        **GEMMA3.defaults,
        "hidden_size_per_layer_input": 256,
        "num_hidden_layers": 30,
        "sliding_window": 512,
        "vocab_size": 262144,
    },
    default_rope={"rope_type": "proportional", "rope_theta": 1e6, PARTIAL: 0.25},
    respell=_respell,
    neutral=_GELU,
)
GEMMA4_UNIFIED = replace(
    GEMMA4,
    model_type="gemma4_unified_text",
    architecture="Gemma4UnifiedForCausalLM",
    defaults={
        **GEMMA4.defaults,
        "hidden_size_per_layer_input": 0,
        "max_position_embeddings": 262144,
        "sliding_window": 1024,
    },
)
