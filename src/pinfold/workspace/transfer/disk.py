"""Durable writes, and locks that end with their process."""

import os
import sys
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

CHUNK_BYTES = 1 << 20
_SYNCS_AT_ONCE = 64


def sync_directory(path: Path) -> None:
    if sys.platform != "win32":
        _sync_and_close(os.open(path, os.O_RDONLY))


def sync_directories(paths: Iterable[Path]) -> None:
    with ThreadPoolExecutor(_SYNCS_AT_ONCE) as pool:
        list(pool.map(sync_directory, paths))


def _sync_and_close(descriptor: int) -> None:
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


@contextmanager
def syncing() -> Iterator[Callable[[int], None]]:
    """Gives a function that takes a descriptor. Its file is durable once the block has ended.

    Syncs that wait together share a commit of the filesystem, and so take a fraction of the time.
    """
    pending = deque[Future[None]]()

    def sync_soon(descriptor: int) -> None:
        pending.append(pool.submit(_sync_and_close, os.dup(descriptor)))
        if len(pending) > _SYNCS_AT_ONCE:
            pending.popleft().result()

    with ThreadPoolExecutor(_SYNCS_AT_ONCE) as pool:
        yield sync_soon
    for each in pending:
        each.result()


def write_durably(path: Path, content: bytes) -> None:
    """The caller holds a lock that covers `path`."""
    draft = path.with_name(f"{path.name}.draft")
    with draft.open("wb") as file:
        file.write(content)
        file.flush()
        os.fsync(file.fileno())
    os.replace(draft, path)
    sync_directory(path.parent)


@contextmanager
def locked(path: Path) -> Iterator[None]:
    """Waits for whoever holds the lock, be it a process or a thread."""
    with path.open("ab") as file:
        if sys.platform == "win32":
            import errno
            import msvcrt

            while True:
                try:
                    msvcrt.locking(file.fileno(), msvcrt.LK_LOCK, 1)
                    break
                except OSError as error:
                    if error.errno != errno.EDEADLOCK:  # It gives up every ten seconds.
                        raise
        else:
            import fcntl

            fcntl.flock(file, fcntl.LOCK_EX)
        yield
