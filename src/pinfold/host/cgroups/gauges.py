"""What a cgroup or the machine uses and may use. Each reading is a file or two, never a walk."""

import contextlib
import errno
import os
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from pinfold.host.linux.files import closing_fd
from pinfold.model.units import KIB, MIB

UNLIMITED = 1 << 62
_KERNEL_BYTES_OF_SESSION = 2 * MIB


class MachineMemory(NamedTuple):
    total: int
    available: int
    reclaimable_slab: int


@contextlib.contextmanager
def unless_gone() -> Iterator[None]:
    """A session's cgroup, or an earlier server's, may go at any moment."""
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
    """The lowest of the limits in the file `name` at or above `directory`, and whose it is."""
    limits = [(number(each / name), each) for each in _upwards(directory) if (each / name).exists()]
    found = min(limits, default=(UNLIMITED, None))
    return found if found[0] < UNLIMITED else (UNLIMITED, None)


def held_memory(directory: Path, machine: MachineMemory, *, v2: bool) -> int:
    """What only a kill or a delete would free, in a cgroup and all below it."""
    stat = _read(directory / "memory.stat")
    if v2:
        caches = (b"active_file ", b"inactive_file ", b"slab_reclaimable ")
        return max(0, number(directory / "memory.current") - sum(_field(stat, k) for k in caches))
    # v1 does not say how much of its kernel memory is cached inodes and names, which one `find`
    # makes plenty of. It is no more than the whole machine has, and each session needs some.
    kernel = number(directory / "memory.kmem.usage_in_bytes")
    needed = min(kernel, (directory.stat().st_nlink - 2) * _KERNEL_BYTES_OF_SESSION)
    kernel = max(kernel - machine.reclaimable_slab, needed)
    return _field(stat, b"total_rss ") + _field(stat, b"total_shmem ") + kernel


def ownerless_memory(directory: Path, *, v2: bool) -> int:
    """At least this much is in files in memory that no process maps, so that no kill frees it."""
    stat = _read(directory / "memory.stat")
    shared, mapped = (
        (b"shmem ", b"file_mapped ") if v2 else (b"total_shmem ", b"total_mapped_file ")
    )
    return max(0, _field(stat, shared) - _field(stat, mapped))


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
