import os

import pytest

from pinfold.host.trees.copy import copy_tree
from pinfold.host.trees.diff import diff_trees
from pinfold.model.units import MIB, TIB
from tests.support.trees import NOT_UTF8, describe, directory, make_rich_tree, scramble

pytestmark = pytest.mark.anyio


@pytest.fixture
def old(top):
    return directory(top / "old")


@pytest.fixture
def new(top):
    return directory(top / "new")


async def changes(old, new):
    diff = await diff_trees(old, new, limit=1000)
    assert not diff.truncated
    return [(change.path, change.kind) for change in diff.changes]


async def test_a_copy_has_no_changes(old, new):
    make_rich_tree(old)
    await copy_tree(old, new)
    assert await changes(old, new) == []


@pytest.mark.parametrize("offset", [0, 5 * MIB], ids=["in data", "in a hole"])
async def test_a_change_that_keeps_size_and_time_shows(old, new, offset):
    (old / "cache").write_bytes(b"clean")
    os.truncate(old / "cache", TIB)
    await copy_tree(old, new)
    with (new / "cache").open("r+b") as file:
        file.seek(offset)
        file.write(b"dirty")
    os.utime(new / "cache", ns=(0, (old / "cache").stat().st_mtime_ns))
    assert await changes(old, new) == [("cache", "changed")]
    assert await changes(new, old) == [("cache", "changed")]


@pytest.mark.parametrize("size", [100, 8192, MIB], ids=["inline", "one extent", "many extents"])
async def test_a_change_shows_among_shared_blocks(mounts, size):
    disk = mounts.disk("btrfs", 256 * MIB)
    old, new = directory(disk / "old"), directory(disk / "new")
    for name in ("poisoned", "untouched"):
        with (old / name).open("wb") as file:
            for offset in range(0, size, 16384):
                os.pwrite(file.fileno(), b"x" * min(size, 8192), offset)
    await copy_tree(old, new)
    status = (old / "poisoned").stat()
    with (new / "poisoned").open("r+b") as file:
        os.pwrite(file.fileno(), b"y", status.st_size - 1)
    os.utime(new / "poisoned", ns=(0, status.st_mtime_ns))
    assert await changes(old, new) == [("poisoned", "changed")]


async def test_equal_addresses_on_two_filesystems_prove_nothing(mounts):
    old, new = (directory(mounts.disk("btrfs", 256 * MIB) / "tree") for _ in range(2))
    for root, byte in ((old, b"x"), (new, b"y")):
        (root / "file").write_bytes(byte * 8192)
        os.utime(root / "file", (0, 0))
    assert await changes(old, new) == [("file", "changed")]


async def test_a_directory_that_becomes_a_symlink_loses_its_files(old, new):
    (directory(old / "bin") / "tool").touch()
    await copy_tree(old, new)
    (new / "bin").rename(new / "moved")
    (new / "bin").symlink_to("moved")
    assert await changes(old, new) == [
        ("bin", "changed"),
        ("bin/tool", "removed"),
        ("moved", "added"),
        ("moved/tool", "added"),
    ]


async def test_odd_names_are_spelled_apart_in_valid_text(new):
    for name in (NOT_UTF8, r"caf\xe9", "café"):
        (new / name).touch()
    assert [path for path, _ in await changes(None, new)] == [r"caf\\xe9", r"caf\xe9", "café"]


async def test_a_long_diff_says_that_it_is_cut(new):
    for name in "abc":
        (new / name).touch()
    assert not (await diff_trees(None, new, limit=3)).truncated
    diff = await diff_trees(None, new, limit=2)
    assert diff.truncated
    assert [change.path for change in diff.changes] == ["a", "b"]


@pytest.mark.parametrize("seed", range(5))
async def test_random_changes_are_all_found(old, new, seed):
    scramble(old, seed)
    await copy_tree(old, new)
    scramble(new, seed + 100)
    before, after = (describe(root, times=False, links=False) for root in (old, new))
    expected = [
        (
            os.fsencode(path).decode(errors="backslashreplace"),
            "added" if path not in before else "changed" if path in after else "removed",
        )
        for path in before | after
        if before.get(path) != after.get(path)
    ]
    assert await changes(old, new) == sorted(expected)
