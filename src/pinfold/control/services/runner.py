"""A runner keeps one service running in one session."""

import asyncio
import contextlib
import time
from collections.abc import Callable, Iterable

from pinfold.control.accounts.actor import Actor, CommandRequest
from pinfold.control.commands.command import CommandHandle
from pinfold.control.concurrency import Background
from pinfold.control.events import notices
from pinfold.control.events.feed import Events
from pinfold.control.services import runs
from pinfold.control.sessions.live import LiveSession
from pinfold.host.cancellation import uninterrupted
from pinfold.model.errors import PinfoldError, SandboxStoppedError
from pinfold.model.records import Reason, sequence_of
from pinfold.model.services import Service, ServiceStatus

FIRST_BACKOFF_S = 0.25
LONGEST_BACKOFF_S = 30
STABLE_AFTER_S = 10
"""A run that is ready for this long ends a crash loop, so the next backoff is the shortest."""
TURN_S = 30
"""The longest that a service whose port does not listen yet holds up those after it."""
_SHORTEST_PROBE_S, _LONGEST_PROBE_S = 0.005, 1


class Runner:
    """Starts a service, learns when it is ready, restarts it with backoff, and stops it.

    Each call that changes its course takes over from the task of the call before, so a service
    never has two runs at once.
    """

    def __init__(
        self,
        service: Service,
        live: LiveSession,
        events: Events,
        background: Background,
        on_run: Callable[[], None],
    ) -> None:
        self.service = service
        self.status: ServiceStatus = "starting"
        self.run: CommandHandle | None = None
        """The latest run, which may have ended."""
        self.restarts = 0
        self.failures = 0
        """The number of attempts that have failed in a row."""
        self.failure: Reason | None = None
        """Why the latest attempt failed, unless the service has been stable since."""
        self.refusal: PinfoldError | None = None
        """The error, if the latest attempt could not even start the program."""
        self._live = live
        self._events = events
        self._background = background
        self._on_run = on_run
        self._changed = asyncio.Event()
        self._keeping: asyncio.Task[None] | None = None
        self._stopping: asyncio.Task[None] | None = None
        self._attempted_at: float | None = None

    def adopt(self, run: CommandHandle) -> None:
        """Carry on with a run that an earlier server started, if it is of the present service."""
        self.run = run
        if not self.is_of_service(run):
            self.restart(self.service, after=())
        else:
            self._attempted_at = time.monotonic() - TURN_S
            self._keeping = self._background.start(self._keep_running(run))

    def is_of_service(self, run: CommandHandle) -> bool:
        """Say whether a run is of the service as it is defined, and not of one that it replaced."""
        return sequence_of(run.record.id) > self.service.sequence

    def restart(self, service: Service, *, after: Iterable["Runner"]) -> None:
        """Stop any run, and run `service` once the services in `after` have had their turns."""

        async def keep() -> None:
            await asyncio.shield(stopping)
            for earlier in after:
                await earlier.turn()
            await self._keep_running(None)

        stopping = self._halt()
        self.service, self._attempted_at = service, None
        self._forget_failures()
        self.refusal = None
        self._become("starting")
        self._keeping = self._background.start(keep())

    def abandon(self) -> None:
        """Start no more runs, and leave the processes as they are."""
        if self._keeping:
            self._keeping.cancel()
        self._become("stopped")

    def stop(self) -> asyncio.Task[None]:
        """Stop the service gracefully. Return the task that ends when its processes have."""
        self._become("stopped")
        return self._halt()

    async def until(self, reached: Callable[[], bool]) -> None:
        """Wait until `reached()`, which is checked at each change, or until the service stops."""
        while not reached() and self.status != "stopped":
            await self._changed.wait()

    async def turn(self) -> None:
        """Wait until the service has started and, if it has a port, listens or has failed."""
        await self.until(lambda: self._attempted_at is not None)
        if self.service.port and self._attempted_at is not None:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(self._attempted_at + TURN_S - time.monotonic()):
                    await self.until(lambda: self.status != "starting" or self.failures > 0)

    def _halt(self) -> asyncio.Task[None]:
        """Cancel the task that keeps the service running, and stop its run, at most once."""

        async def halt(keeping: asyncio.Task[None] | None, service: Service) -> None:
            if keeping:
                await asyncio.wait([keeping])
            if self.run:
                await runs.stop_run(self._live, self.run, service)

        if self._keeping:
            self._keeping.cancel()
        if self._stopping is None or self._stopping.done():
            self._stopping = self._background.start(halt(self._keeping, self.service))
        return self._stopping

    async def _keep_running(self, run: CommandHandle | None) -> None:
        while True:
            try:
                is_port_free = True
                if run is None:
                    self._become("starting")
                    is_port_free = not await runs.is_listening(self._live, self.service.port)
                    run = await self._start()
                await self._watch(run, trusts_port=is_port_free)
            except SandboxStoppedError:
                if await self._live.carries_on():
                    continue
                return
            except PinfoldError as error:
                self.refusal, failure = error, Reason(error.code, error.message)
            else:
                if self._live.record.ending or run.is_paused:
                    return
                has_succeeded = run.record.exit_code == 0 and runs.is_over(run, self.service)
                if has_succeeded and self.service.restart != "always":
                    self._forget_failures()
                    self._become("finished")
                    return
                failure = runs.explain_end(run, self.service)
            self._fail(failure)
            if self.status == "failed":
                return
            if run:
                await runs.kill_run(self._live, run)
            await asyncio.sleep(backoff_s(self.failures))
            run, self.restarts = None, self.restarts + 1

    async def _start(self) -> CommandHandle:
        live, service = self._live, self.service
        request = CommandRequest(
            service.argv, service.cwd, service.env, False, None, None, service=service.name
        )

        async def start(actor: Actor) -> CommandHandle:
            self.run = await actor.run(request)
            self._on_run()
            return self.run

        actor = await Actor.of(live, service.user, sudo=service.sudo, confined=service.confined)
        if live.record.ending:
            raise SandboxStoppedError("The session is ending.")
        # Whoever stops the service meanwhile must find the run.
        run = await uninterrupted(start(actor))
        self.refusal = None
        self._attempted_at = self._attempted_at or time.monotonic()
        self._become("starting")
        return run

    async def _watch(self, run: CommandHandle, *, trusts_port: bool) -> None:
        """Note when a run is ready and when it is stable, and return once it is over."""
        live, service, began = self._live, self.service, time.monotonic()
        pause_s = 0 if service.port and trusts_port else runs.unsettled_s(run)
        while True:
            if await runs.ends(run, service, within_s=pause_s):
                return
            if not service.port or await runs.is_listening(live, service.port):
                break
            pause_s = min(max((time.monotonic() - began) / 20, _SHORTEST_PROBE_S), _LONGEST_PROBE_S)
        self._become("ready")
        stable = asyncio.get_running_loop().call_later(STABLE_AFTER_S, self._forget_failures)
        try:
            await runs.until_over(live, run, service)
        finally:
            stable.cancel()

    def _forget_failures(self) -> None:
        self.failures, self.failure = 0, None

    def _fail(self, failure: Reason) -> None:
        self.failures, self.failure = self.failures + 1, failure
        self._attempted_at = self._attempted_at or time.monotonic()
        self._become("failed" if self.service.restart == "never" else "restarting")
        # Only the 1st, 2nd, 4th and so on are told, or a crash loop would crowd out other events.
        if self.failures.bit_count() == 1:
            self._events.publish(
                notices.of_failed_service(self._live.record, self.service, failure, self.failures)
            )

    def _become(self, status: ServiceStatus) -> None:
        self.status = status
        self._changed.set()
        self._changed = asyncio.Event()


def backoff_s(failures: int) -> float:
    """Return the pause before the next run, which doubles with each failure in a row."""
    return min(FIRST_BACKOFF_S * 2.0 ** min(failures - 1, 16), LONGEST_BACKOFF_S)
