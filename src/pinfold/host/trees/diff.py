"""Lists the paths that differ between two trees."""

from collections.abc import Sequence
from pathlib import Path

from pinfold.host.confined.run import Job, Tree, run_job
from pinfold.host.trees.jobs.diff import are_identical, diff
from pinfold.model.machine.storage import Change, TreeDiff


async def diff_trees(old: Path | None, new: Path, *, limit: int) -> TreeDiff:
    """List up to `limit` changes from `old`, or from nothing, to `new`. Neither may have a writer.

    A path has changed if its type, mode, owner, attributes or content have, or the time of
    anything but a directory. Files that look alike are read in full, unless btrfs shows that they
    share their blocks. All in an added or removed directory is listed; the top itself is `.`.
    """
    trees = {"/new": Tree(new)} | ({"/old": Tree(old)} if old else {})
    arguments = {"old_root": "/old" if old else None, "new_root": "/new", "limit": limit}
    changes, truncated = await run_job(Job(diff, trees, arguments))
    return TreeDiff(tuple(Change(path, kind) for path, kind in sorted(changes)), truncated)


async def trees_are_identical(old: Path, new: Path, paths: Sequence[str] | None) -> bool:
    """Say whether two trees, or just `paths` in them, are the same in every way that is stored."""
    arguments = {"old_root": "/old", "new_root": "/new", "paths": paths and [*paths]}
    trees = {"/old": Tree(old), "/new": Tree(new)}
    return bool(await run_job(Job(are_identical, trees, arguments)))
