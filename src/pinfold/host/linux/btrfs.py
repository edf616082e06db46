"""Wraps the btrfs ioctls of linux/btrfs.h. Helpers load this: import little."""

import errno
import os
import struct
from collections.abc import Iterator
from typing import NamedTuple

from pinfold.host.linux import btrfs_tree
from pinfold.host.linux import syscalls as linux
from pinfold.host.linux.btrfs_tree import U64_MAX
from pinfold.host.linux.syscalls import StrPath

_NONE, _WRITE, _READ = 0, 1, 2
_SUBVOL_RDONLY = 2
_QUOTA_CTL_ENABLE_SIMPLE = 4
_QGROUP_LIMIT_MAX_RFER = 1
_FITRIM = 0xC0185879
_FIRST_DEVICE = 1

_VOL_ARGS = struct.Struct("=q4088s")
_VOL_ARGS_V2 = struct.Struct("=q8xQ32x4040s")
_SUBVOL_INFO = struct.Struct("=Q272xQ8x16s16s16xQQ16xQI116x")
# Items come as they are on disk: packed and little-endian.
_FILE_EXTENT = struct.Struct("<21xQQ")
_FILE_EXTENT_TYPE_AT = 20
_FILE_EXTENT_INLINE = 0
_ROOT_BYTES_USED = struct.Struct("<192xQ")
_DEV_EXTENT_LENGTH = struct.Struct("<24xQ")


class Subvolume(NamedTuple):
    """This holds what the kernel reports about a btrfs subvolume."""

    id: int
    generation: int
    uuid: bytes
    parent_uuid: bytes
    """The uuid of the subvolume that this is a snapshot of."""
    changed_transaction: int
    """The last transaction in which any inode changed. A snapshot starts with its parent's."""
    created_transaction: int
    """The transaction at whose end a snapshot was the same as its parent."""
    changed_seconds: int
    changed_nanoseconds: int


def create_subvolume(path: StrPath) -> None:
    parent, name = os.path.split(os.fsencode(path))
    _ioctl(parent, _WRITE, 14, _VOL_ARGS.pack(0, name))


def snapshot(source: StrPath, path: StrPath, *, read_only: bool) -> None:
    """Snapshot `source` at `path`. The kernel first writes out its dirty pages, and commits."""
    parent, name = os.path.split(os.fsencode(path))
    fd = os.open(source, os.O_RDONLY | os.O_DIRECTORY)
    try:
        _ioctl(parent, _WRITE, 23, _VOL_ARGS_V2.pack(fd, _SUBVOL_RDONLY * read_only, name))
    finally:
        os.close(fd)


def destroy_subvolume(path: StrPath) -> None:
    """Unlink a subvolume. The kernel frees its space in the background, after the next commit."""
    parent, name = os.path.split(os.fsencode(path))
    _ioctl(parent, _WRITE, 15, _VOL_ARGS.pack(0, name))


def make_read_only(subvolume: StrPath) -> None:
    """Make a subvolume read-only. This commits, but does not write out dirty pages."""
    _ioctl(subvolume, _WRITE, 26, struct.pack("=Q", _SUBVOL_RDONLY))


def subvolume_info(subvolume: StrPath) -> Subvolume:
    return Subvolume(*_SUBVOL_INFO.unpack(_ioctl(subvolume, _READ, 60, bytes(_SUBVOL_INFO.size))))


def commit(path: StrPath) -> None:
    """Commit the open transaction, without writing out anyone's dirty pages."""
    _ioctl(path, _WRITE, 22, _ioctl(path, _READ, 24, bytes(8)))


def sync_and_clean(path: StrPath) -> None:
    """Sync, and wake the kernel thread that frees deleted subvolumes."""
    _ioctl(path, _NONE, 8, b"")


def filesystem_id(path: StrPath) -> bytes | None:
    """Return the id of the btrfs filesystem that has `path`, or None. This needs no privilege."""
    try:
        return bytes(_ioctl(path, _READ, 31, bytes(1024))[16:32])
    except OSError as error:
        if error.errno in (errno.ENOTTY, errno.EINVAL, errno.EOPNOTSUPP, errno.ENOSYS):
            return None
        raise


def resize(path: StrPath, size: int) -> None:
    _ioctl(path, _WRITE, 3, _VOL_ARGS.pack(0, str(size).encode()))


def trim(path: StrPath, least_bytes: int) -> None:
    """Discard each free range of the filesystem that has at least `least_bytes`."""
    _request(path, _FITRIM, struct.pack("=3Q", 0, U64_MAX, least_bytes))


def enable_simple_quotas(path: StrPath) -> None:
    _ioctl(path, _READ | _WRITE, 40, struct.pack("=Q8x", _QUOTA_CTL_ENABLE_SIMPLE))


def limit_qgroup(subvolume: StrPath, size: int | None) -> None:
    limit = U64_MAX if size is None else min(size, U64_MAX)
    _ioctl(subvolume, _READ, 43, struct.pack("=8xQQ24x", _QGROUP_LIMIT_MAX_RFER, limit))


def destroy_qgroup(path: StrPath, qgroup: int) -> None:
    _ioctl(path, _WRITE, 42, struct.pack("=8xQ", qgroup))


def metadata_bytes(subvolume: StrPath) -> int:
    """Return the size of the subvolume's own B-tree at the last commit."""
    root = subvolume_info(subvolume).id
    for _, data, _ in _search(subvolume, btrfs_tree.ROOT_TREE, btrfs_tree.ROOT_ITEM, root):
        return int(_ROOT_BYTES_USED.unpack_from(data)[0])
    return 0


def referenced_bytes(subvolume: str) -> int:
    """Return all that the subvolume keeps allocated, counted as its quota counts.

    Unlike a walk, this sees unlinked files and the unused ends of extents, and opens no file.
    """
    extents = {}
    for _, data, _ in _search(subvolume, btrfs_tree.OWN_TREE, btrfs_tree.EXTENT_DATA):
        if data[_FILE_EXTENT_TYPE_AT] != _FILE_EXTENT_INLINE:
            address, length = _FILE_EXTENT.unpack_from(data)
            extents[address] = length
    return int(sum(extents.values())) + metadata_bytes(subvolume)


def allocated_end(path: StrPath) -> int:
    """Return where the last chunk on the first device ends. Shrinking to there moves no data."""
    chunks = _search(path, btrfs_tree.DEV_TREE, btrfs_tree.DEV_EXTENT, _FIRST_DEVICE)
    return max(
        int(start + _DEV_EXTENT_LENGTH.unpack_from(data)[0]) for (_, _, start), data, _ in chunks
    )


def _search(
    path: StrPath, tree: int, kind: int, only: int | None = None
) -> Iterator[btrfs_tree.Item]:
    """Yield the items of a kind, of one object or of all."""
    first, last = (0, U64_MAX) if only is None else (only, only)
    fd = os.open(path, os.O_RDONLY | os.O_DIRECTORY)
    try:
        yield from btrfs_tree.search(
            fd, (first, kind, 0), (last, kind, U64_MAX), tree=tree, kind=kind
        )
    finally:
        os.close(fd)


def _number(direction: int, command: int, size: int) -> int:
    return direction << 30 | size << 16 | 0x94 << 8 | command


def _ioctl(
    path: StrPath | bytes, direction: int, command: int, data: bytes | bytearray
) -> bytearray:
    return _request(path, _number(direction, command, len(data)), data)


def _request(path: StrPath | bytes, number: int, data: bytes | bytearray) -> bytearray:
    buffer = bytearray(data)
    fd = os.open(path, os.O_RDONLY | os.O_DIRECTORY)
    try:
        linux.ioctl(fd, number, buffer, subject=os.fsdecode(path))
    finally:
        os.close(fd)
    return buffer
