"""Copies a tree, or chosen paths of it, sharing the data where the filesystem can.

Owners, modes, times, hard links, attributes, holes and an overlay's markers all survive. Nothing
may write to either tree meanwhile. Nothing is synced, and a failed call leaves part of its work.
"""

import os
from collections.abc import Sequence
from pathlib import Path

from pinfold.host.confined.run import Job, Tree, run_job
from pinfold.host.trees.jobs.copy import copy_all, copy_paths
from pinfold.model.errors import InvalidRequestError

_NAME_MAX = 255
_ROOTS = {"source_root": "/source", "target_root": "/target"}


async def copy_tree(source: Path, target: Path, *, spare_bytes: int = 0) -> None:
    """Copy a tree into the empty `target`. Fail rather than leave its disk under `spare_bytes`."""
    await run_job(Job(copy_all, _trees(source, target), {**_ROOTS, "spare_bytes": spare_bytes}))


async def keep_paths(source: Path, target: Path, paths: Sequence[str]) -> None:
    """Replace each relative path in `target` with the source's, or delete it if `source` lacks it.

    No symlink is followed: a path behind one is absent. Where `target` lacks a directory on the
    way to a kept path, the source's is made there, in place of any file or symlink.
    """
    outermost: list[list[str]] = []
    for names in sorted(map(split_kept_path, paths)):
        if not outermost or names[: len(outermost[-1])] != outermost[-1]:
            outermost.append(names)
    await run_job(Job(copy_paths, _trees(source, target), {**_ROOTS, "paths": outermost}))


def split_kept_path(path: str) -> list[str]:
    """Split a path into names. Raises InvalidRequestError if `keep_paths` would refuse it."""
    names = [name for name in path.split("/") if name not in ("", ".")]
    try:
        fits = all(len(os.fsencode(name)) <= _NAME_MAX for name in names)
    except UnicodeEncodeError:
        fits = False
    if not (names and fits) or path.startswith("/") or ".." in names or "\0" in path:
        raise InvalidRequestError(
            f"{path!r} cannot be kept. Give a relative path below the top, without '..'."
        )
    return names


def _trees(source: Path, target: Path) -> dict[str, Tree]:
    return {"/source": Tree(source), "/target": Tree(target, writable=True)}
