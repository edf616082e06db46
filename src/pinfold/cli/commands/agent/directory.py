"""Gives a run a copy of a local directory, and later finds its sandbox and its changes.

The agent itself knows only the sandbox.
"""

import asyncio
import posixpath
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace
from pathlib import Path

from pinfold.agent import Run, Settings
from pinfold.agent.runs import store
from pinfold.agent.runs.run import check_message
from pinfold.cli.changes import upload
from pinfold.cli.changes.upload import naming_project_file, obtain_consent
from pinfold.cli.connect import connect
from pinfold.cli.options.network import parse_allowed
from pinfold.cli.output import display
from pinfold.cli.output.failed_output import showing_failed_output
from pinfold.model.errors import ConflictError, InvalidRequestError, NotFoundError, PinfoldError
from pinfold.model.protocol.keep_alive import keep_ahead
from pinfold.model.protocol.work_marks import run_id_of, run_sandbox_name
from pinfold.panes import personal
from pinfold.sdk.network.policy import allowing
from pinfold.sdk.sandbox.sync_sandbox import Sandbox
from pinfold.sdk.transport.client import Client
from pinfold.workspace import WorkspaceOptions, WorkspaceState
from pinfold.workspace import connect as connect_workspace
from pinfold.workspace.backends.sandbox.provision import is_workspace_sandbox
from pinfold.workspace.environment import ProjectEnvironment
from pinfold.workspace.projects.file import Project, load_project
from pinfold.workspace.transfer import DirectoryLink, Plan, Transfers, repository_root, unapplied

_UNAPPLIED = "run_unapplied"
_UPLOAD_SECONDS = 1200
_IDENTIFY = """
set -e
[ -z "$1" ] || git config user.name "$1"
[ -z "$2" ] || git config user.email "$2"
"""


def trusted_project(settings: Settings, *, trust: bool) -> Project:
    """Return the parts of the current project's file that a run uses, once the user agrees."""
    whole = load_project(repository_root("."))
    allow = whole.allow if settings.allow is None else ()
    project = Project(root=whole.root, exclude=whole.exclude, include=whole.include, allow=allow)
    if settings.image is None:
        project = replace(
            project,
            dockerfile=whole.dockerfile,
            devcontainer=whole.devcontainer,
            devcontainer_ignore=whole.devcontainer_ignore,
        )
    obtain_consent(project, trust=trust)
    with naming_project_file(project, "allow"):
        parse_allowed([*allow])
    return project


def create(
    task: str,
    project: Project,
    settings: Settings,
    excludes: Sequence[str],
    include: Sequence[str],
    *,
    history: bool,
) -> Run:
    """Upload the whole repository, and make a run that starts in its copy of the current folder."""
    check_message(task)
    transfers, root, run_id = _transfers(), project.root, store.new_id()
    if settings.allow is None:
        settings = replace(settings, allow=[*personal.allow_list(root), *project.allow])
    plan = upload.approved_plan(
        transfers,
        project,
        yes=settings.unattended,
        excludes=excludes,
        include=include,
        history=history,
    )
    with ExitStack() as undo:
        undo.callback(transfers.discard, plan)
        client = connect()
        environment = _environment(client, project, plan, settings)
        settings = replace(settings, image=environment.image)
        undo.callback(_abandon, name := run_sandbox_name(run_id), client)
        state = asyncio.run(_new_workspace(name, settings, environment))
        sandbox = Sandbox.get(name, client=client)
        environment.make_room(sandbox)
        with upload.transfer_progress() as progress:
            link = transfers.upload(
                plan, sandbox, directory=environment.directory, history=history, progress=progress
            )
        undo.callback(link.forget)
        identify = ["sh", "-c", _IDENTIFY, "sh", *personal.git_identity(root)]
        sandbox.run(identify, cwd=link.directory, check=True)
        with showing_failed_output(), display.progress() as show:
            environment.run_create_commands(sandbox, upload.steps_through(show))
            environment.add_start_commands(sandbox)
        here = posixpath.join(link.directory, *Path.cwd().resolve().relative_to(root).parts)
        sandbox.files.mkdir(here)
        state = replace(state, directory=here)
        sandbox.update(persistent=True)
        header = {"owned": True, "upload": link.name, "backend": environment.backend_options}
        run = Run._create(run_id, task, state, settings, **header)
        undo.pop_all()
    return run


def is_upload(run: Run) -> bool:
    return "upload" in run._folder.header


def link_of(run: Run) -> DirectoryLink:
    if not is_upload(run):
        raise InvalidRequestError(
            f"Run {run.id} did not start from a local directory. Its work is in the sandbox "
            f"{run.workspace.name}: see `pinfold exec` and `pinfold cp`."
        )
    return _transfers().open(run._folder.header["upload"])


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


def _abandon(name: str, client: Client) -> None:
    with suppress(PinfoldError):
        Sandbox.get(name, client=client).delete()


def _transfers() -> Transfers:
    return Transfers(store.private("transfers"))


def _environment(
    client: Client, project: Project, plan: Plan, settings: Settings
) -> ProjectEnvironment:
    if not project.definition:
        return ProjectEnvironment(settings.image)
    with showing_failed_output(), display.progress() as show:
        return ProjectEnvironment.build(
            project.definition,
            plan,
            client=client,
            network=allowing(settings.allow or ()),
            engine=settings.engine,
            show=upload.steps_through(show),
        )


async def _new_workspace(
    name: str, settings: Settings, environment: ProjectEnvironment
) -> WorkspaceState:
    """Create the sandbox, not yet persistent, so that a killed upload leaves no files behind."""
    own = environment.settings({"persistent": False, "ports": settings.ports or None})
    options = WorkspaceOptions(
        create=True,
        image=settings.image,
        allow=settings.allow,
        backend={**own, "engine": settings.engine},
    )
    async with await connect_workspace(WorkspaceState("pinfold", name), options) as workspace:
        await keep_ahead(workspace, _UPLOAD_SECONDS)
        return workspace.state
