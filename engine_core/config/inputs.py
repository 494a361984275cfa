"""The parts of a model's config that say what it takes besides token ids. Free of torch."""

from pathlib import Path
from typing import Annotated, Any, Literal, TypeVar

import msgspec

from engine_core.config.keys import Count
from engine_core.loading.model_files import read_json
from wire_protocol.errors import StartupError

T = TypeVar("T")
HookField = Literal["input_multi_ids", "input_extra_infos"]

VISION_ARCHITECTURE = "Idefics3ForConditionalGeneration"
NEEDS_VISION_EXTRA = "This model takes images, which needs: pip install 'twinpool[vision]'"
CHANNELS = 3

# These are served as text models. Each has the `model_type` of a `text_config` that names none.
TEXT_ONLY_ARCHITECTURES = {
    "Gemma3ForConditionalGeneration": "gemma3_text",
    "Gemma4ForConditionalGeneration": "gemma4_text",
    "Gemma4UnifiedForConditionalGeneration": "gemma4_unified_text",
    "Mistral3ForConditionalGeneration": "mistral",
}

# Older transformers wrote all of these into a nested config. None changes a forward pass.
_NESTED_NOISE = {
    *("architectures", "chunk_size_feed_forward", "diversity_penalty", "do_sample"),
    *("early_stopping", "encoder_no_repeat_ngram_size", "is_decoder", "length_penalty"),
    *("max_length", "min_length", "neftune_noise_alpha", "no_repeat_ngram_size"),
    *("num_beam_groups", "num_beams", "num_return_sequences", "perceiver_config"),
    *("pixel_shuffle_factor", "repetition_penalty", "temperature", "top_k", "top_p", "typical_p"),
}
_OUTER_KEYS = ("tie_word_embeddings", "quantization_config", "input_hook", "eos_token_id")


class HookConfig(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    name: str
    takes: tuple[HookField, ...]
    options: dict[str, Any] = {}


class TowerConfig(msgspec.Struct, frozen=True):
    """The arguments of transformers' `Idefics3VisionConfig`, with its defaults."""

    hidden_size: Count = 1152
    intermediate_size: Count = 3072
    num_hidden_layers: Count = 12
    num_attention_heads: Count = 16
    num_channels: Literal[3] = 3
    image_size: Count = 224
    patch_size: Count = 32
    hidden_act: str = "gelu_pytorch_tanh"
    layer_norm_eps: float = 1e-6


class Edge(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    longest_edge: Annotated[int, msgspec.Meta(gt=0, le=4096)]


class Preprocessing(msgspec.Struct, frozen=True):
    """The keys of preprocessor_config.json, with transformers' defaults."""

    size: Edge = Edge(4 * 364)
    max_image_size: Edge = Edge(364)
    do_image_splitting: bool = True
    resample: Literal[0, 1, 2, 3, 4, 5] = 1  # This is Pillow's number for the filter.
    rescale_factor: float = 1 / 255
    image_mean: tuple[float, float, float] = (0.5, 0.5, 0.5)
    image_std: tuple[float, float, float] = (0.5, 0.5, 0.5)
    do_resize: bool = True
    do_rescale: bool = True
    do_normalize: bool = True


class VisionConfig(msgspec.Struct, frozen=True, kw_only=True):
    tower: TowerConfig = msgspec.field(name="vision_config")
    preprocessing: Preprocessing
    image_token_id: int = 128257
    scale_factor: Count = 2

    def __post_init__(self) -> None:
        steps = self.preprocessing
        if not (steps.do_resize and steps.do_rescale and steps.do_normalize):
            raise ValueError("`do_resize`, `do_rescale` and `do_normalize` must be true")
        if steps.max_image_size.longest_edge != self.tile_edge:
            raise ValueError("`max_image_size` must be the tower's `image_size`")
        if self.tile_edge % (self.tower.patch_size * self.scale_factor):
            raise ValueError("`patch_size` times `scale_factor` must divide `image_size`")

    @property
    def tile_edge(self) -> int:
        return self.tower.image_size

    @property
    def tile_tokens(self) -> int:
        return (self.tile_edge // (self.tower.patch_size * self.scale_factor)) ** 2

    @property
    def weight_bytes(self) -> int:
        """The size of the tower's layers in fp32, which is how a CPU runs them."""
        tower = self.tower
        layer = tower.hidden_size * (4 * tower.hidden_size + 2 * tower.intermediate_size)
        return 4 * tower.num_hidden_layers * layer


def split_config(
    folder: Path, content: dict[str, Any]
) -> tuple[dict[str, Any], VisionConfig | None, HookConfig | None]:
    """Splits config.json into the decoder's keys, the vision config and the input hook."""
    vision = None
    if content.get("model_type") == "idefics3":
        preprocessing = read_json(folder / "preprocessor_config.json")
        vision = _convert("vision_config", content | {"preprocessing": preprocessing}, VisionConfig)
        content = _text_config(content, "llama")
    elif model_type := TEXT_ONLY_ARCHITECTURES.get(architecture_of(content)):
        content = _text_config(content, model_type)
    hook = content.pop("input_hook", None)
    return content, vision, None if hook is None else _convert("input_hook", hook, HookConfig)


def architecture_of(content: dict[str, Any]) -> str:
    names = content.get("architectures") or content.get("model_type")
    return str(names[0] if isinstance(names, list) else names)


def _text_config(content: dict[str, Any], model_type: str) -> dict[str, Any]:
    nested = _convert("text_config", content.get("text_config"), dict[str, Any])
    # A switch that is off asks for nothing, and but for the outer keys, each is off by default.
    kept = {
        key: value
        for key, value in nested.items()
        if key in _OUTER_KEYS or (key not in _NESTED_NOISE and value is not False and value != {})
    }
    outer = {key: content[key] for key in _OUTER_KEYS if content.get(key) is not None}
    return {"model_type": model_type} | kept | outer


def _convert(key: str, value: Any, kind: type[T]) -> T:
    try:
        return msgspec.convert(value, kind)
    except msgspec.ValidationError as error:
        raise StartupError(f"Cannot honour `{key}` in the model's config: {error}.") from error
