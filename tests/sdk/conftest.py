import pytest

import pinfold
from tests.sdk.flavours import ASYNC, SYNC
from tests.sdk.relay import Relay


@pytest.fixture(params=[SYNC, ASYNC], ids=["sync", "async"])
def sdk(request):
    return request.param


@pytest.fixture
def client(server):
    return pinfold.Client(url=server.url, token=server.token)


@pytest.fixture
async def sandbox(sdk, client):
    async with await sdk.Sandbox.create(client=client) as sandbox:
        yield sandbox


@pytest.fixture
def sync_sandbox(client):
    with pinfold.Sandbox.create(client=client) as sandbox:
        yield sandbox


@pytest.fixture
def relay(server):
    with Relay(server.url) as relay:
        yield relay


@pytest.fixture
def relayed_client(server, relay):
    return pinfold.Client(url=relay.url, token=server.token)
