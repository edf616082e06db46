"""The plain data that the library takes and gives."""

import stat
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal, NamedTuple, TypeAlias

FILE, EXECUTABLE, SYMLINK = 0o100644, 0o100755, 0o120000

Progress: TypeAlias = Callable[[str, int, int], None]
"""Takes a step, how much of it is done, and its total.

`read` and `unpack` count files; `send` and `fetch` count bytes.
"""


def no_progress(step: str, done: int, total: int) -> None:
    """For callers that show none."""


class Entry(NamedTuple):
    """One version of a file: its mode, and the id that git gives its content."""

    mode: int
    oid: str

    @property
    def is_symlink(self) -> bool:
        return stat.S_ISLNK(self.mode)


Versions: TypeAlias = Mapping[str, Entry | None]
"""By path. None is a file that is absent."""


def portable(entry: Entry | None) -> Entry | None:
    """`entry` with only as much of its mode as travels."""
    return entry and Entry(portable_mode(entry.mode), entry.oid)


def portable_mode(mode: int) -> int:
    return SYMLINK if stat.S_ISLNK(mode) else EXECUTABLE if mode & stat.S_IXUSR else FILE


class Note(NamedTuple):
    """A path, and why it was held back, skipped or in conflict. A directory's ends in `/`."""

    path: str
    reason: str


@dataclass(frozen=True, kw_only=True)
class Plan:
    """What an upload sends. The contents are already copied, so later edits cannot slip in."""

    id: str
    root: Path
    files: tuple[str, ...] = field(repr=False)
    size: int
    held_back: tuple[Note, ...]
    digest: str
    """Of the names, modes and contents. An approval holds for any plan with the same one."""


@dataclass(frozen=True, kw_only=True)
class Change:
    path: str
    kind: Literal["added", "modified", "deleted", "renamed"]
    old_path: str
    """Differs from `path` only in a rename."""
    old: Entry | None
    new: Entry | None
    insertions: int
    deletions: int
    binary: bool
    flags: tuple[str, ...]
    """Reasons to look closely before applying it."""


@dataclass(frozen=True, kw_only=True)
class Changes:
    """What the sandbox did since the marker. The contents are already fetched and checked."""

    files: tuple[Change, ...]
    refused: tuple[Note, ...]
    """What can never be applied."""

    def __bool__(self) -> bool:
        return bool(self.files or self.refused)

    @property
    def insertions(self) -> int:
        return sum(change.insertions for change in self.files)

    @property
    def deletions(self) -> int:
        return sum(change.deletions for change in self.files)


@dataclass(frozen=True, kw_only=True)
class Outcome:
    """Of an apply, an undo or a sync. With `conflict`, nothing was changed."""

    result: Literal["applied", "already-applied", "no-changes", "conflict"]
    paths: tuple[str, ...] = ()
    """Those written or deleted."""
    merged: tuple[str, ...] = ()
    """Those of `paths` that both sides had edited."""
    conflicts: tuple[Note, ...] = ()
    """With `applied`, the files that now hold conflict markers."""
    skipped: tuple[Note, ...] = ()
    """Refused or held back, and so left out. Always show these."""
    commit: str | None = None
    """The tip of the new branch."""
