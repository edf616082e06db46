"""This module has the plain data that transfers take and give."""

import stat
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal, NamedTuple, TypeAlias

FILE, EXECUTABLE, SYMLINK, GITLINK = 0o100644, 0o100755, 0o120000, 0o160000
IGNORED = "git ignores it"
"""The reason of an included file that nothing else would have kept from the upload."""

Progress: TypeAlias = Callable[[str, int, int], None]
"""A progress callback takes the name of a step, how much of it is done, and its total.

`read` and `unpack` count files, `send` and `fetch` count bytes, and `check` counts commits.
"""


def no_progress(step: str, done: int, total: int) -> None:
    """Ignore progress. This is the default callback."""


class FileVersion(NamedTuple):
    """A version of a file is its mode, and the id that git gives its content."""

    mode: int
    oid: str

    @property
    def is_symlink(self) -> bool:
        return stat.S_ISLNK(self.mode)


Versions: TypeAlias = Mapping[str, FileVersion | None]
"""This maps each path to its version, or to None if the file is absent."""


def portable(version: FileVersion | None) -> FileVersion | None:
    """Reduce the mode to what a transfer carries: file, executable or symlink."""
    return version and FileVersion(portable_mode(version.mode), version.oid)


def portable_mode(mode: int) -> int:
    return SYMLINK if stat.S_ISLNK(mode) else EXECUTABLE if mode & stat.S_IXUSR else FILE


class Note(NamedTuple):
    """A note says why a path was held back, skipped or in conflict. Directory paths end in `/`."""

    path: str
    reason: str


@dataclass(frozen=True, kw_only=True)
class Plan:
    """A plan lists what an upload sends. It has its own copy of the files, so no edit alters it."""

    id: str
    root: Path
    files: tuple[str, ...] = field(repr=False)
    size: int
    held_back: tuple[Note, ...]
    digest: str
    """The hash of names, modes and contents. An approval holds for any plan with the same one."""
    included: tuple[Note, ...] = ()
    """The files that go only because they were included, with what would have kept each here."""


@dataclass(frozen=True, kw_only=True)
class Change:
    """A change is one file that the sandbox added, modified, deleted or renamed."""

    path: str
    kind: Literal["added", "modified", "deleted", "renamed"]
    old_path: str
    """The path before the change, which differs from `path` only in a rename."""
    old: FileVersion | None
    new: FileVersion | None
    insertions: int
    deletions: int
    binary: bool
    flags: tuple[str, ...]
    """The reasons to look closely at this change before applying it."""


@dataclass(frozen=True, kw_only=True)
class Changes:
    """These are a sandbox's changes since the last apply or sync, fetched and checked."""

    files: tuple[Change, ...]
    refused: tuple[Note, ...]
    """The changes that can never be applied, each with the reason."""

    def __bool__(self) -> bool:
        return bool(self.files or self.refused)

    @property
    def versions(self) -> Versions:
        """What each changed path holds afterwards."""
        gone = dict.fromkeys(change.old_path for change in self.files)
        return gone | {change.path: change.new for change in self.files}

    @property
    def insertions(self) -> int:
        return sum(change.insertions for change in self.files)

    @property
    def deletions(self) -> int:
        return sum(change.deletions for change in self.files)


@dataclass(frozen=True, kw_only=True)
class Commit:
    """A commit is one of the sandbox's, with its changes from its first parent."""

    id: str
    """Its id in the sandbox. On a branch it gets another."""
    parents: tuple[str | None, ...]
    """Earlier commits of the series or commits of the user's. None is the upload's files."""
    message: str
    authored: str | None
    committed: str | None
    """These two are dates as git writes them, or None where the sandbox's made no sense."""
    changes: Changes


@dataclass(frozen=True, kw_only=True)
class Series:
    """A series has all that a sandbox has committed since the upload, fetched and checked."""

    commits: tuple[Commit, ...]
    """The commits, each after its parents."""
    head: str | None
    """The sandbox's HEAD, named as a commit's parent is."""
    uncommitted: Changes
    """What differs between that commit and the sandbox's files."""
    joined: tuple[str, ...]
    """The user's commits, other than the upload's, that were merged in or built on."""
    is_whole: bool
    """Whether it ends in the changes that it was fetched for. The agent may have moved on."""


@dataclass(frozen=True, kw_only=True)
class Outcome:
    """An outcome says what an apply, an undo or a sync did. With `conflict`, it changed nothing."""

    result: Literal["applied", "already-applied", "no-changes", "conflict"]
    paths: tuple[str, ...] = ()
    """The paths that were written or deleted."""
    merged: tuple[str, ...] = ()
    """The paths that both sides had edited."""
    conflicts: tuple[Note, ...] = ()
    """The files in conflict. If the result is `applied`, they now hold conflict markers."""
    skipped: tuple[Note, ...] = ()
    """The files that were refused or held back, and so left out. Always show these."""
    commit: str | None = None
    """After an apply to a branch, the id of that branch's last commit."""
    commit_count: int = 0
    """How many commits of the sandbox's work were written on that branch."""
