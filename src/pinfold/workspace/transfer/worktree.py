"""Reading and writing the files of the local directory, never through a symlink."""

import errno
import os
import stat
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

from pinfold.model.errors import ConflictError
from pinfold.workspace.transfer.disk import CHUNK_BYTES
from pinfold.workspace.transfer.git.packs import WrongSizeError, blob_hash
from pinfold.workspace.transfer.records import Entry
from pinfold.workspace.transfer.safety.paths import parents

_ATTEMPTS = 5
_READ = os.O_RDONLY | sum(getattr(os, name, 0) for name in ("O_NOFOLLOW", "O_NONBLOCK", "O_BINARY"))
_JUNCTION = 0xA0000003

Sink = Callable[[int, Iterable[bytes]], str]
"""Takes a size and the content, and returns the content's id."""


def only_hash(size: int, chunks: Iterable[bytes]) -> str:
    digest = blob_hash(size)
    for chunk in chunks:
        digest.update(chunk)
    return digest.hexdigest()


def status(path: Path | str) -> os.stat_result | None:
    try:
        return os.lstat(path)
    except (FileNotFoundError, NotADirectoryError):
        return None
    except OSError as error:
        if error.errno != errno.ENAMETOOLONG:
            raise
        return None


def is_directory(found: os.stat_result | None) -> bool:
    if found is None:
        return False
    return stat.S_ISDIR(found.st_mode) and getattr(found, "st_reparse_tag", 0) != _JUNCTION


def obstacle(root: Path, path: str) -> str | None:
    """The symlink or file that stands where `path` needs a directory."""
    for parent in parents(path):
        if (found := status(f"{root}/{parent}")) is None:
            return None
        if not is_directory(found):
            return parent
    return None


def read_entry(root: Path, path: str, sink: Sink = only_hash) -> Entry | None:
    """The file or symlink at `path`, with its whole mode."""
    return None if obstacle(root, path) else read_file(f"{root}/{path}", sink)


def read_file(path: str, sink: Sink) -> Entry | None:
    """Reads again if the file changes meanwhile, so that no half-saved version is taken."""
    for _ in range(_ATTEMPTS):
        if (found := status(path)) is None:
            return None
        try:
            if stat.S_ISLNK(found.st_mode):
                target = os.fsencode(os.readlink(path))
                return Entry(stat.S_IFLNK, sink(len(target), [target]))
            if not stat.S_ISREG(found.st_mode):
                return None
            return Entry(found.st_mode, sink(found.st_size, _content(path, found)))
        except (WrongSizeError, FileNotFoundError):
            continue
    raise ConflictError(
        f"{path!r} keeps changing while it is read. Stop what writes it, or exclude it.",
        code="file_changing",
    )


def _content(path: str, before: os.stat_result) -> Iterator[bytes]:
    descriptor = os.open(path, _READ)
    try:
        left = before.st_size
        while left and (chunk := os.read(descriptor, min(left, CHUNK_BYTES))):
            left -= len(chunk)
            yield chunk
        after = os.fstat(descriptor)
    finally:
        os.close(descriptor)
    if left or (after.st_size, after.st_mtime_ns) != (before.st_size, before.st_mtime_ns):
        raise WrongSizeError


def write_new(path: Path, mode: int, chunks: Iterable[bytes], sync: Callable[[int], None]) -> None:
    """`sync` gets the file's descriptor. Its directory is left for the caller to sync."""
    if stat.S_ISLNK(mode):
        os.symlink(os.fsdecode(b"".join(chunks)), path)
    else:
        with open(path, "xb", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
            file.writelines(chunks)
            file.flush()
            os.chmod(path, stat.S_IMODE(mode))
            sync(file.fileno())


def umask() -> int:
    # It can be read only by setting it. Meanwhile, other threads err on the side of privacy.
    mask = os.umask(0o077)
    os.umask(mask)
    return mask
