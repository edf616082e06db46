import pytest

import pinfold
from pinfold.workspace.transfer import Transfers
from tests.system.transfer.projects import Pane, repository


@pytest.fixture(scope="session")
def transfer_client(server):
    return pinfold.Client(url=server.url, token=server.token)


@pytest.fixture(scope="module")
def sandbox(transfer_client):
    with pinfold.Sandbox.create(client=transfer_client, timeout="30m") as sandbox:
        yield sandbox


@pytest.fixture(autouse=True)
def _git_settings(tmp_path, monkeypatch):
    (tmp_path / "gitconfig").write_text("[user]\nname = Dev\nemail = dev@example.com\n")
    monkeypatch.setenv("GIT_CONFIG_GLOBAL", str(tmp_path / "gitconfig"))


@pytest.fixture
def state(tmp_path):
    return tmp_path / "sta:te"


@pytest.fixture
def transfers(state):
    return Transfers(state)


@pytest.fixture
def root(tmp_path):
    return tmp_path / "my project"


@pytest.fixture
def start(sandbox, state, root):
    """Uploads `root`, which is first made a repository of `files` if there are any."""

    def start(files=None, **options):
        return Pane.start(sandbox, state, repository(root, files) if files else root, **options)

    return start
