"""Finds a run's sandbox and its changes. The agent itself knows only the sandbox."""

from pinfold.agent import Run
from pinfold.agent.runs import store
from pinfold.cli.connect import connect
from pinfold.model.errors import ConflictError, InvalidRequestError, NotFoundError
from pinfold.model.protocol.work_marks import run_id_of
from pinfold.sdk.sandbox.sync_sandbox import Sandbox
from pinfold.workspace.backends.sandbox.provision import is_workspace_sandbox
from pinfold.workspace.projects.store import LocalStore
from pinfold.workspace.transfer import DirectoryLink, unapplied

_UNAPPLIED = "run_unapplied"


def is_upload(run: Run) -> bool:
    return "upload" in run._folder.header


def link_of(run: Run) -> DirectoryLink:
    if not is_upload(run):
        raise InvalidRequestError(
            f"Run {run.id} did not start from a local directory. Its work is in the sandbox "
            f"{run.workspace.name}: see `pinfold exec` and `pinfold cp`."
        )
    # The first release kept the transfers of runs apart from those of panes.
    return LocalStore().transfers.take_over(
        store.home() / "transfers", run._folder.header["upload"]
    )


def find_sandbox(run: Run) -> Sandbox | None:
    """Return the run's sandbox, or None if it is gone or another sandbox now has its name."""
    state = run.workspace
    try:
        sandbox = Sandbox.get(state.name or "", client=connect())
    except NotFoundError:
        return None
    return sandbox if not state.data or is_workspace_sandbox(sandbox.info, state) else None


def sandbox_of(run: Run) -> Sandbox:
    if sandbox := find_sandbox(run):
        return sandbox
    raise NotFoundError(
        f"The run's sandbox {run.workspace.name} is gone. To restore it from its last "
        f'checkpoint: pinfold agent resume {run.id} "MESSAGE"'
    )


def run_in(sandbox: Sandbox) -> Run:
    """Find the run that the sandbox was made for. Raise if it is unknown here, or running."""
    run_id = run_id_of(sandbox.name)
    if run_id not in store.run_ids():
        raise NotFoundError(
            f"It has the name of the sandbox of agent run {run_id}, which was started on another "
            "machine or with another PINFOLD_AGENT_HOME."
        )
    run = Run.get(run_id)
    if run.workspace.data and not is_workspace_sandbox(sandbox.info, run.workspace):
        raise NotFoundError(f"It is not the sandbox that agent run {run_id} of this machine had.")
    if run.report().status == "running":
        raise ConflictError(f"Run {run_id} is working in it. Wait for it, or cancel it.")
    return run


def require_delivered(run: Run, sandbox: Sandbox) -> None:
    """Raise if the run's sandbox has unapplied or unpushed work, or if that cannot be checked."""
    state = run.workspace
    if not state.data:  # The model has never worked in the sandbox.
        return
    if is_upload(run):
        diff = f"pinfold agent diff {run.id}"
        unapplied.require_applied(link_of(run), sandbox, diff_command=diff, code=_UNAPPLIED)
    elif state.source and state.source.repo:
        unapplied.require_pushed(sandbox, state.directory or "/", code=_UNAPPLIED)
    else:
        raise InvalidRequestError(f"Run {run.id} has no directory or remote to compare it with.")
