"""Paths as text, and the ones that must never be written."""

import os
import re
import sys
import unicodedata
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
    """The fields of git's `-z` output."""
    return decode(output).split("\0")[:-1]


def join_records(records: Iterable[str]) -> bytes:
    return encode("".join(f"{record}\0" for record in records))


def parents(path: str) -> Iterator[str]:
    """Outermost first."""
    end = path.find("/")
    while end != -1:
        yield path[:end]
        end = path.find("/", end + 1)


def fold(path: str) -> str:
    """The same for any two paths that some filesystem takes for one."""
    if path.isascii():
        return path.lower()
    return unicodedata.normalize("NFD", _IGNORABLE.sub("", path).upper().casefold())


def names_git(path: str) -> bool:
    folded = fold(path)
    return "git" in folded and any(map(_GIT.fullmatch, re.split(r"[/\\]", folded)))


def refusal(path: str, *, symlink: bool = False) -> str | None:
    """Why `path` may not be written, whatever else the directory holds."""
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
    """Those of `added` that cannot stand in one tree with each other and `kept`, and why."""
    files = {*kept, *added}
    directories = {path.rpartition("/")[0] for path in files}
    directories |= {parent for path in directories for parent in parents(path)}
    old = files.difference(added)
    old_directories = {path.rpartition("/")[0] for path in old}
    old_directories |= {parent for path in old_directories for parent in parents(path)}
    spellings: dict[str, int] = {}
    for folded in map(fold, files | directories):
        spellings[folded] = spellings.get(folded, 0) + 1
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
