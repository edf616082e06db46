"""The server's cgroups go below its own, so that whatever limits it also limits them."""

import os
import time
from collections.abc import Mapping
from pathlib import Path

from pinfold.host.cgroups import systemd
from pinfold.model.errors import UnavailableError

CONTROLLERS = ("cpu", "memory", "pids")
_V1_CONTROLLERS = (*CONTROLLERS, "cpuacct", "devices", "freezer")
V2 = ""
"""The key of the v2 hierarchy, which /proc/self/cgroup gives no name."""
MOUNT = Path("/sys/fs/cgroup")


def is_v2() -> bool:
    return (MOUNT / "cgroup.controllers").exists()


def own_cgroups(pid: int | None = None) -> dict[str, Path]:
    """Return a process's cgroup directory in each mounted hierarchy, by controller."""
    mounts = {}
    for line in Path("/proc/self/mountinfo").read_text().splitlines():
        (*_, root, target), (kind, _, options) = line.split()[:5], line.split(" ")[-3:]
        if kind in ("cgroup", "cgroup2") and Path(target).is_relative_to(MOUNT):
            for name in [V2] if kind == "cgroup2" else options.split(","):
                mounts[name] = root, target
    found = {}
    for line in Path(f"/proc/{pid or 'self'}/cgroup").read_text().splitlines():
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
    return [name for name in _V1_CONTROLLERS if name not in own]


def for_sessions(cgroups: Mapping[str, Path]) -> dict[str, Path]:
    """Keep the hierarchies in which each session has a cgroup, with all of their controllers.

    No limit needs cpuset, but on v1 Java ignores the other limits unless it finds that one too.
    """
    if cgroups.keys() == {V2}:
        return dict(cgroups)
    needed = {cgroups[name] for name in (*_V1_CONTROLLERS, "cpuset") if name in cgroups}
    return {name: path for name, path in cgroups.items() if path in needed}


def hand_down_cpuset(directory: Path) -> None:
    """Give a v1 cpuset and its future children its parent's processors. A new one has none."""
    for file in ("cpuset.cpus", "cpuset.mems"):
        (directory / file).write_text((directory.parent / file).read_text())
    (directory / "cgroup.clone_children").write_text("1")


def enable_controllers(directory: Path) -> None:
    (directory / "cgroup.subtree_control").write_text(" ".join(f"+{c}" for c in CONTROLLERS))


def claim_v2_parent(name: str, chosen: Path | None) -> Path:
    """Return the v2 cgroup to make ours in, with its controllers enabled.

    It must hold no process. So unless one is `chosen`, the server may move out of its own cgroup,
    or ask systemd for a scope.
    """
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
    own, pid = own_cgroups()[V2], os.getpid()
    if not (own / "cgroup.type").exists():  # Only the root cgroup lacks it.
        return own
    scope = f"{name}-{pid}.scope"
    alone = (own / "cgroup.procs").read_text().split() == [str(pid)]
    delegated = systemd.runs() and systemd.is_delegated(own)
    if delegated and systemd.is_to_be_outlived(own):
        # Sandboxes cannot stay in a service that restarts. systemd removes a stopped unit's empty
        # cgroups, which idle sandboxes need, and cannot start a process in one with controllers.
        pid = systemd.start_placeholder()
        systemd.start_scope(scope, pid, beside=own)
        own = _arrival(pid, scope)
    # In a unit that it has not delegated, systemd takes controllers back when it reloads, and stops
    # the whole unit when one command runs out of memory.
    elif systemd.runs() and not (alone and delegated):
        if alone and own.suffix == ".service":
            # A scope would take the sandboxes out of the limits that the service was given.
            raise UnavailableError(
                f"The server cannot limit sandboxes in {own.name}. Add Delegate=yes to that unit."
            )
        # The scope lasts while the server or any sandbox runs, whoever logs out.
        systemd.start_scope(scope, pid)
        own = _arrival(pid, scope)
    elif not alone:
        raise UnavailableError(
            f"The server shares the cgroup {own} with other processes, so it cannot limit "
            "sandboxes below it. Start it alone in a cgroup, or make an empty one and set "
            "engine.cgroup_parent in config.toml."
        )
    (own / "server").mkdir(exist_ok=True)
    (own / "server" / "cgroup.procs").write_text(str(pid))
    return own


def _arrival(pid: int, scope: str) -> Path:
    for _ in range(1000):
        if (found := own_cgroups(pid)[V2]).name == scope:
            return found
        time.sleep(0.01)
    raise systemd.no_scope("timed out")
