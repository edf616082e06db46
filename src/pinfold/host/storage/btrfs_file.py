"""The storage pool is a btrfs filesystem in a sparse file, for homes that are not on btrfs.

A write into a hole that the disk cannot fill turns the whole pool read-only. So the filesystem is
kept no larger than the disk could back in full: however fast a writer is, and whether or not a
server is watching, it meets a clean ENOSPC inside the pool first.
"""

import contextlib
import errno
import os
import subprocess
import threading
from pathlib import Path

from pinfold.host.linux import btrfs, loop
from pinfold.host.linux import syscalls as linux
from pinfold.host.linux.files import closing_fd
from pinfold.host.linux.process import find_program
from pinfold.host.storage.disk import Disk, btrfs_sysfs, unwritten_bytes, used_bytes
from pinfold.model.io.durable import sync_directory
from pinfold.model.machine.storage import Room
from pinfold.model.units import GIB, KIB, MIB

_LEAST_BYTES = 256 * MIB  # btrfs resizes to nothing smaller
_HEADROOM_BYTES = 16 * GIB
_MOST_SPARE_BYTES = 256 * MIB
_TRIM_RANGE_BYTES = 64 * KIB


class Pool:
    """Makes, mounts and resizes the pool. Most of its methods block."""

    def __init__(self, disk: Disk) -> None:
        self.image = disk.path / "pool.img"
        self.mount = disk.path / "pool"
        self._spare = disk.path / "spare"
        self._disk = disk
        self._margin = disk.critical_bytes // 2
        self._device = ""
        self._sysfs: Path | None = None
        self._resizing = threading.Lock()

    def make(self) -> None:
        """Make the pool's image file. It gets its final name only after a test mount succeeds."""
        if self._disk.room().level == "critical":
            raise OSError(errno.ENOSPC, "The disk has too little room for a storage pool")
        draft = self.image.with_suffix(".new")
        draft.unlink(missing_ok=True)
        try:
            with closing_fd(os.open(draft, os.O_RDWR | os.O_CREAT, 0o600)) as fd:
                os.ftruncate(
                    fd, _whole(min(_HEADROOM_BYTES, self._disk.free_bytes() - self._margin))
                )
                _make_filesystem(draft)
                self._mount(draft)
                self.close()
                os.fsync(fd)
            draft.rename(self.image)
            sync_directory(self._disk.path)
        finally:
            draft.unlink(missing_ok=True)

    def open(self) -> None:
        self._mount(self.image)
        self._sysfs = btrfs_sysfs(self.mount)
        # Simple quotas need Linux 6.7; before it, limits are measured. Enabling twice is harmless.
        if Path("/sys/fs/btrfs/features/simple_quota").exists():
            with contextlib.suppress(OSError):
                btrfs.enable_simple_quotas(self.mount)
        with contextlib.suppress(OSError):
            self.fit()

    def close(self) -> None:
        linux.umount2(self.mount, linux.MNT_DETACH)

    def room(self) -> Room:
        # This cannot wait for `fit`: the spare file must go before anyone acts on a full disk.
        outside = self._release_spare()
        status = os.statvfs(self.mount)
        if status.f_flag & os.ST_RDONLY:
            return Room(0, "critical")
        inside = max(0, status.f_bavail * status.f_frsize - unwritten_bytes(self._sysfs))
        unpromised = max(0, outside - (status.f_blocks * status.f_frsize - self._allocated()))
        return self._disk.grade(min(outside, inside + unpromised))

    def has_failed(self) -> bool:
        return bool(os.statvfs(self.mount).f_flag & os.ST_RDONLY)

    def fit(self) -> None:
        """Grow the pool before it fills, and shrink it when something else uses up the disk."""
        with self._resizing:
            self._release_spare()
            self._hold_spare()
            capacity = self._capacity()
            backed = self._allocated() + self._disk.free_bytes() - self._margin
            used = used_bytes(self.mount) + unwritten_bytes(self._sysfs)
            wanted = _whole(min(backed, used + _HEADROOM_BYTES))
            # Each resize is a commit, so small differences are left alone.
            if wanted - capacity > max(self._margin // 2, (capacity - used) // 8):
                self._grow(wanted)
            elif capacity - backed > self._margin // 2:
                least = _whole(max(backed, btrfs.allocated_end(self.mount) + MIB))
                if least < capacity and self._disk.free_bytes() > self._margin // 2:
                    btrfs.resize(self.mount, least)

    def grow_into_margin(self) -> None:
        """Delete the spare file and grow into the disk's margin, so a full pool can still seal."""
        with self._resizing:
            self._spare.unlink(missing_ok=True)
            size = _whole(self._allocated() + self._disk.free_bytes() - self._margin // 2)
            if size > self._capacity():
                self._grow(size)

    def slack_bytes(self) -> int:
        """Return the disk that the file takes beyond what its btrfs uses, which a trim may free."""
        return self._allocated() - used_bytes(self.mount)

    def trim(self) -> None:
        btrfs.trim(self.mount, _TRIM_RANGE_BYTES)

    def _mount(self, image: Path) -> None:
        self.mount.mkdir(0o700, exist_ok=True)
        self._device, fd = loop.open_loop(image)
        with closing_fd(fd):
            if not self.mount.is_mount():
                flags = linux.MS_NOATIME | linux.MS_NODEV
                linux.mount(loop.path_of(self._device, fd), self.mount, "btrfs", flags, "nodiscard")

    def _hold_spare(self) -> None:
        """Reserve disk space in a spare file, which is deleted if something else fills the disk.

        The pool can then still write out what it has, and commit the deletions that free space.
        """
        size = min(self._margin, _MOST_SPARE_BYTES)
        if self._disk.grade(self._disk.free_bytes() - size).level == "ok":
            with closing_fd(os.open(self._spare, os.O_WRONLY | os.O_CREAT, 0o600)) as fd:
                if os.fstat(fd).st_size < size:
                    os.posix_fallocate(fd, 0, size)

    def _release_spare(self) -> int:
        """Delete the spare file if the disk is nearly full, and return the disk's free space."""
        if (free := self._disk.free_bytes()) >= self._margin // 2:
            return free
        self._spare.unlink(missing_ok=True)
        return self._disk.free_bytes()

    def _grow(self, size: int) -> None:
        with closing_fd(os.open(self.image, os.O_WRONLY)) as fd:
            if os.fstat(fd).st_size < size:
                os.ftruncate(fd, size)
            # A filesystem that says it is larger than its file would not mount.
            os.fsync(fd)
        loop.refresh_capacity(self._device)
        btrfs.resize(self.mount, size)

    def _capacity(self) -> int:
        status = os.statvfs(self.mount)
        return status.f_blocks * status.f_frsize

    def _allocated(self) -> int:
        return self.image.stat().st_blocks * 512


def find_mkfs() -> str | None:
    return find_program("mkfs.btrfs")


def _whole(size: int) -> int:
    return max(_LEAST_BYTES, size - size % MIB)


def _make_filesystem(image: Path) -> None:
    # A second copy of the metadata in the same file would double each commit and guard little.
    command = [find_mkfs() or "mkfs.btrfs", "--quiet", "--label=pinfold", "--metadata=single"]
    done = subprocess.run([*command, image], capture_output=True, text=True, check=False)
    if done.returncode:
        raise OSError(f"mkfs.btrfs failed: {done.stderr.strip()}")
