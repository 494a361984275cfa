"""Small copies between the host and a device that wait for nothing. On a CPU they copy nothing."""

import numpy as np
import torch
from torch import Tensor


def upload(values: np.ndarray, device: torch.device) -> Tensor:
    """Copies to the device. torch reuses the pinned copy only once the stream has read it."""
    tensor = torch.from_numpy(values)
    return tensor if device.type == "cpu" else tensor.pin_memory().to(device, non_blocking=True)


def upload_indices(values: list[int], device: torch.device) -> Tensor:
    return upload(np.array(values, np.int64), device)


def download(tensor: Tensor) -> Tensor:
    """Copies to the host. Read the result only once the device has reached this point."""
    return tensor.to("cpu", non_blocking=True)
