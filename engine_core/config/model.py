"""What a model's config.json asks for, or a refusal that names what we would not honour."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

from engine_core.config.decoder import DecoderConfig, read_decoder
from engine_core.config.inputs import HookConfig, VisionConfig, split_config
from engine_core.config.keys import ConfigKeys, overridden
from engine_core.config.quant_methods import read_quantization
from engine_core.config.quantization import (
    BYTES_PER_WEIGHT,
    UNQUANTIZED,
    CheckpointQuantization,
    WeightFormat,
)
from engine_core.config.registry import find_family
from engine_core.config.rope import for_context
from engine_core.loading.eos_token import tokenizer_eos_id
from engine_core.loading.model_files import read_json

# These keys change nothing in a forward pass.
HARMLESS_KEYS = {
    "architectures",
    "attention_dropout",
    "bos_token_id",
    "cache_implementation",
    "chunk_size_feed_forward",
    "dtype",
    "gradient_checkpointing",
    "id2label",
    "initial_context_length",
    "initializer_range",
    "name_or_path",
    "is_llama_config",
    "label2id",
    "max_sequence_length",
    "model_name",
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

# These keys are accepted only with the value under which they ask for nothing special.
NEUTRAL_VALUES: dict[str, Any] = {
    "attention_bias": False,
    "hidden_act": "silu",
    "is_causal": True,
    "is_encoder_decoder": False,
    "mlp_bias": False,
    "partial_rotary_factor": 1.0,
    "rope_interleaved": False,
    "shared_expert_intermediate_size": 0,
    "use_mrope": False,
    "use_sliding_window": False,
}


@dataclass(frozen=True, kw_only=True)
class ModelConfig(DecoderConfig):
    family: str  # This is its `model_type` in the registry.
    eos_token_ids: frozenset[int]
    vision: VisionConfig | None = None
    input_hook: HookConfig | None = None
    quantization: str | None = None  # Matrices of floats are rounded to this format as they load.
    checkpoint_quantization: CheckpointQuantization | None = None

    @classmethod
    def load(
        cls,
        folder: Path,
        quantization: str | None = None,
        overrides: Mapping[str, Any] | None = None,
        max_model_len: int | None = None,
    ) -> Self:
        """`overrides` replace keys of config.json, and are checked like them.

        `max_model_len` is the context that the user asked for, by which LongRoPE picks its factors.
        """
        content = overridden(read_json(folder / "config.json"), overrides or {})
        content, vision, input_hook = split_config(folder, content)
        family = find_family(content)
        keys = ConfigKeys(family.model_type, family.respell({**family.defaults, **content}))
        decoder = family.read(keys, read_decoder(keys, family))
        rope, max_positions = for_context(decoder.rope, decoder.max_positions, max_model_len)
        decoder = replace(decoder, rope=rope, max_positions=max_positions)
        if input_hook and decoder.layer_input_size:
            keys.refuse("input_hook", "a model with per-layer embeddings takes only tokens")
        config = cls(
            **vars(decoder),
            family=family.model_type,
            eos_token_ids=_read_eos(keys, folder, decoder.vocab_size),
            vision=vision,
            input_hook=input_hook,
            quantization=quantization,
            checkpoint_quantization=read_quantization(keys, folder),
        )
        implied = {"qkv_bias": config.qkv_bias, "use_qk_norm": config.qk_norm}
        neutral = {**NEUTRAL_VALUES, **implied, **family.neutral, "model_type": config.family}
        keys.finish({*HARMLESS_KEYS, *family.harmless}, neutral)
        return config

    @property
    def computation(self) -> str:
        """A text that is equal for configs that compute the same from the same weights."""
        return repr(replace(self, eos_token_ids=frozenset(), max_positions=0))

    @property
    def linear_format(self) -> str:
        return self.quantization or UNQUANTIZED

    @property
    def vocabulary_format(self) -> str:
        """The weight format of the embeddings and the head, which only int8 covers."""
        return "int8" if self.quantization == "int8" else UNQUANTIZED

    @property
    def weight_bytes(self) -> int:
        """The size of the matrices in the formats in which they are held, and of a vision tower."""
        layers = sum(map(self._layer_bytes, range(self.layers)))
        head: float = self.vocab_size * BYTES_PER_WEIGHT[self.vocabulary_format]
        if not self.tied_embeddings:
            head = self.vocab_size * self._bytes_per_weight("lm_head", self.vocabulary_format)
        tower = self.vision.weight_bytes if self.vision else 0
        return int(self.hidden_size * (layers + head)) + self.lookup_bytes + tower

    @property
    def lookup_bytes(self) -> int:
        """The size of the embeddings that are only looked up, and so cost a step nothing."""
        width = self.input_width - (self.hidden_size if self.tied_embeddings else 0)
        return int(self.vocab_size * width * BYTES_PER_WEIGHT[self.vocabulary_format])

    def format_of(self, module: str) -> WeightFormat | None:
        """Returns the format that the checkpoint's config gives a module, or None for floats."""
        quantization = self.checkpoint_quantization
        return quantization.format_of(module) if quantization else None

    def _bytes_per_weight(self, module: str, of_floats: str) -> float:
        form = self.format_of(module)
        return form.bytes_per_weight if form else BYTES_PER_WEIGHT[of_floats]

    def _layer_bytes(self, layer: int) -> float:
        """Returns the size of a layer's matrices, divided by the hidden size."""
        spec, experts = self.cache_specs[layer], self.experts
        queries, keys = self.heads * spec.head_dim, spec.stored_heads * spec.head_dim
        widths = {
            "self_attn.q_proj": queries + 2 * keys,
            "self_attn.o_proj": queries,
            "mlp.up_proj": 2 * self.mlp_size(layer),
            "mlp.down_proj": self.mlp_size(layer),
            "per_layer_projection": 3 * self.layer_input_size,
        }
        router = 0
        if experts and self.has_experts(layer):
            widths[experts.module] = 3 * experts.count * experts.inner_size
            router = experts.count * BYTES_PER_WEIGHT[UNQUANTIZED]
        return router + sum(
            width * self._bytes_per_weight(f"model.layers.{layer}.{module}", self.linear_format)
            for module, width in widths.items()
        )


def _read_eos(keys: ConfigKeys, folder: Path, vocab_size: int) -> frozenset[int]:
    """Includes the tokenizer's EOS, as a fine-tune often names its end of turn only there."""
    path = folder / "generation_config.json"
    generation = read_json(path) if path.exists() else {}
    found: set[int] = set()
    for value in (keys.take("eos_token_id", Any), generation.get("eos_token_id")):
        ids = keys.convert("eos_token_id", value, int | list[int] | None)
        found.update([ids] if isinstance(ids, int) else ids or [])
    if (token := tokenizer_eos_id(folder)) is not None and token < vocab_size:
        found.add(token)
    return frozenset(found)
