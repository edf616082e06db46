"""What only a sandbox can go through."""

import asyncio
import time
import uuid

import pytest

from pinfold import (
    Client,
    ConflictError,
    Drive,
    InvalidRequestError,
    NetworkPolicy,
    NotFoundError,
    Sandbox,
    Snapshot,
)
from pinfold.model.protocol.keep_alive import keep_ahead
from pinfold.workspace import Hooks, WorkspaceLostError, WorkspaceOptions, WorkspaceState, connect
from tests.support import leftovers
from tests.support.server import TINY

pytestmark = [pytest.mark.anyio, pytest.mark.usefixtures("environment")]
NEW = WorkspaceState("pinfold")


def kinds(workspace):
    return [notice.kind for notice in workspace.take_notices()]


async def test_a_name_must_exist_unless_creation_is_asked_for(opened):
    state = WorkspaceState("pinfold", name=f"named-{uuid.uuid4().hex}")
    with pytest.raises(NotFoundError):
        await connect(state)
    first = await opened(state, create=True, image=TINY)
    assert (await opened(state, create=True)).state == first.state
    root = await opened(state, user="root")
    await root.write_file("/etc/note", b"")
    assert (await root.exec("id -u")).stdout == "0\n"
    assert (await first.exec("id -u")).stdout != "0\n"


async def test_reconnecting_never_alters_the_policy(opened):
    workspace = await opened(NEW, image=TINY, allow=["a.test"])
    sandbox = Sandbox.get(workspace.state.name)
    policy = sandbox.info.raw["networkPolicy"]
    assert policy["allowedDomains"] == ["a.test"]
    await workspace.stop()
    for state in (workspace.state, WorkspaceState("pinfold", name=sandbox.name)):
        await opened(state, allow=["*"], create=True)
        assert sandbox.refresh().raw["networkPolicy"] == policy


async def test_a_lost_sandbox_goes_on_from_its_checkpoint(opened):
    saved = []

    async def save(workspace):
        saved.append(workspace.state)

    hooks = Hooks(on_state_change=save)
    workspace = await opened(NEW, image=TINY, allow=["a.test", "b.test"], ports=[80], hooks=hooks)
    name = workspace.state.name
    Sandbox.get(name).network.set(NetworkPolicy(domains=["a.test"]))
    for version in (b"1", b"2", b"3"):
        await workspace.write_file("f", version)
        await workspace.checkpoint()
    assert len(list(Snapshot.list(sandbox=name))) == 2
    await workspace.write_file("f", b"unsaved")
    running, before = await workspace.start("sleep 300"), saved[-1]
    Sandbox.get(name).delete()

    assert (await workspace.wait(running)).status == "interrupted"
    assert await asyncio.gather(*(workspace.read_file("f") for _ in range(3))) == [b"3"] * 3
    assert kinds(workspace) == ["restored"]
    assert saved[-1] == workspace.state != before
    info = Sandbox.get(name).info
    assert (info.raw["networkPolicy"]["allowedDomains"], info.ports) == (["a.test"], (80,))
    # A caller that died before it saved the new state finds the same sandbox, and is told too.
    assert kinds(await opened(before, allow=["*"])) == ["restored"]
    assert Sandbox.get(name).info.session_id == info.session_id


@pytest.mark.slow
async def test_a_lost_sandbox_goes_on_from_its_drive(opened):
    drive = Drive.get_or_create(f"work-{uuid.uuid4().hex}")
    state = WorkspaceState("pinfold", directory="/data")
    workspace = await opened(state, image=TINY, drives={"/data": drive.name})
    await workspace.write_file("f", b"kept")
    Sandbox.get(workspace.state.name).delete()
    heir = await opened(workspace.state)
    assert await heir.read_file("f") == b"kept"
    assert "/data" in heir.take_notices()[0].message
    await heir.delete()
    drive.delete()
    with pytest.raises(WorkspaceLostError, match="cannot be restored"):
        await heir.exists("f")


async def test_a_checkpoint_never_pushes_out_a_snapshot_that_somebody_took(opened):
    workspace = await opened(NEW, image=TINY, backend={"keep_last_snapshots": 2})
    theirs = Sandbox.get(workspace.state.name).snapshot()
    await workspace.checkpoint()
    with pytest.raises(ConflictError, match=theirs.id):
        await workspace.checkpoint()
    assert Snapshot.get(theirs.id).info.status == "created"
    theirs.delete()
    for _ in range(2):
        await workspace.checkpoint()


async def test_near_the_longest_session_what_is_left_is_taken(opened):
    workspace = await opened(NEW, image=TINY, timeout=60)
    await keep_ahead(workspace, 10**7)
    assert workspace.expires_at > time.time() + 3600
    with pytest.raises(InvalidRequestError):
        await workspace.extend_timeout(11)


async def test_a_stranger_with_the_same_name_is_left_alone(opened):
    workspace = await opened(NEW, image=TINY)
    Sandbox.get(workspace.state.name).delete()
    with pytest.raises(WorkspaceLostError, match="no checkpoint"):
        await workspace.exec("true")
    with Sandbox.create(workspace.state.name, image=TINY) as stranger:
        with pytest.raises(WorkspaceLostError, match="another sandbox"):
            await workspace.exec("true")
        await workspace.stop()
        await workspace.delete()
        assert stranger.refresh().status == "running"


async def test_hibernation_keeps_the_files_of_a_sandbox_that_would_not(opened):
    workspace = await opened(NEW, image=TINY, backend={"persistent": False})
    await workspace.write_file("f", b"kept")
    await workspace.stop()
    assert workspace.expires_at is None
    assert await workspace.read_file("f") == b"kept"


async def test_the_timeout_hook_can_put_off_the_deadline(opened):
    extended = asyncio.Event()

    async def extend(workspace):
        await workspace.extend_timeout(600)
        extended.set()

    workspace = await opened(NEW, image=TINY, timeout=30, hooks=Hooks(on_timeout=extend))
    await asyncio.wait_for(extended.wait(), 25)
    assert next(Sandbox.get(workspace.state.name).sessions()).timeout.total_seconds() == 630


@pytest.mark.slow
async def test_a_command_in_a_sandbox_that_dies_is_not_run_again(server, opened):
    workspace = await opened(NEW, image=TINY)
    line = "echo ran >> runs; sleep 300"
    started = await workspace.start(line, key="k")
    # A machine that dies takes its page cache with it.
    await workspace.exec("until [ -s runs ]; do sleep .05; done; sync runs")
    leftovers.kill_session(server, Sandbox.get(workspace.state.name).info.session_id)
    assert (await workspace.wait(started)).status == "interrupted"
    heir = await opened(workspace.state)
    assert (await heir.exec(line, key="k")).status == "interrupted"
    assert await heir.read_file("runs") == b"ran\n"
    assert kinds(heir) == ["restarted"]


@pytest.mark.slow
async def test_a_command_is_followed_across_a_restart_of_the_server(start_server):
    server = start_server()
    options = WorkspaceOptions(
        image=TINY, backend={"client": Client(url=server.url, token=server.token)}
    )
    async with await connect(NEW, options) as workspace:
        line = "echo ran >> runs; until [ -e go ]; do sleep .05; done; cat runs"
        waiting = asyncio.create_task(workspace.wait(await workspace.start(line, key="k")))
        await asyncio.to_thread(server.restart)
        await workspace.write_file("go", b"")
        assert (await waiting).stdout == (await workspace.exec(line, key="k")).stdout == "ran\n"
        assert kinds(workspace) == []


async def test_checkpoints_that_a_killed_caller_never_saved_are_deleted_too(opened):
    workspace = await opened(NEW, image=TINY)
    first = await workspace.checkpoint()
    saved, name = workspace.state, workspace.state.name
    theirs = Sandbox.get(name).snapshot()
    await workspace.checkpoint()
    latest = await (await opened(saved)).checkpoint()
    assert [each.id for each in Snapshot.list(sandbox=name)] == [latest, theirs.id, first]
    await (await opened(saved)).delete()
    assert [each.id for each in Snapshot.list(sandbox=name)] == [theirs.id]
    theirs.delete()


async def test_a_checkpoint_stays_while_a_sandbox_would_resume_from_it(opened):
    workspace = await opened(NEW, image=TINY)
    await workspace.write_file("/tmp/f", b"first")
    with Sandbox.create(snapshot=await workspace.checkpoint(), persistent=False) as copy:
        copy.stop()
        await workspace.delete()
        assert copy.files.read_bytes("/tmp/f") == b"first"
    assert not list(Snapshot.list(sandbox=workspace.state.name))


async def test_hibernating_a_sandbox_that_is_not_persistent_keeps_a_bounded_history(opened):
    workspace = await opened(NEW, image=TINY, backend={"persistent": False})
    for _ in range(3):
        await workspace.write_file("f", b"kept")
        await workspace.stop()
    assert len(list(Snapshot.list(sandbox=workspace.state.name))) == 2
    await workspace.delete()
    assert not list(Snapshot.list(sandbox=workspace.state.name))


async def test_a_first_connection_that_fails_leaves_no_sandbox_that_nobody_knows():
    async def fail(_):
        raise RuntimeError

    before = {each.name for each in Sandbox.list()}
    with pytest.raises(RuntimeError):
        await connect(NEW, WorkspaceOptions(image=TINY, hooks=Hooks(after_start=fail)))
    assert {each.name for each in Sandbox.list()} <= before
