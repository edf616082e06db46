"""The backup's container, its trees and the catalog's copies, without a server."""

import io
import os
import shutil
import sqlite3
import struct
import subprocess
import sys
import tomllib
from contextlib import closing, contextmanager

import pytest
import zstandard

from pinfold.admin.backup.contents import CONTENTS, Contents, SmallFiles
from pinfold.admin.backup.destination import FileSink, replacing
from pinfold.admin.backup.format import BackupReader, BackupWriter, Manifest
from pinfold.admin.backup.history import unpack_output
from pinfold.admin.backup.restore import check_backup
from pinfold.admin.backup.small_files import with_port
from pinfold.control.catalog.migrate import KEPT_COPIES, MIGRATIONS
from pinfold.control.storage import archive_parts
from pinfold.control.storage.archive_parts import PART_BYTES
from pinfold.host.linux import btrfs, loop
from pinfold.host.linux.files import closing_fd
from pinfold.host.trees.archive import export_tree, restore_tree
from pinfold.host.trees.copy import copy_tree
from pinfold.model.errors import InvalidRequestError, PinfoldError, UnavailableError
from pinfold.model.records import ImageName, new_id
from pinfold.model.units import MIB
from tests.support.api import tar_of
from tests.support.backup_rewriting import rewritten
from tests.support.catalogs import open_catalog
from tests.support.oci import chunks
from tests.support.trees import (
    IDS,
    describe,
    directory,
    import_bytes,
    make_rich_tree,
    scramble,
)
from tests.system.trees.conftest import mounts as mounts
from tests.system.trees.conftest import top as top

pytestmark = pytest.mark.anyio


async def written(catalog=b"catalog"):
    pieces = []

    async def send(piece):
        pieces.append(piece)

    counts = dict.fromkeys(("drives", "drive_versions", "snapshots", "images"), 0)
    manifest = Manifest(
        pinfold="1", catalog_format="1", created_at=0, home="/h", running_sandboxes=0, **counts
    )
    files = SmallFiles(config=None, network=None, keys={"secrets.key": b"\xff"}, tokens={})
    contents = Contents(files=files, images=[], volumes=[]).model_dump_json().encode()
    await (writer := BackupWriter(send)).begin(manifest)
    await writer.add(CONTENTS, chunks(contents))
    await writer.add("catalog.db", chunks(catalog))
    await writer.finish()
    return b"".join(pieces)


async def check(backup):
    (reader := BackupReader(io.BytesIO(backup))).manifest()
    await check_backup(reader, lambda step: None)


@pytest.mark.parametrize("size", [0, PART_BYTES - 1, PART_BYTES, 2 * PART_BYTES + 1])
async def test_a_stream_of_any_length_comes_back(size):
    reader = BackupReader(io.BytesIO(await written(b"x" * size)))
    reader.manifest()
    assert [part async for part in reader.stream(CONTENTS)]
    assert b"".join([part async for part in reader.stream("catalog.db")]) == b"x" * size
    reader.verify()


async def test_a_cut_or_a_changed_bit_is_noticed_anywhere():
    await check(backup := await written())
    for at in [*range(0, len(backup), 37), len(backup) - 1]:
        for damaged in (backup[:at], backup[:at] + bytes([backup[at] ^ 1]) + backup[at + 1 :]):
            with pytest.raises(PinfoldError, match="backup"):
                await check(damaged)
    with pytest.raises(InvalidRequestError, match="more after its end"):
        await check(backup + backup)


@pytest.mark.parametrize("newer", [{"format": 3, "drives": "other"}, {"catalogFormat": "999"}])
async def test_a_newer_backup_is_refused(newer):
    backup = rewritten(await written(), lambda n, c: c | newer if n == "backup.json" else c)
    with pytest.raises(PinfoldError, match=r"from a newer Pinfold.*Upgrade"):
        await check(backup)


async def test_a_part_must_state_its_size(monkeypatch):
    sizeless = zstandard.ZstdCompressor(write_content_size=False)
    monkeypatch.setattr(archive_parts, "compress", lambda part, **_: sizeless.compress(part))
    with pytest.raises(InvalidRequestError, match="is corrupt"):
        await check(await written())


async def test_a_key_cannot_be_named_out_of_its_directory():
    def astray(name, content):
        if name == CONTENTS:
            content["files"]["keys"] = {"../../astray": "c2VjcmV0"}
        return content

    with pytest.raises(InvalidRequestError, match="cannot be read") as refusal:
        await check(rewritten(await written(), astray))
    assert "c2VjcmV0" not in refusal.value.message


async def test_output_cannot_be_named_out_of_its_directory(tmp_path):
    with pytest.raises(InvalidRequestError, match="other than a command's output"):
        await unpack_output(tmp_path, chunks(tar_of({"../a/b": b"x"}, compress=False)))
    assert os.listdir(tmp_path) == ["output"]


def test_a_killed_backups_draft_goes_at_the_next_and_a_running_ones_stays(tmp_path):
    target, home = tmp_path / "[nightly]", tmp_path / "home"
    (tmp_path / ".[nightly].abcd1234.partial").write_text("keys")
    with replacing(target, home) as slower:
        with replacing(target, home):
            pass
        slower.write(b"whole")
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {"[nightly]": "whole"}


@pytest.mark.parametrize(
    "text",
    [
        "",
        "# port = 1\n[previews]\nport = 7\n[server]\nport = 7 # mine\n",
        '[server]\nhost = "::1"\n',
        "server.port=7_000",
        "server = { port = 7 }",
    ],
)
def test_only_the_port_changes_in_restored_settings(text):
    wanted = tomllib.loads(text)
    wanted.setdefault("server", {})["port"] = 9000
    edited = with_port(text, 9000)
    assert (tomllib.loads(edited), edited.count("#")) == (wanted, text.count("#"))


async def change_to(earlier, later):
    packed = export_tree(later, IDS, layer=True, earlier=earlier)
    return b"".join([chunk async for chunk in packed])


@pytest.mark.parametrize(
    "seed", [1, *(pytest.param(n, marks=pytest.mark.slow) for n in range(2, 9))]
)
async def test_a_tree_comes_back_from_its_change_to_an_earlier_one(top, seed):
    earlier, later, back = (directory(top / name) for name in ("earlier", "later", "back"))
    os.chown(earlier, IDS.base, IDS.base)
    scramble(directory(earlier / "mess"), seed, 80)
    make_rich_tree(earlier / "rich")
    for name in ("edited", "shortened", "grown", "punched", "a-directory-later"):
        (earlier / name).write_bytes(os.urandom(MIB))
        os.chown(earlier / name, IDS.base, IDS.base)
    await copy_tree(earlier, later)
    before = (later / "edited").stat()
    with (later / "edited").open("r+b") as file:
        os.pwrite(file.fileno(), b"the same size and time", 300_000)
    os.utime(later / "edited", ns=(0, before.st_mtime_ns))
    os.truncate(later / "shortened", 70_001)
    os.truncate(later / "punched", 200_000)
    os.truncate(later / "punched", MIB)
    with (later / "grown").open("ab") as file:
        file.write(b"more")
    (later / "a-directory-later").unlink()
    (directory(later / "a-directory-later") / "edited").write_text("no kin of the other")
    for path in (later / "a-directory-later", later / "a-directory-later/edited"):
        os.chown(path, IDS.base, IDS.base)
    scramble(later / "mess", seed + 100, 40)

    change = await change_to(earlier, later)
    await restore_tree(back, IDS, chunks(change), layer=True, earlier=earlier)
    assert describe(back) == describe(later)
    assert len(change) < MIB


async def test_files_that_two_images_share_are_linked_again(top):
    earlier, later, back = (directory(top / name) for name in ("earlier", "later", "back"))
    (earlier / "file").write_bytes(bytes(MIB))
    os.link(earlier / "file", later / "file")
    change = await change_to(earlier, later)
    await restore_tree(back, IDS, chunks(change), layer=False, earlier=earlier, may_link=True)
    assert (back / "file").samefile(earlier / "file")


async def test_nothing_is_shared_through_a_symlink_or_by_an_ordinary_import(top):
    earlier, later = directory(top / "earlier"), directory(top / "later")
    for root in (earlier, later):
        (directory(root / "inner") / "file").write_text("the same")
    change = await change_to(earlier, later)
    with pytest.raises(InvalidRequestError, match="part of a backup"):
        await import_bytes(directory(top / "imported"), change)
    for name, target in (("inner/file", "real"), ("inner", "elsewhere")):
        (earlier / name).rename((earlier / name).with_name(target))
        (earlier / name).symlink_to(target)
        back = directory(top / target)
        with pytest.raises(InvalidRequestError, match="is refused"):
            await restore_tree(back, IDS, chunks(change), layer=True, earlier=earlier)


@pytest.mark.slow
async def test_a_mass_of_attributes_does_not_spoil_a_backup(mounts):
    disk = mounts.disk("btrfs", 512 * MIB)
    crowded, back = directory(disk / "crowded"), directory(disk / "back")
    for number in range(2500):
        os.setxattr(crowded, f"user.{number}", bytes(15_000))
    packed = export_tree(crowded, IDS, layer=True)
    await restore_tree(back, IDS, packed, layer=True, earlier=None)
    assert len(os.listxattr(back)) == 2500


async def test_a_deep_tree_takes_room_in_step_with_its_depth(top):
    tree, back = directory(top / "tree"), directory(top / "back")
    depth, name, fd = 100, "d" * 250, os.open(tree, os.O_RDONLY)
    for _ in range(depth):
        os.mkdir(name, dir_fd=fd)
        os.ftruncate(sparse := os.open("sparse", os.O_WRONLY | os.O_CREAT, dir_fd=fd), MIB)
        os.close(sparse)
        fd, parent = os.open(name, os.O_RDONLY, dir_fd=fd), fd
        os.close(parent)
    os.close(fd)

    async def packed(path, **options):
        return b"".join([each async for each in export_tree(path, IDS, layer=True, **options)])

    brief, whole = await packed(tree, brief=True), await packed(tree)
    assert len(brief) < depth * 5000 < len(whole) / 4
    await restore_tree(
        back, IDS, export_tree(tree, IDS, layer=True, brief=True), layer=True, earlier=None
    )
    assert await packed(back) == whole


@contextmanager
def leased(path):
    """The signal that asks for the lease back ends its holder."""
    hold = "import fcntl, sys; file = open(sys.argv[1])\n"
    hold += "fcntl.fcntl(file, fcntl.F_SETLEASE, fcntl.F_WRLCK); print(flush=True); input()"
    argv = [sys.executable, "-S", "-c", hold, path]
    with subprocess.Popen(argv, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        assert holder.stdout.readline()
        yield


async def test_a_lease_on_a_file_does_not_spoil_a_backup(top):
    tree, back = directory(top / "tree"), directory(top / "back")
    (tree / "file").write_text("leased")
    with leased(tree / "file"):
        await restore_tree(back, IDS, export_tree(tree, IDS, layer=True), layer=True, earlier=None)
    assert (back / "file").read_text() == "leased"


def disk_with_an_empty_capability(mounts, image):
    """Only some kernels let a sandbox set one, so it is put straight on the disk."""
    subprocess.run(["mkfs.ext4", "-q", "-b4096", image, "16M"], check=True)
    script = 'mkdir odd\nea_set odd security.capability ""\nea_set odd user.kept yes\n'
    subprocess.run(["debugfs", "-w", image], input=script, text=True, check=True)
    device, fd = loop.open_loop(image)
    with closing_fd(fd):
        return mounts.mount(loop.path_of(device, fd), "ext4")


@pytest.mark.slow
async def test_an_empty_capability_does_not_spoil_a_backup(mounts, top, tmp_path):
    tree = disk_with_an_empty_capability(mounts, tmp_path / "image")
    assert "security.capability" in os.listxattr(tree / "odd")
    await restore_tree(top, IDS, export_tree(tree, IDS, layer=True), layer=True, earlier=None)
    assert os.listxattr(top / "odd") == ["user.kept"]


def large_default_acl(path):
    """There is no room for it twice, as a new subdirectory would have it."""
    (path / "older").mkdir()
    users = [(2, 7, IDS.base + number) for number in range(300)]
    entries = [(1, 7, -1), *users, (4, 7, -1), (16, 7, -1), (32, 7, -1)]
    acl = struct.pack("<I", 2) + b"".join(struct.pack("<HHi", *each) for each in entries)
    os.setxattr(path, "system.posix_acl_default", acl)


def tightly_packed(path):
    """The first fills the inode, and the others the one block."""
    for name, size in (("z", 68), ("a", 1), ("m", 4016)):
        os.setxattr(path, f"user.{name}", bytes(size))


@pytest.mark.slow
@pytest.mark.parametrize("crowd", [large_default_acl, tightly_packed])
async def test_attributes_that_ext4_held_fit_there_again(mounts, crowd):
    disk = mounts.disk("ext4", 512 * MIB)
    tree, back = directory(disk / "tree"), directory(disk / "back")
    for path in (directory(tree / "inner"), tree):
        crowd(path)
    for path in (tree, *tree.rglob("*")):
        os.chown(path, IDS.base, IDS.base)
    await restore_tree(back, IDS, export_tree(tree, IDS, layer=True), layer=True, earlier=None)
    assert describe(back) == describe(tree)


@pytest.mark.slow
async def test_another_subvolume_is_still_the_homes_disk(mounts):
    disk = mounts.disk("btrfs", 512 * MIB)
    btrfs.create_subvolume(home := disk / "home")
    (home / "config.toml").write_text('[storage]\nreserve = "1G"\n')
    with (disk / "backup").open("wb") as file, pytest.raises(PinfoldError, match="its reserve"):
        await FileSink(file, home, print).write(b"more")


def later_release(tmp_path, number, step="pass"):
    """Today's migrations, and made-up ones up to the format `number`."""
    if not (scripts := tmp_path / "migrations").exists():
        shutil.copytree(MIGRATIONS, scripts, ignore=shutil.ignore_patterns("__pycache__"))
    head = f'from alembic import op\nrevision, down_revision = "{number}", "{number - 1}"\n'
    (scripts / f"versions/format_{number}.py").write_text(f"{head}def upgrade():\n    {step}\n")
    return scripts


def look(path):
    with closing(sqlite3.connect(path)) as database:
        query = "SELECT version_num, (SELECT count(*) FROM images) FROM alembic_version"
        return database.execute(query).fetchone()


async def test_a_migration_takes_a_copy_first_and_keeps_the_latest_few(tmp_path):
    place = tmp_path / "catalog"
    with closing(open_catalog(tmp_path)) as first:
        await first.write(lambda t: t.images.insert(ImageName(new_id("img"), "", "a", "digest", 0)))
        assert not list(place.glob("before-*"))
        # It is still open, so the row is only in the log, as after a crash.
        today = int(first.format)
        scripts = later_release(tmp_path, today + 1, 'op.execute("DELETE FROM images")')
        open_catalog(tmp_path, migrations=scripts).close()
    copy = place / f"before-upgrade-{today}.db"
    assert (look(copy), look(place / "catalog.db")) == ((str(today), 1), (str(today + 1), 0))
    assert copy.stat().st_mode == 0o100600
    with pytest.raises(UnavailableError, match="from a newer Pinfold"):
        open_catalog(tmp_path)

    for number in range(today + 2, today + 12):
        open_catalog(tmp_path, migrations=later_release(tmp_path, number)).close()
    kept = {f"before-upgrade-{today + 10 - age}.db" for age in range(KEPT_COPIES)}
    assert {path.name for path in place.glob("before-*")} == kept


def test_a_migration_that_fails_changes_nothing(tmp_path):
    with closing(open_catalog(tmp_path)) as catalog:
        today = catalog.format
    step = 'op.execute("DROP TABLE images"); op.execute("NO SUCH STATEMENT")'
    with pytest.raises(UnavailableError, match="cannot be opened"):
        open_catalog(tmp_path, migrations=later_release(tmp_path, int(today) + 1, step))
    assert look(tmp_path / "catalog/catalog.db") == (today, 0)
