"""Checks the files that a scan found, and describes them as changes to review."""

import posixpath
import re
from collections.abc import Collection, Iterator
from contextlib import suppress
from typing import Literal

from pinfold.model.errors import InvalidRequestError
from pinfold.workspace.transfer.download.scan import scan
from pinfold.workspace.transfer.git.diff import compare
from pinfold.workspace.transfer.git.remote import RemoteDirectory
from pinfold.workspace.transfer.git.worktree import read_version
from pinfold.workspace.transfer.locked_link import LockedLink, is_gitignore
from pinfold.workspace.transfer.records import (
    EXECUTABLE,
    Change,
    Changes,
    FileVersion,
    Note,
    Progress,
    Versions,
)
from pinfold.workspace.transfer.safety.paths import (
    MAX_LOCAL_PATH_BYTES,
    clashes,
    decode,
    encode,
    fold,
    names_git,
    parents,
)
from pinfold.workspace.transfer.safety.rules import runs_by_itself
from pinfold.workspace.transfer.state import Marker

_HEAD = re.compile(rb"ref:\s*refs/|refs/|[0-9a-fA-F]{40}")
_HEAD_BYTES = 256
_SETTINGS = frozenset(("config", "config.worktree", "commondir", "hooks"))
_OTHER_SYSTEMS = frozenset((".hg", ".jj", ".sl"))


def find_changes(link: LockedLink, remote: RemoteDirectory, progress: Progress) -> Changes:
    return check_changes(link, link.marker, *scan(remote, link.marker, link.objects, progress))


def check_changes(
    link: LockedLink,
    marker: Marker,
    found: Versions,
    refused: list[Note],
    may_clash: Collection[str] | None = None,
) -> Changes:
    """Describe how `found` differs from `marker`, and add what may not be written to `refused`.

    A caller that knows which paths `may_clash` with others spares a walk of all the files.
    """
    versions = {path: new for path, new in found.items() if new != marker.get(path)}
    for path, new in list(versions.items()):
        if new and (reason := _refusal_here(link, path, new)):
            refused.append(Note(path, reason))
            del versions[path]
    added = {path for path in versions if marker.get(path) is None}
    if any(may_clash is None or path in may_clash for path in added):
        deleted = {path for path, new in versions.items() if new is None}
        for path, reason in clashes(added, marker.paths() - deleted).items():
            refused.append(Note(path, reason))
            del versions[path]
    paths = sorted(versions)
    pairs = [(marker.get(path), versions[path]) for path in paths]
    files = []
    for each in compare(link.objects, pairs) if pairs else ():
        path, old, new = paths[each.new], pairs[each.old][0], pairs[each.new][1]
        kind: Literal["added", "modified", "deleted", "renamed"] = "renamed"
        if each.old == each.new:
            kind = "modified" if old and new else "added" if new else "deleted"
        change = Change(
            path=path,
            kind=kind,
            old_path=paths[each.old],
            old=old,
            new=new,
            insertions=each.insertions,
            deletions=each.deletions,
            binary=each.binary,
            flags=tuple(_flags(link, path, old, new)),
        )
        files.append(change)
    files.sort(key=lambda change: change.path)
    return Changes(files=tuple(files), refused=tuple(sorted(refused)))


def _refusal_here(link: LockedLink, path: str, new: FileVersion) -> str | None:
    if len(encode(f"{link.root}/{path}")) > MAX_LOCAL_PATH_BYTES:
        return "its name is too long"
    if _could_create_repository(link, path, new):
        return "it could set up a repository whose settings run commands"
    return None


def _could_create_repository(link: LockedLink, path: str, version: FileVersion) -> bool:
    """Tell whether writing this file could make a repository, or configure one that is here.

    Git takes any directory with a HEAD, objects and refs for a repository, and runs the commands
    that its settings name. A shell prompt that shows the branch runs git on a mere `cd` there.
    """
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


def _flags(
    link: LockedLink, path: str, old: FileVersion | None, new: FileVersion | None
) -> Iterator[str]:
    if link.is_held_back(path):
        yield "excluded from uploads"
    if runs_by_itself(path):
        yield "tools may run it by themselves"
    if is_gitignore(path):
        yield "it decides which local files a sync sends"
    if new and new.mode == EXECUTABLE and not (old and old.mode == EXECUTABLE):
        yield "newly executable"
    if new and new.is_symlink:
        target = decode(link.objects.read(new.oid))
        # After a name, which may be a symlink itself, `..` can lead anywhere.
        climbs_later = ".." in target.lstrip("./").split("/")
        leads_to = posixpath.normpath(posixpath.join(posixpath.dirname(path), target))
        if climbs_later or leads_to.split("/")[0] in ("", "..") or names_git(leads_to):
            yield "a symlink that may lead outside"


def choose(changes: Changes, paths: Collection[str]) -> Changes:
    """Keep the changes at or under `paths`, or all if it is empty. Either name selects a rename."""
    if not paths:
        return changes
    wanted, used = {posixpath.normpath(path) for path in paths}, set()

    def is_wanted(*names: str) -> bool:
        hits = wanted & {each for name in names for each in (".", name, *parents(name))}
        used.update(hits)
        return bool(hits)

    chosen = Changes(
        files=tuple(each for each in changes.files if is_wanted(each.path, each.old_path)),
        refused=tuple(note for note in changes.refused if is_wanted(note.path)),
    )
    if unused := wanted - used - {"."}:
        raise InvalidRequestError(
            f"The sandbox has no change at {min(unused)!r}. Give a path as the diff shows it.",
            code="path_unchanged",
        )
    return chosen
