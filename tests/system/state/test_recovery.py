"""Sandboxes outlive the server, and their files outlive the machine."""

import contextlib
import fcntl
import os
import select
import signal
import struct
import subprocess
import time

import pytest

from pinfold.host.linux.files import closing_fd
from pinfold.model.home import home_label
from pinfold.model.units import GIB, MIB
from tests.support import leftovers
from tests.support.api import DRIVES, SANDBOXES, SNAPSHOTS, refusal
from tests.support.mounts import private_mounts
from tests.support.server import Server, eventually, scaled

MOUNTS = {"/d": {"drive": "d"}}


def test_a_restarted_server_adopts_sandboxes_and_loses_no_output(site):
    site.api.drive("d")
    box = site.api.create(mounts=MOUNTS, env={"A": "kept"})
    flood = box.start("sh", "-c", "seq 100000; head -n 1; sleep .3; seq 900000", attachStdin=True)
    brief = box.start("sh", "-c", "head -n 1; sleep .3; echo bye >&2; exit 3", attachStdin=True)
    overdue = box.start("sleep", "99", timeout=1000)
    waiting = box.start("cat", attachStdin=True)
    for command in (waiting, flood, brief):
        box.feed(command, b"go\n")
    site.kill()
    time.sleep(1)
    box.api = site.start().api

    assert box.refresh().session["status"] == "running"
    numbers = [f"{n}\n" for n in range(1, 900001)]
    assert box.finish(flood).stdout == "".join([*numbers[:100000], "go\n", *numbers])
    ended = box.finish(brief)
    assert (ended.code, ended.stdout, ended.stderr) == (3, "go\n", "bye\n")
    assert box.finish(overdue).reason == "timeout"
    assert box.feed(waiting, b"go\non\n", offset=0, close=True)["bytesWritten"] == 6
    assert (box.finish(waiting).stdout, box.sh("echo $A")) == ("go\non\n", "kept\n")
    assert refusal(site.api.create, mounts=MOUNTS).error["holder"] == box.name


def test_a_deadline_that_passed_meanwhile_is_enforced_before_any_request(site):
    box = site.api.create(timeout=2000)
    box.write("f", b"saved")
    site.api.patch(box.path, {"timeout": 60_000})
    site.kill()
    time.sleep(max(0, box.session["expiresAt"] / 1000 - time.time()))
    box.api = site.start().api
    assert box.refresh().session["pinfoldStopReason"]["code"] == "timeout"
    assert box.resume().read("f") == b"saved"


def test_after_a_kill_a_restart_and_a_delete_nothing_is_left(start_server, driver):
    server = start_server(f'[storage]\ndriver = "{driver}"')
    box = server.api.create()
    box.sh("httpd -p 8080; setsid sleep 99 &")
    server.kill()
    assert len(leftovers.processes(server)) == scaled(3, microvm=2)
    box.api = server.start().api
    box.delete()
    leftovers.assert_none(server)
    server.stop()
    assert (leftovers.processes(server), leftovers.cgroups(server.home)) == ([], [])
    # Not rglob, which fails when another server's cgroup goes from under it.
    assert not [top for top, _, _ in os.walk("/sys/fs/cgroup") if home_label(server.home) in top]
    assert eventually(lambda: not leftovers.loop_devices(server.home))


def test_a_copy_of_a_home_leaves_the_originals_sandboxes_alone(site, start_server, tmp_path):
    box = site.api.create(persistent=False)
    copy = tmp_path / "copy"
    copy.mkdir()
    subprocess.run(
        ["cp", "-a", *(site.home / n for n in ("catalog", "run", "keys", "pinfold-home")), copy],
        check=True,
    )
    other = start_server(home=copy, image=False)
    assert other.api.get(box.path)["session"]["pinfoldStopReason"]["code"] == "host_crashed"
    assert box.sh("echo alive") == "alive\n"


def cut_power(disk):
    """From here on nothing reaches the device, not even what is waiting to be written."""
    ext4_shutdown, without_flushing = 0x8004587D, 2
    with closing_fd(os.open(disk, os.O_RDONLY)) as fd:
        fcntl.ioctl(fd, ext4_shutdown, struct.pack("I", without_flushing))


@pytest.fixture
async def on_own_disk(driver, tmp_path):
    """A server whose whole home is on a small filesystem, which bounds what the test can fill."""
    async with private_mounts(tmp_path) as mounts:
        disk = mounts.disk("ext4", GIB)
        server = Server(f'[storage]\ndriver = "{driver}"\nreserve = "200M"', home=disk)
        try:
            yield server.start().add_tiny_image(), mounts
        finally:
            server.cli("server", "stop", "--sandboxes")


ACKNOWLEDGED = {
    "nothing": lambda box: None,
    "a write": lambda box: box.write("/d/last", b"last"),
    "a snapshot": lambda box: (box.sh("printf last > /tmp/last"), box.snapshot(stop=False)),
    "a stop": lambda box: (box.sh("printf last > /d/last"), box.stop()),
}


@pytest.mark.anyio
@pytest.mark.parametrize("last", ACKNOWLEDGED)
async def test_a_power_cut_loses_nothing_that_was_acknowledged(on_own_disk, last):
    server, mounts = on_own_disk
    api = server.api
    for name in ("d", "empty"):
        api.drive(name)
    deleted, resumed = api.create(), api.create()
    deleted.delete()
    resumed.sh("echo first > f")
    resumed.stop()
    resumed.resume().sh("echo second | dd of=g conv=fsync 2>/dev/null")
    box = api.create(mounts=MOUNTS)
    box.write("/tmp/f", b"own")
    box.write("/d/deep/f", b"drive")
    fresh = api.create(mounts={"/d": {"drive": "empty"}})
    ACKNOWLEDGED[last](box)

    with closing_fd(os.pidfd_open(server.pid)) as held:
        cut_power(server.home)
        signal.pidfd_send_signal(held, signal.SIGKILL)
        select.select([held], [], [])
    leftovers.kill_sandboxes(server)
    mounts.bind(mounts.after_power_cut(server.home), target=server.home)
    api = box.api = resumed.api = fresh.api = server.start().api

    names = {each["name"] for each in api.get(SANDBOXES)["sandboxes"]}
    assert names == {box.name, resumed.name, fresh.name}
    assert resumed.refresh().session["pinfoldStopReason"]["code"] == "host_crashed"
    assert resumed.resume().sh("cat f g") == "first\nsecond\n"
    assert fresh.resume().sh("touch /d/f; echo works") == "works\n"
    assert box.resume().sh("cat /tmp/f /d/deep/f") == "owndrive"
    assert box.sh("cat /tmp/last /d/last 2>/dev/null || true") == "last" * (last != "nothing")
    leftovers.assert_none(server)


@pytest.mark.anyio
async def test_a_nearly_full_disk_refuses_new_work_and_harms_nothing(on_own_disk):
    server, _ = on_own_disk
    api = server.api
    api.drive("d")
    stored = api.create(mounts=MOUNTS)
    stored.sh("echo own > f; echo drive > /d/f")
    stored.stop()
    running = api.create()
    running.write("f", b"running")

    def leave_free(size):
        with (server.home / "filler").open("ab") as filler:
            free = os.statvfs(server.home)
            os.posix_fallocate(filler.fileno(), filler.tell(), free.f_bavail * free.f_frsize - size)

    leave_free(150 * MIB)
    for call in (api.create, stored.resume, lambda: running.snapshot(stop=False)):
        error = refusal(call)
        assert (error.code, "pinfold df" in error.message) == ("storage_full", True)
    assert running.sh("cat f") == "running"

    leave_free(40 * MIB)
    eventually(lambda: running.refresh().session["status"] == "stopped")
    assert running.session["pinfoldStopReason"]["code"] == "disk_full"
    assert len(api.get(SNAPSHOTS)["snapshots"]) + len(api.get(DRIVES)["drives"]) == 3

    (server.home / "filler").unlink()
    assert eventually(lambda: api.http.get(running.path, params={"resume": True}).is_success)
    assert running.refresh().read("f") == b"running"
    assert stored.resume().sh("cat f /d/f") == "own\ndrive\n"


@pytest.mark.anyio
@pytest.mark.slow
async def test_a_sandbox_can_be_deleted_when_the_disk_has_not_a_byte_free(on_own_disk):
    server, _ = on_own_disk
    box = server.api.create()
    box.write("f", b"unwanted")
    with (server.home / "filler").open("wb", buffering=0) as filler:
        for size in (1 << 20, 1 << 10):
            with contextlib.suppress(OSError):
                while filler.write(bytes(size)):
                    pass
    try:
        box.delete(deleteOrphanSnapshots=True)
        assert server.api.get(SANDBOXES)["sandboxes"] == []
    finally:
        (server.home / "filler").unlink()


@pytest.mark.slow
@pytest.mark.anyio
async def test_a_sandbox_that_fills_the_disk_harms_nothing_stored(on_own_disk):
    server, _ = on_own_disk
    stored, hog = server.api.create(), server.api.create()
    stored.write("f", b"precious")
    stored.stop()
    hog.run("sh", "-c", "head -c 2000000000 /dev/zero > big; sync; sleep 3")
    hog.delete(deleteOrphanSnapshots=True)
    assert eventually(
        lambda: server.api.http.get(stored.path, params={"resume": True}).is_success, within=90
    )
    assert stored.refresh().read("f") == b"precious"
