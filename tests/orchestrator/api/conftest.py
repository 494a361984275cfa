import pytest

from tests.support.scripted_pools import front_door, scripted_service


@pytest.fixture(scope="session")
def shared_door():
    with front_door(scripted_service()) as door:
        yield door


@pytest.fixture
def door(shared_door):
    shared_door.pools.reset()
    return shared_door
