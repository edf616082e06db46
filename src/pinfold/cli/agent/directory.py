"""A run on a copy of a local directory. The agent itself knows only the sandbox."""

import asyncio
import posixpath
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

from pinfold.agent import Run, Settings, store
from pinfold.agent.run import check_message
from pinfold.cli.changes import upload
from pinfold.cli.connect import connect
from pinfold.model.errors import InvalidRequestError, NotFoundError
from pinfold.sdk.sync_sandbox import Sandbox
from pinfold.workspace import WorkspaceOptions, WorkspaceState
from pinfold.workspace import connect as connect_workspace
from pinfold.workspace.transfer import Link, Transfers, repository_root


def create(task: str, settings: Settings, excludes: Sequence[str], include: Sequence[str]) -> Run:
    """The whole repository is sent, and the agent starts where the user stands in it."""
    check_message(task)
    transfers, root, run_id = _transfers(), repository_root("."), store.new_id()
    plan = upload.approved_plan(
        transfers, root, yes=settings.unattended, excludes=excludes, include=include
    )
    with ExitStack() as undo:
        undo.callback(transfers.discard, plan)
        client = connect()
        state = asyncio.run(_new_workspace(f"agent-{run_id}", settings))
        sandbox = Sandbox.get(state.name or "", client=client)
        undo.callback(sandbox.delete)
        with upload.steps(quiet=True) as progress:
            link = transfers.upload(plan, sandbox, progress=progress)
        undo.callback(link.forget)
        here = posixpath.join(link.directory, *Path.cwd().resolve().relative_to(root).parts)
        sandbox.files.mkdir(here)
        state = replace(state, directory=here)
        run = Run._create(run_id, task, state, settings, owned=True, upload=link.name)
        undo.pop_all()
    return run


def is_upload(run: Run) -> bool:
    return "upload" in run._folder.header


def link_of(run: Run) -> Link:
    if not is_upload(run):
        raise InvalidRequestError(
            f"Run {run.id} did not start from a local directory. Its work is in the sandbox "
            f"{run.workspace.name}: see `pinfold exec` and `pinfold cp`."
        )
    return _transfers().open(run._folder.header["upload"])


def sandbox_of(run: Run) -> Sandbox:
    try:
        return Sandbox.get(run.workspace.name or "", client=connect())
    except NotFoundError:
        raise NotFoundError(
            f"The run's sandbox {run.workspace.name} is gone. To restore it from its last "
            f'checkpoint: pinfold agent resume {run.id} "MESSAGE"'
        ) from None


def _transfers() -> Transfers:
    return Transfers(store.private("transfers"))


async def _new_workspace(name: str, settings: Settings) -> WorkspaceState:
    options = WorkspaceOptions(
        create=True, image=settings.image, ports=settings.ports, allow=settings.allow
    )
    async with await connect_workspace(WorkspaceState("pinfold", name), options) as workspace:
        return workspace.state
