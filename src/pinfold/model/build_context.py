"""Says which files of a context a build reads, and how a client and a server compare theirs.

Paths are relative to the context, whose top is "". A file's stamp is a short text that the client
derives from its status, and that changes whenever the file does. The server keeps the stamps with
its copy, so the client reads and sends only the files whose stamps differ.
"""

import hashlib
import re
import stat
import zlib
from collections.abc import Callable, Iterable, Mapping
from typing import Protocol

from pinfold.model.dockerignore import matches
from pinfold.model.errors import TooLargeError

MAX_ENTRIES = 500_000
MAX_GROUPS = 256
_ENTRIES_PER_GROUP = 32
_MAX_LINKS = 40
"""Linux follows this many links in one path."""
_MAX_LOOKS = 10 * MAX_ENTRIES
_WILDCARD = re.compile(r"[*?[\\]")


class Node(Protocol):
    """A node is a file, a directory or a symbolic link of a context."""

    @property
    def mode(self) -> int: ...

    @property
    def target(self) -> str: ...


Children = Callable[[str], Mapping[str, Node]]
"""Gives what a directory holds, by name."""


def paths_read(patterns: Iterable[str], children: Children) -> set[str]:
    """Return the paths that match, with all below them and all on the way to them.

    A link that is a match, or on the way to one, is resolved as if the context were the root of
    the filesystem. It is only looked up in `children`, so it cannot lead out.
    """
    search = _Search(children)
    for pattern in patterns:
        search.add(pattern.split("/"))
    return search.found


class _Search:
    """Collects the paths that patterns reach."""

    def __init__(self, children: Children) -> None:
        self.found: set[str] = set()
        self._children = children
        self._whole: set[str] = set()
        self._looks = 0

    def add(self, parts: list[str]) -> None:
        parts = [part for part in parts if part not in ("", ".")]
        pending, seen = [("", 0)], set()
        while pending:
            if (place := pending.pop()) in seen:
                continue
            seen.add(place)
            directory, depth = place
            part = parts[depth] if depth < len(parts) else None
            if part is None or ("**" in part and part != "**"):
                self._add_tree(directory)
                continue
            inside, is_plain = self._children(directory), not _WILDCARD.search(part)
            self._count(1 if is_plain else len(inside))
            if part == "**":
                # It stands for any number of directories or, without `--parents`, for one name.
                below = (name for name, node in inside.items() if stat.S_ISDIR(node.mode))
                pending += [(join(directory, name), depth) for name in below]
                pending.append((directory, depth + 1))
                inside = {n: node for n, node in inside.items() if not stat.S_ISREG(node.mode)}
            names = [part] if is_plain else [n for n in inside if n == part or matches(part, n)]
            for name in names:
                if (entered := self._resolve(directory, name)) is not None:
                    pending.append((entered, depth + 1))

    def _resolve(self, directory: str, name: str) -> str | None:
        """Add a name and whatever it links to. Return the directory that it is, if it is one."""
        names, links = [name], 0
        while names:
            if (name := names.pop()) in ("", "."):
                continue
            if name == "..":
                directory = directory.rpartition("/")[0]
                continue
            if (node := self._children(directory).get(name)) is None:
                return None
            self.found.add(path := join(directory, name))
            if stat.S_ISDIR(node.mode):
                directory = path
            elif stat.S_ISLNK(node.mode) and (links := links + 1) <= _MAX_LINKS:
                directory = "" if node.target.startswith("/") else directory
                names += reversed(node.target.split("/"))
                self._count(node.target.count("/") + 1)
            else:
                return None
        return directory

    def _count(self, looks: int) -> None:
        """Bound the work, since both the patterns and the links may be hostile."""
        self._looks += looks
        if self._looks > _MAX_LOOKS:
            raise TooLargeError(
                f"Matching the sources would look at over {_MAX_LOOKS:,} names. Use fewer "
                "wildcards, or leave files out with .dockerignore."
            )

    def _add_tree(self, top: str) -> None:
        pending = [top]
        while pending:
            if (directory := pending.pop()) in self._whole:
                continue
            self._whole.add(directory)
            for name, node in self._children(directory).items():
                self.found.add(path := join(directory, name))
                if stat.S_ISDIR(node.mode):
                    pending.append(path)


def join(directory: str, name: str) -> str:
    return f"{directory}/{name}" if directory else name


def group_count(entries: int) -> int:
    """Return into how many groups a server divides this many paths."""
    return min(1 + entries // _ENTRIES_PER_GROUP, MAX_GROUPS)


def grouped(stamps: Mapping[str, str], count: int) -> list[dict[str, str]]:
    """Divide stamps by path into groups, so that two sides need compare only those that differ."""
    groups: list[dict[str, str]] = [{} for _ in range(count)]
    for path, stamp in stamps.items():
        groups[zlib.crc32(as_bytes(path)) % count][path] = stamp
    return groups


def group_digest(stamps: Mapping[str, str]) -> str:
    text = "".join(f"{path}\0{stamps[path]}\0" for path in sorted(stamps))
    return hashlib.sha256(as_bytes(text)).hexdigest()[:24]


def as_bytes(text: str) -> bytes:
    return text.encode(errors="surrogateescape")
