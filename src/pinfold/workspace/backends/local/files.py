"""These functions read and write local files, and raise the errors that a sandbox would."""

import asyncio
import errno
import os
import stat
import uuid
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

from pinfold.model.errors import InvalidRequestError, NotFoundError, StorageFullError, TooLargeError
from pinfold.workspace.records import FileInfo, FileKind

_T = TypeVar("_T")
_KINDS: dict[int, FileKind] = {
    stat.S_IFREG: "file",
    stat.S_IFDIR: "directory",
    stat.S_IFLNK: "symlink",
}
_ERRORS = {
    errno.ENOENT: NotFoundError,
    errno.ENOTDIR: NotFoundError,
    errno.ENOSPC: StorageFullError,
}


async def at(path: str, action: Callable[[Path], _T]) -> _T:
    """Run `action` on `path` in a thread, and turn an `OSError` into a `PinfoldError`."""
    try:
        return await asyncio.to_thread(action, Path(path))
    except OSError as error:
        kind = _ERRORS.get(error.errno or 0, InvalidRequestError)
        raise kind(f"{path}: {error.strerror}.") from None


def describe(path: Path, *, follow: bool = True) -> FileInfo:
    status = path.stat(follow_symlinks=follow)
    kind = _KINDS.get(stat.S_IFMT(status.st_mode), "other")
    return FileInfo(path.name, kind, status.st_size, stat.S_IMODE(status.st_mode), status.st_mtime)


def entries(path: Path) -> list[FileInfo]:
    return [describe(path / name, follow=False) for name in sorted(os.listdir(path))]


def read(path: Path, max_size: int) -> bytes:
    _require_regular(path)
    with path.open("rb") as file:
        data = file.read(max_size + 1)
    if len(data) > max_size:
        raise TooLargeError(f"{path} is larger than {max_size:,} bytes.")
    return data


def write(path: Path, data: bytes) -> None:
    """Replace a file atomically. Overwrite it in place if it has hard links or another owner."""
    path = Path(os.path.realpath(path))
    path.parent.mkdir(parents=True, exist_ok=True)
    old = _require_regular(path) if os.path.lexists(path) else None
    if old and (old.st_nlink > 1 or old.st_uid != os.geteuid()):
        path.write_bytes(data)
        return
    draft = path.with_name(f".pinfold-{uuid.uuid4().hex}")
    try:
        with draft.open("xb") as file:
            if old:
                os.fchmod(file.fileno(), stat.S_IMODE(old.st_mode))
            file.write(data)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def _require_regular(path: Path) -> os.stat_result:
    status = path.stat()
    if not stat.S_ISREG(status.st_mode):
        raise InvalidRequestError(f"{path} is not a regular file.")
    return status
