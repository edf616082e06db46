"""Honest layers come out as their authors meant."""

import os
import stat
import struct
import tarfile

import pytest

from tests.support.oci import MTIME, directory, entry, file, hard_link, layer, symlink
from tests.system.images.support import IDS, listing

pytestmark = pytest.mark.anyio


@pytest.mark.parametrize("dialect", [tarfile.PAX_FORMAT, tarfile.GNU_FORMAT])
async def test_files_keep_their_metadata(unpack, dialect):
    odd_name = os.fsdecode(b"caf\xe9" * 40)
    tree = await unpack(
        layer(
            directory("./", mode=0o751),
            directory("shared", mode=0o2770, uid=7, gid=8),
            file("shared/sudo", "program", mode=0o4755),
            hard_link("shared/again", "shared/sudo"),
            file(odd_name, uid=65535, gid=1000),
            symlink("link", odd_name, uid=5),
            entry("pipe", tarfile.FIFOTYPE),
            dialect=dialect,
        )
    )

    def facts(name):
        status = (tree / name).lstat()
        assert status.st_mtime == MTIME
        return stat.filemode(status.st_mode), status.st_uid - IDS.base, status.st_gid - IDS.base

    assert facts(".") == ("drwxr-x--x", 0, 0)
    assert facts("shared") == ("drwxrws---", 7, 8)
    assert facts("shared/sudo") == ("-rwsr-xr-x", 0, 0)
    assert facts(odd_name) == ("-rw-r--r--", 65535, 1000)
    assert facts("link") == ("lrwxrwxrwx", 5, 0)
    assert facts("pipe") == ("prw-r--r--", 0, 0)
    assert (tree / "shared/again").samefile(tree / "shared/sudo")
    assert os.readlink(tree / "link") == odd_name


async def test_capabilities_hold_only_inside_sandboxes(unpack):
    net_raw = struct.pack("<5I", 0x0200_0001, 1 << 13, 0, 0, 0)
    xattrs = {"security.capability": net_raw, "user.note": b"\xff\n\x00="}
    tree = await unpack(layer(file("ping", "program", uid=3, xattrs=xattrs)))
    stored = struct.unpack("<6I", os.getxattr(tree / "ping", "security.capability"))
    assert stored == (0x0300_0001, 1 << 13, 0, 0, 0, IDS.base)
    assert os.getxattr(tree / "ping", "user.note") == b"\xff\n\x00="


async def test_ids_past_the_range_become_nobody_without_set_id_bits(unpack):
    tree = await unpack(layer(file("tool", mode=0o6755, uid=1 << 21, gid=1 << 40)))
    status = (tree / "tool").stat()
    assert (status.st_uid, status.st_gid) == (IDS.base + 65534, IDS.base + 65534)
    assert stat.S_IMODE(status.st_mode) == 0o755


async def test_whiteouts_hide_lower_layers_only(unpack):
    tree = await unpack(
        layer(file("gone"), file("tree/a/b"), file("kept"), file("reborn", "old")),
        layer(
            file("reborn", "new"),
            *map(file, [".wh.gone", ".wh.tree", ".wh.reborn", ".wh.absent", "kept/.wh.below"]),
        ),
    )
    assert listing(tree) == ["kept", "reborn"]
    assert (tree / "reborn").read_text() == "new"


@pytest.mark.parametrize("marker_position", [0, 2])
async def test_an_opaque_directory_keeps_only_its_own_layer(unpack, marker_position):
    upper = [file("d/new"), file("d/sub/new")]
    upper.insert(marker_position, file("d/.wh..wh..opq"))
    tree = await unpack(layer(*map(file, ["d/old", "d/sub/old", "other"])), layer(*upper))
    assert listing(tree) == ["d", "d/new", "d/sub", "d/sub/new", "other"]


async def test_entries_replace_those_of_another_type(unpack):
    tree = await unpack(
        layer(file("a/inner"), file("b"), directory("real"), symlink("c", "real"), file("d/x")),
        layer(file("a"), directory("b"), directory("c"), file("c/own"), directory("d")),
    )
    assert listing(tree) == ["a", "b", "c", "c/own", "d", "d/x", "real"]


async def test_a_directory_that_becomes_a_symlink_is_followed_afterwards(unpack):
    tree = await unpack(layer(file("lib/a"), symlink("lib", "usr/lib"), file("lib/b")))
    assert listing(tree) == ["lib", "usr", "usr/lib", "usr/lib/b"]


async def test_replacing_a_file_spares_its_other_names(unpack):
    tree = await unpack(
        layer(file("a", "old"), hard_link("b", "a")),
        layer(file("a", "new", mode=0o600), hard_link("c", "b", mode=0o777)),
    )
    assert [(tree / name).read_text() for name in "abc"] == ["new", "old", "old"]
    assert stat.S_IMODE((tree / "b").stat().st_mode) == 0o644


async def test_the_deepest_tree_can_be_hidden_and_removed(unpack, store, root):
    tree = await unpack(
        layer(file("a/" * 2040 + "f"), file("b/" * 2040 + "f")), layer(file(".wh.a"))
    )
    assert os.listdir(tree) == ["b"]
    await store.remove(*store.digests())
    assert not list(root.glob("*/*"))
