"""Reads the memory and process counts of cgroups and of the machine."""

import contextlib
import errno
import os
import resource
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from pinfold.host.linux.files import closing_fd
from pinfold.model.units import KIB, MIB

UNLIMITED = 1 << 62
_KERNEL_BYTES_OF_SESSION = 2 * MIB


class MachineMemory(NamedTuple):
    """Holds the figures of /proc/meminfo that the limits depend on, in bytes."""

    total: int
    available: int
    reclaimable_slab: int


@contextlib.contextmanager
def unless_gone() -> Iterator[None]:
    """Skip the rest of the block if a cgroup has vanished, as one may at any moment."""
    try:
        yield
    except OSError as error:
        if error.errno not in (errno.ENOENT, errno.ENODEV):
            raise


def machine_memory() -> MachineMemory:
    text = _read("/proc/meminfo")
    keys = (b"MemTotal:", b"MemAvailable:", b"SReclaimable:")
    return MachineMemory(*(_field(text, key) * KIB for key in keys))


def number(file: Path) -> int:
    text = _read(file).strip()
    return UNLIMITED if text == b"max" else min(int(text), UNLIMITED)


def tightest(directory: Path, name: str) -> tuple[int, Path | None]:
    """Find the lowest limit in the file `name` at or above `directory`, and its cgroup."""
    limits = [(number(each / name), each) for each in _upwards(directory) if (each / name).exists()]
    found = min(limits, default=(UNLIMITED, None))
    return found if found[0] < UNLIMITED else (UNLIMITED, None)


def held_memory(directory: Path, machine: MachineMemory, *, v2: bool) -> int:
    """Return the memory that only a kill or a delete would free, in a cgroup and all below it.

    The kernel sums child cgroups lazily, so the figure can be two seconds old.
    """
    stat = _read(directory / "memory.stat")
    if v2:
        caches = (b"active_file ", b"inactive_file ", b"slab_reclaimable ")
        return max(0, number(directory / "memory.current") - sum(_field(stat, k) for k in caches))
    return _field(stat, b"total_rss ") + _field(stat, b"total_shmem ") + _kernel(directory, machine)


def held_memory_now(
    directory: Path, parts: Iterable[Path], machine: MachineMemory, *, v2: bool
) -> int:
    """Return `held_memory` without its delay, by adding up the `parts` that have processes."""
    total = 0 if v2 else _kernel(directory, machine)
    for part in parts:
        with unless_gone():
            if v2:
                total += held_memory(part, machine, v2=True)
            else:
                stat = _read(part / "memory.stat")
                total += _field(stat, b"rss ") + _field(stat, b"shmem ")
    return total


def used_memory(directory: Path, *, v2: bool) -> int:
    """Return a cgroup's memory including caches. This reading is exact and cheap."""
    if v2:
        return number(directory / "memory.current")
    return number(directory / "memory.usage_in_bytes") + socket_memory(directory, v2=False)


def _kernel(directory: Path, machine: MachineMemory) -> int:
    # v1 does not say how much of its kernel memory is cached inodes and names, which one `find`
    # makes plenty of. Assume all the machine's such cache, but leave a minimum per session.
    kernel = number(directory / "memory.kmem.usage_in_bytes")
    needed = min(kernel, (directory.stat().st_nlink - 2) * _KERNEL_BYTES_OF_SESSION)
    return max(kernel - machine.reclaimable_slab, needed) + socket_memory(directory, v2=False)


def uncached_memory(directory: Path, machine: MachineMemory, *, v2: bool) -> int:
    """Estimate `held_memory` as exact usage less caches, so that only the cache figure lags."""
    if v2:
        return held_memory(directory, machine, v2=True)
    stat = _read(directory / "memory.stat")
    kernel = number(directory / "memory.kmem.usage_in_bytes")
    caches = _field(stat, b"total_active_file ") + _field(stat, b"total_inactive_file ")
    return used_memory(directory, v2=False) - caches - min(kernel, machine.reclaimable_slab)


def socket_memory(directory: Path, *, v2: bool) -> int:
    """Return what a cgroup's TCP and UDP sockets hold, which v1 counts apart."""
    if v2:
        return _field(_read(directory / "memory.stat"), b"sock ")
    return number(directory / "memory.kmem.tcp.usage_in_bytes")


def is_under_oom(directory: Path) -> bool:
    """Say whether processes are waiting for memory at a v1 limit, here or above."""
    return bool(_field(_read(directory / "memory.oom_control"), b"under_oom "))


def process_count(directory: Path) -> int:
    with unless_gone():
        return number(directory / "pids.current")
    return 0


def members(directory: Path) -> list[int]:
    with unless_gone():
        # From inside a pid namespace, v2 lists a kernel thread of KVM's as 0.
        return [int(pid) for pid in (directory / "cgroup.procs").read_text().split() if pid != "0"]
    return []


def is_asleep(directory: Path) -> bool:
    """Say whether no thread of a v2 cgroup runs, or waits in a call that cannot be interrupted."""
    with unless_gone():
        for thread in (directory / "cgroup.threads").read_text().split():
            with contextlib.suppress(FileNotFoundError, ProcessLookupError):
                if _read(f"/proc/{thread}/stat").rpartition(b")")[2].split()[0] in (b"R", b"D"):
                    return False
    return True


def resident_bytes(pid: int) -> int:
    with contextlib.suppress(FileNotFoundError, ProcessLookupError):
        return int(_read(f"/proc/{pid}/statm").split()[1]) * resource.getpagesize()
    return 0


def _upwards(directory: Path) -> Iterator[Path]:
    while (directory / "cgroup.procs").exists():
        yield directory
        directory = directory.parent


def _read(file: Path | str) -> bytes:
    with closing_fd(os.open(file, os.O_RDONLY)) as fd:
        return b"\n" + os.read(fd, 16 * KIB)


def _field(text: bytes, key: bytes) -> int:
    start = text.index(b"\n" + key) + 1 + len(key)
    return int(text[start : start + 48].split(None, 1)[0])
