"""The workspace's own git tells here which files a run has changed."""

import re

from pinfold.agent.journal import Event
from pinfold.workspace import Workspace

_MAX_FILES = 1000
_ROW = re.compile(r"(\d{1,12}|-)\t(\d{1,12}|-)\t([^\0]+)\0")

# On a copy of the index, so that untracked files count and nothing is staged.
_STAGED = """
set -e
index=$(git rev-parse --git-path index)
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
[ ! -f "$index" ] || cp -p "$index" "$scratch/index"
export GIT_INDEX_FILE="$scratch/index"
git add -A
"""


async def baseline(workspace: Workspace) -> Event:
    """Return git's `tree` of the files as they are now, and HEAD's `commit`. Either may be None."""
    result = await workspace.exec(f"{_STAGED}git write-tree; git rev-parse -q --verify HEAD")
    tree, commit, *_ = [*re.findall(r"^[0-9a-f]{40,64}$", result.stdout, re.MULTILINE), None, None]
    return {"tree": tree, "commit": commit}


async def since(workspace: Workspace, tree: str) -> list[Event] | None:
    """List the files that differ from `tree`, with their line counts unless they are binary."""
    command = f"{_STAGED}git diff --cached --numstat --no-renames -z {tree}"
    result = await workspace.exec(command, max_output=2**20)
    if not result.success:
        return None
    return [
        {"path": path, "added": _count(added), "removed": _count(removed)}
        for added, removed, path in _ROW.findall(result.stdout)[:_MAX_FILES]
    ]


def _count(text: str) -> int | None:
    return None if text == "-" else int(text)
