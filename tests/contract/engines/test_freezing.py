"""A jail freezes on cgroup v2 although it holds a kernel thread, as it does under KVM.

The journal's thread of the test's own filesystem stands in for KVM's.
"""

import asyncio
import contextlib
import os
import subprocess
from pathlib import Path

import pytest

from pinfold.host.cgroups.placement import V2
from pinfold.host.cgroups.tree import SessionCgroup
from pinfold.model.units import MIB
from tests.support.mounts import private_mounts
from tests.support.server import eventually

pytestmark = pytest.mark.anyio


@pytest.fixture
def cgroup():
    mounts = [line.split() for line in Path("/proc/mounts").read_text().splitlines()]
    root = next(Path(path) for _, path, kind, *_ in mounts if kind == "cgroup2")
    (made := root / f"pinfold-test-{os.urandom(4).hex()}").mkdir()
    (made / "work").mkdir()
    yield SessionCgroup({V2: root}, made.name)
    eventually(lambda: "populated 0" in (made / "cgroup.events").read_text())
    (made / "work").rmdir()
    made.rmdir()


def start_counting(disk):
    script = "n=0; while :; do n=$((n + 1)); echo $n 1<>count; done"
    return subprocess.Popen(["sh", "-c", script], cwd=disk)


def fsfreeze(option, disk):
    subprocess.run(["fsfreeze", option, disk], check=True)


async def test_a_freeze_waits_for_a_write_but_not_for_a_kernel_thread(cgroup, tmp_path):
    async with private_mounts(tmp_path) as mounts, contextlib.AsyncExitStack() as undo:
        disk = mounts.disk("ext4", 32 * MIB)
        number = disk.stat().st_dev
        device = Path(f"/sys/dev/block/{os.major(number)}:{os.minor(number)}").resolve().name
        journal = Path(f"/sys/fs/ext4/{device}/journal_task").read_text()
        writer = undo.enter_context(start_counting(disk))
        undo.callback(writer.kill)
        for pid in (journal, str(writer.pid)):
            Path(cgroup.path(V2, "work/cgroup.procs")).write_text(pid)
        count = disk / "count"
        eventually(lambda: count.exists() and count.read_text())

        # This holds the writer in the middle of a system call.
        fsfreeze("--freeze", disk)
        try:
            eventually(lambda: ") D " in Path(f"/proc/{writer.pid}/stat").read_text())
            freeze = cgroup.frozen(may_run_kvm=True)
            freezing = asyncio.create_task(undo.enter_async_context(freeze))
            await asyncio.sleep(0.1)
            was_early = freezing.done()
        finally:
            fsfreeze("--unfreeze", disk)
        await freezing
        assert not was_early

        before = count.read_text()
        await asyncio.sleep(0.1)
        assert count.read_text() == before
        assert "frozen 0" in Path(cgroup.path(V2, "cgroup.events")).read_text()
