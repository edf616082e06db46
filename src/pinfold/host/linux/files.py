"""Closes descriptors, and reaches Unix sockets at long paths."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path


@contextlib.contextmanager
def closing_fd(fd: int) -> Iterator[int]:
    try:
        yield fd
    finally:
        os.close(fd)


@contextlib.contextmanager
def short_address(path: Path) -> Iterator[str]:
    """Give a short name for a socket. An address has 107 bytes, and PINFOLD_HOME may be longer."""
    with closing_fd(os.open(path.parent, os.O_PATH)) as directory:
        yield f"/proc/self/fd/{directory}/{path.name}"
