"""Keeps a session from timing out under a terminal that is in use."""

import asyncio
import contextlib

from pinfold.control.sandboxes import Sandboxes
from pinfold.control.sessions import Sessions
from pinfold.control.terminals.terminal import Terminal
from pinfold.model.errors import PinfoldError
from pinfold.model.records import Command
from pinfold.model.units import MINUTE_MS, now_ms

_LEAST_LEFT_MS = MINUTE_MS
_CHECK_EVERY_S = 15
_SHORTEST_PAUSE_S, _LONGEST_PAUSE_S = 0.25, 60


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


async def keep_while_used(
    sessions: Sessions, sandboxes: Sandboxes, terminal: Terminal, idle_ms: int, *, longest_ms: int
) -> None:
    """Keep the deadline `idle_ms` after the last output or client, until the terminal ends."""
    command = terminal.command
    while terminal.running and (live := sessions.live.get(command.record.session_id)):
        session, now = live.record, now_ms()
        used_at = now if terminal.viewers else command.spool.written_at or command.record.started_at
        more = min(used_at + idle_ms - session.deadline, longest_ms - session.timeout_ms)
        if more > 0:
            with contextlib.suppress(PinfoldError):
                await sandboxes.extend(session.project, session.id, more)
        # Ever more often towards the deadline, so that output just before it still counts.
        half_left_s = (live.record.deadline - now) / 2000
        await asyncio.sleep(min(max(half_left_s, _SHORTEST_PAUSE_S), _LONGEST_PAUSE_S))
