"""Reads a safetensors checkpoint, and checks it against what the decoder asks for."""

import re
from pathlib import Path
from typing import Any

import torch
import xxhash
from safetensors import SafetensorError, safe_open
from torch import Tensor

from engine_core.loading.model_files import DECODER_PREFIXES
from wire_protocol.errors import StartupError

FLOAT_TYPES = (torch.bfloat16, torch.float16, torch.float32)
FP16_MAX = torch.finfo(torch.float16).max
# Quantizers add these: a shape that the config gives, and fixed scales for activations and KV.
_UNNEEDED = re.compile(
    r".*\.(weight_shape|(input|output|activation|input_global|[qkv]|kv|prob)_scale"
    r"|(input|output|[qkv])_zero_point)"
)

Shape = tuple[int, ...]

# These models are served as text models.
UNUSED_TOWERS = re.compile(
    r"(model\.)?(vision_tower|vision_embedder|embed_vision|multi_modal_projector"
    r"|audio_tower|embed_audio)\."
)


class Checkpoint:
    """Its tensors are views of the mapped files: only what is copied from them is ever read."""

    def __init__(self, paths: list[Path], unused: tuple[str, ...] = ()) -> None:
        """Tensors whose names start with one of `unused` are left out."""
        self._files: dict[str, tuple[Any, str]] = {}
        for path in paths:
            try:
                file: Any = safe_open(path, framework="pt")
            except (OSError, SafetensorError) as error:
                raise StartupError(f"Cannot read the weights in {path}: {error}") from error
            for stored in file.keys():  # noqa: SIM118 (not a dict)
                name = _plain_name(stored)
                if name.startswith(unused) or UNUSED_TOWERS.match(name):
                    continue
                if not name.endswith("rotary_emb.inv_freq"):  # Old checkpoints saved it.
                    self._files[name] = file, stored
        self._unread = dict.fromkeys(name for name in self._files if not _UNNEEDED.fullmatch(name))

    def __contains__(self, name: str) -> bool:
        return name in self._files

    def take(self, name: str, *shape: int) -> Tensor:
        """Returns a tensor of floats, and raises if it is missing or has another shape."""
        tensor = self._take(name, FLOAT_TYPES)
        if tensor.shape != shape:
            raise _wrong_shape(name, tensor, shape)
        return tensor

    def take_packed(
        self, name: str, shape: Shape, dtypes: tuple[torch.dtype, ...], dummy: float | None = None
    ) -> Tensor:
        """Returns a quantized matrix's tensor, whose dimensions of 1 vary among quantizers.

        Dummy weights give it the first type, and fill it with `dummy`, or else at random.
        """
        tensor = self._take(name, dtypes)
        if tensor.squeeze().shape != tuple(size for size in shape if size != 1):
            raise _wrong_shape(name, tensor, shape)
        return tensor.view(shape)

    def state_of(self, module: torch.nn.Module, prefix: str) -> dict[str, Tensor]:
        wanted = module.state_dict().items()
        return {name: self.take(prefix + name, *tensor.shape) for name, tensor in wanted}

    def refuse_the_rest(self) -> None:
        """Raises if a tensor was not taken. As layers repeat, it names only one of each kind."""
        kinds = {re.sub(r"\d+", "", name): name for name in reversed(self._unread)}
        if names := ", ".join(sorted(kinds.values())):
            raise StartupError(f"The checkpoint has tensors that would go unused: {names}.")

    def digest(self, part: int, parts: int) -> int:
        """Checks and hashes a share of the tensors. All shares XOR to one value for any `parts`."""
        digest = 0
        for name in sorted(self._files)[part::parts]:
            tensor = self._view(name)
            if not _fits(name, tensor):
                raise StartupError(f"The tensor {name} has values that do not fit 16-bit floats.")
            content = tensor.flatten().view(torch.uint8).numpy().data
            digest ^= xxhash.xxh3_128_intdigest(content, seed=_seed(name))
        return digest

    def _take(self, name: str, dtypes: tuple[torch.dtype, ...]) -> Tensor:
        if name not in self._files:
            raise StartupError(f"The checkpoint lacks the tensor {name}.")
        self._unread.pop(name, None)
        tensor = self._view(name)
        if tensor.dtype not in dtypes:
            raise StartupError(f"The tensor {name} has the unsupported type {tensor.dtype}.")
        return tensor

    def _view(self, name: str) -> Tensor:
        file, stored = self._files[name]
        tensor: Tensor = file.get_tensor(stored)
        return tensor


class RandomCheckpoint(Checkpoint):
    """The weights of `--load-format dummy`. A tensor's name is its seed, so that ranks agree."""

    def __init__(self, device: torch.device) -> None:
        super().__init__([])
        self._generator = torch.Generator(device)

    def take(self, name: str, *shape: int) -> Tensor:
        generator = self._generator.manual_seed(_seed(name))
        tensor = torch.empty(shape, dtype=torch.bfloat16, device=generator.device)
        if len(shape) < 2:
            return tensor.fill_(not name.endswith(("bias", "sinks")))  # Norms and scales are ones.
        bound = (3 * shape[0] / tensor.numel()) ** 0.5  # This makes outputs as large as inputs.
        return tensor.uniform_(-bound, bound, generator=generator)

    def take_packed(
        self, name: str, shape: Shape, dtypes: tuple[torch.dtype, ...], dummy: float | None = None
    ) -> Tensor:
        generator = self._generator.manual_seed(_seed(name))
        tensor = torch.empty(shape, dtype=dtypes[0], device=generator.device)
        if dummy is not None:
            return tensor.fill_(dummy)
        content = tensor.view(torch.uint8).random_(generator=generator)
        if tensor.dtype == torch.float8_e4m3fn:
            content &= 0xBF  # This leaves values below 2, and no NaN.
        return tensor


def _wrong_shape(name: str, tensor: Tensor, shape: Shape) -> StartupError:
    return StartupError(
        f"The tensor {name} has the shape {list(tensor.shape)}, "
        f"but the config implies {list(shape)}."
    )


def _fits(name: str, tensor: Tensor) -> bool:
    """Kernels read narrow floats by their bits, so they would take a NaN for a large number."""
    if tensor.dtype in FLOAT_TYPES:
        limit = torch.finfo(torch.float32).max if name.endswith("global_scale") else FP16_MAX
        return all(abs(float(bound)) <= limit for bound in tensor.aminmax())
    is_e4m3 = tensor.dtype == torch.float8_e4m3fn
    if not is_e4m3 and not (tensor.itemsize == 1 and "scale" in name):
        return True
    content = tensor.flatten().view(torch.uint8).numpy()
    return bool(content.max() < 0xFF and not (is_e4m3 and content.view("i1").max() == 0x7F))


def _plain_name(stored: str) -> str:
    for prefix, plain in DECODER_PREFIXES.items():
        if stored.startswith(prefix):
            return plain + stored.removeprefix(prefix)
    return stored


def _seed(name: str) -> int:
    return xxhash.xxh32_intdigest(name.encode())
