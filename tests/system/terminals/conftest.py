import pytest

import pinfold
from tests.support.server import TINY
from tests.support.tmux import Tmux


@pytest.fixture(scope="package")
def client(server):
    return pinfold.Client(url=server.url, token=server.token)


@pytest.fixture(scope="package")
def _sandbox(client):
    with pinfold.Sandbox.create(client=client, persistent=False, timeout="1h") as made:
        yield made


@pytest.fixture
def sandbox(_sandbox):
    yield _sandbox
    for terminal in _sandbox.terminals.list():
        terminal.close()


@pytest.fixture
def tmux_for(tmp_path):
    started = []

    def start(server):
        started.append(Tmux(tmp_path, server.env))
        return started[-1]

    yield start
    for each in started:
        each("kill-server")


@pytest.fixture
def tmux(tmux_for, server):
    return tmux_for(server)


@pytest.fixture
def private(start_server):
    """A server that the test may restart, and a sandbox on it."""
    server = start_server()
    client = pinfold.Client(url=server.url, token=server.token)
    return server, pinfold.Sandbox.create(client=client, image=TINY, persistent=False)
