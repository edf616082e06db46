"""Changing local files so that an interruption at any point is rolled back.

The old and new contents are made durable, then the journal, then the files. Saving the link's
record, which names the transaction, completes it. A journal that no record names is rolled back.
"""

import hashlib
import os
import uuid
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from pinfold.model.errors import ConflictError
from pinfold.workspace.transfer.disk import sync_directories, sync_directory, syncing
from pinfold.workspace.transfer.git.objects import Objects
from pinfold.workspace.transfer.records import Entry, Versions
from pinfold.workspace.transfer.safety.paths import encode, parents
from pinfold.workspace.transfer.state import Record, State, load_json, load_versions, save_json
from pinfold.workspace.transfer.worktree import (
    is_directory,
    obstacle,
    read_entry,
    status,
    write_new,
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
    if record and record.upload == journal["upload"] and record.transaction != name:
        if not root.is_dir():
            return  # Its disk may be back later, with the files as they were left.
        before, after = Side.load(journal["before"]), Side.load(journal["after"])
        for file in before.files:
            if not obstacle(root, draft := _draft(file, name)) and status(root / draft):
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
    drafts = {}
    with syncing() as sync:
        for path, entry in new.files.items():
            likely = strict and not obstacle(root, path)
            if entry and (likely or is_as_expected(path, writing=True)):
                draft = drafts[path] = root / _draft(path, name)
                if not likely:
                    draft.parent.mkdir(parents=True, exist_ok=True)
                write_new(draft, entry.mode, objects.chunks(entry.oid), sync)
    # All that is slow comes before this check, or an editor's save could fall in between.
    for path, draft in drafts.items():
        if is_as_expected(path, writing=True):
            os.replace(draft, f"{root}/{path}")
        else:
            draft.unlink()
    sync_directories(
        root / directory
        for directory in {"", *(parent for path in new.files for parent in parents(path))}
        if not obstacle(root, directory) and is_directory(status(root / directory))
    )


def _draft(path: str, transaction: str) -> str:
    name = hashlib.sha256(encode(transaction + path)).hexdigest()[:24]
    return f"{path.rpartition('/')[0]}/.pinfold-{name}".lstrip("/")
