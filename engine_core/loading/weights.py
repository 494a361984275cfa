"""Reads a safetensors checkpoint, and checks it against what the decoder asks for."""

import math
import re
from abc import ABC, abstractmethod
from pathlib import Path
from typing import Any

import torch
import xxhash
from safetensors import SafetensorError, safe_open
from torch import Tensor

from engine_core.loading.model_files import weight_files
from engine_core.ops.interface import MXFP4_BLOCK, Projection
from wire_protocol.errors import StartupError

FLOAT_TYPES = (torch.bfloat16, torch.float16, torch.float32)
PACKED_SUFFIXES = ("_blocks", "_scales")  # of the tensors of bytes that hold MXFP4
E2M1_RMS = 2.9  # of random codes
FP16_MAX = torch.finfo(torch.float16).max


class Checkpoint(ABC):
    @abstractmethod
    def __contains__(self, name: str) -> bool: ...

    @abstractmethod
    def take(self, name: str, *shape: int) -> Tensor: ...

    @abstractmethod
    def refuse_the_rest(self) -> None:
        """Raises if a tensor was not taken."""

    @abstractmethod
    def digest(self, part: int, parts: int) -> int:
        """Checks a share of the tensors. The XOR of all the shares is the same for any `parts`."""

    def projection(self, name: str, outputs: int, inputs: int, bias: bool = False) -> Projection:
        weight = self.take(f"{name}.weight", outputs, inputs)
        return Projection(weight, self.take(f"{name}.bias", outputs) if bias else None)

    def mxfp4(self, name: str, experts: int, outputs: int, inputs: int) -> tuple[Tensor, Tensor]:
        """Returns the bytes of stacked matrices' values, and those of their scales."""
        shape = experts, outputs, inputs // MXFP4_BLOCK
        blocks = self.take(f"{name}_blocks", *shape, MXFP4_BLOCK // 2)
        return blocks.flatten(2), self.take(f"{name}_scales", *shape)

    def state_of(self, module: torch.nn.Module, prefix: str) -> dict[str, Tensor]:
        wanted = module.state_dict().items()
        return {name: self.take(prefix + name, *tensor.shape) for name, tensor in wanted}


class FileCheckpoint(Checkpoint):
    """Its tensors are views of the mapped files: only what is copied from them is ever read."""

    def __init__(self, folder: Path) -> None:
        self._files: dict[str, tuple[Any, str]] = {}
        for path in weight_files(folder):
            try:
                file: Any = safe_open(path, framework="pt")
            except (OSError, SafetensorError) as error:
                raise StartupError(f"Cannot read the weights in {path}: {error}") from error
            for stored in file.keys():  # noqa: SIM118 (not a dict)
                if not stored.endswith("rotary_emb.inv_freq"):  # old checkpoints saved this buffer
                    # A model with a vision tower keeps its decoder one level down.
                    self._files[stored.replace("model.text_model.", "model.")] = file, stored
        self._unread = dict.fromkeys(self._files)

    def __contains__(self, name: str) -> bool:
        return name in self._files

    def take(self, name: str, *shape: int) -> Tensor:
        if name not in self._files:
            raise StartupError(f"The checkpoint lacks the tensor {name}.")
        self._unread.pop(name, None)
        tensor = self._view(name)
        if tensor.shape != shape:
            raise StartupError(
                f"The tensor {name} has the shape {list(tensor.shape)}, "
                f"but the config implies {list(shape)}."
            )
        return tensor

    def refuse_the_rest(self) -> None:
        # Each layer repeats the same few, so one of each kind is named.
        kinds = {re.sub(r"\d+", "", name): name for name in reversed(self._unread)}
        if names := ", ".join(sorted(kinds.values())):
            raise StartupError(f"The checkpoint has tensors that would go unused: {names}.")

    def digest(self, part: int, parts: int) -> int:
        digest = 0
        for name in sorted(self._files)[part::parts]:
            tensor = self._view(name)
            if not all(abs(float(bound)) <= FP16_MAX for bound in tensor.aminmax()):
                raise StartupError(f"The tensor {name} has values that do not fit 16-bit floats.")
            content = tensor.flatten().view(torch.uint8).numpy().data
            digest ^= xxhash.xxh3_128_intdigest(content, seed=_seed(name))
        return digest

    def _view(self, name: str) -> Tensor:
        file, stored = self._files[name]
        tensor: Tensor = file.get_tensor(stored)
        if tensor.dtype not in ((torch.uint8,) if name.endswith(PACKED_SUFFIXES) else FLOAT_TYPES):
            raise StartupError(f"The tensor {name} has the unsupported type {tensor.dtype}.")
        return tensor


class RandomCheckpoint(Checkpoint):
    """For `--load-format dummy`. Each tensor follows from its name, so that ranks agree."""

    def __init__(self, device: torch.device) -> None:
        self._generator = torch.Generator(device)

    def __contains__(self, name: str) -> bool:
        return False

    def take(self, name: str, *shape: int) -> Tensor:
        dtype = torch.uint8 if name.endswith(PACKED_SUFFIXES) else torch.bfloat16
        tensor = torch.empty(shape, dtype=dtype, device=self._generator.device)
        generator = self._generator.manual_seed(_seed(name))
        if name.endswith("_blocks"):
            return tensor.random_(generator=generator)
        if name.endswith("_scales"):
            return tensor.fill_(127 - round(math.log2(E2M1_RMS * (shape[-1] * MXFP4_BLOCK) ** 0.5)))
        if len(shape) < 2:
            return tensor.fill_(name.endswith("weight"))  # a norm, or a bias
        bound = (3 * shape[0] / tensor.numel()) ** 0.5  # outputs are as large as inputs
        return tensor.uniform_(-bound, bound, generator=generator)

    def refuse_the_rest(self) -> None:
        pass

    def digest(self, part: int, parts: int) -> int:
        return 0


def _seed(name: str) -> int:
    return xxhash.xxh32_intdigest(name.encode())
