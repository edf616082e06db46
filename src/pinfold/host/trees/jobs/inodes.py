"""What an entry has besides its name: owner, mode, times, attributes and ranges of data."""

import errno
import os
import stat
from collections.abc import Iterator
from typing import NamedTuple

from pinfold.host.trees.jobs.cursor import Cursor

CAPABILITY = "security.capability"
DEFAULT_ACL = "system.posix_acl_default"
ACLS = ("system.posix_acl_access", DEFAULT_ACL)
ENTRY_BYTES = 512
"""The least that an entry counts for, so that empty files are not free."""

# The rest, such as SELinux labels and btrfs properties, belong to the host.
_CARRIED = ("user.", "trusted.", CAPABILITY, *ACLS)
_SYSTEM = (CAPABILITY, *ACLS, "trusted.overlay.opaque", "trusted.overlay.redirect")


class Metadata(NamedTuple):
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
    """Of a name in the working directory, or of a descriptor."""
    try:
        return os.getxattr(entry, key, follow_symlinks=isinstance(entry, int))
    except OSError as error:
        # Some kernels store an empty capability, which grants nothing, and then refuse to read it.
        malformed = key == CAPABILITY and error.errno == errno.EINVAL
        if not malformed and error.errno not in (errno.ENODATA, errno.EOPNOTSUPP):
            raise
        return None


def write_metadata(cursor: Cursor, name: str, metadata: Metadata) -> None:
    # First, because it clears setuid bits and file capabilities.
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
    """The start and end of each part of a file that is not a hole."""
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
    """Also moves the process there: the calls for attributes take no directory descriptor."""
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
