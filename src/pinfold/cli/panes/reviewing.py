"""`pane diff`, `apply`, `undo`, `sync` and `compare`."""

from datetime import timedelta
from typing import Annotated, Any

import typer

from pinfold.cli.changes import options as transfer
from pinfold.cli.changes import review
from pinfold.cli.connect import connect
from pinfold.cli.display import complain, print_json, print_table, printable, progress, span
from pinfold.cli.options import AsJson, Yes, duration
from pinfold.cli.panes.managing import found
from pinfold.cli.panes.options import Name
from pinfold.cli.panes.preparing import quoted_tail
from pinfold.model.errors import NotFoundError
from pinfold.model.units import parse_duration
from pinfold.panes import comparison
from pinfold.panes.pane import list_panes
from pinfold.panes.project import load_project
from pinfold.panes.state import State
from pinfold.workspace.transfer import repository_root


def diff(
    name: Name,
    paths: transfer.Paths = None,
    stat: transfer.Stat = False,
    color: transfer.Color = None,
    as_json: AsJson = False,
) -> None:
    """Show the changes of a pane that you have not applied."""
    pane = found(name)
    review.show_diff(pane.link(), pane.awake(), paths, stat=stat, color=color, as_json=as_json)


def apply(
    name: Name,
    paths: transfer.Paths = None,
    yes: Yes = False,
    branch: transfer.Branch = None,
    markers: transfer.Markers = False,
    overwrite: transfer.Overwrite = None,
    dry_run: transfer.DryRun = False,
    as_json: AsJson = False,
) -> int:
    """Merge a pane's changes into your files, all or nothing. The agent can keep working."""
    pane = found(name)
    outcome = review.apply(
        pane.link(),
        pane.awake(),
        paths,
        yes=yes,
        branch=branch,
        markers=markers,
        overwrite=overwrite,
        dry_run=dry_run,
    )
    code = review.report(outcome, dry_run=dry_run, as_json=as_json)
    if code and not as_json:
        complain("To settle that, add --markers, --overwrite PATH or --branch NAME.")
    return code


def undo(name: Name, yes: Yes = False, as_json: AsJson = False) -> int:
    """Take back a pane's latest apply. It asks only if you have edited those files since."""
    return review.report(review.undo(found(name).link(), yes=yes), as_json=as_json)


def sync(
    name: Name,
    markers: transfer.Markers = False,
    dry_run: transfer.DryRun = False,
    as_json: AsJson = False,
) -> int:
    """Send your later edits into a pane, merged with the agent's."""
    pane = found(name)
    link = pane.link()
    excludes = load_project(link.root).exclude
    outcome = review.sync(link, pane.awake(), excludes=excludes, markers=markers, dry_run=dry_run)
    return review.report(outcome, dry_run=dry_run, as_json=as_json)


def compare(
    names: Annotated[
        list[str] | None,
        typer.Argument(metavar="[NAME]...", help="By default, the panes of this repository."),
    ] = None,
    test: Annotated[
        str | None,
        typer.Option("--test", metavar="COMMAND", help="A shell line to run in each sandbox."),
    ] = None,
    timeout: Annotated[
        str, typer.Option("--timeout", metavar="DURATION", parser=duration, help="For the test.")
    ] = "10m",
    as_json: AsJson = False,
) -> int:
    """Show what each pane changed, and whether a test passes there."""
    panes = [found(name) for name in dict.fromkeys(names or ())]
    if not panes:
        root = repository_root(".")
        panes = [pane for pane in list_panes(State(), connect()) if pane.root == root]
        if not panes:
            raise NotFoundError(f"No pane was started in {root}. Name some from `pinfold pane ls`.")
    with progress() as say:
        say(f"{'Testing' if test else 'Reading'} {', '.join(pane.name for pane in panes)}")
        limit = timedelta(milliseconds=parse_duration(timeout))
        entrants = comparison.compare(panes, test, limit)
    if as_json:
        print_json([_document(entrant) for entrant in entrants])
    else:
        _print(entrants, tested=bool(test))
    return int(any(entrant.error for entrant in entrants))


def _print(entrants: list[comparison.Entrant], *, tested: bool) -> None:
    headings = ["NAME", "AGENT", "STATUS", "FILES", "LINES", *(["TEST", "TIME"] if tested else [])]
    print_table(headings, map(_row, entrants))
    for entrant in entrants:
        name, test = entrant.pane.name, entrant.test
        if entrant.error:
            complain(f"{name}: {entrant.error}")
        elif test and test.exit_code and (test.tail.strip() or test.reason):
            print(f"\n{name}: {printable(test.reason or 'the test ended with')}")
            print(quoted_tail(test.tail))


def _row(entrant: comparison.Entrant) -> list[str]:
    row, changes = [entrant.pane.name, entrant.pane.agent, entrant.status or ""], entrant.changes
    if changes is not None:
        refused = f" and {len(changes.refused):,} refused" if changes.refused else ""
        row += [
            f"{len(changes.files):,}{refused}",
            f"+{changes.insertions:,} -{changes.deletions:,}",
        ]
    if test := entrant.test:
        verdict = f"failed ({test.exit_code})" if test.exit_code else "passed"
        row += [verdict, span(timedelta(seconds=test.seconds))]
    return row


def _document(entrant: comparison.Entrant) -> dict[str, Any]:
    changes, test = entrant.changes, entrant.test
    return {
        "name": entrant.pane.name,
        "agent": entrant.pane.agent,
        "status": entrant.status,
        "changes": None if changes is None else review.changes_document(changes),
        "test": test and {"exitCode": test.exit_code, "seconds": test.seconds, "output": test.tail},
        "error": entrant.error,
    }
