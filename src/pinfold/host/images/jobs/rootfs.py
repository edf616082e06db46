"""Changes the tree at `/` as layers ask.

The kernel keeps every path inside the tree, since the tree is the helper's whole filesystem.
Symlinks are resolved here all the same, so that each file has one path: whiteouts can then tell
what the current layer wrote, and no tree grows deeper than PATH_MAX.
"""

import errno
import os
import stat

from pinfold.host.images.jobs.streams import Allowance
from pinfold.host.images.limits import MAX_ENTRIES, MAX_PATH_BYTES
from pinfold.model.units import format_size

_MAX_SYMLINKS = 40


class Rootfs:
    """Edits the tree being unpacked. Its paths are absolute, and no parent in one is a symlink."""

    def __init__(self) -> None:
        self.entries = Allowance(
            MAX_ENTRIES, f"The image has over {MAX_ENTRIES:,} entries. Use one with fewer files."
        )
        self._path_bytes = Allowance(
            MAX_PATH_BYTES,
            f"The image's paths add up to over {format_size(MAX_PATH_BYTES)}. "
            "Use one with shorter names and fewer symlinked directories.",
        )
        self._directory_times: dict[str, float] = {"/": os.stat("/").st_mtime}
        self._in_layer: set[str] = set()
        self._opaque: set[str] = set()

    def begin_layer(self) -> None:
        self._in_layer.clear()
        self._opaque.clear()

    def directory(self, name: str) -> str:
        """Return the path of the directory `name`, which is made if it is missing."""
        path = "/" + name
        if path in self._in_layer and path in self._directory_times:
            return path
        path, pending, symlinks = "/", name.split("/")[::-1], 0
        while pending:
            step = os.path.normpath(os.path.join(path, pending.pop()))
            self._path_bytes.spend(len(step))
            if step not in self._directory_times and (target := self._enter(step)):
                if (symlinks := symlinks + 1) > _MAX_SYMLINKS:
                    raise OSError(errno.ELOOP, os.strerror(errno.ELOOP))
                path = "/" if target.startswith("/") else path
                pending += target.split("/")[::-1]
            else:
                path = step
        ancestor = path
        while ancestor not in self._in_layer:
            self._path_bytes.spend(len(ancestor))
            self._in_layer.add(ancestor)
            ancestor = os.path.dirname(ancestor)
        return path

    def vacate(self, name: str, *, keep_directory: bool = False) -> str:
        """Delete whatever is at `name`, and return the path for the new entry.

        Nothing is ever written in place: other images may share the old inode.
        """
        parent, _, leaf = name.rpartition("/")
        path = os.path.join(self.directory(parent), leaf)
        self._path_bytes.spend(len(path))
        if not (keep_directory and _is_directory(path)):
            self._remove(path)
        self._in_layer.add(path)
        return path

    def date_directory(self, path: str, mtime: float) -> None:
        """Record a directory's mtime for `finish` to set, since later writes would change it."""
        self._directory_times[path] = mtime

    def hide(self, path: str, *, only_content: bool = False) -> None:
        """Remove what lower layers have at `path`, and keep what this layer has put there."""
        pending = [path]
        while pending:
            path = pending.pop()
            if path not in self._in_layer and not only_content:
                self._remove(path)
            elif path not in self._opaque and _is_directory(path):
                self._opaque.add(path)
                pending += (os.path.join(path, name) for name in os.listdir(path))
            only_content = False

    def finish(self) -> int:
        """Set the directories' times, and return the size of all files."""
        for path, mtime in self._directory_times.items():
            os.utime(path, (mtime, mtime))
        sizes = {}
        pending = ["/"]
        while pending:
            for child in os.scandir(pending.pop()):
                if child.is_dir(follow_symlinks=False):
                    pending.append(child.path)
                else:
                    sizes[child.inode()] = child.stat(follow_symlinks=False).st_size
        return sum(sizes.values())

    def _enter(self, path: str) -> str | None:
        """Make sure that `path` is a directory, or return its target if it is a symlink."""
        try:
            status = os.lstat(path)
        except FileNotFoundError:
            self.entries.spend(1)
            os.mkdir(path, 0o755)
            self._directory_times[path] = 0
            return None
        if stat.S_ISLNK(status.st_mode):
            return os.readlink(path)
        if not stat.S_ISDIR(status.st_mode):
            raise NotADirectoryError(errno.ENOTDIR, os.strerror(errno.ENOTDIR))
        self._directory_times[path] = status.st_mtime
        return None

    def _remove(self, path: str) -> None:
        pending, directories = [path], []
        while pending:
            path = pending.pop()
            self._in_layer.discard(path)
            try:
                os.unlink(path)
            except FileNotFoundError:
                pass
            except IsADirectoryError:
                directories.append(path)
                pending += (os.path.join(path, name) for name in os.listdir(path))
        for path in reversed(directories):
            os.rmdir(path)
            self._directory_times.pop(path, None)


def _is_directory(path: str) -> bool:
    return os.path.isdir(path) and not os.path.islink(path)
