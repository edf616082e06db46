"""Writes a tree to standard output as tar. `trees.archive` describes the format."""

import contextlib
import errno
import os
import stat
import sys
from typing import BinaryIO, NamedTuple

from pinfold.host.ids import IdRange
from pinfold.host.trees.jobs import records
from pinfold.host.trees.jobs.cursor import Cursor
from pinfold.host.trees.jobs.inodes import Metadata, data_ranges, map_ids, read_metadata
from pinfold.host.trees.jobs.sharing import EarlierTree
from pinfold.model.errors import InvalidRequestError
from pinfold.model.io import tar

_CHUNK_BYTES = 1 << 20
_NOBODY = 65534
_LONG_PATH_BYTES = 4096


def pack(root: str, bases: list[int], layer: bool, brief: bool, earlier: str | None = None) -> None:
    with (
        Cursor(root) as cursor,
        Cursor(earlier) if earlier else contextlib.nullcontext() as behind,
        open(sys.stdout.fileno(), "wb", _CHUNK_BYTES, closefd=False) as out,
    ):
        compared = EarlierTree(behind, earlier, root) if earlier and behind else None
        _Packer(cursor, out, IdRange(*bases), layer, brief, compared).pack()


def pack_for_oci(root: str, bases: list[int]) -> None:
    with (
        Cursor(root) as cursor,
        open(sys.stdout.fileno(), "wb", _CHUNK_BYTES, closefd=False) as out,
    ):
        _OciPacker(cursor, out, IdRange(*bases), False, False, None).pack()


class _Place(NamedTuple):
    """A place is a path kept as a name and its parent. Whole paths would take quadratic memory."""

    parent: "_Place | None"
    name: bytes

    def path(self) -> bytes:
        names = []
        place: _Place | None = self
        while place:
            names.append(place.name)
            place = place.parent
        return b"/".join(reversed(names))


class _Packer:
    """Walks a tree, and writes each entry to the archive."""

    def __init__(
        self,
        cursor: Cursor,
        out: BinaryIO,
        ids: IdRange,
        layer: bool,
        brief: bool,
        earlier: EarlierTree | None,
    ) -> None:
        self._cursor = cursor
        self._earlier = earlier
        self._out = out
        self._ids = ids
        self._layer = layer
        self._brief = brief
        self._place: _Place | None = None
        self._prefix = b""
        self._first_names: dict[int, _Place] = {}

    def pack(self) -> None:
        self._add(".", self._cursor.stat("."))
        for top in sorted(os.listdir(self._cursor.fd)):
            for name, status, finished in self._cursor.walk(top):
                if finished and self._place:
                    self._prefix = self._prefix[: -len(self._place.name) - 1]
                    self._place = self._place.parent
                    if self._earlier:
                        self._earlier.leave()
                    continue
                self._add(name, status)
                if stat.S_ISDIR(status.st_mode):
                    self._place = _Place(self._place, os.fsencode(name))
                    self._prefix += self._place.name + b"/"
                    if self._earlier:
                        self._earlier.enter(name)
        self._out.write(tar.END)

    def _add(self, name: str, status: os.stat_result) -> None:
        mode = status.st_mode
        if stat.S_ISCHR(mode) or stat.S_ISBLK(mode):
            if self._layer and stat.S_ISCHR(mode) and not status.st_rdev:
                marker = records.WHITEOUT_PREFIX + name
                extra = {records.KIND: b"whiteout"} if marker == records.OPAQUE_NAME else {}
                self._add_marker(self._prefix + os.fsencode(marker), extra)
            return
        metadata = map_ids(read_metadata(self._cursor, name, status), self._unshift)
        header = self._header(name, metadata)
        if stat.S_ISDIR(mode):
            self._add_directory(header, metadata)
        elif first := self._first_name(name, status):
            extra = {key: value for key, value in header.records.items() if key == records.KIND}
            self._write(header._replace(kind=tar.HARD_LINK, link=first.path(), records=extra))
        elif self._earlier and stat.S_ISREG(mode) and self._earlier.has_inode(name, status):
            header.records[records.SHARED] = records.SHARED_INODE
            self._write(header)
        elif stat.S_ISREG(mode):
            with self._cursor.open(name) as file:
                self._add_file(name, header, file.fileno(), status.st_size)
        elif stat.S_ISLNK(mode):
            link = os.fsencode(os.readlink(name, dir_fd=self._cursor.fd))
            self._write(header._replace(kind=tar.SYMLINK, link=link))
        else:
            self._write(header._replace(kind=tar.FIFO))

    def _header(self, name: str, metadata: Metadata) -> tar.Header:
        # Keep the xattrs' order: ext4 puts each where it first fits, so another order may not fit.
        extra = {
            self._xattr_key(os.fsencode(key)): value
            for key, value in metadata.xattrs.items()
            if not key.startswith("trusted.")
        }
        if stat.S_ISSOCK(metadata.mode):
            extra[records.KIND] = b"socket"
        elif self._layer and name.startswith(records.WHITEOUT_PREFIX):
            extra[records.KIND] = b"literal"
        path, mode = self._prefix + os.fsencode(name), stat.S_IMODE(metadata.mode)
        return tar.Header(
            path, tar.FILE, mode, metadata.uid, metadata.gid, metadata.mtime_ns, 0, b"", extra
        )

    def _xattr_key(self, name: bytes) -> bytes:
        return records.xattr_key(name)

    def _first_name(self, name: str, status: os.stat_result) -> _Place | None:
        """Return the path at which the archive already has this file, if it does."""
        first = self._first_names.get(status.st_ino)
        if first is None and status.st_nlink > 1:
            self._first_names[status.st_ino] = _Place(self._place, os.fsencode(name))
        return first

    def _add_directory(self, header: tar.Header, metadata: Metadata) -> None:
        markers = metadata.xattrs if self._layer else {}
        if redirect := markers.get(records.REDIRECT_XATTR):
            header.records[records.REDIRECT] = redirect
        self._write(header._replace(path=header.path + b"/", kind=tar.DIRECTORY))
        if markers.get(records.OPAQUE_XATTR) == b"y":
            self._add_marker(header.path + b"/" + records.OPAQUE_NAME.encode(), {})

    def _add_marker(self, path: bytes, extra: dict[bytes, bytes]) -> None:
        self._write(tar.Header(path, tar.FILE, 0, 0, 0, 0, 0, b"", extra))

    def _add_file(self, name: str, header: tar.Header, fd: int, size: int) -> None:
        ranges = self._stored_ranges(fd, size)
        if self._earlier and ranges:
            ranges, shared = self._earlier.split(name, fd, size, ranges)
            if shared:
                header.records[records.SHARED] = b",".join(b"%d-%d" % each for each in shared)
        stored = sum(end - start for start, end in ranges)
        if stored == size:
            self._write(header._replace(size=size))
        else:
            # The empty last range is how GNU tar learns of a hole at the end.
            numbers = [len(ranges) + 1]
            for start, end in [*ranges, (size, size)]:
                numbers += start, end - start
            layout = b"".join(b"%d\n" % number for number in numbers)
            layout += tar.padding(len(layout))
            sparse = {b"major": b"1", b"minor": b"0", b"name": header.path}
            sparse[b"realsize"] = b"%d" % size
            header.records.update({tar.SPARSE + key: value for key, value in sparse.items()})
            self._write(header._replace(path=b"GNUSparseFile.0/data", size=len(layout) + stored))
            self._out.write(layout)
        for start, end in ranges:
            while start < end:
                if not (chunk := os.pread(fd, min(end - start, _CHUNK_BYTES), start)):
                    raise OSError(errno.ESTALE, "A file shrank while it was being exported")
                start += self._out.write(chunk)
        self._out.write(tar.padding(stored))

    def _stored_ranges(self, fd: int, size: int) -> list[tuple[int, int]]:
        return list(data_ranges(fd, size))

    def _write(self, header: tar.Header) -> None:
        # The entry before is this directory or in it, so its path starts with the prefix too.
        if self._brief and (same := len(self._prefix)) > _LONG_PATH_BYTES:
            header.records[records.SAME_START] = b"%d" % same
            if (name := tar.SPARSE + b"name") in header.records:
                header.records[name] = header.records[name][same:]
            else:
                header = header._replace(path=header.path[same:])
        self._out.write(tar.encode(header))

    def _unshift(self, host_id: int) -> int:
        found = self._ids.in_sandbox(host_id)
        return _NOBODY if found is None else found


class _OciPacker(_Packer):
    """Writes a tree as an OCI layer, which has no holes or sockets, and reserves some names."""

    def _add(self, name: str, status: os.stat_result) -> None:
        if name.startswith(records.WHITEOUT_PREFIX):
            path = os.fsdecode(self._prefix[-200:]) + name
            raise InvalidRequestError(
                f"The image has the file {path!r}, and in OCI's format a name that starts with "
                f"{records.WHITEOUT_PREFIX} marks a deletion. Make the image again without it."
            )
        if not stat.S_ISSOCK(status.st_mode):
            super()._add(name, status)

    def _xattr_key(self, name: bytes) -> bytes:
        # Container tools undo no escapes. Only `=` keeps its own, since no key can hold one.
        return tar.XATTR + name.replace(b"=", b"%3D")

    def _stored_ranges(self, fd: int, size: int) -> list[tuple[int, int]]:
        return [(0, size)]
