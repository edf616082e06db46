"""Measures a tree, without the cost of a helper when it is small."""

import asyncio
import contextlib
import os
import stat
from pathlib import Path

from pinfold.host.confined.run import Job, Tree, run_job
from pinfold.host.trees.jobs.measure import Tally, measure
from pinfold.host.trees.small import NotSmallError, SmallWalk


async def measure_tree(path: Path) -> int:
    """Return the bytes allocated below `path`. What a writer moves meanwhile may be missed."""
    size = await measure_small_tree(path)
    if size is None:
        size = int(await run_job(Job(measure, {"/tree": Tree(path)}, {"root": "/tree"})))
    return size


async def measure_small_tree(path: Path) -> int | None:
    """Measure a tree at a bounded cost, or return None if it is too large for that."""
    tally = Tally()
    try:
        await asyncio.to_thread(_add_directory, SmallWalk(), tally, os.fspath(path), None)
    except NotSmallError:
        return None
    return tally.total


def _add_directory(walk: SmallWalk, tally: Tally, name: str, parent: int | None) -> None:
    with walk.listing(name, parent) as (directory, children):
        for child in children:
            with contextlib.suppress(FileNotFoundError, NotADirectoryError):
                status = os.stat(child, dir_fd=directory, follow_symlinks=False)
                tally.add(status)
                if stat.S_ISDIR(status.st_mode):
                    _add_directory(walk, tally, child, directory)
