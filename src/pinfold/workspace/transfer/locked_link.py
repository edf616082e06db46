"""Loads a link's stored state for a download, an apply or a sync."""

import posixpath
import tempfile
from collections.abc import Iterable
from pathlib import Path

from pinfold.workspace.transfer.git.objects import ObjectStore
from pinfold.workspace.transfer.git.run import Git
from pinfold.workspace.transfer.git.worktree import work_tree
from pinfold.workspace.transfer.safety.paths import fold, join_records, parents, split_records
from pinfold.workspace.transfer.safety.rules import HoldBackRules
from pinfold.workspace.transfer.state import LinkRecord, Marker, StateDirectory


def is_gitignore(path: str) -> bool:
    return posixpath.basename(fold(path)) == ".gitignore"


class LockedLink:
    """Holds the stored state that ties a local directory to its copy in one sandbox.

    Use it only while the link's lock is held, since another process may change it afterwards.
    """

    def __init__(self, state: StateDirectory, record: LinkRecord, objects: ObjectStore) -> None:
        self.state = state
        self.record = record
        self.objects = objects
        self.origin = state.origin(record.upload)
        self.root = Path(self.origin.root)
        self.rules = HoldBackRules(self.origin.excludes, self.origin.include, self.origin.screened)
        self.marker = Marker(objects.directory / "manifest", record.moved)
        self._held_back = frozenset(self.origin.held_back)

    def is_held_back(self, path: str) -> bool:
        """Tell whether `path` is kept from the sandbox, or would be because of its name."""
        if path in self.rules.include:
            return False
        names = (path, *(f"{parent}/" for parent in parents(path)))
        if self._held_back.isdisjoint(names) and not self.rules.hold(path):
            return False
        return not self.marker.get(path) or self.rules.hold(path, tracked=True) is not None

    def ignored_at_upload(self, paths: Iterable[str]) -> set[str]:
        """Pick the untracked `paths` that the .gitignore files of the upload would ignore.

        Ignored files thus stay on this machine, whatever a sandbox has since done to a .gitignore.
        """
        uploaded = Marker(self.marker.manifest, {})
        asked = {path for path in paths if not uploaded.get(path)} - self.rules.include
        repository = str(self.objects.directory)
        if asked and work_tree(self.root):
            git = Git(self.root)
            repository = str(git.ask("rev-parse", "--absolute-git-dir"))
            asked -= set(split_records(git.run("ls-files", "-z", "--recurse-submodules")))
        if not asked:
            return set()
        with tempfile.TemporaryDirectory(dir=self.objects.directory) as scratch:
            for path in filter(is_gitignore, uploaded.paths()):
                if (version := uploaded.get(path)) and not version.is_symlink:
                    Path(scratch, path).parent.mkdir(parents=True, exist_ok=True)
                    Path(scratch, path).write_bytes(self.objects.read(version.oid))
            git = Git(Path(scratch), {"GIT_DIR": repository, "GIT_WORK_TREE": scratch})
            names = join_records(f"./{path}" for path in asked)  # Git reads a leading : specially.
            answer, _ = git.run_for_status(
                "check-ignore", "--no-index", "-z", "--stdin", stdin=names, accept=(0, 1)
            )
        return {path.removeprefix("./") for path in split_records(answer)}
