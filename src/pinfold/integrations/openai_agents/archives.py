"""Rewriting a workspace's tar, in either direction, into one that is safe to extract.

Nothing here touches a path on this machine: members only go from one open file to another.
"""

import tarfile
from collections.abc import Callable, Collection, Iterator
from pathlib import PurePosixPath
from typing import IO, cast

from pinfold.model.errors import InvalidRequestError, TooLargeError
from pinfold.model.units import GIB, format_size
from pinfold.sdk.files.unpacking import MAX_DEPTH, MAX_ENTRIES, MAX_HEADER_BYTES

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
    reader = _Reader(source)
    try:
        with (
            tarfile.open(fileobj=cast(IO[bytes], reader), mode="r:", encoding="utf-8") as old,
            tarfile.open(fileobj=target, mode="w:", encoding="utf-8") as new,
        ):
            copier = _Copier(old, new, owner)
            for member in _members(old, reader):
                path = _path(member.name)
                if not any(each in skip for each in (path, *path.parents)):
                    copier.copy(path, member)
    except (tarfile.TarError, ValueError, IndexError, OverflowError, RecursionError) as error:
        raise _refused("it is not a whole, uncompressed tar") from error
    target.seek(0)


class _Reader:
    """tarfile reads a header into memory, whatever size it claims."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file = file
        self.seek, self.tell = file.seek, file.tell
        self.allowance: int | None = MAX_HEADER_BYTES

    def read(self, size: int) -> bytes:
        if self.allowance is not None:
            if not 0 <= size <= self.allowance:
                raise _refused(f"a header is longer than {format_size(MAX_HEADER_BYTES)}")
            self.allowance -= size
        if len(data := self._file.read(size)) < size:
            raise tarfile.ReadError
        return data


def _members(archive: tarfile.TarFile, reader: _Reader) -> Iterator[tarfile.TarInfo]:
    for _ in range(MAX_ENTRIES + 1):
        reader.allowance = MAX_HEADER_BYTES
        member = archive.next()
        reader.allowance = None
        if member is None:
            # tarfile takes a damaged header for the end.
            reader.seek(archive.offset)
            if reader.read(tarfile.BLOCKSIZE) != bytes(tarfile.BLOCKSIZE):
                raise tarfile.ReadError
            return
        # Or they would be kept for as long as it is open.
        archive.members.clear()  # type: ignore[attr-defined]
        archive.pax_headers = {}
        yield member
    raise _too_many()


class _Copier:
    def __init__(
        self, old: tarfile.TarFile, new: tarfile.TarFile, owner: Callable[[int], int]
    ) -> None:
        self._old, self._new, self._owner = old, new, owner
        self._directories = {_ROOT}
        self._others: dict[PurePosixPath, tuple[int, int] | None] = {}
        """For a file, the offset and the size of its content."""

    def copy(self, path: PurePosixPath, member: tarfile.TarInfo) -> None:
        if member.isdev():
            return
        if path in self._others or (path in self._directories and not member.isdir()):
            raise _refused(f"{member.name!r} comes twice")
        for parent in reversed(path.parents):
            if parent in self._others:
                raise _refused(f"{member.name!r} leads through a symlink or a file")
            if parent not in self._directories:
                self._add(parent, member, tarfile.DIRTYPE, 0o755)
        if member.isdir():
            self._add(path, member, tarfile.DIRTYPE, member.mode & 0o3777)
        elif member.issym():
            if not 0 < len(member.linkname) < _MAX_PATH_BYTES or "\0" in member.linkname:
                raise _refused(f"{member.name!r} has no usable target")
            self._add(path, member, tarfile.SYMTYPE, 0o777)
        else:
            self._add(path, member, tarfile.REGTYPE, member.mode & 0o777, self._content(member))

    def _content(self, member: tarfile.TarInfo) -> tuple[int, int]:
        if member.islnk() and (linked := self._others.get(_path(member.linkname))):
            return linked
        if not member.isreg() or member.issparse() or member.size < 0:
            raise _refused(f"{member.name!r} is neither a plain file nor a link to one in it")
        return member.offset_data, member.size

    def _add(
        self,
        path: PurePosixPath,
        like: tarfile.TarInfo,
        kind: bytes,
        mode: int,
        content: tuple[int, int] | None = None,
    ) -> None:
        entry = tarfile.TarInfo("." if path == _ROOT else f"./{path}")
        entry.type, entry.mode, entry.mtime = kind, mode, int(like.mtime)
        entry.uid, entry.gid = self._owner(like.uid), like.gid
        entry.linkname = like.linkname if entry.issym() else ""
        offset, entry.size = content or (0, 0)
        require_room(self._new.offset + entry.size)
        if entry.isdir():
            self._directories.add(path)
        else:
            self._others[path] = content
        if len(self._directories) + len(self._others) > MAX_ENTRIES:
            raise _too_many()
        source = cast(IO[bytes], self._old.fileobj)
        source.seek(offset)
        self._new.addfile(entry, source)
        self._new.members.clear()  # type: ignore[attr-defined]


def require_room(size: int) -> None:
    if size > MAX_BYTES:
        raise _too_large(format_size(MAX_BYTES))


def _path(name: str) -> PurePosixPath:
    path = PurePosixPath(name)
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
