import os

import pytest

from pinfold.host.trees.copy import copy_tree, keep_paths
from pinfold.host.trees.jobs.cursor import Cursor
from pinfold.host.trees.jobs.measure import measure
from pinfold.host.trees.measure import measure_tree
from pinfold.model.errors import ConflictError, InvalidRequestError, StorageFullError
from pinfold.model.units import MIB
from tests.support.trees import acl, describe, directory, make_rich_tree, scramble

pytestmark = pytest.mark.anyio


@pytest.fixture
def source(top):
    return directory(top / "source")


@pytest.fixture
def target(top):
    return directory(top / "target")


def write(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)


def read(root):
    files = [path for path in root.rglob("*") if path.is_file() and not path.is_symlink()]
    return {str(path.relative_to(root)): path.read_text() for path in files}


@pytest.mark.parametrize("filesystem", ["ext4", "btrfs"])
async def test_a_copy_keeps_everything(mounts, filesystem):
    disk = mounts.disk(filesystem, 256 * MIB)
    source, target = directory(disk / "source"), directory(disk / "target")
    make_rich_tree(source)
    await copy_tree(source, target)
    assert describe(target) == describe(source)
    assert (target / "sparse").stat().st_blocks * 512 < MIB


async def test_a_copy_shares_data_where_it_can(mounts):
    disk = mounts.disk("btrfs", 256 * MIB)
    (directory(disk / "source") / "file").write_bytes(bytes(32 * MIB))
    for number in range(8):
        await copy_tree(disk / "source", directory(disk / f"copy{number}"))


@pytest.mark.parametrize("seed", range(5))
async def test_random_trees_are_copied_exactly(source, target, seed):
    scramble(source, seed, steps=80)
    await copy_tree(source, target)
    assert describe(target) == describe(source)


async def test_a_copy_stops_short_of_filling_the_disk(mounts):
    disk = mounts.tmpfs("64m")
    (directory(disk / "source") / "file").write_bytes(bytes(24 * MIB))
    with pytest.raises(StorageFullError):
        await copy_tree(disk / "source", directory(disk / "target"), spare_bytes=32 * MIB)


@pytest.mark.parametrize("empty_files", [0, 600], ids=["small", "large"])
async def test_measuring_counts_data_once_and_holes_never(top, source, empty_files):
    (top / "outside").write_bytes(bytes(4 * MIB))
    (source / "out").symlink_to(top)
    (source / "file").write_bytes(bytes(MIB))
    os.link(source / "file", directory(source / "below") / "again")
    os.truncate(source / "file", 100 * MIB)
    for number in range(empty_files):
        (source / str(number)).touch()
    assert await measure_tree(source) == MIB + 512 * (2 + empty_files)


def test_a_cursor_notices_that_its_way_back_has_moved(tmp_path):
    directory(tmp_path / "a/b")
    with Cursor(str(tmp_path)) as cursor:
        cursor.jump(["a", "b"])
        (tmp_path / "a/b").rename(tmp_path / "b")
        with pytest.raises(ConflictError):
            cursor.leave()


def test_moving_a_directory_does_not_stop_a_measurement(tmp_path, monkeypatch):
    for name in "ab":
        (directory(tmp_path / "top" / name) / "file").write_bytes(bytes(MIB))
    leave = Cursor.leave

    def move_then_leave(cursor):
        if len(cursor.names) == 2:
            tmp_path.joinpath(*cursor.names).rename(tmp_path / cursor.names[-1])
        return leave(cursor)

    monkeypatch.setattr(Cursor, "leave", move_then_leave)
    assert measure(str(tmp_path)) >= 2 * MIB


async def test_only_the_kept_paths_change(source, target):
    write(source, {"cache/new": "1", "src/main": "poison", "deep/er/kept": "2", "deep/other": "3"})
    write(target, {"cache/old": "0", "src/main": "clean", "gone/file": "0"})
    await keep_paths(source, target, ["cache/", "cache/new", "./deep/er/kept", "gone", "no/where"])
    assert read(target) == {"cache/new": "1", "src/main": "clean", "deep/er/kept": "2"}
    assert sorted(os.listdir(target)) == ["cache", "deep", "src"]


async def test_a_kept_tree_is_exact_under_a_default_acl(source, target):
    make_rich_tree(directory(source / "kept"))
    os.setxattr(target, "system.posix_acl_default", acl(5))
    await keep_paths(source, target, ["kept"])
    assert describe(target / "kept") == describe(source / "kept")


async def test_a_symlink_in_the_source_brings_in_nothing_else(source, target):
    write(source, {"src/main": "poison"})
    write(target, {"cache/main": "old"})
    (source / "cache").symlink_to("src")
    await keep_paths(source, target, ["cache/main"])
    assert read(target) == {}


async def test_a_symlink_in_the_target_redirects_no_write_or_removal(source, target):
    write(source, {"cache/main": "poison", "file": "poison"})
    write(target, {"src/main": "clean", "src/other": "clean"})
    (target / "cache").symlink_to("src")
    (target / "absent").symlink_to("src")
    (target / "file").symlink_to("src/main")
    await keep_paths(source, target, ["cache/main", "absent/other", "file"])
    assert read(target / "src") == {"main": "clean", "other": "clean"}
    assert read(target / "cache") == {"main": "poison"}


async def test_a_hard_link_in_the_target_redirects_no_write(source, target):
    write(source, {"kept": "poison"})
    write(target, {"main": "clean"})
    os.link(target / "main", target / "kept")
    await keep_paths(source, target, ["kept"])
    assert read(target) == {"main": "clean", "kept": "poison"}


@pytest.mark.parametrize("path", ["", ".", "/etc", "a/../b", "a\0", "x" * 256, "\ud800"], ids=ascii)
async def test_bad_paths_cannot_be_kept(source, target, path):
    with pytest.raises(InvalidRequestError):
        await keep_paths(source, target, [path])
