import contextlib
import io
import sys
import uuid

import pytest
from mcp import Client, StdioServerParameters

import pinfold
from tests.support.oci import busybox_archive
from tests.support.server import TINY


class Model:
    """Calls tools through the official client."""

    def __init__(self, client):
        self.client = client

    async def call(self, tool, /, **arguments):
        result = await self.client.call_tool(tool, arguments)
        assert not result.is_error, result.content
        return result.content[0].text

    async def refused(self, tool, /, **arguments):
        result = await self.client.call_tool(tool, arguments)
        assert result.is_error, result.content
        return result.content[0].text


@pytest.fixture
def project(server, request):
    """A client for a project of this test's own, which is emptied afterwards."""
    token = server.token_for(f"mcp-{uuid.uuid4().hex[:8]}")
    client = pinfold.Client(url=server.url, token=token)
    yield client, {"PINFOLD_URL": server.url, "PINFOLD_TOKEN": token}
    for sandbox in pinfold.Sandbox.list(client=client):
        sandbox.delete(snapshots="all")
    for drive in pinfold.Drive.list(client=client):
        drive.delete()


@pytest.fixture
def client(project):
    return project[0]


@pytest.fixture
def tiny(client):
    pinfold.Images.import_archive(io.BytesIO(busybox_archive()), name=TINY, client=client)


@pytest.fixture
def environment(project):
    return project[1]


@pytest.fixture
def model_of():
    @contextlib.asynccontextmanager
    async def connected(transport, **options):
        async with Client(transport, **options) as client:
            yield Model(client)

    return connected


@pytest.fixture
def stdio(environment, model_of):
    def start(*flags, env=None, **options):
        parameters = StdioServerParameters(
            command=sys.executable,
            args=["-m", "pinfold", "mcp", *flags],
            env=environment | (env or {}),
        )
        return model_of(parameters, **options)

    return start
