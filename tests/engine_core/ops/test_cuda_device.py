"""`Gpu` itself, over stand-ins for torch's calls into CUDA."""

import contextlib
import gc
from unittest.mock import MagicMock

import pytest
import torch

from engine_core.ops.cuda.device import Gpu
from wire_protocol.errors import StartupError


@pytest.fixture
def cuda(monkeypatch):
    fake = MagicMock(torch.cuda)
    fake.device_count.return_value = 1
    fake.get_device_properties.return_value = MagicMock(major=9, minor=0)
    fake.graph.return_value = contextlib.nullcontext()
    monkeypatch.setattr(torch, "cuda", fake)
    return fake


def test_a_driver_that_torch_cannot_use_stops_the_start_with_one_line(cuda):
    cuda.set_device.side_effect = RuntimeError("The NVIDIA driver is too old.\nA trace")
    with pytest.raises(StartupError, match=r"--device cpu.* too old\.$"):
        Gpu(0)


def test_nothing_is_collected_during_a_capture(cuda):
    collecting = []
    Gpu(0).capture(lambda: collecting.append(gc.isenabled()))
    assert collecting == [True, False] and gc.isenabled()
