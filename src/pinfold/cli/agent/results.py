"""Taking a run's work, and throwing a run away."""

from contextlib import suppress
from typing import Annotated

import typer

from pinfold.cli.agent.options import RunId
from pinfold.cli.agent.runs import get_run
from pinfold.cli.changes import options
from pinfold.cli.changes.questions import require_yes
from pinfold.cli.options import AsJson, Yes
from pinfold.model.errors import NotFoundError


def diff(
    run_id: RunId,
    paths: options.Paths = None,
    stat: options.Stat = False,
    color: options.Color = None,
    as_json: AsJson = False,
) -> None:
    """Show the changes to an uploaded directory that you have not taken yet."""
    from pinfold.cli.agent.directory import link_of, sandbox_of
    from pinfold.cli.changes import review

    run = get_run(run_id)
    review.show_diff(link_of(run), sandbox_of(run), paths, stat=stat, color=color, as_json=as_json)


def apply(
    run_id: RunId,
    paths: options.Paths = None,
    branch: options.Branch = None,
    markers: options.Markers = False,
    overwrite: options.Overwrite = None,
    dry_run: options.DryRun = False,
    yes: Yes = False,
    as_json: AsJson = False,
) -> int:
    """Merge a run's changes into the directory that it started from."""
    from pinfold.cli.agent.directory import link_of, sandbox_of
    from pinfold.cli.changes import review

    run = get_run(run_id)
    outcome = review.apply(
        link_of(run),
        sandbox_of(run),
        paths,
        yes=yes,
        branch=branch,
        markers=markers,
        overwrite=overwrite,
        dry_run=dry_run,
    )
    return review.report(outcome, dry_run=dry_run, as_json=as_json)


def undo(run_id: RunId, yes: Yes = False, as_json: AsJson = False) -> int:
    """Take back the latest apply."""
    from pinfold.cli.agent.directory import link_of
    from pinfold.cli.changes import review

    return review.report(review.undo(link_of(get_run(run_id)), yes=yes), as_json=as_json)


def rm(
    run_id: RunId,
    yes: Annotated[
        bool, typer.Option("--yes", "-y", help="Do not ask, but keep a run with unapplied work.")
    ] = False,
    force: Annotated[
        bool, typer.Option("--force", "-f", help="Delete without asking, even unapplied work.")
    ] = False,
) -> None:
    """Delete a run's transcript and checkpoints, and the sandbox that was made for it."""
    import asyncio

    from pinfold.cli.agent import directory
    from pinfold.cli.connect import connect
    from pinfold.cli.unapplied import refusing_to_lose_work
    from pinfold.workspace import WorkspaceOptions
    from pinfold.workspace.backends.sandbox import SandboxWorkspace

    run = get_run(run_id)
    state = run.workspace
    has_sandbox = run._folder.header["owned"] and state.type == "pinfold"
    if not (yes or force):
        also = f", and the sandbox {state.name}" if has_sandbox else ""
        require_yes(f"Delete run {run.id}{also}?", otherwise="Nothing was deleted.")
    with run._claimed():
        state = run.workspace  # It may have moved on while the question stood.
        if has_sandbox and not force and (sandbox := directory.find_sandbox(run)):
            with refusing_to_lose_work(sandbox.name):
                directory.require_delivered(run, sandbox)
        if has_sandbox and state.data:  # Connecting would first wake it, or even restore it.
            connect()
            asyncio.run(SandboxWorkspace(state, WorkspaceOptions()).delete())
        elif has_sandbox and (sandbox := directory.find_sandbox(run)):  # It ended during its clone.
            sandbox.delete(missing_ok=True)
        elif state.type == "pinfold" and state.data:
            connect()
            asyncio.run(SandboxWorkspace(state, WorkspaceOptions()).delete_checkpoints())
        if directory.is_upload(run):
            with suppress(NotFoundError):
                directory.link_of(run).forget()
        run._folder.remove()
