"""A scan asks the sandbox which files differ from given versions, and fetches their contents."""

import hashlib
import io
import re
from collections import Counter
from collections.abc import Collection, Iterator
from contextlib import closing

from pinfold.model.errors import TooLargeError
from pinfold.model.units import GIB, format_size
from pinfold.workspace.transfer.git.objects import ObjectStore
from pinfold.workspace.transfer.git.packs import CHUNK_BYTES, WrongSizeError
from pinfold.workspace.transfer.git.remote import RemoteDirectory
from pinfold.workspace.transfer.records import FILE, SYMLINK, FileVersion, Note, Progress, Versions
from pinfold.workspace.transfer.safety.paths import (
    MAX_PATH_BYTES,
    decode,
    join_records,
    parents,
    refusal,
    split_records,
)
from pinfold.workspace.transfer.state import Marker, index_info

MAX_CHANGES = 200_000
MAX_DIRECTORIES = 100_000
MAX_NESTING = 16
MAX_FETCH_BYTES = 8 * GIB

_ATTEMPTS = 100
_STALE, _GIT_DIED = 75, 128
_ROW = re.compile(r"(100644|100755|120000|160000) ([0-9a-f]{40}) 0\t(.+)", re.DOTALL)
_UNREADABLE = re.compile(r"fatal: Unable to process path (.+)\n$")
# Git looks inside another repository only if the index has a path there.
_PLACEHOLDER = ".pinfold-wedge"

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
_HEADER = re.compile(rb"([0-9a-f]{40}) blob (\d{1,18})\n")
_IN_SCRATCH = """
enter
export GIT_INDEX_FILE="$own/scratch/index" GIT_OBJECT_DIRECTORY="$own/scratch"
"""
# Most changes are small, so sending their contents with the list saves two more calls.
_SEND_AHEAD = "git ls-files --stage | cut -c8-47 | git cat-file --batch | head -c 131072"
_BUNDLE = """
mkdir -p "$own/scratch"
git cat-file --batch --buffer >"$own/scratch/bundle"
wc -c <"$own/scratch/bundle"
"""
_COPY = f"""{_IN_SCRATCH}
rm -rf "$own/scratch"
mkdir "$own/scratch"
git update-index --add --remove --replace -z --stdin
git ls-files --stage -z
printf '\\0\\0'
{_SEND_AHEAD}
"""


def scan(
    remote: RemoteDirectory, marker: Marker, objects: ObjectStore, progress: Progress
) -> tuple[Versions, list[Note]]:
    """Return the sandbox's versions of the files that may differ, and the paths that are refused.

    The contents of those versions are fetched into `objects`.
    """
    present, absent = _list(remote, marker)
    refused = {path: reason for path in present | absent if (reason := refusal(path))}
    versions: dict[str, FileVersion | None] = dict.fromkeys((present | absent) - refused.keys())
    check_directories(remote, versions)
    if wanted := present - refused.keys():
        copied, unreadable, ahead = _copy(remote, wanted)
        refused |= dict.fromkeys(unreadable, "it cannot be read in the sandbox")
        oids = {version.oid for version in copied.values()}
        sizes = objects.sizes(oids)
        sizes |= _take_ahead(ahead, oids - sizes.keys(), objects)
        if missing := oids - sizes.keys():
            sizes |= fetch(remote, _IN_SCRATCH, missing, objects, progress)
        # A content is fetched once, but compared and written for each path that has it.
        check_size(remote, sum(sizes[version.oid] for version in copied.values()))
        links = {path: version.oid for path, version in copied.items() if version.mode == SYMLINK}
        # Git itself leaves some symlinks out, which must not pass for deletions.
        for path in wanted - copied.keys():
            if reason := refusal(path, symlink=True):
                refused[path] = reason
        for path, oid in links.items():
            if reason := symlink_refusal(path, oid, sizes[oid], objects):
                refused[path] = reason
        versions = {path: copied.get(path) for path in versions if path not in refused}
        if links:  # Git misses the deletions under a symlink that leads in a circle.
            under = (path for path in marker.paths() if not links.keys().isdisjoint(parents(path)))
            versions = dict.fromkeys(under) | versions
    return versions, [Note(*row) for row in refused.items()]


def symlink_refusal(path: str, oid: str, size: int, objects: ObjectStore) -> str | None:
    """Return why this symlink may never be written, or None."""
    if not 0 < size <= MAX_PATH_BYTES or b"\0" in objects.read(oid):
        return "no symlink can have its target"
    return refusal(path, symlink=True)


def check_directories(remote: RemoteDirectory, paths: Collection[str]) -> None:
    directories: set[str] = set()
    for path in paths:
        while (path := path.rpartition("/")[0]) and path not in directories:
            directories.add(path)
        if len(directories) > MAX_DIRECTORIES:
            raise _too_many(remote, f"{MAX_DIRECTORIES:,} directories")


def _rows(remote: RemoteDirectory, answer: bytes) -> list[str]:
    if answer.count(0) > MAX_CHANGES:
        raise _too_many(remote, f"{MAX_CHANGES:,} files")
    return split_records(answer)


def _too_many(remote: RemoteDirectory, limit: str) -> TooLargeError:
    return TooLargeError(
        f"Over {limit} changed in {remote.sandbox.name}. "
        "Add those that were generated to its .gitignore."
    )


def _list(remote: RemoteDirectory, marker: Marker) -> tuple[set[str], set[str]]:
    """Return the paths that differ from the marker and exist, and those that are gone."""
    placeholders: dict[str, FileVersion] = {}
    for _ in range(MAX_NESTING):
        rows = _rows(remote, _status(remote, marker, {**marker.moved, **placeholders}))
        found = {row[3:]: row[:2] for row in rows if row[3:] not in placeholders}
        inner = [path for path in found if path.endswith("/") and not refusal(path[:-1])]
        if not inner:
            absent = {path for path, code in found.items() if code == " D"}
            return found.keys() - absent, absent
        placeholders |= {path + _PLACEHOLDER: FileVersion(FILE, "1" * 40) for path in inner}
    raise remote.bad_answer(f"its repositories are nested over {MAX_NESTING} deep")


def _status(remote: RemoteDirectory, marker: Marker, moved: Versions) -> bytes:
    info = index_info(moved)
    name = hashlib.sha256(info).hexdigest()
    result = remote.run(_STATUS_IF_CURRENT, name, accept=[_STALE])
    if result.exit_code:
        result = remote.run(_SET_VERSIONS, name, stdin=info, accept=[_STALE])
    if result.exit_code:
        remote.run(_REBUILD, stdin=marker.manifest.read_bytes())
        result = remote.run(_SET_VERSIONS, name, stdin=info)
    return result.stdout


def _copy(
    remote: RemoteDirectory, paths: set[str]
) -> tuple[dict[str, FileVersion], set[str], bytes]:
    """Have the sandbox copy these files aside, where its agent will not change them.

    Return their versions, the paths that cannot be read, and the first bytes of the contents.
    """
    failures = Counter[str | None]()
    while True:
        # Git also fails on a file that changes as it is read, so only a second failure counts.
        unreadable = {path for path in paths if failures[path] > 1}
        result = remote.run(
            _COPY, stdin=join_records(sorted(paths - unreadable)), accept=[_GIT_DIED]
        )
        if not result.exit_code:
            break
        named = _UNREADABLE.search(decode(result.stderr))
        failures[named[1] if named and named[1] in paths else None] += 1
        if failures[None] > 2 or failures.total() > _ATTEMPTS:
            raise remote.failure(result)
    copied = {}
    listed, _, ahead = result.stdout.partition(b"\0\0")
    for row in _rows(remote, listed + b"\0") if listed else ():
        if not (match := _ROW.fullmatch(row)) or match[3] not in paths:
            raise remote.bad_answer("it lists a file that was not asked for")
        if match[1] != "160000":
            copied[match[3]] = FileVersion(int(match[1], 8), match[2])
    return copied, unreadable, ahead.removeprefix(b"\0")


def check_size(remote: RemoteDirectory, size: int) -> None:
    if size > MAX_FETCH_BYTES:
        raise TooLargeError(
            f"The files that changed in {remote.sandbox.name} take over "
            f"{format_size(MAX_FETCH_BYTES)}. Add the largest to its .gitignore."
        )


def _take_ahead(ahead: bytes, oids: Collection[str], objects: ObjectStore) -> dict[str, int]:
    """Store the complete contents that `_SEND_AHEAD` sent, and return their sizes by id."""
    sizes, end = {}, -1
    with objects.writer() as writer:
        while header := _HEADER.match(ahead, end + 1):
            oid, size = header[1].decode(), int(header[2])
            if (end := header.end() + size) > len(ahead):
                break
            if oid in oids and writer.add(size, [ahead[header.end() : end]]) == oid:
                sizes[oid] = size
    return sizes


def fetch(
    remote: RemoteDirectory,
    enter: str,
    oids: Collection[str],
    objects: ObjectStore,
    progress: Progress,
) -> dict[str, int]:
    """Fetch contents from where the script `enter` leads, check their hashes, and return sizes."""
    # They come through a file, because the server keeps only so much of a command's output.
    asked = "".join(f"{oid}\n" for oid in oids).encode()
    said = remote.run(enter + _BUNDLE, stdin=asked).stdout.strip()
    if not (said.isdigit() and len(said) < 19):
        raise remote.bad_answer("its size is not a number")
    total, done, sizes = int(said), 0, {}
    check_size(remote, total)

    def content(size: int) -> Iterator[bytes]:
        nonlocal done
        while size and (chunk := stream.read(min(size, CHUNK_BYTES))):
            size -= len(chunk)
            progress("fetch", done := done + len(chunk), total)
            yield chunk

    source = _ChunkReader(remote.sandbox.files.read_chunks(f"{remote.own}/scratch/bundle"))
    with closing(io.BufferedReader(source)) as stream, objects.writer() as writer:
        for oid in oids:
            header = _HEADER.fullmatch(stream.readline(100))
            if not header or done + (size := int(header[2])) > total:
                raise remote.bad_answer("a file is missing or larger than announced")
            try:
                intact = writer.add(size, content(size)) == oid and stream.read(1) == b"\n"
            except WrongSizeError:
                intact = False
            if not intact:
                raise remote.bad_answer("a file does not match its hash")
            sizes[oid] = size
    progress("fetch", total, total)
    if total > CHUNK_BYTES:  # Otherwise it is not worth a call: the next scan removes it.
        remote.run('rm -rf "$own/scratch"')
    return sizes


class _ChunkReader(io.RawIOBase):
    """This makes a readable file of an iterator of chunks."""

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
