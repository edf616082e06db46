"""Asking git which files of a directory count."""

import os
from collections.abc import Iterator
from pathlib import Path

from pinfold.model.errors import PinfoldError
from pinfold.workspace.transfer.git.run import Git
from pinfold.workspace.transfer.safety.paths import split_records

_OUTSIDE = ("not a git repository", "cannot use bare repository", "must be run in a work tree")


def repository_root(directory: str | os.PathLike[str]) -> Path:
    """The top of the work tree that holds `directory`, or else `directory` itself."""
    path = Path(directory).resolve()
    return work_tree(path) or path


def work_tree(directory: Path) -> Path | None:
    """None also where the repository above ignores `directory`, as one of dotfiles may."""
    git = Git(directory)
    try:
        top = Path(git.ask("rev-parse", "--show-toplevel") or directory).resolve()
    except PinfoldError as error:
        if any(phrase in error.message for phrase in _OUTSIDE):
            return None
        raise
    return None if top != directory and git.ask("check-ignore", ".") else top


def list_files(root: Path, empty_repository: Path) -> Iterator[str]:
    """Tracked files, and untracked ones that are not ignored, also in the repositories within."""
    stand_in = {"GIT_DIR": str(empty_repository), "GIT_WORK_TREE": str(root)}
    git = Git(root, None if work_tree(root) else stand_in)
    inner = []
    with git.start("ls-files", "-z", "--stage") as tracked:
        untracked = git.run("ls-files", "-z", "--others", "--exclude-standard")
        rows, _ = tracked.communicate()
    if tracked.returncode:
        rows = git.run("ls-files", "-z", "--stage")  # To raise with git's own words.
    for row in split_records(rows):
        path = row.partition("\t")[2]
        if row.startswith("160000"):
            inner.append(path)
        else:
            yield path
    for path in split_records(untracked):
        if path.endswith("/"):
            inner.append(path[:-1])
        else:
            yield path
    for path in inner:
        directory = root / path
        if directory.resolve() == directory and (directory / ".git").exists():
            yield from (f"{path}/{each}" for each in list_files(directory, empty_repository))
