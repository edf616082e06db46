import pytest

import pinfold
from tests.support.server import TINY


@pytest.fixture
def client(server):
    return pinfold.Client(url=server.url, token=server.token)


@pytest.fixture
def sandbox(client):
    with pinfold.Sandbox.create(image=TINY, client=client) as sandbox:
        yield sandbox
