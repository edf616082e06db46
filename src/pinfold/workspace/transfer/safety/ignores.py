"""Keeping ignored files here, whatever a sandbox has since done to a .gitignore."""

import posixpath
import tempfile
from collections.abc import Iterable
from pathlib import Path

from pinfold.workspace.transfer.context import Context
from pinfold.workspace.transfer.git.listing import work_tree
from pinfold.workspace.transfer.git.run import Git
from pinfold.workspace.transfer.safety.paths import fold, join_records, split_records
from pinfold.workspace.transfer.state import Marker


def is_gitignore(path: str) -> bool:
    return posixpath.basename(fold(path)) == ".gitignore"


def ignored_at_upload(context: Context, paths: Iterable[str]) -> set[str]:
    """Those untracked `paths` that were not uploaded, and that git would then have ignored."""
    uploaded = Marker(context.marker.manifest, {})
    asked = {path for path in paths if not uploaded.get(path)} - context.rules.include
    repository = str(context.objects.directory)
    if asked and work_tree(context.root):
        git = Git(context.root)
        repository = str(git.ask("rev-parse", "--absolute-git-dir"))
        asked.difference_update(split_records(git.run("ls-files", "-z", "--recurse-submodules")))
    if not asked:
        return set()
    with tempfile.TemporaryDirectory(dir=context.objects.directory) as scratch:
        for path in filter(is_gitignore, uploaded.paths()):
            if (entry := uploaded.get(path)) and not entry.is_symlink:
                Path(scratch, path).parent.mkdir(parents=True, exist_ok=True)
                Path(scratch, path).write_bytes(context.objects.read(entry.oid))
        git = Git(Path(scratch), {"GIT_DIR": repository, "GIT_WORK_TREE": scratch})
        names = join_records(f"./{path}" for path in asked)  # A leading colon would be magic.
        answer, _ = git.run_for_status(
            "check-ignore", "--no-index", "-z", "--stdin", stdin=names, accept=(0, 1)
        )
    return {path.removeprefix("./") for path in split_records(answer)}
