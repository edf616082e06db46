"""The commands that take a run's work, and that delete a run."""

from contextlib import suppress

from pinfold.cli.changes.options import ApplyFlags, DiffFlags, Force, Paths, YesUnlessUnapplied
from pinfold.cli.commands.agent.runs import RunId, get_run
from pinfold.cli.options.common import AsJson, Yes
from pinfold.cli.output.questions import require_yes
from pinfold.model.errors import NotFoundError


def diff(run_id: RunId, flags: DiffFlags) -> None:
    """Show the changes to an uploaded directory that you have not taken yet."""
    from pinfold.cli.changes import review
    from pinfold.cli.commands.agent.directory import link_of, sandbox_of

    run = get_run(run_id)
    review.show_diff(link_of(run), sandbox_of(run), flags)


def apply(
    run_id: RunId,
    paths: Paths = None,
    *,
    flags: ApplyFlags,
    yes: Yes = False,
    as_json: AsJson = False,
) -> int:
    """Merge a run's changes into the directory that it started from. A conflict exits with 1."""
    from pinfold.cli.changes import review
    from pinfold.cli.commands.agent.directory import link_of, sandbox_of

    run = get_run(run_id)
    outcome = review.apply(link_of(run), sandbox_of(run), paths, flags, yes=yes)
    return review.report(outcome, dry_run=flags.dry_run, as_json=as_json)


def undo(run_id: RunId, yes: Yes = False, as_json: AsJson = False) -> int:
    """Take back a run's latest apply. It asks only if you have edited those files since."""
    from pinfold.cli.changes import review
    from pinfold.cli.commands.agent.directory import link_of

    return review.report(review.undo(link_of(get_run(run_id)), yes=yes), as_json=as_json)


def rm(run_id: RunId, yes: YesUnlessUnapplied = False, force: Force = False) -> None:
    """Delete a run's transcript and checkpoints, and the sandbox that was made for it."""
    import asyncio

    from pinfold.cli.changes.unapplied import refusing_to_lose_work
    from pinfold.cli.commands.agent import directory
    from pinfold.cli.connect import connect
    from pinfold.workspace import WorkspaceOptions
    from pinfold.workspace.backends.sandbox import SandboxWorkspace

    run = get_run(run_id)
    state = run.workspace
    has_sandbox = run._folder.header["owned"] and state.type == "pinfold"
    if not (yes or force):
        also = f", and the sandbox {state.name}" if has_sandbox else ""
        require_yes(f"Delete run {run.id}{also}?", otherwise="Nothing was deleted.")
    with run._claimed():
        state = run.workspace  # The run may have moved on while the question was open.
        if has_sandbox and not force and (sandbox := directory.find_sandbox(run)):
            with refusing_to_lose_work(sandbox.name):
                directory.require_delivered(run, sandbox)
        if has_sandbox and state.data:  # Connecting would first wake it, or even restore it.
            connect()
            asyncio.run(SandboxWorkspace(state, WorkspaceOptions()).delete())
        elif has_sandbox and (sandbox := directory.find_sandbox(run)):  # The run died in its clone.
            sandbox.delete(missing_ok=True)
        elif state.type == "pinfold" and state.data:
            connect()
            asyncio.run(SandboxWorkspace(state, WorkspaceOptions()).delete_checkpoints())
        if directory.is_upload(run):
            with suppress(NotFoundError):
                directory.link_of(run).forget()
        run._folder.remove()
