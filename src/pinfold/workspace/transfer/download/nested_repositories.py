"""This check keeps a sandbox from hiding a git repository among the files that it sends back.

Git takes any directory with a HEAD, objects and refs for a repository, and runs the commands that
its settings name. A prompt that shows the branch does so as soon as its user enters the directory.
"""

import re
from contextlib import suppress

from pinfold.workspace.transfer.git.worktree import read_version
from pinfold.workspace.transfer.locked_link import LockedLink
from pinfold.workspace.transfer.records import FileVersion
from pinfold.workspace.transfer.safety.paths import fold

_HEAD = re.compile(rb"ref:\s*refs/|refs/|[0-9a-fA-F]{40}")
_HEAD_BYTES = 256
_SETTINGS = frozenset(("config", "config.worktree", "commondir", "hooks"))
_OTHER_SYSTEMS = frozenset((".hg", ".jj", ".sl"))


def could_create_repository(link: LockedLink, path: str, version: FileVersion) -> bool:
    """Tell whether writing this file could make a repository, or configure one that is here."""
    parts = path.split("/")
    names = fold(path).split("/")
    if not _OTHER_SYSTEMS.isdisjoint(names):
        return True
    # A HEAD is refused by itself: the rest may come in another apply, or from another sandbox.
    if names[-1] == "head" and (version.is_symlink or _is_head(link, version.oid)):
        return True
    return any(
        _is_local_head(link, "/".join((*parts[:depth], "HEAD")))
        for depth, name in enumerate(names)
        if name in _SETTINGS
    )


def _is_head(link: LockedLink, oid: str) -> bool:
    starts = [chunk[:_HEAD_BYTES] for chunk in link.objects.chunks(oid)]
    return bool(starts and _HEAD.match(starts[0]))


def _is_local_head(link: LockedLink, path: str) -> bool:
    with suppress(OSError):
        if read_version(link.root, path):
            with (link.root / path).open("rb") as file:
                return bool(_HEAD.match(file.read(_HEAD_BYTES)))
    return False
