"""Asks the user to approve the files to be uploaded, and shows the progress of transfers."""

import re
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from pinfold.cli.changes.options import UploadFlags
from pinfold.cli.output.display import counted, notify, print_stderr, printable, progress
from pinfold.cli.output.questions import require_yes
from pinfold.model.errors import InvalidRequestError
from pinfold.model.units import format_size
from pinfold.sdk.builds.records import BuildEvent
from pinfold.workspace.projects.file import Project
from pinfold.workspace.transfer import Plan, Progress, Transfers, render_plan
from pinfold.workspace.transfer.safety.rules import gitignore_matcher

_LISTED = 20
_VERBS = {
    "read": "Reading",
    "send": "Sending",
    "unpack": "Unpacking",
    "fetch": "Fetching",
    "check": "Checking",
}


def approved_plan(
    transfers: Transfers, project: Project, flags: UploadFlags, *, yes: bool, yes_flag: str
) -> tuple[Plan, list[str]]:
    """Plan the upload from pinfold.toml's rules and the flags, and ask to approve it.

    The plan holds a copy of the files, so the user approves exactly what will be sent. It comes
    with the held-back paths that the user picked at the question.
    """
    excludes = [*project.exclude, *(flags.exclude or ())]
    include, picked = [*project.include, *(flags.include or ())], list[str]()

    def planned(more: Sequence[str] = ()) -> Plan:
        with transfer_progress() as show:
            return transfers.plan(
                project.root, excludes=excludes, include=[*include, *picked, *more], progress=show
            )

    plan = planned()

    def describe(limit: int | None = _LISTED) -> None:
        print_stderr(render_plan(plan, limit=limit))
        if plan.held_back:
            print_stderr("The sandbox is told what is held back. To send it, use --include.")
        if flags.history:
            print_stderr(
                "The git history goes too, with its tags and the remotes' addresses. "
                "It is not searched for secrets."
            )

    def include_more() -> None:
        nonlocal plan
        try:
            if not (chosen := _choose_held_back(plan)):
                return
            earlier, plan = plan, planned(chosen)
        except InvalidRequestError as error:
            print_stderr(printable(error.message))
            return
        picked.extend(chosen)
        transfers.discard(earlier)
        describe()

    try:
        describe()
        if not yes:
            extras: dict[str, Callable[[], None]] = {"list": lambda: describe(None)}
            if plan.held_back:
                extras["include"] = include_more
            require_yes(
                "Upload these?", otherwise="Nothing was uploaded.", flag=yes_flag, extras=extras
            )
    except BaseException:
        transfers.discard(plan)
        raise
    return plan, picked


def _choose_held_back(plan: Plan) -> list[str]:
    """Ask which of the held-back paths to send. An answer can choose none but those."""
    paths = [note.path for note in plan.held_back]
    for number, (path, reason) in enumerate(plan.held_back, 1):
        print_stderr(printable(f"{number:>4}  {path}: {reason}"))
    question = "Send which, whatever they hold? Give numbers, ranges or patterns (1 3-5 tests/**): "
    print(question, end="", file=sys.stderr, flush=True)
    chosen: list[str] = []
    for word in sys.stdin.readline().replace(",", " ").split():
        if span := re.fullmatch(r"([1-9][0-9]{0,8})(?:-([0-9]{1,9}))?", word):
            found = paths[int(span[1]) - 1 : int(span[2] or span[1])]
        elif word in paths:
            found = [word]
        else:
            found = [*filter(gitignore_matcher([word.strip("'\"")], kind="include"), paths)]
        if not found:
            raise InvalidRequestError(f"{word} is none of these. Nothing more was included.")
        chosen += found
    return chosen


@contextmanager
def transfer_progress() -> Iterator[Progress]:
    """Show a transfer's progress, if stderr is a terminal."""
    with progress(quiet=True) as show:
        yield progress_through(show)


def progress_through(show: Callable[[str], None]) -> Progress:
    """Report a transfer's progress to `show`: on a terminal as it goes, or once for each step."""
    begun = set()

    def report(step: str, done: int, total: int) -> None:
        in_bytes, unit = step in ("send", "fetch"), "commit" if step == "check" else "file"
        whole = format_size(total) if in_bytes else counted(total, unit)
        if sys.stderr.isatty():
            show(f"{_VERBS[step]} {whole}: {100 * done // max(total, 1)}%")
        elif step not in begun:
            begun.add(step)
            show(f"{_VERBS[step]} {whole}")

    return report


def steps_through(show: Callable[[str], None]) -> Callable[[BuildEvent], None]:
    """Report the steps of a build that do run to `show`, and print its warnings."""

    def report(event: BuildEvent) -> None:
        if event.kind == "warning":
            notify(event.text)
        elif event.kind in ("step", "status"):
            show(event.text)

    return report
