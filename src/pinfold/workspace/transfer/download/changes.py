"""The files that a scan found are checked here, and described as changes to review."""

import posixpath
from collections.abc import Collection, Iterator
from typing import Literal

from pinfold.model.errors import InvalidRequestError
from pinfold.workspace.transfer.download.nested_repositories import could_create_repository
from pinfold.workspace.transfer.download.scan import scan
from pinfold.workspace.transfer.git.diff import compare
from pinfold.workspace.transfer.git.remote import RemoteDirectory
from pinfold.workspace.transfer.locked_link import LockedLink, is_gitignore
from pinfold.workspace.transfer.records import (
    EXECUTABLE,
    Change,
    Changes,
    FileVersion,
    Note,
    Progress,
)
from pinfold.workspace.transfer.safety.paths import (
    MAX_LOCAL_PATH_BYTES,
    clashes,
    decode,
    encode,
    names_git,
    parents,
)
from pinfold.workspace.transfer.safety.rules import runs_by_itself


def find_changes(link: LockedLink, remote: RemoteDirectory, progress: Progress) -> Changes:
    marker = link.marker
    found = scan(remote, marker, link.objects, progress)
    versions = {path: new for path, new in found.versions.items() if new != marker.get(path)}
    refused = found.refused
    for path, new in list(versions.items()):
        if new and (reason := _refusal_here(link, path, new)):
            refused.append(Note(path, reason))
            del versions[path]
    if added := {path for path in versions if marker.get(path) is None}:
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
    if could_create_repository(link, path, new):
        return "it could set up a repository whose settings run commands"
    return None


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
    """Keep the changes at or under `paths`, or all if there are none. A rename has two names."""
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
