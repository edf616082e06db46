"""Wraps the btrfs ioctls of linux/btrfs.h and btrfs_tree.h. Helpers load this: import little."""

import errno
import os
import struct
from collections.abc import Iterator
from typing import NamedTuple

from pinfold.host.linux import syscalls as linux
from pinfold.host.linux.syscalls import StrPath

_NONE, _WRITE, _READ = 0, 1, 2
_U64_MAX = (1 << 64) - 1
_SUBVOL_RDONLY = 2
_QUOTA_CTL_ENABLE_SIMPLE = 4
_QGROUP_LIMIT_MAX_RFER = 1
_FITRIM = 0xC0185879

_ROOT_TREE = 1
_DEV_TREE = 4
_OWN_TREE = 0
_EXTENT_DATA_KEY = 108
_ROOT_ITEM_KEY = 132
_DEV_EXTENT_KEY = 204
_FIRST_DEVICE = 1

_VOL_ARGS = struct.Struct("=q4088s")
_VOL_ARGS_V2 = struct.Struct("=q8xQ32x4040s")
_SUBVOL_INFO = struct.Struct("=Q272xQ8x16s16s16xQ24xQI116x")
_SEARCH_KEY = struct.Struct("=7Q3I36xQ")
_SEARCH_COUNT = struct.Struct("=64xI")
_SEARCH_HEADER = struct.Struct("=8xQQII")
_SEARCH_BUFFER_BYTES = 256 << 10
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
    _request(path, _FITRIM, struct.pack("=3Q", 0, _U64_MAX, least_bytes))


def enable_simple_quotas(path: StrPath) -> None:
    _ioctl(path, _READ | _WRITE, 40, struct.pack("=Q8x", _QUOTA_CTL_ENABLE_SIMPLE))


def limit_qgroup(subvolume: StrPath, size: int | None) -> None:
    limit = _U64_MAX if size is None else min(size, _U64_MAX)
    _ioctl(subvolume, _READ, 43, struct.pack("=8xQQ24x", _QGROUP_LIMIT_MAX_RFER, limit))


def destroy_qgroup(path: StrPath, qgroup: int) -> None:
    _ioctl(path, _WRITE, 42, struct.pack("=8xQ", qgroup))


def metadata_bytes(subvolume: StrPath) -> int:
    """Return the size of the subvolume's own B-tree at the last commit."""
    root = subvolume_info(subvolume).id
    for _, buffer, at in _search(subvolume, _ROOT_TREE, _ROOT_ITEM_KEY, root):
        return int(_ROOT_BYTES_USED.unpack_from(buffer, at)[0])
    return 0


def referenced_bytes(subvolume: str) -> int:
    """Return all that the subvolume keeps allocated, counted as its quota counts.

    Unlike a walk, this sees unlinked files and the unused ends of extents, and opens no file.
    """
    extents = {}
    for _, buffer, at in _search(subvolume, _OWN_TREE, _EXTENT_DATA_KEY):
        if buffer[at + _FILE_EXTENT_TYPE_AT] != _FILE_EXTENT_INLINE:
            address, length = _FILE_EXTENT.unpack_from(buffer, at)
            extents[address] = length
    return int(sum(extents.values())) + metadata_bytes(subvolume)


def allocated_end(path: StrPath) -> int:
    """Return where the last chunk on the first device ends. Shrinking to there moves no data."""
    chunks = _search(path, _DEV_TREE, _DEV_EXTENT_KEY, _FIRST_DEVICE)
    return max(
        int(start + _DEV_EXTENT_LENGTH.unpack_from(buffer, at)[0]) for start, buffer, at in chunks
    )


def _search(
    path: StrPath, tree: int, kind: int, only: int | None = None
) -> Iterator[tuple[int, bytearray, int]]:
    """Yield the items of a kind, of one object or of all, as (key's offset, buffer, position)."""
    first, last = (0, _U64_MAX) if only is None else (only, only)
    owner, found, offset = first, kind, 0
    while True:
        key = tree, owner, last, offset, _U64_MAX, 0, _U64_MAX, found, kind, (1 << 32) - 1
        request = _SEARCH_KEY.pack(*key, _SEARCH_BUFFER_BYTES) + bytes(_SEARCH_BUFFER_BYTES)
        buffer = _request(path, _number(_READ | _WRITE, 17, _SEARCH_KEY.size), request)
        (count,) = _SEARCH_COUNT.unpack_from(buffer)
        if not count:
            return
        at = _SEARCH_KEY.size
        for _ in range(count):
            owner, offset, found, length = _SEARCH_HEADER.unpack_from(buffer, at)
            at += _SEARCH_HEADER.size
            # The bounds are two whole keys, so other kinds lie between them.
            if found == kind:
                yield offset, buffer, at
            at += length
        found, offset = (found + 1, 0) if offset == _U64_MAX else (found, offset + 1)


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
