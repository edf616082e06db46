"""Programs find the sandbox's own processors and memory, wherever they look."""

import ast
import ctypes
import os
import struct
from concurrent.futures import ThreadPoolExecutor
from importlib import metadata
from pathlib import Path

import pytest

from pinfold.host.linux.seccomp import call_number
from pinfold.model.units import GIB, KIB, MIB
from tests.support import leftovers
from tests.support.api import tar_of
from tests.support.server import eventually

containers = pytest.mark.container_only("a microVM's kernel tells its own size")

PROCESSORS = {
    "nproc": "nproc",
    "getconf": "getconf _NPROCESSORS_ONLN",
    "cpuinfo": "grep -c ^processor /proc/cpuinfo",
    "cores": "sort -u /sys/devices/system/cpu/cpu[0-9]*/topology/core_cpus_list | wc -l",
    "lscpu": "lscpu | awk '/^CPU.s.:/ { print $2 }'",
    "top": "top -1bn1 -w512 | grep -o '%Cpu' | wc -l",
    "os.cpu_count": "python3 -c 'import os; print(os.cpu_count())'",
    "os.cpus": "node -p 'os.cpus().length'",
    "availableParallelism": "node -p 'os.availableParallelism()'",
}
MEMORY = {
    "free": "free -b | awk '/Mem:/ { print $2 }'",
    "getconf": "echo $(($(getconf _PHYS_PAGES) * $(getconf PAGESIZE)))",
    "getconf as root": "echo $(($(sudo getconf _PHYS_PAGES) * $(getconf PAGESIZE)))",
    "os.totalmem": "node -p 'os.totalmem()'",
}
SMALL = {"vcpus": 1, "memory": 2048}
ONLINE = "cat /sys/devices/system/cpu/online"
# Cut by position, as the next column runs into this one if the caches grow while `free` runs.
BUSYBOX_SIZE = "grep -c ^processor /proc/cpuinfo; free -m | grep Mem: | cut -c 5-19"


def answers(box, questions):
    said = box.sh("\n".join(questions.values())).split()
    return dict(zip(questions, map(int, said), strict=True))


def python(box, program):
    ran = box.run("python", "-c", program)
    assert ran.code == 0, ran
    return ast.literal_eval(ran.stdout)


def installed_here(*names):
    """The files of packages that these tests have, which are pure Python."""
    files = (file for name in names for file in metadata.files(name))
    return {
        str(file): file.read_binary()
        for file in files
        if file.suffix != ".pyc" and ".." not in file.parts
    }


@pytest.fixture(scope="module")
def small(server):
    """A sandbox with one processor, which is not the host's first if that can be avoided."""
    boxes = []
    for _ in range(4 if server.engine == "container" else 1):
        boxes.append(server.api.create(image="default", resources=SMALL, timeout=3_600_000))
        if boxes[-1].sh(ONLINE) != "0\n":
            break
    yield boxes[-1]
    for box in boxes:
        box.delete(deleteOrphanSnapshots=True)


def test_programs_count_its_processors(small, create):
    assert answers(small, PROCESSORS) == dict.fromkeys(PROCESSORS, 1)
    two = create(image="default", resources={"vcpus": 2})
    count = min(2, len(os.sched_getaffinity(0)))
    assert answers(two, PROCESSORS) == dict.fromkeys(PROCESSORS, count)


def test_programs_find_its_memory(server, small):
    (size,) = set(answers(small, MEMORY).values())
    # A microVM's kernel keeps a part for itself.
    assert size == (2 * GIB if server.engine == "container" else pytest.approx(2 * GIB, rel=0.1))


def test_pytest_starts_one_worker(small):
    packages = "pytest", "pytest-xdist", "execnet", "pluggy", "iniconfig", "packaging", "pygments"
    test = b"def test(worker_id): assert worker_id == 'gw0'"
    small.upload(tar_of(installed_here(*packages) | {"test_it.py": test}, compress=False))
    assert "1 worker [1 item]" in small.sh("python3 -m pytest -n auto test_it.py")


@containers
def test_processors_have_the_numbers_that_the_kernel_gives_them(small):
    """Programs look these numbers up in /proc and /sys, and in arrays as long as the last count."""
    program = """if True:
        import ctypes, os
        os.chdir("/sys/devices/system/cpu")
        listed = [each for each in os.scandir() if each.name.removeprefix("cpu").isdigit()]
        (core,) = [each.name for each in listed if os.path.exists(f"{each.name}/topology")]
        print([
            ctypes.CDLL(None).sched_getcpu(),
            *os.sched_getaffinity(0),
            int(open("online").read()),
            int(open(f"{core}/topology/core_id").read()),
            int(open("/proc/cpuinfo").readline().split(":")[1]),
            int(open("/proc/stat").readlines()[1].split()[0].removeprefix("cpu")),
            sum(each.is_dir(follow_symlinks=False) for each in listed),
            os.sysconf("SC_NPROCESSORS_CONF"),
        ])
    """
    *numbers, directories, configured = python(small, program)
    assert len(set(numbers)) == 1
    assert min(directories, configured) >= os.cpu_count() > numbers[0]


@containers
def test_used_memory_follows_a_program_but_not_the_cache_of_its_files(small):
    # Each reading comes through a descriptor that stays open, as top's does.
    program = """if True:
        import os, time
        meminfo = os.open("/proc/meminfo", os.O_RDONLY)
        def mib(name):
            return int(os.pread(meminfo, 4096, 0).split(name)[1].split()[0]) >> 10
        def until(holds):
            deadline = time.monotonic() + 30
            while not holds():
                assert time.monotonic() < deadline, os.pread(meminfo, 4096, 0).decode()
                time.sleep(0.01)

        available, cached = mib(b"MemAvailable:"), mib(b"Cached:")
        held = b"x" * (200 << 20)
        until(lambda: 180 < available - mib(b"MemAvailable:") < 240)
        until(lambda: 200 <= mib(b"AnonPages:") <= mib(b"MemTotal:") - mib(b"MemAvailable:"))
        assert os.sysconf("SC_AVPHYS_PAGES") * os.sysconf("SC_PAGESIZE") >> 20 < 2048 - 200
        with open("large", "wb") as file:
            file.write(held[: 100 << 20])
        del held
        until(lambda: mib(b"Cached:") - cached > 90 and available - mib(b"MemAvailable:") < 40)
        os.remove("large")
        print(True)
    """
    assert python(small, program)


@containers
def test_a_command_sees_at_once_what_the_last_one_left(create):
    box = create(resources={"memory": 256})
    free = "awk '/MemFree:/ { print $2 }' /proc/meminfo"
    before = int(box.sh(free))
    box.sh("dd if=/dev/zero of=/dev/shm/x bs=1M count=64")
    assert (before - int(box.sh(free))) * KIB == pytest.approx(64 * MIB, abs=8 * MIB)


@containers
def test_processor_times_are_its_own_and_never_run_backwards(small):
    program = """if True:
        import time
        def times():
            return [int(each) for each in open("/proc/stat").readline().split()[1:5]]
        seen = [times()]
        def watch(until):
            while not until():
                seen.append(times())
                time.sleep(0.02)
        began = time.process_time()
        while time.process_time() < began + 0.5:
            pass
        watch(lambda: seen[-1][0] + seen[-1][2] >= seen[0][0] + seen[0][2] + 30)
        busy = len(seen) - 1
        watch(lambda: seen[-1][3] >= seen[busy][3] + 20)
        print(seen)
    """
    seen = python(small, program)
    assert all(list(column) == sorted(column) for column in zip(*seen, strict=True))
    spent = sum(seen[-1][:3]) - sum(seen[0][:3])
    assert 30 <= spent < 150


@containers
def test_context_switches_and_interrupts_are_counted(small):
    def counted():
        return [
            int(each) for each in small.sh("awk '/^(intr|ctxt)/ { print $2 }' /proc/stat").split()
        ]

    interrupts, switches = counted()
    small.sh("for _ in $(seq 50); do sleep 0.002; done")
    later_interrupts, later_switches = counted()
    assert later_interrupts > interrupts
    assert later_switches >= switches + 50


@containers
def test_the_load_is_its_own(create):
    box = create(resources={"vcpus": 1})
    assert box.sh("cat /proc/loadavg").startswith("0.00 0.00 0.00 ")
    box.start("sh", "-c", "for i in 1 2 3; do yes > /dev/null & done; wait")
    eventually(lambda: float(box.sh("cat /proc/loadavg").split()[0]) > 0.2)


@containers
@pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="the machine has one processor")
def test_two_busy_sandboxes_do_not_stay_on_one_processor(start_server):
    server = start_server()
    boxes = [server.api.create(resources=SMALL) for _ in range(len(os.sched_getaffinity(0)) + 1)]
    pair = boxes[0], boxes[-1]
    assert pair[0].sh(ONLINE) == pair[1].sh(ONLINE)
    for box in pair:
        box.start("sh", "-c", "yes > /dev/null & wait")

    def processors(box):
        """What its files say, and the affinities of its guest, that command and a new one."""
        masks = "awk '/Cpus_allowed_list/ { print $2 }' /proc/1/status /proc/$(pidof yes)/status"
        script = f"{ONLINE}; {masks} /proc/self/status"
        return set(box.run("sh", "-c", script, sudo=True).stdout.split())

    def are_apart():
        one, other = map(processors, pair)
        return len(one) == len(other) == 1 and one != other

    eventually(are_apart, within=120)


@containers
def test_it_is_no_larger_than_the_machine(start_server):
    machine = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGESIZE") // MIB
    cpus = len(os.sched_getaffinity(0))
    server = start_server(f'[limits]\nvcpus = {cpus + 1}\nmemory = "{2 * machine}M"')
    box = server.api.create(resources={"vcpus": cpus + 1, "memory": 2 * machine})
    count, memory = map(int, box.sh(BUSYBOX_SIZE).split())
    assert (count, memory) == (cpus, pytest.approx(machine, abs=1))


@containers
def test_a_resume_and_a_fork_have_their_new_size(create):
    box = create(resources={"vcpus": 2, "memory": 512}, persistent=True)
    box.stop()
    box.api.patch(box.path, {"resources": {"vcpus": 1, "memory": 256}})
    assert box.resume().sh(BUSYBOX_SIZE).split() == ["1", "256"]
    fork = box.fork(resources={"vcpus": 1, "memory": 128})
    try:
        assert fork.sh(BUSYBOX_SIZE).split() == ["1", "128"]
    finally:
        fork.delete(deleteOrphanSnapshots=True)


@containers
def test_the_figures_stay_live_while_the_server_is_dead_and_after_it_is_back(start_server):
    server = start_server()
    box = server.api.create(resources={"vcpus": 1, "memory": 256})
    (guest,) = leftovers.processes(server)
    box.sh("touch /dev/shm/go")
    script = f"""
        until [ -s /dev/shm/go ]; do sleep 0.05; done
        dd if=/dev/zero of=/dev/shm/x bs=1M count=64 2>&-
        until [ $(awk '/Shmem:/ {{ print $2 }}' /proc/meminfo) -ge 60000 ]; do sleep 0.05; done
        {BUSYBOX_SIZE}; touch /dev/shm/done
    """
    command = box.start("sh", "-c", script)
    shared = Path(f"/proc/{guest}/root/dev/shm")
    server.kill()
    with open(shared / "go", "r+") as signal:
        signal.write("go")
    eventually((shared / "done").exists)
    server.start()
    box.api = server.api
    assert box.finish(command).stdout.split() == ["1", "256"]
    assert box.sh(BUSYBOX_SIZE).split() == ["1", "256"]


@containers
def test_root_can_neither_change_the_figures_nor_end_what_keeps_them(create):
    box = create(resources={"vcpus": 1, "memory": 256})
    script = """
        cd /sys/devices/system/cpu
        for path in /proc/meminfo /proc/stat online .sandbox/new .machine/meminfo new; do
            (echo 9 > $path) 2>&- && echo $path
        done
        kill -STOP 1; kill -KILL -1; :
    """
    assert box.run("sh", "-c", script, sudo=True).stdout == ""
    assert box.sh(BUSYBOX_SIZE).split() == ["1", "256"]


@containers
def test_sysinfo_refuses_a_bad_address_and_answers_threads_and_hidden_processes(small):
    program = """if True:
        import ctypes, os
        from concurrent.futures import ThreadPoolExecutor
        libc = ctypes.CDLL(None, use_errno=True)
        refused = [libc.sysinfo(ctypes.c_void_p(8)), os.strerror(ctypes.get_errno())]
        sizes = set(ThreadPoolExecutor(8).map(os.sysconf, ["SC_PHYS_PAGES"] * 200))
        libc.prctl(4, 0)  # PR_SET_DUMPABLE
        print([refused, *sizes, os.sysconf("SC_PHYS_PAGES") > 0])
    """
    assert python(small, program) == [[-1, "Bad address"], 2 * GIB // os.sysconf("SC_PAGESIZE"), 1]


@containers
def test_a_sandbox_that_asks_without_pause_can_be_snapshotted_and_stopped(create):
    box = create(image="default", resources={"vcpus": 2}, persistent=True)
    # The guest spends nearly all its time in answers, waiting for the lock that mprotect holds.
    program = """if True:
        import ctypes, mmap, os, threading
        # A thread that is woken does not take the processor from the guest.
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
        libc, size = ctypes.CDLL(None), 256 << 20
        libc.prctl(41, 1, 0, 0, 0)  # PR_SET_THP_DISABLE
        held = mmap.mmap(-1, size, mmap.MAP_PRIVATE | mmap.MAP_POPULATE)
        start = ctypes.byref(ctypes.c_char.from_buffer(held))
        def ask():
            info = ctypes.create_string_buffer(256)
            while True:
                libc.sysinfo(info)
        def protect():
            while True:
                libc.mprotect(start, size, mmap.PROT_READ)
                libc.mprotect(start, size, mmap.PROT_READ | mmap.PROT_WRITE)
        for work in [ask] * 16 + [protect] * 4:
            threading.Thread(target=work).start()
        open("/dev/shm/asking", "w")
    """
    command = box.start("python", "-c", program)
    eventually(lambda: "asking" in box.sh("ls /dev/shm"))
    for _ in range(8):
        box.snapshot(stop=False)
    assert box.api.get(command)["command"]["exitCode"] is None
    box.stop()


@containers
def test_a_server_that_is_under_a_seccomp_listener_still_starts_sandboxes(start_server):
    """As in LXD. No second listener can be made there, so the kernel answers sysinfo."""
    server = start_server()
    server.stop()

    def start_under_a_listener():
        allow_all = ctypes.create_string_buffer(struct.pack("HBBI", 6, 0, 0, 0x7FFF0000))
        program = struct.pack("HP", 1, ctypes.addressof(allow_all))
        seccomp = call_number("seccomp")
        set_filter, new_listener = 1, 8
        listener = ctypes.CDLL(None).syscall(seccomp, set_filter, new_listener, program)
        server.cli("server", "start")
        return listener

    # The filter ends with this thread and the server.
    with ThreadPoolExecutor(1) as thread, open(thread.submit(start_under_a_listener).result()):
        box = server.connect().api.create(resources={"vcpus": 1, "memory": 256})
        assert box.sh("awk '/MemTotal:/ { print $2 }' /proc/meminfo") == f"{256 * KIB}\n"
        assert int(box.sh(BUSYBOX_SIZE).split()[1]) > 256
        assert "not permitted" in box.run("unshare", "-U", "true").stderr


@pytest.mark.slow
@pytest.mark.timeout(1800)
@containers
def test_runtimes_and_allocators_fit_it(start_server):
    """Installing them is the only traffic, to the package registries."""
    server = start_server("[network]", image=False)
    server.cli("setup")
    api, policy = server.connect().api, {"presets": ["apt", "pypi"]}
    # The first takes the host's first processor.
    _, small = (
        api.create(image="default", resources=SMALL, timeout=1_800_000, networkPolicy=policy)
        for _ in range(2)
    )
    packages = "default-jdk-headless golang-go rustc libjemalloc2 libtcmalloc-minimal4 hwloc-nox"
    small.sh(f"sudo apt-get update; sudo apt-get install -y --no-install-recommends {packages}")
    small.sh("pip install numpy psutil threadpoolctl")
    sources = {
        "Size.java": b"""class Size { public static void main(String[] none) {
            System.out.println(Runtime.getRuntime().availableProcessors());
            System.err.println(Runtime.getRuntime().maxMemory()); } }""",
        "size.go": b'package main; import ("fmt"; "runtime")\n'
        b"func main() { fmt.Println(runtime.NumCPU()) }",
        "size.rs": b'fn main() { println!("{}", std::thread::available_parallelism().unwrap()) }',
    }
    small.upload(tar_of(sources))
    count = "python3 -c 'import os; print(os.cpu_count())'"
    questions = {
        "java": "java Size.java",
        "go": "go run size.go",
        "rust": "rustc size.rs && ./size",
        "hwloc": "hwloc-calc --number-of core all",
        "psutil": "python3 -c 'import psutil; print(psutil.cpu_count(logical=False))'",
        "OpenBLAS": "python3 -c 'import numpy, threadpoolctl as t; "
        'print(t.threadpool_info()[0]["num_threads"])\'',
        "jemalloc": f"MALLOC_CONF=percpu_arena:percpu LD_PRELOAD=libjemalloc.so.2 {count}",
        "tcmalloc": f"LD_PRELOAD=libtcmalloc_minimal.so.4 {count}",
    }
    assert answers(small, questions) == dict.fromkeys(questions, 1)
    assert int(small.run("java", "Size.java").stderr) == pytest.approx(2 * GIB / 4, rel=0.05)
    assert python(small, "import psutil; print(psutil.virtual_memory().total)") == 2 * GIB
