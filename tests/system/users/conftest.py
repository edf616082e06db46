import pytest

import pinfold
from tests.support.server import TINY
from tests.system.cli.conftest import cli as cli


@pytest.fixture(scope="session")
def client(server):
    return pinfold.Client(url=server.url, token=server.token)


@pytest.fixture
def tiny(client):
    with pinfold.Sandbox.create(image=TINY, client=client) as sandbox:
        yield sandbox


@pytest.fixture
def sandbox(client):
    with pinfold.Sandbox.create(client=client) as sandbox:
        yield sandbox
