"""What a call would change, for the person who watches or approves it."""

from collections.abc import Mapping
from typing import Any

from pinfold.model.errors import NotFoundError, PinfoldError
from pinfold.workspace import Workspace
from pinfold.workspace.tools import EditPlan, ToolError, plan_edit

_MAX_FILE = 2**19
_MAX_DIFF = 20_000


async def diff_of(workspace: Workspace, tool: str, arguments: Mapping[str, Any]) -> str | None:
    if tool not in ("edit", "write"):
        return None
    try:
        if tool == "edit":
            plan = await plan_edit(workspace, **arguments)
        else:
            path, after = arguments["file_path"], arguments["content"].encode()
            plan = EditPlan(path, await _content(workspace, path), after, 1)
    except (ToolError, PinfoldError):
        return None  # The call itself will say why.
    if max(len(plan.before), len(plan.after)) > _MAX_FILE:
        return None
    diff = plan.diff()
    return diff if len(diff) <= _MAX_DIFF else f"{diff[:_MAX_DIFF]}\n[cut]"


async def _content(workspace: Workspace, path: str) -> bytes:
    try:
        return await workspace.read_file(path, max_size=_MAX_FILE)
    except NotFoundError:
        return b""
