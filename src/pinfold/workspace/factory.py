"""From a state to a workspace, by way of the `pinfold.workspaces` entry points."""

from collections.abc import Mapping
from contextlib import suppress
from importlib.metadata import entry_points
from typing import Any

from pinfold.model.errors import InvalidRequestError, PinfoldError
from pinfold.workspace.interface import Workspace
from pinfold.workspace.options import WorkspaceOptions
from pinfold.workspace.state import WorkspaceState


async def connect(
    state: WorkspaceState | Mapping[str, Any], options: WorkspaceOptions | None = None
) -> Workspace:
    """Make the workspace that `state` describes, or find it again. `state` may be its JSON.

    A stopped workspace wakes and a lost one is restored; `take_notices` tells of both. With
    nothing to restore from, this raises `WorkspaceLostError`. No backend stands in for another.
    Save `workspace.state` afterwards, and `close` the workspace or use it in `async with`.
    """
    if not isinstance(state, WorkspaceState):
        state = WorkspaceState.from_json(state)
    backends = entry_points(group="pinfold.workspaces")
    if state.type not in backends.names:
        raise InvalidRequestError(
            f"There is no workspace type {state.type!r}. Install its package, "
            f"or use one of: {', '.join(sorted(backends.names))}."
        )
    workspace: Workspace = await backends[state.type].load()(state, options or WorkspaceOptions())
    try:
        await workspace._begin()
    except BaseException:
        await workspace.close()
        if workspace.isolated and not (state.name or state.data):  # Nobody else knows its name.
            with suppress(PinfoldError):
                await workspace.delete()
        raise
    return workspace
