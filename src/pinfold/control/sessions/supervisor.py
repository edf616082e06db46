"""Ends the sessions that nobody asked to end: overdue, crashed, over a limit or out of disk."""

import asyncio
import contextlib
import logging

from pinfold.control.catalog import Tables
from pinfold.control.clock import Clock
from pinfold.control.context import Context
from pinfold.control.sandboxes.service import Sandboxes, crashed
from pinfold.control.sessions.live import LiveSession
from pinfold.control.sessions.registry import Sessions
from pinfold.control.storage.mounts import past_limit
from pinfold.host.engines.contract import Instance
from pinfold.model.errors import NotFoundError, PinfoldError
from pinfold.model.records import Reason, Session
from pinfold.model.sequence import next_in_sequence
from pinfold.model.units import format_duration, format_size, now_ms

log = logging.getLogger(__name__)

_PATROL_S = 1
_RETRY_S = 10
_SHORTEST_NAP_S = 0.25
_LONGEST_NAP_S = 60
"""The loop's clock stands still while the machine is suspended, and deadlines do not."""
_DISK_FULL = Reason(
    "disk_full", "The server's disk was nearly full, so it was stopped to protect stored files."
)


def timed_out(session: Session) -> Reason:
    return Reason("timeout", f"It reached its timeout of {format_duration(session.timeout_ms)}.")


class Supervisor:
    def __init__(
        self, context: Context, sessions: Sessions, sandboxes: Sandboxes, clock: Clock
    ) -> None:
        self._clock = clock
        self._clock_turn = asyncio.Lock()
        self._clock_seen_at = next_in_sequence()
        self._context = context
        self._sessions = sessions
        self._sandboxes = sandboxes
        self._ending: set[str] = set()
        sessions.on_running = self._watch

    def end(self, session: Session, reason: Reason, *, failed: bool = False) -> None:
        """See to it in the background, trying until it works. An earlier reason stands."""
        if session.id not in self._ending:
            self._ending.add(session.id)
            self._context.background.start(self._end(session, reason, failed))

    async def patrol(self) -> None:
        while True:
            await asyncio.sleep(_PATROL_S)
            try:
                await self.follow_clock()
                await self._context.host.volumes.maintain()
                await self._check_disks()
            except (OSError, PinfoldError):
                log.exception("the disks could not be checked")

    async def follow_clock(self) -> None:
        """If the clock has been stepped, move running sessions' times by as much.

        Their deadlines then come when they would have. A jump ahead would otherwise stop them all.
        """
        async with self._clock_turn:
            earlier, self._clock_seen_at = self._clock_seen_at, next_in_sequence()
            if not (step_ms := self._clock.observe()):
                return

            def shift(tables: Tables) -> None:
                for session in tables.sessions.all(tables.sessions.c.volume.is_not(None)):
                    is_by_new_clock = abs(session.created_at - now_ms()) < abs(step_ms) / 2
                    if session.sequence < earlier or not is_by_new_clock:
                        tables.sessions.update(session.id, created_at=session.created_at + step_ms)

            await self._context.catalog.write(shift)
            for session_id, live in self._sessions.live.items():
                if not live.record.ending:
                    self._sessions.reload(session_id)

    def _watch(self, live: LiveSession, instance: Instance) -> None:
        self._context.background.start(self._watch_session(live, instance.guest.closed))

    async def _watch_session(self, live: LiveSession, closed: asyncio.Future[str]) -> None:
        while not closed.done():
            left_s = (live.record.deadline - now_ms()) / 1000
            # Ever more often towards the deadline, so that the lease is renewed in good time.
            nap_s = min(max(left_s / 4, _SHORTEST_NAP_S), _LONGEST_NAP_S, max(left_s, 0.001))
            await asyncio.wait([closed], timeout=nap_s)
            if not closed.done():
                with contextlib.suppress(PinfoldError):
                    await self.follow_clock()
            if not closed.done() and await self._renew(live):
                continue
            session = live.record
            if not closed.done() and now_ms() >= session.deadline:
                try:
                    await self._sandboxes.stop_if_overdue(
                        session.project, session.id, timed_out(session)
                    )
                except Exception:
                    self.end(session, timed_out(session))
                    return
        # Also after a stop on request, which then waits its turn and retries one that failed.
        self.end(live.record, crashed(closed.result()), failed=True)

    async def _renew(self, live: LiveSession) -> bool:
        """Extend the session if its commands or terminals need that, and return whether it was."""
        if more_ms := live.lease.extension_ms(session := live.record):
            with contextlib.suppress(PinfoldError):
                await self._sandboxes.extend(session.project, session.id, more_ms)
                return True
        return False

    async def _end(self, session: Session, reason: Reason, failed: bool) -> None:
        try:
            while True:
                try:
                    await self._sandboxes.stop(session.project, session.id, reason, failed=failed)
                    return
                except Exception:
                    if not self._is_active(session):
                        return
                    log.exception("session %s cannot be ended yet; its files are kept", session.id)
                await asyncio.sleep(_RETRY_S)
        finally:
            self._ending.discard(session.id)

    def _is_active(self, session: Session) -> bool:
        with contextlib.suppress(NotFoundError):
            return self._sessions.get(session.project, session.id).volume is not None
        return False

    async def _check_disks(self) -> None:
        volumes, read = self._context.host.volumes, self._context.catalog.read
        running = {
            key: live.record for key, live in self._sessions.live.items() if not live.record.ending
        }
        if running and volumes.room().level == "critical":
            for session in running.values():
                self.end(session, _DISK_FULL)
            return
        for session in running.values():
            if session.volume and await self._over_limit(session.volume):
                limit = format_size(session.resources.disk_bytes)
                message = (
                    f"Its files grew past its disk limit of {limit}. Resume it and delete some."
                )
                self.end(session, Reason("disk_limit", message))
        for mount in read.mounts.all(read.mounts.c.lease.is_not(None)) if running else ():
            if mount.session_id in running and await self._over_limit(mount.volume):
                self.end(running[mount.session_id], past_limit(read.drives.one(id=mount.drive_id)))

    async def _over_limit(self, volume: str) -> bool:
        with contextlib.suppress(NotFoundError):
            return await self._context.host.volumes.over_limit(volume)
        return False
