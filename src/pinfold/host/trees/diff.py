"""Lists the paths that differ between two trees."""

from collections.abc import Sequence
from pathlib import Path

from pinfold.host.confined.run import Job, Tree, run_job
from pinfold.host.trees.jobs.diff import are_identical, diff
from pinfold.model.machine.storage import Change, TreeDiff


async def diff_trees(
    old: Path | None, new: Path, *, limit: int, diverged: int | None = None
) -> TreeDiff:
    """List up to `limit` changes from `old`, or from nothing, to `new`. Neither may have a writer.

    A path has changed if its type, mode, owner, attributes or content have, or the time of
    anything but a directory. Files that look alike are read in full, unless btrfs shows that they
    share their blocks. All in an added or removed directory is listed; the top itself is `.`.

    `diverged` is the `Storage.divergence` of the trees' volumes. With it the answer is the same,
    but its cost follows the change and not the size of the trees.
    """
    trees = {"/new": Tree(new)} | ({"/old": Tree(old)} if old else {})
    roots = {"old_root": "/old" if old else None, "new_root": "/new"}
    arguments = {**roots, "limit": limit, "diverged": diverged}
    changes, truncated = await run_job(Job(diff, trees, arguments))
    return TreeDiff(tuple(Change(path, kind) for path, kind in sorted(changes)), truncated)


async def trees_are_identical(
    old: Path, new: Path, paths: Sequence[str] | None, *, diverged: int | None = None
) -> bool:
    """Say whether two trees, or just `paths` in them, are the same in every way that is stored."""
    roots = {"old_root": "/old", "new_root": "/new"}
    arguments = {**roots, "paths": paths and [*paths], "diverged": diverged}
    trees = {"/old": Tree(old), "/new": Tree(new)}
    return bool(await run_job(Job(are_identical, trees, arguments)))
