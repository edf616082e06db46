"""Uses git to find the renames, line counts and hunks between versions of files.

Git is shown two flat trees whose files are named by number. It never sees a path from the sandbox,
so no .gitattributes applies, and its output is easy to take apart.
"""

import hashlib
import itertools
import tempfile
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from pinfold.model.errors import PinfoldError
from pinfold.workspace.transfer.git.objects import ObjectStore
from pinfold.workspace.transfer.git.run import Git
from pinfold.workspace.transfer.records import FILE, Change, FileVersion
from pinfold.workspace.transfer.safety.paths import split_records

_Pair = tuple[FileVersion | None, FileVersion | None]
_EMPTY = "e69de29bb2d1d6434b8b29ae775ad8c2e48c5391"


class Comparison(NamedTuple):
    """A comparison counts the lines by which an old version differs from a new one."""

    old: int
    new: int
    """`old` and `new` are indexes into the pairs that were compared. They differ in a rename."""
    insertions: int
    deletions: int
    binary: bool


def compare(objects: ObjectStore, pairs: Sequence[_Pair]) -> Iterator[Comparison]:
    with _trees(objects, pairs) as (git, trees):
        fields = iter(split_records(git.run("diff-tree", "-z", "--numstat", "-M", *trees)))
    for row in fields:
        added, removed, name = row.split("\t")
        old, new = (int(name), int(name)) if name else (int(next(fields)), int(next(fields)))
        if old != new and (version := pairs[old][0]) and version.oid == _EMPTY:
            # One empty file is not another one renamed.
            yield from (Comparison(each, each, 0, 0, False) for each in (old, new))
        elif added == "-":
            yield Comparison(old, new, 0, 0, True)
        else:
            yield Comparison(old, new, int(added), int(removed), False)


def patches(
    objects: ObjectStore, changes: Sequence[Change]
) -> Iterator[tuple[Change, Iterator[bytes]]]:
    """Yield each change with its hunks' lines. Read those lines before taking the next change."""
    pairs = [(_as_file(change.old), _as_file(change.new)) for change in changes]
    with _trees(objects, pairs) as (git, trees), git.start("diff-tree", "-p", *trees) as process:
        assert process.stdout
        sections = itertools.groupby(_numbered(process.stdout), key=lambda row: row[0])
        for change, (old, new) in zip(changes, pairs, strict=True):
            if old == new:
                yield change, iter(())
            elif section := next(sections, None):
                lines = (line for _, line in section[1])
                yield change, itertools.dropwhile(lambda line: not line.startswith(b"@@"), lines)
            else:
                raise PinfoldError(f"git could not compare the files in {objects.directory}.")


def _as_file(version: FileVersion | None) -> FileVersion | None:
    return version and FileVersion(FILE, version.oid)


def _numbered(lines: Iterator[bytes]) -> Iterator[tuple[int, bytes]]:
    section = 0
    for line in lines:
        section += line.startswith(b"diff --git ")
        yield section, line


@contextmanager
def _trees(objects: ObjectStore, pairs: Sequence[_Pair]) -> Iterator[tuple[Git, list[str]]]:
    with tempfile.TemporaryDirectory(dir=objects.directory) as scratch:
        trees = [_write_tree(Path(scratch), [pair[side] for pair in pairs]) for side in (0, 1)]
        # Relative, since a colon in the state directory's path would split it.
        git = Git.private(objects.directory, GIT_ALTERNATE_OBJECT_DIRECTORIES=Path(scratch).name)
        yield git, trees


def _write_tree(directory: Path, versions: Sequence[FileVersion | None]) -> str:
    body = b"".join(
        b"%o %09d\0%s" % (version.mode, number, bytes.fromhex(version.oid))
        for number, version in enumerate(versions)
        if version
    )
    tree = b"tree %d\0%s" % (len(body), body)
    oid = hashlib.sha1(tree, usedforsecurity=False).hexdigest()
    (directory / oid[:2]).mkdir(exist_ok=True)
    (directory / oid[:2] / oid[2:]).write_bytes(zlib.compress(tree, 1))
    return oid
