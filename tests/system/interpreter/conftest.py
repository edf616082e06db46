import pytest

import pinfold


@pytest.fixture(scope="module")
def client(server):
    return pinfold.Client(url=server.url, token=server.token)


@pytest.fixture(scope="module")
def shared(client):
    """One sandbox for the tests that leave its default kernel running. Its network is denied."""
    with pinfold.Sandbox.create(client=client, timeout="30m") as sandbox:
        yield sandbox


@pytest.fixture
def sandbox(client):
    with pinfold.Sandbox.create(client=client) as sandbox:
        yield sandbox
