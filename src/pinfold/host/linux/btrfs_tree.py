"""Reads the items of btrfs's B-trees, as linux/btrfs_tree.h lays them out.

Searching needs CAP_SYS_ADMIN. Helpers load this: import little.
"""

import os
import struct
from collections.abc import Iterator
from typing import NamedTuple

from pinfold.host.linux import syscalls as linux

Key = tuple[int, int, int]
"""A key is an item's object (in a subvolume, an inode's number), its kind and its offset."""
Item = tuple[Key, bytearray, int]
"""An item is a key, its data, and the transaction that wrote the leaf that holds it."""

OWN_TREE = 0
ROOT_TREE = 1
DEV_TREE = 4

INODE_ITEM = 1
INODE_REF = 12
INODE_EXTREF = 13
DIR_INDEX = 96
EXTENT_DATA = 108
ROOT_ITEM = 132
DEV_EXTENT = 204

U64_MAX = (1 << 64) - 1
FIRST_KEY = (0, 0, 0)
LAST_KEY = (U64_MAX, 255, U64_MAX)

_TREE_SEARCH_V2 = 0xC0709411
_SEARCH_KEY = struct.Struct("=7Q3I36xQ")
_SEARCH_COUNT = struct.Struct("=64xI")
_SEARCH_HEADER = struct.Struct("=QQQII")
_SEARCH_BUFFER_BYTES = 64 << 10
"""Any item fits in this, since no leaf is larger."""
_FIRST_BATCH = 16
_LARGEST_BATCH = 4096

# Items come as they are on disk: packed and little-endian.
_INODE = struct.Struct("<8xQQ28xI")
_REF = struct.Struct("<8xH")
_EXTREF = struct.Struct("<Q8xH")
_ENTRY = struct.Struct("<27xHx")


class Inode(NamedTuple):
    """This holds the start of an INODE_ITEM."""

    transaction: int
    """The last transaction that changed the inode or anything of it. No program can set this."""
    size: int
    """For a directory, this is twice the length of all the names in it."""
    mode: int


def search(
    fd: int,
    first: Key,
    last: Key,
    *,
    tree: int = OWN_TREE,
    kind: int | None = None,
    min_transaction: int = 0,
) -> Iterator[Item]:
    """Yield the items from `first` to `last` in order, by default of the subvolume that has `fd`.

    Items of every kind lie between two keys, unless `kind` picks one. The kernel skips, without
    reading them, the branches that were written before `min_transaction`.
    """
    buffer = bytearray(_SEARCH_KEY.size + _SEARCH_BUFFER_BYTES)
    owner, found, offset = first
    batch = _FIRST_BATCH
    while (owner, found, offset) <= last:
        bounds = owner, last[0], offset, last[2], min_transaction, U64_MAX, found, last[1]
        _SEARCH_KEY.pack_into(buffer, 0, tree, *bounds, batch, _SEARCH_BUFFER_BYTES)
        linux.ioctl(fd, _TREE_SEARCH_V2, buffer, subject="a btrfs tree")
        (count,) = _SEARCH_COUNT.unpack_from(buffer)
        if not count:
            return
        at = _SEARCH_KEY.size
        for _ in range(count):
            transaction, owner, offset, found, length = _SEARCH_HEADER.unpack_from(buffer, at)
            at += _SEARCH_HEADER.size + length
            if kind is None or found == kind:
                yield (owner, found, offset), buffer[at - length : at], transaction
        found, offset = (found + 1, 0) if offset == U64_MAX else (found, offset + 1)
        # Many callers want only the first few items.
        batch = min(4 * batch, _LARGEST_BATCH)


def parse_inode(data: bytearray) -> Inode:
    return Inode(*_INODE.unpack_from(data))


def entry_name(data: bytearray) -> bytes:
    """Return the name in a DIR_INDEX item, which is one entry of a directory."""
    (length,) = _ENTRY.unpack_from(data)
    return bytes(data[_ENTRY.size : _ENTRY.size + length])


def find_inode(fd: int, number: int) -> Inode | None:
    key = number, INODE_ITEM, 0
    return next((parse_inode(data) for _, data, _ in search(fd, key, key)), None)


def links(fd: int, number: int) -> Iterator[tuple[int, str]]:
    """Yield each name of an inode, as (its directory's inode, the name)."""
    first, last = (number, INODE_REF, 0), (number, INODE_EXTREF, U64_MAX)
    for (_, kind, offset), data, _ in search(fd, first, last):
        at = 0
        while at < len(data):
            # An INODE_REF has names in one directory. Those that do not fit go in INODE_EXTREFs.
            if kind == INODE_REF:
                directory, (length,) = offset, _REF.unpack_from(data, at)
                at += _REF.size + length
            else:
                directory, length = _EXTREF.unpack_from(data, at)
                at += _EXTREF.size + length
            yield directory, os.fsdecode(bytes(data[at - length : at]))
