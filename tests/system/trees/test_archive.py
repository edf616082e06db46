import io
import os
import shutil
import subprocess
import tarfile

import pytest

from pinfold.host.linux import syscalls as linux
from pinfold.host.trees.copy import copy_tree
from pinfold.model.units import MIB
from tests.support.trees import (
    IDS,
    OTHER_IDS,
    acl,
    describe,
    directory,
    exported,
    import_bytes,
    make_rich_tree,
    scramble,
)

pytestmark = pytest.mark.anyio


def members(archive):
    with tarfile.open(fileobj=io.BytesIO(archive)) as tar:
        return {member.name: member for member in tar}


def gnu_tar(*arguments, archive=None):
    command = ["tar", "--xattrs", "--xattrs-include=*", "--numeric-owner", *arguments]
    return subprocess.run(command, input=archive, check=True, capture_output=True).stdout


def change_through_overlay(root):
    (root / "removed").unlink()
    (root / ".wh..opq").unlink()
    shutil.rmtree(root / "replaced")
    (directory(root / "replaced") / "new").write_text("new")
    (root / "renamed").rename(root / "new-name")
    (root / "moved").rename(root / "replaced/moved")
    (root / "edited").write_text("edited")
    (root / ".wh.kept").write_text("a real file")
    os.link(root / ".wh.kept", root / ".wh.kept-too")
    (directory(root / ".wh.directory") / ".wh..wh..opq").touch()
    for path in [root, *root.rglob("*")]:
        if path.stat().st_uid == 0:
            os.chown(path, IDS.base, IDS.base)


def make_image(root, ids):
    for name in ("removed", ".wh..opq", "kept", "edited", "replaced/a", "renamed/b", "moved/c"):
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(name)
    for path in [root, *root.rglob("*")]:
        os.chown(path, ids.base, ids.base)
        os.utime(path, (1, 1))
    return root


def unshifted(root, ids):
    return {
        path: (mode, ids.in_sandbox(uid), ids.in_sandbox(gid), *rest)
        for path, (mode, uid, gid, *rest) in describe(root).items()
    }


async def test_everything_survives_into_another_id_range(top):
    source, expected, target = (directory(top / name) for name in ("a", "b", "c"))
    make_rich_tree(source, IDS)
    make_rich_tree(expected, OTHER_IDS)
    archive = await exported(source, IDS)
    await import_bytes(target, archive, OTHER_IDS)
    assert describe(target) == describe(expected)
    assert len(archive) < MIB
    assert (target / "sparse").stat().st_blocks * 512 < MIB


@pytest.mark.parametrize("seed", range(6))
async def test_random_trees_survive(top, seed):
    source, target = directory(top / "source"), directory(top / "target")
    scramble(source, seed, steps=80)
    layer = bool(seed % 2)
    await import_bytes(target, await exported(source, layer=layer), layer=layer)
    assert describe(target) == describe(source)


async def test_gnu_tar_reads_an_export(top):
    source, target = directory(top / "source"), directory(top / "target")
    make_rich_tree(source)
    gnu_tar("-xpC", target, archive=await exported(source))
    before, after = describe(source), describe(target)
    for path in before.keys() - {"socket"}:
        mode, uid, gid, mtime, content, *_ = before[path]
        assert after[path][:5] == (mode, *map(IDS.in_sandbox, (uid, gid)), mtime, content), path
    assert os.getxattr(target / "shared", "system.posix_acl_default") == acl(65_536)
    assert os.getxattr(target / "empty", "user.a=%3D") == b"\xff\n\0"


@pytest.mark.parametrize("options", [["--format=pax", "--sparse"], ["--format=gnu", "--no-xattrs"]])
async def test_what_gnu_tar_wrote_can_be_imported(top, options):
    source, target = directory(top / "source"), directory(top / "target")
    (directory(source / ("d" * 200)) / "file").write_text("text")
    with (source / "sparse").open("wb") as file:
        file.seek(MIB)
        file.write(b"end")
    await import_bytes(target, gnu_tar(*options, "-cC", source, "."))
    assert (target / ("d" * 200) / "file").read_text() == "text"
    assert (target / "sparse").read_bytes() == bytes(MIB) + b"end"
    assert (target / "sparse").stat().st_uid == IDS.base


async def test_a_layer_shows_the_same_files_on_another_installation(top, mounts):
    image, other_image = make_image(top / "image", IDS), make_image(top / "other", OTHER_IDS)
    volume, copied, imported = (directory(top / name) for name in ("volume", "copy", "import"))
    root = mounts.overlay(image, volume)
    change_through_overlay(root)
    expected = unshifted(root, IDS)
    linux.umount2(root)

    await copy_tree(volume, copied)
    assert unshifted(mounts.overlay(image, copied), IDS) == expected

    archive = await exported(volume / "upper", layer=True)
    await import_bytes(directory(imported / "upper"), archive, OTHER_IDS, layer=True)
    assert unshifted(mounts.overlay(other_image, imported), OTHER_IDS) == expected

    assert b"trusted." not in archive
    entries = members(archive)
    assert {".wh.removed", ".wh.renamed", "replaced/.wh..wh..opq"} <= entries.keys()
    assert entries["replaced/moved"].pax_headers["PINFOLD.redirect"] == "/moved"
    assert not any(entry.isdev() for entry in entries.values())


async def test_ids_of_the_host_do_not_leak_into_an_archive(top):
    (directory(top / "source") / "file").touch()
    os.chown(top / "source/file", 1000, IDS.base + IDS.low_size)
    entry = members(await exported(top / "source"))["file"]
    assert (entry.uid, entry.gid) == (65534, 65534)
