"""Writes a backup to a file that only root can read, replacing an old one only when complete."""

import contextlib
import os
import stat
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO

from pinfold.control.settings import Settings, load_settings
from pinfold.host.linux import btrfs
from pinfold.model.errors import InvalidRequestError, StorageFullError
from pinfold.model.io import durable
from pinfold.model.units import format_size


class FileSink:
    """Writes a backup to an open file. Raises if that would use the server's disk reserve."""

    def __init__(self, file: IO[bytes], home: Path, show: Callable[[str], None]) -> None:
        self.written_bytes = 0
        self._file = file
        self._show = show
        self._step = ""
        self._reserve_bytes = _reserve_bytes(home) if _shares_disk(file.fileno(), home) else 0

    async def write(self, data: bytes) -> None:
        if self._reserve_bytes:
            disk = os.fstatvfs(self._file.fileno())
            # Below its reserve, the server would refuse work, and then stop every sandbox.
            if disk.f_bavail * disk.f_frsize - len(data) < self._reserve_bytes:
                raise StorageFullError(
                    "It would leave the server's own disk less than its reserve of "
                    f"{format_size(self._reserve_bytes)}. Write the backup to another disk."
                )
        self._file.write(data)
        self.written_bytes += len(data)
        await self.report(self._step)

    async def report(self, step: str) -> None:
        self._step = step
        self._show(f"{step} ({format_size(self.written_bytes)} so far)")


@contextlib.contextmanager
def replacing(path: Path, home: Path) -> Iterator[IO[bytes]]:
    """Give a temporary file that durably replaces `path` if the block ends without an error."""
    if path.parent.resolve().is_relative_to(home):
        raise InvalidRequestError(
            f"{path} is in the home, and would be lost with it. Pick another."
        )
    if not path.parent.is_dir():
        raise InvalidRequestError(f"There is no directory {path.parent}. Make it first.")
    if os.path.lexists(path) and not stat.S_ISREG(path.lstat().st_mode):
        raise InvalidRequestError(
            f"{path} is a directory, a link or a device. Name a file, or - to write to stdout."
        )
    # Each draft that a killed backup left holds the keys, and may be very large.
    for draft in durable.drafts_of(path):
        with contextlib.suppress(OSError), durable.locked(draft, wait=False):
            draft.unlink()
    with contextlib.ExitStack() as in_use, durable.replacing(path) as file:
        with contextlib.suppress(OSError):  # Without locks, no draft counts as abandoned.
            in_use.enter_context(durable.locked(Path(file.name)))
        yield file


@contextlib.contextmanager
def given(file: IO[bytes]) -> Iterator[IO[bytes]]:
    """Make an open file private (a shell makes it public), and sync it after the block."""
    regular = stat.S_ISREG(os.fstat(file.fileno()).st_mode)
    if regular:
        with contextlib.suppress(PermissionError):  # FAT has no modes.
            os.fchmod(file.fileno(), 0o600)
    yield file
    file.flush()
    if regular:
        os.fsync(file.fileno())


def _shares_disk(fd: int, home: Path) -> bool:
    status = os.fstat(fd)
    if status.st_dev == home.stat().st_dev:
        return True
    # Each btrfs subvolume has a device number of its own.
    filesystem = stat.S_ISREG(status.st_mode) and btrfs.filesystem_id(home)
    directory = Path(f"/proc/self/fd/{fd}").resolve().parent
    return bool(filesystem) and directory.is_dir() and filesystem == btrfs.filesystem_id(directory)


def _reserve_bytes(home: Path) -> int:
    try:
        return load_settings(home).storage.reserve
    except InvalidRequestError:
        # A config.toml that was broken since the server started must not prevent a backup.
        return Settings().storage.reserve
