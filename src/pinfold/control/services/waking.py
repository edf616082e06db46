"""A visit to a preview wakes a sandbox that is paused or has a service there, and is held.

Anyone who has a public preview's URL can cause this. So held visits are bounded, all the visits to
a sandbox share one wake, and a wake that came to nothing is followed by a growing pause.
"""

import asyncio
import contextlib
import logging
import time
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

from pinfold.control.concurrency import Background
from pinfold.control.monitoring.audit import AuditLog
from pinfold.control.monitoring.audit_file import AuditRecord
from pinfold.control.network.previews import Preview
from pinfold.control.sandboxes.service import Sandboxes
from pinfold.control.services.registry import Services
from pinfold.control.services.runs import is_listening
from pinfold.control.sessions.live import LiveSession
from pinfold.control.sessions.registry import Sessions
from pinfold.control.sessions.stop import GRACEFUL
from pinfold.control.settings import Settings
from pinfold.model.errors import (
    CapacityError,
    NotFoundError,
    PinfoldError,
    SandboxStoppedError,
    UnavailableError,
)
from pinfold.model.records import Sandbox
from pinfold.model.units import SECOND_MS, now_ms

log = logging.getLogger(__name__)

MAX_HELD_OF_ONE = 256
MAX_HELD_OF_ALL = 1024
FIRST_PAUSE_S = 2
LONGEST_PAUSE_S = 60
VISITOR = "visitor"
"""The subject of a wake in the audit log."""
_FORGET_AFTER_S = 600
_REOPEN_PATIENCE_S = 5
"""How long the port of a ready service may be closed, as while a development server reloads."""
_POLL_S = 0.1


@dataclass(frozen=True, slots=True)
class Visit:
    """A visit is one request to a preview."""

    preview: Preview
    address: str | None
    is_admitted: Callable[[Sandbox], bool]
    """Says whether the sandbox, as it is by then, still lets the visitor in."""


@dataclass(slots=True)
class _Wake:
    """A wake is the latest attempt to resume a sandbox for its visitors."""

    session_id: str
    """The sandbox's latest session after the attempt, which is an old one if that failed."""
    pause_s: float
    """How long after it the next must wait, unless it has `served` and then stopped gracefully."""
    ended_at: float = field(default_factory=time.monotonic)
    served: bool = False


@dataclass(eq=False)
class Waker:
    """Holds the visits that a sandbox's service cannot take yet, and resumes it for them."""

    _settings: Settings
    _audit: AuditLog
    _background: Background
    _sessions: Sessions
    _sandboxes: Sandboxes
    _services: Services

    def __post_init__(self) -> None:
        self._held = Counter[str]()
        self._waking: dict[str, asyncio.Task[bool]] = {}
        self._latest: dict[str, _Wake] = {}

    async def hold(self, visit: Visit) -> None:
        """Return once a visit has nothing more to wait for, or would be refused.

        This raises CapacityError if too many are held, TimeoutError after `previews.wait`, and
        UnavailableError with the code `wake_failed` or `service_failed`. If it is cancelled, a wake
        that has begun goes on.
        """
        with self._place(visit.preview.sandbox_id):
            async with asyncio.timeout(self._settings.previews.wait / SECOND_MS):
                while sandbox := self._awaited_by(visit):
                    if live := self._sessions.serving(sandbox):
                        if await self._wait_for_service(sandbox, live, visit.preview.port):
                            return
                        await asyncio.sleep(_POLL_S)
                    elif not await asyncio.shield(self._shared_wake(sandbox, visit)):
                        raise UnavailableError("It could not be woken.", code="wake_failed")

    def would_serve(self, sandbox: Sandbox, port: int) -> bool:
        """Say whether a port that takes no visits has a service, or perhaps a paused process."""
        if sandbox.config.service_on(port):
            return True
        if live := self._sessions.live.get(sandbox.session_id):
            return live.record.is_paused or (live.closed.done() and live.record.pausable)
        return sandbox.config.pausable and self._sandboxes.is_paused(sandbox)

    async def finish(self) -> None:
        """Wait for the wakes under way, so that none boots a session behind a server's shutdown."""
        await self._background.wait()

    async def forget_old_wakes(self) -> None:
        recent = time.monotonic() - _FORGET_AFTER_S
        self._latest = {key: each for key, each in self._latest.items() if each.ended_at > recent}

    @contextlib.contextmanager
    def _place(self, sandbox_id: str) -> Iterator[None]:
        if self._held[sandbox_id] >= MAX_HELD_OF_ONE or self._held.total() >= MAX_HELD_OF_ALL:
            raise CapacityError("Too many visits are waiting.")
        self._held[sandbox_id] += 1
        try:
            yield
        finally:
            self._held -= Counter([sandbox_id])

    def _awaited_by(self, visit: Visit) -> Sandbox | None:
        """Return a visit's sandbox, if it is worth the wait and the visitor may reach its port."""
        sandbox, port = self._sandboxes.by_id(visit.preview.sandbox_id), visit.preview.port
        if sandbox and port in sandbox.config.ports and self.would_serve(sandbox, port):
            return sandbox if visit.is_admitted(sandbox) else None
        return None

    async def _wait_for_service(self, sandbox: Sandbox, live: LiveSession, port: int) -> bool:
        """Wait for a port to open. Return False if the session or the service stops first."""
        with live.keep_alive.in_use(), contextlib.suppress(SandboxStoppedError, NotFoundError):
            for _ in range(round(_REOPEN_PATIENCE_S / _POLL_S)):
                await self._services.wait_for_port(sandbox, port)
                if await is_listening(live, port):
                    if wake := self._latest.get(sandbox.id):
                        wake.served = True
                    break
                await asyncio.sleep(_POLL_S)
            return self._sessions.serving(sandbox) is not None
        return False

    def _shared_wake(self, sandbox: Sandbox, visit: Visit) -> asyncio.Task[bool]:
        if sandbox.id not in self._waking:
            self._waking[sandbox.id] = self._background.start(self._wake(sandbox, visit))
        return self._waking[sandbox.id]

    async def _wake(self, sandbox: Sandbox, visit: Visit) -> bool:
        """Resume a sandbox once any stop or boot of it is over. Return False if that fails."""
        try:
            async with self._sandboxes.settled(sandbox.project, sandbox.name):
                current = self._awaited_by(visit)
            if current is None or self._sessions.serving(current):
                return True
            pause_s = self._next_pause_s(current)
            return pause_s is not None and await self._resume(current, visit, pause_s)
        except PinfoldError:
            return self._awaited_by(visit) is None
        finally:
            del self._waking[sandbox.id]

    def _next_pause_s(self, sandbox: Sandbox) -> float | None:
        """Return the pause to follow the next wake, or None if the last one's is not over."""
        wake, ending = self._latest.get(sandbox.id), self._sandboxes.session_of(sandbox).ending
        if wake is None or wake.session_id != sandbox.session_id:
            return FIRST_PAUSE_S
        if wake.served and ending and ending.reason.code in GRACEFUL:
            return FIRST_PAUSE_S
        if time.monotonic() < wake.ended_at + wake.pause_s:
            return None
        return min(2 * wake.pause_s, LONGEST_PAUSE_S)

    async def _resume(self, sandbox: Sandbox, visit: Visit, pause_s: float) -> bool:
        status = 200
        try:
            sandbox, has_booted = await self._sandboxes.resume(sandbox.project, sandbox.name)
            if live := self._sessions.serving(sandbox):
                live.keep_alive.note_use()
            if not has_booted:
                return True
        except PinfoldError as error:
            status = error.status
            log.warning("%s/%s was not woken: %s", sandbox.project, sandbox.name, error.message)
        except Exception:
            status = 500
            log.exception("%s/%s was not woken", sandbox.project, sandbox.name)
        has_no_service = not sandbox.config.service_on(visit.preview.port)
        served = status == 200 and has_no_service
        self._latest[sandbox.id] = _Wake(sandbox.session_id, pause_s, served=served)
        self._audit.record(_audit_record(sandbox, visit, status))
        return status == 200


def _audit_record(sandbox: Sandbox, visit: Visit, status: int) -> AuditRecord:
    return AuditRecord(
        time=now_ms(),
        action="sandbox.wake",
        status=status,
        subject=VISITOR,
        project=sandbox.project,
        address=visit.address,
        target=sandbox.name,
        sandbox=sandbox.name,
        detail=str(visit.preview.port),
    )
