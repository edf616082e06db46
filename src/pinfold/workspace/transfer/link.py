"""The tie between a local directory and its copy in one sandbox."""

import hashlib
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path

from pinfold.model.errors import NotFoundError, SandboxStoppedError
from pinfold.sdk.sandbox.sync import Sandbox
from pinfold.workspace.transfer.apply import branch as branching
from pinfold.workspace.transfer.apply import files as applying
from pinfold.workspace.transfer.apply import journal
from pinfold.workspace.transfer.context import Context
from pinfold.workspace.transfer.download.changes import choose, find_changes
from pinfold.workspace.transfer.git.diff import patches
from pinfold.workspace.transfer.git.objects import Objects
from pinfold.workspace.transfer.records import Changes, Outcome, Progress, no_progress
from pinfold.workspace.transfer.remote import Remote
from pinfold.workspace.transfer.render import render_patch
from pinfold.workspace.transfer.state import Record, State
from pinfold.workspace.transfer.upload import sync as syncing


class Link:
    """Get one from `Transfers`. Any process may use it at any time, also while the agent runs.

    It keeps a marker: the last version of each file that both sides have seen. `paths` are files or
    directories, relative to `root`.
    """

    def __init__(self, state: State, name: str) -> None:
        record = state.record(name)
        self._state = state
        self._upload = record.upload
        self.name = name
        self.root = Path(state.origin(record.upload).root)
        self.directory = record.directory
        """Where the files are in the sandbox."""

    @classmethod
    def create(cls, state: State, record: Record) -> "Link":
        replaced = state.find(record.name)
        if replaced:
            cls(state, record.name).recover()
        with state.lock(f"link {record.name}"), state.lock("uploads"):
            state.origin(record.upload)  # Raises if it was discarded meanwhile.
            state.save(record)
        if replaced:
            state.sweep(replaced.upload)
        return cls(state, record.name)

    def fork(self, name: str) -> "Link":
        """A link for a fork of the sandbox, with a marker of its own. No content is copied."""
        record = self._state.record(self.name)
        return Link.create(self._state, replace(record, name=name, undo=[], transaction=None))

    def changes(self, sandbox: Sandbox, *, progress: Progress = no_progress) -> Changes:
        """Fetch what differs from the marker. The result is false if nothing does."""
        with self._opened() as context:
            remote = Remote(sandbox, context.record)
            # An idle pane or run may stop at any moment. This only reads, and resumes it.
            with suppress(SandboxStoppedError):
                return find_changes(context, remote, progress)
            return find_changes(context, remote, progress)

    def has_unapplied(self, sandbox: Sandbox) -> bool:
        """Whether deleting the sandbox would lose work that is neither here nor on a branch."""
        changes = self.changes(sandbox)
        if changes.refused or not changes.files:
            return bool(changes)
        if self._state.record(self.name).branched == _digest(changes):
            return False
        return not self.root.is_dir() or (
            self.apply(changes, dry_run=True) != Outcome(result="already-applied")
        )

    def diff(
        self, changes: Changes, *, paths: Collection[str] = (), color: bool = False
    ) -> Iterator[str]:
        """The lines of a diff, without their ends, and safe for a terminal. For eyes only."""
        objects = Objects(self._state.upload(self._upload))
        for change, hunks in patches(objects, choose(changes, paths).files):
            yield from render_patch(change, hunks, color=color)

    def apply(
        self,
        changes: Changes,
        *,
        paths: Collection[str] = (),
        markers: bool = False,
        overwrite: Collection[str] = (),
        dry_run: bool = False,
    ) -> Outcome:
        """Merge exactly these changes into the local files, all or nothing, and move the marker.

        With `markers`, conflicting lines are written with markers. `overwrite` has the exact paths
        where the sandbox's version wins, over a conflict or a held-back file. `dry_run` previews.
        """
        with self._opened(local=True) as context:
            chosen = choose(changes, paths)
            return applying.apply(context, chosen, markers, overwrite, dry_run)

    def apply_to_branch(
        self,
        changes: Changes,
        branch: str,
        *,
        paths: Collection[str] = (),
        message: str = "Apply the changes from a sandbox",
    ) -> Outcome:
        """Commit the changes on a new local branch. Files, index and marker stay as they are."""
        with self._opened(local=True) as context:
            chosen = choose(changes, paths)
            outcome = branching.commit(context, chosen, branch, message)
            if outcome.commit and not outcome.skipped:
                self._state.save(replace(context.record, branched=_digest(chosen)))
            return outcome

    def undo(self, *, force: bool = False, dry_run: bool = False) -> Outcome:
        """Take back the latest apply, whose changes then count as unapplied again.

        If files have changed since, the result is `conflict` and names them, unless `force`.
        """
        with self._opened(local=True) as context:
            return applying.undo(context, force, dry_run)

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

        `excludes` can hold back more than those did, and never less.
        """
        with self._opened(local=True) as context:
            remote = Remote(sandbox, context.record)
            return syncing.sync(context, remote, excludes, markers, dry_run, progress)

    def recover(self) -> None:
        """Finish or roll back an interrupted apply or undo. The other methods do so themselves."""
        if self._state.journal(self.root).exists():
            with self._state.lock(f"root {self.root}"):
                journal.recover(self._state, self.root)

    def forget(self) -> None:
        """Delete the marker, the means to undo, and the baseline unless a fork shares it."""
        with self._opened():
            self._state.remove(self.name)
        self._state.sweep(self._upload)

    @contextmanager
    def _opened(self, *, local: bool = False) -> Iterator[Context]:
        with self._state.lock(f"link {self.name}"):
            self.recover()
            record = self._state.record(self.name)
            with Objects(self._state.upload(record.upload)) as objects:
                context = Context(self._state, record, objects)
                if not local:
                    yield context
                    return
                if not context.root.is_dir():
                    raise NotFoundError(f"{context.root} is gone. Put it back, and try again.")
                with self._state.lock(f"root {context.root}"):
                    journal.recover(self._state, context.root)
                    yield context


def _digest(changes: Changes) -> str:
    versions = [(change.old_path, change.path, change.new) for change in changes.files]
    return hashlib.sha256(ascii(versions).encode()).hexdigest()
