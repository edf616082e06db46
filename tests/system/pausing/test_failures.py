"""Memory is secret and bounded, and whatever becomes of it, the files are whole."""

import io
import subprocess
from pathlib import Path

import pytest

import pinfold
from tests.support import leftovers
from tests.support.api import EXTRAS
from tests.support.server import TINY, Server, running
from tests.system.pausing.conftest import client_of, counter

SECRET = "only-in-memory-5e0b1c"
CONFIG = """
[engine.projects.plain]
pausing = false
[quotas.projects.small]
storage = "8M"
[quotas.projects.hoarder]
storage = "20M"
"""


@pytest.fixture(scope="module")
def _private():
    with running(Server(CONFIG)) as private:
        private.api.post(
            f"{EXTRAS}/images/shared", {"sharedName": "for-all"}, params={"name": TINY}
        )
        yield private


@pytest.fixture
def server(_private):
    yield _private
    leftovers.assert_none(_private)


def client_for(server, project):
    return pinfold.Client(url=server.url, token=server.token_for(project))


def seen_by(server, path):
    return Path(f"/proc/{server.pid}/root{path}")


def stored_files(server):
    [(volume,)] = leftovers.rows(server.home, "SELECT volume FROM memories")
    [slot] = seen_by(server, server.home / "volumes").glob(f"**/slots/{volume}")
    return sorted(next(slot.rglob("index.*")).parent.iterdir())


def knowing_the_secret(box):
    command = box.start('read -r word; read -r _; echo "$word"', shell=True, open_stdin=True)
    command.write_stdin(f"{SECRET}\n")
    box.files.write("/tmp/work", "kept")
    return command


def assert_only_the_files_are_left(box, why):
    with pytest.warns(pinfold.ProcessesLostWarning, match=why):
        assert box.files.read_text("/tmp/work") == "kept"
    assert [*box.commands()] == []


def test_a_paused_sandbox_holds_no_process_and_no_plain_memory(server, pausable, client):
    box = pausable()
    command = knowing_the_secret(box)
    box.pause()
    leftovers.assert_none(server)
    assert leftovers.processes(server) == []
    assert not any(SECRET.encode() in each.read_bytes() for each in stored_files(server))
    assert "pinfold_paused_sandboxes 1.0" in server.api.request("GET", "/metrics").text
    assert "sandbox.paused" in [each.type for each in pinfold.Events.list(client=client)]
    assert "sandbox.pause" in [each.action for each in pinfold.Audit.list(client=client)]
    server.kill()
    server.start()
    command.write_stdin("\n")
    assert command.result().stdout.decode() == f"{SECRET}\n"
    assert leftovers.rows(server.home, "SELECT id FROM memories") == []


def test_a_damaged_dump_is_never_restored(server, pausable):
    box = pausable()
    knowing_the_secret(box)
    box.pause()
    stripe = stored_files(server)[0]
    subprocess.run(["btrfs", "property", "set", "-f", "-ts", stripe.parent, "ro", "false"])
    content = bytearray(stripe.read_bytes())
    content[-100] ^= 1
    stripe.write_bytes(content)
    assert_only_the_files_are_left(box, "damaged")


def test_no_export_and_no_backup_has_memory(server, pausable, client, name, tmp_path):
    box = pausable()
    knowing_the_secret(box)
    box.pause()
    pinfold.Snapshot.get(box.info.snapshot_id, client=client).export(archive := io.BytesIO())
    archive.seek(0)
    imported = pinfold.Snapshot.import_archive(archive, client=client)
    assert imported.info.memory_size is None
    copy = pinfold.Sandbox.create(name(), snapshot=imported, pausable=True, client=client)
    assert (next(copy.sessions()).restore, [*copy.commands()]) == (None, [])

    server.cli("backup", tmp_path / "backup")
    restored = Server()
    try:
        restored.cli("restore", tmp_path / "backup")
        assert leftovers.rows(restored.home, "SELECT id FROM memories") == []
        again = pinfold.Sandbox.get(box.name, client=client_of(restored.start()))
        assert not again.info.paused
        assert_only_the_files_are_left(again, "backup")
    finally:
        restored.remove()


def test_memory_counts_against_the_storage_quota(server):
    client = client_for(server, "small")
    with pinfold.Sandbox.create(image="for-all", pausable=True, client=client) as box:
        box.run("head -c 12000000 /dev/urandom > /dev/shm/held", shell=True, check=True)
        snapshot = box.snapshot(with_memory=True)
        with pytest.raises(pinfold.StorageFullError, match="quota"):
            box.pause()
        snapshot.delete()
        box.pause()


def test_so_do_the_files_that_only_memory_keeps_of_a_drive(server):
    client = client_for(server, "hoarder")
    options = {"image": "for-all", "client": client}
    drive = pinfold.Drive.get_or_create("large", client=client)
    mounts = {"/d": pinfold.Mount(drive, read_only=True)}

    def fill(size):
        with pinfold.Sandbox.create(mounts={"/d": drive}, persistent=False, **options) as writer:
            writer.run(f"head -c {size} /dev/urandom > /d/f; sync", shell=True, check=True)

    fill(14_000_000)
    with pinfold.Sandbox.create(pausable=True, mounts=mounts, **options) as box:
        snapshots = [box.snapshot(with_memory=True), box.snapshot()]
        drive.update(keep_versions=1)
        fill(10_000_000)
        with pytest.raises(pinfold.StorageFullError, match="quota"):
            box.snapshot()
        snapshots[0].delete()
        box.snapshot()


def test_an_operator_can_forbid_it_even_for_what_is_paused(server, pausable):
    with pytest.raises(pinfold.InvalidRequestError, match=r"engine\.pausing"):
        pinfold.Sandbox.create(image="for-all", pausable=True, client=client_for(server, "plain"))
    box = pausable()
    knowing_the_secret(box)
    box.pause()
    server.configure(f"{CONFIG}[engine.projects.default]\npausing = false")
    server.restart()
    try:
        assert_only_the_files_are_left(box, "turned pausing off")
        with pytest.raises(pinfold.InvalidRequestError, match=r"engine\.pausing"):
            box.pause()
    finally:
        server.configure(CONFIG)
        server.restart()


def test_a_read_only_token_resumes_nothing(server, pausable):
    box = pausable()
    command = counter(box)
    box.pause()
    reader = pinfold.Client(url=server.url, token=server.mint(readOnly=True))
    with pytest.raises(pinfold.SandboxPausedError):
        pinfold.Sandbox.get(box.name, client=reader).get_command(command.id).wait()
    assert box.refresh().paused
