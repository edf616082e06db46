"""On btrfs, a comparison skips what two volumes inherited, and still gives the walk's answer."""

import itertools
import os
import random
import subprocess

import pytest

from pinfold.host.linux import btrfs, btrfs_tree
from pinfold.host.storage import ancestry
from pinfold.host.storage.drivers import open_storage
from pinfold.host.trees.diff import diff_trees, trees_are_identical
from pinfold.host.trees.jobs import suspects
from pinfold.host.trees.jobs.diff import are_identical, diff
from pinfold.model.units import GIB, MIB
from tests.support.trees import directory, make_deep_tree
from tests.system.trees.edits import Editor, plant

pytestmark = pytest.mark.anyio


class Volumes:
    def __init__(self, storage):
        self.storage = storage
        self._numbers = itertools.count()

    def files(self, volume):
        return self.storage.path(volume) / "files"

    async def start(self, source=None):
        volume = f"v{next(self._numbers)}"
        if source:
            await self.storage.clone(source, volume, limit_bytes=GIB)
        else:
            await self.storage.create(volume, limit_bytes=GIB)
            self.files(volume).mkdir()
        return volume

    async def commit(self, source, change=lambda root: None):
        volume = await self.start(source)
        change(self.files(volume))
        await self.storage.seal(volume)
        return volume

    async def changes(self, old, new, limit=10_000):
        """What the shortcut finds, once that has been checked against the walk."""
        diverged = await self.storage.divergence(old, new)
        assert diverged is not None
        roots = str(self.files(old)), str(self.files(new))
        found = diff(*roots, limit, diverged)
        assert found == diff(*roots, limit, None)
        return found[0]

    async def are_identical(self, old, new, paths=None):
        roots = str(self.files(old)), str(self.files(new))
        found = are_identical(*roots, paths, await self.storage.divergence(old, new))
        assert found == are_identical(*roots, paths, None)
        return found


@pytest.fixture
def disk(mounts):
    # Small blocks make a deep B-tree of few files.
    return mounts.disk("btrfs", GIB // 2, "--nodesize=4096")


async def open_on(disk):
    return await open_storage(disk / "volumes", driver="auto", reserve_bytes=32 * MIB)


@pytest.fixture
async def volumes(disk):
    storage = await open_on(disk)
    yield Volumes(storage)
    await storage.close()


def long_name(number):
    return f"{number:0>255}"


def fill(root, count=120):
    for number in range(count):
        (root / long_name(number)).touch()


@pytest.mark.parametrize("seed", range(3))
async def test_any_two_volumes_of_a_history_compare_as_the_walk_does(volumes, seed):
    chance = random.Random(seed)
    storage = volumes.storage
    kept = [await volumes.commit(None, lambda root: plant(root, chance))]
    for _ in range(12):
        source = kept[-1] if chance.random() < 0.6 else chance.choice(kept)
        volume = await volumes.start(source)
        for _ in range(chance.choice([0, 1, 1, 1, 2, 6])):
            Editor(volumes.files(volume), chance).edit()
            if chance.random() < 0.1:
                await storage.clone(
                    volume, reader := f"r{chance.getrandbits(64)}", limit_bytes=None
                )
                kept.append(reader)
        await storage.seal(volume)

        await volumes.changes(source, volume)
        identical = await volumes.are_identical(source, volume)
        assert identical or not await storage.is_untouched(volume, source)
        pair = chance.sample([chance.choice(kept), volume], 2)
        await volumes.changes(*pair, limit=chance.choice([1, 10_000, 10_000]))
        await volumes.are_identical(*pair, chance.choice([None, ["directory0"], ["a", "b/a"]]))

        kept.append(volume)
        if len(kept) > 3 and chance.random() < 0.4:
            await storage.delete(kept.pop(chance.randrange(len(kept) - 1)))


async def without_each(volumes, full, numbers):
    """Of 13 neighbours, one is the first of its leaf. Its removal is in no rewritten range."""
    return {
        name: await volumes.commit(full, lambda root, name=name: (root / name).unlink())
        for name in map(long_name, numbers)
    }


async def test_no_removal_hides_between_leaves(volumes):
    full = await volumes.commit(None, lambda root: fill(root, 40))
    for name, less in (await without_each(volumes, full, range(14, 27))).items():
        assert await volumes.changes(full, less) == [(name, "removed")]
        assert await volumes.changes(less, full) == [(name, "added")]


async def test_removals_on_two_branches_do_not_cancel_out(volumes):
    full = await volumes.commit(None, lambda root: fill(root, 70))
    olds, news = [await without_each(volumes, full, range(at, at + 13)) for at in (14, 54)]
    for (added, old), (removed, new) in itertools.product(olds.items(), news.items()):
        diverged = await volumes.storage.divergence(old, new)
        found, _ = diff(str(volumes.files(old)), str(volumes.files(new)), 10, diverged)
        assert found == [(added, "added"), (removed, "removed")]


async def test_a_reused_inode_number_is_another_file(volumes):
    def make(content):
        def change(root):
            (directory(root / "made") / "file").write_text(content)
            os.utime(root / "made/file", (0, 0))

        return change

    empty = await volumes.commit(None)
    first, second = [await volumes.commit(empty, make(content)) for content in "ab"]
    assert len({(volumes.files(each) / "made/file").stat().st_ino for each in (first, second)}) == 1
    assert await volumes.changes(first, second) == [("made/file", "changed")]


async def test_a_change_shows_under_every_name_however_deep(volumes):
    depth = 2100

    def make(root):
        make_deep_tree(root, depth)
        for number in range(50):
            os.link(root / "top-link", root / long_name(number))

    old = await volumes.commit(None, make)
    new = await volumes.commit(old, lambda root: (root / "top-link").write_text("changed"))
    diverged = await volumes.storage.divergence(old, new)
    trees = volumes.files(old), volumes.files(new)
    found = await diff_trees(*trees, limit=100, diverged=diverged)
    names = [*map(long_name, range(50)), r"\xff/" * depth + "leaf", "top-link"]
    assert [change.path for change in found.changes] == names
    assert not await trees_are_identical(*trees, None, diverged=diverged)


async def test_what_was_synced_before_a_power_cut_shows(mounts, disk, volumes):
    old = await volumes.commit(None, lambda root: plant(root, random.Random(0)))
    new = await volumes.start(old)
    btrfs.commit(disk)
    root = volumes.files(new)
    written, removed = [path for path in sorted(root.rglob("*")) if path.is_file()][:2]
    status = written.stat()
    written.write_bytes(bytes(status.st_size or 1))
    os.utime(written, ns=(0, status.st_mtime_ns))
    removed.unlink()
    for path in (written, removed.parent):
        os.fsync(fd := os.open(path, os.O_RDONLY))
        os.close(fd)

    after = Volumes(await open_on(mounts.after_power_cut(disk)))
    await after.storage.seal(new)
    assert [kind for _, kind in await after.changes(old, new)] == ["changed", "removed"]
    assert not await after.are_identical(old, new)
    await after.storage.close()


@pytest.mark.parametrize(
    "change",
    [
        lambda root: None,
        lambda root: (root / "1500").write_text("changed"),
        lambda root: (root / "added").touch(),
        lambda root: (root / "1500").rename(root / "1501"),
        lambda root: (root / "1500").unlink(),
    ],
    ids=["nothing", "write", "create", "rename", "remove"],
)
async def test_one_change_in_a_large_directory_reads_little(volumes, monkeypatch, change):
    old = await volumes.commit(None, lambda root: [os.mknod(root / str(n)) for n in range(3000)])
    between = await volumes.commit(old, change)
    new = await volumes.commit(between)
    await volumes.storage.delete(between)
    expected = await volumes.changes(old, new)
    read = []

    def search(*arguments, **options):
        for item in btrfs_tree.search(*arguments, **options):
            read.append(item)
            yield item

    monkeypatch.setattr(suspects, "search", search)
    monkeypatch.setattr(os, "listdir", None)
    diverged = await volumes.storage.divergence(old, new)
    found = diff(str(volumes.files(old)), str(volumes.files(new)), 10, diverged)
    monkeypatch.undo()
    assert found == (expected, False)
    assert len(read) < 3000


async def test_with_too_many_changes_to_hold_the_walk_decides(volumes, monkeypatch):
    monkeypatch.setattr(suspects, "_MOST_FINDINGS", 10)
    old = await volumes.commit(None)
    assert len(await volumes.changes(old, await volumes.commit(old, fill))) == 120


async def test_unrelated_and_unsealed_volumes_have_no_divergence(volumes):
    first, second = [await volumes.commit(await volumes.commit(None)) for _ in range(2)]
    assert await volumes.storage.divergence(first, second) is None
    assert await volumes.storage.divergence(first, await volumes.start(first)) is None


async def test_a_record_that_names_another_parent_is_ignored(volumes):
    first, second = [
        await volumes.commit(await volumes.commit(await volumes.commit(None))) for _ in range(2)
    ]
    source, target = (volumes.storage.path(each).parent for each in (first, second))
    os.setxattr(target, ancestry._ATTRIBUTE, os.getxattr(source, ancestry._ATTRIBUTE))
    assert await volumes.storage.divergence(first, second) is None


async def test_the_record_is_stored_as_documented(volumes):
    first = await volumes.commit(None)
    second = await volumes.commit(first)
    slot = volumes.storage.path(await volumes.commit(second)).parent
    older, parent = (btrfs.subvolume_info(volumes.storage.path(each)) for each in (first, second))
    left_at = parent.created_transaction.to_bytes(8, "little")
    expected = b"\x01" + parent.uuid + older.uuid + left_at
    assert os.getxattr(slot, "trusted.pinfold.ancestry") == expected


@pytest.mark.parametrize(
    "alter",
    [lambda record: b"\x02" + record[1:], lambda record: record[:-1]],
    ids=["later format", "cut short"],
)
async def test_a_record_that_cannot_be_read_leaves_only_the_parent_known(volumes, alter):
    first = await volumes.commit(None)
    second = await volumes.commit(first)
    third = await volumes.commit(second, lambda root: (root / "file").touch())
    slot = volumes.storage.path(third).parent
    os.setxattr(slot, ancestry._ATTRIBUTE, alter(os.getxattr(slot, ancestry._ATTRIBUTE)))
    assert await volumes.storage.divergence(first, third) is None
    assert await volumes.changes(second, await volumes.commit(third)) == [("file", "added")]


def run_btrfs(*arguments):
    subprocess.run(["btrfs", *arguments], check=True)


async def test_a_balance_and_a_defragmentation_hide_no_change_and_add_none(disk, volumes):
    def make(root):
        fill(root)
        for name in ("kept", "written"):
            (root / name).write_bytes(b"a" * 20_000)

    def change(root):
        status = (root / "written").stat()
        (root / "written").write_bytes(b"b" * status.st_size)
        os.utime(root / "written", ns=(status.st_atime_ns, status.st_mtime_ns))
        (root / long_name(60)).unlink()

    def compress(root):
        run_btrfs("filesystem", "defragment", "-r", "-czstd", root)

    old = await volumes.commit(None, make)
    new, same = await volumes.commit(old, change), await volumes.commit(old, compress)
    run_btrfs("balance", "start", "--full-balance", disk)
    for source in (old, same):
        found = await volumes.changes(source, new)
        assert found == [(long_name(60), "removed"), ("written", "changed")]
    assert await volumes.are_identical(old, same)


async def test_a_long_history_forgets_only_its_oldest_volumes(volumes):
    line = [await volumes.commit(None)]
    for number in range(130):
        await volumes.storage.clone(line[-1], f"c{number}", limit_bytes=None)
        line.append(f"c{number}")
    assert await volumes.changes(line[-129], line[-1]) == []
    assert await volumes.storage.divergence(line[-130], line[-1]) is None
