"""This module saves a running session's processes, for a pause, a snapshot or a fork."""

import contextlib
import dataclasses
from collections.abc import AsyncIterator, Mapping

from pinfold.control.capacity.admission import Admission
from pinfold.control.catalog import Catalog
from pinfold.control.commands.copies import save_commands
from pinfold.control.commands.history import CommandHistory
from pinfold.control.sessions.engines import require_pausing
from pinfold.control.sessions.live import LiveSession
from pinfold.control.settings import Settings
from pinfold.control.storage.memories import Memories
from pinfold.control.storage.mounts import Mounts
from pinfold.control.storage.reclaim import Reclaimer
from pinfold.control.storage.snapshots import Snapshots
from pinfold.host.engines.contract import Instance
from pinfold.host.engines.pausing import DumpError
from pinfold.host.machine import Host
from pinfold.host.threads import in_thread
from pinfold.model.errors import ConflictError, InvalidRequestError
from pinfold.model.records import Command, Memory, Sandbox, SavedMount, Session, new_id
from pinfold.model.units import GIB, MIB

_OVERHEAD_BYTES = 32 * MIB
_HEADROOM_BYTES = GIB
"""What a dump may take beyond twice the memory in use, as for deleted files that are open."""


@dataclasses.dataclass(frozen=True, slots=True)
class Saver:
    """Dumps a session together with its commands. Callers hold the sandbox's lock."""

    _settings: Settings
    _catalog: Catalog
    _host: Host
    _reclaimer: Reclaimer
    _admission: Admission
    _history: CommandHistory
    _mounts: Mounts
    _snapshots: Snapshots
    _memories: Memories
    _instances: Mapping[str, Instance]

    @contextlib.asynccontextmanager
    async def killed(self, live: LiveSession) -> AsyncIterator[Memory]:
        """Store a session's processes, and only then kill them. The block records the memory.

        If anything fails before the block, they run on.
        """
        self._require_savable(live.record)
        async with contextlib.AsyncExitStack() as stack:
            async with (
                contextlib.AsyncExitStack() as plain,
                self._held(live, new_id("snap"), plain) as memory,
            ):
                memory = await stack.enter_async_context(self._memories.stored(memory))
                self._instances[live.record.id].kill()
                live.pause_commands()
            yield memory

    @contextlib.asynccontextmanager
    async def copied(
        self, live: LiveSession, snapshot_id: str
    ) -> AsyncIterator[tuple[str, int, Memory]]:
        """Copy the files and the processes of a session at one instant, and let it run on.

        This yields the volume, its size, and the memory, which is open but not stored.
        """
        self._require_savable(session := live.record)
        require_copyable(self._mounts.to_save(session.id))
        memories: list[Memory] = []

        @contextlib.asynccontextmanager
        async def hold_still() -> AsyncIterator[None]:
            async with self._held(live, snapshot_id, plain) as memory:
                memories.append(memory)
                yield

        async with (
            contextlib.AsyncExitStack() as plain,
            self._snapshots.copy_running(session, hold_still) as (volume, size),
        ):
            yield volume, size, memories[0]

    def _require_savable(self, session: Session) -> None:
        require_pausing(self._settings, session.project)
        if not session.pausable:
            raise InvalidRequestError(
                f"The sandbox {session.sandbox_name!r} was not started as pausable, so its "
                "processes cannot be saved. Give --pausable to create, or to update and restart.",
                code="not_pausable",
            )
        self._snapshots.require_room(session.project)

    @contextlib.asynccontextmanager
    async def _held(
        self, live: LiveSession, snapshot_id: str, plain: contextlib.AsyncExitStack
    ) -> AsyncIterator[Memory]:
        """Dump a session, and hold it still during the block. The dump lasts as long as `plain`."""
        session, instance = live.record, self._instances[live.record.id]
        sandbox = self._catalog.read.sandboxes.one(id=session.sandbox_id)
        output_bytes = sum(each.spool.disk_bytes for each in live.running_commands())
        least = instance.memory_bytes() + output_bytes + _OVERHEAD_BYTES
        async with contextlib.AsyncExitStack() as hold:
            try:
                async with self._admission.room_for_dump(
                    least, 2 * least + _HEADROOM_BYTES
                ) as most:
                    dump = await plain.enter_async_context(
                        self._memories.new_dump(snapshot_id, most)
                    )
                    await hold.enter_async_context(live.unlinked(instance))
                    pausing = self._host.pausing(session.engine)
                    await hold.enter_async_context(pausing.dumped(instance, dump.processes))
                    commands = self._with_last_runs(sandbox, await live.settle_output())
                    await save_commands(self._history, commands, dump.commands)
                    await in_thread(self._host.network.save_names, session.id, dump.names)
            except (DumpError, OSError) as error:
                raise ConflictError(
                    f"The processes of {sandbox.name!r} could not be saved: {as_clause(error)}.",
                    code="dump_failed",
                ) from error
            config = dataclasses.replace(
                sandbox.config, resources=session.resources, network=session.network, env={}
            )
            mounts = await self._mounts.measured(self._mounts.to_save(session.id))
            memory = Memory(snapshot_id, config, sandbox.authority, mounts, dump.size_bytes())
            for volume in memory.volumes:
                plain.enter_context(self._reclaimer.pinned(volume))
            yield memory

    def _with_last_runs(self, sandbox: Sandbox, commands: list[Command]) -> list[Command]:
        """Add the last run of each service, or a copy would run a finished one again."""
        found = {each.id: each for each in commands}
        for service in sandbox.config.services:
            for run in self._history.runs(sandbox.id, service.name)[-1:]:
                if run.session_id == sandbox.session_id:
                    found.setdefault(run.id, run)
        return [*found.values()]


def require_copyable(mounts: tuple[SavedMount, ...]) -> None:
    for mount in mounts:
        if mount.writable:
            raise InvalidRequestError(
                f"withMemory: the sandbox writes a drive at {mount.path}, and a drive has only one "
                "writer, so its processes cannot be copied. Mount the drive read-only.",
                code="drive_attached",
            )


def as_clause(error: Exception) -> str:
    """Fit an engine's message into a sentence, whether or not it was one itself."""
    first, *rest = str(error).rstrip(".").split(" ")
    return " ".join([first.lower() if first.istitle() else first, *rest])
