"""These commands show, apply and compare the changes of panes."""

from datetime import timedelta
from typing import Annotated, Any

from pinfold.cli.changes import review
from pinfold.cli.changes.options import ApplyFlags, DiffFlags, DryRun, Markers, Paths
from pinfold.cli.commands.panes.managing import PaneName, get_pane
from pinfold.cli.connect import connect
from pinfold.cli.options.common import AsJson, Yes
from pinfold.cli.options.declare import argument, option
from pinfold.cli.output.display import notify, print_json, print_table, printable, progress, span
from pinfold.cli.output.failed_output import quoted_tail
from pinfold.model.errors import NotFoundError
from pinfold.model.units import parse_duration
from pinfold.panes import comparison
from pinfold.panes.pane import list_panes
from pinfold.workspace.projects.file import load_project
from pinfold.workspace.projects.store import LocalStore
from pinfold.workspace.transfer import repository_root


def diff(name: PaneName, flags: DiffFlags) -> None:
    """Show the changes of a pane that you have not applied."""
    pane = get_pane(name)
    review.show_diff(pane.link(), pane.awake(), flags)


def apply(
    name: PaneName,
    paths: Paths = None,
    yes: Yes = False,
    *,
    flags: ApplyFlags,
    as_json: AsJson = False,
) -> int:
    """Preview a pane's changes, ask, and merge them into your files, all or nothing.

    The agent can keep working. The exit code is 1 for a conflict, and 3 if a change was left out.
    """
    pane = get_pane(name)
    outcome = review.apply(pane.link(), pane.awake(), paths, flags, yes=yes)
    code = review.report_apply(outcome, dry_run=flags.dry_run, as_json=as_json)
    if code == review.CONFLICT and not as_json:
        notify("To settle that, add --markers, --overwrite PATH or --branch NAME.")
    return code


def undo(name: PaneName, yes: Yes = False, as_json: AsJson = False) -> int:
    """Take back a pane's latest apply. It asks only if you have edited those files since."""
    return review.report(review.undo(get_pane(name).link(), yes=yes), as_json=as_json)


def sync(
    name: PaneName, markers: Markers = False, dry_run: DryRun = False, as_json: AsJson = False
) -> int:
    """Send your later edits into a pane, merged with the agent's."""
    pane = get_pane(name)
    link = pane.link()
    excludes = load_project(link.root).exclude
    outcome = review.sync(link, pane.awake(), excludes=excludes, markers=markers, dry_run=dry_run)
    return review.report(outcome, dry_run=dry_run, as_json=as_json)


def compare(
    names: Annotated[
        list[str] | None, argument("NAME", "The panes. By default, those of this repository.")
    ] = None,
    test: Annotated[
        str | None, option("--test COMMAND", "Run this shell line in each pane, in parallel.")
    ] = None,
    timeout: Annotated[str, option("--timeout DURATION", "Kill a test after this long.")] = "10m",
    as_json: AsJson = False,
) -> int:
    """Show what each pane changed, and whether a test passes there."""
    panes = [get_pane(name) for name in dict.fromkeys(names or ())]
    if not panes:
        root = repository_root(".")
        panes = [pane for pane in list_panes(LocalStore(), connect()) if pane.root == root]
        if not panes:
            raise NotFoundError(f"No pane was started in {root}. Name some from `pinfold pane ls`.")
    with progress() as show:
        show(f"{'Testing' if test else 'Reading'} {', '.join(pane.name for pane in panes)}")
        limit = timedelta(milliseconds=parse_duration(timeout))
        results = comparison.compare(panes, test, limit)
    if as_json:
        print_json([_document(result) for result in results])
    else:
        _print(results, tested=bool(test))
    return int(any(result.error for result in results))


def _print(results: list[comparison.PaneResult], *, tested: bool) -> None:
    headings = ["NAME", "AGENT", "STATUS", "FILES", "LINES", *(["TEST", "TIME"] if tested else [])]
    print_table(headings, map(_row, results))
    for result in results:
        name, test = result.pane.name, result.test
        if result.error:
            notify(f"{name}: {result.error}")
        elif test and test.exit_code and (test.tail.strip() or test.reason):
            print(f"\n{name}: {printable(test.reason or 'the test ended with')}")
            print(quoted_tail(test.tail))


def _row(result: comparison.PaneResult) -> list[str]:
    row, changes = [result.pane.name, result.pane.agent, result.status or ""], result.changes
    if changes is not None:
        refused = f" and {len(changes.refused):,} refused" if changes.refused else ""
        row += [
            f"{len(changes.files):,}{refused}",
            f"+{changes.insertions:,} -{changes.deletions:,}",
        ]
    if test := result.test:
        verdict = f"failed ({test.exit_code})" if test.exit_code else "passed"
        row += [verdict, span(timedelta(seconds=test.seconds))]
    return row


def _document(result: comparison.PaneResult) -> dict[str, Any]:
    changes, test = result.changes, result.test
    return {
        "name": result.pane.name,
        "agent": result.pane.agent,
        "status": result.status,
        "changes": None if changes is None else review.changes_document(changes),
        "test": test and {"exitCode": test.exit_code, "seconds": test.seconds, "output": test.tail},
        "error": result.error,
    }
