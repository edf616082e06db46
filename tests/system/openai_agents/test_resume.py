import asyncio
import io
import json
import re
import uuid
from datetime import timedelta

import pytest
from agents.sandbox import LocalSnapshotSpec, Manifest, errors
from agents.sandbox.entries import File, InContainerMountStrategy, RcloneMountPattern, S3Mount
from agents.sandbox.types import User

import pinfold
from pinfold.integrations.openai_agents import PinfoldSandboxClient
from pinfold.integrations.openai_agents import PinfoldSandboxClientOptions as Options
from tests.support.relay import Relay, answer
from tests.support.server import TINY
from tests.system.openai_agents.helpers import names, saved, sh

pytestmark = pytest.mark.anyio

NOTES = Manifest(entries={"notes": File(content=b"first")})


@pytest.fixture
def store(tmp_path):
    return LocalSnapshotSpec(base_path=tmp_path)


def delete_snapshots(session, sdk_client):
    for snapshot in pinfold.Snapshot.list(sandbox=session.sandbox.name, client=sdk_client):
        snapshot.delete()


async def test_resume_reattaches_or_wakes_and_keeps_the_newest_work(client, store):
    first = await client.create(manifest=NOTES, snapshot=store)
    state = saved(client, first)  # From before the start, which is the least that it can know.
    await first.start()
    await first.stop()
    await sh(first, "echo newer > notes; sleep 903 >/dev/null 2>&1 &")

    async with await client.resume(state) as second:
        assert await sh(second, "cat notes; pgrep -xc sleep") == "newer\n1"
    assert (await first.sandbox.refresh()).status == "stopped"
    async with await client.resume(state) as third:
        assert third.sandbox.name == first.sandbox.name
        assert await sh(third, "cat notes") == "newer"
    await client.delete(first)


async def test_delete_leaves_neither_the_sandbox_nor_a_snapshot(client, sdk_client):
    async with await client.create() as session:
        assert await session.running()
    for _ in range(2):
        await client.delete(session)
    assert session.sandbox.name not in names(sdk_client)
    assert list(pinfold.Snapshot.list(sandbox=session.sandbox.name, client=sdk_client)) == []
    assert not await session.running()


async def test_a_tar_restores_owners_and_leaves_out_ephemeral_files_and_drives(
    client, sdk_client, store, tmp_path
):
    drive = pinfold.Drive.get_or_create(f"oa-{uuid.uuid4().hex[:8]}", client=sdk_client)
    manifest = Manifest(
        users=[User(name="ann")],
        entries={**NOTES.entries, "k[e]y": File(content=b"EPHEMERAL", ephemeral=True)},
    )
    options = Options(mounts={"/workspace/data": drive}, timeout=timedelta(minutes=3))
    async with await client.create(manifest=manifest, snapshot=store, options=options) as first:
        await sh(first, "rm notes; echo ON-DRIVE > data/a; echo k > key; ln key twin; mkfifo pipe")
        await sh(first, "umask 077; echo hers > diary", user="ann")
    state = saved(client, first)
    await first.sandbox.delete()
    [archive] = tmp_path.iterdir()
    assert not re.search(b"EPHEMERAL|ON-DRIVE", archive.read_bytes())

    async with await client.resume(state) as second:
        assert second.sandbox.name != first.sandbox.name
        assert second.sandbox.info.timeout == timedelta(minutes=3)
        assert await sh(second, "test ! -e notes && cat data/a twin 'k[e]y'") == (
            "ON-DRIVE\nk\nEPHEMERAL"
        )
        assert await sh(second, "touch new; stat -c '%U %a' diary", user="ann") == "ann 600"
    await client.delete(second)
    drive.delete()


@pytest.mark.slow
async def test_a_workspace_on_a_drive_is_left_to_the_drive(client, sdk_client, store):
    drive = pinfold.Drive.get_or_create(f"oa-{uuid.uuid4().hex[:8]}", client=sdk_client)
    options = Options(mounts={"/workspace": drive.name})
    async with await client.create(manifest=NOTES, snapshot=store, options=options) as first:
        await sh(first, "echo ' second' >> notes")
    await client.delete(first)
    async with await client.resume(saved(client, first)) as second:
        assert await sh(second, "cat notes") == "first second"
    await client.delete(second)
    drive.delete()


@pytest.mark.slow
async def test_a_native_snapshot_restores_the_whole_machine(client, sdk_client, store, tmp_path):
    options = Options(workspace_persistence="snapshot")
    async with await client.create(manifest=NOTES, snapshot=store, options=options) as first:
        await sh(first, "echo installed > /opt/tool", user="root")
    await client.delete(first)
    [reference] = [each.read_bytes() for each in tmp_path.iterdir()]
    assert len(reference) < 200
    async with await client.resume(saved(client, first)) as second:
        assert await sh(second, "cat /opt/tool notes") == "installed\nfirst"
        with pytest.raises(errors.WorkspaceArchiveWriteError, match="format 2"):
            await second.hydrate_workspace(io.BytesIO(reference.replace(b": 1,", b": 2,")))
    await client.delete(second)
    for session in (first, second):
        delete_snapshots(session, sdk_client)


async def test_a_native_snapshot_is_not_taken_of_ephemeral_files(client):
    manifest = Manifest(entries={"key": File(content=b"EPHEMERAL", ephemeral=True)})
    options = Options(image=TINY, workspace_persistence="snapshot")
    async with await client.create(manifest=manifest, options=options) as session:
        with await session.persist_workspace() as archive:
            content = archive.read()
    assert b"ustar" in content
    assert b"EPHEMERAL" not in content


@pytest.mark.slow
async def test_a_sandbox_that_stopped_without_its_files_is_replaced(client, sdk_client, store):
    options = Options(image=TINY, persistent=False)
    async with await client.create(snapshot=store, options=options) as first:
        await sh(first, "echo work > notes")
    async with await client.resume(saved(client, first)) as second:
        assert await sh(second, "cat notes") == "work"
    assert first.sandbox.name not in names(sdk_client)


async def test_no_other_error_yields_a_new_sandbox(server, sdk_client):
    with Relay(server.url) as relay:

        def through(token):
            return PinfoldSandboxClient(client=pinfold.Client(url=relay.url, token=token))

        client = through(server.token)
        state = saved(client, await client.create(options=Options(image=TINY)))
        before = names(sdk_client)
        with pytest.raises(pinfold.AuthenticationError):
            await through("wrong").resume(state)
        for status in (500, 404):
            relay.canned_answers = [answer(status)]
            with pytest.raises(pinfold.PinfoldError):
                await client.resume(state)
        elsewhere = state.model_copy(update={"sandbox_name": "absent", "server": server.url})
        with pytest.raises(pinfold.InvalidRequestError, match="Use that server"):
            await client.resume(elsewhere)
    assert names(sdk_client) == before


async def test_a_failed_restore_does_not_overwrite_what_was_saved(client, store, tmp_path):
    async with await client.create(snapshot=store, options=Options(image=TINY)) as first:
        await sh(first, "echo work > notes")
    await client.delete(first)
    [archive] = tmp_path.iterdir()
    archive.write_bytes(cut := archive.read_bytes()[:1536])
    second = await client.resume(saved(client, first))
    with pytest.raises(errors.WorkspaceArchiveWriteError, match="not a whole"):
        await second.start()
    await second.aclose()
    assert archive.read_bytes() == cut


async def test_work_that_cannot_be_saved_outlives_the_delete(client, sdk_client, tmp_path):
    (tmp_path / "file").touch()
    nowhere = LocalSnapshotSpec(base_path=tmp_path / "file")
    session = await client.create(manifest=NOTES, snapshot=nowhere, options=Options(image=TINY))
    await session.start()
    with pytest.raises(errors.SnapshotPersistError) as caught:
        await session.stop()
    await client.delete(session)
    rescue = re.search(r"snapshot (\S+)\.", caught.value.__notes__[0])[1]
    async with await client.create(options=Options(snapshot=rescue)) as rescued:
        assert await sh(rescued, "cat notes") == "first"
    await client.delete(rescued)
    delete_snapshots(session, sdk_client)


async def test_state_holds_no_credential_and_a_replacement_gets_them_again(server, sdk_client):
    options = Options(
        image=TINY,
        env={"KEY": "s3cret-env"},
        network=pinfold.NetworkPolicy(domains=["a.test"]),
        secrets=[pinfold.Secret.header("api.test", "X-Key", "s3cret-header")],
    )
    maker, stranger = (PinfoldSandboxClient(client=sdk_client) for _ in range(2))
    first = await maker.create(options=options)
    policy = first.sandbox.info.raw["networkPolicy"]
    assert policy["injectionRules"][0]["domain"] == "api.test"
    shown = json.dumps(maker.serialize_session_state(first.state)) + repr((first.state, options))
    assert "s3cret" not in shown
    assert server.token not in shown
    reattached = await stranger.resume(saved(maker, first))
    assert reattached.sandbox.info.raw["networkPolicy"] == policy

    await maker.delete(first)
    with pytest.raises(pinfold.InvalidRequestError, match="env, network, secrets"):
        await stranger.resume(saved(maker, first))
    for client in (maker, PinfoldSandboxClient(options, client=sdk_client)):
        async with await client.resume(saved(maker, first)) as again:
            assert again.sandbox.info.raw["networkPolicy"] == policy
            assert await sh(again, "echo $KEY") == "s3cret-env"


async def test_bad_input_is_refused_by_name(client):
    with pytest.raises(pinfold.InvalidRequestError, match=r"format 2.*upgrade"):
        client.deserialize_session_state({"type": "pinfold", "version": 2})
    with pytest.raises(ValueError, match="network_policy"):
        Options(network_policy="deny-all")
    bucket = S3Mount(
        bucket="b", mount_strategy=InContainerMountStrategy(pattern=RcloneMountPattern())
    )
    with pytest.raises(pinfold.InvalidRequestError, match="drive"):
        await client.create(manifest=Manifest(entries={"bucket": bucket}))


@pytest.mark.slow
async def test_an_open_session_outlasts_its_timeout(client):
    async with await client.create(options=Options(image=TINY, timeout=6)) as session:
        boot = session.sandbox.info.session_id
        await asyncio.sleep(7)  # As while a model thinks.
        assert await sh(session, "sleep 7; echo alive") == "alive"
        assert session.sandbox.info.session_id == boot


@pytest.mark.slow
async def test_an_open_session_moves_its_deadline(client):
    session = await client.create(options=Options(image=TINY, timeout=6))
    first = session.sandbox.info
    async with session, asyncio.timeout(30):
        while (info := await session.sandbox.refresh()).expires_at == first.expires_at:  # noqa: ASYNC110
            await asyncio.sleep(0.1)
    assert (info.status, info.session_id) == ("running", first.session_id)
    assert info.expires_at > first.expires_at


async def test_each_native_save_deletes_the_snapshot_that_it_replaces(client, sdk_client, store):
    options = Options(image=TINY, workspace_persistence="snapshot")
    async with await client.create(manifest=NOTES, snapshot=store, options=options) as first:
        await first.stop()
    await client.delete(first)
    async with await client.resume(saved(client, first)) as second:
        assert await sh(second, "cat notes") == "first"
    await client.delete(second)
    left = [
        len(list(pinfold.Snapshot.list(sandbox=each.sandbox.name, client=sdk_client)))
        for each in (first, second)
    ]
    assert left == [0, 1]
    delete_snapshots(second, sdk_client)


async def test_a_command_that_a_stop_cuts_short_is_never_a_success(client):
    polite = "trap 'exit 0' TERM; echo began | tee -a began; sleep 600 & wait"
    async with await client.create(options=Options(image=TINY)) as session:
        running = await session.pty_exec_start(polite, yield_time_s=0)
        waited = asyncio.create_task(session.exec(polite))
        await sh(session, 'until [ "$(cat began | wc -l)" = 2 ]; do sleep 0.05; done')
        await session.sandbox.stop()
        with pytest.raises(errors.ExecTransportError, match="cut short") as caught:
            await waited
        assert caught.value.context["stdout"] == b"began\n"
        update = await session.pty_write_stdin(session_id=running.process_id, chars="")
        assert update.exit_code
        assert b"cut short" in update.output
    await client.delete(session)
