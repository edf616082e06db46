"""Descriptors, locks and durable writes for files that Pinfold itself owns."""

import contextlib
import fcntl
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path


@contextlib.contextmanager
def closing_fd(fd: int) -> Iterator[int]:
    try:
        yield fd
    finally:
        os.close(fd)


@contextlib.contextmanager
def locked(path: Path) -> Iterator[None]:
    """Hold the lock on an existing file or directory, waiting for other processes."""
    with closing_fd(os.open(path, os.O_RDONLY)) as fd:
        fcntl.flock(fd, fcntl.LOCK_EX)
        yield


def sync_directory(path: Path) -> None:
    with closing_fd(os.open(path, os.O_RDONLY | os.O_DIRECTORY)) as fd:
        os.fsync(fd)


def write_durably(path: Path, content: bytes, *, mode: int = 0o600, owner: int = -1) -> None:
    """Replace `path`. After a crash it holds the old content or the new, whole."""
    fd, draft = tempfile.mkstemp(dir=path.parent, prefix=f".{path.name}.")
    try:
        with open(fd, "wb") as file:
            file.write(content)
            file.flush()
            os.fchown(fd, owner, -1)
            os.fchmod(fd, mode)
            os.fsync(fd)
        os.replace(draft, path)
    except BaseException:
        os.unlink(draft)
        raise
    sync_directory(path.parent)


@contextlib.contextmanager
def short_address(path: Path) -> Iterator[str]:
    """A socket's address has room for 107 bytes, and PINFOLD_HOME may be longer."""
    with closing_fd(os.open(path.parent, os.O_PATH)) as directory:
        yield f"/proc/self/fd/{directory}/{path.name}"
