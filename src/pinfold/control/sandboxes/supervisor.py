"""The supervisor ends the sessions that are overdue, crashed, over a limit or out of disk."""

import asyncio
import contextlib
import dataclasses
import logging
from collections.abc import Mapping
from typing import Any

from pinfold.control.catalog import Catalog
from pinfold.control.concurrency import Background, KeyedLocks
from pinfold.control.sandboxes.service import Sandboxes
from pinfold.control.sessions.clock import Clock
from pinfold.control.sessions.live import LiveSession
from pinfold.control.sessions.registry import Sessions
from pinfold.control.sessions.stop import crashed
from pinfold.control.storage.mounts import past_limit
from pinfold.host.cgroups.killer import Kill, Shortage
from pinfold.host.network import Network
from pinfold.host.storage import Storage
from pinfold.model.errors import NotFoundError, PinfoldError
from pinfold.model.records import Reason, Session
from pinfold.model.units import format_size, now_ms

log = logging.getLogger(__name__)

_RETRY_S = 10
_SHORTEST_NAP_S = 0.25
_LONGEST_NAP_S = 60
"""The longest sleep, since the loop's clock stands still in a suspend and deadlines do not."""
_DISK_FULL = Reason(
    "disk_full", "The server's disk was nearly full, so it was stopped to protect stored files."
)
_USED_UP = "that all sandboxes share ran out, and this sandbox used the most, so"
_MEMORY_ADVICE = "A higher limit for it would not help. Use less, or stop other sandboxes."
_KILLED: dict[Shortage, Reason] = {
    "memory": Reason(
        "out_of_memory",
        f"The memory {_USED_UP} its largest processes were killed. {_MEMORY_ADVICE}",
    ),
    "processes": Reason(
        "process_limit",
        f"The processes and threads {_USED_UP} the command that had the most was killed. "
        "Start fewer, or stop other sandboxes.",
    ),
    "sockets": Reason(
        "out_of_memory",
        "The sandbox's connections held more unread data than it may have in memory, so its "
        "largest processes were killed. Accept, read or close connections sooner.",
    ),
}
_MACHINE_KILLED = Reason("out_of_memory", f"The memory {_USED_UP} it was killed. {_MEMORY_ADVICE}")
_HOARDED = Reason(
    "out_of_memory",
    f"The memory {_USED_UP} it was stopped. It held that in /dev/shm or other shared memory, which "
    "nothing else frees.",
)


def explain_kill(sessions: Mapping[str, LiveSession], shortage: asyncio.Event, kill: Kill) -> None:
    """Record why the host kills a session's processes, which its guest cannot know.

    This also empties the warm pool, and ends a microVM or a session with no command to kill.
    """
    shortage.set()
    if (live := sessions.get(kill.session)) is None or live.killed.done():
        return
    reason = _KILLED[kill.shortage]
    if live.record.engine == "microvm":
        live.killed.set_result(_MACHINE_KILLED if kill.shortage == "memory" else reason)
    elif kill.commands:
        live.blame(kill.commands, reason)
    else:
        live.killed.set_result(_HOARDED)


@dataclasses.dataclass(frozen=True, slots=True)
class Supervisor:
    """Watches each running session's deadline, guest and disks, and ends it when it must."""

    _catalog: Catalog
    _volumes: Storage
    _network: Network
    _background: Background
    _locks: KeyedLocks
    _clock: Clock
    _sessions: Sessions
    _sandboxes: Sandboxes
    _ending: set[str] = dataclasses.field(default_factory=set)

    def end(self, session: Session, reason: Reason, *, failed: bool = False) -> None:
        """End a session in the background, retrying until it works. The first reason is kept."""
        if session.id not in self._ending:
            self._ending.add(session.id)
            self._background.start(self._end(session, reason, failed))

    async def watch_sessions(self, started: asyncio.Queue[LiveSession]) -> None:
        """Enforce the deadline of each session that is put in the queue, and end it if it dies."""
        while True:
            self._background.start(self._watch(await started.get()))

    async def _watch(self, live: LiveSession) -> None:
        keep_alive = live.keep_alive
        while not _is_over(live):
            # This is taken first, so that a need that is added during an extension is not missed.
            wakers: list[asyncio.Future[Any]] = [keep_alive.changed, self._clock.stepped]
            try:
                await self._enforce_deadline(live)
            except Exception:
                if now_ms() >= live.record.deadline:
                    self.end(live.record, keep_alive.reason_to_stop())
                    return
            wakers += [live.closed, live.killed]
            await asyncio.wait(wakers, timeout=_nap_s(live), return_when=asyncio.FIRST_COMPLETED)
        if live.killed.done():
            self.end(live.record, live.killed.result())
            return
        # After a stop on request, this waits for that, and has nothing to do unless it failed.
        async with self._locks.hold(live.record.project, live.record.sandbox_name):
            if live.record.id in self._sessions.live:
                self.end(live.record, crashed(live.closed.result()), failed=True)

    async def _enforce_deadline(self, live: LiveSession) -> None:
        """Extend a session if its use needs that, or else stop it if its time is up."""
        keep_alive, session = live.keep_alive, live.record
        if keep_alive.idle_ms and (carried := await self._network.carried_bytes(session.id)):
            keep_alive.note_traffic(carried)
        stepped = self._clock.stepped
        more_ms, is_overdue = keep_alive.extension_ms(), keep_alive.is_overdue()
        if not (more_ms or is_overdue):
            return
        # The deadline may only seem near because the clock has been stepped. That is checked after
        # the clock was read, or a step in between would use up the session's whole time.
        with contextlib.suppress(PinfoldError):
            await self._clock.follow()
        if stepped.done() or _is_over(live):
            return
        if more_ms:
            await self._sandboxes.extend(session.project, session.id, more_ms)
        else:
            await self._sandboxes.stop_if_overdue(live)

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

    async def enforce_disk_limits(self) -> None:
        """End the sessions that are past a disk limit, or all if the server's disk is full."""
        volumes, read = self._volumes, self._catalog.read
        await volumes.maintain()
        running = {key: live for key, live in self._sessions.live.items() if _can_write(live)}
        if running and volumes.room().level == "critical":
            for live in running.values():
                self._end_at_once(live, _DISK_FULL)
            return
        for live in running.values():
            session = live.record
            if session.volume and await self._over_limit(session.volume):
                limit = format_size(session.resources.disk_bytes)
                message = (
                    f"Its files grew past its disk limit of {limit}. Resume it and delete some."
                )
                self._end_at_once(live, Reason("disk_limit", message))
        for mount in read.mounts.all(read.mounts.c.lease.is_not(None)) if running else ():
            is_over = mount.session_id in running and await self._over_limit(mount.volume)
            if is_over and (drive := read.drives.first(id=mount.drive_id)):
                self._end_at_once(running[mount.session_id], past_limit(drive))

    def _end_at_once(self, live: LiveSession, reason: Reason) -> None:
        """End a session, or if it is stopping already, take away its services' grace."""
        if not live.record.ending:
            self.end(live.record, reason)
        elif not live.killed.done():
            live.killed.set_result(reason)

    async def _over_limit(self, volume: str) -> bool:
        with contextlib.suppress(NotFoundError):
            return await self._volumes.over_limit(volume)
        return False


def _is_over(live: LiveSession) -> bool:
    return live.closed.done() or live.killed.done()


def _can_write(live: LiveSession) -> bool:
    """Say whether a session's disks need watching. Its services may take minutes to stop."""
    return not live.record.ending or bool(live.stop_services and not _is_over(live))


def _nap_s(live: LiveSession) -> float:
    """Return how long to sleep: less as the deadline nears, so that an extension comes in time."""
    left_s = (live.record.deadline - now_ms()) / 1000
    return min(max(left_s / 4, _SHORTEST_NAP_S), _LONGEST_NAP_S, max(left_s, 0.001))
