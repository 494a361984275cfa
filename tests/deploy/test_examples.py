import pytest

from tests.deploy.processes import ROOT
from wire_protocol.config.sources import load_settings

EXAMPLES = sorted(p for p in (ROOT / "deploy/ray").glob("*.yaml") if p.stem != "runtime-env")


@pytest.mark.parametrize("path", EXAMPLES, ids=lambda path: path.stem)
def test_each_example_loads_and_is_in_the_manual(path):
    settings = load_settings({}, {}, path)
    assert settings.prefill and settings.decode and not (settings.api_key or settings.no_auth)
    assert f"`{path.name}`" in (ROOT / "docs/deployment.md").read_text()


def test_the_cuda_image_looks_for_the_driver_where_gke_mounts_it():
    recipe = (ROOT / "deploy/docker/Dockerfile.cuda").read_text()
    assert "\nENV LD_LIBRARY_PATH=/usr/local/nvidia/lib64" in recipe
    assert recipe.index("ln -s /usr/local/nvidia/bin/nvidia-smi") < recipe.index("\nUSER ")
