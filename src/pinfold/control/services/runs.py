"""A run is one start of a service. These functions watch a run, and end it."""

import asyncio
import contextlib
import signal
import time
from collections.abc import Callable

from pinfold.control.commands.command import CommandHandle
from pinfold.control.sessions.live import LiveSession
from pinfold.host.cancellation import first_of
from pinfold.model.errors import PinfoldError, SandboxStoppedError
from pinfold.model.records import Command, Reason
from pinfold.model.services import Service
from pinfold.model.units import now_ms

SETTLE_S = 0.5
"""How long a run must last to count as started, where no port shows that it has."""
LAST_CALL_S = 2
"""How long a service that outlasts its grace has after SIGINT, before it is killed."""
_KILL_PATIENCE_S = 5


async def has_exited(run: CommandHandle, *, within_s: float) -> bool:
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(within_s):
            await run.wait()
    return run.record.exit_code is not None


async def settles(run: CommandHandle) -> bool:
    """Wait until a run has lasted long enough to count as started, and say whether it has."""
    left_s = SETTLE_S - (now_ms() - run.record.started_at) / 1000
    return not await has_exited(run, within_s=min(left_s, SETTLE_S))


async def is_listening(live: LiveSession, port: int | None) -> bool:
    """Say whether a port takes connections on the sandbox's loopback, over IPv4 or IPv6."""
    if port is None:
        return False
    try:
        (await live.dial(port)).close()
    except SandboxStoppedError:
        raise
    except PinfoldError:
        return False
    return True


def explain_end(run: Command, *, left_daemons: bool = False) -> Reason:
    if run.exit_code == 0 and left_daemons and not run.reason:
        return Reason(
            "daemonized",
            "It exited and left a daemon behind. A service must stay in the foreground, as "
            "`nginx -g 'daemon off;'` does.",
        )
    return run.reason or Reason("exited", f"It exited with code {run.exit_code}.")


async def stop_run(live: LiveSession, run: CommandHandle, service: Service) -> None:
    """Send a run its service's stop signal, and kill what is left of it after the grace."""
    grace_s, began = service.grace_ms / 1000, time.monotonic()
    if run.record.exit_code is None:
        live.signal(run, service.stop_signal, "group")
        await _until(live, run, lambda: run.record.exit_code is not None, grace_s)
        # Helpers in other process groups are for the service to end, for as long as it lives.
        if run.record.exit_code is not None:
            live.signal(run, signal.SIGTERM, "others")
    else:
        live.signal(run, service.stop_signal, "all")
    await _until_gone(live, run, began + grace_s - time.monotonic())
    # After SIGTERM, PostgreSQL waits for every client to leave. SIGINT sends them away.
    if not run.spool.finished and service.stop_signal == signal.SIGTERM and grace_s:
        live.signal(run, signal.SIGINT, "group" if run.record.exit_code is None else "all")
        await _until_gone(live, run, LAST_CALL_S)
    await kill_run(live, run)


async def kill_run(live: LiveSession, run: CommandHandle) -> None:
    live.signal(run, signal.SIGKILL, "all")
    await _until_gone(live, run, _KILL_PATIENCE_S)


async def _until_gone(live: LiveSession, run: CommandHandle, within_s: float) -> None:
    """Wait for the last of a run's processes. Only then does the guest end a service's output."""
    await _until(live, run, lambda: run.spool.finished, within_s)


async def _until(
    live: LiveSession, run: CommandHandle, is_over: Callable[[], bool], within_s: float
) -> None:
    async def until_closed() -> None:
        await asyncio.shield(live.closed)

    if not is_over():
        await first_of(run.spool.until(is_over, within_s), until_closed())
