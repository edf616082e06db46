"""Trials of the microVM engine's dumps, each of which takes the place of a home's server.

`python -m tests.system.engines.dump_trials HOME TRIAL` runs one. It needs a process of its own, as
a server does, for its mount namespace.
"""

import asyncio
import contextlib
import dataclasses
import os
import shutil
import socket
import subprocess
import sys
import time
from pathlib import Path

import pytest

from pinfold.admin.installation import claim_home
from pinfold.control import plane
from pinfold.host.engines.contract import Attachment, Plan
from pinfold.host.engines.microvm import dumps
from pinfold.host.engines.microvm.jail import program
from pinfold.host.engines.microvm.makeup import Makeup
from pinfold.host.engines.pausing import DumpError, RestoreError
from pinfold.host.guest.internal_commands import run_internal_command
from pinfold.host.linux import syscalls as linux
from pinfold.host.linux.files import closing_fd
from pinfold.host.machine import Host
from pinfold.model.machine.execution import ROOT, Resources
from pinfold.model.units import MIB

SIZE = Resources(vcpus=1, memory_mib=128, processes=128, disk_bytes=256 * MIB)
# It never sleeps, so its random number is the first that a restored machine gives out.
WITNESS = """cd /dev/shm; (
    read first </proc/sys/kernel/hostname; : >watching
    while read name </proc/sys/kernel/hostname; [ "$name" = $first ]; do :; done
    read random </proc/sys/kernel/random/uuid; echo $random $(date +%s) >seen
    ) >/dev/null 2>&1 &
    until [ -e watching ]; do sleep 0.1; done"""
COUNTER = """cd /dev/shm; mkfifo ask answer
    (n=0; while read _ <ask; do echo $((n += 1)) >answer; done) >/dev/null 2>&1 &"""
COUNT = "echo >/dev/shm/ask; cat /dev/shm/answer"


def same(found, expected):
    assert found == expected, (found, expected)


def size_of(file):
    return file.stat().st_blocks * 512


async def sh(machine, script):
    async with asyncio.timeout(240):
        outcome = await run_internal_command(machine.guest, program(["sh", "-ec", script], ROOT))
    assert not outcome.exit.code, outcome
    return outcome.stdout.strip()


class Bench:
    """Boots, saves and restores machines. Each has a directory of files under its name."""

    def __init__(self, home, host, undo):
        self.host, self.undo, self.engine = host, undo, host._machines
        self.files, self.dumps = home / "trial-files", home / "trial-dumps"
        self.dumps.mkdir(exist_ok=True)
        linux.mount("dumps", self.dumps, "tmpfs", data="mode=700,size=2g")
        self.has_drive = False

    def plan(self, name, resources=SIZE):
        [image] = map(self.host.images.rootfs, self.host.images.digests())
        drives = [Attachment(self.files / name / "drive", "/d", False)] * self.has_drive
        return Plan(image, self.files / name / "layer", resources, drives, pausable=True)

    def copy(self, source, name):
        subprocess.run(["cp", "-a", self.files / source, self.files / name], check=True)

    async def boot(self, name):
        for part in ("layer", "drive"):
            (self.files / name / part).mkdir(parents=True, exist_ok=True)
        os.chown(self.files / name / "drive", self.host._ids.base, self.host._ids.base)
        machine = await self.engine.boot(name, plan := self.plan(name))
        self.undo.push_async_callback(machine.destroy)
        machine.bind(name, SIZE)
        await sh(machine, "mkdir -p /d")
        await machine.attach(plan.drives)
        return machine

    async def save(self, machine, source, name, *, kill=False):
        (self.dumps / name).mkdir(mode=0o700)
        async with self.engine.pausing.dumped(machine, self.dumps / name):
            self.copy(source, name)
            if kill:
                machine.kill()
        if kill:
            await machine.destroy()
        return self.dumps / name

    async def restore(self, dump, name, resources=SIZE):
        async def connect(pid):
            assert Path(f"/proc/{pid}/ns/net").exists()

        self.copy(dump.name, name)
        plan = self.plan(name, resources)
        machine = await self.engine.pausing.restore(name, plan, dump, name, connect)
        self.undo.push_async_callback(machine.destroy)
        return machine


def qemu_of(machine):
    pids = machine._jail.cgroup.pids()
    return next(p for pid in pids if "qemu" in ((p := Path(f"/proc/{pid}")) / "comm").read_text())


async def forks_share_a_dump_and_diverge(bench):
    source = await bench.boot("source")
    kept = await sh(
        source,
        """cd /dev/shm; head -c 1000000 /dev/urandom >seed
        fill() { for n in $(seq $1); do cat seed; done; }
        fill 30 >kept; fill 50 >freed; rm freed; md5sum kept
        sysctl -qw vm.dirty_writeback_centisecs=0; echo unsynced >/note""",
    )
    await sh(source, f"{COUNTER}\n{WITNESS}")
    same(await sh(source, COUNT), "1")
    dump = await bench.save(source, "source", "saved")
    same(await sh(source, COUNT), "2")
    await source.destroy()
    size = size_of(dump / "memory")
    assert 30 * MIB < size < 110 * MIB, size / MIB

    began, randoms = time.time(), set()
    one, other = await bench.restore(dump, "one"), await bench.restore(dump, "other")
    same([await sh(each, COUNT) for each in (one, one, other)], ["2", "3", "2"])
    for name, each in (("one", one), ("other", other)):
        same(await sh(each, "cd /dev/shm; md5sum kept"), kept)
        same(await sh(each, "hostname; cat /etc/hostname"), f"{name}\n{name}")
        seen = await sh(each, "cd /dev/shm; until [ -s seen ]; do sleep 0.1; done; cat seen")
        random, at = seen.split()
        assert began - 1 <= int(at) <= time.time() + 1, seen
        assert random not in randoms
        randoms.add(random)
        mappings = (qemu_of(each) / "smaps").read_text().split("/memory\n")[1:]
        shared = sum(int(m.partition("Shared_Dirty:")[2].split()[0]) for m in mappings) * 1024
        assert each is one or shared > 25 * MIB, shared / MIB
    uncharged = bench.host.envelope._uncharged
    same(uncharged.in_dumps, {"one": size // 2, "other": size // 2})

    # QEMU can reach the dump only by the descriptor that it maps, which is of a read-only mount.
    same(list((qemu_of(one) / "root/template").iterdir()), [])
    [held] = [fd for fd in (qemu_of(one) / "fd").iterdir() if fd.samefile(dump / "memory")]
    with pytest.raises(OSError, match="Read-only file system"):
        held.open("r+b")
    await other.destroy()
    same(uncharged.in_dumps, {"one": size})

    # Neither new memory nor a second dump fills the holes of the first.
    await sh(one, "cd /dev/shm; cat kept >more")
    again = await bench.save(one, "one", "again", kill=True)
    same(size_of(dump / "memory"), size)
    last = await bench.restore(again, "last")
    shutil.rmtree(again)
    same(await sh(last, f"{COUNT}; cd /dev/shm; cmp kept more; md5sum kept"), f"4\n{kept}")
    await last.destroy()

    await faulty_dumps_are_refused(bench, dump)
    same(await sh(await bench.boot("saved"), "cat /note"), "unsynced")


async def faulty_dumps_are_refused(bench, dump):
    async def refused(name, cause, resources=SIZE):
        with pytest.raises(RestoreError, match=cause):
            await bench.restore(dump, name, resources)
        assert name not in bench.host._containers.cgroups.existing()

    await refused("larger", "another size", dataclasses.replace(SIZE, memory_mib=256))
    makeup = Makeup.decode(text := (dump / "makeup").read_text())
    for number, trait in enumerate(makeup.traits):
        changed = dataclasses.replace(makeup, traits=makeup.traits | {trait: "other"})
        (dump / "makeup").write_text(changed.encode())
        await refused(f"trait{number}", f"another {trait}")
    (dump / "makeup").write_text(dataclasses.replace(makeup, counter_khz=1).encode())
    await refused("slower", "another processor")
    (dump / "makeup").write_text(text)
    os.truncate(dump / "state", (dump / "state").stat().st_size // 2)
    await refused("state", "QEMU")
    os.truncate(dump / "memory", MIB)
    await refused("memory", "damaged")


async def connect_outwards_and_within(machine):
    """Leave two programs waiting to read. The outward one's peer is in the machine's own jail."""
    namespace = os.open(f"/proc/{machine.pid}/ns/net", os.O_RDONLY)
    with closing_fd(namespace), linux.visiting(namespace, "net"):
        listener = socket.create_server(("127.0.0.1", 7001))
    await sh(
        machine,
        """cd /dev/shm; mkfifo quiet say
        nc -l -p 7002 <>say >/dev/null 2>&1 &
        until netstat -ltn | grep -q 7002; do sleep 0.1; done
        nc 198.18.0.14 7002 <>quiet >heard 2>&1 &
        (nc 198.18.0.10 7001 <>quiet || :; : >broken) >/dev/null 2>&1 &
        until [ $(netstat -tn | grep -c ESTABLISHED) = 3 ]; do sleep 0.1; done""",
    )
    return listener


async def drives_and_inner_connections_are_saved_too(bench):
    bench.has_drive = True
    source = await bench.boot("source")
    bench.undo.enter_context(await connect_outwards_and_within(source))
    await sh(
        source,
        """mkfifo /dev/shm/lines; mkdir /d/in; cd /d/in
        (exec 3<>/dev/shm/lines >log; echo first; exec cat <&3) 2>/dev/null &
        sleep 1000 >/d/gone 2>&1 & echo $! >/pid
        until [ -s log -a -e /d/gone ]; do sleep 0.1; done; rm /d/gone""",
    )
    with pytest.raises(DumpError, match="'gone', which was deleted from a drive"):
        await bench.save(source, "source", "failed")
    await sh(source, "[ ! -e /dev/shm/broken ]")
    await sh(source, "read pid </pid; kill $pid; while kill -0 $pid; do sleep 0.1; done")
    dump = await bench.save(source, "source", "saved", kill=True)
    assert size_of(dump / "memory") < 110 * MIB
    one = await bench.restore(dump, "one")
    await sh(one, "echo second >/dev/shm/lines; until grep second /d/in/log; do sleep 0.1; done")
    same((bench.files / "one/drive/in/log").read_text(), "first\nsecond\n")
    same((bench.files / "saved/drive/in/log").read_text(), "first\n")
    wait = "until [ -e broken ] && grep hello heard; do sleep 0.1; done"
    await sh(one, f"cd /dev/shm; echo hello >say; {wait}")


async def a_full_tmpfs_fails_a_dump_and_then_the_server_dies_in_one(bench):
    source = await bench.boot("source")
    await sh(source, COUNTER)
    linux.reconfigure(bench.dumps, size="8m")
    with pytest.raises(DumpError, match="No space left"):
        await bench.save(source, "source", "failed")
    linux.reconfigure(bench.dumps, size="2g")
    same(await sh(source, COUNT), "1")
    machine = await bench.restore(await bench.save(source, "source", "saved", kill=True), "one")
    dumps.split_stream = lambda stream, *_: (stream.recv(MIB), os._exit(0))
    await bench.save(machine, "one", "never")
    raise AssertionError("the dump has ended")


async def the_next_server_dies_after_a_dump(bench):
    machine = (await bench.host.adopt({"one": "microvm"}))["one"]
    same(await sh(machine, COUNT), "2")
    (bench.dumps / "unused").mkdir()
    async with bench.engine.pausing.dumped(machine, bench.dumps / "unused"):
        os._exit(0)


async def the_last_server_finds_it_running(bench):
    machine = (await bench.host.adopt({"one": "microvm"}))["one"]
    bench.undo.push_async_callback(bench.host.destroy, "one", machine)
    same(await sh(machine, f"{COUNT}; echo written >/note; cat /note"), "3\nwritten")
    assert bench.host.envelope._uncharged.in_dumps["one"] > 10 * MIB


async def main(home, settings, trial):
    options = plane._host_options(settings, plane.load_host_network(home))
    async with contextlib.AsyncExitStack() as undo:
        host = await Host.open(home, options, print)
        undo.push_async_callback(host.close)
        await trial(Bench(home, host, undo))


if __name__ == "__main__":
    with claim_home(Path(sys.argv[1])) as found:
        asyncio.run(main(Path(sys.argv[1]), found, globals()[sys.argv[2]]))
