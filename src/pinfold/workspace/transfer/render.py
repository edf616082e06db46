"""Renders plans, changes and outcomes as text that is safe to print on a terminal."""

import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Iterator

from pinfold.model.units import format_size
from pinfold.workspace.transfer.records import (
    EXECUTABLE,
    FILE,
    IGNORED,
    SYMLINK,
    Change,
    Changes,
    Note,
    Outcome,
    Plan,
    Series,
)
from pinfold.workspace.transfer.safety.paths import decode

_MODES = {FILE: "file", EXECUTABLE: "executable", SYMLINK: "symlink"}
_SUBJECT_WIDTH = 100
_COLORS = {"+": "32", "-": "31", "@": "36"}
_ESCAPES = {"\n": "\\n", "\r": "\\r", "\t": "\\t"}
# Fillers and variation selectors count as printable, but show nothing. Emoji need FE0E and FE0F.
_INVISIBLE = re.compile(
    "[\u034f\u115f\u1160\u17b4\u17b5\u180b-\u180f\u3164\ufe00-\ufe0d\uffa0\U000e0100-\U000e01ef]"
)
_RESULTS = {
    "already-applied": "Already applied: nothing to change.",
    "no-changes": "No changes.",
    "conflict": "Conflict: nothing was changed.",
}


def printable(text: str) -> str:
    """Put `text` on one line, escaping control, bidi and invisible characters and stray bytes."""
    plain = text.isprintable() and (text.isascii() or not _INVISIBLE.search(text))
    return text if plain else "".join(map(_escaped, text))


def _escaped(character: str) -> str:
    code = ord(character)
    shows = character.isprintable() or unicodedata.category(character) == "Zs"
    if shows and not _INVISIBLE.match(character):
        return character
    if code < 0x80 or 0xDC80 <= code <= 0xDCFF:
        return _ESCAPES.get(character, f"\\x{code & 0xFF:02x}")
    return f"\\u{code:04x}" if code <= 0xFFFF else f"\\U{code:08x}"


def render_plan(plan: Plan, *, limit: int | None = 20) -> str:
    """List what is sent and all that is held back. Past `limit` files, count by directory."""
    root = printable(str(plan.root))
    lines = [f"Upload {_files(len(plan.files))} ({format_size(plan.size)}) from {root}"]
    if limit is None or len(plan.files) <= limit:
        lines += [f"  {printable(path)}" for path in plan.files]
    else:
        counts = Counter("".join(path.partition("/")[:2]) for path in plan.files)
        tops = sorted(counts, key=lambda top: (not top.endswith("/"), top))
        for top in tops[:limit]:
            lines.append(f"  {printable(top)}" + f"  {_files(counts[top])}" * top.endswith("/"))
        if rest := sum(counts[top] for top in tops[limit:]):
            lines.append(f"  and {rest:,} more")
    ignored = [note for note in plan.included if note.reason == IGNORED]
    unsearched = [note for note in plan.included if note.reason != IGNORED]
    lines += _notes("Included, and sent whatever they hold", unsearched)
    lines += _notes("Included", ignored[:limit])
    if limit is not None and len(ignored) > limit:
        lines.append(f"  and {len(ignored) - limit:,} more")
    lines += _notes("Held back, besides what git ignores", plan.held_back)
    return "\n".join(lines)


def render_summary(changes: Changes) -> str:
    """List each change with its flags, then the totals, then what was refused."""
    lines = []
    for change in changes.files:
        lines.append(f"  {_headline(change)}")
        lines += [f"             ! {flag}" for flag in change.flags]
    totals = f"{_files(len(changes.files))} changed, +{changes.insertions:,} -{changes.deletions:,}"
    lines.append(totals if changes.files else _RESULTS["no-changes"])
    return "\n".join([*lines, *_notes("Refused", changes.refused)])


def render_series(series: Series, changes: Changes) -> str:
    """List the commits. Under each is what a summary of `changes` does not show of it."""
    shown = {change.path: change for change in changes.files}

    def entry(title: str, own: Changes) -> Iterator[str]:
        yield f"  {title}  ({_files(len(own.files))}, +{own.insertions:,} -{own.deletions:,})"
        for change in own.files:
            if change.path not in shown or {*change.flags} - {*shown[change.path].flags}:
                yield f"      {_headline(change)}"
                yield from (f"                 ! {flag}" for flag in change.flags)
        yield from (f"      refused  {printable(f'{path}: {why}')}" for path, why in own.refused)

    lines = ["Commits, oldest first:"]
    for commit in series.commits:
        subject = printable(commit.message.strip().partition("\n")[0][:_SUBJECT_WIDTH])
        lines += entry(f"{commit.id[:12]} {subject}", commit.changes)
    if series.uncommitted:
        lines += entry("What is not committed yet", series.uncommitted)
    lines += [
        f"  They build on the commit {name[:12]} of your repository." for name in series.joined
    ]
    return "\n".join(lines)


def render_outcome(outcome: Outcome) -> str:
    marked = {note.path for note in outcome.conflicts}
    merged = [Note(path, "both sides' edits kept") for path in outcome.merged if path not in marked]
    conflicts = "Conflicts" if outcome.result == "conflict" else "Resolve the markers in"
    lines = [_RESULTS.get(outcome.result, f"Changed {_files(len(outcome.paths))}.")]
    lines += _notes("Merged", merged) + _notes(conflicts, outcome.conflicts)
    return "\n".join(lines + _notes("Left out", outcome.skipped))


def render_patch(change: Change, hunks: Iterable[bytes], *, color: bool) -> Iterator[str]:
    def painted(line: str, code: str | None) -> str:
        return f"\x1b[{code}m{line}\x1b[m" if color and code else line

    yield painted(_headline(change), "1")
    yield from (painted(f"! {flag}", "33") for flag in change.flags)
    for raw in hunks:
        line = "\t".join(map(printable, decode(raw).removesuffix("\n").split("\t")))
        yield painted(line, _COLORS.get(line[:1]))
    yield ""


def _headline(change: Change) -> str:
    name = printable(change.path)
    if change.kind == "renamed":
        name = f"{printable(change.old_path)} -> {name}"
    details = ["binary" if change.binary else f"+{change.insertions:,} -{change.deletions:,}"]
    versions = filter(None, (change.old, change.new))
    modes = list(dict.fromkeys(_MODES[version.mode] for version in versions))
    if modes != ["file"]:
        details.append(" -> ".join(modes))
    return f"{change.kind:<8} {name}  ({', '.join(details)})"


def _notes(title: str, notes: Iterable[Note]) -> list[str]:
    lines = [f"  {printable(path)}: {printable(reason)}" for path, reason in notes]
    return [f"{title}:", *lines] if lines else []


def _files(count: int) -> str:
    return f"{count:,} file{'s' * (count != 1)}"
