"""Idefics3's vision tower, from transformers: one tile's pixels in, its embeddings out."""

import msgspec
import torch
from torch import Tensor

from engine_core.config.inputs import CHANNELS, NEEDS_VISION_EXTRA, VisionConfig
from engine_core.loading.weights import Checkpoint
from wire_protocol.errors import StartupError
from wire_protocol.request import WireTensor


class VisionTower:
    """Its weights stay in the mapped checkpoint until the first tile, so decode ranks hold none."""

    def __init__(
        self, config: VisionConfig, hidden_size: int, checkpoint: Checkpoint, like: Tensor
    ) -> None:
        self._like = like
        self._parts = _without_weights(config, hidden_size)
        self._parts.load_state_dict(checkpoint.state_of(self._parts, "model."), assign=True)
        steps = config.preprocessing
        self._rescale = steps.rescale_factor
        self._mean = torch.tensor(steps.image_mean).view(CHANNELS, 1, 1)
        self._std = torch.tensor(steps.image_std).view(CHANNELS, 1, 1)

    def encode(self, pixels: WireTensor, threads: int) -> Tensor:
        dtype = getattr(torch, pixels.dtype)
        values = torch.frombuffer(bytearray(pixels.data.data), dtype=dtype).view(pixels.shape)
        if dtype == torch.uint8:
            values = (values * self._rescale - self._mean) / self._std
        usual_threads = torch.get_num_threads()
        torch.set_num_threads(threads)
        try:
            parts = self._parts.to(self._like)
            patches = parts["vision_model"](values[None].to(self._like)).last_hidden_state
            embeddings: Tensor = parts["connector"](patches)[0]
        finally:
            torch.set_num_threads(usual_threads)
        return embeddings


def _without_weights(config: VisionConfig, hidden_size: int) -> torch.nn.ModuleDict:
    try:
        from transformers.models.idefics3 import configuration_idefics3, modeling_idefics3
    except ImportError as error:
        raise StartupError(NEEDS_VISION_EXTRA) from error

    tower = configuration_idefics3.Idefics3VisionConfig(**msgspec.structs.asdict(config.tower))
    whole = configuration_idefics3.Idefics3Config(
        vision_config=tower,
        text_config={"model_type": "llama", "hidden_size": hidden_size, "num_attention_heads": 1},
        scale_factor=config.scale_factor,
    )
    with torch.device("meta"):
        parts = {
            "vision_model": modeling_idefics3.Idefics3VisionTransformer(tower),
            "connector": modeling_idefics3.Idefics3Connector(whole),  # type: ignore[no-untyped-call]
        }
    return torch.nn.ModuleDict(parts).eval()
