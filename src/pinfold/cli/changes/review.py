"""Diffs, and the previews, questions and results of apply, undo and sync."""

import os
import sys
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, TextIO

from pinfold.cli.changes.questions import require_yes, tell
from pinfold.cli.changes.upload import steps
from pinfold.cli.display import counted, print_json, printable
from pinfold.cli.outcome import UsageError
from pinfold.sdk.sandbox.sync import Sandbox
from pinfold.workspace.transfer import Changes, Link, Note, Outcome, render_outcome, render_summary
from pinfold.workspace.transfer.download.changes import choose

_UNCHANGED = "Nothing was changed."


def show_diff(
    link: Link,
    sandbox: Sandbox,
    paths: Sequence[str] | None = None,
    *,
    stat: bool = False,
    color: bool | None = None,
    as_json: bool = False,
) -> None:
    changes = _fetch(link, sandbox, paths)
    if as_json:
        print_json(changes_document(changes))
        return
    if not stat:
        _print_diff(link, changes, sys.stdout, color)
    print(render_summary(changes))


def apply(
    link: Link,
    sandbox: Sandbox,
    paths: Sequence[str] | None = None,
    *,
    yes: bool,
    branch: str | None = None,
    message: str | None = None,
    markers: bool = False,
    overwrite: Sequence[str] | None = None,
    dry_run: bool = False,
) -> Outcome:
    """What is previewed is what is applied, whatever the sandbox does meanwhile."""
    if branch is not None and (markers or overwrite or dry_run):
        raise UsageError("--branch cannot conflict: leave out --markers, --overwrite, --dry-run.")
    changes = _fetch(link, sandbox, paths)
    winners = [_as_changed(link, changes, path) for path in overwrite or ()]
    if unknown := set(winners) - {change.path for change in changes.files}:
        raise UsageError(f"--overwrite takes a changed file's exact path, not {min(unknown)!r}.")
    if changes.files:
        tell(render_summary(replace(changes, refused=())))

    def ask(question: str) -> None:
        if not yes:
            diff = {"diff": lambda: _print_diff(link, changes, sys.stderr, None)}
            require_yes(question, otherwise=_UNCHANGED, extras=diff)

    if branch is not None:
        if changes.files:
            ask(f"Commit this on the new branch {branch}?")
        message = message or f"Apply the changes from {sandbox.name}"
        return link.apply_to_branch(changes, branch, message=message)
    preview = link.apply(changes, markers=markers, overwrite=winners, dry_run=True)
    if dry_run or preview.result == "conflict":
        return preview
    if preview.result == "applied":
        if not yes and (remarks := render_outcome(preview).partition("\n")[2]):
            tell(remarks)
        ask(f"Change {counted(len(preview.paths), 'file')} in {link.root}?")
    return link.apply(changes, markers=markers, overwrite=winners)


def undo(link: Link, *, yes: bool) -> Outcome:
    """Asks only if that would lose edits made since the apply."""
    outcome = link.undo()
    if outcome.result != "conflict":
        return outcome
    if (forced := link.undo(force=True, dry_run=True)).result == "conflict":
        return forced
    tell("\n".join(f"  {printable(path)}: {printable(why)}" for path, why in outcome.conflicts))
    if not yes:
        require_yes("Undo anyway, and lose those edits?", otherwise=_UNCHANGED)
    return link.undo(force=True)


def sync(
    link: Link,
    sandbox: Sandbox,
    *,
    excludes: Sequence[str] = (),
    markers: bool = False,
    dry_run: bool = False,
) -> Outcome:
    with steps(quiet=True) as progress:
        outcome = link.sync(
            sandbox, excludes=excludes, markers=markers, dry_run=dry_run, progress=progress
        )
    if outcome.paths:
        tell("\n".join(f"  {printable(path)}" for path in outcome.paths))
    return outcome


def report(outcome: Outcome, *, dry_run: bool = False, as_json: bool = False) -> int:
    """Print how it went, and return the exit code: 1 for a conflict."""
    if as_json:
        print_json(outcome_document(outcome))
    else:
        headline, newline, remarks = render_outcome(outcome).partition("\n")
        files = counted(len(outcome.paths), "file")
        if outcome.commit:
            headline = f"Committed {files} as {outcome.commit[:12]}."
        elif dry_run and outcome.result == "applied":
            headline = f"Would change {files}."
        print(headline + newline + remarks)
    return int(outcome.result == "conflict")


def changes_document(changes: Changes) -> dict[str, Any]:
    files = [
        {
            "path": change.path,
            "oldPath": change.old_path,
            "kind": change.kind,
            "insertions": change.insertions,
            "deletions": change.deletions,
            "binary": change.binary,
            "flags": change.flags,
        }
        for change in changes.files
    ]
    totals = {"insertions": changes.insertions, "deletions": changes.deletions}
    return {"files": files, **totals, "refused": _notes(changes.refused)}


def outcome_document(outcome: Outcome) -> dict[str, Any]:
    notes = {"conflicts": _notes(outcome.conflicts), "skipped": _notes(outcome.skipped)}
    return vars(outcome) | notes


def _notes(notes: Sequence[Note]) -> list[dict[str, str]]:
    return [note._asdict() for note in notes]


def _fetch(link: Link, sandbox: Sandbox, paths: Sequence[str] | None) -> Changes:
    with steps(quiet=True) as progress:
        changes = link.changes(sandbox, progress=progress)
    return choose(changes, [_as_changed(link, changes, path) for path in paths or ()])


def _as_changed(link: Link, changes: Changes, path: str) -> str:
    """From the current directory, as git reads it; or else from the top, as a diff shows it."""
    here = Path(os.path.normpath(Path.cwd() / path))
    if here.is_relative_to(link.root):
        relative = here.relative_to(link.root).as_posix()
        names = (name for change in changes.files for name in (change.path, change.old_path))
        if path == "." or any(f"{name}/".startswith(f"{relative}/") for name in names):
            return relative
    return path


def _print_diff(link: Link, changes: Changes, stream: TextIO, color: bool | None) -> None:
    if color is None:
        color = stream.isatty() and not os.environ.get("NO_COLOR")
    for line in link.diff(changes, color=color):
        print(line, file=stream)
