import contextlib
import io
import os
import random
import struct
import tarfile

import pytest

from pinfold.model.errors import InvalidRequestError, TooLargeError
from pinfold.model.units import MIB
from tests.support.trees import (
    IDS,
    acl,
    capability,
    directory,
    exported,
    import_bytes,
    make_rich_tree,
)

pytestmark = pytest.mark.anyio
END = bytes(1024)


@pytest.fixture
def target(top):
    return directory(top / "target")


def entry(name, kind=tarfile.REGTYPE, data=b"", records=(), **fields):
    info = tarfile.TarInfo(name)
    info.type, info.size, info.pax_headers = kind, len(data), dict(records)
    for field, value in fields.items():
        setattr(info, field, value)
    return info.tobuf(tarfile.PAX_FORMAT) + data + bytes(-len(data) % 512)


def with_xattr(name, value):
    return entry("file", records={f"SCHILY.xattr.{name}": os.fsdecode(value)})


def redirected(redirect, kind=tarfile.DIRTYPE):
    return entry("renamed", kind, records={"PINFOLD.redirect": redirect})


def sparse(size, ranges, data):
    layout = "".join(f"{number}\n" for number in (len(ranges), *sum(ranges, ()))).encode()
    records = {"major": "1", "minor": "0", "name": "sparse", "realsize": str(size)}
    records = {f"GNU.sparse.{key}": value for key, value in records.items()}
    return entry("sparse", data=layout + bytes(-len(layout) % 512) + data, records=records)


SYMLINK = entry("real", tarfile.DIRTYPE) + entry("link", tarfile.SYMTYPE, linkname="real")
REFUSED = {
    "a character device": (entry("null", tarfile.CHRTYPE, devmajor=1, devminor=3), "device"),
    "a block device": (entry("disk", tarfile.BLKTYPE), "device"),
    "a trusted attribute": (with_xattr("trusted.overlay.redirect", b"/etc"), "trusted"),
    "a parent": (entry("../out"), r"'\.\.'"),
    "a parent further in": (entry("a/../../out"), r"'\.\.'"),
    "an absolute path": (entry("/out"), "absolute"),
    "a path through a symlink": (SYMLINK + entry("link/file"), "not a directory"),
    "a file over a symlink": (entry("a", tarfile.SYMTYPE, linkname="b") + entry("a"), "exists"),
    "a directory over a symlink": (SYMLINK + entry("link", tarfile.DIRTYPE), "exists"),
    "a hard link to a parent": (entry("a", tarfile.LNKTYPE, linkname="../out"), r"'\.\.'"),
    "a hard link through a symlink": (
        SYMLINK + entry("real/file") + entry("a", tarfile.LNKTYPE, linkname="link/file"),
        "not a directory",
    ),
    "a uid out of range": (entry("file", uid=1 << 21), "2097151"),
    "a gid out of range": (entry("file", gid=1 << 40), "2097151"),
    "a negative uid": (entry("file", uid=-1), "malformed"),
    "an ACL out of range": (with_xattr("system.posix_acl_access", acl(1 << 21)), "2097151"),
    "a capability out of range": (
        with_xattr("security.capability", capability(1 << 21)),
        "2097151",
    ),
    "a short capability": (with_xattr("security.capability", b"x"), "refused"),
    "a redirect to a parent": (redirected("/a/../.."), r"'\.\.'"),
    "a relative redirect": (redirected("a/b"), "neither"),
    "a redirect on a file": (redirected("/a", tarfile.REGTYPE), "directories"),
    "a whiteout of the parent": (entry(".wh..."), "refused"),
    "a whiteout with data": (entry(".wh.a", data=b"x"), "empty"),
    "overlapping ranges": (sparse(9, [(0, 2), (1, 2)], b"abcd"), "order"),
    "ranges without data": (sparse(9, [(0, 5)], b"a"), "match"),
    "a time out of range": (entry("file", records={"mtime": "9" * 19}), "refused"),
    "more after the end": (END + entry("hidden"), "after its end"),
    "something else": (b"PK" * 256, "not valid tar"),
}
BOMBS = {
    "data": entry("file", data=bytes(2 * MIB)),
    "entries": b"".join(entry(str(number)) for number in range(3000)),
    "implied directories": entry("d/" * 3000 + "file"),
    "scattered bytes": sparse(9 * MIB, [(at * 4096, 1) for at in range(2000)], bytes(2000)),
    "header": entry("header", tarfile.XHDTYPE, size=1 << 30),
}


@pytest.mark.parametrize("case", REFUSED)
async def test_an_unsafe_archive_is_refused(top, target, case):
    archive, reason = REFUSED[case]
    with pytest.raises(InvalidRequestError, match=reason):
        await import_bytes(target, archive + END, layer=True)
    assert os.listdir(top) == ["target"]


@pytest.mark.parametrize("case", BOMBS)
async def test_a_bomb_is_refused(target, case):
    with pytest.raises(TooLargeError):
        await import_bytes(target, BOMBS[case] + END, max_bytes=MIB)


@pytest.mark.parametrize("length", [0, 100, 512, 700, 1536, 2048])
async def test_a_cut_off_archive_is_refused(target, length):
    with pytest.raises(InvalidRequestError, match="cut short"):
        await import_bytes(target, (entry("file", data=bytes(1000)) + END)[:length])


async def test_only_a_layer_gets_overlay_markers(target):
    await import_bytes(target, entry(".wh.a") + entry(".wh..wh..opq") + END)
    assert sorted(os.listdir(target)) == [".wh..wh..opq", ".wh.a"]
    with pytest.raises(InvalidRequestError):
        await import_bytes(target, redirected("/a") + END)


async def test_a_capability_holds_only_inside_sandboxes(target):
    for_any_root = struct.pack("<5I", 0x02000001, 1 << 10, 0, 0, 0)
    await import_bytes(target, with_xattr("security.capability", for_any_root) + END)
    assert os.getxattr(target / "file", "security.capability") == capability(IDS.base)


async def test_a_symlink_lends_its_metadata_to_nothing(target):
    archive = entry("file", mode=0o600) + entry("link", tarfile.SYMTYPE, linkname="file", uid=5)
    await import_bytes(target, archive + END)
    status = (target / "file").stat()
    assert (status.st_mode, status.st_uid) == (0o100600, IDS.base)


@pytest.mark.parametrize("seed", range(10))
async def test_damage_is_never_an_internal_error(top, target, seed):
    make_rich_tree(directory(top / "source"))
    archive = bytearray(await exported(top / "source"))
    with tarfile.open(fileobj=io.BytesIO(archive)) as tar:
        # The records have no checksum, so damage to them gets furthest.
        spots = [at for each in tar for at in range(each.offset + 512, each.offset + 560)]
    chance = random.Random(seed)
    archive[chance.choice(spots)] = chance.choice(b"\0\n -./09=\xff")
    with contextlib.suppress(InvalidRequestError):
        await import_bytes(target, bytes(archive))
