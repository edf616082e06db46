"""Reads and writes what an entry has besides its name: owner, mode, times, attributes and holes."""

import errno
import os
import stat
import struct
from collections.abc import Callable, Iterator
from typing import NamedTuple

from pinfold.host.trees.jobs.cursor import Cursor

CAPABILITY = "security.capability"
DEFAULT_ACL = "system.posix_acl_default"
ACLS = ("system.posix_acl_access", DEFAULT_ACL)
ENTRY_BYTES = 512
"""The least size that an entry counts for, in bytes, so that empty files are not free."""

# The rest, such as SELinux labels and btrfs properties, belong to the host.
_CARRIED = ("user.", "trusted.", CAPABILITY, *ACLS)
_SYSTEM = (CAPABILITY, *ACLS, "trusted.overlay.opaque", "trusted.overlay.redirect")
_ACL_HEADER_BYTES = 4
_ACL_ENTRY = struct.Struct("<HHI")
_ACL_TAGS_WITH_IDS = (0x02, 0x08)
_CAPABILITY_2 = struct.Struct("<I16s")
_CAPABILITY_3 = struct.Struct("<I16sI")
_CAPABILITY_EFFECTIVE = 1


class Metadata(NamedTuple):
    """An entry's metadata is its type, mode, owner, times and extended attributes."""

    mode: int
    uid: int
    gid: int
    atime_ns: int
    mtime_ns: int
    xattrs: dict[str, bytes]


def read_metadata(cursor: Cursor, name: str, status: os.stat_result) -> Metadata:
    values = {key: read_xattr(name, key) for key in _xattr_names(cursor, name)}
    xattrs = {key: value for key, value in values.items() if value is not None}
    return Metadata(
        status.st_mode, status.st_uid, status.st_gid, status.st_atime_ns, status.st_mtime_ns, xattrs
    )


def read_xattr(entry: str | int, key: str) -> bytes | None:
    """Return an xattr of a descriptor or of a name in the working directory, or None if absent."""
    try:
        return os.getxattr(entry, key, follow_symlinks=isinstance(entry, int))
    except OSError as error:
        # Some kernels store an empty capability, which grants nothing, and then refuse to read it.
        malformed = key == CAPABILITY and error.errno == errno.EINVAL
        if not malformed and error.errno not in (errno.ENODATA, errno.EOPNOTSUPP):
            raise
        return None


def write_metadata(cursor: Cursor, name: str, metadata: Metadata) -> None:
    # The owner comes first, because changing it clears setuid bits and file capabilities.
    os.chown(name, metadata.uid, metadata.gid, dir_fd=cursor.fd, follow_symlinks=False)
    # A new entry may have inherited an ACL from its directory.
    for key in _xattr_names(cursor, name):
        if key not in metadata.xattrs:
            os.removexattr(name, key, follow_symlinks=False)
    for key, value in metadata.xattrs.items():
        os.setxattr(name, key, value, follow_symlinks=False)
    if not stat.S_ISLNK(metadata.mode):
        os.chmod(name, stat.S_IMODE(metadata.mode), dir_fd=cursor.fd)
    times = metadata.atime_ns, metadata.mtime_ns
    os.utime(name, ns=times, dir_fd=cursor.fd, follow_symlinks=False)


def data_ranges(fd: int, size: int) -> Iterator[tuple[int, int]]:
    """Yield the start and end of each part of a file that is not a hole."""
    end = 0
    while end < size:
        try:
            start = os.lseek(fd, end, os.SEEK_DATA)
        except OSError as error:
            if error.errno == errno.ENXIO:
                return
            raise
        end = os.lseek(fd, start, os.SEEK_HOLE)
        yield start, end


def _xattr_names(cursor: Cursor, name: str) -> list[str]:
    """List an entry's attributes. This changes directory, since xattr calls take no `dir_fd`."""
    os.fchdir(cursor.fd)
    try:
        return [
            key for key in os.listxattr(name, follow_symlinks=False) if key.startswith(_CARRIED)
        ]
    except OSError as error:
        if error.errno == errno.EOPNOTSUPP:
            return []
        if error.errno == errno.E2BIG:
            # btrfs takes more names than Linux will list. No program can find the others either.
            return [key for key in _SYSTEM if read_xattr(name, key) is not None]
        raise


def map_ids(metadata: Metadata, convert: Callable[[int], int]) -> Metadata:
    """Convert each id in the metadata, those inside ACLs and file capabilities included.

    Raises struct.error for an attribute of the wrong length.
    """
    xattrs = dict(metadata.xattrs)
    for key, value in xattrs.items():
        if key in ACLS:
            xattrs[key] = _map_acl(value, convert)
        elif key == CAPABILITY:
            xattrs[key] = _map_capability(value, convert)
    return metadata._replace(uid=convert(metadata.uid), gid=convert(metadata.gid), xattrs=xattrs)


def _map_acl(value: bytes, convert: Callable[[int], int]) -> bytes:
    return value[:_ACL_HEADER_BYTES] + b"".join(
        _ACL_ENTRY.pack(tag, allowed, convert(who) if tag in _ACL_TAGS_WITH_IDS else who)
        for tag, allowed, who in _ACL_ENTRY.iter_unpack(value[_ACL_HEADER_BYTES:])
    )


def _map_capability(value: bytes, convert: Callable[[int], int]) -> bytes:
    """Convert the root id of a capability. Revision 3 names one, and revision 2 means id 0."""
    if len(value) == _CAPABILITY_2.size:
        value += bytes(4)
    magic, sets, root = _CAPABILITY_3.unpack(value)
    effective = magic & _CAPABILITY_EFFECTIVE
    if root := convert(root):
        return _CAPABILITY_3.pack(3 << 24 | effective, sets, root)
    return _CAPABILITY_2.pack(2 << 24 | effective, sets)
