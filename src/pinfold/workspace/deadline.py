"""Keeping a workspace from stopping under work."""

import time

from pinfold.model.errors import InvalidRequestError
from pinfold.workspace.interface import Workspace

_SHORTEST_EXTENSION = 5


async def keep_ahead(workspace: Workspace, seconds: float, *, step: float = 0) -> None:
    """Have `seconds` left before it stops, extending by at least `step`.

    A server refuses an extension past its longest session, so near that this takes what is left.
    """
    if not (expires_at := workspace.expires_at):
        return
    missing = time.time() + seconds - expires_at
    extension = max(missing, step)
    while min(missing, extension) > _SHORTEST_EXTENSION:
        try:
            await workspace.extend_timeout(extension)
            missing -= extension
        except InvalidRequestError:
            extension /= 2
