import pytest

from tests.support.scripted_pools import http_endpoint, scripted_service


@pytest.fixture(scope="session")
def shared_endpoint():
    with http_endpoint(scripted_service()) as endpoint:
        yield endpoint


@pytest.fixture
def endpoint(shared_endpoint):
    shared_endpoint.pools.reset()
    return shared_endpoint
