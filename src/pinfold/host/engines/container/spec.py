"""A container's spec is the list of steps that start it, in the order in which they are taken.

The first process has all of its limits, and none of the powers of this set-up, before the guest's
first instruction.
"""

import errno
import functools
import os
import resource
import secrets
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

from pinfold.host.cgroups.limits import limit_settings
from pinfold.host.cgroups.placement import V2
from pinfold.host.cgroups.tree import SessionCgroup
from pinfold.host.engines.container import size, staging
from pinfold.host.ids import IdRange
from pinfold.host.linux.files import read_small
from pinfold.host.linux.syscalls import MS_NODEV, MS_NOEXEC, MS_NOSUID, MS_RDONLY
from pinfold.model.machine.execution import Resources
from pinfold.model.units import MIB

Step = tuple[str, ...]
"""A step is a verb of launcher/main.c with its arguments."""

UNBOUND_HOSTNAME = "(unbound)"
FIRST_TO_BE_KILLED: Step = ("write", "/proc/self/oom_score_adj", "500")
"""A host that runs out of memory kills sandboxes first."""
# The guest lies on the /dev tmpfs, so that it leaves no mount point in the session's saved files.
GUEST_PATH = "dev/pinfold-guest"

# Package managers, sudo and servers need these. All hold only within the user namespace.
_CAPABILITIES = {
    "CHOWN": 0,
    "DAC_OVERRIDE": 1,
    "FOWNER": 3,
    "FSETID": 4,
    "KILL": 5,
    "SETGID": 6,
    "SETUID": 7,
    "SETPCAP": 8,
    "NET_BIND_SERVICE": 10,
    "SYS_CHROOT": 18,
    "AUDIT_WRITE": 29,
    "SETFCAP": 31,
}
_CAP_WAKE_ALARM = 35
"""It grants nothing in a user namespace. guest/park.h says why a pausable guest has it."""
DEVICES = {
    "null": "1:3",
    "zero": "1:5",
    "full": "1:7",
    "random": "1:8",
    "urandom": "1:9",
    "tty": "5:0",
}
_TERMINAL_DEVICES = ("5:2", "136:*")
_DEVICE_LINKS = {
    "fd": "/proc/self/fd",
    "stdin": "/proc/self/fd/0",
    "stdout": "/proc/self/fd/1",
    "stderr": "/proc/self/fd/2",
    "ptmx": "pts/ptmx",
}
MASKED = """
    proc/acpi proc/asound proc/cmdline proc/interrupts proc/kallsyms proc/kcore proc/keys
    proc/key-users proc/latency_stats proc/sched_debug proc/scsi proc/timer_list sys/firmware
    sys/devices/virtual/block sys/devices/virtual/dmi sys/devices/virtual/powercap sys/fs/btrfs
"""
_READ_ONLY = "proc/bus proc/fs proc/irq proc/sys proc/sysrq-trigger"
_INERT = MS_NOSUID | MS_NODEV | MS_NOEXEC
_GUEST_CONTROLLERS = ("pids", "memory", "cpu")
"""The cgroups that the guest is given on v1, in the order of guest/cgroupfs.h."""
_HIDDEN_CONTROLLERS = ("devices", "freezer")


def container_spec(
    *,
    cgroup: SessionCgroup,
    socket: Path,
    ids: IdRange,
    resources: Resources,
    kvm: Path | None,
    pausable: bool,
) -> Iterator[Step]:
    """List the steps that start the guest on an empty root. `kvm` becomes its /dev/kvm."""
    yield die_with_this_process()
    yield FIRST_TO_BE_KILLED
    yield "chdir", str(socket.parent)
    yield "pass_listener", socket.name
    yield from make_cgroup(cgroup, ids, kvm)
    # On v1, a thread that moves itself skips the kernel-wide lock that any other move waits for.
    for directory in () if cgroup.is_v2 else hierarchies(cgroup):
        yield "write", f"{directory}/tasks", "0"
    yield from (("pass_tree", each) for each in guest_cgroups(cgroup))
    whole = cgroup.path(V2) if cgroup.is_v2 else ""
    yield "make_user_namespace", whole, ids.id_map
    yield from limit_cgroup(cgroup, resources)

    yield "start_first_process", whole and f"{whole}/guest"
    yield from _filesystems()
    yield mount("tmpfs", "dev/shm", MS_NOSUID | MS_NODEV, _shm_options(resources))
    if kvm:
        yield "bind_file", str(kvm), "dev/kvm"
    yield from _view_of_cgroup(cgroup)
    yield from _view_of_size()
    yield _random_pids()
    yield from _confinement(ids, pausable)
    yield "run_guest", f"/{GUEST_PATH}", str(len(guest_cgroups(cgroup)))


def die_with_this_process() -> Step:
    """The next server could not know of a container that appeared after it had looked."""
    return "die_with", str(os.getpid())


def make_cgroup(cgroup: SessionCgroup, ids: IdRange, kvm: Path | None = None) -> Iterator[Step]:
    devices = [*DEVICES.values(), *_TERMINAL_DEVICES, *([_number_of(kvm)] if kvm else [])]
    yield from (_cgroup_v2 if cgroup.is_v2 else _cgroup_v1)(cgroup, ids, devices)
    # The guest may add cgroups here. The files that hold the limits stay the host's.
    yield from (("chown", each, str(ids.base)) for each in guest_cgroups(cgroup))


def limit_cgroup(cgroup: SessionCgroup, resources: Resources) -> Iterator[Step]:
    for parent in ("", "work/") if cgroup.is_v2 else ():
        yield "write", cgroup.path(V2, f"{parent}cgroup.subtree_control"), "+cpu +memory +pids"
    for each in limit_settings(resources, v2=cgroup.is_v2):
        step = "write", cgroup.path(each.controller, each.file), each.value
        yield tolerating(each.tolerated_error, step)


def guest_cgroups(cgroup: SessionCgroup) -> list[str]:
    """List the directories that the guest is given, in its order."""
    return [cgroup.path(each, "work") for each in ((V2,) if cgroup.is_v2 else _GUEST_CONTROLLERS)]


def network_settings(ids: IdRange) -> Iterator[Step]:
    """List the steps that set up a network namespace. They see /proc in the working directory."""
    yield ("raise_loopback",)
    yield "write", "proc/sys/net/ipv4/ip_unprivileged_port_start", "0"
    yield "write", "proc/sys/net/ipv4/ping_group_range", f"0 {ids.low_size - 1}"


def user_settings() -> Iterator[Step]:
    """List the steps that limit a user namespace. They see /proc in the working directory."""
    # Like seccomp, this forbids a new user namespace, which would give root its powers back.
    yield "write", "proc/sys/user/max_user_namespaces", "0"
    # These come out of one allowance that the host's root and all sandboxes share.
    yield "write", "proc/sys/user/max_inotify_instances", "32"
    yield "write", "proc/sys/user/max_inotify_watches", "65536"


def capability_bits() -> int:
    return sum(1 << number for number in _CAPABILITIES.values())


def covered_paths() -> list[str]:
    """List the paths that a launch masks or makes read-only, where the kernel has them."""
    return [*MASKED.split(), *_READ_ONLY.split()]


def last_pid(number: int) -> Step:
    return tolerating(errno.ENOENT, ("write", "proc/sys/kernel/ns_last_pid", str(number)))


def shm_bytes(resources: Resources) -> int:
    """Return the size of /dev/shm. Its files count as memory, but no kill would free them."""
    return resources.memory_mib * MIB // 2


def _cgroup_v1(cgroup: SessionCgroup, ids: IdRange, devices: list[str]) -> Iterator[Step]:
    """Make the cgroup in each hierarchy."""
    yield from (("mkdir", directory) for directory in hierarchies(cgroup))
    # The kernel refuses this once the cgroup has a child.
    yield "write", cgroup.path("devices", "devices.deny"), "a"
    for device in devices:
        yield "write", cgroup.path("devices", "devices.allow"), f"c {device} rw"
    # Enable the OOM killer, or the session would block for ever at its own limit.
    yield "write", cgroup.path("memory", "memory.oom_control"), "0"
    for work in dict.fromkeys(cgroup.path(each, "work") for each in _GUEST_CONTROLLERS):
        yield "mkdir", work
    for controller in ("memory", "cpu"):
        yield "chown", cgroup.path(controller, "work/tasks"), str(ids.base)


def _cgroup_v2(cgroup: SessionCgroup, ids: IdRange, devices: list[str]) -> Iterator[Step]:
    """Make the cgroup, with a leaf for the guest: one with a process cannot limit its children."""
    yield from (("mkdir", cgroup.path(V2, child)) for child in ("", "guest", "work"))
    # To fork into `work`, the guest needs this right where its cgroup and that one meet.
    yield "chown", cgroup.path(V2, "cgroup.procs"), str(ids.base)
    yield "allow_only_devices", cgroup.path(V2), " ".join(devices)


@functools.cache
def _filesystems() -> list[Step]:
    root, guest = str(staging.EMPTY_ROOT), str(staging.STAGED_GUEST)
    terminals = "newinstance,ptmxmode=0666,mode=0620,gid=5,max=256"
    return [
        ("bind", root, root),
        ("chdir", root),
        # Only members of group 0, which the administrator joins, see other users' processes.
        mount("proc", "proc", _INERT, "hidepid=2,gid=0"),
        mount("sysfs", "sys", _INERT | MS_RDONLY),
        mount("tmpfs", "dev", MS_NOSUID, "mode=755,size=32m,nr_inodes=2048"),
        *(("mkdir", f"dev/{name}") for name in ("pts", "shm", "mqueue")),
        # PTYs come out of one allowance for the whole machine.
        mount("devpts", "dev/pts", MS_NOSUID | MS_NOEXEC, terminals),
        mount("mqueue", "dev/mqueue", _INERT),
        *(("bind_file", f"/dev/{name}", f"dev/{name}") for name in DEVICES),
        *(("symlink", target, f"dev/{name}") for name, target in _DEVICE_LINKS.items()),
        ("bind_file", guest, GUEST_PATH),
        ("make_read_only", GUEST_PATH),
    ]


def _view_of_cgroup(cgroup: SessionCgroup) -> Iterator[Step]:
    """Mount the cgroup read-only, since runtimes size their heaps and thread pools by it."""
    top = "sys/fs/cgroup"
    if cgroup.is_v2:
        yield mount("cgroup2", top, _INERT | MS_RDONLY)
        return
    yield mount("tmpfs", top, _INERT, "mode=755,size=4k")
    for controllers in hierarchies(cgroup).values():
        if any(each not in _HIDDEN_CONTROLLERS for each in controllers):
            name = ",".join(controllers)
            yield "mkdir", f"{top}/{name}"
            yield mount("cgroup", f"{top}/{name}", _INERT | MS_RDONLY, name)
            yield from (("symlink", name, f"{top}/{c}") for c in controllers if c != name)
    yield "make_read_only", top


@functools.cache
def _view_of_size() -> list[Step]:
    """Cover the files that tell the host's processors and memory with the guest's reports."""
    staged = str(staging.STAGED_PROCESSORS)
    reports = f"{staged}/{size.REPORTS}"
    return [
        mount("tmpfs", reports, _INERT, "mode=755,size=4m,nr_inodes=2048"),
        *(("mkfile", f"{reports}/{name}") for name in size.REPORTS_IN_PROC),
        # Only the guest's copy of the mount stays writable.
        ("pass_tree", reports),
        ("make_read_only", reports),
        *(("bind", f"{reports}/{name}", f"proc/{name}") for name in size.REPORTS_IN_PROC),
        ("bind", size.PROCESSORS, f"{staged}/{size.KERNEL}"),
        ("bind_tree", staged, size.PROCESSORS),
        ("make_read_only", size.PROCESSORS),
    ]


def _random_pids() -> Step:
    """Start the pids at a random number, so that a stale pid file names none of the processes.

    A crash or a live fork leaves such files, and PostgreSQL would take a namesake for its own.
    The limit is read each time, since it can be lowered, and the kernel refuses a pid above it.
    """
    return last_pid(1 + secrets.randbelow(int(read_small("/proc/sys/kernel/pid_max")) // 2))


@functools.cache
def _confinement(ids: IdRange, pausable: bool) -> list[Step]:
    read_only = [
        tolerating(errno.ENOENT, step)
        for path in _READ_ONLY.split()
        for step in (("bind", path, path), ("make_read_only", path))
    ]
    for_pausing: list[Step] = [
        ("load_referrals", str(staging.REFERRAL_FILTER)),
        ("load_filter", str(staging.PAUSABLE_FILTER)),
        ("keep_for_guest", str(_CAP_WAKE_ALARM)),
    ]
    return [
        ("sethostname", UNBOUND_HOSTNAME),
        *network_settings(ids),
        *user_settings(),
        *read_only,
        *(("mask", path, str(staging.BLANK)) for path in MASKED.split()),
        *(for_pausing if pausable else [("load_filter", str(staging.FILTER))]),
        ("pivot_root",),
        _rlimit(resource.RLIMIT_NOFILE, 65536, 524288),
        _rlimit(resource.RLIMIT_SIGPENDING, 8192, 8192),
        # Exactly 1 also keeps the kernel from piping a dump to the host's crash handler.
        _rlimit(resource.RLIMIT_CORE, 1, 1),
        ("keep_capabilities", str(capability_bits())),
    ]


def hierarchies(cgroup: SessionCgroup) -> dict[str, list[str]]:
    """Map each of a v1 cgroup's directories to its controllers, which may share one."""
    found = defaultdict(list)
    for controller in cgroup.controllers:
        found[cgroup.path(controller)].append(controller)
    return found


def tolerating(error: int, step: Step) -> Step:
    return ("tolerate", str(error), *step) if error else step


def mount(kind: str, path: str, flags: int, options: str = "") -> Step:
    return "mount", kind, path, str(flags), options


def _shm_options(resources: Resources) -> str:
    return f"mode=1777,size={shm_bytes(resources)},nr_inodes=65536"


def _rlimit(which: int, soft: int, hard: int) -> Step:
    # Not even root inside may go above what the server itself has.
    ours = resource.getrlimit(which)[1]
    hard = hard if ours == resource.RLIM_INFINITY else min(hard, ours)
    return "setrlimit", str(which), str(min(soft, hard)), str(hard)


def _number_of(device: Path) -> str:
    number = device.stat().st_rdev
    return f"{os.major(number)}:{os.minor(number)}"
