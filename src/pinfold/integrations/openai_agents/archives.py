"""Rewrites a workspace's tar, in either direction, into one that is safe to extract.

Nothing here touches a path on this machine: members only go from one open file to another.
"""

import os
import tarfile
from collections.abc import Callable, Collection
from pathlib import PurePosixPath
from typing import IO

from pinfold.model.errors import InvalidRequestError, TooLargeError
from pinfold.model.io import tar
from pinfold.model.units import GIB, format_size
from pinfold.sdk.files.unpacking import MAX_DEPTH, MAX_ENTRIES

MAX_BYTES = 16 * GIB
_MAX_PATH_BYTES = 4096
_ROOT = PurePosixPath()


def rewrite(
    source: IO[bytes],
    target: IO[bytes],
    *,
    skip: Collection[PurePosixPath],
    owner: Callable[[int], int] = int,
) -> None:
    """Copy directories, files and symlinks, less what is in `skip`, and rewind `target`.

    Hard links become copies, since the SDK's other clients refuse them. Devices, FIFOs, setuid bits
    and extended headers are left out. Every member follows its parent, which is a directory.
    """
    old = tar.Reader(source.read)
    try:
        with tarfile.open(fileobj=target, mode="w:", encoding="utf-8") as new:
            copier = _Copier(source, new, owner)
            for count, header in enumerate(old):
                if count == MAX_ENTRIES:
                    raise _too_many()
                path = _path(header.path)
                if not any(each in skip for each in (path, *path.parents)):
                    copier.copy(path, header)
    except tar.HeaderTooLargeError as error:
        raise _refused(str(error)) from None
    except (tar.TarError, ValueError, OverflowError) as error:
        raise _refused("it is not a whole, uncompressed tar") from error
    target.seek(0)


class _Copier:
    """Adds the members of the source to the new archive, and remembers what each path holds."""

    def __init__(
        self, source: IO[bytes], new: tarfile.TarFile, owner: Callable[[int], int]
    ) -> None:
        self._source, self._new, self._owner = source, new, owner
        self._directories = {_ROOT}
        self._others: dict[PurePosixPath, tuple[int, int] | None] = {}
        """Each path that is not a directory, with the offset and size of a file's content."""
        start = source.tell()
        self._source_size = source.seek(0, os.SEEK_END)
        source.seek(start)

    def copy(self, path: PurePosixPath, header: tar.Header) -> None:
        """Copy the member whose data comes next in the source, keeping the source's position."""
        if header.kind in (*tar.DEVICES, tar.FIFO):
            return
        name, is_directory = _text(header.path), header.kind == tar.DIRECTORY
        if path in self._others or (path in self._directories and not is_directory):
            raise _refused(f"{name!r} comes twice")
        for parent in reversed(path.parents):
            if parent in self._others:
                raise _refused(f"{name!r} leads through a symlink or a file")
            if parent not in self._directories:
                self._add(parent, header, tar.DIRECTORY, 0o755)
        if is_directory:
            self._add(path, header, tar.DIRECTORY, header.mode & 0o3777)
        elif header.kind == tar.SYMLINK:
            if not 0 < len(_text(header.link)) < _MAX_PATH_BYTES or b"\0" in header.link:
                raise _refused(f"{name!r} has no usable target")
            self._add(path, header, tar.SYMLINK, 0o777)
        else:
            self._add(path, header, tar.FILE, header.mode & 0o777, self._content(header))

    def _content(self, header: tar.Header) -> tuple[int, int]:
        if header.kind == tar.HARD_LINK and (linked := self._others.get(_path(header.link))):
            return linked
        if not header.is_file or header.is_sparse:
            raise _refused(
                f"{_text(header.path)!r} is neither a plain file nor a link to one in it"
            )
        return self._source.tell(), header.size

    def _add(
        self,
        path: PurePosixPath,
        like: tar.Header,
        kind: bytes,
        mode: int,
        content: tuple[int, int] | None = None,
    ) -> None:
        entry = tarfile.TarInfo("." if path == _ROOT else f"./{path}")
        entry.type, entry.mode, entry.mtime = kind, mode, like.mtime_ns // 10**9
        entry.uid, entry.gid = self._owner(like.uid), like.gid
        entry.linkname = _text(like.link) if entry.issym() else ""
        offset, entry.size = content or (0, 0)
        require_room(self._new.offset + entry.size)
        if offset + entry.size > self._source_size:
            raise tar.CutShortError
        if entry.isdir():
            self._directories.add(path)
        else:
            self._others[path] = content
        if len(self._directories) + len(self._others) > MAX_ENTRIES:
            raise _too_many()
        position = self._source.tell()
        self._source.seek(offset)
        self._new.addfile(entry, self._source)
        self._source.seek(position)
        self._new.members.clear()  # type: ignore[attr-defined]


def require_room(size: int) -> None:
    if size > MAX_BYTES:
        raise _too_large(format_size(MAX_BYTES))


def _text(name: bytes) -> str:
    return name.decode(errors="surrogateescape")


def _path(spelled: bytes) -> PurePosixPath:
    path = PurePosixPath(name := _text(spelled))
    if len(name) >= _MAX_PATH_BYTES or len(path.parts) > MAX_DEPTH:
        raise _refused("a path is too long")
    if path.is_absolute() or ".." in path.parts or "\0" in name:
        raise _refused(f"{name!r} leads outside the workspace")
    return path


def _refused(why: str) -> InvalidRequestError:
    return InvalidRequestError(f"The workspace's archive is refused: {why}.", code="bad_archive")


def _too_many() -> TooLargeError:
    return _too_large(f"{MAX_ENTRIES:,} entries")


def _too_large(limit: str) -> TooLargeError:
    return TooLargeError(
        f'The workspace has more than {limit}. Use a drive, or workspace_persistence="snapshot".'
    )
