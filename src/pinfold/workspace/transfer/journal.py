"""Changing local files so that an interruption at any point is rolled back.

The old and new contents are made durable, then the journal, then the files. Saving the link's
record, which names the transaction, completes it. A journal that no record names is rolled back.
"""

import os
import uuid
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from pinfold.model.errors import ConflictError
from pinfold.workspace.transfer.disk import sync_directory
from pinfold.workspace.transfer.names import parents
from pinfold.workspace.transfer.objects import Objects
from pinfold.workspace.transfer.records import Entry, Versions
from pinfold.workspace.transfer.state import Record, State, load_json, load_versions, save_json
from pinfold.workspace.transfer.worktree import (
    is_directory,
    obstacle,
    read_entry,
    status,
    write_entry,
)


@dataclass(frozen=True)
class Side:
    """The touched part of the local directory, before or after."""

    files: Versions
    directories: dict[str, int]
    """With their modes. One that only the other side has is removed if it is empty."""

    @classmethod
    def load(cls, stored: Any) -> "Side":
        return cls(load_versions(stored["files"]), stored["directories"])


def transact(
    state: State, root: Path, objects: Objects, before: Side, after: Side, record: Record
) -> None:
    """Go from `before` to `after` and save `record`, or do neither. The caller locks `root`."""
    name = uuid.uuid4().hex
    entry = {"transaction": name, "link": record.name, "upload": record.upload}
    save_json(state.journal(root), entry | {"before": vars(before), "after": vars(after)})
    try:
        _move(root, objects, name, before, after, strict=True)
        state.save(replace(record, transaction=name))
    finally:
        recover(state, root)


def recover(state: State, root: Path) -> None:
    if not (path := state.journal(root)).exists():
        return
    journal = load_json(path)
    name, record = journal["transaction"], state.find(journal["link"])
    if record and record.transaction != name and root.is_dir():
        before, after = Side.load(journal["before"]), Side.load(journal["after"])
        for directory in _parents_of(before):
            if not obstacle(root, draft := _draft(directory, name)) and status(root / draft):
                (root / draft).unlink()
        with Objects(state.upload(journal["upload"])) as objects:
            _move(root, objects, name, after, before, strict=False)
    path.unlink()
    sync_directory(path.parent)


def matches(found: Entry | None, expected: Entry | None) -> bool:
    if os.name == "nt" and found and expected:  # It makes modes up.
        return found.oid == expected.oid
    return found == expected


def _move(root: Path, objects: Objects, name: str, old: Side, new: Side, *, strict: bool) -> None:
    """A file that is not as `old` says is someone's newer work: an error if `strict`, else kept."""

    def is_as_expected(path: str, *, writing: bool) -> bool:
        found = read_entry(root, path)
        blocked = writing and not found and bool(obstacle(root, path) or status(root / path))
        if not blocked and matches(found, old.files[path]):
            return True
        if strict:
            raise ConflictError(
                f"{path!r} changed at the last moment, so all was left as it was. Try again.",
                code="file_changing",
            )
        return False

    for path, entry in new.files.items():
        if entry is None and is_as_expected(path, writing=False) and old.files[path]:
            (root / path).unlink()
    for directory in sorted(old.directories.keys() - new.directories.keys(), reverse=True):
        if not obstacle(root, directory):
            with suppress(OSError):
                (root / directory).rmdir()
    for directory, mode in sorted(new.directories.items()):
        if not obstacle(root, directory):
            if not status(root / directory):
                (root / directory).mkdir(parents=True)
            elif strict or not is_directory(status(root / directory)):
                continue
            # A rollback may have been cut short just here, so it sets the mode again.
            if os.lstat(root / directory).st_mode & 0o7777 != mode:
                (root / directory).chmod(mode)
    for path, entry in new.files.items():
        if entry and is_as_expected(path, writing=True):
            (root / path).parent.mkdir(parents=True, exist_ok=True)
            draft = root / _draft(path.rpartition("/")[0], name)
            write_entry(root / path, entry.mode, objects.chunks(entry.oid), draft=draft)
    for directory in _parents_of(new):
        if not obstacle(root, directory) and is_directory(status(root / directory)):
            sync_directory(root / directory)


def _parents_of(side: Side) -> set[str]:
    return {"", *(parent for path in side.files for parent in parents(path))}


def _draft(directory: str, transaction: str) -> str:
    return f"{directory}/.pinfold-{transaction}".lstrip("/")
