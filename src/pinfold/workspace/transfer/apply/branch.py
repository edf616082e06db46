"""Commits a sandbox's work on a new local branch, without touching the index or work tree."""

from collections.abc import Mapping, Sequence

from pinfold.model.errors import ConflictError, InvalidRequestError
from pinfold.workspace.transfer.apply.importer import Draft, Importer
from pinfold.workspace.transfer.git.commits import files_of
from pinfold.workspace.transfer.git.run import Git
from pinfold.workspace.transfer.git.worktree import ignored_entries, is_directory, status, work_tree
from pinfold.workspace.transfer.locked_link import LockedLink
from pinfold.workspace.transfer.records import (
    GITLINK,
    Changes,
    Commit,
    FileVersion,
    Note,
    Outcome,
    Series,
    Versions,
)
from pinfold.workspace.transfer.safety.paths import directories_of, fold, parents, split_records
from pinfold.workspace.transfer.state import Marker

_UNCOMMITTED_MESSAGE = "Add the uncommitted work that the sandbox started from"


def check_branch(link: LockedLink, branch: str) -> None:
    """Raise unless the user's repository can be given a new branch of this name."""
    if not work_tree(link.root):
        raise InvalidRequestError(f"{link.root} is in no git repository. Apply to its files.")
    git, ref = Git(link.root), f"refs/heads/{branch}"
    invalid = "\0" in ref or git.run_for_status("check-ref-format", ref, accept=(0, 1))[1]
    if invalid or branch.startswith("-") or branch == "HEAD":
        raise InvalidRequestError(f"{branch!r} cannot be the name of a branch.")
    if git.commit(ref) or git.ask("symbolic-ref", "--quiet", "HEAD") == ref:
        raise ConflictError(f"The branch {branch!r} exists. Pick another.", code="branch_exists")


def commit_to_branch(
    link: LockedLink, changes: Changes, series: Series | None, branch: str, message: str
) -> Outcome:
    """Commit the series, or else the changes, on a new branch from the upload's HEAD.

    Nothing can conflict there. A series starts from the upload's files, whatever has been applied
    or synced since, and so gives the same commits each time.
    """
    check_branch(link, branch)
    git, head = Git(link.root), link.origin.head
    start = (git.commit(head) if head else None) or git.commit("HEAD")
    commits, rest = (series.commits, series.uncommitted) if series else ((), changes)
    before = Marker(link.marker.manifest, {}) if series else link.marker
    tree = _Tree(link, git, files_of(git, start), before.files(), changes)
    own, last = [tree.take(each.changes, each) for each in commits], tree.take(rest)
    skipped = tuple(sorted(tree.skipped.values()))
    if not (last or (series and series.head)):
        return Outcome(result="no-changes", skipped=skipped)
    mine, paths = tree.uncommitted(), {path for each in (*own, last) for path in each}
    committed = {version.oid for version in tree.committed.values()}
    importer = Importer(link.objects, git, {*mine, *paths}, committed)
    # A filtered file, as of LFS, differs from its commit without having been edited.
    mine = {path: version for path, version in mine.items() if not importer.is_filtered(path)}
    for versions in (*own, last):
        for path in filter(importer.is_filtered, versions):
            if versions[path] and versions[path] == before.get(path) and path in tree.committed:
                versions[path] = tree.committed[path]
    uploaded = f"{int(link.marker.manifest.stat().st_mtime)} +0000"
    tip = importer.write_unless_empty(
        start, Draft((), mine, _UNCOMMITTED_MESSAGE, uploaded, uploaded)
    )
    if series:
        tip = _write_series(importer, series, own, tip)
    final = importer.write_unless_empty(tip, Draft((), last, message))
    if not final:
        return Outcome(result="no-changes", skipped=skipped)
    git.run("update-ref", "-m", "pinfold: apply", f"refs/heads/{branch}", final, "")
    return Outcome(
        result="applied",
        paths=tuple(sorted(paths)),
        skipped=skipped,
        commit=final,
        commit_count=len(commits) + (final != tip),
    )


def _write_series(
    importer: Importer, series: Series, own: Sequence[Versions], start: str | None
) -> str | None:
    """Write the sandbox's commits, and return the one that stands for its HEAD."""
    names: dict[str | None, str | int | None] = {None: start}
    drafts: list[Draft] = []
    for commit, versions in zip(series.commits, own, strict=True):
        before = [names.get(parent, parent) for parent in commit.parents]
        names[commit.id] = len(drafts)
        drafts.append(Draft(before, versions, commit.message, commit.authored, commit.committed))
    written, head = importer.write(drafts), names.get(series.head, series.head)
    return written[head] if isinstance(head, int) else head


class _Tree:
    """This fits the sandbox's files into the user's commit, of which it got only a part.

    `committed` are that commit's files, and `known` those from which the sandbox's work starts.
    """

    def __init__(
        self,
        link: LockedLink,
        git: Git,
        committed: Mapping[str, FileVersion],
        known: Mapping[str, FileVersion],
        changes: Changes,
    ) -> None:
        self._link, self.committed, self._known = link, committed, known
        self._inner = {path for path, version in committed.items() if version.mode == GITLINK}
        self._around_inner = directories_of(self._inner)
        # Files that a sparse checkout leaves out must not count as deleted.
        tags = split_records(git.run("ls-files", "-z", "-t"))
        self._sparse = {row[2:] for row in tags if row[0] == "S"} - known.keys()
        self._modes_count = git.ask("config", "--type=bool", "core.fileMode") != "false"
        self._held = {path for path in committed.keys() - known.keys() if link.is_held_back(path)}
        self._held_names = {*map(fold, self._held)}
        self._around_held = self._held_names | directories_of(self._held_names)
        self._ignored = ignored_entries(link.root)
        self._around_ignored = directories_of(self._ignored)
        # A file that was included by name may be a secret, which must not reach a commit unasked.
        self._private = {*link.origin.include} - committed.keys()
        self._asked = changes.versions.keys()
        self.skipped: dict[str, Note] = {}

    def uncommitted(self) -> Versions:
        """Return the user's own edits, which the sandbox got but the commit lacks."""
        committed, known = self.committed, self._known
        unsent = self._held | self._sparse | ({*self._link.origin.held_back} - known.keys())
        return {
            path: version
            for path in (committed.keys() | known.keys()) - unsent - self._private
            if (version := self._as_committed(path, known.get(path))) != committed.get(path)
            if not self._is_in_submodule(path)
        }

    def take(self, changes: Changes, commit: Commit | None = None) -> dict[str, FileVersion | None]:
        """Return the versions to commit for `changes`, and add the rest to `skipped`."""
        notes, taken = list(changes.refused), dict[str, FileVersion | None]()
        for change in changes.files:
            for path in dict.fromkeys((change.path, change.old_path)):
                version = change.new if path == change.path else None
                if reason := self._refusal(path, version):
                    # A rebase or a reset can make a change of what the user sent.
                    if version not in (self._known.get(path), self._link.marker.get(path)):
                        notes.append(Note(path, reason))
                    break  # A file that cannot have its new name keeps the old one.
                if not version and path in self._sparse:
                    taken[path] = self.committed.get(path)
                else:
                    taken[path] = self._as_committed(change.old_path, version)
        where = f" (in the commit {commit.id[:12]})" if commit else ""
        for path, reason in notes:
            self.skipped.setdefault(path, Note(path, reason + where))
        return taken

    def _refusal(self, path: str, version: FileVersion | None) -> str | None:
        if self._is_in_submodule(path):
            return "it is in a submodule"
        if path in self._around_inner:
            return "it would replace a submodule"
        name = fold(path)
        is_held = name in self._around_held or not self._held_names.isdisjoint(parents(name))
        if is_held and path not in self._known:
            return "it would replace a file that was held back"
        if version and self._displaces_ignored(path):
            return "checking it out would destroy a file here that git ignores"
        if version and path in self._private and path not in self._asked:
            return "you included it, and it may hold a secret"
        return None

    def _displaces_ignored(self, path: str) -> bool:
        """Tell whether an ignored file that the sandbox never got is in the way.

        Git overwrites such a file without a word, and it may be the only copy.
        """
        if path in self.committed or self._link.marker.get(path):
            return False
        if path in self._around_ignored:
            return True
        for name in (*parents(path), path):
            if not is_directory(found := status(self._link.root / name)):
                entries = (name, *(f"{parent}/" for parent in parents(name)))
                is_unsent = found and not self._link.marker.get(name)
                return bool(is_unsent) and not self._ignored.isdisjoint(entries)
        return not self._ignored.isdisjoint(f"{parent}/" for parent in parents(path))

    def _is_in_submodule(self, path: str) -> bool:
        return not self._inner.isdisjoint((path, *parents(path)))

    def _as_committed(self, path: str, version: FileVersion | None) -> FileVersion | None:
        """Keep the commit's executable bit, if git is set to distrust the one on disk."""
        old, sent = self.committed.get(path), self._known.get(path)
        if self._modes_count or not (old and sent and version) or version.mode != sent.mode:
            return version
        return (
            version if old.is_symlink or version.is_symlink else FileVersion(old.mode, version.oid)
        )
