import io
import os
import subprocess
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import pytest

import pinfold
from pinfold import Drive, Mount, Sandbox
from tests.support.relay import answer
from tests.support.server import TINY, eventually

pytestmark = pytest.mark.anyio


@pytest.fixture
def shell(client):
    """Runs a script in a throwaway sandbox, in a mounted drive."""

    def run(mount, script):
        with Sandbox.create(image=TINY, mounts={"/data": mount}, client=client) as sandbox:
            return sandbox.run(script, shell=True, cwd="/data", check=True).stdout_text

    return run


@pytest.fixture
def drive(client, name, shell):
    drive = Drive.get_or_create(name, client=client)
    shell(drive, "echo one > a")
    return drive


@pytest.fixture
def holder(client, name, drive):
    return Sandbox.create(f"{name}-holder", image=TINY, mounts={"/data": drive}, client=client)


async def test_a_drives_life(sdk, client, name):
    drive = await sdk.Drive.get_or_create(name, max_size="64M", idle_expiration="7d", client=client)
    assert (drive.info.version, drive.info.idle_expiration) == (0, timedelta(days=7))
    assert (await sdk.Drive.get_or_create(name, max_size="1G", client=client)).info == drive.info
    info = await drive.update(keep_versions=3, idle_expiration="never")
    assert (info.max_size, info.keep_versions, info.idle_expiration) == (64 << 20, 3, None)
    assert [each.info async for each in sdk.Drive.list(prefix=name, client=client)] == [info]
    await drive.delete()
    successor = await sdk.Drive.get_or_create(name, client=client)
    await drive.delete(missing_ok=True)
    with pytest.raises(pinfold.NotFoundError):
        await drive.delete()
    assert (await sdk.Drive.get(name, client=client)).info.id == successor.info.id


async def test_history(sdk, client, name, drive, shell):
    shell(name, "echo two > a; touch b")
    drive = await sdk.Drive.get(name, client=client)
    diff = await drive.diff()
    assert (diff.base, diff.version) == (1, 2)
    assert [(each.kind, each.path) for each in diff.changes] == [("changed", "a"), ("added", "b")]
    assert (await drive.diff(base=0, limit=1)).truncated
    assert (await drive.restore(1)).version == 3
    history = [(each.version, each.origin) async for each in drive.versions()]
    assert history == [(3, "restore"), (2, "session"), (1, "session")]
    assert shell(await drive.fork(f"{name}-fork", version=2), "cat a") == "two\n"


def test_the_terms_of_a_mount(drive, shell):
    shell(Mount(drive, discard=True), "touch discarded")
    shell(Mount(drive, keep=["kept"]), "touch kept dropped")
    assert shell(Mount(drive, read_only=True), "touch refused; ls") == "a\nkept\n"
    assert shell(Mount(drive, read_only=True, version=1), "ls") == "a\n"
    with pytest.raises(TypeError, match="list"):
        Mount(drive, keep="kept")
    with pytest.raises(pinfold.InvalidRequestError, match="keepPaths"):
        shell(Mount(drive, keep=[]), "touch everything")


async def test_mounts_can_be_read_back_and_replaced(tiny, name, drive):
    mounts = {"/data": Mount(drive, keep=["a"])}
    sandbox = await tiny(name, mounts=mounts, disk="1G")
    assert (sandbox.info.mounts, sandbox.info.disk) == (mounts, 1 << 30)
    assert (await sandbox.update(mounts={})).mounts == {}


@pytest.mark.parametrize("wait", [0, 0.2])
async def test_a_held_drive_names_its_holder(tiny, drive, holder, wait):
    with pytest.raises(pinfold.ConflictError, match=holder.name) as raised:
        await tiny(mounts={"/data": drive}, wait=wait)
    assert (raised.value.code, raised.value.details["holder"]) == ("drive_attached", holder.name)
    assert ("Gave up" in str(raised.value)) == bool(wait)


@pytest.mark.parametrize("way", ["create", "get_or_create", "fork", "resume", "auto-resume"])
def test_waiting_for_a_drive(relay, relayed_client, name, drive, holder, way):
    mounts = {"/data": drive}
    source = Sandbox.create(name, image=TINY, client=relayed_client)
    options = {"image": TINY, "mounts": mounts, "wait": "5m", "client": relayed_client}
    if way.endswith("resume"):
        source.update(mounts=mounts)
        source.stop()

    def read():
        if way == "resume":
            source.resume(wait="5m")
            sandbox = source
        elif way == "auto-resume":
            sandbox = Sandbox.get(name, wait="5m", client=relayed_client)
        elif way == "fork":
            sandbox = source.fork(f"{name}-new", mounts=mounts, wait="5m")
        else:
            sandbox = getattr(Sandbox, way)(f"{name}-new", **options)
        return sandbox.files.read_text("/data/a")

    relay.sent.clear()
    with ThreadPoolExecutor() as pool:
        reading = pool.submit(read)
        try:
            eventually(lambda: relay.sent.count(b" HTTP/1.1\r\n") >= 4 or reading.done())
            holder.files.write("/data/a", "handed over")
        finally:
            holder.stop()
        assert reading.result() == "handed over"
    assert len(list(pinfold.Snapshot.list(sandbox=name, client=relayed_client))) <= 1


async def test_export_and_import(sdk, client, name, drive, shell, tmp_path):
    shell(drive, "echo two > a")
    drive, path, stream = await sdk.Drive.get(name, client=client), tmp_path / "a", io.BytesIO()
    await drive.export(path, version=1)
    await drive.export(stream)
    stream.seek(0)
    assert path.stat().st_mode & 0o777 == 0o600
    for suffix, archive, content in ("path", path, "one\n"), ("stream", stream, "two\n"):
        copy = await sdk.Drive.import_archive(archive, name=f"{name}-{suffix}", client=client)
        assert shell(copy, "cat a") == content


async def test_a_cut_export_leaves_the_old_file(sdk, relay, relayed_client, drive, shell, tmp_path):
    shell(drive, "head -c 1000000 /dev/urandom > big")
    (tmp_path / "old").write_text("precious")
    drive = await sdk.Drive.get(drive.name, client=relayed_client)
    relay.cut_after = 200_000
    for target in "old", "new":
        with pytest.raises(pinfold.UnavailableError):
            await drive.export(tmp_path / target)
    assert [(each.name, each.read_text()) for each in tmp_path.iterdir()] == [("old", "precious")]


async def test_large_archives(sdk, client, name, drive, shell, tmp_path):
    digest = shell(drive, "head -c 48000000 /dev/urandom > big; md5sum big")
    drive, path = await sdk.Drive.get(name, client=client), tmp_path / "big"
    with pytest.raises(pinfold.NotFoundError):  # This also does the imports that would count below.
        await drive.export(path, version=9)
    tracemalloc.start()
    try:
        await drive.export(path)
        with subprocess.Popen(["cat", path], stdout=subprocess.PIPE) as cat:  # noqa: ASYNC220
            copy = await sdk.Drive.import_archive(cat.stdout, name=f"{name}-copy", client=client)
        assert tracemalloc.get_traced_memory()[1] < 16 << 20
    finally:
        tracemalloc.stop()
    assert shell(copy, "md5sum big") == digest
    with pytest.raises(pinfold.ConflictError, match="already"):
        await sdk.Drive.import_archive(path, name=name, client=client)


def test_a_refused_import_is_repeated_only_from_the_start(relay, relayed_client, name, drive):
    drive.export(archive := io.BytesIO())
    busy = answer(429, b'{"error": {"code": "too_many_requests", "message": "Busy."}}')
    archive.seek(0)
    relay.canned_answers = [busy]
    assert Drive.import_archive(archive, name=f"{name}-a", client=relayed_client).info.version == 1

    read_end, write_end = os.pipe()
    os.write(write_end, archive.getvalue()[:1024])
    os.close(write_end)
    relay.canned_answers = [busy]
    with open(read_end, "rb") as pipe, pytest.raises(pinfold.UnavailableError, match="twice"):
        Drive.import_archive(pipe, name=f"{name}-b", client=relayed_client)


async def test_disk_use_and_gc(sdk, client, name, holder):
    usage = await sdk.Storage.usage(client=client)
    [item] = [each for each in usage.items if each.name == name]
    assert (item.kind, item.sandbox, item.versions) == ("drive", holder.name, 1)
    assert item.project in [each.project for each in usage.projects]
    assert usage.free > 0

    idle = await sdk.Drive.get_or_create(f"{name}-idle", idle_expiration="1ms", client=client)
    eventually(
        lambda: idle.name in [e.name for e in pinfold.Storage.gc(dry_run=True, client=client)]
    )
    assert idle.name in [each.name for each in await sdk.Storage.gc(client=client)]
    with pytest.raises(pinfold.NotFoundError):
        await idle.refresh()
