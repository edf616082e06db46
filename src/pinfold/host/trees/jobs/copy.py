"""Makes exact copies of a tree, or of chosen paths in it."""

import contextlib
import errno
import fcntl
import os
import stat
from collections.abc import Callable, Iterator

from pinfold.host.trees.jobs.cursor import DIRECTORY, Cursor
from pinfold.host.trees.jobs.inodes import data_ranges, read_metadata, write_metadata
from pinfold.host.trees.jobs.remove import remove_entry

_FICLONE = 0x40049409
_CANNOT_SHARE = (errno.EOPNOTSUPP, errno.EXDEV, errno.EINVAL, errno.ENOTTY)
_STEP_BYTES = 4 << 20
_BLOCK_BYTES = 4096


def copy_all(source_root: str, target_root: str, spare_bytes: int) -> None:
    with Cursor(source_root) as source, Cursor(target_root) as target:
        with _copying(source, target, spare_bytes) as copier:
            for name in os.listdir(source.fd):
                copier.copy(name)
        _copy_metadata(source, target, ".", source.stat("."))


def copy_paths(source_root: str, target_root: str, paths: list[list[str]]) -> None:
    """Copy paths, none of which lies below another. One that passes through a symlink is absent."""
    with (
        Cursor(source_root) as source,
        Cursor(target_root) as target,
        _copying(source, target, 0) as copier,
    ):
        for *parents, name in paths:
            if target.jump(parents):
                remove_entry(target, name)
            if source.jump(parents) and source.find(name):
                _make_parents(source, target, parents)
                copier.copy(name)


def _make_parents(source: Cursor, target: Cursor, parents: list[str]) -> None:
    source.jump(target.names)
    for name in parents[len(target.names) :]:
        remove_entry(target, name)
        os.mkdir(name, 0o700, dir_fd=target.fd)
        _copy_metadata(source, target, name, source.stat(name))
        source.enter(name)
        target.enter(name)


def _copy_metadata(source: Cursor, target: Cursor, name: str, status: os.stat_result) -> None:
    write_metadata(target, name, read_metadata(source, name, status))


@contextlib.contextmanager
def _copying(source: Cursor, target: Cursor, spare_bytes: int) -> Iterator["_Copier"]:
    name = f".links-{os.urandom(16).hex()}"
    os.mkdir(name, 0o700, dir_fd=target.fd)
    links = os.open(name, DIRECTORY, dir_fd=target.fd)
    yield _Copier(source, target, links, spare_bytes)
    os.close(links)
    target.jump([])
    remove_entry(target, name)


class SpareRoom:
    """Ends a copy that would leave a disk with less than `spare_bytes` free."""

    def __init__(self, fd: int, spare_bytes: int) -> None:
        self._fd = fd
        self._spare_bytes = spare_bytes
        self._unchecked_bytes = _STEP_BYTES

    def spend(self, count: int = _BLOCK_BYTES) -> None:
        """Announce a write of `count` bytes, which is by default that of a new entry."""
        self._unchecked_bytes += count
        if self._spare_bytes and self._unchecked_bytes >= _STEP_BYTES:
            self._unchecked_bytes = 0
            disk = os.fstatvfs(self._fd)
            if disk.f_bavail * disk.f_frsize - count < self._spare_bytes:
                raise OSError(errno.ENOSPC, "The disk has too little room for a copy")


class _Copier:
    """Copies entries between two cursors, keeping hard links and the disk's spare room."""

    def __init__(self, source: Cursor, target: Cursor, links: int, spare_bytes: int) -> None:
        self._source = source
        self._target = target
        # Files with hard links still to copy are linked here, as paths may be too long to use.
        self._links = links
        self._names_to_come: dict[int, int] = {}
        self._room = SpareRoom(links, spare_bytes)

    def copy(self, top: str) -> None:
        """Copy `top` from the source's directory to the target's, where it must not exist."""
        for name, status, finished in self._source.walk(top):
            if finished:
                self._target.leave()
                _copy_metadata(self._source, self._target, name, status)
                continue
            self._room.spend()
            if stat.S_ISDIR(status.st_mode):
                os.mkdir(name, 0o700, dir_fd=self._target.fd)
                self._target.enter(name)
            elif self._names_to_come.get(status.st_ino):
                self._link(name, status.st_ino)
            else:
                self._copy_inode(name, status)

    def _link(self, name: str, inode: int) -> None:
        self._names_to_come[inode] -= 1
        waiting, here = str(inode), self._target.fd
        if self._names_to_come[inode]:
            os.link(waiting, name, src_dir_fd=self._links, dst_dir_fd=here, follow_symlinks=False)
        else:
            # Rename, since the file may already have as many links as the filesystem allows.
            os.rename(waiting, name, src_dir_fd=self._links, dst_dir_fd=here)

    def _copy_inode(self, name: str, status: os.stat_result) -> None:
        here = self._target.fd
        if stat.S_ISREG(status.st_mode):
            with self._source.open(name) as original, self._target.create(name) as copy:
                copy_content(original.fileno(), copy.fileno(), status.st_size, self._room.spend)
        elif stat.S_ISLNK(status.st_mode):
            os.symlink(os.readlink(name, dir_fd=self._source.fd), name, dir_fd=here)
        else:
            os.mknod(name, status.st_mode, status.st_rdev, dir_fd=here)
        _copy_metadata(self._source, self._target, name, status)
        if status.st_nlink > 1:
            waiting = str(status.st_ino)
            os.link(name, waiting, src_dir_fd=here, dst_dir_fd=self._links, follow_symlinks=False)
            self._names_to_come[status.st_ino] = status.st_nlink - 1


def copy_content(
    original: int, copy: int, size: int, before_write: Callable[[int], None] = lambda count: None
) -> None:
    """Copy a file's data and holes into an empty file, sharing blocks where that is possible."""
    if not size or _share_data(original, copy):
        return
    end = 0
    for start, end in data_ranges(original, size):
        os.lseek(copy, start, os.SEEK_SET)
        while start < end:
            count = min(end - start, _STEP_BYTES)
            before_write(count)
            if not (sent := os.sendfile(copy, original, start, count)):
                raise OSError(errno.ESTALE, "A file shrank while it was being copied")
            start += sent
    if end != size:
        os.ftruncate(copy, size)


def _share_data(original: int, copy: int) -> bool:
    try:
        fcntl.ioctl(copy, _FICLONE, original)
    except OSError as error:
        if error.errno not in _CANNOT_SHARE:
            raise
        return False
    return True
