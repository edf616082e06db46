"""Extends a session's deadline, so that it does not time out while it is in use.

The SDK, workspaces and the agent all extend sessions through this module.
"""

import time
from collections.abc import Awaitable, Callable
from typing import Protocol

from pinfold.model.errors import InvalidRequestError

_SLACK_SECONDS = 5


class Expiring(Protocol):
    """This is anything that stops at a deadline unless it is extended, such as a workspace."""

    @property
    def expires_at(self) -> float | None:
        """The deadline in Unix seconds, or None if there is none."""

    async def extend_timeout(self, seconds: float) -> None:
        """Move the deadline later by `seconds`."""


async def keep_ahead(session: Expiring, seconds: float, *, step: float = 0) -> None:
    """Extend `session` by at least `step` if it has under `seconds` left, as the server allows."""
    if expires_at := session.expires_at:
        await extend_by(session.extend_timeout, time.time() + seconds - expires_at, step=step)


async def extend_by(
    extend: Callable[[float], Awaitable[object]],
    missing: float,
    *,
    step: float = 0,
    slack: float = _SLACK_SECONDS,
) -> bool:
    """Call `extend` until it has added `missing` seconds, less `slack`. Return whether it did.

    A server refuses an extension past its longest session, so near that limit this halves the
    request until it fits, and takes what is left.
    """
    extension = max(missing, step)
    while min(missing, extension) > slack:
        try:
            await extend(extension)
            missing -= extension
        except InvalidRequestError:
            extension /= 2
    return missing <= slack
