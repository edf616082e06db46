"""A dump or a restore that fails, or whose server dies, loses nothing and leaves nothing."""

import asyncio
import json
import os
import signal
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest

from pinfold.host.cgroups.tree import SessionCgroup
from pinfold.host.engines.container import parking
from pinfold.host.engines.container.pausing import criu, dump
from pinfold.host.engines.contract import Plan
from pinfold.host.engines.pausing import DumpError, RestoreError
from pinfold.model.machine.execution import ROOT
from tests.system.criu.rig import SIZE, Box, on_rig, run_on_rig

_TALKER = """
import os, socket, subprocess
subprocess.Popen(["sleep", "999"]).send_signal(19)
listener = socket.create_server(('127.0.0.1', 8000))
near = socket.create_connection(('127.0.0.1', 8000))
far = listener.accept()[0]
def works():
    near.send(b'x')
    return far.recv(1), os.sysconf('SC_PHYS_PAGES') * os.sysconf('SC_PAGESIZE') >> 20
"""
_WORKS = repr((b"x", SIZE.memory_mib))
_STEPS = {
    "criu has started": (criu.Criu, "reach", 1),
    "the guest has parked": (parking, "park", 1),
    "all are stopped": (dump.descriptors, "look_at", 1),
    "criu is at work": (criu.Criu, "_read", 3),
    "it is saved": (dump.image_edits, "redirect_cgroups", 1),
    "it is frozen": (SessionCgroup, "_freeze", 1),
    "criu has left": (criu.Criu, "abandon", 1),
    "the guest has a new socket": (parking.mounts, "open_writable_copy", 1),
    "the guest is unparked": (parking, "unpark", 1),
}


def _die_after(owner, name, count, *, at_once=False):
    """Kill this process once a function has returned `count` times, or has been called."""
    function, calls = getattr(owner, name), []

    def note(result=None):
        calls.append(name)
        if len(calls) == count:
            os.kill(os.getpid(), signal.SIGKILL)
        return result

    async def waiting(*arguments):
        if at_once:
            note()
        result = await function(*arguments)
        return result if at_once else note(result)

    def blocking(*arguments):
        return note(function(*arguments))

    setattr(owner, name, waiting if asyncio.iscoroutinefunction(function) else blocking)


async def _adopt_and_check(rig):
    box = Box((await rig.engine.adopt({"kept"}))["kept"], None)
    assert rig.sessions() == ["kept"]
    assert await box.ask(int((rig.home / "talker").read_text()), "works()") == _WORKS
    assert await box.sh("stat -c %u /proc/1/environ") == "65534\n"
    return box


async def _adopt_and_copy(rig):
    box = await _adopt_and_check(rig)
    box.plan = Plan(rig.image, (rig.home / "layer").resolve(), SIZE, (), pausable=True)
    copy = await rig.cycle(box)
    assert await copy.ask(int((rig.home / "talker").read_text()), "works()") == _WORKS


async def _start_and_die(rig):
    box = await rig.boot("kept")
    (rig.home / "layer").symlink_to(box.plan.layer)
    (rig.home / "talker").write_text(str(await box.python(_TALKER)))
    await box.sh("true")  # By now the guest has the last acknowledgement.
    os.kill(os.getpid(), signal.SIGKILL)


async def _die_in_a_dump(rig, step):
    box = await _adopt_and_check(rig)
    _die_after(*_STEPS[step], at_once=step == "criu is at work")
    async with rig.pausing.dumped(box.instance, rig.place_for_dump()):
        pass


async def _die_restoring(rig, stages):
    assert await rig.engine.adopt(set()) == {}
    assert (rig.sessions(), os.listdir(rig.home / "guests")) == ([], [])
    if stages:
        box = await rig.boot()
        await box.start("echo ready; exec sleep 999")
        saved = await rig.save(box, kill=True)
        _die_after(criu.Criu, "_advance", stages)
        await rig.restore(saved)


@pytest.mark.parametrize(
    "steps",
    [["criu is at work", "criu has left"], pytest.param(list(_STEPS), marks=pytest.mark.slow)],
    ids=["some", "all"],
)
def test_a_container_runs_on_whenever_the_server_dies_in_its_dump(rig, steps):
    assert run_on_rig(rig, _start_and_die) == -signal.SIGKILL
    for step in steps:
        assert run_on_rig(rig, _die_in_a_dump, step) == -signal.SIGKILL, step
    assert run_on_rig(rig, _adopt_and_copy) == 0


@pytest.mark.parametrize(
    "stages", [[6], pytest.param([1, 2, 3, 4, 5], marks=pytest.mark.slow)], ids=["last", "others"]
)
def test_nothing_is_left_whenever_the_server_dies_in_a_restore(rig, stages):
    for count in stages:
        assert run_on_rig(rig, _die_restoring, count) == -signal.SIGKILL, count
    assert run_on_rig(rig, _die_restoring, 0) == 0


@on_rig
async def test_a_container_runs_on_after_a_criu_that_crashes_or_hangs(rig):
    box = await rig.boot()
    talker, park = await box.python(_TALKER), parking.park

    def signal_criu(number):
        own = rig.cgroups.session(box.instance.cgroup.name + parking.CRIU_SUFFIX)
        [pid] = [p for p in own.pids() if Path(f"/proc/{p}/comm").read_text() == "criu\n"]
        os.kill(pid, number)

    # By then it drops the container's packets, and has its connections in repair mode.
    async with rig.pausing.dumped(box.instance, rig.place_for_dump()):
        signal_criu(signal.SIGKILL)
    box.channels.clear()
    assert await box.ask(talker, "works()") == _WORKS

    async def stop_criu(container):
        await park(container)
        signal_criu(signal.SIGSTOP)
        running[0]._patience_s = 0.1

    running, reach = [], criu.Criu.reach
    criu.Criu.reach = lambda self, stage: running.append(self) or reach(self, stage)
    parking.park, criu.CRIU_GRACE_S = stop_criu, 0
    with pytest.raises(DumpError, match="did not finish"):
        await rig.save(box)
    assert await box.ask(talker, "works()") == _WORKS
    assert rig.sessions() == [box.instance.cgroup.name]


@on_rig
async def test_a_dump_that_does_not_fit_or_is_cancelled_leaves_all_running(rig):
    box = await rig.boot(resources=replace(SIZE, memory_mib=64))
    python = await box.python(_TALKER)
    works = repr((b"x", 64))
    with pytest.raises(DumpError, match="No space left"):
        await rig.save(box, room="1m")
    assert await box.ask(python, "works()") == works

    saving = asyncio.create_task(rig.save(box))
    await rig.until(lambda: parking.is_parked(box.instance))
    saving.cancel()
    with pytest.raises(asyncio.CancelledError):
        await saving
    assert await box.ask(python, "works()") == works

    hoard = "os.posix_fallocate(os.open('/tmp', os.O_TMPFILE | os.O_RDWR), 0, 400 << 20)"
    await box.ask(python, hoard)
    with pytest.raises(DumpError, match=r"deleted files come to more than .*'python'"):
        await rig.save(box)
    assert rig.sessions() == [box.instance.cgroup.name]


@on_rig
async def test_a_dump_that_does_not_suit_is_refused_and_nothing_is_left(rig):
    box = await rig.boot(drives=[rig.drive("/work")])
    await box.start("echo 1 > /work/f; exec 3< /work/f; echo ready; exec sleep 999", ROOT)
    saved = await rig.save(box, kill=True)

    async def refused(cause, changed=saved):
        with pytest.raises(RestoreError, match=cause):
            await rig.restore(changed)
        assert (rig.sessions(), os.listdir(rig.home / "guests")) == ([], [])

    async def with_file(name, content, cause):
        original = (path := saved.dump / name).read_bytes()
        path.write_bytes(content(original))
        await refused(cause)
        path.write_bytes(original)

    for what in ("kernel", "processor"):

        def other(text, what=what):
            fields = json.loads(text)
            return json.dumps(fields | {"machine": fields["machine"] | {what: "x"}}).encode()

        await with_file("manifest.json", other, f"another {what}")
    await with_file("manifest.json", lambda text: text[:-9], "damaged")
    await with_file("seccomp.img", lambda _: b"", "damaged")
    await with_file("files.img", lambda data: bytes(len(data)), "(?i)magic")
    await with_file("manifest.json", lambda t: t.replace(b";2;2;", b";2;3;"), "not be confined")

    await refused("other drives", replace(saved, plan=replace(saved.plan, drives=[])))
    changed = rig.copy(saved.plan)
    (changed.drives[0].source / "f").write_text("2\n")
    await refused("'/work/f', which a process has open, has changed", replace(saved, plan=changed))
    assert await (await rig.restore(saved)).sh("pgrep -c sleep") == "1\n"


@on_rig
async def test_a_dump_is_tried_again_while_a_process_is_halfway_through_its_exit(rig):
    box = await rig.boot()
    await box.start(
        """exec python -uc 'import ctypes, threading
threading.Thread(target=input).start()
print("ready")
ctypes.CDLL(None).pthread_exit(None)'"""
    )
    await box.sh("until ps -eo stat | grep -q Z; do sleep .01; done")
    dump._RETRYING_S = 0
    with pytest.raises(DumpError, match=r"^process \d+ \('python'\) cannot be saved"):
        await rig.save(box)

    async def end_it_first(self, criu):
        if tries.append(self) or len(tries) == 2:
            for pid in box.instance.cgroup.pids() - {box.instance.pid}:
                os.kill(pid, signal.SIGKILL)
        await stop(self, criu)

    tries, stop = [], dump.Dump._stop
    dump.Dump._stop, dump._RETRYING_S = end_it_first, 100
    dump.time = SimpleNamespace(monotonic=lambda: 1000 * bool(tries))  # The first try is slow.
    assert await (await rig.cycle(box)).sh("echo on") == "on\n"
    assert len(tries) >= 2
