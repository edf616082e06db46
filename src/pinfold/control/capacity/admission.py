"""Whether the machine has room for another session: by what sessions use, not what they may."""

import asyncio
import contextlib
import functools
import logging
from collections.abc import AsyncIterator, Callable, Iterable, Mapping
from dataclasses import dataclass

from pinfold.control.capacity.queue import WaitingLine
from pinfold.control.capacity.quotas import Quotas, require_storage
from pinfold.control.context import Context
from pinfold.control.sessions.live import LiveSession
from pinfold.host.cgroups.killer import Kill, Shortage
from pinfold.model.capacity import Load
from pinfold.model.engines import EngineName
from pinfold.model.errors import CapacityError
from pinfold.model.execution import Resources
from pinfold.model.records import Reason, SandboxConfig, Session
from pinfold.model.units import GIB, MIB, SECOND_MS, format_size

log = logging.getLogger(__name__)

_FULL = 0.9
"""Of each limit. The rest is for running sandboxes to grow into."""
_FULL_FOR_BLANKS = 0.8
"""Lower, so that the pool does not boot what it would next be asked to drop."""
_PATROL_S = 1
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


@dataclass(frozen=True, slots=True)
class _Need:
    memory: int = 0
    processes: int = 0

    def plus(self, other: "_Need", times: int = 1) -> "_Need":
        return _Need(self.memory + other.memory * times, self.processes + other.processes * times)


_BOOT: dict[EngineName, _Need] = {"container": _Need(8 * MIB, 8), "microvm": _Need(192 * MIB, 32)}
"""Set aside for a boot, until a measurement can show what it took."""
_PLENTY = _Need(GIB, 2048)
"""With this much to spare, the patrol's last measurement will do."""


@dataclass(frozen=True, slots=True)
class Occupancy:
    load: Load
    sessions: int
    waiting: int
    shortage: str | None
    """Why a container would have to wait."""


class Admission:
    def __init__(self, context: Context, live: Mapping[str, LiveSession]) -> None:
        self._context = context
        self._envelope = context.host.envelope
        self._live = live
        self._line = WaitingLine()
        self._sessions = 0
        """Booting or live."""
        self._booting = self._unmeasured = _Need()
        """The second also has the boots that have finished since `_load` was measured."""
        self._load = self._envelope.measure()
        self.quotas = Quotas(context)
        self.on_shortage: Callable[[], None] = lambda: None
        """Asks the warm pool to give up its blanks."""

    @contextlib.asynccontextmanager
    async def admitted(self, project: str, config: SandboxConfig) -> AsyncIterator[None]:
        """Holds a session's place from before any work is done for it.

        If the block succeeds the session is live, and keeps the place until it has `ended`.
        """
        require_storage(self._context, project)
        need, has_place = _BOOT[config.engine], False

        def take() -> bool:
            nonlocal has_place
            has_place = self._take(need)
            return has_place

        self.quotas.claim(project, config.resources)
        try:
            # No overtaking: while others wait, whatever room there is belongs to them.
            if self._line or not take():
                await self._line.wait(
                    project, take, self._context.settings.capacity.wait / SECOND_MS
                )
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
                self._booting = self._booting.plus(need, -1)
                self._line.advance()

    async def rehearse(self, project: str, config: SandboxConfig) -> None:
        """Wait or be refused as a new sandbox would, but keep no place."""
        self.quotas.require_sandbox(project)
        async with self.admitted(project, config):
            pass
        self._release(project, config.resources)

    def ended(self, session: Session) -> None:
        """Once for each session that was live."""
        self._release(session.project, session.resources)

    def count_adopted(self) -> None:
        """After recovery, before anything is admitted."""
        self._sessions = len(self._live)
        self.quotas.recount(live.record for live in self._live.values())

    def has_spare_room(self, boots: Iterable[EngineName]) -> bool:
        """For blank sessions, which nobody is waiting for."""
        need = _Need()
        for engine in boots:
            need = need.plus(_BOOT[engine])
        return not (self._line or self._at_session_limit() or self._lacking(need, _FULL_FOR_BLANKS))

    def occupancy(self) -> Occupancy:
        self._measure()
        shortage = self._shortage(_BOOT["container"])
        return Occupancy(self._load, self._sessions, len(self._line), shortage)

    async def patrol(self, end: Callable[[Session, Reason], None]) -> None:
        self._context.host.hog_killer.on_kill = functools.partial(self._explain, end)
        while True:
            try:
                await asyncio.to_thread(self._envelope.enforce)
                self._measure()
                if self._lack(_Need(), _FULL):
                    self.on_shortage()
            except OSError:
                log.exception("the sandboxes' cgroup could not be checked")
            await asyncio.sleep(_PATROL_S)

    def _explain(self, end: Callable[[Session, Reason], None], kill: Kill) -> None:
        """To the guest it was a kill like any other, so only the server can say why."""
        self.on_shortage()
        if (live := self._live.get(kill.session)) is None:
            return
        reason = _KILLED[kill.shortage]
        if live.record.engine == "microvm":
            end(live.record, _MACHINE_KILLED if kill.shortage == "memory" else reason)
        elif kill.commands:
            live.blame(kill.commands, reason)
        else:
            end(live.record, _HOARDED)

    def _take(self, need: _Need) -> bool:
        if self._at_session_limit():
            return False
        if self._lacking(need, _FULL):
            self.on_shortage()
            return False
        self._sessions += 1
        self._booting, self._unmeasured = self._booting.plus(need), self._unmeasured.plus(need)
        return True

    def _release(self, project: str, resources: Resources) -> None:
        self.quotas.release(project, resources)
        self._sessions -= 1
        self._line.advance()

    def _shortage(self, need: _Need) -> str | None:
        return self._at_session_limit() or self._lack(need, _FULL)

    def _at_session_limit(self) -> str | None:
        if self._sessions < (most := self._context.settings.limits.sessions):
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
        """By the last measurement. It names limits alone: use would tell of other projects."""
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
        # The server and the host live on the reserve, so some of it is always in use.
        if load.host_available - need.memory < load.reserve * (0.5 + _FULL - full):
            return "The machine is short of memory. Stop sandboxes or other programs on it."
        return None
