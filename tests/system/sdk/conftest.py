import uuid

import pytest

import pinfold
from tests.support.relay import Relay
from tests.support.server import TINY
from tests.system.sdk.flavours import ASYNC, SYNC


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
def name(client):
    """A prefix for the names of sandboxes and drives, which are deleted after the test."""
    name = f"sdk-{uuid.uuid4().hex[:8]}"
    yield name
    for sandbox in pinfold.Sandbox.list(prefix=name, client=client):
        sandbox.delete(snapshots="all")
    for drive in pinfold.Drive.list(prefix=name, client=client):
        drive.delete()


@pytest.fixture
def tiny(sdk, client):
    """Creates a sandbox of the tiny image."""
    return lambda *name, **options: sdk.Sandbox.create(*name, image=TINY, client=client, **options)


@pytest.fixture
def relay(server):
    with Relay(server.url) as relay:
        yield relay


@pytest.fixture
def relayed_client(server, relay):
    return pinfold.Client(url=relay.url, token=server.token)
