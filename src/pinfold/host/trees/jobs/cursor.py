"""A cursor moves about in a tree of any depth."""

import io
import os
import stat
import time
from collections.abc import Iterator

from pinfold.model.errors import ConflictError

DIRECTORY = os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW
_LEASE_PATIENCE_S = 300
"""How long to wait for file leases (F_SETLEASE) in a whole tree, since each file may have one."""


class Cursor:
    """A cursor is an open directory that moves through a tree one level at a time.

    It holds one descriptor and builds no path, so neither RLIMIT_NOFILE nor PATH_MAX bounds it.
    """

    def __init__(self, root: str) -> None:
        self._root = root
        self.fd = os.open(root, DIRECTORY)
        self.names: list[str] = []
        """The names of the directories that lead here from the root."""
        self._inodes = [os.fstat(self.fd).st_ino]
        self._waited_s = 0.0

    @property
    def inode(self) -> int:
        """The inode number of the directory that the cursor is in."""
        return self._inodes[-1]

    def enter(self, name: str) -> None:
        """Step into a subdirectory. A symlink raises NotADirectoryError, as a file does."""
        self._move(name)
        self.names.append(name)
        self._inodes.append(os.fstat(self.fd).st_ino)

    def try_enter(self, name: str) -> bool:
        try:
            self.enter(name)
        except (FileNotFoundError, NotADirectoryError):
            return False
        return True

    def leave(self) -> str:
        """Step back to the parent, and return the name of the directory left."""
        name = self.names.pop()
        self._inodes.pop()
        self._move("..")
        if os.fstat(self.fd).st_ino != self._inodes[-1]:
            raise ConflictError("A directory was moved while its files were being read.")
        return name

    def jump(self, names: list[str]) -> bool:
        """Start again at the root and follow `names` for as long as they are directories."""
        self._move(self._root)
        self.names = []
        del self._inodes[1:]
        return all(self.try_enter(name) for name in names)

    def stat(self, name: str) -> os.stat_result:
        return os.stat(name, dir_fd=self.fd, follow_symlinks=False)

    def find(self, name: str) -> os.stat_result | None:
        try:
            return self.stat(name)
        except FileNotFoundError:
            return None

    def open(self, name: str) -> io.FileIO:
        flags = os.O_RDONLY | os.O_NOFOLLOW
        try:
            return io.FileIO(os.open(name, flags | os.O_NONBLOCK, dir_fd=self.fd))
        except BlockingIOError:
            if self._waited_s > _LEASE_PATIENCE_S:
                raise ConflictError(
                    "A sandbox keeps its files from being read, with leases (F_SETLEASE) that it "
                    "does not give up. Stop that sandbox, then try again."
                ) from None
        # It is leased. The kernel takes that back within fs.lease-break-time.
        began = time.monotonic()
        fd = os.open(name, flags, dir_fd=self.fd)
        self._waited_s += time.monotonic() - began
        return io.FileIO(fd)

    def create(self, name: str) -> io.FileIO:
        """Open a new file. O_EXCL keeps a write from passing through a symlink or a hard link."""
        flags = os.O_WRONLY | os.O_CREAT | os.O_EXCL
        return io.FileIO(os.open(name, flags, 0o600, dir_fd=self.fd), "w")

    def walk(self, name: str) -> Iterator[tuple[str, os.stat_result, bool]]:
        """Yield `name` and all below it, in order, as (name, status, finished).

        The cursor is at the entry's parent each time. A directory comes twice: before what it
        holds, and after it with `finished` set.
        """
        pending = [[name]]
        entered: list[os.stat_result] = []
        while pending[-1] or entered:
            if not pending[-1]:
                pending.pop()
                yield self.leave(), entered.pop(), True
                continue
            name = pending[-1].pop()
            status = self.stat(name)
            yield name, status, False
            if stat.S_ISDIR(status.st_mode):
                self.enter(name)
                entered.append(status)
                pending.append(sorted(os.listdir(self.fd), reverse=True))

    def __enter__(self) -> "Cursor":
        return self

    def __exit__(self, *_: object) -> None:
        os.close(self.fd)

    def _move(self, name: str) -> None:
        previous, self.fd = self.fd, os.open(name, DIRECTORY, dir_fd=self.fd)
        os.close(previous)
