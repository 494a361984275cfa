import pytest

from tests.support.images import make_tiny_idefics3


@pytest.fixture(scope="session")
def folder(tmp_path_factory):
    return make_tiny_idefics3(tmp_path_factory.mktemp("idefics3"))
