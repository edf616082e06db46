"""Compares two trees by their content, because a writer can forge sizes and times.

One walk decides every answer. Given `diverged`, it passes over what btrfs shows to be untouched.
"""

import itertools
import os
import stat
from collections.abc import Iterator

from pinfold.host.trees.jobs.cursor import Cursor
from pinfold.host.trees.jobs.inodes import data_ranges, read_metadata
from pinfold.host.trees.jobs.sharing import have_same_blocks, may_share_blocks
from pinfold.host.trees.jobs.suspects import Suspects, find_suspects

_CHUNK_BYTES = 1 << 18
_MOST_PATH_CHARACTERS = 16 << 20


def diff(
    old_root: str | None, new_root: str, limit: int, diverged: int | None
) -> tuple[list[tuple[str, str]], bool]:
    """Return the first changes as (path, kind), and whether there are more."""
    changes: list[tuple[str, str]] = []
    characters = 0
    for names, kind in _changes(old_root, new_root, diverged):
        if len(changes) == limit or characters > _MOST_PATH_CHARACTERS:
            return changes, True
        path = os.fsencode("/".join(names)).replace(b"\\", b"\\\\")
        changes.append((path.decode(errors="backslashreplace"), kind))
        characters += len(path)
    return changes, False


def are_identical(
    old_root: str, new_root: str, paths: list[str] | None, diverged: int | None
) -> bool:
    """Say whether two trees are identical. With `paths`, compare only those subtrees.

    This is stricter than `diff`: the times of directories and the counts of hard links matter too.
    """
    strict = [path.split("/") for path in paths] if paths else [[]]
    return next(_changes(old_root, new_root, diverged, strict), None) is None


def _changes(
    old_root: str | None, new_root: str, diverged: int | None, strict: list[list[str]] | None = None
) -> Iterator[tuple[list[str], str]]:
    """Yield the changes. With `strict`, look only at those subtrees and the directories above."""
    with Cursor(new_root) as new:
        if old_root is None:
            for name in sorted(os.listdir(new.fd)):
                yield from _all(new, name, "added")
            return
        with Cursor(old_root) as old:
            suspects = None if diverged is None else find_suspects(old.fd, new.fd, diverged)
            yield from _compare(old, new, may_share_blocks(old_root, new_root), suspects, strict)


def _compare(
    old: Cursor,
    new: Cursor,
    may_share: bool,
    suspects: Suspects | None,
    strict: list[list[str]] | None,
) -> Iterator[tuple[list[str], str]]:
    before: os.stat_result | None
    after: os.stat_result | None
    before, after = old.stat("."), new.stat(".")
    if not _same_inode(old, new, ".", before, after, strictly=strict == [[]]):
        yield ["."], "changed"
    pending = [_names(old, new, suspects)]
    while pending[-1] or new.names:
        if not pending[-1]:
            pending.pop()
            old.leave()
            new.leave()
            continue
        name = pending[-1].pop()
        related = [top for top in strict or () if _starts_alike(top, new.names, name)]
        if strict and not related:
            continue
        before, after = old.find(name), new.find(name)
        if before is None:
            yield from _all(new, name, "added")
        elif after is None:
            yield from _all(old, name, "removed")
        else:
            is_inside = any(len(top) <= len(new.names) + 1 for top in related)
            same = _same_inode(old, new, name, before, after, strictly=is_inside)
            if same and stat.S_ISREG(after.st_mode):
                same = _same_data(old, new, name, after.st_size, may_share)
            if not same:
                yield [*new.names, name], "changed"
            if stat.S_ISDIR(before.st_mode) and stat.S_ISDIR(after.st_mode):
                old.enter(name)
                new.enter(name)
                pending.append(_names(old, new, suspects))
            elif stat.S_ISDIR(before.st_mode):
                yield from itertools.islice(_all(old, name, "removed"), 1, None)
            elif stat.S_ISDIR(after.st_mode):
                yield from itertools.islice(_all(new, name, "added"), 1, None)


def _starts_alike(top: list[str], directory: list[str], name: str) -> bool:
    """Say whether a directory's entry is `top`, lies below it or leads to it."""
    return all(a == b for a, b in zip(top, itertools.chain(directory, [name]), strict=False))


def _names(old: Cursor, new: Cursor, suspects: Suspects | None) -> list[str]:
    """List the names to compare in two directories, last first."""
    if suspects is not None and old.inode == new.inode:
        return sorted(suspects.get(new.inode, ()), reverse=True)
    return sorted({*os.listdir(old.fd), *os.listdir(new.fd)}, reverse=True)


def _all(cursor: Cursor, top: str, kind: str) -> Iterator[tuple[list[str], str]]:
    for name, _, finished in cursor.walk(top):
        if not finished:
            yield [*cursor.names, name], kind


def _same_inode(
    old: Cursor,
    new: Cursor,
    name: str,
    before: os.stat_result,
    after: os.stat_result,
    *,
    strictly: bool,
) -> bool:
    if strictly and (before.st_mtime_ns, before.st_nlink) != (after.st_mtime_ns, after.st_nlink):
        return False
    first, second = read_metadata(old, name, before), read_metadata(new, name, after)
    # A directory's time only repeats what its entries show.
    mtime_ns = first.mtime_ns if stat.S_ISDIR(after.st_mode) else second.mtime_ns
    if first != second._replace(atime_ns=first.atime_ns, mtime_ns=mtime_ns):
        return False
    if stat.S_ISLNK(after.st_mode):
        return os.readlink(name, dir_fd=old.fd) == os.readlink(name, dir_fd=new.fd)
    if stat.S_ISREG(after.st_mode):
        return before.st_size == after.st_size
    return before.st_rdev == after.st_rdev


def _same_data(old: Cursor, new: Cursor, name: str, size: int, may_share: bool) -> bool:
    with old.open(name) as old_file, new.open(name) as new_file:
        first, second = old_file.fileno(), new_file.fileno()
        if may_share and have_same_blocks(first, second, size):
            return True
        ranges = [(0, size)]
        if size > _CHUNK_BYTES:
            # What is a hole in both needs no reading, and may be petabytes.
            ranges = sorted({*data_ranges(first, size), *data_ranges(second, size)})
        for start, end in ranges:
            for offset in range(start, end, _CHUNK_BYTES):
                count = min(_CHUNK_BYTES, end - offset)
                if os.pread(first, count, offset) != os.pread(second, count, offset):
                    return False
    return True
