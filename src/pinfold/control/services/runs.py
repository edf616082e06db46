"""A run is one start of a service. These functions watch a run, and end it."""

import asyncio
import signal
import time
from collections.abc import Callable

from pinfold.control.commands.command import CommandHandle
from pinfold.control.sessions.live import LiveSession
from pinfold.host.cancellation import first_of
from pinfold.model.errors import CapacityError, UnavailableError
from pinfold.model.records import Reason
from pinfold.model.services import Service
from pinfold.model.units import now_ms

SETTLE_S = 0.5
"""How long a run must last to count as started, where no port shows that it has."""
LAST_CALL_S = 2
"""How long a service that outlasts its grace has after SIGINT, before it is killed."""
DAEMON_PROBE_S = 5
_BORNE_MISSES, _MISS_PAUSE_S = 4, 0.25
_KILL_PATIENCE_S = 5


def is_over(run: CommandHandle, service: Service) -> bool:
    """Say whether a run has ended. With a port to watch, it goes on in the daemons that it left."""
    if run.record.exit_code == 0 and service.port:
        return run.spool.finished
    return run.record.exit_code is not None


async def ends(run: CommandHandle, service: Service, *, within_s: float) -> bool:
    await run.spool.until(lambda: is_over(run, service), within_s)
    return is_over(run, service)


def unsettled_s(run: CommandHandle) -> float:
    """Return how much longer a run must last to count as started."""
    return min(SETTLE_S - (now_ms() - run.record.started_at) / 1000, SETTLE_S)


async def is_listening(live: LiveSession, port: int | None, *, if_unknown: bool = False) -> bool:
    """Say whether a port takes connections on the sandbox's loopback, over IPv4 or IPv6."""
    if port is None:
        return False
    try:
        (await live.dial(port)).close()
    except CapacityError:
        return if_unknown
    except UnavailableError:
        return False
    return True


async def until_over(live: LiveSession, run: CommandHandle, service: Service) -> None:
    """Wait for the end of a run that is ready. That of a daemon also ends when its port closes."""
    await run.wait()
    misses = 0
    while not is_over(run, service) and misses < _BORNE_MISSES:
        misses = 0 if await is_listening(live, service.port, if_unknown=True) else misses + 1
        await ends(run, service, within_s=_MISS_PAUSE_S if misses else DAEMON_PROBE_S)


def explain_end(run: CommandHandle, service: Service) -> Reason:
    record = run.record
    if record.reason or record.exit_code or not run.spool.lingered:
        return record.reason or Reason("exited", f"It exited with code {record.exit_code}.")
    if service.port:
        return Reason("exited", f"What it left running does not listen on port {service.port}.")
    return Reason(
        "daemonized",
        "It exited and left a daemon behind. Give the service a port to watch, or have it stay in "
        "the foreground.",
    )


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
    live: LiveSession, run: CommandHandle, is_done: Callable[[], bool], within_s: float
) -> None:
    async def until_closed() -> None:
        await asyncio.shield(live.closed)

    if not is_done():
        await first_of(run.spool.until(is_done, within_s), until_closed())
