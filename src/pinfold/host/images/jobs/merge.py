"""Builds an image's tree from a base image and an overlay's upper layer, as a sandbox sees them.

Files are copied, since programs see a file's count of links through an overlay, and gzip refuses
one that has a second name. Only those that images share already, the built-in ones', are linked.
So nothing here writes to a file or sets its metadata unless it has just made that file.

Paths are relative to the three roots. Every parent in one has been seen to be a real directory,
and nobody else writes to these trees, so no path leads through a symlink.
"""

import errno
import functools
import os
import posixpath
import stat
from collections import Counter
from collections.abc import Iterator
from typing import Any, NamedTuple

from pinfold.host.images.jobs.scrub import Scrubber, Traces
from pinfold.host.images.jobs.streams import Allowance, size_complaint
from pinfold.host.images.jobs.tar import quoted
from pinfold.host.images.limits import MAX_ENTRIES, MAX_PATH_BYTES
from pinfold.host.linux.files import closing_fd
from pinfold.host.trees.jobs import records
from pinfold.host.trees.jobs.copy import SpareRoom, copy_content
from pinfold.host.trees.jobs.cursor import DIRECTORY, Cursor
from pinfold.host.trees.jobs.inodes import read_metadata, read_xattr, write_metadata
from pinfold.model.errors import InvalidRequestError
from pinfold.model.units import format_size

NEVER_LINKED = ("./etc/", "./var/log/", "./var/spool/")
"""cron, logrotate and mail servers refuse files in these that have a second name."""
_KEPT_TYPES = (stat.S_IFREG, stat.S_IFDIR, stat.S_IFLNK, stat.S_IFIFO)
_PATH_MAX = 4096


def merge(
    target: str,
    base: str,
    layer: str | None,
    traces: dict[str, Any],
    max_bytes: int,
    spare_bytes: int,
) -> int:
    """Fill the empty `target`, leaving out Pinfold's `traces`, and return the size of its files."""
    with Cursor(target) as into, Cursor(base) as lower, Cursor(layer or base) as upper:
        scrubber = Scrubber(Traces(**traces), upper, lower)
        merger = _Merger(into, lower, upper, scrubber, max_bytes, spare_bytes)
        try:
            return merger.run(has_layer=bool(layer))
        except OSError as error:
            if error.errno != errno.ENAMETOOLONG:
                raise
            raise InvalidRequestError(
                f"The path {quoted(str(error.filename)[1:])} is too long for an image, whose "
                f"paths are under {_PATH_MAX} bytes. Remove it."
            ) from None


class _Directory(NamedTuple):
    """A directory of the new tree gets its entries from the layer, the base, or both."""

    path: str
    in_layer: bool
    in_base: str | None
    """The base's directory that shows through. It has another path if it was renamed."""


class _Merger:
    """Makes the new tree one directory at a time, within the limits of an image."""

    def __init__(
        self,
        target: Cursor,
        base: Cursor,
        layer: Cursor,
        scrubber: Scrubber,
        max_bytes: int,
        spare_bytes: int,
    ) -> None:
        self._target, self._base, self._layer = target, base, layer
        self._scrubber = scrubber
        self._room = SpareRoom(target.fd, spare_bytes)
        self._bytes = Allowance(max_bytes, size_complaint(max_bytes))
        self._entries = Allowance(
            MAX_ENTRIES, f"The image would have over {MAX_ENTRIES:,} entries. Remove some files."
        )
        self._path_bytes = Allowance(
            MAX_PATH_BYTES,
            f"The image's paths add up to over {format_size(MAX_PATH_BYTES)}. Shorten them.",
        )
        self._size = 0
        self._counted: set[int] = set()
        self._copies: dict[tuple[Cursor, int], str] = {}
        """The path of the copy of each inode that may have other names."""
        self._inherited: set[str] = set()
        """The base's directories that have shown through."""
        self._scrubbed: set[str] = set()
        """The directories from which something of Pinfold's was left out."""

    def run(self, *, has_layer: bool) -> int:
        directories = [_Directory(".", has_layer, ".")]
        for directory in directories:  # The list grows meanwhile.
            directories += self._fill(directory)
        # Metadata comes last, since entries would inherit a default ACL, and change the times.
        for directory in reversed(directories):
            self._finish(directory)
        return self._size

    def _fill(self, directory: _Directory) -> Iterator[_Directory]:
        """Make a directory's entries, and yield those that are directories themselves."""
        covered = set()
        for name in self._names(self._layer, directory.path) if directory.in_layer else ():
            status = self._layer.stat(path := f"{directory.path}/{name}")
            below = directory.in_base and f"{directory.in_base}/{name}"
            if (content := self._scrubber.cleaned(path, status, below)) == b"":
                self._scrubbed.add(directory.path)
                continue
            covered.add(name)
            if stat.S_ISDIR(status.st_mode):
                yield self._make(_Directory(path, True, self._showing_through(directory, name)))
            elif content:
                self._count(path, len(content))
                self._copy(self._layer, path, status, path, content)
            elif stat.S_IFMT(status.st_mode) in _KEPT_TYPES:  # A whiteout is a device.
                is_counted = (self._layer, status.st_ino) in self._copies
                self._count(path, 0 if is_counted else status.st_size)
                self._copy_or_link(self._layer, path, status, path)
        if directory.in_base:
            yield from self._inherit(directory.path, directory.in_base, covered)

    def _inherit(self, parent: str, in_base: str, covered: set[str]) -> Iterator[_Directory]:
        # A forged layer may show one many times, to use up the links that other images need.
        may_link = in_base not in self._inherited and not f"{in_base}/".startswith(NEVER_LINKED)
        self._inherited.add(in_base)
        with (
            closing_fd(os.open(in_base, DIRECTORY, dir_fd=self._base.fd)) as there,
            closing_fd(os.open(parent, DIRECTORY, dir_fd=self._target.fd)) as here,
        ):
            for name in set(os.listdir(there)) - covered:
                path, status = f"{parent}/{name}", os.lstat(name, dir_fd=there)
                if stat.S_ISDIR(status.st_mode):
                    yield self._make(_Directory(path, False, f"{in_base}/{name}"))
                elif stat.S_IFMT(status.st_mode) in _KEPT_TYPES:
                    self._count(path, 0 if status.st_ino in self._counted else status.st_size)
                    self._counted.add(status.st_ino)
                    is_linked = may_link and self._is_shared(status)
                    if not is_linked or not _try_link(name, there, name, here):
                        self._copy_or_link(self._base, f"{in_base}/{name}", status, path)

    def _is_shared(self, status: os.stat_result) -> bool:
        """Say whether a file of the base has a name outside it, and has not been copied."""
        if status.st_nlink == 1 or (self._base, status.st_ino) in self._copies:
            return False
        return status.st_nlink > self._names_in_base[status.st_ino]

    @functools.cached_property
    def _names_in_base(self) -> Counter[int]:
        """How many names each inode has in the base."""
        counts: Counter[int] = Counter()
        pending = ["."]
        while pending:
            with closing_fd(os.open(path := pending.pop(), DIRECTORY, dir_fd=self._base.fd)) as fd:
                for entry in os.scandir(fd):
                    counts[entry.inode()] += 1
                    if entry.is_dir(follow_symlinks=False):
                        pending.append(f"{path}/{entry.name}")
        return counts

    def _showing_through(self, parent: _Directory, name: str) -> str | None:
        """Return the base's directory whose entries a directory of the layer has too, if any."""
        os.fchdir(self._layer.fd)
        path = f"{parent.path}/{name}"
        if read_xattr(path, records.OPAQUE_XATTR) == b"y":
            return None
        old_name = os.fsdecode(read_xattr(path, records.REDIRECT_XATTR) or b"") or name
        found = "." if old_name.startswith("/") else parent.in_base
        for step in old_name.removeprefix("/").split("/"):
            if not found or step in ("", ".", "..") or "\0" in step:
                return None
            status = self._base.find(found := f"{found}/{step}")
            if not status or not stat.S_ISDIR(status.st_mode):
                return None
        return found

    def _make(self, directory: _Directory) -> _Directory:
        self._count(directory.path, 0)
        self._room.spend()
        os.mkdir(directory.path, 0o700, dir_fd=self._target.fd)
        return directory

    def _finish(self, directory: _Directory) -> None:
        path, in_layer, in_base = directory
        is_for_us = path in self._scrubbed and not in_base
        if is_for_us and not self._names(self._target, path) and self._scrubber.may_remove(path):
            os.rmdir(path, dir_fd=self._target.fd)
            self._scrubbed.add(posixpath.dirname(path))
        elif in_base and not in_layer:
            self._copy_metadata(self._base, in_base, self._base.stat(in_base), path)
        else:
            self._copy_metadata(self._layer, path, self._layer.stat(path), path)

    def _copy_or_link(self, tree: Cursor, source: str, status: os.stat_result, path: str) -> None:
        """Copy an entry, unless another name of it has been copied already."""
        first, here = self._copies.get((tree, status.st_ino)), self._target.fd
        if not first or not _try_link(first, here, path, here):
            self._copy(tree, source, status, path)
            # A forged layer may show one directory of the base under many names.
            if status.st_nlink > 1 or tree is self._base:
                self._copies[tree, status.st_ino] = path

    def _copy(
        self,
        tree: Cursor,
        source: str,
        status: os.stat_result,
        path: str,
        content: bytes | None = None,
    ) -> None:
        self._room.spend()
        if stat.S_ISLNK(status.st_mode):
            os.symlink(os.readlink(source, dir_fd=tree.fd), path, dir_fd=self._target.fd)
        elif stat.S_ISFIFO(status.st_mode):
            os.mkfifo(path, dir_fd=self._target.fd)
        else:
            with tree.open(source) as original, self._target.create(path) as copy:
                if content is None:
                    copy_content(original.fileno(), copy.fileno(), status.st_size, self._room.spend)
                while content:
                    content = content[copy.write(content) :]
        self._copy_metadata(tree, source, status, path)

    def _copy_metadata(self, tree: Cursor, source: str, status: os.stat_result, path: str) -> None:
        found = read_metadata(tree, source, status)
        # The overlay's markers would take effect again, once this tree is a lower layer.
        kept = {key: value for key, value in found.xattrs.items() if not key.startswith("trusted.")}
        write_metadata(self._target, path, found._replace(xattrs=kept))

    def _count(self, path: str, size: int) -> None:
        if (length := len(os.fsencode(path))) >= _PATH_MAX:
            raise OSError(errno.ENAMETOOLONG, os.strerror(errno.ENAMETOOLONG), path)
        self._entries.spend(1)
        self._path_bytes.spend(length)
        self._bytes.spend(size)
        self._size += size

    @staticmethod
    def _names(tree: Cursor, path: str) -> list[str]:
        with closing_fd(os.open(path, DIRECTORY, dir_fd=tree.fd)) as fd:
            return os.listdir(fd)


def _try_link(source: str, there: int, name: str, here: int) -> bool:
    """Make a hard link, unless the file has as many names as the filesystem allows."""
    try:
        os.link(source, name, src_dir_fd=there, dst_dir_fd=here, follow_symlinks=False)
    except OSError as error:
        if error.errno != errno.EMLINK:
            raise
        return False
    return True
