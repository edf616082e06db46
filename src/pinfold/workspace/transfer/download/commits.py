"""Fetches what each of a sandbox's commits changes, and checks that as any other change."""

import posixpath
from collections import defaultdict
from collections.abc import Collection, Mapping
from contextlib import closing

from pinfold.model.errors import NotFoundError
from pinfold.workspace.transfer.download.changes import check_changes
from pinfold.workspace.transfer.download.log import (
    ENTER_REPOSITORY,
    Log,
    read_differences,
    read_log,
)
from pinfold.workspace.transfer.download.scan import (
    check_directories,
    check_size,
    fetch,
    scan,
    symlink_refusal,
)
from pinfold.workspace.transfer.git.commits import files_of, outside_history
from pinfold.workspace.transfer.git.remote import RemoteDirectory
from pinfold.workspace.transfer.git.run import Git
from pinfold.workspace.transfer.locked_link import LockedLink
from pinfold.workspace.transfer.records import (
    GITLINK,
    Changes,
    Commit,
    FileVersion,
    Note,
    Progress,
    Series,
    Versions,
)
from pinfold.workspace.transfer.safety.paths import clashes, parents, refusal
from pinfold.workspace.transfer.safety.secrets import holds_secret
from pinfold.workspace.transfer.state import Marker


def find_series(
    link: LockedLink,
    remote: RemoteDirectory,
    changes: Changes,
    paths: Collection[str],
    progress: Progress,
) -> Series | None:
    """Return the commits behind `changes`, or None if the sandbox has made none.

    With `paths`, from which `changes` were chosen, each commit keeps only what lies there.
    """
    sent = link.origin.head
    log = read_log(remote, sent)
    if not log or (not log.entries and log.head in (None, sent)):
        return None
    joined = _own_commits(link, remote, log)
    bases = joined & {log.head, *(entry.parents[0] for entry in log.entries.values())}
    pairs = {name: entry.parents[0] or log.upload for name, entry in log.entries.items()}
    differences = read_differences(remote, pairs | dict.fromkeys(bases, log.upload))
    replay = _Replay(link, changes, _choice(changes, paths))
    for name in bases:
        differences[name] = replay.add_base(remote, name, differences[name])
    replay.fetch(remote, differences.values(), progress)
    checked = replay.add_commits(log, differences, progress)
    commits: list[Commit] = []
    dropped: dict[str | None, str | None] = {}
    for name, entry in log.entries.items():
        before = tuple(dict.fromkeys(dropped.get(each, each) for each in entry.parents))
        if not checked[name] and len(before) == 1 and (paths or entry.is_baseline):
            dropped[name] = before[0]
            continue
        commit = Commit(
            id=name,
            parents=before,
            message=entry.message,
            authored=entry.authored,
            committed=entry.committed,
            changes=checked[name],
        )
        commits.append(commit)
    head = dropped.get(log.head, log.head)
    marker = replay.files_at(head)
    uncommitted = replay.check(marker, *scan(remote, marker, link.objects, progress))
    marker.moved = {**marker.moved, **uncommitted.versions}
    return Series(
        commits=tuple(commits),
        head=head,
        uncommitted=uncommitted,
        joined=tuple(sorted(joined - {sent})),
        is_whole=all(marker.get(path) == new for path, new in changes.versions.items()),
    )


def _own_commits(link: LockedLink, remote: RemoteDirectory, log: Log) -> set[str]:
    """Return the user's commits on which the log builds. A private branch's are not accepted."""
    named = {log.head, *(each for entry in log.entries.values() for each in entry.parents)}
    own = {name for name in named if name and name not in log.entries}
    if unknown := outside_history(Git(link.root), own, link.origin.head):
        raise NotFoundError(
            f"The work in {remote.sandbox.name} builds on the commit {min(unknown)[:12]}, which is "
            "in neither the uploaded history nor a remote's branch here. Run `git fetch`.",
            code="commit_unknown",
        )
    return own


def _choice(changes: Changes, paths: Collection[str]) -> set[str]:
    """Return the files and directories that were chosen, with both names of a chosen rename."""
    return {*map(posixpath.normpath, paths), *changes.versions} if paths else {"."}


class _Replay:
    """The replay follows the files from commit to commit, and takes in only what is allowed."""

    def __init__(self, link: LockedLink, changes: Changes, chosen: set[str]) -> None:
        self._link, self._chosen = link, chosen
        self._uploaded = Marker(link.marker.manifest, {})
        self._final = Marker(link.marker.manifest, {**link.marker.moved, **changes.versions})
        self._steps: dict[str, tuple[str | None, Versions]] = {}
        """Each commit's first parent, and the versions by which it differs from that."""
        self._sizes: dict[str, int] = {}
        self._is_secret: dict[str, bool] = {}

    def files_at(self, name: str | None) -> Marker:
        """Return a commit's files. It walks all the first parents, so it is not for a loop."""
        moved: dict[str, FileVersion | None] = {}
        while name:
            name, versions = self._steps[name]
            for path, version in versions.items():
                moved.setdefault(path, version)
        return Marker(self._uploaded.manifest, moved)

    def add_base(self, remote: RemoteDirectory, name: str, claimed: Versions) -> Versions:
        """Add one of the user's commits, and return how its files differ from the upload's.

        The sandbox must say that rightly, which proves that it learns nothing new from us later.
        """
        uploaded = self._uploaded.files()
        files = {path: version for path, version in {**uploaded, **claimed}.items() if version}
        if files != files_of(Git(self._link.root), name):
            raise remote.bad_answer(f"the commit {name[:12]} has other files here")
        # What the upload held back counts as absent, so that its removal is no change.
        held = {path.removesuffix("/") for path in self._link.origin.held_back}
        versions = {
            path: None if version and version.mode == GITLINK else version
            for path, version in claimed.items()
            if path in uploaded or held.isdisjoint((path, *parents(path)))
        }
        self._steps[name] = None, versions
        return versions

    def fetch(self, remote: RemoteDirectory, lists: Collection[Versions], report: Progress) -> None:
        """Fetch the contents of every version that may be accepted."""
        rows = [row for versions in lists for row in versions.items() if not refusal(row[0])]
        check_directories(remote, {path for path, _ in rows})
        oids = [version.oid for _, version in rows if version and version.mode != GITLINK]
        objects = self._link.objects
        self._sizes = objects.sizes({*oids})
        if missing := {*oids} - self._sizes.keys():
            self._sizes |= fetch(remote, ENTER_REPOSITORY, missing, objects, report)
        check_size(remote, sum(self._sizes[oid] for oid in oids))

    def add_commits(
        self, log: Log, differences: Mapping[str, Versions], progress: Progress
    ) -> dict[str, Changes]:
        """Check each commit against the files of its first parent, and return what it may change.

        One set of files goes down the tree of first parents, and each step is undone on the way
        back. So a commit costs what it changes, however the sandbox has ordered or merged them.
        """
        children = defaultdict[str | None, list[str]](list, {None: [*self._steps]})
        for name, entry in log.entries.items():
            children[entry.parents[0]].append(name)
        touched = {path for each in differences.values() for path in each if not refusal(path)}
        may_clash = clashes(touched, self._uploaded.paths())
        self._note_included_files()
        moved: dict[str, FileVersion | None] = {}
        marker, checked = Marker(self._uploaded.manifest, moved), dict[str, Changes]()
        pending: list[str | Versions] = [*children[None]]
        while pending:
            if not isinstance(step := pending.pop(), str):
                moved.update(step)
                continue
            if step in log.entries:
                progress("check", len(checked), len(log.entries))
                checked[step] = self.check(marker, *self._sorted_out(differences[step]), may_clash)
                self._steps[step] = log.entries[step].parents[0], checked[step].versions
            versions = self._steps[step][1]
            pending += [{path: marker.get(path) for path in versions}, *children[step]]
            moved.update(versions)
        return checked

    def check(
        self,
        before: Marker,
        versions: Versions,
        refused: list[Note],
        may_clash: Collection[str] | None = None,
    ) -> Changes:
        chosen = {path: version for path, version in versions.items() if self._is_chosen(path)}
        notes = [note for note in refused if self._is_chosen(note.path)]
        return check_changes(self._link, before, chosen, notes, may_clash)

    def _sorted_out(self, versions: Versions) -> tuple[Versions, list[Note]]:
        """Split a commit's versions into those that are allowed, and notes of the others."""
        refused = [
            Note(path, reason)
            for path, version in versions.items()
            if version and (reason := self._refusal(path, version))
        ]
        left_out = {note.path for note in refused}
        return {path: each for path, each in versions.items() if path not in left_out}, refused

    def _is_chosen(self, path: str) -> bool:
        return "." in self._chosen or not self._chosen.isdisjoint((path, *parents(path)))

    def _refusal(self, path: str, version: FileVersion) -> str | None:
        if reason := refusal(path):
            return reason
        if version.mode == GITLINK:
            return "it is a submodule"
        if version.is_symlink:
            return symlink_refusal(path, version.oid, self._sizes[version.oid], self._link.objects)
        # Nobody who reviews the branch's diff would see it, and a push would publish it.
        ends = (self._final.get(path), self._uploaded.get(path))
        is_new_secret = version not in ends and self._holds_secret(version)
        if is_new_secret and not any(map(self._holds_secret, filter(None, ends))):
            return "it holds what looks like a secret, which only the history would show"
        return None

    def _note_included_files(self) -> None:
        """Count what was sent despite the rules as a secret, since it may be a plain password."""
        included = filter(None, map(self._uploaded.get, self._link.rules.unscreened))
        sizes = self._link.objects.sizes({version.oid for version in included})
        self._is_secret |= {oid: True for oid, size in sizes.items() if size}

    def _holds_secret(self, version: FileVersion) -> bool:
        if version.oid not in self._is_secret:
            with closing(self._link.objects.chunks(version.oid)) as chunks:
                self._is_secret[version.oid] = holds_secret(chunks)
        return self._is_secret[version.oid]
