"""Writing what comes out of a sandbox to the local disk. All of it is hostile.

tarfile only parses here. Its own extraction follows symlinks that are already in the destination,
and its filters differ between patch releases of Python.
"""

import os
import re
import secrets
import stat
import sys
import tarfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, cast

from pinfold.model.errors import PinfoldError, TooLargeError
from pinfold.model.units import KIB, MIB, format_size
from pinfold.sdk.content import require_replaceable

MAX_ENTRIES = 1_000_000
MAX_DEPTH = 256
MAX_HEADER_BYTES = MIB

_BUFFER_BYTES = 64 * KIB
_SPECIAL_ON_WINDOWS = r'(?is).*[\\:<>"|?*].*|.*[. ]|(con|prn|aux|nul|com\d|lpt\d|con\w+\$) *(\..*)?'

Receive = Callable[[], bytes]


def save_file(receive: Receive, destination: Path, *, mode: int, mtime: float, limit: int) -> None:
    """Replace `destination`, once all of the content has arrived."""
    require_replaceable(destination)
    destination.parent.mkdir(parents=True, exist_ok=True)
    _write(destination, _limited(receive, limit), mode, mtime)


def extract(receive: Receive, destination: Path, *, limit: int) -> None:
    """Merge a tar stream into the directory `destination`. Devices and FIFOs are left out."""
    source = _Reader(_limited(receive, limit))
    destination.mkdir(parents=True, exist_ok=True)
    try:
        source.start_header()
        with tarfile.open(
            fileobj=cast(IO[bytes], source), mode="r|", bufsize=_BUFFER_BYTES, encoding="utf-8"
        ) as archive:
            for member in _members(archive, source):
                _place(archive, member, destination)
    except (tarfile.TarError, ValueError, RecursionError) as error:
        raise _refused(f"it is malformed ({error})") from error
    # tarfile takes a stream that is cut between two members for a whole one.
    while source.read(MIB):
        pass


def _limited(receive: Receive, limit: int) -> Receive:
    received = 0

    def receive_within_limit() -> bytes:
        nonlocal received
        received += len(data := receive())
        if received > limit:
            raise TooLargeError(f"The download is larger than {format_size(limit)}.")
        return data

    return receive_within_limit


class _Reader:
    """A file-like view of a response, which enforces the limit on a header's size."""

    def __init__(self, receive: Receive) -> None:
        self._receive = receive
        self._unread = memoryview(b"")
        self._position = 0
        self._header_start: int | None = None

    def start_header(self) -> None:
        """tarfile reads a header into memory, whatever size it claims."""
        self._header_start = self._position

    def end_header(self) -> None:
        self._header_start = None

    def read(self, size: int) -> bytes:
        if not self._unread:
            self._unread = memoryview(self._receive())
        data, self._unread = bytes(self._unread[:size]), self._unread[size:]
        self._position += len(data)
        start = self._header_start
        if start is not None and self._position - start > MAX_HEADER_BYTES:
            raise _refused(f"a header is longer than {format_size(MAX_HEADER_BYTES)}")
        return data


def _members(archive: tarfile.TarFile, source: _Reader) -> Iterator[tarfile.TarInfo]:
    for _ in range(MAX_ENTRIES + 1):
        source.start_header()
        member = archive.next()
        source.end_header()
        if member is None:
            return
        # tarfile would keep these for as long as it is open.
        archive.members.clear()  # type: ignore[attr-defined]
        archive.pax_headers = {}
        yield member
    raise TooLargeError(f"The download has more than {MAX_ENTRIES:,} entries.")


def _place(archive: tarfile.TarFile, member: tarfile.TarInfo, root: Path) -> None:
    path = _locate(root, member.name)
    if path == root:
        if not member.isdir():
            raise _refused("an entry has no name")
    elif member.isdir():
        _ensure_directory(path, member.mode & 0o777 | 0o700)
    elif member.issparse() or member.size < 0:
        raise _refused(f"{member.name!r} is not as large as it claims")
    elif member.isreg():
        content = cast(IO[bytes], archive.extractfile(member))
        _write(path, lambda: content.read(_BUFFER_BYTES), member.mode, member.mtime)
    elif member.issym():
        with _replacing(path) as temporary:
            temporary.symlink_to(member.linkname)
    elif member.islnk():
        original = _locate(root, member.linkname)
        if not (os.path.lexists(original) and stat.S_ISREG(original.lstat().st_mode)):
            raise _refused(f"{member.name!r} is a hard link to something other than a file")
        with _replacing(path) as temporary:
            os.link(original, temporary)


def _locate(root: Path, name: str) -> Path:
    """The place of `name`, with nothing but real directories between it and `root`.

    The disk is asked every time. A record of what was made would be fooled by a file system that
    folds case or normalises Unicode.
    """
    parts = [part for part in name.split("/") if part not in ("", ".")]
    if name.startswith("/") or ".." in parts:
        raise _refused(f"{name!r} leads outside the destination")
    if len(parts) > MAX_DEPTH:
        raise _refused(f"it is more than {MAX_DEPTH} directories deep")
    if sys.platform == "win32" and any(re.fullmatch(_SPECIAL_ON_WINDOWS, part) for part in parts):
        raise _refused(f"{name!r} cannot be a name on Windows")
    path = root
    for part in parts[:-1]:
        _ensure_directory(path := path / part, 0o777)
    return path.joinpath(*parts[-1:])


def _ensure_directory(path: Path, mode: int) -> None:
    try:
        status = path.lstat()
    except FileNotFoundError:
        path.mkdir(mode)
        return
    is_junction = getattr(status, "st_reparse_tag", 0) == 0xA0000003
    if is_junction or not stat.S_ISDIR(status.st_mode):
        raise _refused(f"it has a directory where {str(path)!r} is a symlink or a file")


def _write(path: Path, read: Receive, mode: int, mtime: float) -> None:
    def create(name: str, flags: int) -> int:
        return os.open(name, flags, mode & 0o777)

    with _replacing(path) as temporary:
        with open(temporary, "xb", opener=create) as file:
            while data := read():
                file.write(data)
        with suppress(OverflowError, ValueError, OSError):
            os.utime(temporary, (mtime, mtime))


@contextmanager
def _replacing(path: Path) -> Iterator[Path]:
    """A name to build under. Renaming it replaces a symlink at `path` rather than following it."""
    temporary = path.with_name(f".pinfold-{secrets.token_hex(8)}")
    try:
        yield temporary
        temporary.replace(path)
    except OSError as error:
        if error.filename == str(temporary):
            raise OSError(error.errno, error.strerror, str(path)) from None
        raise
    finally:
        with suppress(OSError):
            temporary.unlink()


def _refused(why: str) -> PinfoldError:
    return PinfoldError(f"Refused the sandbox's archive: {why}.", code="unsafe_archive")
