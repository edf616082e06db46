"""Merges a sandbox's changes into the local files, and undoes such an apply."""

import os
import stat
from collections.abc import Collection, Iterable
from dataclasses import replace
from pathlib import Path

from pinfold.model.errors import ConflictError
from pinfold.workspace.transfer.apply.journal import TreeState, matches, transact
from pinfold.workspace.transfer.git.merge import Merge, merge
from pinfold.workspace.transfer.git.packs import PackWriter
from pinfold.workspace.transfer.git.worktree import (
    is_directory,
    list_files,
    obstacle,
    read_version,
    status,
)
from pinfold.workspace.transfer.locked_link import LockedLink
from pinfold.workspace.transfer.records import (
    EXECUTABLE,
    Change,
    Changes,
    FileVersion,
    Note,
    Outcome,
    Versions,
    portable,
    portable_mode,
)
from pinfold.workspace.transfer.safety.paths import directories_of, fold, parents
from pinfold.workspace.transfer.state import load_versions

UNDO_DEPTH = 20


class _Decision:
    """This collects what an apply is to do, change by change, before any file is written."""

    def __init__(self, link: LockedLink, changes: Changes, local: Versions, markers: bool) -> None:
        self._link, self._local, self._markers = link, local, markers
        self._private = _private_edits(link, changes, local)
        self.wanted: dict[str, FileVersion | None] = {}
        self.seen: dict[str, FileVersion | None] = {}
        """The sandbox's versions of the files, which become the next merge's base."""
        self.merged: list[str] = []
        self.conflicts: list[Note] = []
        self.skipped = list(changes.refused)
        self.blocked = False

    def add(self, change: Change, writer: PackWriter, *, overwrite: bool) -> None:
        link, local, path, source = self._link, self._local, change.path, change.old_path
        seen = {source: None, path: change.new}
        known = {each: link.marker.get(each) for each in seen}
        if known == seen:  # These very changes were applied before.
            self.seen |= seen
            return
        if known != {path: None, source: change.old}:
            raise ConflictError(
                f"{path!r} was applied or synced since these changes were fetched. "
                "Fetch them again.",
                code="changes_outdated",
            )
        mine = local[source]
        unseen = known[path] is None and local[path] and portable(local[path]) != change.new
        if overwrite:
            result = Merge(change.new)
        elif unseen and link.is_held_back(path):
            self.skipped.append(Note(path, "it would replace a file that was held back"))
            return
        elif unseen:
            result = Merge(None, "it exists here, and the sandbox made another")
        elif source in self._private:
            result = Merge(None, f"it would take in your edits to {source}, which are held back")
        elif source != path and mine is None and local[path]:  # The same rename was made here.
            result, mine = Merge(change.new), local[path]
        else:
            result = merge(link.objects, writer, change.old, portable(mine), change.new)
            if portable(mine) not in (change.old, change.new):
                self.merged.append(path)
        if result.conflict:
            self.conflicts.append(Note(path, result.conflict))
            self.blocked |= not (self._markers and result.marked)
        self.seen |= seen
        if result.version or not result.conflict:
            new = _with_local_mode(result.version, local[path] or mine)
            self.wanted |= {source: None, path: new}


def apply_changes(
    link: LockedLink, changes: Changes, markers: bool, overwrite: Collection[str], dry_run: bool
) -> Outcome:
    root, record = link.root, link.record
    paths = {path for change in changes.files for path in (change.old_path, change.path)}
    local = _save_local(link, paths)
    old_paths: dict[str, FileVersion | None] = {each.old_path: None for each in changes.files}
    local |= _respelled(root, old_paths | {each.path: each.new for each in changes.files}, local)
    decision = _Decision(link, changes, local, markers)
    with link.objects.writer() as writer:
        for change in changes.files:
            decision.add(change, writer, overwrite=change.path in overwrite)
    after = {path: version for path, version in decision.wanted.items() if version != local[path]}
    in_the_way = _in_the_way(root, after)
    outcome = Outcome(
        result="conflict",
        conflicts=tuple(sorted(decision.conflicts + in_the_way)),
        skipped=tuple(sorted(decision.skipped)),
    )
    if decision.blocked or in_the_way:
        return outcome
    if not decision.seen:
        return replace(outcome, result="no-changes")
    moved = record.moved | decision.seen
    if not after:
        if not dry_run:
            link.state.save(replace(record, moved=moved))
        return replace(outcome, result="already-applied")
    if not dry_run:
        old, new = _tree_states(root, {path: local[path] for path in after}, after)
        marker = {path: link.marker.get(path) for path in decision.seen}
        step = {"before": vars(old), "after": vars(new), "marker": marker}
        record = replace(record, moved=moved, undo=[*record.undo, step][-UNDO_DEPTH:])
        transact(link, old, new, record)
    merged = tuple(path for path in decision.merged if path in after)
    return replace(outcome, result="applied", paths=tuple(sorted(after)), merged=merged)


def undo_last_apply(link: LockedLink, force: bool, dry_run: bool) -> Outcome:
    root, record = link.root, link.record
    if not record.undo:
        return Outcome(result="no-changes")
    *earlier, step = record.undo
    before, after = TreeState.load(step["before"]), TreeState.load(step["after"])
    local = _save_local(link, after.files)
    conflicts = _in_the_way(root, before.files)
    if not force:
        conflicts += [
            Note(path, "it has changed since the apply")
            for path, version in local.items()
            if not matches(version, after.files[path]) and not matches(version, before.files[path])
        ]
    if conflicts:
        return Outcome(result="conflict", conflicts=tuple(sorted(conflicts)))
    if not dry_run:
        record = replace(record, moved=record.moved | load_versions(step["marker"]), undo=earlier)
        now = TreeState(local | _respelled(root, before.files, local), after.directories)
        transact(link, now, before, record)
    return Outcome(result="applied", paths=tuple(sorted(before.files)))


def _save_local(link: LockedLink, paths: Iterable[str]) -> dict[str, FileVersion | None]:
    """Read the local versions, and store their contents for a merge, a rollback or an undo."""
    local = {path: read_version(link.root, path) for path in paths}
    stored = link.objects.sizes({version.oid for version in local.values() if version})
    with link.objects.writer() as writer:
        for path, version in local.items():
            if version and version.oid not in stored:
                local[path] = read_version(link.root, path, writer.add)
    return local


def _respelled(root: Path, wanted: Versions, local: Versions) -> dict[str, None]:
    """Mark as absent the new names that only seem to exist, on a disk that ignores case.

    On such a disk, `readme` seems to exist while `README`, which it replaces, is still there.
    """
    going = {fold(path): path for path in wanted if wanted[path] is None and local[path]}
    return {
        path: None
        for path, version in wanted.items()
        if version and local[path] and (twin := going.get(fold(path)))
        if os.path.samestat(os.lstat(root / path), os.lstat(root / twin))
    }


def _private_edits(link: LockedLink, changes: Changes, local: Versions) -> set[str]:
    """Find locally edited files that are held back, but would be synced under their new name."""
    edited = {
        change.old_path
        for change in changes.files
        if change.kind == "renamed" and portable(local[change.old_path]) not in (None, change.old)
    }
    if not edited:
        return edited
    listed = {*list_files(link.root, link.objects.directory), *link.rules.include}
    held = {path for path in edited if path not in listed or link.is_held_back(path)}
    # Under another name, a file such as a tracked .npmrc would be searched less closely.
    held |= {path for path in edited if link.rules.hold(path)}
    return held | link.ignored_at_upload(edited)


def _with_local_mode(
    version: FileVersion | None, present: FileVersion | None
) -> FileVersion | None:
    """Give a version its full mode: the executable bit is the sandbox's, and the rest is local."""
    if version is None or version.is_symlink:
        return version
    if present and portable_mode(present.mode) == version.mode:
        return FileVersion(present.mode & ~(stat.S_ISUID | stat.S_ISGID), version.oid)
    mode = present.mode & 0o666 if present and not present.is_symlink else 0o666 & ~_umask()
    if version.mode == EXECUTABLE:
        mode |= stat.S_IXUSR | (mode & 0o044) >> 2
    return FileVersion(stat.S_IFREG | mode, version.oid)


def _in_the_way(root: Path, wanted: Versions) -> list[Note]:
    notes = []
    going = {path for path, version in wanted.items() if version is None}
    for path in wanted.keys() - going:
        if any(wanted.get(parent) for parent in parents(path)):
            notes.append(Note(path, "it would be written through a symlink or a file"))
        elif blocker := obstacle(root, path):
            if blocker not in going:
                notes.append(Note(path, f"{blocker} is a symlink or a file here, not a directory"))
        elif is_directory(found := status(root / path)):
            if not going.issuperset(_inside(root, path)[1]):
                notes.append(Note(path, "a directory with other files is in its place"))
        elif found and not (stat.S_ISREG(found.st_mode) or stat.S_ISLNK(found.st_mode)):
            notes.append(Note(path, "a socket, pipe or device is in its place"))
    return notes


def _inside(root: Path, top: str) -> tuple[list[str], list[str]]:
    """List the directories from `top` down, and everything else that is in them."""
    directories, others = [top], list[str]()
    for directory in directories:
        for name in os.listdir(root / directory):
            path = f"{directory}/{name}"
            (directories if is_directory(status(root / path)) else others).append(path)
    return directories, others


def _tree_states(root: Path, before: Versions, after: Versions) -> tuple[TreeState, TreeState]:
    """Describe the tree before and after, with directories that are needed or may be emptied."""

    def mode_of(path: str) -> int | None:
        found = None if obstacle(root, path) else status(root / path)
        return stat.S_IMODE(found.st_mode) if found and is_directory(found) else None

    needed = directories_of(filter(after.get, after))
    touched = directories_of(after)
    for path in after:
        if mode_of(path) is not None:
            touched.update(_inside(root, path)[0])
    existing = {path: mode for path in touched if (mode := mode_of(path)) is not None}
    default = 0o777 & ~_umask()
    wanted = {path: existing.get(path, default) for path in needed}
    return TreeState(before, existing), TreeState(after, wanted)


def _umask() -> int:
    # The umask can be read only by setting it. Meanwhile, 0o077 keeps other threads' files private.
    mask = os.umask(0o077)
    os.umask(mask)
    return mask
