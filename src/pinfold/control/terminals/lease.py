"""Keeps a session from timing out under someone who is attached to it."""

import asyncio
import contextlib

from pinfold.control.sandboxes import Sandboxes
from pinfold.control.sessions import Sessions
from pinfold.model.errors import PinfoldError
from pinfold.model.records import Command
from pinfold.model.units import MINUTE_MS, now_ms

_LEAST_LEFT_MS = MINUTE_MS
_CHECK_EVERY_S = 15


async def keep_running(
    sessions: Sessions, sandboxes: Sandboxes, command: Command, *, longest_ms: int
) -> None:
    """Until it is cancelled, or the session has ended or may last no longer."""
    while (live := sessions.live.get(command.session_id)) and live.record.timeout_ms < longest_ms:
        session = live.record
        if (left := session.deadline - now_ms()) < _LEAST_LEFT_MS:
            more = min(2 * _LEAST_LEFT_MS - left, longest_ms - session.timeout_ms)
            with contextlib.suppress(PinfoldError):
                # Or a client that leaves could part the catalog's deadline from the one in force.
                await asyncio.shield(sandboxes.extend(session.project, session.id, more))
        await asyncio.sleep(_CHECK_EVERY_S)
