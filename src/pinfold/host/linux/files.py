"""These helpers close descriptors, use the kernel's small files, and name Unix sockets."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path

_LONGEST_ADDRESS = 107


@contextlib.contextmanager
def closing_fd(fd: int) -> Iterator[int]:
    try:
        yield fd
    finally:
        os.close(fd)


def read_small(path: str) -> bytes:
    """Read a file of /proc or /sys that has less than a page, in a third of `open`'s calls."""
    with closing_fd(os.open(path, os.O_RDONLY)) as fd:
        return os.read(fd, 4096)


def write_small(path: str, text: str) -> None:
    """Write to a file of /proc or /sys, which takes the whole text or fails."""
    with closing_fd(os.open(path, os.O_WRONLY)) as fd:
        os.write(fd, text.encode())


@contextlib.contextmanager
def short_address(path: Path) -> Iterator[str]:
    """Give a short name for a socket. An address has 107 bytes, and PINFOLD_HOME may be longer."""
    if len(os.fsencode(path)) <= _LONGEST_ADDRESS:
        yield str(path)
        return
    with closing_fd(os.open(path.parent, os.O_PATH)) as directory:
        yield f"/proc/self/fd/{directory}/{path.name}"
