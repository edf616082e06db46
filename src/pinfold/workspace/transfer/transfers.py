"""Planning and sending uploads, and finding their links again."""

import hashlib
import os
import posixpath
import uuid
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from pinfold.model.errors import InvalidRequestError
from pinfold.sdk.sandbox.sync import Sandbox
from pinfold.workspace.transfer.apply import journal
from pinfold.workspace.transfer.disk import sync_directory, write_durably
from pinfold.workspace.transfer.git.listing import work_tree
from pinfold.workspace.transfer.git.objects import Objects
from pinfold.workspace.transfer.git.run import Git
from pinfold.workspace.transfer.link import Link
from pinfold.workspace.transfer.records import Plan, Progress, no_progress
from pinfold.workspace.transfer.remote import Remote
from pinfold.workspace.transfer.safety.paths import refusal
from pinfold.workspace.transfer.safety.patterns import Patterns
from pinfold.workspace.transfer.safety.rules import Rules
from pinfold.workspace.transfer.state import Marker, Origin, Record, State, index_info
from pinfold.workspace.transfer.upload.capture import capture
from pinfold.workspace.transfer.upload.send import send
from pinfold.workspace.transfer.worktree import is_directory, status


class Transfers:
    """Use one state directory for all of a user's sandboxes: the locks are in it too."""

    def __init__(self, state: str | os.PathLike[str]) -> None:
        self._state = State(Path(state).resolve())

    def plan(
        self,
        directory: str | os.PathLike[str],
        *,
        excludes: Sequence[str] = (),
        include: Sequence[str] = (),
        progress: Progress = no_progress,
    ) -> Plan:
        """Choose the files of `directory`, and copy them to the state directory.

        `excludes` are .gitignore patterns. `include` has the exact paths of files to send although
        they are held back or ignored. A plan can be uploaded for a day, to any number of sandboxes.
        """
        root, include = Path(directory).resolve(), [path.removeprefix("./") for path in include]
        self._check(root, include)
        rules = Rules(excludes, include)
        self._state.sweep()
        upload = uuid.uuid4().hex
        objects = Objects(self._state.upload(upload))
        try:
            objects.create()
            head = Git(root).commit("HEAD") if work_tree(root) else None
            with self._state.lock(f"root {root}"):  # Or half of an apply could be taken.
                journal.recover(self._state, root)
                taken = capture(root, rules, objects, progress)
            manifest, held_back = index_info(taken.files), sorted(taken.held_back)
            write_durably(objects.directory / "manifest", manifest)
            origin = Origin(
                root=str(root),
                head=head,
                excludes=list(excludes),
                include=list(include),
                held_back=[note.path for note in held_back],
                packs=os.listdir(objects.packs),
            )
            self._state.save_origin(upload, origin)
            sync_directory(objects.packs.parent)
            sync_directory(objects.directory.parent)
        except BaseException:
            self._state.sweep(upload)
            raise
        return Plan(
            id=upload,
            root=root,
            files=tuple(taken.files),
            size=taken.size,
            held_back=tuple(held_back),
            digest=hashlib.sha256(manifest).hexdigest(),
        )

    def discard(self, plan: Plan) -> None:
        """Free the copy of a plan that was declined. Does nothing once it is uploaded."""
        self._state.sweep(plan.id)

    def upload(
        self,
        plan: Plan,
        sandbox: Sandbox,
        *,
        name: str | None = None,
        directory: str = "/workspace",
        history: bool = False,
        progress: Progress = no_progress,
    ) -> Link:
        """Put the plan's files in `directory`, which must be empty or absent, and commit them.

        With `history`, that commit's parent is the local HEAD. History is not searched for secrets.
        The link is kept under `name`, by default the sandbox's, in place of any of that name.
        """
        record = self.send(plan, sandbox, directory=directory, history=history, progress=progress)
        return Link.create(self._state, replace(record, name=name or sandbox.name))

    def send(
        self,
        plan: Plan,
        sandbox: Sandbox,
        *,
        directory: str = "/workspace",
        history: bool = False,
        progress: Progress = no_progress,
    ) -> Record:
        """Like `upload`, but keep no link: for a sandbox whose changes nobody wants back."""
        if not posixpath.isabs(directory):
            raise InvalidRequestError(f"Give the sandbox's directory in full, not {directory!r}.")
        origin = self._state.origin(plan.id)
        record = Record(name=sandbox.name, upload=plan.id, directory=posixpath.normpath(directory))
        remote = Remote(sandbox, record)
        send(remote, self._state.upload(plan.id), origin, len(plan.files), history, progress)
        return record

    def fingerprint(self, plan: Plan, patterns: Sequence[str]) -> str:
        """A digest of the plan's files that match .gitignore `patterns`; with none, of all."""
        if not patterns:
            return plan.digest
        matching = sorted(filter(Patterns(patterns, kind="input").match, plan.files))
        if not matching:
            raise InvalidRequestError(f"No uploaded file matches the inputs {', '.join(patterns)}.")
        marker = Marker(self._state.upload(plan.id) / "manifest", {})
        return hashlib.sha256(index_info({path: marker.get(path) for path in matching})).hexdigest()

    def open(self, name: str) -> Link:
        """Raises `NotFoundError` if there is none. An interrupted apply is rolled back here."""
        link = Link(self._state, name)
        link.recover()
        return link

    def names(self) -> list[str]:
        return sorted(record.name for record in self._state.records())

    def _check(self, root: Path, include: Sequence[str]) -> None:
        if not root.is_dir():
            raise InvalidRequestError(f"{root} is not a directory.")
        if self._state.directory.is_relative_to(root):
            raise InvalidRequestError(
                f"{root} holds Pinfold's own state, {self._state.directory}. "
                "Upload a project's directory instead."
            )
        for path in include:
            if reason := refusal(path):
                raise InvalidRequestError(f"{path!r} cannot be included: {reason}.")
            if (found := status(root / path)) is None or is_directory(found):
                raise InvalidRequestError(
                    f"{path!r} cannot be included: {root} has no such file. "
                    "Give a file's exact path, not a pattern or a directory."
                )
