import pytest

import pinfold
from tests.support.fixtures.transfer import _git_settings as _git_settings
from tests.support.fixtures.transfer import root as root
from tests.support.fixtures.transfer import state as state
from tests.support.fixtures.transfer import transfers as transfers
from tests.support.projects import Pane, repository


@pytest.fixture(scope="session")
def transfer_client(server):
    return pinfold.Client(url=server.url, token=server.token)


@pytest.fixture(scope="module")
def sandbox(transfer_client):
    with pinfold.Sandbox.create(client=transfer_client, timeout="30m") as sandbox:
        yield sandbox


@pytest.fixture
def start(sandbox, state, root):
    """Uploads `root`, which is first made a repository of `files` if there are any."""

    def start(files=None, **options):
        return Pane.start(sandbox, state, repository(root, files) if files else root, **options)

    return start
