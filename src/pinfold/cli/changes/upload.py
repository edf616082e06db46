"""Showing what would be uploaded, and getting a yes for it."""

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from pinfold.cli import display
from pinfold.cli.changes.questions import require_yes, tell
from pinfold.model.units import format_size
from pinfold.panes.project import Project
from pinfold.workspace.transfer import Plan, Progress, Transfers, render_plan

_VERBS = {"read": "Reading", "send": "Sending", "unpack": "Unpacking", "fetch": "Fetching"}


def approved_plan(
    transfers: Transfers,
    project: Project,
    *,
    yes: bool,
    excludes: Sequence[str] = (),
    include: Sequence[str] = (),
    history: bool = False,
) -> Plan:
    """Plans the project's upload, by its file's rules and these, and gets a yes for it.

    The plan holds a copy of the files, so the yes is for exactly what will be sent.
    """
    excludes, include = [*project.exclude, *excludes], [*project.include, *include]
    with steps(quiet=True) as progress:
        plan = transfers.plan(project.root, excludes=excludes, include=include, progress=progress)
    try:
        tell(render_plan(plan))
        if include:
            tell(f"Sent by name, unsearched: {display.printable(', '.join(include))}")
        if history:
            tell("The git history goes too. It is not searched for secrets.")
        if not yes:
            listing = {"list": lambda: tell(render_plan(plan, limit=None))}
            require_yes("Upload these?", otherwise="Nothing was uploaded.", extras=listing)
    except BaseException:
        transfers.discard(plan)
        raise
    return plan


@contextmanager
def steps(*, quiet: bool = False) -> Iterator[Progress]:
    """Shows a transfer's progress. If `quiet`, only on a terminal."""
    if quiet and not sys.stderr.isatty():
        yield in_words(lambda _: None)
        return
    with display.progress() as show:
        yield in_words(show)


def in_words(show: Callable[[str], None]) -> Progress:
    """For a caller whose own `display.progress` is open. A log gets one line for each step."""
    begun = set()

    def progress(step: str, done: int, total: int) -> None:
        in_bytes = step in ("send", "fetch")
        whole = format_size(total) if in_bytes else display.counted(total, "file")
        if sys.stderr.isatty():
            show(f"{_VERBS[step]} {whole}: {100 * done // max(total, 1)}%")
        elif step not in begun:
            begun.add(step)
            show(f"{_VERBS[step]} {whole}")

    return progress
