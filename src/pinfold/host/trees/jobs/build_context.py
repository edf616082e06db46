"""Applies a client's changes to the copy of a build's context, and to the listing beside it."""

import contextlib
import hashlib
import json
import os
import stat
import sys
from typing import Any

from pinfold.host.trees.jobs.cursor import Cursor
from pinfold.host.trees.jobs.remove import remove_entry
from pinfold.model.errors import InvalidRequestError, TooLargeError
from pinfold.model.io import tar
from pinfold.model.protocol.context_upload import REMOVED, STAMP
from pinfold.model.units import MIB, format_size

_PATH_MAX, _NAME_MAX, _STAMP_MAX = 4095, 255, 128
_MAX_LISTED_CHARACTERS = 64 * MIB
_TYPES = {tar.FILE: stat.S_IFREG, tar.DIRECTORY: stat.S_IFDIR, tar.SYMLINK: stat.S_IFLNK}
_ADVICE = "Leave out what the build does not need, with .dockerignore."


def apply_changes(root: str, listing: str, owner: int, max_bytes: int, max_entries: int) -> None:
    """Read the changes from stdin. No link is followed, and every entry belongs to `owner`."""
    entries: dict[str, list[Any]] = {}
    with contextlib.suppress(FileNotFoundError), open(listing, "rb") as old:
        entries = json.loads(old.read())
    reader = tar.Reader(sys.stdin.buffer.read, quirks=tar.Quirk.NONE)
    with Cursor(root) as cursor:
        tree = _Tree(cursor, entries, owner, max_bytes, max_entries)
        try:
            for header in reader:
                tree.apply(header, reader)
            reader.check_end()
        except tar.TarError as error:
            raise _refusal(f"is not a whole tar archive ({error})") from None
    with open(listing, "wb") as new:
        new.write(json.dumps(entries, separators=(",", ":")).encode())


class _Tree:
    """Changes the files and their listing together, within limits."""

    def __init__(
        self,
        cursor: Cursor,
        entries: dict[str, list[Any]],
        owner: int,
        max_bytes: int,
        max_entries: int,
    ) -> None:
        self._cursor = cursor
        self._entries = entries
        """The mode, size, checksum, link target and stamp of each path."""
        self._owner = owner
        self._max_entries = max_entries
        self._max_bytes = max_bytes
        self._bytes = self._characters = 0
        for path, entry in entries.items():
            self._count(path, entry, 1)

    def apply(self, header: tar.Header, content: tar.Reader) -> None:
        path = os.fsdecode(header.path).removesuffix("/")
        *parents, name = _names_in(path)
        cursor = self._cursor
        has_parent = cursor.names == parents or cursor.jump(parents)
        if REMOVED in header.records:
            if has_parent:
                self._remove(name)
            return
        if not has_parent:
            raise _refusal(f"has {path[:200]!r}, which is not in a directory of it")
        if header.kind not in _TYPES or header.is_sparse:
            raise _refusal(f"has {path[:200]!r}, which is no plain file, directory or symlink")
        kind, found = _TYPES[header.kind], cursor.find(name)
        stays = kind == stat.S_IFDIR and found is not None and stat.S_ISDIR(found.st_mode)
        if stays:
            self._unlist(path)
        elif found:
            self._remove(name)
        target = os.fsdecode(header.link) if kind == stat.S_IFLNK else ""
        if kind == stat.S_IFLNK and (not 0 < len(header.link) <= _PATH_MAX or "\0" in target):
            raise _refusal(f"has the symlink {path[:200]!r}, whose target is not a path")
        mode = kind | (0o777 if target else stat.S_IMODE(header.mode & 0o7777))
        stamp = os.fsdecode(header.records.get(STAMP, b"")[:_STAMP_MAX])
        entry = self._entries[path] = [mode, header.data_bytes, "", target, stamp]
        self._count(path, entry, 1)
        self._check_limits()
        if kind == stat.S_IFREG:
            entry[2] = self._write(name, content)
        elif target:
            os.symlink(target, name, dir_fd=cursor.fd)
        elif not stays:
            os.mkdir(name, dir_fd=cursor.fd)
        os.chown(name, self._owner, self._owner, dir_fd=cursor.fd, follow_symlinks=False)
        if not target:
            os.chmod(name, stat.S_IMODE(mode), dir_fd=cursor.fd)
        mtime_ns = min(max(header.mtime_ns, 0), 2**63 - 1)
        os.utime(name, ns=(mtime_ns, mtime_ns), dir_fd=cursor.fd, follow_symlinks=False)

    def _write(self, name: str, content: tar.Reader) -> str:
        checksum = hashlib.sha256()
        with self._cursor.create(name) as file:
            while piece := memoryview(content.read(MIB)):
                checksum.update(piece)
                while piece:
                    piece = piece[file.write(piece) :]
        return checksum.hexdigest()

    def _remove(self, name: str) -> None:
        if self._cursor.find(name):
            for each, _, finished in self._cursor.walk(name):
                if not finished:
                    self._unlist("/".join([*self._cursor.names, each]))
            remove_entry(self._cursor, name)

    def _unlist(self, path: str) -> None:
        self._count(path, self._entries.pop(path), -1)

    def _count(self, path: str, entry: list[Any], sign: int) -> None:
        self._bytes += sign * entry[1]
        self._characters += sign * (len(path) + len(entry[3]))

    def _check_limits(self) -> None:
        if self._bytes > self._max_bytes:
            raise TooLargeError(
                f"The context is over {format_size(self._max_bytes)} (limits.upload in "
                f"config.toml). {_ADVICE}"
            )
        if len(self._entries) > self._max_entries or self._characters > _MAX_LISTED_CHARACTERS:
            raise TooLargeError(
                f"The context has over {self._max_entries:,} files, or over "
                f"{format_size(_MAX_LISTED_CHARACTERS)} of paths. {_ADVICE}"
            )


def _names_in(path: str) -> list[str]:
    names = path.split("/")
    is_plain = all(name not in ("", ".", "..") and "\0" not in name for name in names)
    fits = len(path) <= _PATH_MAX and all(len(os.fsencode(name)) <= _NAME_MAX for name in names)
    if not (is_plain and fits):
        raise _refusal(f"has {path[:200]!r}, which is not a plain relative path")
    return names


def _refusal(what: str) -> InvalidRequestError:
    return InvalidRequestError(f"The context {what}.", code="invalid_context")
