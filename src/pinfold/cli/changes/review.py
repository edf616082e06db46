"""Shows diffs, and the previews, questions and results of an apply, an undo and a sync."""

import os
import sys
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, TextIO

from pinfold.cli.changes.options import ApplyFlags, DiffFlags
from pinfold.cli.changes.upload import transfer_progress
from pinfold.cli.output.display import counted, print_json, print_stderr, printable
from pinfold.cli.output.outcome import UsageError
from pinfold.cli.output.questions import require_yes
from pinfold.model.errors import PinfoldError
from pinfold.sdk.sandbox.sync_sandbox import Sandbox
from pinfold.workspace.transfer import (
    Changes,
    DirectoryLink,
    Note,
    Outcome,
    Series,
    render_outcome,
    render_series,
    render_summary,
)
from pinfold.workspace.transfer.download.changes import choose

_UNCHANGED = "Nothing was changed."
CONFLICT, LEFT_OUT = 1, 3


def show_diff(link: DirectoryLink, sandbox: Sandbox, flags: DiffFlags) -> None:
    changes = _fetch(link, sandbox, flags.paths)
    if flags.as_json:
        print_json(changes_document(changes))
        return
    if not flags.stat:
        _print_diff(link, changes, sys.stdout, flags.color)
    print(render_summary(changes))


def apply(
    link: DirectoryLink,
    sandbox: Sandbox,
    paths: Sequence[str] | None,
    flags: ApplyFlags,
    *,
    yes: bool,
) -> Outcome:
    """Preview the changes, ask, and apply exactly those, whatever the sandbox does meanwhile."""
    branch, squash, markers, overwrite, dry_run = flags
    if branch is not None:
        if markers or overwrite or dry_run:
            raise UsageError("--branch cannot conflict: drop --markers, --overwrite, --dry-run.")
        return _apply_to_branch(link, sandbox, paths, branch, squash=squash, yes=yes)
    if squash:
        raise UsageError("--squash needs --branch NAME.")
    changes = _fetch(link, sandbox, paths)
    winners = [_as_changed(link, changes, path) for path in overwrite or ()]
    if unknown := set(winners) - {change.path for change in changes.files}:
        raise UsageError(f"--overwrite takes a changed file's exact path, not {min(unknown)!r}.")
    _preview(changes)
    preview = link.apply(changes, markers=markers, overwrite=winners, dry_run=True)
    if dry_run or preview.result == "conflict":
        return preview
    if preview.result == "applied" and not yes:
        if remarks := render_outcome(preview).partition("\n")[2]:
            print_stderr(remarks)
        question = f"Change {counted(len(preview.paths), 'file')} in {link.root}?"
        diff = {"diff": lambda: _print_diff(link, changes, sys.stderr, None)}
        require_yes(question, otherwise=_UNCHANGED, extras=diff)
    return link.apply(changes, markers=markers, overwrite=winners)


def _apply_to_branch(
    link: DirectoryLink,
    sandbox: Sandbox,
    paths: Sequence[str] | None,
    branch: str,
    *,
    squash: bool,
    yes: bool,
) -> Outcome:
    link.check_branch(branch)
    changes = _fetch(link, sandbox, paths)
    series = None if squash else _fetch_series(link, sandbox, changes, paths)
    _preview(changes)
    if series:
        print_stderr(render_series(series, changes))
    if (series or changes.files) and not yes:
        diff = {"diff": lambda: _print_commits(link, changes, series)}
        require_yes(f"Commit this on the new branch {branch}?", otherwise=_UNCHANGED, extras=diff)
    message = f"Apply the {'uncommitted ' * bool(series)}changes from {sandbox.name}"
    return link.apply_to_branch(changes, branch, series=series, message=message)


def _fetch_series(
    link: DirectoryLink, sandbox: Sandbox, changes: Changes, paths: Sequence[str] | None
) -> Series | None:
    chosen = [_as_changed(link, changes, path) for path in paths or ()]
    try:
        with transfer_progress() as progress:
            return link.series(sandbox, changes, paths=chosen, progress=progress)
    except PinfoldError as error:
        message = f"{error.message} To take the files as one commit, add --squash."
        raise PinfoldError(message, code=error.code) from error


def _preview(changes: Changes) -> None:
    if changes.files:
        print_stderr(render_summary(replace(changes, refused=())))


def _print_commits(link: DirectoryLink, changes: Changes, series: Series | None) -> None:
    """Print each commit with its whole message and its diff, and then what is not committed."""
    for commit in series.commits if series else ():
        lines = (f"    {printable(line)}" for line in commit.message.splitlines())
        print_stderr("\n".join([f"commit {commit.id[:12]}", *lines, ""]))
        _print_diff(link, commit.changes, sys.stderr, None)
    if rest := series.uncommitted if series else changes:
        if series:
            print_stderr("not committed yet\n")
        _print_diff(link, rest, sys.stderr, None)


def undo(link: DirectoryLink, *, yes: bool) -> Outcome:
    """Undo the latest apply. Ask first only if undoing would overwrite edits made since."""
    outcome = link.undo()
    if outcome.result != "conflict":
        return outcome
    if (forced := link.undo(force=True, dry_run=True)).result == "conflict":
        return forced
    for path, why in outcome.conflicts:
        print_stderr(printable(f"  {path}: {why}"))
    if not yes:
        require_yes("Undo anyway, and lose those edits?", otherwise=_UNCHANGED)
    return link.undo(force=True)


def sync(
    link: DirectoryLink, sandbox: Sandbox, *, excludes: Sequence[str], markers: bool, dry_run: bool
) -> Outcome:
    with transfer_progress() as progress:
        outcome = link.sync(
            sandbox, excludes=excludes, markers=markers, dry_run=dry_run, progress=progress
        )
    for path in outcome.paths:
        print_stderr(printable(f"  {path}"))
    return outcome


def report(outcome: Outcome, *, dry_run: bool = False, as_json: bool = False) -> int:
    """Print the outcome of an apply, undo or sync, and return the exit code: 1 for a conflict."""
    if as_json:
        notes = {"conflicts": _notes(outcome.conflicts), "skipped": _notes(outcome.skipped)}
        fields = vars(outcome) | notes
        fields["commitCount"] = fields.pop("commit_count")
        print_json(fields)
    else:
        headline, newline, remarks = render_outcome(outcome).partition("\n")
        files = counted(len(outcome.paths), "file")
        if outcome.commit:
            commits = counted(outcome.commit_count, "commit")
            headline = f"Committed {files} in {commits}. The branch is at {outcome.commit[:12]}."
        elif dry_run and outcome.result == "applied":
            headline = f"Would change {files}."
        print(headline + newline + remarks)
    return CONFLICT if outcome.result == "conflict" else 0


def report_apply(outcome: Outcome, *, dry_run: bool, as_json: bool) -> int:
    """Report as `report` does, but exit with `LEFT_OUT` if some work stayed in the sandbox."""
    code = report(outcome, dry_run=dry_run, as_json=as_json)
    return code or (LEFT_OUT if outcome.skipped else 0)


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


def _notes(notes: Sequence[Note]) -> list[dict[str, str]]:
    return [note._asdict() for note in notes]


def _fetch(link: DirectoryLink, sandbox: Sandbox, paths: Sequence[str] | None) -> Changes:
    with transfer_progress() as progress:
        changes = link.changes(sandbox, progress=progress)
    return choose(changes, [_as_changed(link, changes, path) for path in paths or ()])


def _as_changed(link: DirectoryLink, changes: Changes, path: str) -> str:
    """Resolve a path from the current directory, as git does, or else from the upload's root."""
    here = Path(os.path.normpath(Path.cwd() / path))
    if here.is_relative_to(link.root):
        relative = here.relative_to(link.root).as_posix()
        names = (name for change in changes.files for name in (change.path, change.old_path))
        if path == "." or any(f"{name}/".startswith(f"{relative}/") for name in names):
            return relative
    return path


def _print_diff(link: DirectoryLink, changes: Changes, stream: TextIO, color: bool | None) -> None:
    if color is None:
        color = stream.isatty() and not os.environ.get("NO_COLOR")
    for line in link.diff(changes, color=color):
        print(line, file=stream)
