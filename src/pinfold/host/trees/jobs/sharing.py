"""Finds what a tree's files have in common with those at the same paths in an earlier tree."""

import errno
import fcntl
import os
import stat
import struct
from collections.abc import Iterator

from pinfold.host.linux import btrfs
from pinfold.host.trees.jobs.cursor import Cursor

Range = tuple[int, int]
"""A range is the start and the end of some bytes in a file."""

_STEP_BYTES = 64 << 10
_MOST_SHARED_RANGES = 100_000
"""The most ranges that a file may share, to keep its header small. The rest is stored in full."""
_CANNOT_COPY_RANGES = (errno.EXDEV, errno.EOPNOTSUPP, errno.EINVAL, errno.ENOSYS)

# From linux/fiemap.h.
_FS_IOC_FIEMAP = 0xC020660B
_FLAG_SYNC = 1
_EXTENT_LAST = 1
_EXTENT_SHARED = 0x2000
_BATCH = 16
_REQUEST = struct.Struct("=QQIII4x")
_EXTENT = struct.Struct("=QQQ16xI12x")


class EarlierTree:
    """Walks an earlier tree in step with the tree being packed, to find shared data."""

    def __init__(self, cursor: Cursor, root: str, later_root: str) -> None:
        self._cursor = cursor
        self._levels_astray = 0
        self._may_share = may_share_blocks(root, later_root)

    def enter(self, name: str) -> None:
        if self._levels_astray or not self._cursor.try_enter(name):
            self._levels_astray += 1

    def leave(self) -> None:
        if self._levels_astray:
            self._levels_astray -= 1
        else:
            self._cursor.leave()

    def has_inode(self, name: str, status: os.stat_result) -> bool:
        found = self._file(name)
        return found is not None and os.path.samestat(found, status)

    def split(
        self, name: str, fd: int, size: int, ranges: list[Range]
    ) -> tuple[list[Range], list[Range]]:
        """Split a later file's ranges: those that differ from the earlier file, and the rest."""
        if not (found := self._file(name)):
            return ranges, []
        with self._cursor.open(name) as file:
            if (
                self._may_share
                and found.st_size == size
                and len(ranges) <= _MOST_SHARED_RANGES
                and have_same_blocks(fd, file.fileno(), size)
            ):
                return [], ranges
            own: list[Range] = []
            shared: list[Range] = []
            for start, end in _steps(ranges):
                same = (
                    end <= found.st_size
                    and len(shared) < _MOST_SHARED_RANGES
                    and os.pread(fd, end - start, start)
                    == os.pread(file.fileno(), end - start, start)
                )
                side = shared if same else own
                side.append((side.pop()[0] if side and side[-1][1] == start else start, end))
            return own, shared

    def _file(self, name: str) -> os.stat_result | None:
        found = None if self._levels_astray else self._cursor.find(name)
        return found if found and stat.S_ISREG(found.st_mode) else None


def may_share_blocks(root: str, other_root: str) -> bool:
    """Say whether two trees are on one btrfs filesystem, where `have_same_blocks` can be asked."""
    filesystem = btrfs.filesystem_id(root)
    return filesystem is not None and filesystem == btrfs.filesystem_id(other_root)


def have_same_blocks(first: int, second: int, size: int) -> bool:
    """Say whether two files of this size are known to be equal without reading them."""
    return bool(extents := _extent_map(first, size)) and extents == _extent_map(second, size)


def copy_range(source: int, target: int, start: int, end: int) -> None:
    """Copy a range to the same place in `target`, sharing the blocks where the filesystem can."""
    while start < end:
        try:
            count = os.copy_file_range(source, target, end - start, start, start)
        except OSError as error:
            if error.errno not in _CANNOT_COPY_RANGES:
                raise
            os.lseek(target, start, os.SEEK_SET)
            count = os.sendfile(target, source, start, end - start)
        if not count:
            raise ValueError("it shares more than the earlier file has")
        start += count


def _steps(ranges: list[Range]) -> Iterator[Range]:
    for start, end in ranges:
        for offset in range(start, end, _STEP_BYTES):
            yield offset, min(offset + _STEP_BYTES, end)


def _extent_map(fd: int, size: int) -> list[tuple[int, int, int]] | None:
    """List each extent's offset, address and length, or None if equal lists would prove nothing."""
    extents = []
    start = 0
    while start < size:
        buffer = bytearray(_REQUEST.pack(start, size - start, _FLAG_SYNC, 0, _BATCH))
        buffer += bytes(_BATCH * _EXTENT.size)
        fcntl.ioctl(fd, _FS_IOC_FIEMAP, buffer)
        count = _REQUEST.unpack_from(buffer)[3]
        for index in range(count):
            offset, address, length, flags = _EXTENT.unpack_from(
                buffer, _REQUEST.size + index * _EXTENT.size
            )
            # Inline data has no address, and all parts of a compressed extent have the same one.
            if flags & ~(_EXTENT_LAST | _EXTENT_SHARED):
                return None
            extents.append((offset, address, length))
            start = offset + length
        if count < _BATCH:
            break
    return extents
