"""Changes local files under a journal, so that an interrupted change is rolled back.

The old and new contents are made durable, then the journal, then the files. Saving the link's
record, which names the transaction, completes it. A journal that no record names is rolled back.
"""

import hashlib
import os
import stat
import uuid
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from pinfold.model.errors import ConflictError
from pinfold.model.io.durable import sync_directory
from pinfold.workspace.transfer.git.objects import ObjectStore
from pinfold.workspace.transfer.git.worktree import is_directory, obstacle, read_version, status
from pinfold.workspace.transfer.locked_link import LockedLink
from pinfold.workspace.transfer.records import FileVersion, Versions
from pinfold.workspace.transfer.safety.paths import directories_of, encode
from pinfold.workspace.transfer.state import (
    LinkRecord,
    StateDirectory,
    load_json,
    load_versions,
    save_json,
)

_SYNCS_AT_ONCE = 64


@dataclass(frozen=True)
class TreeState:
    """This describes the part of the local directory that an apply touches, before or after."""

    files: Versions
    directories: dict[str, int]
    """The mode of each directory. One that only the other state has is removed if it is empty."""

    @classmethod
    def load(cls, stored: Any) -> "TreeState":
        return cls(load_versions(stored["files"]), stored["directories"])


@contextmanager
def locked_root(state: StateDirectory, root: Path) -> Iterator[None]:
    """Lock a local directory against applies, and roll back one that was interrupted there."""
    with state.lock(f"root {root}"):
        _recover(state, root)
        yield


def transact(link: LockedLink, before: TreeState, after: TreeState, record: LinkRecord) -> None:
    """Change the files to `after` and save `record`, or do neither. Call it in `locked_root`."""
    state, root, name = link.state, link.root, uuid.uuid4().hex
    header = {"transaction": name, "link": record.name, "upload": record.upload}
    save_json(state.journal(root), header | {"before": vars(before), "after": vars(after)})
    try:
        _move(root, link.objects, name, before, after, strict=True)
        state.save(replace(record, transaction=name))
    finally:
        _recover(state, root)


def _recover(state: StateDirectory, root: Path) -> None:
    if not (path := state.journal(root)).exists():
        return
    journal = load_json(path)
    name, record = journal["transaction"], state.find(journal["link"])
    if record and record.upload == journal["upload"] and record.transaction != name:
        if not root.is_dir():
            return  # Its disk may be back later, with the files as they were left.
        before, after = TreeState.load(journal["before"]), TreeState.load(journal["after"])
        for file in before.files:
            if not obstacle(root, draft := _draft(file, name)) and status(root / draft):
                (root / draft).unlink()
        with ObjectStore(state.upload(journal["upload"])) as objects:
            _move(root, objects, name, after, before, strict=False)
    path.unlink()
    sync_directory(path.parent)


def matches(found: FileVersion | None, expected: FileVersion | None) -> bool:
    if os.name == "nt" and found and expected:  # Windows has no real modes.
        return found.oid == expected.oid
    return found == expected


def _move(
    root: Path, objects: ObjectStore, name: str, old: TreeState, new: TreeState, *, strict: bool
) -> None:
    """Change the files from `old` to `new`.

    A file that differs from `old` has newer edits. Raise if `strict`, or else leave it alone.
    """

    def is_as_expected(path: str, *, writing: bool) -> bool:
        found = read_version(root, path)
        blocked = writing and not found and bool(obstacle(root, path) or status(root / path))
        if not blocked and matches(found, old.files[path]):
            return True
        if strict:
            raise ConflictError(
                f"{path!r} changed at the last moment, so all was left as it was. Try again.",
                code="file_changing",
            )
        return False

    for path, version in new.files.items():
        if version is None and is_as_expected(path, writing=False) and old.files[path]:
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
    with _syncing() as sync:
        for path, version in new.files.items():
            likely = strict and not obstacle(root, path)
            if version and (likely or is_as_expected(path, writing=True)):
                draft = drafts[path] = root / _draft(path, name)
                if not likely:
                    draft.parent.mkdir(parents=True, exist_ok=True)
                write_new(draft, version.mode, objects.chunks(version.oid), sync)
    # Check just before each rename, after the slow work, so as not to overwrite an editor's save.
    for path, draft in drafts.items():
        if is_as_expected(path, writing=True):
            os.replace(draft, f"{root}/{path}")
        else:
            draft.unlink()
    touched = [
        root / directory
        for directory in {"", *directories_of(new.files)}
        if not obstacle(root, directory) and is_directory(status(root / directory))
    ]
    with ThreadPoolExecutor(_SYNCS_AT_ONCE) as pool:
        list(pool.map(sync_directory, touched))


def _draft(path: str, transaction: str) -> str:
    name = hashlib.sha256(encode(transaction + path)).hexdigest()[:24]
    return f"{path.rpartition('/')[0]}/.pinfold-{name}".lstrip("/")


def write_new(path: Path, mode: int, chunks: Iterable[bytes], sync: Callable[[int], None]) -> None:
    """Create a file or symlink. `sync` gets the file's descriptor; the directory is not synced."""
    if stat.S_ISLNK(mode):
        os.symlink(os.fsdecode(b"".join(chunks)), path)
    else:
        with open(path, "xb", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
            file.writelines(chunks)
            file.flush()
            os.chmod(path, stat.S_IMODE(mode))
            sync(file.fileno())


@contextmanager
def _syncing() -> Iterator[Callable[[int], None]]:
    """Give a function that fsyncs a descriptor in the background. The block's end waits for all.

    Concurrent fsyncs share one filesystem commit, and so take a fraction of the time.
    """
    pending = deque[Future[None]]()

    def sync_soon(descriptor: int) -> None:
        pending.append(pool.submit(_sync_and_close, os.dup(descriptor)))
        if len(pending) > _SYNCS_AT_ONCE:
            pending.popleft().result()

    with ThreadPoolExecutor(_SYNCS_AT_ONCE) as pool:
        yield sync_soon
    for each in pending:
        each.result()


def _sync_and_close(descriptor: int) -> None:
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
