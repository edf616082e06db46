"""Makes a run together with its sandbox, which has a copy of a local directory or a clone.

The run stores no option but those that a restore needs, since the server keeps the others.
"""

import asyncio
import posixpath
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import asdict, replace
from pathlib import Path

from pinfold.agent import Run, Settings
from pinfold.agent.runs import store
from pinfold.agent.runs.run import check_message, named_for
from pinfold.agent.workspace_keeper import connection_options
from pinfold.cli.changes.options import UploadFlags
from pinfold.cli.changes.projects import provisioning, references_of, without_processes
from pinfold.cli.connect import connect
from pinfold.cli.options.engine import prepare_engine
from pinfold.cli.options.sandbox import SandboxFlags
from pinfold.cli.output.display import progress
from pinfold.model.errors import PinfoldError
from pinfold.model.protocol.work_marks import run_sandbox_name
from pinfold.sdk.sandbox.sync_sandbox import Sandbox
from pinfold.sdk.transport.client import Client
from pinfold.sdk.values import Json
from pinfold.workspace import WorkspaceOptions, WorkspaceState
from pinfold.workspace import connect as connect_workspace
from pinfold.workspace.allow_list import default_allow_list
from pinfold.workspace.backends.sandbox.provision import first_sandbox, with_directory
from pinfold.workspace.projects.config import ProjectConfig, overlaps
from pinfold.workspace.projects.snapshot_files import keeping_ignored
from pinfold.workspace.references import References


def from_directory(
    task: str, settings: Settings, config: ProjectConfig, upload: UploadFlags, *, yes: bool
) -> Run:
    """Upload the whole repository, and make a run that starts in its copy of the current folder."""
    check_message(task)
    name = run_sandbox_name(run_id := store.new_id())
    with (
        provisioning(config, upload, yes=yes, yes_flag="--upload") as provisioner,
        _undoing(name, config.client) as undo,
    ):
        # It is not yet persistent, so that a killed upload leaves no files behind.
        sandbox = provisioner.create(name, config.sandbox_options() | {"persistent": False})
        undo.callback((link := provisioner.fill(sandbox, name)).forget)
        provisioner.finish(sandbox)
        parts = Path.cwd().resolve().relative_to(config.project.root).parts
        sandbox.files.mkdir(here := posixpath.join(link.directory, *parts))
        sandbox.update(persistent=True)
        state = asyncio.run(_restorable(WorkspaceState("pinfold", name, here), WorkspaceOptions()))
        backend = _for_restore(provisioner.references, config.settings.get("tags"))
        return Run._create(run_id, task, state, settings, owned=True, upload=name, backend=backend)


def cloning(settings: Settings, first: WorkspaceState, flags: SandboxFlags) -> Callable[[str], Run]:
    """Check the flags, and return a function that clones the source and makes a run of its task."""
    repo = first.source.repo if first.source else None
    if not (flags.sets_policy or flags.snapshot):
        flags = flags._replace(allow=default_allow_list(repo))
    given, client = without_processes(flags).options(), connect()

    def create(task: str) -> Run:
        check_message(task)
        state = named_for(run_id := store.new_id(), replace(first, snapshot_id=flags.snapshot))
        options = WorkspaceOptions(create=True, backend={**given, "wait": flags.wait or 0})
        options = connection_options(options, settings, state)
        prepare_engine(flags.engine, flags.image, client)
        with _undoing(run_sandbox_name(run_id), client), progress(quiet=True) as show:
            show(f"Cloning {repo}")
            if flags.snapshot:
                state = _cloned_afresh(state, options, client)
            state = asyncio.run(_restorable(state, options))
            backend = _for_restore(references_of(flags), given.get("tags"))
            return Run._create(run_id, task, state, settings, owned=True, backend=backend)

    return create


@contextmanager
def _undoing(name: str, client: Client) -> Iterator[ExitStack]:
    """Yield steps to take if the block fails, the last of which deletes the sandbox `name`."""

    def abandon() -> None:
        with suppress(PinfoldError):
            Sandbox.get(name, client=client).delete()

    with ExitStack() as undo:
        undo.callback(abandon)
        yield undo
        undo.pop_all()


def _cloned_afresh(
    state: WorkspaceState, options: WorkspaceOptions, client: Client
) -> WorkspaceState:
    """Make the sandbox, and replace any clone in its snapshot, whose old work would be pushed."""
    name = asyncio.run(first_sandbox(state, options, create=True)).name
    sandbox = Sandbox.get(name, client=client)
    directory = with_directory(state, sandbox.resume().cwd).directory or "/"
    has_drive = any(overlaps(path, directory) for path in sandbox.info.mounts)
    if has_drive or not sandbox.files.exists(f"{directory}/.git"):
        return state
    with keeping_ignored(sandbox, directory):
        return asyncio.run(_connected(state, options))


async def _connected(state: WorkspaceState, options: WorkspaceOptions) -> WorkspaceState:
    async with await connect_workspace(state, options) as workspace:
        return workspace.state


async def _restorable(state: WorkspaceState, options: WorkspaceOptions) -> WorkspaceState:
    async with await connect_workspace(state, options) as workspace:
        if workspace.state.data["saved"]:  # A restore from that snapshot would lack the project.
            await workspace.checkpoint()
        return workspace.state


def _for_restore(references: References, tags: Mapping[str, str] | None) -> Json:
    return {"references": asdict(references), "tags": tags or {}}
