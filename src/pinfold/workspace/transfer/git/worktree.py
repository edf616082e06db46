"""This module lists and reads the files of the local directory, never through a symlink."""

import errno
import os
import stat
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path

from pinfold.model.errors import ConflictError, PinfoldError
from pinfold.workspace.transfer.git.packs import CHUNK_BYTES, WrongSizeError, blob_hash
from pinfold.workspace.transfer.git.run import Git
from pinfold.workspace.transfer.records import FileVersion
from pinfold.workspace.transfer.safety.paths import parents, split_records

_OUTSIDE = ("not a git repository", "cannot use bare repository", "must be run in a work tree")
_LIST_IGNORED = ("ls-files", "-z", "--others", "--ignored", "--exclude-standard")
_ATTEMPTS = 5
_READ = os.O_RDONLY | sum(getattr(os, name, 0) for name in ("O_NOFOLLOW", "O_NONBLOCK", "O_BINARY"))
_JUNCTION = 0xA0000003

Sink = Callable[[int, Iterable[bytes]], str]
"""A sink takes a size and the content, and returns the content's id."""


def repository_root(directory: str | os.PathLike[str]) -> Path:
    """Return the top of the work tree that holds `directory`, or else `directory` itself."""
    path = Path(directory).resolve()
    return work_tree(path) or path


def work_tree(directory: Path) -> Path | None:
    """Return the top of the git work tree that holds `directory`, or None if there is none.

    A repository that ignores `directory`, as one of dotfiles may, does not count.
    """
    git = Git(directory)
    try:
        top = Path(git.ask("rev-parse", "--show-toplevel") or directory).resolve()
    except PinfoldError as error:
        if any(phrase in error.message for phrase in _OUTSIDE):
            return None
        raise
    return None if top != directory and git.ask("check-ignore", ".") else top


def list_files(root: Path, empty_repository: Path) -> dict[str, bool]:
    """List the files that git tracks or does not ignore, with those of nested repositories.

    Each path maps to whether git tracks it.
    """
    git = _lister(root, empty_repository)
    files, inner = {}, []
    with git.start("ls-files", "-z", "--stage") as tracked:
        untracked = git.run("ls-files", "-z", "--others", "--exclude-standard")
        rows, _ = tracked.communicate()
    if tracked.returncode:
        rows = git.run("ls-files", "-z", "--stage")  # Run it again, to raise git's error.
    for row in split_records(rows):
        path = row.partition("\t")[2]
        if row.startswith("160000"):
            inner.append(path)
        else:
            files[path] = True
    for path in split_records(untracked):
        if path.endswith("/"):
            inner.append(path[:-1])
        else:
            files[path] = False
    for path in inner:
        directory = root / path
        if directory.resolve() == directory and (directory / ".git").exists():
            nested = list_files(directory, empty_repository)
            files |= {f"{path}/{each}": is_tracked for each, is_tracked in nested.items()}
    return files


def list_ignored(root: Path, empty_repository: Path, inside: Sequence[str]) -> set[str]:
    """List the files that git ignores, leaving out ignored directories but for those `inside`."""
    git = _lister(root, empty_repository)
    found = split_records(git.run(*_LIST_IGNORED, "--directory"))
    whole = tuple(path for path in found if path.endswith("/"))
    if entered := [each for each in inside if f"{each}/".startswith(whole)]:
        found += split_records(git.run("--literal-pathspecs", *_LIST_IGNORED, "--", *entered))
    return {path for path in found if not path.endswith("/")}


def ignored_entries(root: Path) -> set[str]:
    """List what a repository ignores. A directory that is ignored whole ends with a slash."""
    return set(split_records(Git(root).run(*_LIST_IGNORED, "--directory")))


def _lister(root: Path, empty_repository: Path) -> Git:
    stand_in = {"GIT_DIR": str(empty_repository), "GIT_WORK_TREE": str(root)}
    return Git(root, None if work_tree(root) else stand_in)


def only_hash(size: int, chunks: Iterable[bytes]) -> str:
    digest = blob_hash(size)
    for chunk in chunks:
        digest.update(chunk)
    return digest.hexdigest()


def status(path: Path | str) -> os.stat_result | None:
    try:
        return os.lstat(path)
    except OSError as error:
        if error.errno not in (errno.ENOENT, errno.ENOTDIR, errno.ENAMETOOLONG):
            raise
        return None


def is_directory(found: os.stat_result | None) -> bool:
    if found is None:
        return False
    return stat.S_ISDIR(found.st_mode) and getattr(found, "st_reparse_tag", 0) != _JUNCTION


def obstacle(root: Path, path: str) -> str | None:
    """Return the symlink or file, if any, that stands where `path` needs a directory."""
    for parent in parents(path):
        if (found := status(f"{root}/{parent}")) is None:
            return None
        if not is_directory(found):
            return parent
    return None


def read_version(root: Path, path: str, sink: Sink = only_hash) -> FileVersion | None:
    """Read the file or symlink at `path`, with its whole mode. Return None if there is none."""
    return None if obstacle(root, path) else read_file(f"{root}/{path}", sink)


def read_file(path: str, sink: Sink) -> FileVersion | None:
    """Pass a file to `sink`, retrying if it changes. Raise `ConflictError` if it keeps changing."""
    for _ in range(_ATTEMPTS):
        if (found := status(path)) is None:
            return None
        try:
            if stat.S_ISLNK(found.st_mode):
                target = os.fsencode(os.readlink(path))
                return FileVersion(stat.S_IFLNK, sink(len(target), [target]))
            if not stat.S_ISREG(found.st_mode):
                return None
            return FileVersion(found.st_mode, sink(found.st_size, _content(path, found)))
        except (WrongSizeError, FileNotFoundError):
            continue
    raise ConflictError(
        f"{path!r} keeps changing while it is read. Stop what writes it, or exclude it.",
        code="file_changing",
    )


def _content(path: str, before: os.stat_result) -> Iterator[bytes]:
    descriptor = os.open(path, _READ)
    try:
        left = before.st_size
        while left and (chunk := os.read(descriptor, min(left, CHUNK_BYTES))):
            left -= len(chunk)
            yield chunk
        after = os.fstat(descriptor)
    finally:
        os.close(descriptor)
    if left or (after.st_size, after.st_mtime_ns) != (before.st_size, before.st_mtime_ns):
        raise WrongSizeError
