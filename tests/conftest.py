import os

import pytest

from orchestrator.launch.hardware import detect_gpus

pytest.register_assert_rewrite("tests.support.rig")

HAS_GPU = bool(detect_gpus())
if not HAS_GPU:
    os.environ["TRITON_INTERPRET"] = "1"  # read when Triton is imported, which torch may do


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not HAS_GPU:
        pytest.skip("there is no GPU")


@pytest.fixture
def emulated_gpu(monkeypatch):
    """Makes the device "cuda" run on CPU tensors, with its kernels in Triton's interpreter."""
    if HAS_GPU:
        pytest.skip("Triton compiles its kernels here")
    from tests.support.emulated_gpu import emulate

    return emulate(monkeypatch)


@pytest.fixture(params=["emulated", pytest.param("real", marks=pytest.mark.gpu)])
def gpu(request):
    if request.param == "emulated":
        return request.getfixturevalue("emulated_gpu")(0)
    from engine_core.ops.cuda.device import Gpu

    return Gpu(0)
