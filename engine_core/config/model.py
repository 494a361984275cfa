"""What a model's config.json asks for, or a refusal that names what we would not honour."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated, Any, Self, get_args

import msgspec

from engine_core.config.inputs import VISION_ARCHITECTURE, HookConfig, VisionConfig, split_config
from engine_core.config.keys import ConfigKeys, overridden
from engine_core.loading.eos_token import tokenizer_eos_id
from engine_core.loading.model_files import read_json
from wire_protocol.errors import StartupError

Count = Annotated[int, msgspec.Meta(gt=0)]
Positive = Annotated[float, msgspec.Meta(gt=0)]

MAX_HEAD_DIM = 256
SWIGLU_ALPHA = 1.702  # in the sigmoid of gpt-oss's activation
MXFP4_BYTES = 17 / 32  # for a weight, with its share of a scale

FAMILIES = {
    "GptOssForCausalLM": "gpt_oss",
    "LlamaForCausalLM": "llama",
    "MistralForCausalLM": "mistral",
    "MixtralForCausalLM": "mixtral",
    "Qwen2ForCausalLM": "qwen2",
    "Qwen3ForCausalLM": "qwen3",
    "Qwen3MoeForCausalLM": "qwen3_moe",
}

# What transformers assumes for a key that is left out, where the families differ.
_GPT_OSS_ROPE = {
    "rope_type": "yarn",
    "factor": 32.0,
    "truncate": False,
    "original_max_position_embeddings": 4096,
}
_QWEN_DEFAULTS = {"num_key_value_heads": 32, "max_position_embeddings": 32768}
FAMILY_DEFAULTS: dict[str, dict[str, Any]] = {
    "gpt_oss": {
        "attention_bias": True,
        "head_dim": 64,
        "max_position_embeddings": 131072,
        "num_key_value_heads": 8,
        "rms_norm_eps": 1e-5,
        "rope_theta": 150000.0,
        "sliding_window": 128,
    },
    "llama": {"max_position_embeddings": 2048},
    "mistral": {"num_key_value_heads": 8, "max_position_embeddings": 131072},
    "mixtral": {
        "num_key_value_heads": 8,
        "max_position_embeddings": 131072,
        "rms_norm_eps": 1e-5,
        "rope_theta": 1e6,
        "sliding_window": None,
    },
    "qwen2": _QWEN_DEFAULTS,
    "qwen3": _QWEN_DEFAULTS | {"head_dim": 128},
    "qwen3_moe": _QWEN_DEFAULTS | {"num_key_value_heads": 4, "intermediate_size": 6144},
}

# Keys that change nothing in a forward pass.
HARMLESS_KEYS = {
    "architectures",
    "attention_dropout",
    "bos_token_id",
    "dtype",
    "gradient_checkpointing",
    "id2label",
    "initial_context_length",
    "initializer_range",
    "is_llama_config",
    "label2id",
    "max_sequence_length",
    "output_attentions",
    "output_hidden_states",
    "output_router_logits",
    "pad_token_id",
    "pretraining_tp",
    "return_dict",
    "router_aux_loss_coef",
    "router_jitter_noise",
    "torch_dtype",
    "transformers.js_config",
    "transformers_version",
    "unk_token_id",
    "unsloth_fixed",
    "unsloth_version",
    "use_cache",
}

# Keys that are accepted only with the value under which they ask for nothing special.
NEUTRAL_VALUES: dict[str, Any] = {
    "attention_bias": False,
    "hidden_act": "silu",
    "is_causal": True,
    "mlp_bias": False,
    "partial_rotary_factor": 1.0,
    "rope_interleaved": False,
    "shared_expert_intermediate_size": 0,
    "swiglu_alpha": SWIGLU_ALPHA,
    "use_mrope": False,
    "use_sliding_window": False,
}


class PlainRope(
    msgspec.Struct,
    frozen=True,
    kw_only=True,
    forbid_unknown_fields=True,
    tag_field="rope_type",
    tag="default",
):
    rope_theta: Positive


class LinearRope(PlainRope, frozen=True, kw_only=True, tag="linear"):
    factor: Positive


class Llama3Rope(PlainRope, frozen=True, kw_only=True, tag="llama3"):
    factor: Positive
    low_freq_factor: Positive
    high_freq_factor: Positive
    original_max_position_embeddings: Count


class YarnRope(PlainRope, frozen=True, kw_only=True, tag="yarn"):
    factor: Positive
    original_max_position_embeddings: Count
    attention_factor: Positive | None = None
    attn_factor: Positive = 1.0  # multiplies the scale, where `attention_factor` replaces it
    beta_fast: Positive = 32.0
    beta_slow: Positive = 1.0
    truncate: bool = True


Rope = PlainRope | LinearRope | Llama3Rope | YarnRope


@dataclass(frozen=True, kw_only=True)
class ExpertConfig:
    count: int
    chosen: int  # by each token
    inner_size: int
    normalized: bool  # the chosen experts' weights add up to 1
    layers: tuple[int, ...]  # the others are dense
    swiglu_limit: float | None = None  # with one, the activation is that of gpt-oss
    mxfp4: bool = False  # as the checkpoint has their weights


@dataclass(frozen=True, kw_only=True)
class ModelConfig:
    family: str
    vocab_size: int
    hidden_size: int
    intermediate_size: int
    layers: int
    heads: int
    kv_heads: int
    head_dim: int
    max_positions: int
    norm_eps: float
    rope: Rope
    windows: tuple[int | None, ...]  # for each layer, how many tokens a query sees; None is all
    tied_embeddings: bool
    qkv_bias: bool
    output_bias: bool
    mlp_bias: bool
    qk_norm: bool
    sinks: bool = False
    eos_token_ids: frozenset[int]
    experts: ExpertConfig | None = None
    vision: VisionConfig | None = None
    input_hook: HookConfig | None = None
    quantization: str | None = None  # what matrices are rounded to as they load: int8 or fp8

    @classmethod
    def load(
        cls,
        folder: Path,
        quantization: str | None = None,
        overrides: Mapping[str, Any] | None = None,
    ) -> Self:
        """`overrides` replace keys of config.json, and are checked like them."""
        content = overridden(read_json(folder / "config.json"), overrides or {})
        content, vision, input_hook = split_config(folder, content)
        family = _read_family(content)
        keys = ConfigKeys(family, FAMILY_DEFAULTS[family] | content)
        vocab_size = keys.take("vocab_size", Count)
        hidden_size = keys.take("hidden_size", Count)
        layers = keys.take("num_hidden_layers", Count)
        heads = keys.take("num_attention_heads", Count)
        max_positions = keys.take("max_position_embeddings", Count)
        rope = _read_rope(keys, max_positions)
        if isinstance(rope, YarnRope):
            # Model cards turn YaRN on without raising `max_position_embeddings`.
            stretched = int(rope.original_max_position_embeddings * rope.factor)
            max_positions = max(max_positions, stretched)
        qwen3 = family in ("qwen3", "qwen3_moe")
        may_have_bias = qwen3 or family in ("llama", "gpt_oss")
        attention_bias = may_have_bias and keys.take("attention_bias", bool, False)
        intermediate_size = keys.take("intermediate_size", Count)
        config = cls(
            family=family,
            vocab_size=vocab_size,
            hidden_size=hidden_size,
            intermediate_size=intermediate_size,
            layers=layers,
            heads=heads,
            kv_heads=keys.take("num_key_value_heads", Count | None) or heads,
            head_dim=keys.take("head_dim", Count | None) or hidden_size // heads,
            max_positions=max_positions,
            norm_eps=keys.take("rms_norm_eps", Positive, 1e-6),
            rope=rope,
            windows=_read_windows(keys, layers),
            tied_embeddings=keys.take("tie_word_embeddings", bool, False),
            qkv_bias=attention_bias or family == "qwen2",
            output_bias=attention_bias,
            mlp_bias=family == "llama" and keys.take("mlp_bias", bool, False),
            qk_norm=qwen3,
            sinks=family == "gpt_oss",
            eos_token_ids=_read_eos(keys, folder, vocab_size),
            experts=_read_experts(keys, layers, intermediate_size),
            vision=vision,
            input_hook=input_hook,
            quantization=quantization,
        )
        if config.heads % config.kv_heads:
            reason = "it must divide `num_attention_heads`"
            keys.refuse("num_key_value_heads", reason, given=["num_attention_heads"])
        if config.head_dim not in range(16, MAX_HEAD_DIM + 1, 16):
            reason = f"{config.head_dim} is not a multiple of 16 up to {MAX_HEAD_DIM}"
            keys.refuse("head_dim", reason, given=["hidden_size", "num_attention_heads"])
        implied = {"model_type": family, "qkv_bias": config.qkv_bias, "use_qk_norm": config.qk_norm}
        keys.finish(HARMLESS_KEYS, NEUTRAL_VALUES | implied)
        return config

    @property
    def computation(self) -> str:
        """The same text for configs that compute the same from the same weights."""
        return repr(replace(self, eos_token_ids=frozenset(), max_positions=0))

    @property
    def kv_bytes_per_token(self) -> int:
        return 2 * self.layers * self.kv_heads * self.head_dim * 2

    @property
    def weight_bytes(self) -> int:
        """Of the matrices as they are held, and of any vision tower."""
        attention = 2 * (self.heads + self.kv_heads) * self.head_dim
        each = 1 if self.quantization else 2
        layers: float = each * self.layers * (attention + 3 * self.intermediate_size)
        if experts := self.experts:
            expert = 3 * experts.inner_size * (MXFP4_BYTES if experts.mxfp4 else each)
            mixture = experts.count * (expert + each)
            layers += len(experts.layers) * (mixture - each * 3 * self.intermediate_size)
        vocabulary = self.vocab_size * (1 if self.tied_embeddings else 2)
        tower = self.vision.weight_bytes if self.vision else 0
        vocabulary *= 1 if self.quantization == "int8" else 2
        return int(self.hidden_size * (layers + vocabulary)) + tower


def _read_family(content: dict[str, Any]) -> str:
    names = content.get("architectures") or content.get("model_type")
    name = str(names[0] if isinstance(names, list) else names)
    family = FAMILIES.get(name, name)
    if family not in FAMILY_DEFAULTS:
        supported = ", ".join([*FAMILIES, VISION_ARCHITECTURE])
        raise StartupError(f"The architecture {name} is not supported. Twinpool runs {supported}.")
    return family


def _read_rope(keys: ConfigKeys, max_positions: int) -> Rope:
    scaling = keys.take("rope_scaling", dict | None)
    parameters = keys.take("rope_parameters", dict | None)
    if keys.family == "gpt_oss" and not (scaling or parameters):
        parameters = _GPT_OSS_ROPE
    given = {k: v for k, v in (scaling or parameters or {}).items() if v is not None}
    theta = keys.take("rope_theta", Positive, 10000.0)
    given.setdefault("rope_theta", (parameters or {}).get("rope_theta") or theta)
    given.setdefault("rope_type", given.pop("type", "default"))
    if given["rope_type"] in ("llama3", "yarn"):
        given.setdefault("original_max_position_embeddings", max_positions)
    if given.get("partial_rotary_factor") == 1:
        del given["partial_rotary_factor"]
    key = "rope_scaling" if scaling else "rope_parameters"
    for kind in get_args(Rope):
        if kind.__struct_config__.tag == given["rope_type"]:
            for unknown in sorted(given.keys() - {"rope_type", *kind.__struct_fields__}):
                reason = f"Twinpool does not apply it to {given['rope_type']} RoPE"
                keys.refuse(f"{key}.{unknown}", reason)
                del given[unknown]
    rope: Rope = keys.convert(key, given, Rope, stand_in=PlainRope(rope_theta=theta))
    return rope


def _read_windows(keys: ConfigKeys, layers: int) -> tuple[int | None, ...]:
    if keys.family == "llama":
        return (None,) * layers
    window = keys.take("sliding_window", Count | None, 4096)
    if keys.family in ("mistral", "mixtral"):
        return (window,) * layers

    sliding = range(0, layers, 2)
    if keys.family != "gpt_oss":
        window = window if keys.take("use_sliding_window", bool | None) else None
        sliding = range(keys.take("max_window_layers", int, 28), layers)
    if keys.family == "qwen3_moe":  # its configs have that key, and its code does not read it
        return (window,) * layers
    layer_types = keys.take("layer_types", list[str] | None)
    if layer_types is None:
        return tuple(window if layer in sliding else None for layer in range(layers))
    if len(layer_types) != layers:
        reason = f"it needs one entry for each of the {layers} layers"
        keys.refuse("layer_types", reason, given=["num_hidden_layers"])
    known = {"full_attention": None} | ({"sliding_attention": window} if window else {})
    for layer_type in layer_types:
        if layer_type not in known:
            keys.refuse("layer_types", f"{layer_type!r} is not one of {list(known)}")
    return tuple(map(known.get, layer_types))


def _read_experts(keys: ConfigKeys, layers: int, intermediate_size: int) -> ExpertConfig | None:
    if keys.family not in ("gpt_oss", "mixtral", "qwen3_moe"):
        return None
    count = keys.take("num_local_experts", Count, keys.take("num_experts", Any))
    chosen = keys.take("num_experts_per_tok", Count)
    if chosen > count:
        keys.refuse("num_experts_per_tok", f"there are only {count} experts", ["num_local_experts"])
    experts = ExpertConfig(
        count=count,
        chosen=chosen,
        inner_size=intermediate_size,
        normalized=True,
        layers=tuple(range(layers)),
    )
    if keys.family == "mixtral":
        return experts
    if keys.family == "gpt_oss":
        if keys.take("experts_per_token", Count, chosen) != chosen:
            reason = "it differs from `num_experts_per_tok`"
            keys.refuse("experts_per_token", reason, given=["num_experts_per_tok"])
        limit = keys.take("swiglu_limit", Positive, 7.0)
        return replace(experts, swiglu_limit=limit, mxfp4=_read_mxfp4(keys))
    every = keys.take("decoder_sparse_step", Count, 1)
    dense = keys.take("mlp_only_layers", list[int] | None) or []
    return replace(
        experts,
        inner_size=keys.take("moe_intermediate_size", Count),
        normalized=keys.take("norm_topk_prob", bool, False),
        layers=tuple(layer for layer in range(every - 1, layers, every) if layer not in dense),
    )


def _read_mxfp4(keys: ConfigKeys) -> bool:
    """Only experts are read as MXFP4, so a checkpoint that packs more lacks a tensor by name."""
    quantization = keys.take("quantization_config", dict | None)
    if quantization and quantization.get("quant_method") != "mxfp4":
        keys.refuse("quantization_config", "only the `quant_method` 'mxfp4' is supported")
    return bool(quantization)


def _read_eos(keys: ConfigKeys, folder: Path, vocab_size: int) -> frozenset[int]:
    """A fine-tune often names the token that ends its turns in its tokenizer alone."""
    path = folder / "generation_config.json"
    generation = read_json(path) if path.exists() else {}
    found: set[int] = set()
    for value in (keys.take("eos_token_id", Any), generation.get("eos_token_id")):
        ids = keys.convert("eos_token_id", value, int | list[int] | None)
        found.update([ids] if isinstance(ids, int) else ids or [])
    if (token := tokenizer_eos_id(folder)) is not None and token < vocab_size:
        found.add(token)
    return frozenset(found)
