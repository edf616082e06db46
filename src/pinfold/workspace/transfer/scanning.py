"""Asking the sandbox which files differ from given versions, and fetching them."""

import hashlib
import io
import re
from collections import Counter
from collections.abc import Collection, Iterator
from contextlib import closing
from dataclasses import dataclass

from pinfold.model.errors import TooLargeError
from pinfold.model.units import GIB, format_size
from pinfold.workspace.transfer.disk import CHUNK_BYTES
from pinfold.workspace.transfer.names import (
    MAX_PATH_BYTES,
    decode,
    join_records,
    parents,
    refusal,
    split_records,
)
from pinfold.workspace.transfer.objects import Objects
from pinfold.workspace.transfer.packs import WrongSizeError
from pinfold.workspace.transfer.records import FILE, SYMLINK, Entry, Note, Progress, Versions
from pinfold.workspace.transfer.remote import Remote
from pinfold.workspace.transfer.state import Marker, index_info

MAX_CHANGES = 200_000
MAX_FETCH_BYTES = 8 * GIB
MAX_NESTING = 16

_ATTEMPTS = 100
_STALE, _GIT_DIED = 75, 128
_ROW = re.compile(r"(100644|100755|120000|160000) ([0-9a-f]{40}) 0\t(.+)", re.DOTALL)
_UNREADABLE = re.compile(r"fatal: Unable to process path (.+)\n$")
_HEADER = re.compile(rb"([0-9a-f]{40}) blob (\d{1,18})\n")
# Git looks inside another repository only if the index has a path there.
_WEDGE = ".pinfold-wedge"

_STATUS = f"""
git status --porcelain -z --untracked-files=all --no-renames --ignore-submodules=all ||
    exit {_STALE}
"""
_STATUS_IF_CURRENT = f"""
enter
[ "$(cat "$own/versions" 2>/dev/null)" = "$1" ] && [ -f "$own/index" ] || exit {_STALE}
{_STATUS}"""
_SET_VERSIONS = f"""
enter
rm -f "$own/versions" "$own/index" "$own/index.lock"
cp -p "$own/uploaded" "$own/index" && git update-index -z --index-info &&
    tree=$(git write-tree --missing-ok) &&
    git update-ref HEAD "$(git commit-tree -m Marker "$tree")" || exit {_STALE}
echo "$1" >"$own/versions"
{_STATUS}"""
_REBUILD = """
make_own
GIT_INDEX_FILE="$own/uploaded" git update-index -z --index-info
[ -f "$own/uploaded" ] || GIT_INDEX_FILE="$own/uploaded" git read-tree --empty
"""
_IN_SCRATCH = """
enter
export GIT_INDEX_FILE="$own/scratch/index" GIT_OBJECT_DIRECTORY="$own/scratch"
"""
# Once copied, a content stays the same however the agent goes on.
_COPY = f"""{_IN_SCRATCH}
rm -rf "$own/scratch"
mkdir "$own/scratch"
git update-index --add --remove --replace -z --stdin
git ls-files --stage -z
"""
_BUNDLE = f"""{_IN_SCRATCH}
git cat-file --batch --buffer >"$own/scratch/bundle"
wc -c <"$own/scratch/bundle"
"""


@dataclass(frozen=True)
class Scan:
    versions: dict[str, Entry | None]
    """Of the files that may differ. Their contents are in the local objects."""
    refused: list[Note]


def scan(remote: Remote, marker: Marker, objects: Objects, progress: Progress) -> Scan:
    present, absent = _list(remote, marker)
    refused = {path: reason for path in present | absent if (reason := refusal(path))}
    versions: dict[str, Entry | None] = dict.fromkeys((present | absent) - refused.keys())
    if wanted := present - refused.keys():
        copied, unreadable = _copy(remote, wanted)
        refused |= dict.fromkeys(unreadable, "it cannot be read in the sandbox")
        oids = {entry.oid for entry in copied.values()}
        if missing := oids - objects.sizes(oids).keys():
            _fetch(remote, missing, objects, progress)
        links = {path: entry.oid for path, entry in copied.items() if entry.mode == SYMLINK}
        sizes = objects.sizes(links.values())
        # Git itself leaves some symlinks out, which must not pass for deletions.
        for path in wanted - (copied.keys() - links.keys()):
            if reason := refusal(path, symlink=True):
                refused[path] = reason
        for path, oid in links.items():
            if not 0 < sizes[oid] <= MAX_PATH_BYTES or b"\0" in objects.read(oid):
                refused[path] = "no symlink can have its target"
        versions = {path: copied.get(path) for path in versions if path not in refused}
        if links:  # Git misses the deletions under a symlink that leads in a circle.
            under = (path for path in marker.paths() if not links.keys().isdisjoint(parents(path)))
            versions = dict.fromkeys(under) | versions
    return Scan(versions, [Note(*row) for row in refused.items()])


def _list(remote: Remote, marker: Marker) -> tuple[set[str], set[str]]:
    """The paths that differ and exist, and those that are gone."""
    wedges: dict[str, Entry] = {}
    for _ in range(MAX_NESTING):
        rows = split_records(_status(remote, marker, {**marker.moved, **wedges}))
        if len(rows) > MAX_CHANGES:
            raise TooLargeError(
                f"Over {MAX_CHANGES:,} files changed in {remote.sandbox.name}. "
                "Add those that were generated to its .gitignore."
            )
        found = {row[3:]: row[:2] for row in rows if row[3:] not in wedges}
        inner = [path for path in found if path.endswith("/") and not refusal(path[:-1])]
        if not inner:
            absent = {path for path, code in found.items() if code == " D"}
            return found.keys() - absent, absent
        wedges |= {path + _WEDGE: Entry(FILE, "1" * 40) for path in inner}
    raise remote.nonsense(f"its repositories are nested over {MAX_NESTING} deep")


def _status(remote: Remote, marker: Marker, moved: Versions) -> bytes:
    info = index_info(moved)
    name = hashlib.sha256(info).hexdigest()
    result = remote.run(_STATUS_IF_CURRENT, name, accept=_STALE)
    if result.exit_code:
        result = remote.run(_SET_VERSIONS, name, stdin=info, accept=_STALE)
    if result.exit_code:
        remote.run(_REBUILD, stdin=marker.manifest.read_bytes())
        result = remote.run(_SET_VERSIONS, name, stdin=info)
    return result.stdout


def _copy(remote: Remote, paths: set[str]) -> tuple[dict[str, Entry], set[str]]:
    """The files' versions, and the paths that cannot be read."""
    failures = Counter[str | None]()
    while True:
        # Git gives up at the first such file, but also at one that changes while it reads.
        unreadable = {path for path in paths if failures[path] > 1}
        result = remote.run(_COPY, stdin=join_records(sorted(paths - unreadable)), accept=_GIT_DIED)
        if not result.exit_code:
            break
        named = _UNREADABLE.search(decode(result.stderr))
        failures[named[1] if named and named[1] in paths else None] += 1
        if failures[None] > 2 or failures.total() > _ATTEMPTS:
            raise remote.failure(result)
    copied = {}
    for row in split_records(result.stdout):
        if not (match := _ROW.fullmatch(row)) or match[3] not in paths:
            raise remote.nonsense("it lists a file that was not asked for")
        if match[1] != "160000":
            copied[match[3]] = Entry(int(match[1], 8), match[2])
    return copied, unreadable


def _fetch(remote: Remote, oids: Collection[str], objects: Objects, progress: Progress) -> None:
    # Through a file, because the server keeps only so much of a command's output.
    said = remote.run(_BUNDLE, stdin="".join(f"{oid}\n" for oid in oids).encode()).stdout.strip()
    if not (said.isdigit() and len(said) < 19):
        raise remote.nonsense("its size is not a number")
    total, done = int(said), 0
    if total > MAX_FETCH_BYTES:
        raise TooLargeError(
            f"The files that changed in {remote.sandbox.name} take over "
            f"{format_size(MAX_FETCH_BYTES)}. Add the largest to its .gitignore."
        )

    def content(size: int) -> Iterator[bytes]:
        nonlocal done
        while size and (chunk := stream.read(min(size, CHUNK_BYTES))):
            size -= len(chunk)
            progress("fetch", done := done + len(chunk), total)
            yield chunk

    source = _Stream(remote.sandbox.files.read_chunks(f"{remote.own}/scratch/bundle"))
    with closing(io.BufferedReader(source)) as stream, objects.writer() as writer:
        for oid in oids:
            header = _HEADER.fullmatch(stream.readline(100))
            if not header or done + (size := int(header[2])) > total:
                raise remote.nonsense("a file is missing or larger than announced")
            try:
                intact = writer.add(size, content(size)) == oid and stream.read(1) == b"\n"
            except WrongSizeError:
                intact = False
            if not intact:
                raise remote.nonsense("a file does not match its hash")
    progress("fetch", total, total)
    if total > CHUNK_BYTES:  # Otherwise it is not worth a call: the next scan removes it.
        remote.run('rm -rf "$own/scratch"')


class _Stream(io.RawIOBase):
    def __init__(self, chunks: Iterator[bytes]) -> None:
        self._chunks = chunks
        self._rest = memoryview(b"")

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: memoryview) -> int:  # type: ignore[override]
        self._rest = self._rest or memoryview(next(filter(None, self._chunks), b""))
        count = min(len(buffer), len(self._rest))
        buffer[:count], self._rest = self._rest[:count], self._rest[count:]
        return count
