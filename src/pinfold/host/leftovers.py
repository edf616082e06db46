"""This module finds and removes what a home leaves on the machine while no server runs.

The caller must hold the home's lock.
"""

import asyncio
import contextlib
import fcntl
import os
import re
import signal
import time
from pathlib import Path

from pinfold.host.cgroups.gateway import remove_gateway
from pinfold.host.cgroups.tree import Directories, SessionCgroup, recorded_roots
from pinfold.host.ids import recorded_gateway_id
from pinfold.host.linux import btrfs
from pinfold.host.linux.files import closing_fd
from pinfold.host.network.gateway_process import GatewayProcess
from pinfold.host.trees.remove import remove_tree
from pinfold.model.errors import UnavailableError

_POOL_PATIENCE_S = 30
_SUBVOLUME_INODE = 256


def sessions(home: Path) -> dict[str, SessionCgroup]:
    """Return the home's sessions that still have a cgroup, by name."""
    return {
        child.name: SessionCgroup(roots, child.name)
        for roots in _cgroup_roots(home)
        for root in roots.values()
        for child in root.glob("*/")
        if child.is_dir()
    }


def mounts_below(directory: Path) -> list[Path]:
    """List the mounts below a directory. A server's own mounts do not show here."""
    found = set()
    for line in Path("/proc/self/mountinfo").read_bytes().splitlines():
        target = re.sub(rb"\\([0-7]{3})", lambda m: bytes([int(m[1], 8)]), line.split(b" ")[4])
        found.add(Path(os.fsdecode(target)))
    return sorted(each for each in found if directory in each.parents)


async def end_processes(home: Path) -> None:
    """Kill a home's sandboxes and gateway, saving nothing, and remove its cgroups."""
    network, uid = _own(home, "run/network"), recorded_gateway_id(home)
    if network and uid and (gateway := await GatewayProcess.adopt(network, uid)):
        await gateway.end()
    # This repeats, in case a killed server's launcher was still starting a session.
    while found := sessions(home):
        await asyncio.gather(*(cgroup.destroy(None) for cgroup in found.values()))
    for roots in _cgroup_roots(home):
        await remove_gateway(roots)
        for root in roots.values():
            with contextlib.suppress(FileNotFoundError):
                root.rmdir()


async def await_pool_release(home: Path) -> None:
    """Wait for the pool's loop device to detach, which it does soon after the last unmount."""
    image = _own(home, "volumes/pool.img")
    deadline = time.monotonic() + _POOL_PATIENCE_S
    while image and _is_open(image):
        if time.monotonic() > deadline:
            raise UnavailableError(
                f"Something else is using {image}. `losetup -j` on it shows any loop device: "
                "unmount and detach that, then run this again."
            )
        await asyncio.sleep(0.05)


async def remove_volumes(home: Path) -> None:
    """Delete all of a home's volumes. No process of the home may be left."""
    if (slots := _own(home, "volumes/slots")) and btrfs.filesystem_id(slots):
        # Sealed subvolumes are read-only, so they cannot be emptied as directories.
        for slot in slots.iterdir():
            tree = _own(slots, f"{slot.name}/tree")
            if tree and tree.stat().st_ino == _SUBVOLUME_INODE:
                await asyncio.to_thread(btrfs.destroy_subvolume, tree)
    await remove_tree(home / "volumes")


def _is_open(path: Path) -> bool:
    """Say whether anything else has a file open, a loop device included.

    Linux grants F_SETLEASE only if nothing else has it open. This works across mount namespaces,
    unlike comparing the path that a loop device reports.
    """
    with closing_fd(os.open(path, os.O_RDONLY)) as fd:
        # An open that breaks the lease sends a signal. Unlike SIGIO, SIGURG is ignored.
        fcntl.fcntl(fd, fcntl.F_SETSIG, signal.SIGURG)
        try:
            fcntl.fcntl(fd, fcntl.F_SETLEASE, fcntl.F_WRLCK)
        except OSError as error:
            return isinstance(error, BlockingIOError)
    return False


def _own(directory: Path, relative: str) -> Path | None:
    """Return the path below `directory`, if it exists and no symlink leads to it."""
    path = directory / relative
    return path if os.path.lexists(path) and os.path.realpath(path) == str(path) else None


def _cgroup_roots(home: Path) -> list[Directories]:
    record = _own(home, "run/cgroups.json")
    return recorded_roots(home, record) if record else []
