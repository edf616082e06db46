import pytest

import pinfold
from pinfold import Sandbox, Snapshot
from pinfold.sdk.storage.snapshots import sandboxes_resuming
from pinfold.sdk.transport.api import Api
from tests.support.server import TINY

pytestmark = pytest.mark.anyio


@pytest.fixture
def origins(client, name):
    """Of the snapshots under the test's name, oldest first."""
    return lambda: [each.info.origin for each in Snapshot.list(sandbox=name, client=client)][::-1]


async def test_a_snapshot_leaves_the_sandbox_running_and_outlives_it(sdk, client, tiny, name):
    async with await tiny(name) as sandbox:
        await sandbox.files.write("note", "saved")
        sleeper = await sandbox.start(["sleep", "999"])
        snapshot = await sandbox.snapshot(expiration="never")
        assert (await sleeper.refresh()).exit_code is None
        assert (sandbox.info.status, sandbox.info.snapshot_id) == ("running", snapshot.id)
    assert (snapshot.info.sandbox, snapshot.info.expires_at) == (name, None)
    async with await sdk.Sandbox.create(snapshot=snapshot, client=client) as copy:
        assert await copy.files.read_text("note") == "saved"
    await snapshot.delete()
    assert (await sdk.Snapshot.get(snapshot.id, client=client)).info.status == "deleted"
    assert [each async for each in sdk.Snapshot.list(sandbox=name, client=client)] == []
    listed = sdk.Snapshot.list(sandbox=name, deleted=True, client=client)
    assert [each.id async for each in listed] == [snapshot.id]


async def test_lists_are_right_though_the_server_ignores_their_filters(client, name, monkeypatch):
    pages = Api.pages

    def unfiltered(api, path, key, query):
        return pages(api, path, key, {k: v for k, v in query.items() if "pinfold" not in k})

    with (
        Sandbox.create(name, image=TINY, client=client) as sandbox,
        Sandbox.create(image=TINY, client=client),
    ):
        deleted, kept = sandbox.snapshot(), sandbox.snapshot()
        deleted.delete()
        monkeypatch.setattr(Api, "pages", unfiltered)
        assert [each.id for each in Snapshot.list(sandbox=name, client=client)] == [kept.id]
        assert await sandboxes_resuming(Api.of(client), [kept.id]) == {kept.id: [name]}


async def test_stop_with_a_snapshot_and_resume(tiny, name):
    sandbox = await tiny(name)
    await sandbox.snapshot(stop=True)
    assert (sandbox.info.status, sandbox.info.expires_at) == ("stopped", None)
    session = await sandbox.resume()
    assert session.status == sandbox.info.status == "running"
    assert (await sandbox.resume()).id == session.id


@pytest.mark.parametrize("settings", [{}, {"persistent": False}, {"keep_last_snapshots": 1}])
async def test_rollback_can_be_undone(tiny, name, settings):
    sandbox = await tiny(name, **settings)
    configured = sandbox.info.persistent, sandbox.info.raw.get("keepLastSnapshots")
    await sandbox.files.write("note", "good")
    good = await sandbox.snapshot()
    await sandbox.files.write("note", "bad")
    bad = await sandbox.rollback(good)
    assert sandbox.info.status == "stopped"
    assert await sandbox.files.read_text("note") == "good"
    await sandbox.rollback(bad.id)
    assert await sandbox.files.read_text("note") == "bad"
    assert (sandbox.info.persistent, sandbox.info.raw.get("keepLastSnapshots")) == configured


async def test_rollback_of_a_stopped_sandbox_and_to_nowhere(tiny, name):
    sandbox = await tiny(name, persistent=False)
    with pytest.raises(pinfold.NotFoundError):
        await sandbox.rollback("snap_missing")
    info = await sandbox.refresh()
    assert (info.status, info.persistent) == ("running", False)
    first, second = await sandbox.snapshot(), await sandbox.snapshot(stop=True)
    assert (await sandbox.rollback(first)).id == second.id
    assert (sandbox.info.status, sandbox.info.snapshot_id) == ("stopped", first.id)


async def test_a_fork_has_the_running_files_unless_asked(sdk, client, tiny, name):
    source = await tiny(name, env={"A": "1"})
    with pytest.raises(pinfold.InvalidRequestError, match="no snapshot"):
        await source.fork(live=False)
    await source.files.write("note", "old")
    await source.snapshot()
    await source.files.write("note", "new")
    for options, expected in ({"live": False}, "old1\n"), ({}, "new1\n"):
        async with await source.fork(memory="128M", **options) as fork:
            assert (await fork.run("cat note; echo $A", shell=True)).stdout_text == expected
            assert fork.info.memory == 128 << 20
        with pytest.raises(pinfold.NotFoundError):
            await sdk.Sandbox.get(fork.name, client=client)


async def test_the_tree_has_every_branch(tiny, name):
    sandbox = await tiny(name)
    root, left = await sandbox.snapshot(), await sandbox.snapshot(stop=True)
    await sandbox.rollback(root)
    right = await sandbox.snapshot(stop=True)
    await sandbox.rollback(left)
    leaf = await sandbox.snapshot()
    await root.delete()
    assert [each.id for each in await right.tree()] == [root.id, left.id, leaf.id, right.id]


async def test_retention_settings(tiny, name, origins):
    sandbox = await tiny(name, keep_last_snapshots=1, snapshot_expiration="7d")
    await sandbox.snapshot()
    info = (await sandbox.snapshot()).info
    assert (len(origins()), (info.expires_at - info.created_at).days) == (1, 7)
    await sandbox.update(keep_last_snapshots="all", snapshot_expiration="never")
    assert (await sandbox.snapshot()).info.expires_at is None
    assert len(origins()) == 2
    with pytest.raises(pinfold.InvalidRequestError, match="never"):
        await sandbox.update(snapshot_expiration=0)


async def test_a_fork_can_lift_the_limit_on_snapshots(tiny):
    sandbox = await tiny(keep_last_snapshots=1)
    async with await sandbox.fork(keep_last_snapshots="all") as fork:
        assert "keepLastSnapshots" in sandbox.info.raw
        assert "keepLastSnapshots" not in fork.info.raw


@pytest.mark.parametrize(
    ("options", "left"),
    [
        ({}, ["manual"]),
        ({"snapshots": "all"}, []),
        ({"snapshots": "none"}, ["manual", "automatic"]),
    ],
)
async def test_which_snapshots_go_with_a_sandbox(tiny, name, origins, options, left):
    sandbox = await tiny(name)
    await sandbox.snapshot()
    await sandbox.stop()
    with pytest.raises(pinfold.InvalidRequestError, match="automatic"):
        await sandbox.delete(snapshots=True)
    await sandbox.delete(**options)
    assert origins() == left


def test_a_block_spares_snapshots_that_others_left_or_need(client, name):
    predecessor = Sandbox.create(name, image=TINY, client=client)
    predecessor.stop()
    predecessor.delete(snapshots="none")
    with Sandbox.create(name, image=TINY, client=client) as sandbox:
        sandbox.stop()
        fork = sandbox.fork(f"{name}-fork")
        sandbox.resume()
        sandbox.stop()
    left = [each.id for each in Snapshot.list(sandbox=name, client=client)]
    assert left == [fork.info.snapshot_id, predecessor.info.snapshot_id]


async def test_export_and_import(sdk, client, tiny, name, tmp_path):
    sandbox = await tiny(name)
    await sandbox.files.write("note", "moved")
    await (await sandbox.snapshot()).export(tmp_path / "archive")
    imported = await sdk.Snapshot.import_archive(tmp_path / "archive", client=client)
    assert imported.info.origin == "imported"
    copy = await sdk.Sandbox.get_or_create(f"{name}-copy", snapshot=imported.id, client=client)
    assert await copy.files.read_text("note") == "moved"
