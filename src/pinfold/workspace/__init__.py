"""A workspace gives an agent files and commands, in a sandbox or in a local directory.

    async with await connect(WorkspaceState("pinfold")) as workspace:
        result = await workspace.exec("make test", key="step-1")
        saved = workspace.state.to_json()

Backends load by name, so that importing this module brings none of them in.
"""

from pinfold.workspace.interface import Hooks, Workspace, WorkspaceOptions, connect
from pinfold.workspace.records import (
    CommandResult,
    FileInfo,
    Notice,
    Source,
    WorkspaceLostError,
    WorkspaceState,
)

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
