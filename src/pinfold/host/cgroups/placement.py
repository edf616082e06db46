"""The server's cgroups go below its own, so that whatever limits it also limits them."""

import contextlib
import os
import time
from collections.abc import Mapping
from pathlib import Path

from pinfold.host.cgroups import systemd
from pinfold.host.cgroups.gauges import members
from pinfold.model.errors import UnavailableError

CONTROLLERS = ("cpu", "memory", "pids")
_V1_CONTROLLERS = (*CONTROLLERS, "cpuacct", "devices", "freezer")
V2 = ""
"""The key of the v2 hierarchy, which /proc/self/cgroup gives no name."""
MOUNT = Path("/sys/fs/cgroup")
_LEAF = "init"
"""The cgroup for a container's own processes. Docker in Docker gives it the same name."""
_MOST_ROUNDS = 100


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
    with the rest of its container, or ask systemd for a scope.
    """
    container = None if chosen else _container_cgroup()
    parent = chosen or container or _vacate_own_cgroup(name)
    try:
        if container:
            _move_to_leaf(container)
        enable_controllers(parent)
    except OSError as error:
        raise UnavailableError(
            f"The controllers {', '.join(CONTROLLERS)} cannot be enabled in {parent}: "
            f"{error.strerror}. It must be a delegated cgroup with no process in it."
        ) from None
    return parent


def require_v2_parent() -> None:
    """Raise what `claim_v2_parent` would, where nothing can give a server started here a cgroup."""
    own = own_cgroups()[V2]
    if not (systemd.runs() or _is_root(own) or _container_cgroup()):
        raise _shared(own)


def _container_cgroup() -> Path | None:
    """Return the cgroup of the container that this process is in, if no systemd manages that.

    It is known by holding the first process, or by being the top of a cgroup namespace.
    """
    if systemd.runs():
        return None
    own = own_cgroups()[V2]
    top = own.parent if own.name == _LEAF else own
    holds_init = 1 in members(own)
    return top if (holds_init or top == MOUNT) and not _is_root(top) else None


def _move_to_leaf(container: Path) -> None:
    """Move a container's processes one level down, where its limits still hold for them."""
    (container / _LEAF).mkdir(exist_ok=True)
    # They may fork meanwhile. Those of other pid namespaces are listed as 0, and cannot be moved.
    for _ in range(_MOST_ROUNDS):
        if not (pids := [pid for pid in members(container) if pid]):
            return
        for pid in pids:
            with contextlib.suppress(ProcessLookupError):
                (container / _LEAF / "cgroup.procs").write_text(str(pid))


def _is_root(cgroup: Path) -> bool:
    """Say whether this is the machine's root cgroup, whose processes do not bar controllers."""
    return not (cgroup / "cgroup.type").exists()


def _shared(own: Path) -> UnavailableError:
    return UnavailableError(
        f"The server would share the cgroup {own} with other processes, so it could not limit "
        "sandboxes below it. Start it alone in a cgroup, or make an empty one and set "
        "engine.cgroup_parent in config.toml."
    )


def _vacate_own_cgroup(name: str) -> Path:
    own, pid = own_cgroups()[V2], os.getpid()
    if _is_root(own):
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
        raise _shared(own)
    (own / "server").mkdir(exist_ok=True)
    (own / "server" / "cgroup.procs").write_text(str(pid))
    return own


def _arrival(pid: int, scope: str) -> Path:
    for _ in range(1000):
        if (found := own_cgroups(pid)[V2]).name == scope:
            return found
        time.sleep(0.01)
    raise systemd.no_scope("timed out")
