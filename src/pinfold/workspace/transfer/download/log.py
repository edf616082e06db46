"""Asks the sandbox for its commits, and keeps of each only text that has been checked.

No commit, tree, pack or setting of its repository reaches git on this machine. Neither does an
author or a signature, which a sandbox could make up.
"""

import re
import time
from collections.abc import Mapping
from typing import NamedTuple

from pinfold.model.errors import TooLargeError
from pinfold.model.units import MIB, format_size
from pinfold.workspace.transfer.download.scan import MAX_CHANGES
from pinfold.workspace.transfer.git.remote import BASELINE, IDENTITY, RemoteDirectory
from pinfold.workspace.transfer.records import FileVersion, Versions
from pinfold.workspace.transfer.safety.paths import split_records

MAX_COMMITS = 1000
MAX_PARENTS = 64
MAX_MESSAGE_BYTES = MIB

ENTER_REPOSITORY = """
enter
export GIT_DIR="$work/.git" GIT_ALTERNATE_OBJECT_DIRECTORIES="$own/objects" GIT_NO_REPLACE_OBJECTS=1
"""
_LIST = f"""
enter
[ -e .git ] || exit 0
cp "$own/uploaded" "$own/copy"
tree=$(GIT_INDEX_FILE="$own/copy" git write-tree --missing-ok)
upload=$(git commit-tree -m Upload "$tree")
{ENTER_REPOSITORY}
git rev-parse --git-dir >/dev/null
head=$(git rev-parse --quiet --verify HEAD) || exit 0
echo "$head $upload $tree"
git rev-list --topo-order --max-count="$1" --encoding=UTF-8 --date=raw --ignore-missing \
    --format=%T%x00%P%x00%ae%x00%ad%x00%cd%x00%B%x00 "$head" --not --remotes $2 --
"""
_COMPARE = f"""{ENTER_REPOSITORY}
git diff-tree --stdin --always -r -z --raw --no-renames --no-abbrev --ignore-submodules=none
"""
_ID = "[0-9a-f]{40}"
_HEADING = re.compile(rf"({_ID}) ({_ID}) ({_ID})\n".encode())
_ENTRY = re.compile(
    rf"commit (?P<id>{_ID})\n(?P<tree>{_ID})\0(?P<parents>(?:{_ID} ?){{0,{MAX_PARENTS}}})\0"
    r"(?P<email>[^\0]*)\0(?P<authored>[^\0]*)\0(?P<committed>[^\0]*)\0(?P<text>[^\0]*)\0\n".encode()
)
_ROW = re.compile(rf":[0-7]{{6}} (000000|100644|100755|120000|160000) {_ID} ({_ID}) [AMDT]")
_DATE = re.compile(rb"([1-9][0-9]{0,9}) [+-](?:(?:0[0-9]|1[0-3])[0-5][0-9]|1400)")
_CLOCK_SKEW_SECONDS = 24 * 3600
# Git prints a message as it is. These would command a terminal, or reorder the text that it shows.
_CONTROLS = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069]")


class Entry(NamedTuple):
    """An entry is one commit, with the fields of `Commit` that need no file."""

    parents: tuple[str | None, ...]
    message: str
    authored: str | None
    committed: str | None
    is_baseline: bool
    """Whether it is the commit that the upload made, or a copy of it that a rebase has made."""


class Log(NamedTuple):
    """A log has the commits that lead to the sandbox's HEAD. None stands for the upload's files."""

    head: str | None
    entries: dict[str, Entry]
    """The commits by id, each after its parents."""
    upload: str
    """A commit in the sandbox that has the upload's files, with which others can be compared."""


def read_log(remote: RemoteDirectory, sent: str | None) -> Log | None:
    """List the commits that came neither with `sent` nor from a remote. No HEAD gives None."""
    answer = remote.run(_LIST, str(MAX_COMMITS + 2), sent or "").stdout
    if not answer:
        return None
    if not (heading := _HEADING.match(answer)):
        raise remote.bad_answer("its HEAD is not a SHA-1 commit")
    rows, end = list[re.Match[bytes]](), heading.end()
    while end < len(answer) and len(rows) < MAX_COMMITS + 2:
        if not (row := _ENTRY.match(answer, end)):
            raise remote.bad_answer(f"a commit is malformed, or has over {MAX_PARENTS} parents")
        rows.append(row)
        end = row.end()
    entries: dict[str, Entry] = {}
    named, baselines = set[str](), set[str]()
    for row in reversed(rows):
        name, parents = row["id"].decode(), re.findall(_ID, row["parents"].decode())
        named.update(parents)
        if name in named:
            raise remote.bad_answer("its commits are repeated, or lead in a circle")
        named.add(name)
        is_baseline = (row["email"], row["text"]) == (IDENTITY.encode(), f"{BASELINE}\n".encode())
        if is_baseline and row["tree"] == heading[3] and {*parents} <= {sent}:
            baselines.add(name)
            continue
        entries[name] = Entry(
            tuple(None if each in baselines else each for each in parents) or (None,),
            _message(remote, name, row["text"]),
            _date(row["authored"]),
            _date(row["committed"]),
            is_baseline,
        )
    if len(entries) > MAX_COMMITS:
        raise TooLargeError(f"{remote.sandbox.name} has over {MAX_COMMITS:,} new commits.")
    head = heading[1].decode()
    return Log(None if head in baselines else head, entries, heading[2].decode())


def read_differences(remote: RemoteDirectory, pairs: Mapping[str, str]) -> dict[str, Versions]:
    """Return, for each commit, the versions by which it differs from the one it is paired with."""
    asked = "".join(f"{commit} {other}\n" for commit, other in pairs.items())
    answer = remote.run(_COMPARE, stdin=asked.encode()).stdout
    if answer.count(0) > len(pairs) + 2 * MAX_CHANGES:
        raise TooLargeError(
            f"The commits of {remote.sandbox.name} change over {MAX_CHANGES:,} files in all."
        )
    found: dict[str, Versions] = {}
    versions: dict[str, FileVersion | None] = {}
    fields = iter(split_records(answer))
    for field in fields:
        if field in pairs:
            versions = found[field] = {}
        elif found and (row := _ROW.fullmatch(field)):
            mode = int(row[1], 8)
            versions[next(fields, "")] = FileVersion(mode, row[2]) if mode else None
        else:
            raise remote.bad_answer("it lists a commit or a file that was not asked for")
    if found.keys() != pairs.keys():
        raise remote.bad_answer("a commit is missing")
    return found


def _message(remote: RemoteDirectory, name: str, raw: bytes) -> str:
    if len(raw) > MAX_MESSAGE_BYTES:
        raise TooLargeError(
            f"The commit {name[:12]} of {remote.sandbox.name} has a message of over "
            f"{format_size(MAX_MESSAGE_BYTES)}."
        )
    text = raw.decode("utf-8-sig", "backslashreplace").replace("\r\n", "\n")
    return _CONTROLS.sub(lambda control: ascii(control[0])[1:-1], text)


def _date(raw: bytes) -> str | None:
    """Return a date as git writes it, or None if it is malformed or lies in the future."""
    found = _DATE.fullmatch(raw)
    return raw.decode() if found and int(found[1]) < time.time() + _CLOCK_SKEW_SECONDS else None
