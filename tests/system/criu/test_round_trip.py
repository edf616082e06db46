"""What a container's processes still have after a dump and a restore."""

import contextlib
import os
import secrets
from dataclasses import replace

from pinfold.model.machine.execution import ROOT, Identity, TerminalSize, UserLimits, UserQuota
from tests.system.criu.rig import SIZE, on_rig

_HOLDER = """
import fcntl, mmap, os, socket, subprocess, threading, time
data = os.urandom(32 << 20)
digest = hash(data)
listener = socket.create_server(('127.0.0.1', 8000))
near = socket.create_connection(('127.0.0.1', 8000))
far = listener.accept()[0]
near.setblocking(False)
sent = 0
try:
    while True:
        sent += near.send(data[sent : sent + 65536])
except BlockingIOError:
    pass
unix = socket.create_server('/tmp/socket', family=socket.AF_UNIX)
locked = open('/tmp/locked', 'w')
fcntl.flock(locked, fcntl.LOCK_EX)
def hidden(path, keep=False):
    file = open(path, 'w+')
    file.write(path)
    file.flush()
    if keep:
        os.link(path, path + '.other')
    os.unlink(path)
    return file
files = [hidden('/tmp/deleted'), hidden('/tmp/relinked', True), hidden('/dev/shm/deleted')]
on_drive = open('/work/log', 'w', buffering=1)
on_drive.write('before\\n')
shared = open('/dev/shm/mapped', 'w+b')
shared.truncate(4096)
mapped = mmap.mmap(shared.fileno(), 4096)
mapped[:5] = b'hello'
meminfo = open('/proc/meminfo')
threading.Thread(target=time.sleep, args=[999], daemon=True).start()
zombie = subprocess.Popen(['true'])
stopped = subprocess.Popen(['sleep', '999'])
stopped.send_signal(19)
began = time.monotonic()
"""
_SLEEPERS = """
import ctypes, mmap, threading, time
libc = ctypes.CDLL(None)
left = (ctypes.c_long * 2).from_buffer(mmap.mmap(-1, 16, mmap.MAP_PRIVATE))
left[0] = 999
calls = [(libc.sleep, [999]), (libc.syscall, [35, left, left])]
threads = [threading.Thread(target=call, args=given) for call, given in calls]
for each in threads:
    each.start()
def sleeps(thread, numbers):
    while thread.is_alive():
        if open(f'/proc/self/task/{thread.native_id}/syscall').read().split()[0] in numbers:
            return True
        time.sleep(0.01)
def all_sleep(numbers=('35', '230')):
    return all(sleeps(each, numbers) for each in threads)
"""
_WATCHER = """exec node -e '
const fs = require("fs");
let visits = 0;
for (const place of ["/opt/site", "/work", "/dev/shm"])
    fs.watch(place, (_, name) => name == "new" && console.log(`saw ${place}`));
require("http").createServer((_, answer) => answer.end(`${++visits}`))
    .listen(3000, () => console.log("ready"));'
"""


@on_rig
async def test_the_machine_proves_that_it_can(rig):
    await rig.pausing.prove()
    assert rig.sessions() == []
    # Nor is any process left for the server to reap.
    with contextlib.suppress(ChildProcessError):
        assert not os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG)  # noqa: ASYNC222


@on_rig
async def test_real_programs_carry_on_in_the_original_and_in_copies_of_copies(rig):
    box = await rig.boot(drives=[rig.drive("/work"), rig.drive("/data", read_only=True)])
    await box.sh("chown 1000 /work; mkdir /opt/site; chown 1000 /opt/site", ROOT)
    holder, watcher = await box.python(_HOLDER), await box.start(_WATCHER)
    vim = await box.start("exec vim -u NONE notes", ready=b"notes", terminal=TerminalSize(80, 24))
    await box.say(vim, "ibefore ")
    await box.hear(vim, b"before")
    assert await box.sh("curl -s localhost:3000") == "1"
    await box.sh("echo x > /dev/shm/f; chmod 644 /dev/shm/f; setfacl -m u:77:- /dev/shm/f")
    described = "getfacl -p /dev/shm/f; stat -c '%U %y' /dev/shm/f"
    before = await box.sh(described)

    copy = await rig.cycle(await rig.restore(await rig.save(box)))
    for each, name in ((box, "first"), (copy, "restored")):
        word = secrets.token_hex(4)
        assert await each.sh("hostname; cat /etc/hostname") == f"{name}\n" * 2
        assert await each.sh("curl -s localhost:3000") == "2"
        for place in ("/opt/site", "/work", "/dev/shm"):
            await each.sh(f"touch {place}/new")
            await each.hear(watcher, f"saw {place}".encode())
        await each.say(vim, f"{word}\x1b:w\r")
        await each.hear(vim, b"written")
        assert await each.sh("cat notes") == f"before {word}\n"
        for fact in (
            "hash(data) == digest",
            "far.makefile('rb').read(sent) == data[:sent]",
            "socket.socket(socket.AF_UNIX).connect('/tmp/socket') is None",
            "b'/tmp/deleted/tmp/relinked/dev/shm/deleted' == "
            "b''.join(os.pread(each.fileno(), 99, 0) for each in files)",
            f"mapped.write(b'{word}') + on_drive.write('{word}') > 0 and not on_drive.flush()",
            "threading.active_count() == 2 and zombie.wait() == 0",
            "'State:\\tT' in open(f'/proc/{stopped.pid}/status').read()",
            f"'{SIZE.memory_mib << 10} kB' in meminfo.readline()",
            f"os.sysconf('SC_PHYS_PAGES') * mmap.PAGESIZE == {SIZE.memory_mib << 20}",
            "time.monotonic() > began",
        ):
            assert await each.ask(holder, fact) == "True", fact
        assert await each.sh("head -c 8 /dev/shm/mapped; cat /work/log") == f"{word}before\n{word}"
        assert await each.sh("flock -n /tmp/locked true || echo held") == "held\n"
        assert await each.sh("find /tmp -name 'link_remap*' -o -name '*.ghost'") == ""
        assert await each.sh("touch /data/f 2>&1 | grep -c Read-only", ROOT) == "1\n"
        assert await each.sh(described) == before


@on_rig
async def test_users_keep_their_limits_and_the_container_takes_its_new_size(rig):
    limits = UserLimits(vcpus=0.5, memory_mib=128, processes=20)
    user = Identity("4321", UserQuota(7, limits, 4321), confined=True)
    box = await rig.boot(resources=replace(SIZE, vcpus=2))
    narrow = "import os\nos.sched_setaffinity(0, [max(os.sched_getaffinity(0))])"
    python = await box.python(f"{narrow}\nheld = os.urandom(40 << 20)", user)
    place = await box.ask(python, "open('/proc/self/cgroup').read().count('user-7')")
    await box.sh("head -c 60M /dev/zero > /dev/shm/held")
    saved = await rig.save(box, kill=True)
    saved.plan = replace(saved.plan, resources=replace(saved.plan.resources, memory_mib=300))

    box = await rig.restore(saved)
    cgroup = box.instance.cgroup

    def read(controller, v1, v2):
        with open(cgroup.path(controller, f"work/user-7/{v2 if cgroup.is_v2 else v1}")) as file:
            return int(file.read().split()[0])

    assert await box.ask(python, "open('/proc/self/cgroup').read().count('user-7')") == place
    assert read("pids", "pids.max", "pids.max") == 20
    assert read("cpu", "cpu.cfs_quota_us", "cpu.max") == 50_000
    assert read("memory", "memory.limit_in_bytes", "memory.max") == 128 << 20
    assert read("memory", "memory.usage_in_bytes", "memory.current") > 40 << 20
    assert await box.ask(python, "len(os.sched_getaffinity(0))") == "1"
    sizes = (
        "nproc; awk '/MemTotal/ { print $2 / 1024 }' /proc/meminfo; df -m --output=size /dev/shm"
    )
    processors = str(min(2, len(os.sched_getaffinity(0))))
    assert (await box.sh(sizes)).split() == [processors, "300", "1M-blocks", "150"]
    assert int(await box.sh("awk '/MemAvailable/ { print $2 }' /proc/meminfo")) < 200 << 10
    # The guest can still change them.
    await box.sh("true", replace(user, quota=UserQuota(7, replace(limits, processes=30), 4321)))
    assert read("pids", "pids.max", "pids.max") == 30


@on_rig
async def test_each_copy_gets_its_own_randomness_from_the_kernel(rig):
    """The C library keeps a key of the kernel's in each process, to make do without a call."""
    box = await rig.boot()
    python = await box.python(
        "import ctypes\nfound = ctypes.create_string_buffer(16)\n"
        "draw = lambda: ctypes.CDLL(None).getrandom(found, 16, 0) and found.raw.hex()\ndraw()"
    )
    saved = await rig.save(box)
    boxes = [box, await rig.restore(saved), await rig.restore(saved)]
    assert len({await each.ask(python, "draw()") for each in boxes}) == 3


@on_rig
async def test_a_sleep_goes_on_for_the_rest_of_its_time(rig):
    """BusyBox does not sleep again if its call fails. The second call is as musl makes it."""
    box = await rig.boot()
    python = await box.python(_SLEEPERS)
    assert await box.ask(python, "all_sleep()") == "True"
    first = await rig.save(box)
    assert await box.ask(python, "all_sleep()") == "True"
    # The kernel then continues each call under another number.
    await box.sh("pkill -STOP python; until ps -o s= -C python | grep T; do :; done")
    await box.sh("pkill -CONT python")
    assert await box.ask(python, "all_sleep(['219'])") == "True"
    for each in (box, await rig.restore(await rig.save(box)), await rig.restore(first)):
        said = await each.ask(python, "all_sleep(), 0 < left[0] < 999")
        assert said == "(True, True)", said
