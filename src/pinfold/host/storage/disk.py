"""This module measures the filesystem below the volumes."""

import contextlib
import os
import uuid
from dataclasses import dataclass
from pathlib import Path

from pinfold.host.linux import btrfs
from pinfold.host.linux import syscalls as linux
from pinfold.host.linux.files import closing_fd, read_small
from pinfold.model.machine.storage import Room
from pinfold.model.units import MIB


@dataclass(frozen=True, slots=True)
class Disk:
    """Describes the filesystem that holds the volumes, and how much of it must stay free."""

    path: Path
    reserve_bytes: int

    @property
    def critical_bytes(self) -> int:
        return max(self.reserve_bytes // 2, 32 * MIB)

    def free_bytes(self) -> int:
        return free_bytes(self.path)

    def room(self) -> Room:
        return self.grade(self.free_bytes())

    def grade(self, free: int) -> Room:
        if free < self.critical_bytes:
            return Room(free, "critical")
        return Room(free, "low" if free < self.reserve_bytes else "ok")


def free_bytes(path: Path) -> int:
    """Return the free space, which is zero once errors have made the filesystem read-only."""
    status = os.statvfs(path)
    return 0 if status.f_flag & os.ST_RDONLY else status.f_bavail * status.f_frsize


def used_bytes(path: Path) -> int:
    status = os.statvfs(path)
    return (status.f_blocks - status.f_bfree) * status.f_frsize


def unwritten_bytes(sysfs: Path | None) -> int:
    """Return the data that a btrfs has yet to write, which `used_bytes` does not count."""
    if sysfs:
        with contextlib.suppress(FileNotFoundError):
            return int(read_small(f"{sysfs}/allocation/data/bytes_may_use"))
    return 0


def btrfs_sysfs(path: Path) -> Path | None:
    filesystem = btrfs.filesystem_id(path)
    return Path("/sys/fs/btrfs", str(uuid.UUID(bytes=filesystem))) if filesystem else None


def sync_filesystem(path: Path) -> None:
    with closing_fd(os.open(path, os.O_RDONLY | os.O_DIRECTORY)) as fd:
        linux.syncfs(fd)
