"""Defines `Transfers`, the entry point for planning an upload or opening an earlier one's link."""

import hashlib
import os
import posixpath
import uuid
from collections.abc import Iterator, Sequence
from pathlib import Path

from pinfold.model.errors import InvalidRequestError
from pinfold.model.io.durable import sync_directory, write_durably
from pinfold.sdk.sandbox.sync_sandbox import Sandbox
from pinfold.workspace.transfer.apply.journal import locked_root
from pinfold.workspace.transfer.git.objects import ObjectStore
from pinfold.workspace.transfer.git.remote import RemoteDirectory
from pinfold.workspace.transfer.git.run import Git
from pinfold.workspace.transfer.git.worktree import work_tree
from pinfold.workspace.transfer.link import DirectoryLink
from pinfold.workspace.transfer.records import IGNORED, Note, Plan, Progress, no_progress
from pinfold.workspace.transfer.safety.rules import HoldBackRules, gitignore_matcher
from pinfold.workspace.transfer.state import (
    LinkRecord,
    Marker,
    StateDirectory,
    UploadOrigin,
    index_info,
)
from pinfold.workspace.transfer.upload import includes
from pinfold.workspace.transfer.upload.archive import archive
from pinfold.workspace.transfer.upload.capture import capture
from pinfold.workspace.transfer.upload.missing import tell_missing
from pinfold.workspace.transfer.upload.send import send


class Transfers:
    """This plans and sends uploads, and finds their links again.

    Use one state directory for all of a user's sandboxes, since the locks are in it too.
    """

    def __init__(self, state: str | os.PathLike[str]) -> None:
        self._state = StateDirectory(Path(state).resolve())

    def plan(
        self,
        directory: str | os.PathLike[str],
        *,
        excludes: Sequence[str] = (),
        include: Sequence[str] = (),
        progress: Progress = no_progress,
    ) -> Plan:
        """Choose the files of `directory`, and copy them to the state directory.

        `excludes` are .gitignore patterns. `include` has files, directories and such patterns, to
        send although they are held back or ignored. A plan can be uploaded for a day, to any number
        of sandboxes.
        """
        root = Path(directory).resolve()
        self._check(root)
        named, patterns = includes.split(root, include)
        rules = HoldBackRules(excludes, named)
        self._state.sweep()
        upload = uuid.uuid4().hex
        objects = ObjectStore(self._state.upload(upload))
        try:
            objects.create()
            head = Git(root).commit("HEAD") if work_tree(root) else None
            with locked_root(self._state, root):  # This keeps an apply from being half copied.
                taken = capture(root, rules, objects, progress, patterns=patterns)
            manifest, held_back = index_info(taken.files), sorted(taken.held_back)
            included = tuple(Note(*each) for each in sorted(taken.included.items()))
            write_durably(objects.directory / "manifest", manifest)
            origin = UploadOrigin(
                root=str(root),
                head=head,
                excludes=list(excludes),
                include=sorted({*named, *taken.included}),
                screened=sorted({path for path, why in included if why == IGNORED} - {*named}),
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
            included=included,
        )

    def discard(self, plan: Plan) -> None:
        """Delete a declined plan's copy of the files, unless a link uses it."""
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
    ) -> DirectoryLink:
        """Put the plan's files in `directory`, which must be empty or absent, and commit them.

        With `history`, that commit's parent is the local HEAD, and its tags and the remotes'
        addresses go too. History is not searched for secrets.
        The link is saved as `name`, by default the sandbox's, and replaces any link of that name.
        """
        self.send(plan, sandbox, directory=directory, history=history, progress=progress)
        record = LinkRecord(name or sandbox.name, plan.id, posixpath.normpath(directory))
        return DirectoryLink.create(self._state, record)

    def send(
        self,
        plan: Plan,
        sandbox: Sandbox,
        *,
        directory: str = "/workspace",
        history: bool = False,
        progress: Progress = no_progress,
    ) -> None:
        """Send the files as `upload` does, but keep no link by which changes could come back."""
        if not posixpath.isabs(directory):
            raise InvalidRequestError(f"Give the sandbox's directory in full, not {directory!r}.")
        origin = self._state.origin(plan.id)
        remote = RemoteDirectory(sandbox, posixpath.normpath(directory), plan.id)
        send(remote, self._state.upload(plan.id), origin, len(plan.files), history, progress)
        if plan.held_back:
            tell_missing(remote, plan.held_back, origin.excludes)

    def archive(self, plan: Plan) -> Iterator[bytes]:
        """Yield the plan's files as a tar archive, which needs no git to be unpacked."""
        upload = self._state.upload(plan.id)
        marker = Marker(upload / "manifest", {})
        files = {path: version for path in plan.files if (version := marker.get(path))}
        return archive(ObjectStore(upload), files)

    def fingerprint(self, plan: Plan, patterns: Sequence[str]) -> str:
        """Digest the plan's files that match .gitignore `patterns`, or all if there are none."""
        if not patterns:
            return plan.digest
        matching = sorted(filter(gitignore_matcher(patterns, kind="input"), plan.files))
        if not matching:
            raise InvalidRequestError(f"No uploaded file matches the inputs {', '.join(patterns)}.")
        marker = Marker(self._state.upload(plan.id) / "manifest", {})
        return hashlib.sha256(index_info({path: marker.get(path) for path in matching})).hexdigest()

    def open(self, name: str) -> DirectoryLink:
        """Find a link by name, or raise `NotFoundError`. An interrupted apply is rolled back."""
        link = DirectoryLink(self._state, name)
        link.recover()
        return link

    def take_over(self, directory: Path, name: str) -> DirectoryLink:
        """Open a link, after moving it here if it is still in the state `directory`."""
        if not directory.is_dir() or directory.resolve() == self._state.directory:
            return self.open(name)
        other = StateDirectory(directory)
        with other.lock(f"link {name}"):
            if record := other.find(name):
                (link := DirectoryLink(other, name)).recover()
                if other.journal(link.root).exists():  # It waits for its directory to come back.
                    return link
                self._state.copy_in(other, record)
                other.remove(name)
                other.sweep(record.upload)
        return self.open(name)

    def _check(self, root: Path) -> None:
        if not root.is_dir():
            raise InvalidRequestError(f"{root} is not a directory.")
        if self._state.directory.is_relative_to(root):
            raise InvalidRequestError(
                f"{root} holds Pinfold's own state, {self._state.directory}. "
                "Upload a project's directory instead."
            )
