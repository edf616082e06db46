"""Turns local files into a tar stream, piece by piece, so that memory stays flat."""

import os
import stat
import tarfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import IO

from pinfold.model.units import MIB

_PIECE_BYTES = MIB
_KEEP_MODE_HEADER = "PINFOLD.keepmode"


def pack_stream(name: str, content: IO[bytes], *, start: int, mode: int | None) -> Iterator[bytes]:
    """Yield an archive of one file, which holds what follows `start` in `content`."""
    member = tarfile.TarInfo(name)
    member.size = max(0, content.seek(0, os.SEEK_END) - start)
    if mode is None:
        member.mode, member.pax_headers = 0o644, {_KEEP_MODE_HEADER: "1"}
    else:
        member.mode = mode
    content.seek(start)
    yield from _archive(_framed(member, _pieces(member, content)))


def pack_path(name: str, source: Path) -> Iterator[bytes]:
    """Yield an archive of a file or a tree, as `name`. No symlink but `source` is followed."""
    return _archive(_walk(name, source.resolve()))


def pack_members(members: Iterable[tuple[tarfile.TarInfo, Iterable[bytes]]]) -> Iterator[bytes]:
    """Yield an archive of members, each of which comes with all of its content."""
    return _archive(piece for member, content in members for piece in _framed(member, content))


def _walk(name: str, source: Path) -> Iterator[bytes]:
    pending = [(name, source)]
    while pending:
        name, path = pending.pop()
        status = path.lstat()
        member = tarfile.TarInfo(name)
        member.mode, member.mtime = status.st_mode & 0o777, int(status.st_mtime)
        if stat.S_ISREG(status.st_mode):
            member.size = status.st_size
            with path.open("rb") as content:
                yield from _framed(member, _pieces(member, content))
        elif stat.S_ISLNK(status.st_mode):
            member.type, member.linkname = tarfile.SYMTYPE, os.readlink(path)
            yield _header(member)
        elif stat.S_ISDIR(status.st_mode):
            member.type = tarfile.DIRTYPE
            if name:
                yield _header(member)
            prefix = f"{name}/" if name else ""
            children = sorted(os.listdir(path), reverse=True)
            pending += ((prefix + child, path / child) for child in children)


def _header(member: tarfile.TarInfo) -> bytes:
    return member.tobuf(tarfile.PAX_FORMAT, "utf-8", "surrogateescape")


def _framed(member: tarfile.TarInfo, content: Iterable[bytes]) -> Iterator[bytes]:
    yield _header(member)
    yield from content
    yield bytes(-member.size % tarfile.BLOCKSIZE)


def _pieces(member: tarfile.TarInfo, content: IO[bytes]) -> Iterator[bytes]:
    left = member.size
    while left:
        if not (piece := content.read(min(left, _PIECE_BYTES))):
            raise OSError(f"The source of {member.name} shrank while it was being read.")
        left -= len(piece)
        yield piece


def _archive(pieces: Iterable[bytes]) -> Iterator[bytes]:
    """Add the end marker, and batch small pieces: each costs a system call or a thread switch."""
    batch: list[bytes] = []
    size = 0
    for piece in pieces:
        batch.append(piece)
        if (size := size + len(piece)) >= _PIECE_BYTES:
            yield b"".join(batch)
            batch, size = [], 0
    yield b"".join([*batch, bytes(2 * tarfile.BLOCKSIZE)])
