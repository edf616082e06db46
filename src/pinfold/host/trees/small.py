"""Walks a small tree in the server's own process. A helper would cost a hundred times more."""

import contextlib
import itertools
import os
from collections.abc import Iterator

from pinfold.host.linux.files import closing_fd
from pinfold.host.trees.jobs.cursor import DIRECTORY

_MAX_ENTRIES = 512
_MAX_DEPTH = 16


class NotSmallError(Exception):
    """The tree is too large or too deep to walk in this process, and needs a confined helper."""


class SmallWalk:
    """Walks a tree in the server's own process, within a budget of entries and depth.

    That is safe because it opens only directories, by one name in an open parent, and never a
    symlink or `..`.
    """

    def __init__(self) -> None:
        self._entries = 0
        self._depth = 0

    @contextlib.contextmanager
    def listing(self, name: str, parent: int | None) -> Iterator[tuple[int, list[str]]]:
        """Open a directory, and give its descriptor and the names in it."""
        with closing_fd(os.open(name, DIRECTORY, dir_fd=parent)) as directory:
            with os.scandir(directory) as entries:
                names = [entry.name for entry in itertools.islice(entries, _MAX_ENTRIES + 1)]
            self._entries += len(names)
            if self._entries > _MAX_ENTRIES or self._depth == _MAX_DEPTH:
                raise NotSmallError
            self._depth += 1
            try:
                yield directory, names
            finally:
                self._depth -= 1
