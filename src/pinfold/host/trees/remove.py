"""Removes a tree, without the cost of a helper when it is small."""

import asyncio
import errno
import os
from pathlib import Path

from pinfold.host.confined.run import Job, Tree, run_job
from pinfold.host.trees.jobs.remove import empty_tree
from pinfold.host.trees.small import NotSmallError, SmallWalk


async def remove_tree(path: Path) -> None:
    """Remove `path`, whatever it is, if it exists. Nothing may be writing below it.

    No symlink is followed and no mount is entered. A cancelled call leaves part of the tree.
    """
    try:
        await asyncio.to_thread(_remove_small, SmallWalk(), os.fspath(path), None)
    except NotSmallError:
        await run_job(Job(empty_tree, {"/tree": Tree(path, writable=True)}, {"root": "/tree"}))
        await asyncio.to_thread(os.rmdir, path)


def _remove_small(walk: SmallWalk, name: str, parent: int | None) -> None:
    try:
        os.unlink(name, dir_fd=parent)
    except FileNotFoundError:
        pass
    except IsADirectoryError:
        # Tried first because a mount point answers EBUSY, before anything in it is touched.
        try:
            os.rmdir(name, dir_fd=parent)
            return
        except OSError as error:
            if error.errno not in (errno.ENOTEMPTY, errno.EEXIST):
                raise
        with walk.listing(name, parent) as (directory, children):
            for child in children:
                _remove_small(walk, child, directory)
        os.rmdir(name, dir_fd=parent)
