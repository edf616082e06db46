"""These pytest tests check what every backend must do. They need a shell in the workspace.

class TestMyBackend(WorkspaceConformance):
    @pytest.fixture
    def new_state(self):
        return WorkspaceState("mine")  # An empty workspace, deleted after each test.
"""

import asyncio
import json
import sys
from collections.abc import AsyncIterator
from dataclasses import replace

import pytest

from pinfold.model.errors import ConflictError, InvalidRequestError, NotFoundError, TooLargeError
from pinfold.workspace.interface import Hook, Hooks, Workspace, WorkspaceOptions, connect
from pinfold.workspace.records import WorkspaceLostError, WorkspaceState

_GATED = "echo ran >> runs; echo before; until [ -e go ]; do sleep 0.05; done; echo after; exit 3"
_ESCAPING = (
    "set -m 2>/dev/null; (setsid sleep 300 & echo $! > pid); echo out; echo err >&2; sleep 300"
)
_CALLER = """
import asyncio, json, sys
from pinfold.workspace import connect

async def main():
    await (await connect(json.loads(sys.argv[1]))).exec(sys.argv[2], key="once")

asyncio.run(main())
"""


async def _until(workspace: Workspace, condition: str) -> None:
    assert (await workspace.exec(f"until {condition}; do sleep 0.05; done", timeout=60)).success


async def _escapee_lives(workspace: Workspace) -> bool:
    return (await workspace.exec('kill -0 "$(cat pid)"')).success


@pytest.mark.anyio
class WorkspaceConformance:
    """A subclass of this suite tests one backend, whose state its fixture `new_state` gives.

    Another process must be able to connect with the state alone, so settings such as a server's
    address belong in the environment.
    """

    @pytest.fixture
    def anyio_backend(self) -> str:
        return "asyncio"

    @pytest.fixture
    def options(self) -> WorkspaceOptions:
        return WorkspaceOptions()

    @pytest.fixture
    async def workspace(
        self, new_state: WorkspaceState, options: WorkspaceOptions
    ) -> AsyncIterator[Workspace]:
        options = replace(options, ports=[3000], env={"GIVEN": "a private value"})
        async with await connect(new_state, options) as workspace:
            yield workspace
            await workspace.delete()

    async def test_files(self, workspace: Workspace) -> None:
        name, data = "a b/$(c)/'é.bin", bytes(range(256))
        await workspace.write_file(name, data)
        await workspace.mkdir("a b/x/y")
        await workspace.mkdir("a b/x/y")
        assert await workspace.read_file(f"{workspace.working_directory}/{name}") == data
        info = await workspace.stat(name)
        assert (info.name, info.kind, info.size) == ("'é.bin", "file", 256)
        assert [each.name for each in await workspace.list_directory("a b")] == ["$(c)", "x"]
        assert not await workspace.exists(f"{name}/below")
        with pytest.raises(NotFoundError):
            await workspace.read_file("missing")
        with pytest.raises(TooLargeError):
            await workspace.read_file(name, max_size=255)
        with pytest.raises(InvalidRequestError):
            await workspace.read_file("a b")
        with pytest.raises(InvalidRequestError):
            await workspace.write_file("a b", b"")

    async def test_a_write_keeps_the_mode_and_follows_a_link(self, workspace: Workspace) -> None:
        await workspace.exec("echo old > real; chmod 750 real; ln -s real link")
        await workspace.write_file("link", b"new")
        assert await workspace.read_file("real") == b"new"
        assert (await workspace.stat("link")).mode == 0o750
        assert [each.kind for each in await workspace.list_directory()] == ["symlink", "file"]

    async def test_a_command_gives_both_streams_and_its_code(self, workspace: Workspace) -> None:
        await workspace.mkdir("sub")
        line = 'cat; echo "${PWD##*/} $GIVEN $MORE"; printf "e\\377" >&2; exit 7'
        result = await workspace.exec(line, cwd="sub", env={"MORE": "$HOME"})
        assert (result.status, result.exit_code, result.success) == ("exited", 7, False)
        assert (result.stdout, result.stderr) == ("sub a private value $HOME\n", "e\ufffd")
        with pytest.raises((NotFoundError, InvalidRequestError)):
            await workspace.exec("true", cwd="missing")
        with pytest.raises(NotFoundError):
            await workspace.wait("../missing")

    async def test_commands_and_the_prompt_know_the_previews(self, workspace: Workspace) -> None:
        host, url = (await workspace.exec("echo $SANDBOX_HOST $SANDBOX_URL_3000")).stdout.split()
        assert workspace.preview_urls == {3000: url}
        assert host in url
        assert url in workspace.describe()
        assert workspace.working_directory in workspace.describe()

    async def test_long_output_keeps_its_head_and_tail(self, workspace: Workspace) -> None:
        result = await workspace.exec("seq 50000; seq 50000 >&2", max_output=100)
        assert result.truncated
        for text in (result.stdout, result.stderr):
            assert text.startswith("1\n2\n")
            assert text.endswith("\n49999\n50000\n")
            assert "288794 bytes omitted" in text

    async def test_a_timeout_kills_all_and_keeps_the_output(self, workspace: Workspace) -> None:
        for seconds in (0.3, 3, 30):  # A busy machine may not get as far as the output in time.
            result = await workspace.exec(_ESCAPING, timeout=seconds)
            if result.stderr:
                break
        assert (result.status, result.stdout, result.stderr) == ("timed_out", "out\n", "err\n")
        assert not await _escapee_lives(workspace)

    async def test_a_cancel_from_elsewhere_kills_all(self, workspace: Workspace) -> None:
        started = await workspace.start(_ESCAPING, key="doomed")
        await _until(workspace, "[ -s pid ]")
        assert await _escapee_lives(workspace)
        async with await connect(workspace.state.to_json()) as other:
            await other.cancel("never used")
            await other.cancel("doomed")
        assert (await workspace.wait(started)).status == "killed"
        await _until(workspace, '! kill -0 "$(cat pid)"')

    async def test_a_background_command_has_logs(self, workspace: Workspace) -> None:
        started = await workspace.start(_GATED)
        async with await connect(workspace.state) as other, asyncio.timeout(60):
            while not (result := await other.wait(started, timeout=0.05)).stdout:
                assert result.status == "running"
            assert (result.status, result.stdout) == ("running", "before\n")
            await other.kill(started)
            await other.kill(started)
            assert (await other.wait(started)).status == "killed"

    async def test_a_daemon_does_not_hold_up_its_command(self, workspace: Workspace) -> None:
        assert (await workspace.exec("sleep 300 & echo $! > pid; echo done")).stdout == "done\n"
        assert await _escapee_lives(workspace)

    async def test_a_key_runs_once_among_racing_callers(self, workspace: Workspace) -> None:
        line = "echo ran >> runs; echo $$"
        results = await asyncio.gather(*(workspace.exec(line, key="ké y") for _ in range(4)))
        assert len(set(results)) == 1
        assert await workspace.read_file("runs") == b"ran\n"
        with pytest.raises(ConflictError):
            await workspace.exec("echo other", key="ké y")

    async def test_a_command_outlives_its_caller(self, workspace: Workspace) -> None:
        state = json.dumps(workspace.state.to_json())
        caller = await asyncio.create_subprocess_exec(sys.executable, "-c", _CALLER, state, _GATED)
        try:
            await _until(workspace, "[ -s runs ]")
        finally:
            caller.kill()
            await caller.wait()
        async with await connect(json.loads(state)) as heir:
            started = await heir.start(_GATED, key="once", timeout=120)
            await heir.write_file("go", b"")
            result = await heir.wait(started)
            assert (result.exit_code, result.stdout) == (3, "before\nafter\n")
            assert await heir.exec(_GATED, key="once") == result
            assert await heir.read_file("runs") == b"ran\n"
            assert heir.take_notices() == []

    async def test_a_stop_interrupts_and_the_next_call_wakes(self, workspace: Workspace) -> None:
        before = workspace.state
        finished = await workspace.exec("echo $$", key="finished")
        cut = asyncio.create_task(workspace.exec(_GATED, key="cut"))
        await _until(workspace, "[ -s runs ]")
        await workspace.stop()
        await workspace.stop()
        assert (await cut).status == "interrupted"
        assert (await workspace.exec(_GATED, key="cut")).status == "interrupted"
        assert await workspace.exec("echo $$", key="finished") == finished
        assert await workspace.read_file("runs") == b"ran\n"
        assert [each.kind for each in workspace.take_notices()] == ["restarted"]
        assert workspace.take_notices() == []
        async with await connect(before) as other:
            assert [each.kind for each in other.take_notices()] == ["restarted"]
            assert await other.wait(finished.id) == finished

    async def test_a_checkpoint_stops_nothing(self, workspace: Workspace) -> None:
        started = await workspace.start("sleep 300")
        assert await workspace.checkpoint() == workspace.state.snapshot_id
        assert (await workspace.wait(started, timeout=0)).status == "running"
        assert workspace.take_notices() == []

    async def test_the_state_is_small_json_with_no_secret(self, workspace: Workspace) -> None:
        text = json.dumps(workspace.state.to_json())
        assert WorkspaceState.from_json(json.loads(text)) == workspace.state
        assert len(text) < 4096
        assert "private value" not in text

    async def test_a_deleted_workspace_is_not_made_anew(self, workspace: Workspace) -> None:
        await workspace.checkpoint()
        await workspace.delete()
        with pytest.raises(WorkspaceLostError):
            await connect(workspace.state, WorkspaceOptions(create=True))

    async def test_hooks(self, workspace: Workspace) -> None:
        heard = []

        def hook(name: str, *, fails: bool = False) -> Hook:
            async def call(hooked: Workspace) -> None:
                heard.append(name)
                assert await hooked.exists(".")
                if fails:
                    raise RuntimeError(name)

            return call

        hooks = Hooks(
            after_start=hook("start"),
            on_timeout_extended=hook("extended", fails=True),
            before_stop=hook("stop", fails=True),
        )
        async with await connect(workspace.state, WorkspaceOptions(hooks=hooks)) as hooked:
            deadline = hooked.expires_at
            await hooked.extend_timeout(60)
            assert hooked.expires_at == (deadline and pytest.approx(deadline + 60, abs=0.01))
            await hooked.stop()
            await hooked.stop()
        assert heard == ["start", "extended", "stop"]
        hooks = Hooks(after_start=hook("start", fails=True))
        with pytest.raises(RuntimeError, match="start"):
            await connect(workspace.state, WorkspaceOptions(hooks=hooks))
