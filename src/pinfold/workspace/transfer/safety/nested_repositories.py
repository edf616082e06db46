"""Spotting a repository that is planted among the files.

Git takes any directory with a HEAD, objects and refs for a repository, and runs the commands that
its settings name. A prompt that shows the branch does so as soon as its user enters the directory.
"""

import re
from contextlib import suppress

from pinfold.workspace.transfer.context import Context
from pinfold.workspace.transfer.records import Entry
from pinfold.workspace.transfer.safety.paths import fold
from pinfold.workspace.transfer.worktree import read_entry

_HEAD = re.compile(rb"ref:\s*refs/|refs/|[0-9a-fA-F]{40}")
_HEAD_BYTES = 256
_SETTINGS = frozenset(("config", "config.worktree", "commondir", "hooks"))
_OTHER_SYSTEMS = frozenset((".hg", ".jj", ".sl"))


def plants_repository(context: Context, path: str, entry: Entry) -> bool:
    """Whether writing `entry` could make a directory a repository, or set up one that is here."""
    parts = path.split("/")
    names = fold(path).split("/")
    if not _OTHER_SYSTEMS.isdisjoint(names):
        return True
    # Judged alone, because the rest may come in another apply, or from another sandbox.
    if names[-1] == "head" and (entry.is_symlink or _is_head(context, entry.oid)):
        return True
    return any(
        _is_local_head(context, "/".join((*parts[:depth], "HEAD")))
        for depth, name in enumerate(names)
        if name in _SETTINGS
    )


def _is_head(context: Context, oid: str) -> bool:
    starts = [chunk[:_HEAD_BYTES] for chunk in context.objects.chunks(oid)]
    return bool(starts and _HEAD.match(starts[0]))


def _is_local_head(context: Context, path: str) -> bool:
    with suppress(OSError):
        if read_entry(context.root, path):
            with (context.root / path).open("rb") as file:
                return bool(_HEAD.match(file.read(_HEAD_BYTES)))
    return False
