"""Writes what comes out of a sandbox to the local disk, treating all of it as hostile.

`tarfile` is not used: its extraction follows symlinks that are already in the destination,
and its filters differ between patch releases of Python.
"""

import io
import os
import re
import secrets
import stat
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from pinfold.model.errors import PinfoldError, TooLargeError
from pinfold.model.io import tar
from pinfold.model.units import KIB, format_size
from pinfold.sdk.content import require_replaceable

MAX_ENTRIES = 1_000_000
MAX_DEPTH = 256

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
    receive = _limited(receive, limit)
    archive = tar.Reader(_exact_reads(receive))
    destination.mkdir(parents=True, exist_ok=True)
    try:
        for count, header in enumerate(archive):
            if count == MAX_ENTRIES:
                raise TooLargeError(f"The download has more than {MAX_ENTRIES:,} entries.")
            _place(archive, header, destination)
    except (tar.TarError, ValueError) as error:
        raise _refused(f"it is malformed ({error})") from error
    while receive():  # The response may yet end in an error.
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


def _exact_reads(receive: Receive) -> Callable[[int], bytes]:
    """Return a function that reads as many bytes as it is asked for, until the response ends."""
    chunk = io.BytesIO()

    def read(size: int) -> bytes:
        nonlocal chunk
        pieces = [chunk.read(size)]
        while (size := size - len(pieces[-1])) and (data := receive()):
            pieces.append((chunk := io.BytesIO(data)).read(size))
        return b"".join(pieces)

    return read


def _place(archive: tar.Reader, header: tar.Header, root: Path) -> None:
    name, link = (each.decode(errors="surrogateescape") for each in (header.path, header.link))
    path = _locate(root, name)
    if path == root:
        if header.kind != tar.DIRECTORY:
            raise _refused("an entry has no name")
    elif header.kind == tar.DIRECTORY:
        _ensure_directory(path, header.mode & 0o777 | 0o700)
    elif header.is_sparse:
        raise _refused(f"{name!r} is not as large as it claims")
    elif header.is_file:
        _write(path, lambda: archive.read(_BUFFER_BYTES), header.mode, header.mtime_ns // 10**9)
    elif header.kind == tar.SYMLINK:
        with _replacing(path) as temporary:
            temporary.symlink_to(link)
    elif header.kind == tar.HARD_LINK:
        original = _locate(root, link)
        if not (os.path.lexists(original) and stat.S_ISREG(original.lstat().st_mode)):
            raise _refused(f"{name!r} is a hard link to something other than a file")
        with _replacing(path) as temporary:
            os.link(original, temporary)


def _locate(root: Path, name: str) -> Path:
    """Return the path of `name` in `root`, creating its parents and refusing symlinks among them.

    Each call checks the disk. A cache of created paths would be fooled by a file system that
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
    """Yield a temporary path, then rename it to `path`, replacing any file or symlink there."""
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
