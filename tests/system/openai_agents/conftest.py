import agents
import pytest

import pinfold
from pinfold.integrations.openai_agents import PinfoldSandboxClient

agents.set_tracing_disabled(True)


@pytest.fixture(scope="module")
def sdk_client(server):
    client = pinfold.Client(url=server.url, token=server.token)
    yield client
    for sandbox in pinfold.Sandbox.list(prefix="openai-agents-", client=client):
        sandbox.delete(snapshots="all")


@pytest.fixture
def client(sdk_client):
    return PinfoldSandboxClient(client=sdk_client)
