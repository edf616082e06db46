"""Admission decides whether a session fits, by what sessions use rather than by their limits."""

import asyncio
import contextlib
from collections import deque
from collections.abc import AsyncIterator, Callable, Iterable
from dataclasses import dataclass
from typing import NamedTuple

from pinfold.control.capacity.quotas import Quotas
from pinfold.control.concurrency import cancellable
from pinfold.control.settings import Settings
from pinfold.host.cgroups.envelope import Envelope
from pinfold.model.errors import CapacityError
from pinfold.model.machine.capacity import Load
from pinfold.model.machine.engines import EngineName
from pinfold.model.machine.execution import Resources
from pinfold.model.records import SandboxConfig, Session
from pinfold.model.units import GIB, MIB, SECOND_MS, format_size

_FULL = 0.9
"""The share of each limit that new sessions may fill. The rest lets running ones grow."""
_FULL_FOR_POOL = 0.8
"""The share that the warm pool may fill. It is lower, so the pool boots nothing only to drop it."""
MAX_WAITING = 1024
MAX_WAITING_OF_PROJECT = 256
_RECHECK_S = 0.05
"""How often waiting requests are retried, since nothing announces that memory has been freed."""


@dataclass(frozen=True, slots=True)
class _Need:
    """A need is an amount of the memory and the processes that all sandboxes share."""

    memory: int = 0
    processes: int = 0

    def plus(self, other: "_Need", times: int = 1) -> "_Need":
        return _Need(self.memory + other.memory * times, self.processes + other.processes * times)


_BOOT: dict[EngineName, _Need] = {"container": _Need(8 * MIB, 8), "microvm": _Need(192 * MIB, 32)}
"""What is set aside for a boot on each engine, until a measurement can show what it took."""
_PLENTY = _Need(GIB, 2048)
"""The spare room above which admission trusts its last measurement and takes no new one."""


@dataclass(frozen=True, slots=True)
class Occupancy:
    """The occupancy says how full the server is at one moment."""

    load: Load
    sessions: int
    waiting: int
    shortage: str | None
    """The reason why a new container would have to wait, if it would."""


class _Waiter(NamedTuple):
    """A waiter is one request that waits in line for room to start a session."""

    take: Callable[[], bool]
    served: asyncio.Future[None]


class WaitingLine:
    """Requests wait here for room. Projects take turns, and each is first in, first out."""

    def __init__(self) -> None:
        self._lines: dict[str, deque[_Waiter]] = {}
        """Each project's waiting requests, with the projects in the order of their turns."""
        self._recheck: asyncio.TimerHandle | None = None

    def __len__(self) -> int:
        return sum(map(len, self._lines.values()))

    async def wait(self, project: str, take: Callable[[], bool], patience_s: float) -> None:
        """Queue a request, and wait until its `take` succeeds or `patience_s` has passed.

        A full line returns at once. No outcome raises, so `take` must record its own success.
        """
        if len(self) >= MAX_WAITING or len(self._lines.get(project, ())) >= MAX_WAITING_OF_PROJECT:
            return
        waiter = _Waiter(take, asyncio.get_running_loop().create_future())
        self._lines.setdefault(project, deque()).append(waiter)
        try:
            self._recheck_soon()
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(patience_s):
                    await cancellable(asyncio.shield(waiter.served))
        finally:
            if not waiter.served.done():
                self._remove(project, waiter)

    def advance(self) -> None:
        """Serve the waiters that fit. None overtakes, or a large request would starve."""
        while self._lines:
            project, line = next(iter(self._lines.items()))
            if not line[0].take():
                self._recheck_soon()
                return
            line[0].served.set_result(None)
            self._lines[project] = self._lines.pop(project)
            self._remove(project, line[0])

    def _remove(self, project: str, waiter: _Waiter) -> None:
        self._lines[project].remove(waiter)
        if not self._lines[project]:
            del self._lines[project]

    def _recheck_soon(self) -> None:
        def recheck() -> None:
            self._recheck = None
            self.advance()

        self._recheck = self._recheck or asyncio.get_running_loop().call_later(_RECHECK_S, recheck)


class Admission:
    """Reserves a place for each session, by counts and measurements that it keeps in memory."""

    def __init__(
        self, settings: Settings, envelope: Envelope, quotas: Quotas, shortage: asyncio.Event
    ) -> None:
        self._settings = settings
        self._envelope = envelope
        self.quotas = quotas
        self._is_short = shortage
        """Setting this event makes the warm pool give up its sessions."""
        self._line = WaitingLine()
        self._sessions = 0
        """The number of sessions that are booting or live."""
        self._dumps = 0
        self._booting = self._unmeasured = _Need()
        """The room set aside for current boots, and for those that `_load` does not yet show."""
        self._load = self._envelope.measure()

    @contextlib.asynccontextmanager
    async def admitted(
        self, project: str, config: SandboxConfig, *, extra_bytes: int = 0
    ) -> AsyncIterator[None]:
        """Reserve a session's place before any work is done, waiting for room. Raise if none comes.

        If the block succeeds the session is live, and keeps the place until its `release`.
        `extra_bytes` is the memory that it is known to take beyond that of a boot.
        """
        need, has_place = _BOOT[config.engine].plus(_Need(extra_bytes)), False

        def take() -> bool:
            nonlocal has_place
            if self._at_session_limit():
                return False
            if self._lacking(need, _FULL):
                self._is_short.set()
                return False
            has_place = True
            self._sessions += 1
            self._begin_boot(need)
            return True

        self.quotas.require_storage(project)
        self.quotas.claim(project, config.resources)
        try:
            # No session overtakes: while others wait, whatever room there is belongs to them.
            if self._line or not take():
                await self._line.wait(project, take, self._settings.capacity.wait / SECOND_MS)
            if not has_place:
                why = self._shortage(need) or f"{len(self._line):,} sandboxes are waiting to start."
                raise CapacityError(f"The server is full. {why}", code="at_capacity")
            yield
        except BaseException:
            self.quotas.release(project, config.resources)
            self._sessions -= has_place
            raise
        finally:
            if has_place:
                self._end_boot(need)

    @contextlib.asynccontextmanager
    async def admitted_briefly(self, engine: EngineName) -> AsyncIterator[None]:
        """Set memory aside for a throwaway session, which never waits and is never refused.

        Its caller may hold a running sandbox's lock, so a wait could hold up the very stop that
        would make room.
        """
        self._begin_boot(_BOOT[engine])
        try:
            yield
        finally:
            self._end_boot(_BOOT[engine])

    @contextlib.asynccontextmanager
    async def room_for_dump(self, least_bytes: int, most_bytes: int) -> AsyncIterator[int]:
        """Set memory aside while a dump is written, and yield how much that may take.

        As with a throwaway session, its caller holds a running sandbox's lock. So it waits only for
        other dumps, and takes no place in the line.
        """
        while self._lacking(_Need(least_bytes), _FULL):
            self._is_short.set()
            if not self._dumps:
                raise CapacityError(
                    f"The server has no room for a copy of its {format_size(least_bytes)} of "
                    f"memory. {self._lack(_Need(least_bytes), _FULL)}",
                    code="at_capacity",
                )
            await asyncio.sleep(_RECHECK_S)
        while most_bytes > least_bytes and self._lack(_Need(most_bytes), _FULL):
            most_bytes = max(most_bytes * 3 // 4, least_bytes)
        self._dumps += 1
        self._begin_boot(need := _Need(most_bytes))
        try:
            yield most_bytes
        finally:
            self._dumps -= 1
            self._end_boot(need)

    async def rehearse(self, project: str, config: SandboxConfig) -> None:
        """Wait or be refused as a new session would, then release the place at once."""
        async with self.admitted(project, config):
            pass
        self.release(project, config.resources)

    def adopt(self, session: Session) -> None:
        """Give a place to a session that an earlier server admitted, even past the limits."""
        self._sessions += 1
        self.quotas.add(session.project, session.resources)

    def release(self, project: str, resources: Resources) -> None:
        """Free the place of a session that was live, and pass it to whoever waits."""
        self.quotas.release(project, resources)
        self._sessions -= 1
        self._line.advance()

    def has_spare_room(self, boots: Iterable[EngineName]) -> bool:
        """Say whether the pool may boot on these engines without taking anyone's room."""
        need = _Need()
        for engine in boots:
            need = need.plus(_BOOT[engine])
        return not (self._line or self._at_session_limit() or self._lacking(need, _FULL_FOR_POOL))

    def occupancy(self) -> Occupancy:
        self._measure()
        shortage = self._shortage(_BOOT["container"])
        return Occupancy(self._load, self._sessions, len(self._line), shortage)

    async def enforce_capacity(self) -> None:
        """Reapply the limits that all sandboxes share, and empty the pool if usage is near them."""
        await asyncio.to_thread(self._envelope.enforce)
        self._measure()
        if self._lack(_Need(), _FULL):
            self._is_short.set()

    def _begin_boot(self, need: _Need) -> None:
        self._booting, self._unmeasured = self._booting.plus(need), self._unmeasured.plus(need)

    def _end_boot(self, need: _Need) -> None:
        self._booting = self._booting.plus(need, -1)
        self._line.advance()

    def _shortage(self, need: _Need) -> str | None:
        return self._at_session_limit() or self._lack(need, _FULL)

    def _at_session_limit(self) -> str | None:
        if self._sessions < (most := self._settings.limits.sessions):
            return None
        return (
            f"Running sandboxes are at its limit of {most:,}. Stop some, or raise "
            "limits.sessions in config.toml."
        )

    def _lacking(self, need: _Need, full: float) -> bool:
        if not self._lack(need.plus(_PLENTY), full):
            return False
        self._measure()
        return bool(self._lack(need, full))

    def _measure(self) -> None:
        self._load, self._unmeasured = self._envelope.measure(), self._booting

    def _lack(self, need: _Need, full: float) -> str | None:
        """Describe the limit that `need` would come too near, or return None if it fits.

        The message omits current usage, which would reveal other projects' activity.
        """
        load, need = self._load, need.plus(self._unmeasured)
        if load.memory + need.memory > load.memory_limit * full:
            return (
                f"Sandboxes leave too little of their {format_size(load.memory_limit)} of memory "
                "(capacity.memory in config.toml). Stop some, or try again later."
            )
        if load.processes + need.processes > load.process_limit * full:
            return (
                f"Sandboxes leave too few of their {load.process_limit:,} processes "
                "(capacity.processes in config.toml). Stop some, or try again later."
            )
        # The server and the host run in the reserve, so some of it is always in use.
        if load.host_available - need.memory < load.reserve * (0.5 + _FULL - full):
            return "The machine is short of memory. Stop sandboxes or other programs on it."
        return None
