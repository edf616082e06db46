"""A place for an agent to work, whatever is behind it.

    async with await connect(WorkspaceState("pinfold")) as workspace:
        result = await workspace.exec("make test", key="step-1")
        saved = workspace.state.to_json()

Backends load by name, so that importing this module brings none of them in.
"""

from pinfold.workspace.factory import connect
from pinfold.workspace.interface import Workspace
from pinfold.workspace.options import Hooks, WorkspaceOptions
from pinfold.workspace.results import CommandResult, FileInfo, Notice, WorkspaceLostError
from pinfold.workspace.state import Source, WorkspaceState

__all__ = [
    "CommandResult",
    "FileInfo",
    "Hooks",
    "Notice",
    "Source",
    "Workspace",
    "WorkspaceLostError",
    "WorkspaceOptions",
    "WorkspaceState",
    "connect",
]
