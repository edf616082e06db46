"""Builds a tree from the untrusted tar on standard input. `trees.archive` describes the format."""

import contextlib
import errno
import os
import stat
import struct
import sys
from array import array
from collections.abc import Callable, Iterator

from pinfold.host.ids import IdRange
from pinfold.host.trees.jobs import records
from pinfold.host.trees.jobs.cursor import Cursor
from pinfold.host.trees.jobs.inodes import (
    ACLS,
    CAPABILITY,
    DEFAULT_ACL,
    ENTRY_BYTES,
    Metadata,
    map_ids,
    read_xattr,
    write_metadata,
)
from pinfold.host.trees.jobs.sharing import copy_range
from pinfold.model.errors import InvalidRequestError, TooLargeError
from pinfold.model.io import tar

_CHUNK_BYTES = 1 << 20
_DISK_BLOCK_BYTES = 4096
_MAX_HEADER_BYTES = 32 << 20
_PATH_MAX = 4096
_KEPT_XATTRS = ("user.", CAPABILITY, *ACLS)
_FILE_TYPES = {
    tar.FILE: stat.S_IFREG,
    tar.HARD_LINK: 0,
    tar.SYMLINK: stat.S_IFLNK,
    tar.DIRECTORY: stat.S_IFDIR,
    tar.FIFO: stat.S_IFIFO,
}
_NOT_THE_ARCHIVES_FAULT = (errno.ENOSPC, errno.EDQUOT, errno.EIO, errno.EROFS, errno.ENOMEM)


def unpack(
    root: str,
    bases: list[int],
    layer: bool,
    max_bytes: int,
    earlier: str | None = None,
    max_header_bytes: int = _MAX_HEADER_BYTES,
    brief: bool = False,
) -> None:
    with (
        Cursor(root) as cursor,
        Cursor(root) as linked,
        Cursor(earlier) if earlier else contextlib.nullcontext() as behind,
        open(sys.stdin.fileno(), "rb", _CHUNK_BYTES, closefd=False) as stream,
    ):
        reader = tar.Reader(stream.read, max_header_bytes, quirks=tar.Quirk.NONE)
        unpacker = _Unpacker(reader, cursor, linked, behind, IdRange(*bases), layer, max_bytes)
        try:
            unpacker.add_all(brief)
        except tar.CutShortError:
            raise InvalidRequestError(
                "The archive is cut short. Export or upload it again."
            ) from None
        except tar.HeaderTooLargeError as error:
            raise TooLargeError(f"The archive is refused: {error}.") from None
        except tar.TarError as error:
            raise InvalidRequestError(f"The archive is not valid tar: {error}.") from None


class _Position:
    """A position moves a cursor from path to path by the fewest steps.

    With `make_missing`, it restores each directory's mtime on leaving. It also removes the default
    ACL until then, since a new entry may have no room for the two copies that it would inherit.
    """

    def __init__(self, cursor: Cursor, make_missing: Callable[[str], None] | None) -> None:
        self._cursor = cursor
        self._make_missing = make_missing
        self._prefix = b""
        self._kept = [self._set_aside()]

    def go_to_parent(self, path: bytes) -> str:
        """Go to the directory that holds `path`, and return its last name, or `.` for the top."""
        if path.startswith(b"/"):
            raise ValueError("its path is absolute")
        path = path.removeprefix(b"./").removesuffix(b"/")
        if path in (b"", b"."):
            self._ascend(b"")
            return "."
        self._ascend(path)
        *parents, name = _plain_names(path[len(self._prefix) :])
        for parent in parents:
            if self._make_missing and not self._cursor.find(parent):
                self._make_missing(parent)
            if not self._cursor.try_enter(parent):
                raise ValueError("its path leads through something that is not a directory")
            self._prefix += os.fsencode(parent) + b"/"
            self._kept.append(self._set_aside())
        return name

    def note_metadata(self) -> None:
        self._kept[-1] = self._set_aside()

    def finish(self) -> None:
        self._ascend(b"")
        self._put_back()

    def _ascend(self, path: bytes) -> None:
        while not path.startswith(self._prefix):
            self._put_back()
            self._prefix = self._prefix[: -len(os.fsencode(self._cursor.leave())) - 1]

    def _set_aside(self) -> tuple[int, bytes | None]:
        if acl := read_xattr(self._cursor.fd, DEFAULT_ACL) if self._make_missing else None:
            os.removexattr(self._cursor.fd, DEFAULT_ACL)
        return self._cursor.stat(".").st_mtime_ns, acl

    def _put_back(self) -> None:
        mtime_ns, acl = self._kept.pop()
        if acl:
            os.setxattr(self._cursor.fd, DEFAULT_ACL, acl)
        if self._make_missing:
            os.utime(self._cursor.fd, ns=(mtime_ns, mtime_ns))


class _Unpacker:
    """Checks each entry of the archive and makes it, within a budget of bytes."""

    def __init__(
        self,
        reader: tar.Reader,
        cursor: Cursor,
        linked: Cursor,
        earlier: Cursor | None,
        ids: IdRange,
        layer: bool,
        max_bytes: int,
    ) -> None:
        self._reader = reader
        self._cursor = cursor
        self._linked = linked
        self._position = _Position(cursor, self._make_parent)
        self._linked_position = _Position(linked, None)
        self._earlier = earlier and (earlier, _Position(earlier, None))
        self._ids = ids
        self._layer = layer
        self._max_bytes = max_bytes
        self._spent_bytes = 0

    def add_all(self, brief: bool) -> None:
        before = b""
        for header in self._reader:
            try:
                if brief and (same := header.records.get(records.SAME_START)):
                    header = header._replace(path=before[: _decimal(same)] + header.path)
                before = header.path
                self._add(header)
            except (ValueError, OverflowError, struct.error, OSError) as error:
                if isinstance(error, OSError) and error.errno in _NOT_THE_ARCHIVES_FAULT:
                    raise
                reason = error.strerror if isinstance(error, OSError) else error
                path = repr(header.path[-200:]).removeprefix("b")
                raise InvalidRequestError(f"The archive's {path} is refused: {reason}.") from None
        self._reader.check_end()
        self._position.finish()

    def _add(self, header: tar.Header) -> None:
        if header.kind in tar.DEVICES:
            raise ValueError("it is a device")
        if header.kind not in _FILE_TYPES:
            raise ValueError(f"its type {header.kind!r} is unknown")
        if header.size and header.kind != tar.FILE:
            raise ValueError("only files have data")
        metadata = self._metadata(header)
        attribute_bytes = sum(len(key) + len(value) for key, value in metadata.xattrs.items())
        link_bytes = len(header.link) if header.kind == tar.SYMLINK else 0
        self._spend(max(header.size + link_bytes, ENTRY_BYTES) + attribute_bytes)
        name = self._position.go_to_parent(header.path)
        kind = header.records.get(records.KIND)
        if self._layer and name.startswith(records.WHITEOUT_PREFIX) and kind in (None, b"whiteout"):
            self._add_marker(name, header)
        elif header.kind == tar.HARD_LINK:
            self._add_link(name, header.link)
        elif header.records.get(records.SHARED) == records.SHARED_INODE:
            there, here = self._earlier_parent(header).fd, self._cursor.fd
            os.link(name, name, src_dir_fd=there, dst_dir_fd=here, follow_symlinks=False)
        else:
            self._make(name, header)
            write_metadata(self._cursor, name, metadata)
            if name == ".":
                self._position.note_metadata()

    def _metadata(self, header: tar.Header) -> Metadata:
        xattrs = {}
        for key, value in header.records.items():
            if key.startswith((tar.XATTR + b"trusted.", b"LIBARCHIVE.xattr.trusted.")):
                raise ValueError("it has a trusted.* attribute")
            name = os.fsdecode(records.xattr_name(key))
            if key.startswith(tar.XATTR) and name.startswith(_KEPT_XATTRS):
                xattrs[name] = value
        if (redirect := header.records.get(records.REDIRECT)) is not None:
            if not self._layer or header.kind != tar.DIRECTORY:
                raise ValueError("only a layer's directories can have been renamed")
            xattrs[records.REDIRECT_XATTR] = _checked_redirect(redirect)
        mode = _FILE_TYPES[header.kind] | header.mode & 0o7777
        metadata = Metadata(mode, header.uid, header.gid, header.mtime_ns, header.mtime_ns, xattrs)
        return map_ids(metadata, self._shift)

    def _make(self, name: str, header: tar.Header) -> None:
        here = self._cursor.fd
        if header.kind == tar.DIRECTORY:
            existing = self._cursor.find(name)
            if not existing or not stat.S_ISDIR(existing.st_mode):
                os.mkdir(name, 0o700, dir_fd=here)
        elif header.kind == tar.SYMLINK:
            os.symlink(header.link, name, dir_fd=here)
        elif header.kind == tar.FIFO:
            is_socket = header.records.get(records.KIND) == b"socket"
            os.mknod(name, stat.S_IFSOCK if is_socket else stat.S_IFIFO, dir_fd=here)
        else:
            with self._cursor.create(name) as file:
                self._fill(file.fileno(), header)
                if records.SHARED in header.records:
                    self._fill_shared(file.fileno(), name, header)

    def _make_parent(self, name: str) -> None:
        self._spend(ENTRY_BYTES)
        os.mkdir(name, 0o700, dir_fd=self._cursor.fd)
        root, now = self._ids.base, self._cursor.stat(name).st_mtime_ns
        write_metadata(self._cursor, name, Metadata(stat.S_IFDIR | 0o755, root, root, now, now, {}))

    def _add_marker(self, name: str, header: tar.Header) -> None:
        if header.kind != tar.FILE or header.size:
            raise ValueError("a whiteout must be an empty file")
        if name == records.OPAQUE_NAME and records.KIND not in header.records:
            os.setxattr(self._cursor.fd, records.OPAQUE_XATTR, b"y")
        else:
            hidden = name.removeprefix(records.WHITEOUT_PREFIX)
            os.mknod(hidden, stat.S_IFCHR, 0, dir_fd=self._cursor.fd)

    def _add_link(self, name: str, path: bytes) -> None:
        first = self._linked_position.go_to_parent(path)
        there, here = self._linked.fd, self._cursor.fd
        os.link(first, name, src_dir_fd=there, dst_dir_fd=here, follow_symlinks=False)

    def _fill(self, fd: int, header: tar.Header) -> None:
        ranges = array("q", (0, header.size))
        if header.is_sparse:
            size = _decimal(header.records.get(tar.SPARSE + b"realsize", b""))
            ranges = self._read_layout(header, size)
            os.ftruncate(fd, size)
        for start, length in zip(ranges[::2], ranges[1::2], strict=True):
            end = start + length
            while start < end:
                chunk = self._reader.read(min(end - start, _CHUNK_BYTES))
                while chunk:
                    written = os.pwrite(fd, chunk, start)
                    start, chunk = start + written, chunk[written:]

    def _fill_shared(self, fd: int, name: str, header: tar.Header) -> None:
        with self._earlier_parent(header).open(name) as source:
            for span in header.records[records.SHARED].split(b","):
                start, end = map(_decimal, span.split(b"-"))
                self._spend(max(0, end - start))
                copy_range(source.fileno(), fd, start, end)

    def _earlier_parent(self, header: tar.Header) -> Cursor:
        """Go to the directory in which the earlier tree has the file at this entry's path."""
        if not self._earlier:
            raise ValueError("it is part of a backup, and needs another tree of that")
        cursor, position = self._earlier
        if not stat.S_ISREG(cursor.stat(position.go_to_parent(header.path)).st_mode):
            raise ValueError("the earlier tree has no such file")
        return cursor

    def _read_layout(self, header: tar.Header, size: int) -> "array[int]":
        """Read a sparse file's map, and return the start and length of each range in turn."""
        if header.records.get(tar.SPARSE + b"major") != b"1":
            raise ValueError("only sparse format 1.0 is known")
        unread = header.size

        def read_numbers() -> Iterator[int]:
            nonlocal unread
            rest = b""
            while len(rest) < tar.BLOCK and unread >= tar.BLOCK:
                unread -= tar.BLOCK
                *lines, rest = (rest + self._reader.read(tar.BLOCK)).split(b"\n")
                yield from map(_decimal, lines)
            raise ValueError("its map of holes has no end")

        numbers = read_numbers()
        ranges = array("q")
        end = 0
        for _ in range(next(numbers)):
            start, length = next(numbers), next(numbers)
            if start < end or start + length > size:
                raise ValueError("its map of holes is out of order")
            end = start + length
            if length:
                ranges.extend((start, length))
                # Scattered single bytes take a block each.
                self._spend(max(0, _DISK_BLOCK_BYTES - length))
        if sum(ranges[1::2]) != unread:
            raise ValueError("its map of holes does not match its data")
        return ranges

    def _shift(self, sandbox_id: int) -> int:
        if sandbox_id < 0:
            raise ValueError("an id is malformed")
        if sandbox_id >= self._ids.size:
            raise ValueError(f"the id {sandbox_id} is above {self._ids.size - 1}")
        return self._ids.on_host(sandbox_id)

    def _spend(self, count: int) -> None:
        self._spent_bytes += count
        if self._spent_bytes > self._max_bytes:
            raise TooLargeError(
                f"The archive holds more than the limit of {self._max_bytes} bytes."
            )


def _decimal(digits: bytes) -> int:
    if not digits.isdigit() or len(digits) > 19:
        raise ValueError("a number is malformed")
    return int(digits)


def _plain_names(path: bytes) -> list[str]:
    names = os.fsdecode(path).split("/")
    if b"\0" in path or not {"", ".", ".."}.isdisjoint(names):
        raise ValueError("a path has '..', '.' or an empty name in it")
    return names


def _checked_redirect(redirect: bytes) -> bytes:
    names = _plain_names(redirect.removeprefix(b"/"))
    if len(redirect) >= _PATH_MAX or (len(names) > 1 and not redirect.startswith(b"/")):
        raise ValueError("its redirect is neither a name nor an absolute path")
    return redirect
