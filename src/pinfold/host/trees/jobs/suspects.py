"""Finds where two related btrfs subvolumes may differ, at a cost that follows their changes.

btrfs never rewrites a block of a subvolume's B-tree in place, and stamps each block with the
transaction that wrote it. So if two subvolumes were one until some transaction, they can differ
only through leaves written after it, and the kernel finds those without reading the rest.

A send stream would say as much, but the kernel builds whole paths for it, and warns and fails at
PATH_MAX.
"""

import itertools
import os
import stat
from collections import defaultdict
from collections.abc import Iterator

from pinfold.host.linux import btrfs_tree
from pinfold.host.linux.btrfs_tree import DIR_INDEX, INODE_ITEM, LAST_KEY, U64_MAX, Key, search

Suspects = dict[int, set[str]]
"""These are the names to compare in a directory that has the same inode number in both trees, by
that number. Its other entries, and all below them, are the same in both."""

_MOST_FINDINGS = 200_000
"""The most inodes and names to hold. With more, a walk is likely to find enough of them sooner."""
_LONGEST_RANGE = 1000


def find_suspects(old: int, new: int, diverged: int) -> Suspects | None:
    """Find the suspects of two sealed subvolumes, or return None if there are too many.

    `old` and `new` are descriptors in them, and `diverged` is a transaction at whose end they were
    still one.
    """
    try:
        return _Finder(old, new, diverged).find()
    except _TooManyError:
        return None


class _TooManyError(Exception):
    """The trees differ in more places than are worth holding."""


class _Finder:
    """Collects the inodes and the directory entries that differ, and the ways that lead to them."""

    def __init__(self, old: int, new: int, diverged: int) -> None:
        self._old = old
        self._new = new
        self._diverged = diverged
        self._inodes: set[int] = set()
        self._entries = defaultdict[int, dict[int, tuple[bytes, bytes]]](dict)
        """The old and the new name of each entry that differs, by its directory and its index."""
        self._findings = 0

    def find(self) -> Suspects:
        for tree in (self._old, self._new):
            for first, last in _rewritten_ranges(tree, self._diverged):
                self._compare(first, last)
        for number in self._inodes:
            if self._may_hide_removals(number):
                self._compare((number, DIR_INDEX, 0), (number, DIR_INDEX, U64_MAX))
        suspects: Suspects = defaultdict(set)
        for directory, entries in self._entries.items():
            names = itertools.chain.from_iterable(entries.values())
            suspects[directory].update(os.fsdecode(name) for name in names if name)
        self._add_ways_to_inodes(suspects)
        return suspects

    def _compare(self, first: Key, last: Key) -> None:
        for (number, kind, index), before, after in _pairs(self._old, self._new, first, last):
            # Two writers can make equal inodes with different contents, within one clock tick.
            if before == after and not (kind == INODE_ITEM and self._is_rewritten(after)):
                continue
            if number not in self._inodes:
                self._count_finding()
                self._inodes.add(number)
            if kind == DIR_INDEX and index not in self._entries[number]:
                self._count_finding()
                self._entries[number][index] = _name(before), _name(after)

    def _is_rewritten(self, inode: bytearray | None) -> bool:
        return inode is not None and btrfs_tree.parse_inode(inode).transaction > self._diverged

    def _may_hide_removals(self, number: int) -> bool:
        """Say whether an inode is a directory whose differing entries may not all be known.

        What was added lies in a rewritten leaf, but what was removed may have taken its leaf with
        it. The directory's size then shows that names are missing, unless it changed in both trees,
        where two such removals could cancel out.
        """
        before = btrfs_tree.find_inode(self._old, number)
        if not before or not stat.S_ISDIR(before.mode):
            return False
        after = btrfs_tree.find_inode(self._new, number)
        if not after or not stat.S_ISDIR(after.mode):
            return False
        if min(before.transaction, after.transaction) > self._diverged:
            return True
        growth = sum(len(new) - len(old) for old, new in self._entries[number].values())
        return after.size - before.size != 2 * growth

    def _add_ways_to_inodes(self, suspects: Suspects) -> None:
        """Add every name of each inode that differs, and of all the directories above those.

        The old tree's names are enough: a way that only the new one has starts at a new entry.
        """
        seen, pending = set(self._inodes), list(self._inodes)
        while pending:
            for directory, name in btrfs_tree.links(self._old, pending.pop()):
                self._count_finding()
                suspects[directory].add(name)
                if directory not in seen:
                    seen.add(directory)
                    pending.append(directory)

    def _count_finding(self) -> None:
        self._findings += 1
        if self._findings > _MOST_FINDINGS:
            raise _TooManyError


def _rewritten_ranges(tree: int, diverged: int) -> Iterator[tuple[Key, Key]]:
    """Yield key ranges that cover each leaf written after `diverged`, and the gap after it."""
    last = btrfs_tree.FIRST_KEY
    while found := next(search(tree, last, LAST_KEY, min_transaction=diverged + 1), None):
        first, last = found[0], LAST_KEY
        for count, (key, _, transaction) in enumerate(search(tree, first, LAST_KEY)):
            if count and (transaction <= diverged or count == _LONGEST_RANGE):
                last = key
                break
        yield first, last


def _pairs(
    old: int, new: int, first: Key, last: Key
) -> Iterator[tuple[Key, bytearray | None, bytearray | None]]:
    """Yield each key that either tree has in a range, with its data in both, or else None."""
    olds, news = search(old, first, last), search(new, first, last)
    before, after = next(olds, None), next(news, None)
    while before or after:
        if before and after and before[0] == after[0]:
            yield before[0], before[1], after[1]
            before, after = next(olds, None), next(news, None)
        elif before and (not after or before[0] < after[0]):
            yield before[0], before[1], None
            before = next(olds, None)
        elif after:
            yield after[0], None, after[1]
            after = next(news, None)


def _name(entry: bytearray | None) -> bytes:
    return btrfs_tree.entry_name(entry) if entry else b""
