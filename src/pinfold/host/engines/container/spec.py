"""This module builds runc's configuration for a container that is not yet bound."""

import os
import resource
from pathlib import Path
from typing import Any

from pinfold.host.engines.container.seccomp import seccomp_profile
from pinfold.host.ids import IdRange
from pinfold.host.linux.syscalls import kernel_version

# The guest lies on the /dev tmpfs, so that it leaves no mount point in the session's saved files.
_GUEST_PATH = "/dev/pinfold-guest"
MOUNT_POINTS = ("dev", "proc", "sys")

# Package managers, sudo and servers need these. All hold only within the user namespace.
_CAPABILITIES = """
    AUDIT_WRITE CHOWN DAC_OVERRIDE FOWNER FSETID KILL NET_BIND_SERVICE SETFCAP SETGID SETPCAP SETUID
    SYS_CHROOT
"""
BIND_CAPABILITIES = {"SYS_ADMIN": 21, "SYS_RESOURCE": 24}
"""The guest has these capabilities until it is bound, and nothing has them afterwards."""

BIND_SYSCTLS = {
    # Like seccomp, this forbids a new user namespace, which would give root its capabilities back.
    "/proc/sys/user/max_user_namespaces": "0",
    # These come out of one allowance that the host's root and all sandboxes share.
    "/proc/sys/user/max_inotify_instances": "32",
    "/proc/sys/user/max_inotify_watches": "65536",
}

_MASKED = """
    /proc/acpi /proc/asound /proc/cmdline /proc/interrupts /proc/kallsyms /proc/kcore /proc/keys
    /proc/key-users /proc/latency_stats /proc/sched_debug /proc/scsi /proc/timer_list /sys/firmware
    /sys/devices/virtual/block /sys/devices/virtual/dmi /sys/devices/virtual/powercap /sys/fs/btrfs
"""
# Part of /proc/sys stays writable for BIND_SYSCTLS, which only CAP_SYS_RESOURCE can write.
_READ_ONLY = """
    /proc/bus /proc/fs /proc/irq /proc/sys/fs /proc/sys/kernel /proc/sys/net /proc/sys/vm
    /proc/sysrq-trigger
"""
_NAMESPACES = ("user", "pid", "mount", "ipc", "uts", "cgroup", "network")


def container_spec(
    *,
    rootfs: Path,
    guest: Path,
    ids: IdRange,
    cgroup: str,
    cgroup_fds: int,
    cookie: int,
    kvm: Path | None,
) -> dict[str, Any]:
    capabilities = [f"CAP_{name}" for name in (*_CAPABILITIES.split(), *BIND_CAPABILITIES)]
    mapping = [{"containerID": 0, "hostID": ids.base, "size": ids.size}]
    return {
        "ociVersion": "1.0.2",
        "root": {"path": str(rootfs)},
        "hostname": "sandbox",
        "process": {
            "args": [_GUEST_PATH, "serve", str(cgroup_fds)],
            "cwd": "/",
            "user": {"uid": 0, "gid": 0},
            "capabilities": dict.fromkeys(("bounding", "effective", "permitted"), capabilities),
            "noNewPrivileges": False,  # sudo is setuid.
            "oomScoreAdj": 500,  # A host that runs out of memory kills sandboxes first.
            "rlimits": _rlimits(),
        },
        "mounts": _mounts(guest, kvm),
        "linux": {
            "namespaces": [{"type": kind} for kind in _NAMESPACES],
            "uidMappings": mapping,
            "gidMappings": mapping,
            "cgroupsPath": cgroup,
            # runc adds null, zero, full, random, urandom, tty and the PTYs.
            "resources": {
                "devices": [{"allow": False, "access": "rwm"}, *([_allow(kvm)] if kvm else [])]
            },
            "sysctl": {
                "net.ipv4.ip_unprivileged_port_start": "0",
                "net.ipv4.ping_group_range": f"0 {ids.size - 1}",
                # This frees a killed process's shared memory. Before 6.9 only host root may set it.
                **({"kernel.shm_rmid_forced": "1"} if kernel_version() >= (6, 9) else {}),
            },
            "maskedPaths": _MASKED.split(),
            "readonlyPaths": _READ_ONLY.split(),
            "seccomp": seccomp_profile(cookie),
        },
    }


def _rlimits() -> list[dict[str, Any]]:
    def limit(name: str, soft: int, hard: int) -> dict[str, Any]:
        # Not even root inside may go above what the server itself has.
        ours = resource.getrlimit(getattr(resource, name))[1]
        hard = hard if ours == resource.RLIM_INFINITY else min(hard, ours)
        return {"type": name, "soft": min(soft, hard), "hard": hard}

    return [
        limit("RLIMIT_NOFILE", 65536, 524288),
        limit("RLIMIT_SIGPENDING", 8192, 8192),
        # Exactly 1 also keeps the kernel from piping a dump to the host's crash handler.
        limit("RLIMIT_CORE", 1, 1),
    ]


def _allow(device: Path) -> dict[str, Any]:
    number = device.stat().st_rdev
    which = {"type": "c", "major": os.major(number), "minor": os.minor(number)}
    return {"allow": True, "access": "rw", **which}


def _mounts(guest: Path, kvm: Path | None) -> list[dict[str, Any]]:
    def mount(kind: str, destination: str, options: str, source: Path | None = None) -> Any:
        fields = {"type": kind, "source": str(source or kind), "destination": destination}
        return {**fields, "options": options.split(",")}

    return [
        # Only members of group 0, which the administrator joins, see other users' processes.
        mount("proc", "/proc", "nosuid,noexec,nodev,hidepid=2,gid=0"),
        mount("tmpfs", "/dev", "nosuid,mode=755,size=1m,nr_inodes=1024"),
        # PTYs, too, come out of one allowance for the whole machine.
        mount(
            "devpts", "/dev/pts", "nosuid,noexec,newinstance,ptmxmode=0666,mode=0620,gid=5,max=256"
        ),
        mount("tmpfs", "/dev/shm", "nosuid,nodev,mode=1777,size=1m,nr_inodes=65536"),
        mount("mqueue", "/dev/mqueue", "nosuid,noexec,nodev"),
        mount("sysfs", "/sys", "nosuid,noexec,nodev,ro"),
        # Runtimes size their heaps and thread pools by the limits that they find here.
        mount("cgroup", "/sys/fs/cgroup", "nosuid,noexec,nodev,ro"),
        mount("bind", _GUEST_PATH, "bind,ro,nosuid,nodev", guest),
        *([mount("bind", "/dev/kvm", "bind,nosuid", kvm)] if kvm else []),
    ]
