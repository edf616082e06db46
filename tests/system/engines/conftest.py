import contextlib

import pytest

import pinfold
from tests.support.server import TINY
from tests.system.cli.conftest import cli as cli


@pytest.fixture(scope="session")
def client(server):
    return pinfold.Client(url=server.url, token=server.token)


@pytest.fixture(scope="session")
def microvm(client):
    """The engine's report. What this installs serves every server on the machine."""
    return pinfold.Engines.prepare_microvm(image=TINY, client=client)


@pytest.fixture(scope="module", params=["container", "microvm"])
def engine(request):
    if request.param == "microvm":
        request.getfixturevalue("microvm")
    return request.param


@pytest.fixture
def make(client, microvm):
    """Creates microVMs of the tiny image, all of one size, so that they share a template."""
    with contextlib.ExitStack() as stack:

        def create(**options):
            usual = {"engine": "microvm", "client": client}
            usual |= {} if "snapshot" in options else {"image": TINY}
            return stack.enter_context(pinfold.Sandbox.create(**usual | options))

        yield create
