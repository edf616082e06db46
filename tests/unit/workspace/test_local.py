"""The factory, the state, and what is particular to a local directory."""

import os
import signal
from dataclasses import replace

import pytest

from pinfold import InvalidRequestError, UnavailableError
from pinfold.workspace import Source, WorkspaceLostError, WorkspaceState, connect

pytestmark = pytest.mark.anyio


async def test_a_bad_state_is_explained():
    for state, said in [
        ({"type": "cloud"}, "one of: local, pinfold"),
        ({"type": "local", "version": 2}, "newer Pinfold"),
        ({"type": "local", "sandboxName": "x"}, "sandboxName"),
        ({}, "'type'"),
        ({"type": "local"}, "needs a directory"),
        ({"type": "local", "directory": "/", "name": "../x"}, "letters"),
    ]:
        with pytest.raises(InvalidRequestError, match=said):
            await connect(state)


def test_a_login_in_the_url_is_refused_unquoted():
    for url in ("https://me:s3cret@forge.test/a", "https://s3cret@forge.test/a"):
        with pytest.raises(InvalidRequestError, match="git_token") as refusal:
            Source(url)
        assert "s3cret" not in str(refusal.value)


async def test_local_is_no_fallback(tmp_path, monkeypatch):
    monkeypatch.delenv("PINFOLD_URL", raising=False)
    monkeypatch.setenv("PINFOLD_HOME", str(tmp_path))
    with pytest.raises(UnavailableError):
        await connect(WorkspaceState("pinfold", directory=str(tmp_path)))


async def test_local_admits_that_it_isolates_nothing(opened, local_state):
    workspace = await opened(local_state)
    assert not workspace.isolated
    assert "no isolation" in workspace.describe()
    for option in ({"allow": []}, {"image": "x"}, {"user": "root"}, {"drives": {"/a": "b"}}):
        with pytest.raises(InvalidRequestError, match="no isolation"):
            await opened(local_state, **option)


async def test_commands_inherit_no_keys(opened, local_state, monkeypatch):
    for name in ("ANTHROPIC_API_KEY", "GITHUB_TOKEN", "PINFOLD_TOKEN", "UNHEARD_OF"):
        monkeypatch.setenv(name, "s3cret")
    workspace = await opened(local_state, git_token="s3cret")
    shown = (await workspace.exec("env; cat /proc/$PPID/environ")).stdout
    assert f"PATH={os.environ['PATH']}" in shown
    assert "s3cret" not in shown


async def test_a_command_whose_supervisor_dies_is_not_run_again(opened, local_state):
    workspace = await opened(local_state)
    line = "echo ran >> runs; echo $PPID; while echo >&2; do sleep .05; done"
    started = await workspace.start(line, key="k")
    while not (said := (await workspace.wait(started, timeout=0.02)).stdout):
        pass
    os.kill(int(said), signal.SIGKILL)
    assert (await workspace.exec(line, key="k")).status == "interrupted"
    assert await workspace.read_file("runs") == b"ran\n"


async def test_deleting_ends_daemons_and_keeps_the_files(opened, local_state, tmp_path):
    workspace = await opened(local_state)
    daemon = int((await workspace.exec("touch mine; setsid sleep 300 & echo $!")).stdout)
    await workspace.delete()
    with pytest.raises(ProcessLookupError):
        os.kill(daemon, 0)
    assert os.listdir(tmp_path / "work") == ["mine"]


async def test_a_directory_that_is_gone_is_not_made_again(opened, local_state):
    state = (await opened(local_state)).state
    os.rmdir(state.directory)
    with pytest.raises(WorkspaceLostError):
        await connect(replace(state, source=Source()))
