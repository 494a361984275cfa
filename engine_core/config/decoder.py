"""The shape of a decoder, and the config keys that several families spell the same way."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Self

from engine_core.config.cache_spec import CacheSpec, group_layers
from engine_core.config.keys import ConfigKeys, Count, Positive
from engine_core.config.rope import Rope, YarnRope, read_rope

MAX_HEAD_DIM = 512
SWIGLU_ALPHA = 1.702  # The clamped SwiGLU is (up + 1) * gate * sigmoid(SWIGLU_ALPHA * gate).


@dataclass(frozen=True, kw_only=True)
class ExpertConfig:
    count: int
    chosen: int  # Each token is routed to this many experts.
    inner_size: int
    normalized: bool = True  # The weights of a token's chosen experts add up to 1.
    layers: tuple[int, ...]  # The layers that are not listed have a dense MLP.
    swiglu_limit: float | None = None  # If this is set, the activation is the clamped SwiGLU.
    module: str = "mlp.experts.0.down_proj"  # A quantization config calls one of their matrices so.


@dataclass(frozen=True, kw_only=True)
class DecoderConfig:
    vocab_size: int
    hidden_size: int
    intermediate_size: int
    heads: int
    cache_specs: tuple[CacheSpec, ...]  # There is one for each layer.
    max_positions: int
    norm_eps: float
    rope: Rope
    tied_embeddings: bool
    qkv_bias: bool = False
    output_bias: bool = False
    mlp_bias: bool = False
    qk_norm: bool = False
    sinks: bool = False
    experts: ExpertConfig | None = None

    @property
    def layers(self) -> int:
        return len(self.cache_specs)

    @property
    def kv_heads(self) -> int:
        """The KV heads of the first layer. Others may differ, as may their `head_dim`."""
        return self.cache_specs[0].kv_heads

    @property
    def head_dim(self) -> int:
        return self.cache_specs[0].head_dim

    @property
    def kv_bytes_per_token(self) -> int:
        return sum(spec.bytes_per_token for spec in self.cache_specs)

    @property
    def sliding_windows(self) -> list[int | None]:
        """The window of each cache group, or None if it can see a whole sequence."""
        windows = (group.spec.window for group in group_layers(self.cache_specs))
        return [window if window and window < self.max_positions else None for window in windows]

    def with_window(self, window: int | None, layers: Iterable[int] | None = None) -> Self:
        """Returns a config in which those layers, or else all, have a sliding window."""
        sliding = set(range(self.layers) if layers is None else layers)
        specs = (
            replace(spec, window=window) if layer in sliding else spec
            for layer, spec in enumerate(self.cache_specs)
        )
        return replace(self, cache_specs=tuple(specs))


@dataclass(frozen=True, kw_only=True)
class Family:
    """An entry of the model registry, which leads to all that is specific to one family."""

    model_type: str
    architecture: str
    model: str  # This module has its `decoder_layer`. It is only named, since it imports torch.
    # This reads the family's own keys, and amends the config that `read_decoder` gave.
    read: Callable[[ConfigKeys, DecoderConfig], DecoderConfig]
    # These are what transformers assumes for keys that are left out.
    defaults: Mapping[str, Any]
    default_rope: Mapping[str, Any] = field(default_factory=dict)


def read_decoder(keys: ConfigKeys, default_rope: Mapping[str, Any]) -> DecoderConfig:
    """Reads the keys that every family has, as a dense model with full attention."""
    hidden_size = keys.take("hidden_size", Count)
    heads = keys.take("num_attention_heads", Count)
    kv_heads = keys.take("num_key_value_heads", Count | None) or heads
    if heads % kv_heads:
        reason = "it must divide `num_attention_heads`"
        keys.refuse("num_key_value_heads", reason, given=["num_attention_heads"])
    head_dim = keys.take("head_dim", Count | None) or hidden_size // heads
    if head_dim not in range(16, MAX_HEAD_DIM + 1, 16):
        reason = f"{head_dim} is not a multiple of 16 up to {MAX_HEAD_DIM}"
        keys.refuse("head_dim", reason, given=["hidden_size", "num_attention_heads"])
    max_positions = keys.take("max_position_embeddings", Count)
    rope = read_rope(keys, max_positions, default_rope)
    if isinstance(rope, YarnRope):
        # Model cards turn YaRN on without raising `max_position_embeddings`.
        max_positions = max(max_positions, int(rope.original_max_position_embeddings * rope.factor))
    return DecoderConfig(
        vocab_size=keys.take("vocab_size", Count),
        hidden_size=hidden_size,
        intermediate_size=keys.take("intermediate_size", Count),
        heads=heads,
        cache_specs=(CacheSpec(kv_heads, head_dim),) * keys.take("num_hidden_layers", Count),
        max_positions=max_positions,
        norm_eps=keys.take("rms_norm_eps", Positive, 1e-6),
        rope=rope,
        tied_embeddings=keys.take("tie_word_embeddings", bool, False),
    )


def read_attention_bias(keys: ConfigKeys, config: DecoderConfig) -> DecoderConfig:
    bias = keys.take("attention_bias", bool, False)
    return replace(config, qkv_bias=bias, output_bias=bias)


def read_layer_types(
    keys: ConfigKeys, config: DecoderConfig, window: int | None, default: Iterable[int]
) -> DecoderConfig:
    """Gives `window` to the sliding layers of `layer_types`, or without that key to `default`."""
    if (layer_types := keys.take("layer_types", list[str] | None)) is None:
        return config.with_window(window, default)
    if len(layer_types) != config.layers:
        reason = f"it needs one entry for each of the {config.layers} layers"
        keys.refuse("layer_types", reason, given=["num_hidden_layers"])
    known = ["full_attention", "sliding_attention"] if window else ["full_attention"]
    for layer_type in layer_types:
        if layer_type not in known:
            keys.refuse("layer_types", f"{layer_type!r} is not one of {known}")
    sliding = (layer for layer, kind in enumerate(layer_types) if kind == "sliding_attention")
    return config.with_window(window, sliding)


def read_experts(keys: ConfigKeys, config: DecoderConfig) -> ExpertConfig:
    """Reads experts that are in every layer, and are as wide as a dense MLP."""
    count = keys.take("num_local_experts", Count, keys.take("num_experts", Any))
    chosen = keys.take("num_experts_per_tok", Count)
    if chosen > count:
        keys.refuse("num_experts_per_tok", f"there are only {count} experts", ["num_local_experts"])
    inner_size, layers = config.intermediate_size, tuple(range(config.layers))
    return ExpertConfig(count=count, chosen=chosen, inner_size=inner_size, layers=layers)
