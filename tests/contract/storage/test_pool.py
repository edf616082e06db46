import asyncio
import errno
import os
import subprocess

import pytest

from pinfold.host.linux import syscalls as linux
from pinfold.host.storage.disk import sync_filesystem
from pinfold.model.errors import StorageFullError
from pinfold.model.units import GIB, MIB
from tests.contract.storage.support import LIMIT, ROOMY, eventually, only, write
from tests.support.mounts import loop_devices_under

pytestmark = pytest.mark.anyio


def capacity(storage):
    status = os.statvfs(storage.path("any").parents[1])
    return status.f_blocks * status.f_frsize


def take(disk, leaving):
    """Use up the disk, as another program might."""
    status = os.statvfs(disk)
    with (disk / "filler").open("ab") as file:
        size = status.f_bavail * status.f_frsize - leaving
        os.posix_fallocate(file.fileno(), file.tell(), size)


def fill_with_names(root):
    """Use up the room for metadata too."""
    with pytest.raises(OSError, match="No space"):  # noqa: PT012
        for number in range(100_000):
            (root / str(number)).symlink_to("x" * 3000)


async def maintained(storage, condition):
    async def check():
        await storage.maintain()
        return condition()

    await eventually(check)


async def saved(storage, volume):
    await storage.create(volume, limit_bytes=LIMIT)
    (storage.path(volume) / "file").write_text(volume)
    await storage.seal(volume)


@only("pool")
async def test_a_restart_finds_the_filesystem_that_sandboxes_still_use(
    storage, reopen, mounts, disk
):
    await storage.create("live", limit_bytes=LIMIT)
    in_sandbox = mounts.bind(storage.path("live"))
    await storage.close()
    (in_sandbox / "file").write_text("written meanwhile")

    storage = await reopen()
    assert len(loop_devices_under(disk)) == 1
    assert (storage.path("live") / "file").read_text() == "written meanwhile"
    await storage.close()
    linux.umount2(in_sandbox)
    await eventually(lambda: not loop_devices_under(disk))


@only("pool")
async def test_a_power_cut_loses_nothing_acknowledged(storage, reopen, mounts, disk):
    await saved(storage, "sealed")
    await storage.create("live", limit_bytes=LIMIT)
    (storage.path("live") / "file").write_text("cloned")
    await storage.clone("live", "cloned", limit_bytes=None)
    await storage.create("synced", limit_bytes=LIMIT)
    with (storage.path("synced") / "file").open("w") as file:
        file.write("synced")
        file.flush()
        os.fsync(file.fileno())
    await storage.create("unsynced", limit_bytes=LIMIT)
    root = mounts.tmpfs() / "volumes"
    root.mkdir()
    command = ["cp", disk / "volumes/pool.img", disk / "volumes/format.json", root]
    await asyncio.to_thread(subprocess.run, command, check=True)

    copy = await reopen(root)
    for volume in ("sealed", "cloned", "synced"):
        assert (copy.path(volume) / "file").read_text() == volume
        assert await copy.size(volume) > 0
    await copy.delete("sealed")
    assert storage.path("sealed").exists()

    in_sandbox = mounts.bind(copy.path("synced"))
    await copy.close()
    copy = await reopen(root)
    assert write(in_sandbox / "hog", 2 * LIMIT) <= LIMIT
    assert (copy.path("synced") / "hog").exists()
    assert copy.report().kernel_limits


@only("directory", "native")
@pytest.mark.parametrize("saved_as", ["live", "clone"])
async def test_a_power_cut_of_the_disk_loses_nothing_acknowledged(
    storage, reopen, mounts, disk, saved_as
):
    await storage.create("live", limit_bytes=LIMIT)
    (storage.path("live") / "file").write_text("work")
    if saved_as == "live":
        await storage.seal("live")
    else:
        await storage.clone("live", saved_as, limit_bytes=None)
    copy = await reopen(mounts.after_power_cut(disk) / "volumes")
    assert (copy.path(saved_as) / "file").read_text() == "work"


@only("pool")
async def test_the_pool_follows_the_free_space_of_its_disk(reopen, disk):
    take(disk, leaving=300 * MIB)
    storage = await reopen()
    assert capacity(storage) < 300 * MIB
    (disk / "filler").unlink()
    await maintained(storage, lambda: capacity(storage) > 380 * MIB)
    take(disk, leaving=300 * MIB)
    await maintained(storage, lambda: capacity(storage) < 300 * MIB)


@only("pool")
async def test_an_unwatched_writer_cannot_fill_the_disk_under_the_pool(storage, disk):
    await saved(storage, "saved")
    await storage.create("hog", limit_bytes=ROOMY)
    assert await asyncio.to_thread(write, storage.path("hog") / "file", GIB) > 200 * MIB
    await asyncio.to_thread(sync_filesystem, storage.path("hog"))
    assert os.statvfs(disk).f_bavail > 0
    assert storage.room().level != "ok"

    await asyncio.to_thread(fill_with_names, storage.path("hog"))
    await storage.seal("hog")
    await storage.delete("hog")
    image = disk / "volumes/pool.img"
    await maintained(storage, lambda: image.stat().st_blocks * 512 < 64 * MIB)
    await maintained(storage, lambda: storage.room().level == "ok")
    assert (storage.path("saved") / "file").read_text() == "saved"


@only("pool")
async def test_work_can_be_saved_after_something_else_fills_the_disk(storage, disk):
    await storage.create("live", limit_bytes=LIMIT)
    write(storage.path("live") / "file", 4 * MIB)
    take(disk, leaving=MIB // 4)
    assert storage.room().level == "critical"
    await storage.seal("live")
    (disk / "filler").unlink()
    await saved(storage, "later")
    assert storage.room().level == "ok"


@only("pool")
async def test_a_pool_too_full_to_record_a_seal_grows_into_its_margin(storage, monkeypatch):
    await storage.create("live", limit_bytes=LIMIT)
    full, setxattr = capacity(storage), os.setxattr

    def refuse_while_full(*arguments):
        if capacity(storage) == full:
            raise OSError(errno.ENOSPC, "No space left on device")
        setxattr(*arguments)

    monkeypatch.setattr(os, "setxattr", refuse_while_full)
    await storage.seal("live")
    assert capacity(storage) > full


@only("directory", "pool")
async def test_room_has_three_levels(storage, disk):
    levels = [storage.room().level]
    for leaving in (80 * MIB, 40 * MIB):
        take(disk, leaving)
        levels.append(storage.room().level)
    assert levels == ["ok", "low", "critical"]


@only("directory")
async def test_a_copy_that_does_not_fit_is_refused_and_undone(storage, disk):
    await storage.create("source", limit_bytes=ROOMY)
    write(storage.path("source") / "file", 32 * MIB)
    take(disk, leaving=64 * MIB)
    with pytest.raises(StorageFullError):
        await storage.clone("source", "clone", limit_bytes=None)
    assert storage.volumes() == ["source"]
    assert storage.room().free_bytes > 60 * MIB
