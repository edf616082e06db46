"""A runner keeps one service running in one session."""

import asyncio
import contextlib
import signal
import time
from collections.abc import Callable

from pinfold.control.accounts.actor import Actor, CommandRequest
from pinfold.control.commands.command import CommandHandle
from pinfold.control.concurrency import Background
from pinfold.control.events import notices
from pinfold.control.events.feed import Events
from pinfold.control.sessions.live import LiveSession
from pinfold.model.errors import PinfoldError, SandboxStoppedError
from pinfold.model.records import Command, Reason
from pinfold.model.services import Service, ServiceStatus
from pinfold.model.units import now_ms

FIRST_BACKOFF_S = 0.25
LONGEST_BACKOFF_S = 30
STABLE_AFTER_MS = 10_000
"""A run that lasts this long ends a crash loop, so the next backoff is the shortest again."""
SETTLE_S = 0.5
"""How long a run must last to count as started, where no port shows that it has."""
_SHORTEST_PROBE_S, _LONGEST_PROBE_S = 0.005, 1
_KILL_PATIENCE_S = 5


class Runner:
    """Starts a service, learns when it is ready, restarts it with backoff, and stops it."""

    def __init__(
        self, service: Service, live: LiveSession, events: Events, background: Background
    ) -> None:
        self.service = service
        self.status: ServiceStatus = "starting"
        self.run: CommandHandle | None = None
        """The latest run, which may have ended."""
        self.restarts = 0
        self.failures = 0
        """The number of runs that have failed in a row."""
        self.failure: Reason | None = None
        """Why the latest of those failed."""
        self.refusal: PinfoldError | None = None
        """The error, if the latest attempt could not even start the program."""
        self._live = live
        self._events = events
        self._background = background
        self._changed = asyncio.Event()
        self._starting = asyncio.Lock()
        self._task: asyncio.Task[None] | None = None

    def begin(self) -> None:
        """Start the service, or carry on with `run` if an earlier server started that."""
        self._task = self._background.start(self._keep_running())

    async def until(self, reached: Callable[[], bool]) -> None:
        """Wait until `reached()`, which is checked at each change, or until the service stops."""
        while not reached() and self.status != "stopped":
            await self._changed.wait()

    def abandon(self) -> None:
        """Start no more runs, and leave the processes as they are."""
        if self._task:
            self._task.cancel()
        self._become("stopped")

    async def halt(self) -> None:
        """Start no more runs. A start that is under way is finished, so that `run` has it."""
        async with self._starting:
            self.abandon()

    async def stop(self) -> None:
        """Send the service its stop signal, and kill what is left of it after its grace."""
        await self.halt()
        if (run := self.run) is None:
            return
        live, half_s = self._live, self.service.grace_ms / 2000
        if run.record.exit_code is None:
            live.signal(run, self.service.stop_signal, "group")
            await self._until_gone(run, half_s)
            # Helpers in other process groups are for the service to end, for as long as it lives.
            if run.record.exit_code is not None:
                live.signal(run, signal.SIGTERM, "all")
            await self._until_gone(run, half_s)
        else:
            live.signal(run, self.service.stop_signal, "all")
            await self._until_gone(run, 2 * half_s)
        await self._kill(run)

    async def _keep_running(self) -> None:
        run = self.run
        while True:
            try:
                is_port_ours = True
                if run is None:
                    self._become("starting")
                    is_port_ours = not await self._is_listening()
                    run = await self._start()
                record = await self._watch(run, is_port_ours=is_port_ours)
            except SandboxStoppedError:
                return
            except PinfoldError as error:
                self.refusal, failure = error, Reason(error.code, error.message)
            else:
                if self._live.record.ending:
                    return
                if record.exit_code == 0 and self.service.restart != "always":
                    self.failures, self.failure = 0, None
                    self._become("finished")
                    return
                if (record.duration_ms or 0) >= STABLE_AFTER_MS:
                    self.failures = 0
                failure = explain_end(record)
            self._fail(failure)
            if self.status == "failed":
                return
            if run:
                await self._kill(run)
            await asyncio.sleep(backoff_s(self.failures))
            run, self.restarts = None, self.restarts + 1

    async def _start(self) -> CommandHandle:
        service = self.service
        request = CommandRequest(
            service.argv, service.cwd, service.env, False, None, None, service=service.name
        )
        actor = await Actor.of(
            self._live, service.user, sudo=service.sudo, confined=service.confined
        )
        async with self._starting:
            if self._live.record.ending:
                raise SandboxStoppedError("The session is ending.")
            self.run, self.refusal = await actor.run(request), None
        self._become("starting")
        return self.run

    async def _watch(self, run: CommandHandle, *, is_port_ours: bool) -> Command:
        """Note when a run is ready, and return its record once it has exited."""
        began = time.monotonic()
        if not (self.service.port and is_port_ours):
            await has_exited(run, within_s=unsettled_s(run.record))
        while run.record.exit_code is None:
            if not self.service.port or await self._is_listening():
                self._become("ready")
                break
            pause_s = (time.monotonic() - began) / 20
            await has_exited(run, within_s=min(max(pause_s, _SHORTEST_PROBE_S), _LONGEST_PROBE_S))
        if not await has_exited(run, within_s=STABLE_AFTER_MS / 1000):
            self.failures = 0
        return await run.wait()

    async def _is_listening(self) -> bool:
        return self.service.port is not None and await is_listening(self._live, self.service.port)

    def _fail(self, failure: Reason) -> None:
        self.failures, self.failure = self.failures + 1, failure
        self._become("failed" if self.service.restart == "never" else "restarting")
        # Only the 1st, 2nd, 4th and so on are told, or a crash loop would crowd out other events.
        if self.failures.bit_count() == 1:
            self._events.publish(
                notices.of_failed_service(self._live.record, self.service, failure, self.failures)
            )

    async def _kill(self, run: CommandHandle) -> None:
        self._live.signal(run, signal.SIGKILL, "all")
        await self._until_gone(run, _KILL_PATIENCE_S)

    async def _until_gone(self, run: CommandHandle, within_s: float) -> None:
        """Wait for the last of a run's processes. Only then does the guest end its output."""
        await run.spool.until(lambda: run.spool.finished or self._live.closed.done(), within_s)

    def _become(self, status: ServiceStatus) -> None:
        self.status = status
        self._changed.set()
        self._changed = asyncio.Event()


def backoff_s(failures: int) -> float:
    """Return the pause before the next run, which doubles with each failure in a row."""
    return min(FIRST_BACKOFF_S * 2.0 ** min(failures - 1, 16), LONGEST_BACKOFF_S)


def explain_end(run: Command) -> Reason:
    return run.reason or Reason("exited", f"It exited with code {run.exit_code}.")


def unsettled_s(run: Command) -> float:
    """Return how much longer a run must last to count as started."""
    return min(max(SETTLE_S - (now_ms() - run.started_at) / 1000, 0), SETTLE_S)


async def has_exited(run: CommandHandle, *, within_s: float) -> bool:
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(within_s):
            await run.wait()
    return run.record.exit_code is not None


async def is_listening(live: LiveSession, port: int) -> bool:
    """Say whether a port takes connections on the sandbox's loopback, over IPv4 or IPv6."""
    try:
        (await live.dial(port)).close()
    except SandboxStoppedError:
        raise
    except PinfoldError:
        return False
    return True
