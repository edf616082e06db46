import asyncio
import os
import shutil
import subprocess
import uuid
from pathlib import Path

import pytest

from pinfold.host.linux import btrfs
from pinfold.host.linux import syscalls as linux
from pinfold.host.storage import quota_limits
from pinfold.model.units import MIB
from tests.contract.storage.support import LIMIT, eventually, make_large, only, watch, write
from tests.support.trees import directory

pytestmark = pytest.mark.anyio
by_kernel = only("pool", "native with quotas")
by_measuring = only("directory", "native")
sizes = pytest.mark.parametrize("large", [False, True], ids=["small", "large"])


async def filled(storage, volume, size, large=False):
    await storage.create(volume, limit_bytes=LIMIT)
    if large:
        make_large(storage.path(volume))
    write(storage.path(volume) / "old", size)
    return storage.path(volume)


async def until_it_fits(storage, volume, size):
    async def fits():
        assert not await watch(storage, volume, rounds=2)
        return write(storage.path(volume) / "new", size) == size

    await eventually(fits)


@by_kernel
async def test_a_write_past_the_limit_is_refused_until_it_is_raised(storage, reopen):
    await storage.create("one", limit_bytes=LIMIT)
    await storage.close()
    storage = await reopen()
    assert LIMIT - MIB < write(storage.path("one") / "file", 2 * LIMIT) <= LIMIT
    await storage.set_limit("one", 2 * LIMIT)
    assert LIMIT - MIB < write(storage.path("one") / "more", 2 * LIMIT) <= LIMIT + MIB


@by_kernel
@sizes
@pytest.mark.parametrize("sealed", [False, True], ids=["live", "sealed"])
async def test_inherited_data_counts(storage, large, sealed):
    await filled(storage, "first", 10 * MIB, large)
    if sealed:
        await storage.seal("first")
    await storage.clone("first", "second", limit_bytes=LIMIT)
    assert 3 * MIB < write(storage.path("second") / "new", LIMIT) <= 6 * MIB


@by_kernel
async def test_a_full_volume_works_again_after_a_delete(storage):
    root = await filled(storage, "one", 2 * LIMIT)
    (root / "old").unlink()
    await until_it_fits(storage, "one", 14 * MIB)


@by_kernel
@sizes
async def test_deleting_inherited_data_makes_room_in_the_same_session(storage, large):
    await filled(storage, "first", 2 * LIMIT, large)
    await storage.seal("first")
    await storage.clone("first", "second", limit_bytes=LIMIT)
    assert write(storage.path("second") / "new", LIMIT) < MIB
    (storage.path("second") / "old").unlink()
    await until_it_fits(storage, "second", 12 * MIB)
    await watch(storage, "second")
    assert write(storage.path("second") / "more", LIMIT) <= 4 * MIB


@by_kernel
@sizes
async def test_deleting_inherited_data_makes_room_in_the_next_session(storage, large):
    await filled(storage, "first", 2 * LIMIT, large)
    await storage.seal("first")
    await storage.clone("first", "second", limit_bytes=LIMIT)
    (storage.path("second") / "old").unlink()
    await storage.seal("second")
    await storage.clone("second", "third", limit_bytes=LIMIT)
    assert write(storage.path("third") / "new", 12 * MIB) == 12 * MIB


@by_kernel
async def test_data_that_only_a_reader_keeps_does_not_count(storage):
    root = await filled(storage, "writer", 2 * LIMIT)
    await storage.clone("writer", "reader", limit_bytes=None)
    (root / "old").unlink()
    await until_it_fits(storage, "writer", 14 * MIB)

    await storage.delete("reader")
    await asyncio.to_thread(btrfs.sync_and_clean, root)
    await asyncio.to_thread(subprocess.run, ["btrfs", "subvolume", "sync", root], check=True)
    await asyncio.to_thread(btrfs.sync_and_clean, root)
    await watch(storage, "writer")
    assert write(root / "more", LIMIT) <= 2 * MIB


@by_kernel
@pytest.mark.parametrize("trick", ["unlink", "truncate"])
async def test_space_that_no_walk_would_find_still_counts(storage, trick):
    await filled(storage, "first", 12 * MIB)
    await storage.seal("first")
    await storage.clone("first", "second", limit_bytes=LIMIT)
    old = storage.path("second") / "old"
    with old.open("rb"):
        old.unlink() if trick == "unlink" else os.truncate(old, 4096)
        await watch(storage, "second")
        assert write(storage.path("second") / "new", LIMIT) <= 4 * MIB


@by_kernel
async def test_fooling_the_scan_gains_no_new_space(storage, monkeypatch):
    await filled(storage, "first", 4 * MIB)
    await storage.seal("first")
    await storage.clone("first", "second", limit_bytes=LIMIT)
    monkeypatch.setattr(btrfs, "referenced_bytes", lambda _: 0)
    written = 0
    for name in "abc":
        written += write(storage.path("second") / name, LIMIT)
        await watch(storage, "second", rounds=4)
    assert written <= LIMIT


@by_kernel
async def test_data_shared_in_from_another_volume_comes_to_count(storage, monkeypatch):
    monkeypatch.setattr(quota_limits, "_RELAXED_SECONDS", 0)
    other = await filled(storage, "other", 12 * MIB)
    await storage.create("one", limit_bytes=LIMIT)
    command = ["cp", "--reflink=always", other / "old", storage.path("one")]
    await asyncio.to_thread(subprocess.run, command, check=True)
    await watch(storage, "one")
    assert write(storage.path("one") / "new", LIMIT) <= 4 * MIB


async def test_a_session_that_filled_its_disk_can_resume_and_delete(storage, mounts):
    image = directory(mounts.tmpfs() / "image")
    (image / "from-the-image").touch()
    await storage.create("first", limit_bytes=LIMIT)
    root = mounts.overlay(image, storage.path("first"))
    for number in range(50):
        (directory(root / "tree" / str(number)) / "file").touch()
    write(root / "hog", 2 * LIMIT)
    linux.umount2(root)
    await storage.seal("first")

    await storage.clone("first", "second", limit_bytes=LIMIT)
    root = mounts.overlay(image, storage.path("second"))
    assert not await watch(storage, "second", rounds=3)
    (root / "from-the-image").unlink()
    shutil.rmtree(root / "tree")
    (root / "hog").unlink()
    await until_it_fits(storage, "second", 12 * MIB)
    linux.umount2(root)


@by_kernel
async def test_no_qgroup_outlives_its_data(storage):
    await filled(storage, "first", MIB)
    await storage.clone("first", "second", limit_bytes=None)
    slots = storage.path("first").parents[1]
    qgroups = Path("/sys/fs/btrfs", str(uuid.UUID(bytes=btrfs.filesystem_id(slots))), "qgroups")
    await storage.delete("first")
    await asyncio.to_thread(btrfs.sync_and_clean, slots)
    await asyncio.to_thread(subprocess.run, ["btrfs", "subvolume", "sync", slots], check=True)
    await storage.delete("second")

    async def swept():
        await storage.maintain()
        left = {path.name for path in qgroups.glob("0_*")} - {"0_5"}
        return not left and not os.listdir(slots / "retired.qgroups")

    await eventually(swept)


@by_measuring
@sizes
async def test_a_volume_past_its_limit_is_reported_until_it_is_raised(storage, large):
    root = await filled(storage, "one", 12 * MIB, large)
    assert not await watch(storage, "one")
    write(root / "new", 6 * MIB)
    await eventually(lambda: storage.over_limit("one"))
    await storage.set_limit("one", 2 * LIMIT)
    assert not await storage.over_limit("one")


@by_measuring
@sizes
async def test_a_volume_that_starts_over_its_limit_may_not_grow(storage, large):
    await filled(storage, "first", 2 * LIMIT, large)
    await storage.seal("first")
    await storage.clone("first", "second", limit_bytes=LIMIT)
    assert not await watch(storage, "second")
    write(storage.path("second") / "new", MIB)
    await eventually(lambda: storage.over_limit("second"))


@by_measuring
async def test_a_limit_is_remembered_across_a_restart(storage, reopen):
    await filled(storage, "one", 2 * LIMIT)
    await storage.close()
    storage = await reopen()
    await eventually(lambda: storage.over_limit("one"))
