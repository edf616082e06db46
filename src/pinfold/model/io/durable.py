"""Provides writes that survive a crash, and locks that end with their process, on every platform.

Clients import this at start-up, so it does without `tempfile`.
"""

import contextlib
import errno
import os
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import IO

_PRIVATE = 0o600
_DRAFT_SUFFIX = ".partial"
_CANNOT_SYNC = (errno.EACCES, errno.EINVAL, errno.ENOTSUP)
_WINDOWS_POLL_SECONDS = 0.05


def sync_directory(path: Path) -> None:
    """Make the names in a directory durable, wherever the system lets this user do that."""
    try:
        fd = os.open(path, os.O_RDONLY)  # Windows answers EACCES.
        try:
            os.fsync(fd)
        finally:
            os.close(fd)
    except OSError as error:
        if error.errno not in _CANNOT_SYNC:
            raise


@contextlib.contextmanager
def replacing(path: Path, *, mode: int = _PRIVATE, owner: int = -1) -> Iterator[IO[bytes]]:
    """Give a new file to write, which replaces `path` if the block ends without an error.

    After a crash `path` holds the old content or the new, whole. Until then the new file has a
    name of its own that starts with a dot, so writers need no lock. A symlink at `path` is
    replaced, not followed.
    """
    draft = path.with_name(f"{_draft_prefix(path)}{os.urandom(4).hex()}{_DRAFT_SUFFIX}")
    try:
        with open(draft, "xb", opener=lambda name, flags: os.open(name, flags, _PRIVATE)) as file:
            yield file
            file.flush()
            # Owner and mode are set only on request: FAT and some network filesystems refuse both.
            if sys.platform != "win32" and (mode, owner) != (_PRIVATE, -1):
                os.fchown(file.fileno(), owner, -1)
                os.fchmod(file.fileno(), mode)
            os.fsync(file.fileno())
        os.replace(draft, path)
    except BaseException as error:
        with contextlib.suppress(OSError):
            draft.unlink()
        if isinstance(error, OSError) and str(error.filename) == str(draft):
            raise OSError(error.errno, error.strerror, str(path)) from None
        raise
    sync_directory(path.parent)


def drafts_of(path: Path) -> Iterator[Path]:
    """Find the files that `replacing` is writing for `path`, or was writing when it was killed."""
    import glob

    return path.parent.glob(f"{glob.escape(_draft_prefix(path))}????????{_DRAFT_SUFFIX}")


def write_durably(path: Path, content: bytes, *, mode: int = _PRIVATE, owner: int = -1) -> None:
    """Replace `path` with `content`, with the guarantees of `replacing`."""
    with replacing(path, mode=mode, owner=owner) as file:
        file.write(content)


@contextlib.contextmanager
def locked(path: Path, *, wait: bool = True) -> Iterator[None]:
    """Lock `path` against other processes and threads, blocking until the lock is free.

    With `wait=False`, raise BlockingIOError instead of blocking.
    `path` is a file, which is made if it is missing, or (except on Windows) a directory.
    """
    as_file = os.O_RDWR | os.O_CREAT | getattr(os, "O_NOFOLLOW", 0)
    fd = os.open(path, os.O_RDONLY if path.is_dir() else as_file, _PRIVATE)
    try:
        with _holding(fd, wait):
            yield
    finally:
        os.close(fd)


def _draft_prefix(path: Path) -> str:
    return f".{path.name[:59]}."  # Even at four bytes a character, the draft's name fits in 255.


@contextlib.contextmanager
def _holding(fd: int, wait: bool) -> Iterator[None]:
    """Lock `fd`, then unlock it explicitly: after a mere close, a forked child keeps the lock."""
    if sys.platform == "win32":
        import msvcrt

        while True:  # Its own way of waiting gives up after ten seconds.
            try:
                msvcrt.locking(fd, msvcrt.LK_NBLCK, 1)
                break
            except PermissionError:
                if not wait:
                    raise BlockingIOError(errno.EAGAIN, "The lock is held") from None
                time.sleep(_WINDOWS_POLL_SECONDS)
        try:
            yield
        finally:
            msvcrt.locking(fd, msvcrt.LK_UNLCK, 1)
    else:
        import fcntl

        fcntl.flock(fd, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
        try:
            yield
        finally:
            fcntl.flock(fd, fcntl.LOCK_UN)
