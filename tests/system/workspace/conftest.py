import pytest

from pinfold.workspace import WorkspaceOptions, WorkspaceState, connect


@pytest.fixture
def environment(server, monkeypatch):
    """Where the SDK finds the shared server, here and in other processes."""
    monkeypatch.setenv("PINFOLD_URL", server.url)
    monkeypatch.setenv("PINFOLD_TOKEN", server.token)


@pytest.fixture
def local_state(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))
    (tmp_path / "work").mkdir()
    return WorkspaceState("local", directory=str(tmp_path / "work"))


@pytest.fixture
async def opened():
    """Connects, and deletes the workspace after the test."""
    workspaces = []

    async def open_(state, **options):
        workspaces.append(await connect(state, WorkspaceOptions(**options)))
        return workspaces[-1]

    yield open_
    for workspace in workspaces:
        await workspace.delete()
        await workspace.close()
