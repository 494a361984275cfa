"""The shape of a decoder, and the config keys that several families spell the same way."""

from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Self

from engine_core.config.activation import SILU, Activation
from engine_core.config.cache_spec import CacheSpec, group_layers
from engine_core.config.keys import ConfigKeys, Count, Positive
from engine_core.config.rope import Rope, YarnRope, check_rope, read_rope

MAX_HEAD_DIM = 512
LEAST_TOTAL = 1e-20  # This is added to the sum of a row's weights of experts, which may be 0.


@dataclass(frozen=True, kw_only=True)
class ExpertConfig:
    count: int
    chosen: int  # Each token is routed to this many experts.
    inner_size: int
    normalized: bool = True  # The weights of a token's chosen experts add up to 1.
    layers: tuple[int, ...]  # The layers that are not listed have a dense MLP.
    sigmoid: bool = False  # Scores are sigmoids, not a softmax, and a bias sways only the choice.
    scale: float = 1.0  # This multiplies the weights last.
    shared_size: int = 0  # A dense MLP of this width runs beside the experts.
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
    joint_qk_norm: bool = False  # Q and K are each normed over all their heads together.
    value_norm: bool = False  # Each head of V is normed, with no weight.
    keys_as_values: bool = False  # Layers with no window project V with K's matrix.
    sinks: bool = False
    layer_ropes: tuple[Rope | None, ...] = ()  # If layers differ in their RoPE, each has one here.
    attention_scale: float | None = None  # This stands in for `head_dim ** -0.5` in the softmax.
    activation: Activation = SILU
    norm_offset: float = 0.0  # This is added to the weights of every norm.
    embedding_scale: float = 1.0  # This multiplies the embeddings of tokens.
    input_scale: float = 1.0  # This multiplies the first layer's input, whatever made it.
    logit_scale: float = 1.0
    logit_cap: float | None = None  # Logits become `cap * tanh(logit / cap)`.
    layer_input_size: int = 0  # Each token has an embedding of this size for each layer.
    double_wide_mlp: bool = False  # Layers that read another's KV have an MLP twice as wide.
    experts: ExpertConfig | None = None
    unused_tensors: tuple[str, ...] = ()  # Tensors whose names start with these are skipped.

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

    @property
    def input_width(self) -> int:
        """The width of an embedded row: the first layer's input, then those of every layer."""
        return self.hidden_size + self.layers * self.layer_input_size

    @property
    def last_storing_layer(self) -> int:
        """No later layer stores KV, so from here on only the rows that give logits matter."""
        return max(i for i, spec in enumerate(self.cache_specs) if spec.source is None)

    def rope_of(self, layer: int) -> Rope | None:
        return self.layer_ropes[layer] if self.layer_ropes else self.rope

    def has_experts(self, layer: int) -> bool:
        return self.experts is not None and layer in self.experts.layers

    def mlp_size(self, layer: int) -> int:
        """Returns the width of a layer's dense MLP, which is 0 if it has only experts."""
        if self.experts and self.has_experts(layer):
            return self.experts.shared_size
        is_wide = self.double_wide_mlp and layer > self.last_storing_layer
        return self.intermediate_size * (2 if is_wide else 1)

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
    rope_keys: Collection[str] = ()  # It honours these of the RoPE keys that not all families do.
    # This rewrites the keys that `read_decoder` takes, where the family spells them its own way.
    respell: Callable[[dict[str, Any]], dict[str, Any]] = dict
    harmless: Collection[str] = ()  # These and the next add to the lists in `config/model.py`.
    neutral: Mapping[str, Any] = field(default_factory=dict)


def read_decoder(keys: ConfigKeys, family: Family) -> DecoderConfig:
    """Reads the keys that every family has, as a dense model with full attention."""
    hidden_size = keys.take("hidden_size", Count)
    heads = keys.take("num_attention_heads", Count)
    kv_heads = keys.take("num_key_value_heads", Count | None) or heads
    if heads % kv_heads:
        reason = "it must divide `num_attention_heads`"
        keys.refuse("num_key_value_heads", reason, given=["num_attention_heads"])
    head_dim = keys.take("head_dim", Count | None) or hidden_size // heads
    check_head_dim(keys, "head_dim", head_dim)
    max_positions = keys.take("max_position_embeddings", Count)
    rope = read_rope(keys, max_positions, family.default_rope, family.rope_keys)
    check_rope(keys, rope, head_dim)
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


def check_head_dim(keys: ConfigKeys, key: str, head_dim: int) -> None:
    if head_dim not in range(16, MAX_HEAD_DIM + 1, 16):
        reason = f"{head_dim} is not a multiple of 16 up to {MAX_HEAD_DIM}"
        keys.refuse(key, reason, given=["hidden_size", "num_attention_heads"])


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


def read_experts(
    keys: ConfigKeys,
    config: DecoderConfig,
    count_key: str = "num_local_experts",
    chosen_key: str = "num_experts_per_tok",
) -> ExpertConfig:
    """Reads experts that are in every layer, and are as wide as a dense MLP."""
    count = keys.take(count_key, Count, keys.take("num_experts", Any))
    chosen = keys.take(chosen_key, Count)
    if chosen > count:
        keys.refuse(chosen_key, f"there are only {count} experts", [count_key])
    inner_size, layers = config.intermediate_size, tuple(range(config.layers))
    return ExpertConfig(count=count, chosen=chosen, inner_size=inner_size, layers=layers)


def skip_draft_layers(config: DecoderConfig, count: int) -> DecoderConfig:
    """Skips the layers of multi-token prediction, which are numbered on from the model's own."""
    layers = range(config.layers, config.layers + count)
    return replace(config, unused_tensors=tuple(f"model.layers.{i}." for i in layers))
