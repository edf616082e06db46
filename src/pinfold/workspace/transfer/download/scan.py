"""Asking the sandbox which files differ from given versions, and fetching them."""

import hashlib
import re
from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass

from pinfold.model.errors import TooLargeError
from pinfold.workspace.transfer.download.fetch import (
    IN_SCRATCH,
    SEND_AHEAD,
    check_size,
    fetch,
    take_ahead,
)
from pinfold.workspace.transfer.git.objects import Objects
from pinfold.workspace.transfer.records import FILE, SYMLINK, Entry, Note, Progress, Versions
from pinfold.workspace.transfer.remote import Remote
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

_ATTEMPTS = 100
_STALE, _GIT_DIED = 75, 128
_ROW = re.compile(r"(100644|100755|120000|160000) ([0-9a-f]{40}) 0\t(.+)", re.DOTALL)
_UNREADABLE = re.compile(r"fatal: Unable to process path (.+)\n$")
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
# Once copied, a content stays the same however the agent goes on.
_COPY = f"""{IN_SCRATCH}
rm -rf "$own/scratch"
mkdir "$own/scratch"
git update-index --add --remove --replace -z --stdin
git ls-files --stage -z
printf '\\0\\0'
{SEND_AHEAD}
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
    _check_directories(remote, versions)
    if wanted := present - refused.keys():
        copied, unreadable, ahead = _copy(remote, wanted)
        refused |= dict.fromkeys(unreadable, "it cannot be read in the sandbox")
        oids = {entry.oid for entry in copied.values()}
        sizes = objects.sizes(oids)
        sizes |= take_ahead(ahead, oids - sizes.keys(), objects)
        if missing := oids - sizes.keys():
            sizes |= fetch(remote, missing, objects, progress)
        # A content is fetched once, but compared and written for each path that has it.
        check_size(remote, sum(sizes[entry.oid] for entry in copied.values()))
        links = {path: entry.oid for path, entry in copied.items() if entry.mode == SYMLINK}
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


def _check_directories(remote: Remote, paths: Collection[str]) -> None:
    directories: set[str] = set()
    for path in paths:
        while (path := path.rpartition("/")[0]) and path not in directories:
            directories.add(path)
        if len(directories) > MAX_DIRECTORIES:
            raise _too_many(remote, f"{MAX_DIRECTORIES:,} directories")


def _rows(remote: Remote, answer: bytes) -> list[str]:
    if answer.count(0) > MAX_CHANGES:
        raise _too_many(remote, f"{MAX_CHANGES:,} files")
    return split_records(answer)


def _too_many(remote: Remote, limit: str) -> TooLargeError:
    return TooLargeError(
        f"Over {limit} changed in {remote.sandbox.name}. "
        "Add those that were generated to its .gitignore."
    )


def _list(remote: Remote, marker: Marker) -> tuple[set[str], set[str]]:
    """The paths that differ and exist, and those that are gone."""
    wedges: dict[str, Entry] = {}
    for _ in range(MAX_NESTING):
        rows = _rows(remote, _status(remote, marker, {**marker.moved, **wedges}))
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
    result = remote.run(_STATUS_IF_CURRENT, name, accept=[_STALE])
    if result.exit_code:
        result = remote.run(_SET_VERSIONS, name, stdin=info, accept=[_STALE])
    if result.exit_code:
        remote.run(_REBUILD, stdin=marker.manifest.read_bytes())
        result = remote.run(_SET_VERSIONS, name, stdin=info)
    return result.stdout


def _copy(remote: Remote, paths: set[str]) -> tuple[dict[str, Entry], set[str], bytes]:
    """The files' versions, the paths that cannot be read, and the first of the contents."""
    failures = Counter[str | None]()
    while True:
        # Git gives up at the first such file, but also at one that changes while it reads.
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
            raise remote.nonsense("it lists a file that was not asked for")
        if match[1] != "160000":
            copied[match[3]] = Entry(int(match[1], 8), match[2])
    return copied, unreadable, ahead.removeprefix(b"\0")
