"""A position in a tree of any depth."""

import os

from pinfold.model.errors import ConflictError

DIRECTORY = os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW


class Cursor:
    """An open directory that moves one level at a time.

    It holds one descriptor and builds no path, so neither RLIMIT_NOFILE nor PATH_MAX bounds it.
    """

    def __init__(self, root: str) -> None:
        self.fd = os.open(root, DIRECTORY)
        self.names: list[str] = []
        """The way here from the root."""
        self._inodes = [os.fstat(self.fd).st_ino]

    def enter(self, name: str) -> None:
        """Step into a subdirectory. A symlink raises NotADirectoryError, as a file does."""
        self._move(name)
        self.names.append(name)
        self._inodes.append(os.fstat(self.fd).st_ino)

    def leave(self) -> str:
        """Step back to the parent, and return the name of the directory left."""
        name = self.names.pop()
        self._inodes.pop()
        self._move("..")
        if os.fstat(self.fd).st_ino != self._inodes[-1]:
            raise ConflictError("A directory was moved while its files were being read.")
        return name

    def __enter__(self) -> "Cursor":
        return self

    def __exit__(self, *_: object) -> None:
        os.close(self.fd)

    def _move(self, name: str) -> None:
        previous, self.fd = self.fd, os.open(name, DIRECTORY, dir_fd=self.fd)
        os.close(previous)
