"""Every property of a file survives resuming, forking and moving to another installation."""

import io
import json
import subprocess
import tarfile

import pytest

from tests.support.api import DRIVES, EXTRAS, SNAPSHOTS, refusal

MAKE = """
    mkdir -p "$1" && cd "$1"
    echo data > file; chown 1234:5678 file; chmod 4751 file; ln file hard; ln -s nowhere soft
    setfacl -m u:4321:rw file; mkdir shared; chmod 3770 shared; setfacl -d -m g:99:rwx shared
    python -c 'import os; os.setxattr("file", "user.note", b"\\0\\xff")'
    truncate -s 1G sparse; echo end >> sparse; mkfifo pipe; touch .wh.plain "$(printf 'bad\\377')"
    touch -h -d @1000000000.123456789 *
"""
RESHAPE_IMAGE = """
    rm /usr/bin/jq; rm -r /usr/share/vim; mkdir /usr/share/vim; touch /usr/share/vim/only
    python -c 'import os; os.rename("/usr/share/git-core", "/opt/moved")'
"""
DESCRIBE = """
import os, sys
for top in sys.argv[1:]:
    for directory, names, files in sorted(os.walk(top)):
        for path in sorted(os.path.join(directory, name) for name in names + files):
            s = os.lstat(path)
            xattrs = {k: os.getxattr(path, k, follow_symlinks=False)
                      for k in sorted(os.listxattr(path, follow_symlinks=False))}
            size = (s.st_size, s.st_blocks < 1000, s.st_nlink) if os.path.isfile(path) else ()
            own = () if top.startswith("/opt") else size
            print(ascii(path), oct(s.st_mode), s.st_uid, s.st_gid, s.st_mtime_ns, own, xattrs)
print([os.path.lexists(each) for each in ("/usr/bin/jq", "/usr/share/git-core")])
"""
PLACES = ("/srv/own", "/usr/share/vim", "/opt/moved", "/d")


def describe(box):
    ran = box.run("python", "-c", DESCRIBE, *PLACES, sudo=True)
    assert ran.code == 0, ran
    return ran.stdout.splitlines()


def transfer(source, export, target, route):
    with source.http.stream("GET", export) as archive:
        assert archive.status_code == 200
        return target.post(route, content=archive.iter_bytes())


@pytest.fixture(scope="module")
def original(server):
    server.api.drive("faithful")
    box = server.api.create(image="default", mounts={"/d": {"drive": "faithful"}})
    for place in ("/srv/own", "/d"):
        assert box.run("sh", "-ec", MAKE, "sh", place, sudo=True).code == 0
    box.sh(RESHAPE_IMAGE, sudo=True)
    description = describe(box)
    assert description[-1] == "[False, False]"
    yield box, box.stop()["snapshot"], description
    box.delete(deleteOrphanSnapshots=True)


def test_resuming_and_forking_change_nothing(original):
    box, _, description = original
    fork = box.fork(mounts={"/d": {"drive": "faithful", "mode": "snapshot"}}, persistent=False)
    assert describe(fork) == description
    fork.delete()


@pytest.mark.slow
def test_an_export_restores_in_a_home_with_no_images_and_other_ids(server, original, start_server):
    _, snapshot, description = original
    other = start_server('[storage]\ndriver = "directory"', image=False)
    assert (other.home / "id-range").read_text() != (server.home / "id-range").read_text()
    export = f"{EXTRAS}/snapshots/{snapshot['id']}/export"
    moved = transfer(server.api, export, other.api, f"{EXTRAS}/snapshots/import")["snapshot"]
    transfer(
        server.api, f"{EXTRAS}/drives/faithful/export", other.api, f"{EXTRAS}/drives/new/import"
    )

    source = {"type": "snapshot", "snapshotId": moved["id"]}
    box = other.api.create(source=source, mounts={"/d": {"drive": "new"}})
    assert describe(box) == description
    assert (
        box.sh("echo $(id -un) $PWD $(sudo id -u) $(node -v | cut -c1-3)")
        == "ubuntu /vercel 0 v24\n"
    )
    box.stop()
    assert describe(box.resume()) == description


@pytest.fixture(scope="module")
def archive(server, original):
    return server.api.request("GET", f"{EXTRAS}/drives/faithful/export").content


def rewritten(archive, change):
    buffer = io.BytesIO()
    with (
        tarfile.open(fileobj=io.BytesIO(archive)) as old,
        tarfile.open(fileobj=buffer, mode="w") as new,
    ):
        for member in old:
            if (content := change(member.name, old.extractfile(member).read())) is not None:
                member.size = len(content)
                new.addfile(member, io.BytesIO(content))
    return buffer.getvalue()


def test_an_archive_opens_with_tar_and_zstd_as_documented(archive):
    recipe = "tar -xO --wildcards 'files.tar.zst.*' | zstd -d | tar -tv --numeric-owner"
    listing = subprocess.run(recipe, shell=True, input=archive, capture_output=True, check=True)
    assert b"1234/5678" in listing.stdout


def newer(name, content):
    return (
        json.dumps({**json.loads(content), "format": 2}).encode() if "manifest" in name else content
    )


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda a: a[: len(a) // 2], "ends too early"),
        (lambda a: b"junk" * 300, "tar"),
        (lambda a: rewritten(a, newer), "Upgrade"),
        (lambda a: rewritten(a, lambda n, c: None if "sha256" in n else c), "sha256.json"),
        (lambda a: rewritten(a, lambda n, c: b"{}" if "sha256" in n else c), "checksums"),
        (lambda a: rewritten(a, lambda n, c: c[:-9] if "zst" in n else c), "corrupt"),
        (lambda a: rewritten(a, lambda n, c: b"[]" if "manifest" in n else c), "manifest"),
    ],
)
def test_a_damaged_archive_is_refused_and_leaves_nothing(server, archive, damage, cause):
    error = refusal(server.api.post, f"{EXTRAS}/drives/damaged/import", content=damage(archive))
    assert (error.status, cause in error.message) == (400, True), error
    assert refusal(server.api.get, f"{DRIVES}/damaged").status == 404
    assert server.api.post(f"{EXTRAS}/gc", {"dryRun": True})["removed"] == []


def test_an_import_never_replaces_a_drive_or_takes_the_wrong_kind(server, archive):
    before = server.api.get(SNAPSHOTS)
    assert (
        refusal(server.api.post, f"{EXTRAS}/drives/faithful/import", content=archive).status == 409
    )
    error = refusal(server.api.post, f"{EXTRAS}/snapshots/import", content=archive)
    assert ("drive import" in error.message, server.api.get(SNAPSHOTS)) == (True, before)


def test_more_attributes_than_linux_can_list_stop_neither_a_commit_nor_an_export(server, create):
    server.api.drive("crowded")
    box = create(image="default", mounts={"/d": {"drive": "crowded", "keepPaths": ["f"]}})
    box.write("/d/f", b"content")
    crowd = "import os; [os.setxattr('/d/f', f'user.{n:0245}', b'') for n in range(300)]"
    assert box.run("python", "-c", crowd).code == 0
    assert box.stop()["session"]["pinfoldStopReason"]["code"] == "stopped"
    export = f"{EXTRAS}/drives/crowded/export"
    assert transfer(server.api, export, server.api, f"{EXTRAS}/drives/roomy/import")["drive"]
    assert box.resume().read("/d/f") == b"content"
