"""A drive's files, reached with no sandbox."""

import random
import socket
import tarfile
from urllib.parse import urlsplit

import pytest

import pinfold
from tests.support.server import TINY, eventually


@pytest.fixture
def drive(client, name):
    return pinfold.Drive.get_or_create(name, max_size="16M", client=client)


def mounting(client, drive, **terms):
    mounts = {"/data": pinfold.Mount(drive, **terms)}
    return pinfold.Sandbox.create(image=TINY, mounts=mounts, client=client)


def half_an_upload(server, drive):
    """Sends a whole file and then stalls, and returns the socket once the drive is held."""
    address, header = urlsplit(server.url), tarfile.TarInfo("half")
    connection = socket.create_connection((address.hostname, address.port))
    head = (
        f"POST /pinfold/v1/drives/{drive.name}/fs/write HTTP/1.1\r\nHost: x\r\n"
        f"Authorization: Bearer {server.token}\r\nContent-Length: 99999\r\n\r\n"
    )
    connection.sendall(head.encode() + header.tobuf())
    eventually(lambda: drive.refresh().holder)
    return connection


@pytest.mark.anyio
async def test_each_change_is_a_version_and_any_can_be_read(sdk, client, name):
    drive = await sdk.Drive.get_or_create(name, client=client)
    assert await drive.files().list() == []
    await drive.files().write("a/b", "one")
    await drive.files().write("/a/b", "two")
    assert await drive.files().read_text("a/b") == "two"
    await drive.files().remove("a", recursive=True)
    assert not await drive.files().exists("a")
    assert await drive.files(version=1).read_text("a/b") == "one"
    assert [each.origin async for each in drive.versions()] == ["upload"] * 3
    with pytest.raises(pinfold.NotFoundError, match="no version 9"):
        await drive.files(version=9).exists("a")
    with pytest.raises(pinfold.InvalidRequestError, match="never changes"):
        await drive.files(version=1).write("a", "")
    with pytest.raises(pinfold.NotFoundError, match="'/nothing': No such"):
        await drive.files().read_bytes("nothing")


def test_a_sandbox_can_change_what_was_uploaded_and_its_private_files_can_be_read(client, drive):
    drive.files().write("d/f", "up")
    with mounting(client, drive) as writer:
        writer.run("echo more >> /data/d/f; : > /data/d/g", shell=True, check=True)
        writer.run("umask 77; mkdir /data/r; echo s > /data/r/f", shell=True, sudo=True)
    assert drive.files().read_text("r/f") == "s\n"
    drive.files().write("r/new", "")
    assert (drive.files().stat("r/new").uid, drive.files().stat("d/f").uid) == (0, 1000)


def test_a_writers_lease_is_respected(client, drive):
    drive.files().write("f", "committed")
    with mounting(client, drive) as writer:
        writer.files.write("/data/f", "the writer's")
        with pytest.raises(pinfold.ConflictError, match=writer.name):
            drive.files().write("f", bytes(4 << 20))
        with pytest.raises(pinfold.ConflictError, match="Gave up"):
            drive.files(wait=0.2).remove("f")
        assert drive.files().read_text("f") == "committed"
    assert drive.files().read_text("f") == "the writer's"


def test_an_upload_holds_the_lease_and_leaves_nothing_if_its_client_dies(server, client, drive):
    drive.files().write("f", "")
    with half_an_upload(server, drive):
        with pytest.raises(pinfold.ConflictError, match="held by an upload"):
            mounting(client, drive)
        with mounting(client, drive, read_only=True) as reader:
            assert [each.name for each in reader.files.list("/data")] == ["f"]
    eventually(lambda: not drive.refresh().holder)
    assert drive.info.version == 1


def test_an_upload_leaves_nothing_if_the_server_dies(start_server):
    server = start_server()
    client = pinfold.Client(url=server.url, token=server.token)
    drive = pinfold.Drive.get_or_create("d", client=client)
    with half_an_upload(server, drive):
        server.kill()
    server.start()
    assert (drive.refresh().holder, drive.info.version) == (None, 0)
    assert not [*pinfold.Sandbox.list(client=client), *(server.home / "run/guests").iterdir()]
    drive.files().write("f", "")


def test_nothing_outside_the_drive_is_reached(client, drive):
    with mounting(client, drive) as writer:
        script = "ln -s /etc/passwd /data/secret; ln -s / /data/top"
        writer.run(script, shell=True, check=True)
    with pytest.raises(pinfold.NotFoundError):
        drive.files().read_bytes("secret")
    with pytest.raises(pinfold.InvalidRequestError, match="leads out of the drive"):
        drive.files().write("top/f", "")
    with pytest.raises(pinfold.InvalidRequestError, match=r"without `\.\.`"):
        drive.files().list("..")
    assert drive.refresh().version == 1


def test_what_does_not_fit_is_not_committed(drive):
    drive.files().write("a", random.Random(1).randbytes(12 << 20))
    with pytest.raises(pinfold.StorageFullError):
        drive.files().write("b", random.Random(2).randbytes(12 << 20))
    assert (drive.refresh().version, drive.info.holder) == (1, None)
