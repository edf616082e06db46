"""This module reads the commits of the user's own repository."""

from collections.abc import Collection

from pinfold.workspace.transfer.git.run import Git
from pinfold.workspace.transfer.records import FileVersion
from pinfold.workspace.transfer.safety.paths import split_records


def files_of(git: Git, commit: str | None) -> dict[str, FileVersion]:
    """Return a commit's files and submodules under the directory in which `git` runs."""
    rows = split_records(git.run("ls-tree", "-r", "-z", commit)) if commit else []
    return {
        path: FileVersion(int(fields.split()[0], 8), fields.split()[2])
        for fields, _, path in (row.partition("\t") for row in rows)
    }


def outside_history(git: Git, ids: Collection[str], head: str | None) -> set[str]:
    """Pick the `ids` that lead neither to `head` nor to a remote's branch.

    Git is not asked for them by id, since a partial clone would then try to download them.
    """
    left = set(ids)
    if left:
        with git.start("rev-list", "--ignore-missing", "--remotes", head or "HEAD", "--") as lister:
            assert lister.stdout
            while left and (line := lister.stdout.readline()):
                left.discard(line.decode().strip())
            lister.kill()
    return left
