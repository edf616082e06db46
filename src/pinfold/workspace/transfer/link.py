"""A link ties a local directory to its copy in one sandbox."""

import hashlib
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import TypeVar

from pinfold.model.errors import NotFoundError, SandboxStoppedError
from pinfold.sdk.sandbox.sync_sandbox import Sandbox
from pinfold.workspace.transfer.apply.branch import check_branch, commit_to_branch
from pinfold.workspace.transfer.apply.files import apply_changes, undo_last_apply
from pinfold.workspace.transfer.apply.journal import locked_root
from pinfold.workspace.transfer.download.changes import find_changes
from pinfold.workspace.transfer.download.commits import find_series
from pinfold.workspace.transfer.git.diff import patches
from pinfold.workspace.transfer.git.objects import ObjectStore
from pinfold.workspace.transfer.git.remote import RemoteDirectory
from pinfold.workspace.transfer.locked_link import LockedLink
from pinfold.workspace.transfer.records import Changes, Outcome, Progress, Series, no_progress
from pinfold.workspace.transfer.render import render_patch
from pinfold.workspace.transfer.state import LinkRecord, StateDirectory
from pinfold.workspace.transfer.upload.sync import send_local_edits

_T = TypeVar("_T")


class DirectoryLink:
    """A link fetches, applies and syncs the changes between a local directory and one sandbox.

    Get one from `Transfers`. Any process may use it at any time, also while the agent runs. It
    keeps a marker: the last version of each file that both sides have seen.
    """

    def __init__(self, state: StateDirectory, name: str) -> None:
        record = state.record(name)
        self._state = state
        self._upload = record.upload
        self.name = name
        self.root = Path(state.origin(record.upload).root)
        self.directory = record.directory
        """The path of the uploaded directory in the sandbox."""

    @classmethod
    def create(cls, state: StateDirectory, record: LinkRecord) -> "DirectoryLink":
        replaced = state.find(record.name)
        if replaced:
            cls(state, record.name).recover()
        with state.lock(f"link {record.name}"), state.lock("uploads"):
            state.origin(record.upload)  # Raises if it was discarded meanwhile.
            state.save(record)
        if replaced:
            state.sweep(replaced.upload)
        return cls(state, record.name)

    def fork(self, name: str) -> "DirectoryLink":
        """Make a link for a fork of the sandbox, with a marker of its own. No content is copied."""
        record = self._state.record(self.name)
        return DirectoryLink.create(
            self._state, replace(record, name=name, undo=[], transaction=None)
        )

    def changes(self, sandbox: Sandbox, *, progress: Progress = no_progress) -> Changes:
        """Fetch the sandbox's changes since the last apply or sync. An empty result is falsy."""
        return self._read(sandbox, lambda link, remote: find_changes(link, remote, progress))

    def series(
        self,
        sandbox: Sandbox,
        changes: Changes,
        *,
        paths: Collection[str] = (),
        progress: Progress = no_progress,
    ) -> Series | None:
        """Fetch the commits behind `changes` for `apply_to_branch`, or None if there are none.

        If `changes` were chosen by `paths`, give those too.
        """
        return self._read(
            sandbox, lambda link, remote: find_series(link, remote, changes, paths, progress)
        )

    def _read(self, sandbox: Sandbox, find: Callable[[LockedLink, RemoteDirectory], _T]) -> _T:
        with self._locked() as link:
            remote = RemoteDirectory(sandbox, link.record.directory, link.record.upload)
            # An idle pane or run may stop at any moment. This only reads, so a retry is safe.
            with suppress(SandboxStoppedError):
                return find(link, remote)
            return find(link, remote)

    def has_unapplied(self, sandbox: Sandbox) -> bool:
        """Tell whether the sandbox has work that is neither in the local files nor on a branch."""
        changes = self.changes(sandbox)
        if changes.refused or not changes.files:
            return bool(changes)
        if self._state.record(self.name).branched == _digest(changes):
            return False
        return not self.root.is_dir() or (
            self.apply(changes, dry_run=True) != Outcome(result="already-applied")
        )

    def diff(self, changes: Changes, *, color: bool = False) -> Iterator[str]:
        """Yield the lines of a diff, without their ends. It is safe to print, but is no patch."""
        objects = ObjectStore(self._state.upload(self._upload))
        for change, hunks in patches(objects, changes.files):
            yield from render_patch(change, hunks, color=color)

    def apply(
        self,
        changes: Changes,
        *,
        markers: bool = False,
        overwrite: Collection[str] = (),
        dry_run: bool = False,
    ) -> Outcome:
        """Merge exactly these changes into the local files, all or nothing, and move the marker.

        With `markers`, conflicting lines are written with markers. `overwrite` has the exact paths
        where the sandbox's version wins, over a conflict or a held-back file. `dry_run` previews.
        """
        with self._locked(local=True) as link:
            return apply_changes(link, changes, markers, overwrite, dry_run)

    def check_branch(self, branch: str) -> None:
        """Raise what `apply_to_branch` would about this name, before anything is fetched."""
        with self._locked(local=True) as link:
            check_branch(link, branch)

    def apply_to_branch(
        self,
        changes: Changes,
        branch: str,
        *,
        series: Series | None = None,
        message: str = "Apply the changes from a sandbox",
    ) -> Outcome:
        """Commit the changes on a new local branch. Files, index and marker stay as they are.

        With `series`, its commits are kept, and `message` is for what the sandbox left uncommitted.
        """
        with self._locked(local=True) as link:
            outcome = commit_to_branch(link, changes, series, branch, message)
            left_out = changes.versions.keys() & {note.path for note in outcome.skipped}
            if outcome.commit and not left_out and (not series or series.is_whole):
                self._state.save(replace(link.record, branched=_digest(changes)))
            return outcome

    def undo(self, *, force: bool = False, dry_run: bool = False) -> Outcome:
        """Take back the latest apply, whose changes then count as unapplied again.

        If files have changed since, the result is `conflict` and names them, unless `force`.
        """
        with self._locked(local=True) as link:
            return undo_last_apply(link, force, dry_run)

    def sync(
        self,
        sandbox: Sandbox,
        *,
        excludes: Sequence[str] = (),
        markers: bool = False,
        dry_run: bool = False,
        progress: Progress = no_progress,
    ) -> Outcome:
        """Merge later local edits into the sandbox, all or nothing, under the upload's rules.

        `excludes` adds to the upload's rules: it can only hold back more files.
        """
        with self._locked(local=True) as link:
            remote = RemoteDirectory(sandbox, link.record.directory, link.record.upload)
            return send_local_edits(link, remote, excludes, markers, dry_run, progress)

    def recover(self) -> None:
        """Finish or roll back an interrupted apply or undo. The other methods do so themselves."""
        if self._state.journal(self.root).exists():
            with locked_root(self._state, self.root):
                pass  # Taking the lock does the recovery.

    def forget(self) -> None:
        """Delete the link, its undo history, and the upload's copy if no other link shares it."""
        with self._locked():
            self._state.remove(self.name)
        self._state.sweep(self._upload)

    @contextmanager
    def _locked(self, *, local: bool = False) -> Iterator[LockedLink]:
        """Hold the link's lock. With `local`, also lock the local directory, which must exist."""
        with self._state.lock(f"link {self.name}"):
            self.recover()
            record = self._state.record(self.name)
            with ObjectStore(self._state.upload(record.upload)) as objects:
                link = LockedLink(self._state, record, objects)
                if not local:
                    yield link
                    return
                if not link.root.is_dir():
                    raise NotFoundError(f"{link.root} is gone. Put it back, and try again.")
                with locked_root(self._state, link.root):
                    yield link


def _digest(changes: Changes) -> str:
    """Digest the changes for `LinkRecord.branched`. It is stored, so the text must never change."""
    rows = []
    for change in changes.files:
        new = change.new and f"Entry(mode={change.new.mode}, oid={change.new.oid!a})"
        rows.append(f"({change.old_path!a}, {change.path!a}, {new})")
    return hashlib.sha256(f"[{', '.join(rows)}]".encode()).hexdigest()
