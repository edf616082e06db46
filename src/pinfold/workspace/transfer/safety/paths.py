"""These functions handle paths as text, and say which ones must never be written."""

import os
import re
import sys
import unicodedata
from collections import Counter
from collections.abc import Collection, Iterable, Iterator

MAX_PATH_BYTES = 4000
MAX_NAME_BYTES = 255
MAX_DEPTH = 256
# What the system allows, less room for the name of a draft.
MAX_LOCAL_PATH_BYTES = (1024 if sys.platform == "darwin" else 4096) - 40

# HFS+ leaves these out when it compares names.
_IGNORABLE = re.compile("[\u200c-\u200f\u202a-\u202e\u206a-\u206f\ufeff]")
# NTFS drops trailing dots and spaces, reads `:` as the start of a stream, and has short names.
_GIT = re.compile(r"(\.git|git~\d+)[. ]*(:.*)?", re.DOTALL)
_GIT_FILE = re.compile(r"(\.gitmodules|gitmod~\d+|gi7eba~\d+)[. ]*(:.*)?", re.DOTALL)
_NOT_ON_WINDOWS = re.compile(
    r'[\x00-\x1f<>:"|?*\\]|[. ](/|$)|~\d'
    r"|(^|/)(con|prn|aux|nul|com\d|lpt\d|conin\$|conout\$) *(\.|/|$)",
    re.IGNORECASE,
)


def encode(path: str) -> bytes:
    return path.encode("utf-8", "surrogateescape")


def decode(path: bytes) -> str:
    return path.decode("utf-8", "surrogateescape")


def split_records(output: bytes) -> list[str]:
    """Split git's `-z` output into its fields."""
    return decode(output).split("\0")[:-1]


def join_records(records: Iterable[str]) -> bytes:
    return encode("".join(f"{record}\0" for record in records))


def parents(path: str) -> Iterator[str]:
    """Yield the directories above `path`, the outermost first."""
    end = path.find("/")
    while end != -1:
        yield path[:end]
        end = path.find("/", end + 1)


def directories_of(paths: Iterable[str]) -> set[str]:
    """Return every directory that is above one of `paths`."""
    nearest = {path.rpartition("/")[0] for path in paths} - {""}
    return nearest | {parent for path in nearest for parent in parents(path)}


def fold(path: str) -> str:
    """Normalise case and Unicode, so that paths that any filesystem treats as one compare equal."""
    if path.isascii():
        return path.lower()
    return unicodedata.normalize("NFD", _IGNORABLE.sub("", path).upper().casefold())


def names_git(path: str) -> bool:
    folded = fold(path)
    return "git" in folded and any(map(_GIT.fullmatch, re.split(r"[/\\]", folded)))


def refusal(path: str, *, symlink: bool = False) -> str | None:
    """Return why `path` may never be written, whatever else the directory holds, or None."""
    parts = path.split("/")
    if {"", ".", ".."} & set(fold(path).split("/")) or ".." in path.replace("\\", "/").split("/"):
        return "it leads outside the directory"
    if names_git(path):
        return "it could be taken for .git"
    if symlink and _GIT_FILE.fullmatch(fold(parts[-1])):
        return "git forbids a symlink of this name"
    if (
        len(parts) > MAX_DEPTH
        or len(encode(path)) > MAX_PATH_BYTES
        or any(len(encode(part)) > MAX_NAME_BYTES for part in parts)
    ):
        return "its name is too long"
    if os.name == "nt" and _NOT_ON_WINDOWS.search(path):
        return "Windows cannot hold this name"
    return None


def clashes(added: Collection[str], kept: Iterable[str]) -> dict[str, str]:
    """Return the `added` paths that cannot share a tree with each other and `kept`, and why."""
    files = {*kept, *added}
    directories, old_directories = directories_of(files), directories_of(files.difference(added))
    spellings = Counter(map(fold, files | directories))
    found = {}
    for path in added:
        if path in directories or not files.isdisjoint(parents(path)):
            found[path] = "it would be written through a symlink or a file"
        elif any(
            spellings[fold(name)] > 1 and name not in old_directories
            for name in (*parents(path), path)
        ):
            found[path] = "another name differs from it only in case or accents"
    return found
