"""Where this server's cgroups go: below its own, so that whatever limits it also limits them."""

import os
import subprocess
import time
from pathlib import Path

from pinfold.model.errors import UnavailableError

CONTROLLERS = ("cpu", "memory", "pids")
V2 = ""
"""The key of the v2 hierarchy, which /proc/self/cgroup gives no name."""
MOUNT = Path("/sys/fs/cgroup")
_SCOPE_STOP_TIMEOUT_S = 10


def is_v2() -> bool:
    return (MOUNT / "cgroup.controllers").exists()


def own_cgroups() -> dict[str, Path]:
    """This process's directory in each mounted hierarchy, by controller."""
    mounts = {}
    for line in Path("/proc/self/mountinfo").read_text().splitlines():
        (*_, root, target), (kind, _, options) = line.split()[:5], line.split(" ")[-3:]
        if kind in ("cgroup", "cgroup2") and Path(target).is_relative_to(MOUNT):
            for name in [V2] if kind == "cgroup2" else options.split(","):
                mounts[name] = root, target
    found = {}
    for line in Path("/proc/self/cgroup").read_text().splitlines():
        _, names, path = line.split(":", 2)
        for name in names.split(","):
            if name in mounts:
                root, target = mounts[name]
                found[name] = Path(target, os.path.relpath(path, root))
    return found


def missing_controllers() -> list[str]:
    if is_v2():
        available = (MOUNT / "cgroup.controllers").read_text().split()
        return [name for name in CONTROLLERS if name not in available]
    own = own_cgroups()
    return [name for name in (*CONTROLLERS, "cpuacct", "freezer") if name not in own]


def enable_controllers(directory: Path) -> None:
    (directory / "cgroup.subtree_control").write_text(" ".join(f"+{c}" for c in CONTROLLERS))


def claim_v2_parent(name: str, chosen: Path | None) -> Path:
    """A cgroup that can have limited children. In v2, that is one with no process in it."""
    parent = chosen or _vacate_own_cgroup(name)
    try:
        enable_controllers(parent)
    except OSError as error:
        raise UnavailableError(
            f"The controllers {', '.join(CONTROLLERS)} cannot be enabled in {parent}: "
            f"{error.strerror}. It must be a delegated cgroup with no process in it."
        ) from None
    return parent


def _vacate_own_cgroup(name: str) -> Path:
    own = own_cgroups()[V2]
    if _is_root(own):
        return own
    alone = (own / "cgroup.procs").read_text().split() == [str(os.getpid())]
    # In a unit that it has not delegated, systemd takes controllers back when it reloads, and stops
    # the whole unit when one command runs out of memory.
    if _systemd_runs() and not (alone and _is_delegated(own)):
        if alone and own.suffix == ".service":
            # A scope would take the sandboxes out of the limits that the service was given.
            raise UnavailableError(
                f"The server cannot limit sandboxes in {own.name}. Add Delegate=yes to that unit."
            )
        own = _enter_systemd_scope(f"{name}-{os.getpid()}.scope")
    elif not alone:
        raise UnavailableError(
            f"The server shares the cgroup {own} with other processes, so it cannot limit "
            "sandboxes below it. Start it alone in a cgroup, or make an empty one and set "
            "engine.cgroup_parent in config.toml."
        )
    (own / "server").mkdir(exist_ok=True)
    (own / "server" / "cgroup.procs").write_text("0")
    return own


def _enter_systemd_scope(unit: str) -> Path:
    """The scope lasts while the server or any sandbox runs, whoever logs out."""
    call = ["busctl", "call", "org.freedesktop.systemd1", "/org/freedesktop/systemd1"]
    call += ["org.freedesktop.systemd1.Manager", "StartTransientUnit", "ssa(sv)a(sa(sv))"]
    call += [unit, "fail", "5", "PIDs", "au", "1", str(os.getpid()), "Delegate", "b", "true"]
    # Guests ignore SIGTERM, so each shutdown of the machine waits this long for them.
    call += ["TimeoutStopUSec", "t", str(_SCOPE_STOP_TIMEOUT_S * 1_000_000)]
    call += ["TasksMax", "t", str(2**64 - 1), "CollectMode", "s", "inactive-or-failed", "0"]
    result = subprocess.run(call, capture_output=True, text=True, check=False)
    for _ in range(0 if result.returncode else 1000):
        if (own := own_cgroups()[V2]).name == unit:
            return own
        time.sleep(0.01)
    raise UnavailableError(
        f"systemd did not give the server a cgroup ({result.stderr.strip() or 'timed out'}). "
        "Run it as `systemd-run --scope -p Delegate=yes pinfold serve`."
    )


def _is_delegated(directory: Path) -> bool:
    """systemd marks a delegated unit's cgroup. With DelegateSubgroup, processes are one below."""
    marks = {"trusted.delegate", "user.delegate"}
    return any(marks.intersection(os.listxattr(each)) for each in (directory, directory.parent))


def _is_root(directory: Path) -> bool:
    return not (directory / "cgroup.type").exists()


def _systemd_runs() -> bool:
    return Path("/run/systemd/system").is_dir()
