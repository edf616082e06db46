"""Reads a build's context on this machine. It may be hostile, so no symlink is followed."""

import functools
import os
import stat
import time
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

from pinfold.model.build_context import MAX_ENTRIES, as_bytes, join, paths_read
from pinfold.model.dockerignore import DockerIgnore
from pinfold.model.errors import ConflictError, TooLargeError
from pinfold.model.io import tar
from pinfold.model.protocol.context_upload import REMOVED, STAMP
from pinfold.model.units import MIB

_KINDS = {stat.S_IFREG: tar.FILE, stat.S_IFDIR: tar.DIRECTORY, stat.S_IFLNK: tar.SYMLINK}
"""What is sent. A socket, a pipe or a device is left out."""
_OPEN = sum(getattr(os, flag, 0) for flag in ("O_RDONLY", "O_NOFOLLOW", "O_NONBLOCK", "O_BINARY"))
_SECOND_NS = 10**9
_TICK_NS = 20_000_000


class LocalEntry(NamedTuple):
    """An entry is a file, a directory or a symlink as it was when its directory was listed."""

    status: os.stat_result
    target: str

    @property
    def mode(self) -> int:
        return self.status.st_mode


class LocalContext:
    """Lists a directory, less what is ignored, as far as a build reads it."""

    def __init__(
        self, root: str, ignore: DockerIgnore, exclude: Callable[[str], bool] | None
    ) -> None:
        self._root = root
        self._ignore = ignore
        self._exclude = exclude
        self._entries: dict[str, LocalEntry] = {}
        self._children = functools.cache(self._list)

    def stamps(self, patterns: Iterable[str]) -> dict[str, str]:
        """Return the stamp of each path that the patterns reach."""
        began_ns = time.time_ns()
        if len(paths := paths_read(patterns, self._children)) > MAX_ENTRIES:
            raise TooLargeError(
                f"The context has over {MAX_ENTRIES:,} files. Leave out what the build does not "
                "need, with .dockerignore."
            )
        return {path: _stamp(self._entries[path].status, began_ns) for path in paths}

    def size_of(self, paths: Iterable[str]) -> int:
        found = (self._entries[path].status for path in paths)
        return sum(each.st_size for each in found if stat.S_ISREG(each.st_mode))

    def changes(self, removed: Iterable[str], changed: dict[str, str]) -> Iterator[bytes]:
        """Yield the tar that removes some paths and sends others, in pieces of about 1 MiB."""
        batch = bytearray()
        for piece in self._pieces(removed, changed):
            batch += piece
            if len(batch) >= MIB:
                yield bytes(batch)
                batch.clear()
        yield bytes(batch) + tar.END

    def _list(self, directory: str) -> dict[str, LocalEntry]:
        found = {}
        for name in os.listdir(os.path.join(self._root, directory)):
            if entry := self._entry(path := join(directory, name)):
                found[name] = self._entries[path] = entry
        return found

    def _entry(self, path: str) -> LocalEntry | None:
        is_ignored = self._ignore.excludes(path)
        if is_ignored and not self._ignore.may_include_below(path):
            return None
        if self._exclude and self._exclude(path):
            return None
        try:
            status = os.lstat(place := os.path.join(self._root, path))
            target = os.readlink(place) if stat.S_ISLNK(status.st_mode) else ""
        except FileNotFoundError:
            return None
        if is_ignored and not (stat.S_ISDIR(status.st_mode) and self._children(path)):
            return None
        return LocalEntry(status, target) if stat.S_IFMT(status.st_mode) in _KINDS else None

    def _pieces(self, removed: Iterable[str], changed: dict[str, str]) -> Iterator[bytes]:
        for path in removed:
            yield tar.encode(
                tar.Header(as_bytes(path), tar.FILE, 0, 0, 0, 0, 0, b"", {REMOVED: b"1"})
            )
        for path in sorted(changed):
            status, target = self._entries[path]
            kind = _KINDS[stat.S_IFMT(status.st_mode)]
            header = tar.Header(
                path=as_bytes(path),
                kind=kind,
                mode=stat.S_IMODE(status.st_mode),
                uid=0,
                gid=0,
                mtime_ns=status.st_mtime_ns,
                size=status.st_size if kind == tar.FILE else 0,
                link=as_bytes(target),
                records={STAMP: changed[path].encode()},
            )
            yield tar.encode(header)
            if header.size:
                yield from self._content(path, status)
                yield tar.padding(header.size)

    def _content(self, path: str, listed: os.stat_result) -> Iterator[bytes]:
        with open(os.open(os.path.join(self._root, path), _OPEN), "rb", buffering=0) as file:
            # If a directory on the way has become a symlink, this is some other file.
            left = listed.st_size if os.path.samestat(os.fstat(file.fileno()), listed) else -1
            while left > 0 and (piece := file.read(min(left, MIB))):
                left -= len(piece)
                yield piece
        if left:
            raise ConflictError(f"{path!r} changed while the context was being sent. Build again.")


def _stamp(status: os.stat_result, listed_at_ns: int) -> str:
    """Return a text that changes whenever the entry does, as git's index tells a change."""
    if stat.S_ISDIR(status.st_mode):
        return f"{status.st_mode:x}"
    fields = [status.st_mode, status.st_size, status.st_mtime_ns, status.st_ctime_ns, status.st_ino]
    # A second write within one tick of the filesystem's clock would leave the times as they are.
    tick_ns = _TICK_NS if status.st_ctime_ns % _SECOND_NS else 2 * _SECOND_NS
    if status.st_ctime_ns + tick_ns >= listed_at_ns:
        fields.append(listed_at_ns)
    return ".".join(f"{each:x}" for each in fields)
