"""The real `pinfold` executable, pointed at the test server."""

import uuid

import pytest

import pinfold
from tests.support.cli import Cli


@pytest.fixture
def cli(server):
    cli = Cli(server.env)
    yield cli
    for process in cli.spawned:
        with process:
            process.kill()


@pytest.fixture
def unique():
    return f"cli-{uuid.uuid4().hex[:8]}"


@pytest.fixture
def client(server):
    return pinfold.Client(url=server.url, token=server.token)


@pytest.fixture
def sandbox(client, unique):
    """The name of a running sandbox."""
    with pinfold.Sandbox.create(unique, client=client):
        yield unique
