"""Applying a sandbox's changes to the local files, and taking that back."""

import os
import stat
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field, replace
from pathlib import Path

from pinfold.model.errors import ConflictError
from pinfold.workspace.transfer.apply.journal import Side, matches, transact
from pinfold.workspace.transfer.context import Context
from pinfold.workspace.transfer.git.listing import list_files
from pinfold.workspace.transfer.git.merge import Merge, merge
from pinfold.workspace.transfer.git.packs import PackWriter
from pinfold.workspace.transfer.records import (
    EXECUTABLE,
    Change,
    Changes,
    Entry,
    Note,
    Outcome,
    Versions,
    portable,
    portable_mode,
)
from pinfold.workspace.transfer.safety.ignores import ignored_at_upload
from pinfold.workspace.transfer.safety.paths import fold, parents
from pinfold.workspace.transfer.state import load_versions
from pinfold.workspace.transfer.worktree import is_directory, obstacle, read_entry, status, umask

UNDO_DEPTH = 20


@dataclass
class _Decision:
    wanted: dict[str, Entry | None] = field(default_factory=dict)
    seen: dict[str, Entry | None] = field(default_factory=dict)
    """Where the marker moves to."""
    merged: list[str] = field(default_factory=list)
    conflicts: list[Note] = field(default_factory=list)
    skipped: list[Note] = field(default_factory=list)
    blocked: bool = False
    private: Collection[str] = ()


def apply(
    context: Context, changes: Changes, markers: bool, overwrite: Collection[str], dry_run: bool
) -> Outcome:
    root, record = context.root, context.record
    paths = {path for change in changes.files for path in (change.old_path, change.path)}
    local = _save_local(context, paths)
    _hide_respelled(root, changes, local)
    decision = _Decision(skipped=list(changes.refused))
    decision.private = _private_edits(context, changes, local)
    with context.objects.writer() as writer:
        for change in changes.files:
            _decide(context, writer, change, local, decision, markers, change.path in overwrite)
    after = {path: entry for path, entry in decision.wanted.items() if entry != local[path]}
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
            context.state.save(replace(record, moved=moved))
        return replace(outcome, result="already-applied")
    if not dry_run:
        old, new = _sides(root, {path: local[path] for path in after}, after)
        marker = {path: context.marker.get(path) for path in decision.seen}
        step = {"before": vars(old), "after": vars(new), "marker": marker}
        record = replace(record, moved=moved, undo=[*record.undo, step][-UNDO_DEPTH:])
        transact(context.state, root, context.objects, old, new, record)
    merged = tuple(path for path in decision.merged if path in after)
    return replace(outcome, result="applied", paths=tuple(sorted(after)), merged=merged)


def undo(context: Context, force: bool, dry_run: bool) -> Outcome:
    root, record = context.root, context.record
    if not record.undo:
        return Outcome(result="no-changes")
    *earlier, step = record.undo
    before, after = Side.load(step["before"]), Side.load(step["after"])
    local = _save_local(context, after.files)
    conflicts = _in_the_way(root, before.files)
    if not force:
        conflicts += [
            Note(path, "it has changed since the apply")
            for path, entry in local.items()
            if not matches(entry, after.files[path]) and not matches(entry, before.files[path])
        ]
    if conflicts:
        return Outcome(result="conflict", conflicts=tuple(sorted(conflicts)))
    if not dry_run:
        record = replace(record, moved=record.moved | load_versions(step["marker"]), undo=earlier)
        now = Side(local | _respelled(root, before.files, local), after.directories)
        transact(context.state, root, context.objects, now, before, record)
    return Outcome(result="applied", paths=tuple(sorted(before.files)))


def _save_local(context: Context, paths: Iterable[str]) -> dict[str, Entry | None]:
    """The local versions, with their contents stored for a merge, a rollback or an undo."""
    local = {path: read_entry(context.root, path) for path in paths}
    stored = context.objects.sizes({entry.oid for entry in local.values() if entry})
    with context.objects.writer() as writer:
        for path, entry in local.items():
            if entry and entry.oid not in stored:
                local[path] = read_entry(context.root, path, writer.add)
    return local


def _hide_respelled(root: Path, changes: Changes, local: dict[str, Entry | None]) -> None:
    wanted: dict[str, Entry | None] = {change.old_path: None for change in changes.files}
    local |= _respelled(root, wanted | {each.path: each.new for each in changes.files}, local)


def _respelled(root: Path, wanted: Versions, local: Versions) -> dict[str, None]:
    """Where case is ignored, `readme` seems to exist already when it is to replace `README`."""
    going = {fold(path): path for path, entry in wanted.items() if entry is None and local[path]}
    return {
        path: None
        for path, entry in wanted.items()
        if entry and local[path] and (twin := going.get(fold(path)))
        if os.path.samestat(os.lstat(root / path), os.lstat(root / twin))
    }


def _private_edits(context: Context, changes: Changes, local: Versions) -> set[str]:
    """Edited files that a sync would keep here, but would send under the name that they now get."""
    edited = {
        change.old_path
        for change in changes.files
        if change.kind == "renamed" and portable(local[change.old_path]) not in (None, change.old)
    }
    if not edited:
        return edited
    listed = {*list_files(context.root, context.objects.directory), *context.rules.include}
    held = {path for path in edited if path not in listed or context.is_held_back(path)}
    return held | ignored_at_upload(context, edited)


def _decide(
    context: Context,
    writer: PackWriter,
    change: Change,
    local: Versions,
    decision: _Decision,
    markers: bool,
    overwrite: bool,
) -> None:
    path, source = change.path, change.old_path
    seen = {source: None, path: change.new}
    known = {each: context.marker.get(each) for each in seen}
    if known == seen:  # These very changes were applied before.
        decision.seen |= seen
        return
    if known != {path: None, source: change.old}:
        raise ConflictError(
            f"{path!r} was applied or synced since these changes were fetched. Fetch them again.",
            code="changes_outdated",
        )
    mine = local[source]
    unseen = known[path] is None and local[path] and portable(local[path]) != change.new
    if overwrite:
        result = Merge(change.new)
    elif unseen and context.is_held_back(path):
        decision.skipped.append(Note(path, "it would replace a file that was held back"))
        return
    elif unseen:
        result = Merge(None, "it exists here, and the sandbox made another")
    elif source in decision.private:
        result = Merge(None, f"it would take in your edits to {source}, which are held back")
    elif source != path and mine is None and local[path]:  # The same rename was made here.
        result, mine = Merge(change.new), local[path]
    else:
        result = merge(context.objects, writer, change.old, portable(mine), change.new)
        if portable(mine) not in (change.old, change.new):
            decision.merged.append(path)
    if result.conflict:
        decision.conflicts.append(Note(path, result.conflict))
        decision.blocked |= not (markers and result.marked)
    decision.seen |= seen
    if result.entry or not result.conflict:
        decision.wanted |= {source: None, path: _with_local_mode(result.entry, local[path] or mine)}


def _with_local_mode(entry: Entry | None, present: Entry | None) -> Entry | None:
    """Only the executable bit travels. The rest is the present file's, or the user's default."""
    if entry is None or entry.is_symlink:
        return entry
    if present and portable_mode(present.mode) == entry.mode:
        return Entry(present.mode & ~(stat.S_ISUID | stat.S_ISGID), entry.oid)
    mode = present.mode & 0o666 if present and not present.is_symlink else 0o666 & ~umask()
    if entry.mode == EXECUTABLE:
        mode |= stat.S_IXUSR | (mode & 0o044) >> 2
    return Entry(stat.S_IFREG | mode, entry.oid)


def _in_the_way(root: Path, wanted: Versions) -> list[Note]:
    notes = []
    going = {path for path, entry in wanted.items() if entry is None}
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
    """The directories from `top` down, and all else in them."""
    directories, others = [top], list[str]()
    for directory in directories:
        for name in os.listdir(root / directory):
            path = f"{directory}/{name}"
            (directories if is_directory(status(root / path)) else others).append(path)
    return directories, others


def _sides(root: Path, before: Versions, after: Versions) -> tuple[Side, Side]:
    """Adds the directories that the files need, and those that they may leave empty."""

    def mode_of(path: str) -> int | None:
        found = None if obstacle(root, path) else status(root / path)
        return stat.S_IMODE(found.st_mode) if found and is_directory(found) else None

    needed = {parent for path, entry in after.items() if entry for parent in parents(path)}
    touched = {parent for path in after for parent in parents(path)}
    for path in after:
        if mode_of(path) is not None:
            touched.update(_inside(root, path)[0])
    existing = {path: mode for path in touched if (mode := mode_of(path)) is not None}
    default = 0o777 & ~umask()
    return Side(before, existing), Side(
        after, {path: existing.get(path, default) for path in needed}
    )
