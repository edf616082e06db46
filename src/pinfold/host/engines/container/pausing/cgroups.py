"""Copies the cgroups of a container's users and commands, and tells criu where they are.

criu only puts each process in its place. So all limits are in force before any memory is restored,
and those of the session are the server's own, whatever the dump holds.
"""

import contextlib
import os
from collections.abc import Iterable, Iterator
from pathlib import Path

from pinfold.host.cgroups import gauges
from pinfold.host.cgroups.placement import V2
from pinfold.host.cgroups.tree import SessionCgroup
from pinfold.host.engines.container import spec
from pinfold.host.engines.container.spec import Step
from pinfold.host.ids import IdRange
from pinfold.host.linux.files import read_small, write_small
from pinfold.model.machine.execution import Resources

_YARD = "/mnt/cgroups"
_SETTINGS = (
    *("cgroup.subtree_control", "pids.max", "memory.max", "cpu.max", "cpu.cfs_quota_us"),
    *("memory.limit_in_bytes", "memory.memsw.limit_in_bytes", "memory.kmem.tcp.limit_in_bytes"),
)
"""The files that guest/quota.c and guest/cgroup.c write, in an order that suits a new cgroup."""

Added = tuple[str, str, dict[str, str]]


def list_added(cgroup: SessionCgroup) -> Iterator[Added]:
    """Yield the cgroups that the launcher did not make, parents first."""
    for top, (controller, *_) in spec.hierarchies(cgroup).items():
        for directory, _, files in os.walk(f"{top}/work"):
            if directory not in spec.guest_cgroups(cgroup):
                names = (name for name in _SETTINGS if name in files)
                settings = {name: read_small(f"{directory}/{name}").decode() for name in names}
                yield controller, os.path.relpath(directory, top), settings


def moves(cgroup: SessionCgroup) -> dict[tuple[str, str], str]:
    """Say where a restore puts the guest at first, by the hierarchy and path of its own cgroup.

    It restores the container's shared memory, which must count as the commands'.
    """
    own, among_commands = map(_path_in_hierarchy, (_of_guest(cgroup), _for_restoring(cgroup)))
    return {(_kernels_name(V2 if cgroup.is_v2 else "memory"), own): among_commands}


def make(cgroup: SessionCgroup, added: Iterable[Added], ids: IdRange) -> Iterator[Step]:
    yield from spec.make_cgroup(cgroup, ids)
    yield from (("mkdir", cgroup.path(controller, path)) for controller, path, _ in added)
    if cgroup.is_v2:
        yield "mkdir", _for_restoring(cgroup)


def enter_and_limit(cgroup: SessionCgroup, pid: str, resources: Resources) -> Iterator[Step]:
    """List the steps that give a first process its cgroup namespace, and the session its limits."""
    yield from (("write", f"{each}/cgroup.procs", pid) for each in spec.hierarchies(cgroup))
    yield "unshare_cgroups_of", pid
    yield "write", f"{_of_guest(cgroup)}/cgroup.procs", pid
    yield from spec.limit_cgroup(cgroup, resources)


def limit_added(cgroup: SessionCgroup, added: Iterable[Added], ids: IdRange) -> None:
    """Limit the cgroups that the guest had made, and give them back to it."""
    for controller, path, settings in added:
        directory = cgroup.path(controller, path)
        for name, value in settings.items():
            if name == "cgroup.subtree_control":
                value = " ".join(f"+{each}" for each in value.split())
            if value:
                write_small(f"{directory}/{name}", value)
        if path != "work":
            for name in ("", *os.listdir(directory)):
                os.chown(f"{directory}/{name}", ids.base, ids.base)


def return_guest(cgroup: SessionCgroup) -> None:
    """Move a restored guest, and any helper that it had, out of the commands' cgroup."""
    pids = gauges.members(Path(_for_restoring(cgroup))) if cgroup.is_v2 else cgroup.guest_pids()
    for pid in pids:
        write_small(f"{_of_guest(cgroup)}/cgroup.procs", str(pid))
    if cgroup.is_v2:
        os.rmdir(_for_restoring(cgroup))


def _of_guest(cgroup: SessionCgroup) -> str:
    return cgroup.path("memory", "guest" if cgroup.is_v2 else "")


def _for_restoring(cgroup: SessionCgroup) -> str:
    return cgroup.path("memory", "work/restoring" if cgroup.is_v2 else "work")


def show_to_criu(cgroup: SessionCgroup) -> Iterator[Step]:
    """List the steps that show criu the session's cgroups, and no others.

    It would otherwise mount each hierarchy, which on v2 clears the machine's `nsdelegate`.
    """
    yield "mkdir", f".{_YARD}"
    for directory, controllers in spec.hierarchies(cgroup).items():
        place = f".{_YARD}"
        hierarchy = _kernels_name(controllers[0]) or "unified"
        for name in f"{hierarchy}{_path_in_hierarchy(directory)}".split("/"):
            yield "mkdir", (place := f"{place}/{name}")
        yield "bind", directory, place


def arguments(cgroup: SessionCgroup, *, dumping: bool) -> Iterator[str]:
    """Yield criu's options for the hierarchies in which the session has a cgroup."""
    yield from ("--manage-cgroups=none", "--cgroup-yard", _YARD)
    for directory, controllers in spec.hierarchies(cgroup).items():
        name, path = _kernels_name(controllers[0]), _path_in_hierarchy(directory)
        yield from ("--cgroup-root", f"{name}:{path}")
        if dumping:
            yield from ("--cgroup-dump-controller", name)


def _kernels_name(controller: str) -> str:
    """Return the name of a controller's hierarchy, such as "cpu,cpuacct"."""
    names = (line.split(":")[1] for line in Path("/proc/self/cgroup").read_text().splitlines())
    return next(name for name in names if controller in name.split(","))


def _path_in_hierarchy(directory: str) -> str:
    found = ""
    for line in Path("/proc/self/mountinfo").read_text().splitlines():
        (*_, root, target), kind = line.split()[:5], line.split(" ")[-3]
        with contextlib.suppress(ValueError):
            if kind in ("cgroup", "cgroup2"):
                found = str(root / Path(directory).relative_to(target))
    return found
