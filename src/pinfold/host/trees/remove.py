"""Remove a tree, without the cost of a helper when it is small."""

import asyncio
import errno
import itertools
import os
from pathlib import Path

from pinfold.host.confined.run import Job, Tree, run_job
from pinfold.host.linux.files import closing_fd
from pinfold.host.trees.jobs.cursor import DIRECTORY
from pinfold.host.trees.jobs.remove import empty_tree

_SMALL_ENTRIES = 512
_SMALL_DEPTH = 16


async def remove_tree(path: Path) -> None:
    """Remove `path`, whatever it is, if it exists. Nothing may be writing below it.

    No symlink is followed and no mount is entered. A cancelled call leaves part of the tree.
    """
    try:
        await asyncio.to_thread(_SmallRemoval().remove, os.fspath(path))
    except _NotSmallError:
        await run_job(Job(empty_tree, {"/tree": Tree(path, writable=True)}, {"root": "/tree"}))
        await asyncio.to_thread(os.rmdir, path)


class _NotSmallError(Exception):
    pass


class _SmallRemoval:
    """Safe in the server: it acts on one name in an open directory, and never opens `..`."""

    def __init__(self) -> None:
        self._entries_left = _SMALL_ENTRIES

    def remove(self, name: str, parent: int | None = None, depth: int = 0) -> None:
        try:
            os.unlink(name, dir_fd=parent)
        except FileNotFoundError:
            pass
        except IsADirectoryError:
            self._remove_directory(name, parent, depth)

    def _remove_directory(self, name: str, parent: int | None, depth: int) -> None:
        # Tried first because a mount point answers EBUSY, before anything in it is touched.
        try:
            return os.rmdir(name, dir_fd=parent)
        except OSError as error:
            if error.errno not in (errno.ENOTEMPTY, errno.EEXIST):
                raise
        with closing_fd(os.open(name, DIRECTORY, dir_fd=parent)) as directory:
            with os.scandir(directory) as entries:
                names = [entry.name for entry in itertools.islice(entries, self._entries_left + 1)]
            self._entries_left -= len(names)
            if self._entries_left < 0 or depth == _SMALL_DEPTH:
                raise _NotSmallError
            for child in names:
                self.remove(child, directory, depth + 1)
        os.rmdir(name, dir_fd=parent)
