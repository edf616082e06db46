"""Takes a run back to one of its steps, or starts a new run from there.

A rewind first saves the present as a step of its own. One event then takes the conversation back,
and until a second says that the files have followed, the keeper lets nothing use the workspace.
"""

import posixpath
from collections.abc import AsyncIterator
from contextlib import aclosing, asynccontextmanager
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Any

from pinfold.agent.history import History
from pinfold.agent.runs import store
from pinfold.agent.runs.store import RunDirectory
from pinfold.agent.timeline import Point, line_to
from pinfold.agent.workspace_keeper import WorkspaceKeeper
from pinfold.model.errors import ConflictError, InvalidRequestError, NotFoundError, PinfoldError
from pinfold.model.protocol.work_marks import run_sandbox_name
from pinfold.workspace import WorkspaceOptions, WorkspaceState, connect
from pinfold.workspace.checkpoints import Checkpoints

_RENAME = 'git branch -m "$OLD" "$NEW" && { git branch -q --unset-upstream "$NEW" || true; }'


def _history_of(folder: RunDirectory) -> History:
    return History(folder.journal(), folder.attachments())


async def rewind(folder: RunDirectory, number: int, options: WorkspaceOptions) -> None:
    """Take the run back. The caller holds its lock."""
    run_id, history = folder.directory.name, _history_of(folder)
    point = _chosen(folder, history, number)
    instead = f"Start a new run from there: pinfold agent rewind {run_id} {number} --branch"
    if not folder.header["owned"]:
        raise ConflictError(
            f"Run {run_id} works in a sandbox of yours, which it never stops. {instead}"
        )
    if history.moments[number].pushes != history.pushes:
        raise ConflictError(
            f"Run {run_id} has pushed since step {number}, which cannot be taken back. {instead}"
        )
    async with _opened(folder, history, point, options) as (keeper, checkpoints):
        assert point.checkpoint
        if not history.rewinding:  # Otherwise it is saved, and the files may have gone back.
            try:
                await keeper.save_present(sparing=point.checkpoint.id)
            except PinfoldError as error:
                message = "Nothing was rewound, since the present state could not be saved."
                raise ConflictError(f"{message} {error.message}") from error
        left = history.rewinding["left"] if history.rewinding else history.head
        warnings = _beyond_reach(history, number, checkpoints)
        is_saved = not history.rewinding
        history.record("status", status="running")
        history.record("_rewinding", step=number, left=left, warnings=warnings)
        await keeper.finish_rewind(is_saved=is_saved)
        await _rest(history, keeper)


async def branch(folder: RunDirectory, number: int, options: WorkspaceOptions) -> Path:
    """Make a run that goes on from a step, and return its directory. The caller holds the lock."""
    history, run_id = _history_of(folder), store.new_id()
    point = _chosen(folder, history, number)
    async with _opened(folder, history, point, options) as (keeper, checkpoints):
        assert point.checkpoint
        warnings = _beyond_reach(history, number, checkpoints)
        name = run_sandbox_name(run_id)
        async with checkpoints.branch(point.checkpoint.id, name) as (state, has_processes):
            state = await _with_own_branch(state, run_id, keeper.options)
            header = {**folder.header, "owned": True, "workspace": state.to_json()}
            if "upload" in header:
                header |= {"upload": name, "upload_from": _links(folder)}
            with store.drafting(run_id, header) as draft:
                draft.journal().extend(islice(folder.journal().read(), 1, point.position))
                draft.attachments().copy_from(folder.attachments())
                new = _history_of(draft)
                new.record("_branch", step=number, state=state.to_json())
                new.delete_unused_attachments()
                async with aclosing(WorkspaceKeeper.of(new, draft.header, options)) as own:
                    await own.wake()
                    fields: dict[str, Any] = {"step": number, "left": None, "warnings": warnings}
                    drives = checkpoints.written_drives
                    own.announce_rewind(has_processes, drives, run=folder.directory.name, **fields)
                    await own.checkpoint(now=True)
                    await _rest(new, own)
    return store.find(run_id)


def _links(folder: RunDirectory) -> list[str]:
    """Name the run's transfer, and those that it comes from in case it has yet to be made."""
    return [folder.header["upload"], *folder.header.get("upload_from", ())]


def _chosen(folder: RunDirectory, history: History, number: int) -> Point:
    run_id = folder.directory.name
    listing = f"`pinfold agent steps {run_id}` lists"
    if folder.header["workspace"]["type"] == "local":
        raise InvalidRequestError(
            f"Run {run_id} works directly on your own files, of which it keeps no checkpoints. "
            "Only a run in a sandbox can be rewound."
        )
    if not (point := history.points.get(number)):
        raise NotFoundError(f"Run {run_id} has no step {number}. {listing} them.")
    if not point.checkpoint:
        saved = [each.number for each in history.points.values() if each.checkpoint]
        earlier = max(line_to(history.points, number).intersection(saved), default=None)
        nearest = "" if earlier is None else f" The nearest before it is step {earlier}."
        raise ConflictError(
            f"Step {number} has no checkpoint, so its files cannot be had back.{nearest} "
            f"{listing} those that have one.",
            code="no_checkpoint",
        )
    return point


@asynccontextmanager
async def _opened(
    folder: RunDirectory, history: History, point: Point, options: WorkspaceOptions
) -> AsyncIterator[tuple[WorkspaceKeeper, Checkpoints]]:
    """Connect to the run's workspace, and check that the point's files can be had from it."""
    async with aclosing(WorkspaceKeeper.of(history, folder.header, options)) as keeper:
        await keeper.connect()
        checkpoints, directory = keeper.checkpoints, keeper.workspace.working_directory
        assert checkpoints
        for path in checkpoints.written_drives:
            if posixpath.commonpath([path, directory]) == path:
                raise ConflictError(
                    f"The run works on the drive at {path}, and no checkpoint holds a drive. "
                    "See `pinfold drive --help` for the drive's own versions."
                )
        keeper.forget_all_but({each.id for each in await checkpoints.existing()})
        _chosen(folder, history, point.number)
        yield keeper, checkpoints


def _beyond_reach(history: History, number: int, checkpoints: Checkpoints) -> list[str]:
    """Say what has happened since a step that going back to it does not undo."""
    warnings = [f"The drive at {path} is not taken back." for path in checkpoints.written_drives]
    if history.last_push_position > history.points[number].position:
        warnings.append(f"Whatever was pushed after step {number} stays on the remote.")
    return warnings


async def _with_own_branch(
    state: WorkspaceState, run_id: str, options: WorkspaceOptions
) -> WorkspaceState:
    """Rename the run's git branch in a new workspace, so that two runs never push to one."""
    if not (state.source and (old := state.source.new_branch)):
        return state
    new = f"pinfold/{run_id}"
    state = replace(state, source=replace(state.source, new_branch=new))
    async with await connect(state, WorkspaceOptions(backend=options.backend)) as workspace:
        result = await workspace.exec(_RENAME, env={"OLD": old, "NEW": new})
        if not result.success:
            raise PinfoldError(
                f"The branch {old} could not be renamed for the new run: {result.stderr.strip()}",
                code="git",
            )
        return workspace.state


async def _rest(history: History, keeper: WorkspaceKeeper) -> None:
    is_finished = history.main.is_done or history.points[history.head].was_finished
    status = "waiting" if history.pending else "finished" if is_finished else "rewound"
    await keeper.end_turn(status, None)
