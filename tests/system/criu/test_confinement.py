"""A restored container is as confined as a fresh one, and no process loses what it gave itself."""

import os
import re
from pathlib import Path

import pytest

from pinfold.host.engines.container import parking
from pinfold.host.engines.container.pausing.restore import Restore
from pinfold.host.engines.pausing import DumpError, RestoreError
from pinfold.host.linux.files import closing_fd
from pinfold.model.machine.execution import ROOT, Identity
from tests.system.criu.rig import on_rig

_CONFINEMENT = r"""
grep -r . /proc/sys/user /proc/sys/net/ipv4/{ip_unprivileged_port_start,ping_group_range}
grep -E '^(Uid|Gid|Groups|Cap|NoNewPrivs|Seccomp|Umask)' /proc/{1,self}/status
cat /proc/{1,self}/{limits,oom_score_adj,uid_map,gid_map}
cut -d ' ' -f 5- /proc/self/mountinfo |
    sed -E 's/fd.[0-9]+//g; s/,uuid=\w+//; s/cgroup2 \w+//; /-guest/s/ - .*//'
stat -c '%n %a %u %g' / /dev /dev/* /dev/pts/ptmx /proc/1/environ
cat /proc/net/unix /proc/{cmdline,kallsyms} /sys/fs/cgroup/{,*/}{pids.max,memory.max}
sed -E 's/[0-9a-f]{16}//' /proc/1/cgroup
cat /dev/pinfold-guest /proc/1/environ; unshare -U true; ls /sys/firmware /proc/1/fd
"""
_LIBC = "import ctypes, os, struct, threading, time\nlibc = ctypes.CDLL(None, use_errno=True)\n"
_LANDLOCK = """
libc.prctl(38, 1, 0, 0, 0)
assert libc.syscall(446, libc.syscall(444, struct.pack('Q', 2), 8, 0), 0) == 0
"""
_UNSAVABLE = {
    "Landlock": _LANDLOCK,
    "MDWE": "assert libc.prctl(65, 1, 0, 0, 0) == 0",
    "limit on file locks": _LANDLOCK + "import resource\nresource.setrlimit(10, (0, 0))",
    "of its own": "done = threading.Event()\n"
    "threading.Thread(target=lambda: [libc.unshare(0x200), done.set(), time.sleep(999)]).start()\n"
    "done.wait()",
    "traced": "if os.fork(): os._exit(os.wait()[1])\nassert libc.ptrace(0, 0, 0, 0) == 0",
    "cannot be saved": "queue = libc.mq_open(b'/queue', os.O_CREAT | os.O_RDWR, 0o600, None)",
}


@on_rig
async def test_all_that_confines_it_is_as_in_a_fresh_one(rig):
    async def describe(box):
        cgroup = box.instance.cgroup
        devices = "" if cgroup.is_v2 else Path(cgroup.path("devices", "devices.list")).read_text()
        inside = await box.sh(f"exec 2>&1; {_CONFINEMENT}\ncat /proc/1/comm", ROOT)
        return [*inside.splitlines(), devices, cgroup.memory_limit()]

    box = await rig.boot(drives=[rig.drive("/data", read_only=True)])
    fresh = await describe(box)
    assert "/proc/sys/user/max_user_namespaces:0" in fresh
    restored = await rig.cycle(await rig.restore(await rig.save(box)))
    for each in (box, restored):
        differences = set(fresh) ^ set(await describe(each))
        assert not differences, "\n".join(sorted(map(str, differences)))


@on_rig
async def test_a_process_keeps_its_own_filter_bits_and_root(rig):
    box = await rig.boot()
    python = await box.python(
        f"""{_LIBC}
os.chroot('/usr')
assert libc.prctl(28, 0b11, 0, 0, 0) == libc.prctl(24, 1, 0, 0, 0) == libc.prctl(4, 0, 0, 0, 0) == 0
assert libc.prctl(38, 1, 0, 0, 0) == 0
getppid = 173 if os.uname().machine == 'aarch64' else 110
rules = [(0x20, 0, 0, 0), (0x15, 0, 1, getppid), (6, 0, 0, 0x5002A), (6, 0, 0, 0x7FFF0000)]
code = ctypes.create_string_buffer(b''.join(struct.pack('HBBI', *each) for each in rules))
assert libc.prctl(22, 2, struct.pack('HP', 4, ctypes.addressof(code)), 0, 0) == 0
def state():
    bits = [libc.prctl(*each, 0, 0, 0) for each in [(27, 0), (23, 1), (3, 0), (39, 0)]]
    return bits, libc.syscall(getppid), ctypes.get_errno(), os.path.exists('/usr')
""",
        ROOT,
    )
    box = await rig.cycle(await rig.cycle(box))
    assert (state := await box.ask(python, "state()")) == "([3, 0, 0, 1], -1, 42, False)", state
    # What would be lost unnoticed is not offered: mseal, and memory protection keys.
    for number in (462, 289 if os.uname().machine == "aarch64" else 330):
        tried = f"libc.syscall({number}, 0, 0, 0), ctypes.get_errno()"
        assert await box.ask(python, tried) == "(-1, 38)"


@on_rig
async def test_a_process_that_cannot_be_saved_is_named_and_all_run_on(rig):
    # In a restored one, since the guest must still hear of the calls.
    box = await rig.cycle(await rig.boot())
    bystander = await box.python("count = 41")
    for cause, code in _UNSAVABLE.items():
        # The child inherits the confinement, and outlives the process that asked for it.
        forks = "\nif os.fork(): os._exit(0)" if code == _LANDLOCK else ""
        report = "\nprint('ready', os.getpid(), flush=True)\ntime.sleep(999)"
        script = f"python -c \"$(cat <<'END'\n{_LIBC}{code}{forks}{report}\nEND\n)\" > pid 2>&1 &"
        user = Identity("1000", confined=cause == "MDWE")
        await box.sh(f": > pid; {script} until [ -s pid ]; do sleep .01; done", user)
        said = await box.sh("cat pid")
        assert said.startswith("ready"), said
        pid = said.split()[1]
        with pytest.raises(DumpError, match=rf"^process {pid} \('python'\) .*{cause}"):
            await rig.save(box)
        assert await box.ask(bystander, "count + 1") == "42"
        assert rig.sessions() == [box.instance.cgroup.name]
        await box.sh(f"kill -9 {pid}; while kill -0 {pid}; do sleep .01; done; rm -f /dev/mqueue/*")
    assert await (await rig.cycle(box)).ask(bystander, "count + 1") == "42"


@on_rig
async def test_root_cannot_touch_the_guest_while_it_is_parked(rig):
    box = await rig.boot()
    spy = await box.python(
        f"""{_LIBC}
def opens(name):
    try:
        return bool(os.open('/proc/1/' + name, os.O_RDONLY))
    except PermissionError:
        return False
def attack():
    while os.stat('/proc/1/environ').st_uid:
        time.sleep(0.005)
    reached = [name for name in ('mem', 'environ', 'maps', 'fd/0', 'root') if opens(name)]
    open('/tmp/draft', 'w').write(repr([reached, libc.ptrace(0x4206, 1, 0, 0)]))
    os.rename('/tmp/draft', '/tmp/result')
threading.Thread(target=attack).start()
""",
        ROOT,
    )
    container, result = box.instance, box.plan.layer / "tmp/result"
    number = parking.referrals_descriptor(container.cgroup)
    with closing_fd(container.init.copy_descriptor(number)) as referrals:
        container.guest.close()
        await parking.park(container)
        await rig.until(result.exists)
        await parking.unpark(container, referrals)
    box.channels.clear()
    assert result.read_text() == "[[], -1]"
    assert await box.ask(spy, "os.stat('/proc/1/environ').st_uid") == "65534"


@on_rig
async def test_nothing_runs_before_it_is_confined_nor_at_all_if_the_restore_fails(rig):
    box = await rig.boot()
    looks = (
        "$(< /proc/sys/user/max_user_namespaces) $(< /proc/sys/kernel/hostname) $(< /etc/hostname)"
    )
    # It notes the first thing that it sees after the hostname has changed.
    watch = "while read -r name < /proc/sys/kernel/hostname; [ $name = first ]; do :; done"
    watcher = await box.start(f"echo ready; {watch}; : > /tmp/ran; echo {looks} .")
    saved = await rig.save(box, kill=True)

    layers, unpark, follow = [], parking.unpark, Restore._follow

    async def fail_last(*arguments):
        await unpark(*arguments)
        raise OSError("made to fail")

    async def note_layer(restore, *arguments):
        layers.append(restore._plan.layer)
        await follow(restore, *arguments)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(parking, "unpark", fail_last)
        patch.setattr(Restore, "_follow", note_layer)
        with pytest.raises(RestoreError, match="made to fail"):
            await rig.restore(saved)
    assert ((layers[0] / "tmp/ran").exists(), rig.sessions()) == (False, [])

    box = await rig.restore(saved, "second")
    assert await box.hear(watcher, b".") == b"0 second second .\n"


@on_rig
async def test_criu_sees_none_of_the_hosts_files_and_is_limited(rig):
    box = await rig.boot()
    async with rig.pausing.dumped(box.instance, rig.place_for_dump()):
        own = rig.cgroups.session(box.instance.cgroup.name + parking.CRIU_SUFFIX)
        [criu] = [p for p in own.pids() if Path(f"/proc/{p}/comm").read_text() == "criu\n"]
        assert not {"etc", "home", "root", "var"} & set(os.listdir(f"/proc/{criu}/root"))
        mounts = Path(f"/proc/{criu}/mounts").read_text()
        assert re.search(r"(?m)^\S+ / \S+ ro,", mounts)
        assert not re.search(r"(?m)^\S+ /(?!dev|dump|mnt|proc|run|sys|tmp| )", mounts)
        shown = Path(f"/proc/{criu}/root/mnt/cgroups").rglob("cgroup.procs")
        assert {box.instance.cgroup.name in each.parts for each in shown} == {True}
        assert own.memory_limit() < 4 << 30


@on_rig
async def test_an_ordinary_container_refuses_to_park(rig):
    box = await rig.boot(pausable=False)
    with pytest.raises(DumpError, match="not a pausable"):
        await rig.save(box)
    assert await box.sh("stat -c %u /proc/1/environ") == "65534\n"
