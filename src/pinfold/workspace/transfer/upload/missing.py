"""Leaves a note in the sandbox of the files that were held back, for whoever works there."""

import posixpath
from collections.abc import Sequence

from pinfold.workspace.missing_files import HEADING, MAX_BYTES, NOTE
from pinfold.workspace.transfer.git.remote import RemoteDirectory
from pinfold.workspace.transfer.records import Note
from pinfold.workspace.transfer.render import printable
from pinfold.workspace.transfer.safety.rules import gitignore_matcher

_ROOM_FOR_ADVICE = 5000
# The agent may have removed its repository, which must not fail a sync.
_REPLACE = """
enter
rm -f "$1" 2>/dev/null || exit 0
[ -z "$2" ] || printf '%s' "$2" 2>/dev/null >"$1" || :
"""


def tell_missing(
    remote: RemoteDirectory, held_back: Sequence[Note], excludes: Sequence[str]
) -> None:
    """Write the note, or remove it if nothing is held back. Excluded files are not named in it."""
    is_excluded = gitignore_matcher(excludes, kind="exclude")
    rows = [f"`{path}`: {reason}" for path, reason in held_back if not is_excluded(path)]
    if len(rows) < len(held_back):
        patterns = ", ".join(f"`{pattern}`" for pattern in dict.fromkeys(excludes))
        rows.insert(0, f"What matches {patterns}: the developer excluded it")
    remote.run(_REPLACE, NOTE, _text(remote.directory, rows) if rows else "")


def _text(directory: str, rows: Sequence[str]) -> str:
    lines, room = [], MAX_BYTES - _ROOM_FOR_ADVICE
    for row in rows:
        line = f"- {printable(row)}\n"
        if len(line.encode()) <= room:
            room -= len(line.encode())
            lines.append(line)
    if left := len(rows) - len(lines):
        lines.append(f"- And {left:,} more.\n")
    return (
        f"{HEADING}\n"
        "The developer's repository has these files, but they were held back from your copy, so "
        "here they are missing or out of date. `git status` does not show that. Tests that need "
        "them may fail or not be found. Do not write your own in their place: that would not be "
        "applied. If you need one, say so, and the developer can send it with `--include`. Files "
        "that git ignores were not sent either. The latest list is in "
        f"`{posixpath.join(directory, NOTE)}`.\n\n{''.join(lines)}"
    )
