"""Backups of real homes, restored into others."""

import contextlib
import os
import pwd
import signal
import sqlite3
import stat
import subprocess
import sys
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from pinfold.model.units import DAY_MS, MIB, now_ms
from tests.support import leftovers, oci
from tests.support.api import DRIVES, EXTRAS, SANDBOXES, SNAPSHOTS, Api, Box, refusal
from tests.support.backup_rewriting import rewritten
from tests.support.mounts import private_mounts
from tests.support.oci import busybox_archive
from tests.support.server import PINFOLD, Server, eventually
from tests.support.trees import make_rich_tree
from tests.system.operations.homes import (
    commit,
    config,
    image_files,
    sealed_volumes,
    tree,
    volume_files,
)

slow = pytest.mark.slow
sees_files = pytest.mark.container_only("it looks at a sandbox's files from the host")
# Each number reaches its own files and then its drive, so no instant has them further apart.
COUNT = "n=0; while :; do n=$((n+1)); for d in ~ /d; do echo $n > $d/.n; mv $d/.n $d/n; done; done"
STAMP = "head -c 100000 /dev/urandom > data; md5sum data > sum"


@pytest.fixture
def new_home(tmp_path):
    """A directory that does not exist yet, or that has only a config.toml for `driver`."""
    with contextlib.ExitStack() as stack:

        def make(driver=None):
            target = Server(config(driver or "auto", tmp_path / "cache"))
            if not driver:
                (target.home / "config.toml").unlink()
                target.home.rmdir()
            stack.callback(lambda: _remove(target))
            return target

        yield make


def _remove(server):
    assert "Traceback" not in (log := server.remove()), log


def resumed(server, name):
    return Box(server.api, server.api.get(f"{SANDBOXES}/{name}", resume=True))


def start_counting(server, name, **body):
    server.api.drive(name)
    box = server.api.create(name=name, mounts={"/d": {"drive": name}}, **body)
    box.start("sh", "-c", COUNT)
    eventually(lambda: box.run("test", "-e", "/d/n").code == 0)
    return box


def counts(box):
    return [int(each) for each in box.sh("cat ~/n /d/n").split()]


@contextlib.contextmanager
def stalled_backup(server):
    """One that has fixed its instant, and cannot finish until it is read."""
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen([*PINFOLD, "backup", "-"], env=server.env, **pipes) as process:
        try:
            assert process.stdout.peek(1), process.stderr.read()
            yield process
        finally:
            process.kill()


@contextlib.contextmanager
def churning(server):
    """Makes and evicts drive versions and snapshots without a pause."""
    server.api.drive("churn")
    server.api.patch(f"{EXTRAS}/drives/churn", {"keepVersions": 2})
    box = server.api.create(name="churn", keepLastSnapshots={"count": 2})
    done, rounds = threading.Event(), []

    def churn():
        while not done.is_set():
            commit(server, "churn", STAMP)
            box.resume().sh(f"cd; {STAMP}")
            box.stop()
            rounds.append(None)

    with ThreadPoolExecutor(1) as thread:
        running = thread.submit(churn)
        try:
            eventually(lambda: rounds or running.done(), within=120)
            yield
        finally:
            done.set()
        running.result()


def furnish(server):
    """One of everything that must survive. The first drive outweighs every buffer on the way."""
    api = server.api
    api.drive("first")
    commit(server, "first", "head -c 12000000 /dev/urandom > big")
    commit(server, "first", "echo changed | dd of=big bs=1 seek=5000000 conv=notrunc")
    api.post(f"{DRIVES}/first/fork", {"name": "forked"})
    api.drive("rich")
    box = api.create(name="rich", mounts={"/d": {"drive": "rich"}})
    query = f"SELECT volume FROM mounts UNION SELECT volume FROM sessions WHERE id = '{box.id}'"
    for (volume,) in leftovers.rows(server.home, query):
        make_rich_tree(tree(server, volume) / "rich", server.ids)
    box.sh("rm /bin/yes; mv /home/app /home/moved; mkdir /home/app", sudo=True, cwd="/")
    box.stop()
    box.resume().sh("echo later > /tmp/later; echo later > /d/later", sudo=True, cwd="/")
    box.stop()
    other = busybox_archive(files={"/etc/other": b"other"})
    api.post(f"{EXTRAS}/images/import", params={"name": "other"}, content=other)


@sees_files
@pytest.mark.parametrize(
    ("driver", "next_driver"),
    [
        ("btrfs", "directory"),
        pytest.param("directory", "btrfs", marks=slow),
        pytest.param("btrfs", "btrfs", marks=slow),
        pytest.param("directory", "directory", marks=slow),
    ],
)
def test_a_backup_under_load_restores_every_drive_and_snapshot(
    start_server, new_home, tmp_path, driver, next_driver
):
    source, target = start_server(config(driver, tmp_path / "cache")), new_home(next_driver)
    furnish(source)
    token, api = source.mint(), source.api
    volumes, images = volume_files(source, sealed_volumes(source)), image_files(source)
    assert any(("whiteout", 0) in each.values() for each in volumes.values())
    counter = start_counting(source, "counter")
    least = counts(counter)[1]

    with churning(source), stalled_backup(source) as backup:
        most = counts(counter)[0]
        # What it has yet to read loses its last name.
        api.delete(f"{SANDBOXES}/rich", deleteOrphanSnapshots=True)
        api.delete(f"{DRIVES}/rich")
        api.delete(f"{EXTRAS}/images", name="other")
        counter.delete()
        api.post(f"{EXTRAS}/gc")
        restore = [*PINFOLD, "restore", "-"]
        subprocess.run(restore, env=target.env, input=backup.stdout.read(), check=True)
        assert backup.wait() == 0, backup.stderr.read()
    leftovers.assert_none(source)

    target.start()
    assert target.id_base != source.id_base
    assert target.api.get(f"{EXTRAS}/storage")["storage"]["driver"] == next_driver
    assert volume_files(target, volumes) == volumes
    assert image_files(target) == images
    stamped = [path for v in sealed_volumes(target) for path in tree(target, v).rglob("sum")]
    assert len(stamped) >= 2
    for path in stamped:
        subprocess.run(["md5sum", "--quiet", "-c", "sum"], cwd=path.parent, check=True)
    stopped = target.api.get(f"{SANDBOXES}/counter")["session"]
    assert (stopped["status"], stopped["pinfoldStopReason"]["code"]) == ("stopped", "restored")
    own, on_drive = counts(resumed(target, "counter"))
    assert least <= on_drive <= own <= min(on_drive + 1, most)
    script = "cat /tmp/later /d/later; ls -d /home/moved; test ! -e /bin/yes"
    assert resumed(target, "rich").sh(script, sudo=True, cwd="/") == "later\nlater\n/home/moved\n"
    assert Api(target.url, token).get(SNAPSHOTS)["snapshots"]
    assert (target.home / "keys/secrets.key").read_bytes() == (
        source.home / "keys/secrets.key"
    ).read_bytes()
    leftovers.assert_none(target)


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    """A running home with two versions of a drive and a snapshot, and a backup of it."""
    directory = tmp_path_factory.mktemp("backups")
    server = Server(config("btrfs", directory / "cache"))
    try:
        server.start().add_tiny_image().api.drive("d")
        commit(server, "d", "head -c 12000000 /dev/urandom > big")
        commit(server, "d", "echo two > small")
        box = server.api.create(name="box")
        box.sh("echo said; echo kept > ~/file")
        box.sh("seq 1500000")
        box.stop()
        server.tokens = [server.api.post(f"{EXTRAS}/tokens", {}) for _ in range(2)]
        said = server.cli("backup", directory / "small.pinfold").stdout
        assert "1 drive with 2 versions, 1 snapshot and 1 image" in said
        yield server, directory / "small.pinfold"
    finally:
        _remove(server)


def test_only_root_can_get_or_read_a_backup(small):
    server, file = small
    assert (file.stat().st_uid, stat.S_IMODE(file.stat().st_mode)) == (0, 0o600)
    knock = "import os, socket, sys; s = socket.socket(socket.AF_UNIX); os.setuid(65534)\n"
    knock += "s.connect(sys.argv[1])"
    argv = [sys.executable, "-c", knock, server.home / "run/backup.sock"]
    tried = subprocess.run(argv, capture_output=True, text=True)
    assert "PermissionError" in tried.stderr


def test_versions_are_stored_as_changes(small):
    assert 12_000_000 < small[1].stat().st_size < 20_000_000


def test_output_and_the_audit_log_come_back_and_a_revoked_token_does_not(small, new_home):
    (source, file), target = small, new_home("directory")
    kept, revoked = source.tokens
    source.api.delete(f"{EXTRAS}/tokens/{revoked['token']['id']}")
    said = target.cli("restore", file).stdout
    box = Box(target.start().api, target.api.get(f"{SANDBOXES}/box"))
    commands = target.api.get(f"{box.session_path}/cmd")["commands"]
    printed = {box.finish(f"{box.session_path}/cmd/{each['id']}").stdout for each in commands}
    is_whole = printed == {"said\n", "".join(f"{n}\n" for n in range(1, 1500001))}
    assert is_whole
    assert "sandbox.create" in target.cli("audit", "--sandbox", "box").stdout
    assert Api(target.url, kept["secret"]).get(SNAPSHOTS)["snapshots"]
    assert refusal(Api(target.url, revoked["secret"]).get, SNAPSHOTS).status == 401
    assert "stay revoked: 1." in said


def test_committed_shared_and_default_images_come_back_whole(start_server, new_home, tmp_path):
    source, target, images = start_server(image=False), new_home("directory"), f"{EXTRAS}/images"
    layers = [oci.busybox_layer(), oci.layer(oci.directory("srv"))]
    archive = oci.oci_archive(
        *layers, config=oci.image_config(layers) | {"config": oci.EVERY_SETTING}
    )
    source.api.post(f"{images}/import", params={"name": "base"}, content=archive)
    box = source.api.create(image="base")
    box.sh("echo kept > /tmp/file")
    source.api.post(f"{images}/commit", {"sandbox": box.name}, params={"name": "app"})
    source.api.post(f"{images}/shared", {"sharedName": "common"}, params={"name": "app"})
    source.api.request("PUT", f"{images}/default", {}, params={"name": "common"})
    source.cli("backup", tmp_path / "backup")
    target.cli("restore", tmp_path / "backup")
    shown = target.start().api.get(f"{images}/show")["image"]
    assert shown == source.api.get(f"{images}/show")["image"]
    assert (shown["name"], shown["entrypoint"]) == ("common", ["/serve"])
    assert target.api.create(image="app").sh("cat /tmp/file") == "kept\n"

    exported = source.api.request("GET", f"{EXTRAS}/snapshots/{box.snapshot()['id']}/export")
    other = target.api_for("other")
    snapshot = other.post(f"{EXTRAS}/snapshots/import", content=exported.content)["snapshot"]
    copy = other.create(source={"type": "snapshot", "snapshotId": snapshot["id"]})
    other.post(f"{images}/commit", {"sandbox": copy.name}, params={"name": "copy"})
    assert other.get(f"{images}/show", name="copy")["image"]["healthcheck"] == shown["healthcheck"]


def test_a_home_with_data_is_refused_untouched(small):
    server, file = small
    assert "already has data" in server.cli("restore", file, check=False).stderr
    assert commit(server, "d", "cat small", mode="snapshot") == "two\n"


def test_a_backup_that_fails_its_last_check_leaves_nothing(small, new_home):
    content, target = bytearray(small[1].read_bytes()), new_home()
    content[-1536] ^= 1
    restore = [*PINFOLD, "restore", "-"]
    result = subprocess.run(restore, env=target.env, input=content, capture_output=True)
    assert (result.returncode, b"checksum does not match" in result.stderr) == (1, True)
    assert not target.home.exists()
    assert not leftovers.loop_devices(target.home)
    assert not [c for c in Path("/var/lib/pinfold-id-ranges").iterdir() if _leads(c, target.home)]


def _leads(link, home):
    with contextlib.suppress(FileNotFoundError):
        return link.readlink() == home


@slow
def test_a_cut_backup_leaves_a_prepared_directory_as_it_was(small, new_home, tmp_path):
    target, cut = new_home("directory"), tmp_path / "cut"
    cut.write_bytes(small[1].read_bytes()[: 8 * MIB])
    for arguments in (["--check"], []):
        assert "cut short" in target.cli("restore", *arguments, cut, check=False).stderr
        assert os.listdir(target.home) == ["config.toml"]
    assert "is whole" in target.cli("restore", "--check", small[1]).stdout
    (target.home / "notes").touch()
    assert "holds other things" in target.cli("restore", small[1], check=False).stderr
    assert sorted(os.listdir(target.home)) == ["config.toml", "notes"]


@slow
@sees_files
def test_a_killed_restore_serves_nothing_and_can_be_repeated(small, new_home):
    (source, file), target = small, new_home()
    restore = [*PINFOLD, "restore", "-"]
    with subprocess.Popen(restore, env=target.env, stdin=subprocess.PIPE) as process:
        process.stdin.write(file.read_bytes()[: 10 * MIB])
        process.kill()
    for command in (["server", "start"], ["backup", "-"]):
        assert "has not finished" in target.cli(*command, check=False).stderr
    assert "is another server's" in target.cli("restore", file).stdout
    assert target.start().url != source.url
    assert volume_files(target, sealed_volumes(source)) == volume_files(
        source, sealed_volumes(source)
    )
    used = target.api.get(f"{EXTRAS}/storage")["storage"]["usedBytes"]
    used -= sum(path.stat().st_size for path in target.home.glob("output/*/*/*"))
    assert 12_000_000 < used < 20_000_000, "the two versions share their data"
    box = Box(target.api, target.api.get(f"{SANDBOXES}/box"))
    command, _ = target.api.get(f"{box.session_path}/cmd")["commands"]
    assert box.finish(f"{box.session_path}/cmd/{command['id']}").code == 0


@slow
def test_time_in_a_backup_expires_nothing(small, new_home, tmp_path):
    def year_old(name, content):
        if name == "backup.json":
            return content | {"createdAt": content["createdAt"] - 365 * DAY_MS}
        if name == "catalog.db":
            (tmp_path / name).write_bytes(content)
            with contextlib.closing(sqlite3.connect(tmp_path / name)) as catalog, catalog:
                earlier = f"last_used_at = last_used_at - {365 * DAY_MS}"
                catalog.execute(f"UPDATE snapshots SET {earlier}")
                catalog.execute(f"UPDATE drives SET {earlier}, idle_expiration_ms = {DAY_MS}")
            return (tmp_path / name).read_bytes()
        return content

    target = new_home("directory")
    (tmp_path / "old").write_bytes(rewritten(small[1].read_bytes(), year_old))
    target.cli("restore", tmp_path / "old")
    assert target.start().api.post(f"{EXTRAS}/gc")["removed"] == []
    assert resumed(target, "box").sh("cat ~/file") == "kept\n"
    assert leftovers.rows(target.home, "SELECT last_used_at FROM drives")[0][0] <= now_ms()


@slow
def test_a_token_file_follows_its_accounts_name_and_not_its_uid(small, new_home, tmp_path):
    def two_more(name, content):
        if name == "contents.json":
            content["files"]["tokens"] |= {"nobody": "one", "no-such-account": "two"}
        return content

    target, uid = new_home("directory"), pwd.getpwnam("nobody").pw_uid
    (tmp_path / "more").write_bytes(rewritten(small[1].read_bytes(), two_more))
    assert "no account no-such-account" in target.cli("restore", tmp_path / "more").stdout
    found = {p.name: (p.stat().st_uid, p.stat().st_mode) for p in target.home.glob("tokens/*")}
    assert found == {"0": (0, 0o100600), str(uid): (uid, 0o100600)}


@slow
@pytest.mark.anyio
async def test_a_failed_backup_replaces_no_good_one(small, tmp_path):
    server, _ = small
    async with private_mounts(tmp_path) as mounts:
        tight = mounts.tmpfs("4m")
        (tight / "latest").write_text("good")
        assert "No space left" in server.cli("backup", tight / "latest", check=False).stderr
        assert {p.name: p.read_text() for p in tight.iterdir()} == {"latest": "good"}
    for place, cause in (
        (server.home / "inside", "lost with it"),
        (tmp_path / "absent/file", "no directory"),
        (tmp_path, "Name a file"),
    ):
        assert cause in server.cli("backup", place, check=False).stderr


@slow
def test_a_backup_leaves_the_servers_disk_its_reserve(small):
    server, _ = small
    settings = (server.home / "config.toml").read_text()
    try:
        greedy = settings.replace("[storage]\n", '[storage]\nreserve = "1000T"\n')
        (server.home / "config.toml").write_text(greedy)
        with tempfile.TemporaryDirectory(dir=server.home.parent) as beside:
            assert "its reserve" in server.cli("backup", f"{beside}/b", check=False).stderr
            assert not os.listdir(beside)
    finally:
        (server.home / "config.toml").write_text(settings)


@slow
def test_one_backup_runs_at_a_time_and_a_dead_one_holds_nothing(small, tmp_path):
    server, _ = small
    box = server.api.create()
    with stalled_backup(server):
        assert "Another backup" in server.cli("backup", tmp_path / "b", check=False).stderr
    leftovers.assert_none(server)
    box.delete()
    with (tmp_path / "redirected").open("wb") as file:
        os.fchmod(file.fileno(), 0o644)
        subprocess.run([*PINFOLD, "backup", "-"], env=server.env, stdout=file, check=True)
    assert stat.S_IMODE((tmp_path / "redirected").stat().st_mode) == 0o600


@slow
@pytest.mark.container_only("with no server, nothing asks a machine to write out its memory")
@pytest.mark.parametrize("driver", ["btrfs", "directory"])
def test_a_home_whose_server_died_is_backed_up_with_its_running_sandboxes(
    start_server, new_home, tmp_path, driver
):
    source, target = start_server(config(driver, tmp_path / "cache")), new_home()
    source.api.drive("d")
    commit(source, "d", "head -c 12000000 /dev/urandom > big")
    counter = start_counting(source, "counter")
    least = counts(counter)[1]
    with stalled_backup(source) as cut_off:
        source.stop(signal.SIGKILL)
        _, said = cut_off.communicate()
        assert (cut_off.returncode, b"broke off" in said) == (1, True)
    source.cli("backup", tmp_path / "backup")
    assert "not running" in source.cli("server", "status", check=False).stdout
    target.cli("restore", tmp_path / "backup")
    own, on_drive = counts(resumed(target.start(), "counter"))
    assert least <= on_drive <= own <= on_drive + 1
    counter.api = source.start().api
    eventually(lambda: counts(counter)[1] > own)
    leftovers.assert_none(source)


@slow
def test_microvms_resume_from_their_restored_disks(start_server, new_home, tmp_path):
    source = start_server('[storage]\ndriver = "btrfs"')
    source.api.request("POST", f"{EXTRAS}/engines/microvm/prepare", {"image": "tiny"})
    source.api.drive("d")
    box = source.api.create(name="vm", engine="microvm", mounts={"/d": {"drive": "d"}})
    box.sh("echo first > ~/first")
    box.stop()
    volumes = volume_sums(source, sealed_volumes(source))
    box.resume().sh("echo unflushed > ~/second; echo shared > /d/third")
    least = counts(start_counting(source, "counter", engine="microvm"))[1]
    source.cli("backup", tmp_path / "backup")
    target = new_home()
    target.cli("restore", tmp_path / "backup")
    assert volume_sums(target.start(), volumes) == volumes
    assert any(volumes.values())
    said = resumed(target, "vm").sh("cat ~/first ~/second /d/third")
    assert said == "first\nunflushed\nshared\n"
    own, on_drive = counts(resumed(target, "counter"))
    assert least <= on_drive <= own <= on_drive + 1


def volume_sums(server, volumes):
    """Of disk files, which are mostly holes and too large to read whole."""
    return {
        volume: {path.name: _blocks(path) for path in tree(server, volume).iterdir()}
        for volume in volumes
    }


def _blocks(path):
    found, end = {"size": path.stat().st_size}, 0
    with path.open("rb", buffering=0) as file, contextlib.suppress(OSError):
        while True:
            start = file.seek(end, os.SEEK_DATA)
            end = file.seek(start, os.SEEK_HOLE)
            for offset in range(start, end, 4096):
                if any(block := os.pread(file.fileno(), 4096, offset)):
                    found[offset] = hash(block)
    return found
