"""Reads a safetensors checkpoint, and checks it against what the decoder asks for."""

from pathlib import Path
from typing import Any

import torch
import xxhash
from safetensors import SafetensorError, safe_open
from torch import Tensor

from engine_core.model_files import weight_files
from engine_core.ops.interface import Projection
from wire_protocol.errors import StartupError

FLOAT_TYPES = (torch.bfloat16, torch.float16, torch.float32)
FP16_MAX = torch.finfo(torch.float16).max


class Checkpoint:
    """Its tensors are views of the mapped files, so keep only copies of them."""

    def __init__(self, folder: Path) -> None:
        self._unread: dict[str, tuple[Any, str]] = {}
        self._hash = xxhash.xxh3_128()
        for path in weight_files(folder):
            try:
                file = safe_open(path, framework="pt")
            except (OSError, SafetensorError) as error:
                raise StartupError(f"Cannot read the weights in {path}: {error}") from error
            for stored in file.keys():  # noqa: SIM118 (not a dict)
                # A model with a vision tower keeps its decoder one level down.
                self._unread[stored.replace("model.text_model.", "model.")] = file, stored

    def __contains__(self, name: str) -> bool:
        return name in self._unread

    def take(self, name: str, *shape: int) -> Tensor:
        if name not in self._unread:
            raise StartupError(f"The checkpoint lacks the tensor {name}.")
        file, stored = self._unread.pop(name)
        tensor: Tensor = file.get_tensor(stored)
        if tensor.shape != shape:
            raise StartupError(
                f"The tensor {name} has the shape {list(tensor.shape)}, "
                f"but the config implies {list(shape)}."
            )
        if tensor.dtype not in FLOAT_TYPES:
            raise StartupError(f"The tensor {name} has the unsupported type {tensor.dtype}.")
        if not all(abs(float(bound)) <= FP16_MAX for bound in tensor.aminmax()):
            raise StartupError(f"The tensor {name} has values that do not fit 16-bit floats.")
        self._hash.update(tensor.flatten().view(torch.uint8).numpy().data)
        return tensor

    def projection(self, name: str, outputs: int, inputs: int, bias: bool) -> Projection:
        weight = self.take(f"{name}.weight", outputs, inputs)
        return Projection(weight, self.take(f"{name}.bias", outputs) if bias else None)

    def state_of(self, module: torch.nn.Module, prefix: str) -> dict[str, Tensor]:
        wanted = module.state_dict().items()
        return {name: self.take(prefix + name, *tensor.shape) for name, tensor in wanted}

    def finish(self) -> str:
        """Refuses any tensor that was not taken, and returns a digest of those that were."""
        for name in self._unread:
            if not name.endswith("rotary_emb.inv_freq"):  # old checkpoints saved this buffer
                raise StartupError(f"The checkpoint has a tensor that would go unused: {name}.")
        return self._hash.hexdigest()
