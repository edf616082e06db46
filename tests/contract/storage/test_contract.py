"""What every driver promises."""

import asyncio
import contextlib
import os
import signal
import subprocess
import sys

import pytest

from pinfold.model.errors import ConflictError, InvalidRequestError, NotFoundError
from pinfold.model.units import MIB
from tests.contract.storage.support import LIMIT, ROOMY, make_large, only, write
from tests.support.trees import describe, make_rich_tree

pytestmark = pytest.mark.anyio

# Puts each round's number in every file in turn: in half by write, in half through a mapping.
BUSY_WRITER = """
import itertools, mmap, os
fds = [os.open(str(number), os.O_RDWR | os.O_CREAT) for number in range(20)]
for fd in fds:
    os.write(fd, bytes(8192))
maps = {fd: memoryview(mmap.mmap(fd, 0)).cast("Q") for fd in fds[::2]}
print(flush=True)
for turn in itertools.count():
    for fd in fds:
        if fd in maps:
            maps[fd][0] = turn
        else:
            os.pwrite(fd, turn.to_bytes(8, "little"), 0)
"""


async def test_a_volume_lives_from_create_to_delete(storage, kind):
    assert storage.report().driver == ("directory" if kind == "directory" else "btrfs")
    assert storage.report().kernel_limits == (kind in ("pool", "native with quotas"))
    await storage.create("one", limit_bytes=LIMIT)
    path = storage.path("one")
    assert os.listdir(path) == []
    (path / "file").write_text("work")
    for _ in range(2):
        await storage.seal("one")
    assert (storage.path("one") / "file").read_text() == "work"
    assert storage.volumes() == ["one"]
    for _ in range(2):
        await storage.delete("one")
    assert storage.volumes() == []
    assert not path.parent.exists()
    assert not await storage.over_limit("one")
    await storage.create("one", limit_bytes=LIMIT)
    assert os.listdir(path) == []


async def test_misuse_is_named_and_harms_nothing(storage):
    await storage.create("one", limit_bytes=LIMIT)
    (storage.path("one") / "file").touch()
    await storage.seal("one")
    with pytest.raises(ConflictError):
        await storage.create("one", limit_bytes=LIMIT)
    with pytest.raises(ConflictError):
        await storage.clone("one", "one", limit_bytes=None)
    with pytest.raises(ConflictError):
        await storage.set_limit("one", LIMIT)
    with pytest.raises(NotFoundError):
        await storage.clone("missing", "two", limit_bytes=None)
    with pytest.raises(NotFoundError):
        await storage.seal("missing")
    for bad in ("", "..", "one/tree", "one\n"):
        with pytest.raises(InvalidRequestError):
            await storage.delete(bad)
    assert storage.volumes() == ["one"]
    assert os.listdir(storage.path("one")) == ["file"]


async def test_a_clone_is_exact_and_outlives_its_source(storage):
    await storage.create("source", limit_bytes=LIMIT)
    make_rich_tree(storage.path("source"))
    expected = describe(storage.path("source"))
    await storage.clone("source", "sealed", limit_bytes=None)
    (storage.path("source") / "tool").write_text("later")
    await storage.clone("sealed", "fork", limit_bytes=LIMIT)
    assert describe(storage.path("fork")) == expected
    (storage.path("fork") / "tool").write_text("forked")
    await storage.delete("source")
    assert describe(storage.path("sealed")) == expected


@only("pool", "native")
async def test_btrfs_refuses_writes_to_sealed_volumes(storage):
    await storage.create("sealed", limit_bytes=LIMIT)
    await storage.clone("sealed", "cloned", limit_bytes=None)
    await storage.seal("sealed")
    for volume in ("sealed", "cloned"):
        with pytest.raises(OSError, match="Read-only"):
            (storage.path(volume) / "file").touch()


@pytest.mark.parametrize("large", [False, True], ids=["small", "large"])
async def test_sizes_count_shared_data_and_forget_deleted_data(storage, large):
    def about(megabytes):
        return pytest.approx(megabytes * MIB + large * MIB, abs=0.7 * MIB)

    await storage.create("first", limit_bytes=ROOMY)
    if large:
        make_large(storage.path("first"))
    write(storage.path("first") / "old", 4 * MIB)
    assert await storage.size("first", exact=large) == about(4)
    await storage.clone("first", "live", limit_bytes=None)
    assert await storage.size("live", exact=large) == about(4)
    await storage.seal("first")
    await storage.clone("first", "second", limit_bytes=ROOMY)
    write(storage.path("second") / "new", 2 * MIB)
    assert await storage.size("second", exact=large) == about(6)
    (storage.path("second") / "old").unlink()
    await storage.seal("second")
    assert await storage.size("second", exact=large) == about(2)


async def test_a_clone_of_a_busy_volume_shows_one_instant(storage):
    await storage.create("busy", limit_bytes=LIMIT)
    command = [sys.executable, "-c", BUSY_WRITER]
    writer = await asyncio.to_thread(
        subprocess.Popen, command, cwd=storage.path("busy"), stdout=subprocess.PIPE
    )

    def turns(volume):
        files = [storage.path(volume) / str(number) for number in range(20)]
        return [int.from_bytes(file.read_bytes()[:8], "little") for file in files]

    @contextlib.asynccontextmanager
    async def hold_still():
        writer.send_signal(signal.SIGSTOP)
        await asyncio.to_thread(os.waitpid, writer.pid, os.WUNTRACED)
        instants.append(turns("busy"))
        yield
        writer.send_signal(signal.SIGCONT)

    instants = []
    with writer:
        try:
            writer.stdout.readline()
            for number in range(6):
                await storage.clone("busy", f"v{number}", limit_bytes=None, hold_still=hold_still)
        finally:
            writer.kill()
    assert [turns(f"v{number}") for number in range(6)] == instants


@pytest.mark.parametrize("moment", ["before", "after"])
async def test_a_cancelled_clone_leaves_nothing(storage, moment):
    reached = asyncio.Event()

    async def stall(now):
        if now == moment:
            reached.set()
            await asyncio.Future()

    @contextlib.asynccontextmanager
    async def hold_still():
        await stall("before")
        yield
        await stall("after")

    await storage.create("source", limit_bytes=LIMIT)
    clone = asyncio.create_task(
        storage.clone("source", "clone", limit_bytes=None, hold_still=hold_still)
    )
    await reached.wait()
    assert storage.volumes() == ["source"]
    clone.cancel()
    await asyncio.wait([clone])
    assert os.listdir(storage.path("source").parents[1]).count("clone") == 0
    await storage.clone("source", "clone", limit_bytes=None)


@only("directory")
async def test_a_copy_whose_source_is_deleted_is_not_passed_off_as_whole(storage):
    @contextlib.asynccontextmanager
    async def hold_still():
        yield
        await storage.delete("source")

    await storage.create("source", limit_bytes=LIMIT)
    with pytest.raises(NotFoundError):
        await storage.clone("source", "clone", limit_bytes=None, hold_still=hold_still)
    assert storage.volumes() == []


async def test_many_volumes_at_once(storage):
    async def life(name):
        await storage.create(name, limit_bytes=LIMIT)
        (storage.path(name) / "file").write_text(name)
        await storage.seal(name)
        await storage.clone(name, f"{name}_next", limit_bytes=LIMIT)
        await asyncio.gather(storage.delete(name), storage.delete(name), storage.maintain())
        return (storage.path(f"{name}_next") / "file").read_text()

    names = [f"v{number}" for number in range(10)]
    assert await asyncio.gather(*map(life, names)) == names


async def test_reopening_keeps_volumes_and_clears_what_a_crash_left(storage, reopen):
    await storage.create("sealed", limit_bytes=LIMIT)
    write(storage.path("sealed") / "file", MIB)
    await storage.seal("sealed")
    size = await storage.size("sealed")
    await storage.create("writable", limit_bytes=LIMIT)
    leftover = storage.path("half").parent
    (leftover / "partial/files").mkdir(parents=True)
    await storage.close()

    storage = await reopen()
    assert storage.volumes() == ["sealed", "writable"]
    assert await storage.size("sealed") == size
    assert not leftover.exists()
