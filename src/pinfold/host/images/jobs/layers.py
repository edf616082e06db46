"""Applies layers to the tree at `/`, as sandbox root."""

import contextlib
import errno
import os
import stat
import sys
from collections.abc import Iterator

from pinfold.host.ids import IdRange
from pinfold.host.images.jobs.rootfs import Rootfs
from pinfold.host.images.jobs.streams import (
    Allowance,
    Decompressed,
    Hashed,
    Metered,
    Slice,
    copy,
    size_complaint,
)
from pinfold.host.images.jobs.tar import Member, clean_name, quoted, reading_tar
from pinfold.host.trees.jobs.records import OPAQUE_NAME, WHITEOUT_PREFIX
from pinfold.model.errors import InvalidRequestError
from pinfold.model.io import tar

_AUFS_PRIVATE = ".wh..wh."
_NOBODY = 65534
_KEPT_XATTRS = ("user.", "security.capability", "system.posix_acl_")
_OVERLAY_XATTRS = ("user.overlay.", "user.fuseoverlayfs.")
_LAYER_FAULTS = {
    errno.E2BIG,
    errno.EEXIST,
    errno.EINVAL,
    errno.EISDIR,
    errno.ELOOP,
    errno.EMLINK,
    errno.ENAMETOOLONG,
    errno.ENOENT,
    errno.ENOTDIR,
    errno.EPERM,
    errno.EACCES,
    errno.ERANGE,
}


def apply_layers(layers: list[tuple[int, str | None, str]], cwd: str, max_bytes: int) -> int:
    """Apply and verify the layers on standard input, and return the size of the tree.

    Each is given by its length, its digest if one is known, and its diff id.
    """
    rootfs = Rootfs()
    unpacked = Allowance(max_bytes, size_complaint(max_bytes))
    for number, (length, digest, diff_id) in enumerate(layers, 1):
        blob = Hashed(Slice(sys.stdin.buffer, length))
        expanded = Hashed(Metered(Decompressed(blob), unpacked))
        rootfs.begin_layer()
        with reading_tar(expanded) as members:
            for member in members:
                rootfs.entries.spend(1)
                with _blaming(f"The entry {quoted(member.name)} of layer {number}"):
                    _apply(rootfs, member)
        for actual, claimed in ((expanded.finish(), diff_id), (blob.finish(), digest)):
            if claimed not in (actual, None):
                raise InvalidRequestError(
                    f"Layer {number} has the digest {actual}, but the image claims {claimed}. "
                    "It is damaged or forged: get the image again from its source."
                )
    with _blaming(f"The working directory {quoted(cwd)}"):
        rootfs.directory(cwd.lstrip("/"))
    return rootfs.finish()


@contextlib.contextmanager
def _blaming(subject: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno not in _LAYER_FAULTS:
            raise
        raise InvalidRequestError(
            f"{subject} cannot be made: {error.strerror}. Correct it and build the image again."
        ) from None


def _apply(rootfs: Rootfs, member: Member) -> None:
    parent, _, leaf = member.name.rpartition("/")
    if f"/{_AUFS_PRIVATE}" in f"/{parent}":
        return
    if leaf.startswith(WHITEOUT_PREFIX):
        _apply_whiteout(rootfs, parent, leaf)
    elif leaf or member.header.kind == tar.DIRECTORY:
        _create(rootfs, member)
    else:
        raise OSError(errno.EINVAL, "the root must be a directory")


def _create(rootfs: Rootfs, member: Member) -> None:
    header = member.header
    path = rootfs.vacate(member.name, keep_directory=header.kind == tar.DIRECTORY)
    if header.kind == tar.DIRECTORY:
        with contextlib.suppress(FileExistsError):
            os.mkdir(path, 0o700)
        rootfs.date_directory(path, member.mtime)
    elif header.is_file:
        with open(path, "xb") as file:
            copy(member.content, file)
    elif header.kind == tar.SYMLINK:
        os.symlink(member.link, path)
    elif header.kind == tar.FIFO:
        os.mkfifo(path)
    elif header.kind == tar.HARD_LINK:
        os.link("/" + clean_name(member.link), path, follow_symlinks=False)
        # The inode has its metadata already, and other images may share it.
        return
    elif header.kind in tar.DEVICES:
        # Left out, not refused: many old images hold a /dev, which every sandbox covers.
        return
    else:
        raise OSError(errno.EINVAL, f"its type {header.kind!r} is unknown")
    _set_metadata(path, member)


def _apply_whiteout(rootfs: Rootfs, parent: str, marker: str) -> None:
    try:
        directory = rootfs.directory(parent)
    except NotADirectoryError:
        return  # A file has replaced the directory, so all that was in it is gone.
    hidden = marker.removeprefix(WHITEOUT_PREFIX)
    if marker == OPAQUE_NAME:
        rootfs.hide(directory, only_content=True)
    elif hidden in ("", ".", ".."):
        raise OSError(errno.EINVAL, "a whiteout must name a file")
    else:
        rootfs.hide(os.path.join(directory, hidden))


def _set_metadata(path: str, member: Member) -> None:
    header = member.header
    uid, gid, mode = header.uid, header.gid, header.mode & 0o7777
    if not 0 <= uid < IdRange.size:
        uid, mode = _NOBODY, mode & ~stat.S_ISUID
    if not 0 <= gid < IdRange.size:
        gid, mode = _NOBODY, mode & ~stat.S_ISGID
    # The owner comes first, because changing it clears set-id bits and capabilities.
    os.chown(path, uid, gid, follow_symlinks=False)
    if header.kind != tar.SYMLINK:
        os.chmod(path, mode)
    if header.is_file or header.kind == tar.DIRECTORY:
        for key, value in header.records.items():
            name = os.fsdecode(key.removeprefix(tar.XATTR)) if key.startswith(tar.XATTR) else ""
            if name.startswith(_KEPT_XATTRS) and not name.startswith(_OVERLAY_XATTRS):
                _set_xattr(path, name, value)
    os.utime(path, (member.mtime, member.mtime), follow_symlinks=False)


def _set_xattr(path: str, name: str, value: bytes) -> None:
    try:
        os.setxattr(path, name, value)
    except OSError as error:
        if error.errno != errno.ENOTSUP:
            raise
