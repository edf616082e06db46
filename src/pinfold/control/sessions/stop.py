"""Ends sessions and deletes sandboxes. Callers hold the sandbox's lock.

The ending is recorded, the services are stopped, the other processes are asked to exit and then
killed, the files are sealed, and one transaction then adds the snapshot and the drive versions and
frees the leases. Each step can be repeated, so a failure or a crash at any point is mended by
calling `finish` again. The caller does not wait for unneeded files to be deleted. If there is
nothing to save, it does not wait for the processes to die.

A pause is such an ending, before which the processes are stored and killed. Only the server that
killed them knows that the files still match, so a pause that is cut short ends as a stop.
"""

import asyncio
import contextlib
import dataclasses
import logging
from collections.abc import Callable

from pinfold.control.capacity.admission import Admission
from pinfold.control.catalog import Catalog, Tables, Transaction
from pinfold.control.commands.history import CommandHistory, record_end
from pinfold.control.events import notices
from pinfold.control.network.egress import record_traffic
from pinfold.control.network.previews import Previews
from pinfold.control.sessions.live import LiveSession
from pinfold.control.sessions.pool import Pool
from pinfold.control.sessions.saving import Saver
from pinfold.control.sessions.unbound import Recipe
from pinfold.control.settings import Settings
from pinfold.control.storage.memories import drop_memory
from pinfold.control.storage.mounts import Commit, Mounts
from pinfold.control.storage.reclaim import Reclaimer
from pinfold.control.storage.snapshots import SavedFiles, Snapshots, keep_history
from pinfold.host.cancellation import first_of, uninterrupted
from pinfold.host.engines.contract import Instance
from pinfold.host.machine import Host
from pinfold.host.network import Summary
from pinfold.model.errors import ConflictError, NotFoundError, PinfoldError
from pinfold.model.protocol.choices import SnapshotDisposal
from pinfold.model.records import (
    BaseImage,
    Command,
    Ending,
    Memory,
    Reason,
    Sandbox,
    Session,
    SessionStatus,
)
from pinfold.model.units import now_ms

log = logging.getLogger(__name__)

GRACEFUL = ("stopped", "paused", "snapshot", "deleted", "timeout", "idle", "server_stopped")
"""The stop reasons that give processes time to exit. After a crash or a limit, delay harms."""
_DELETED = Reason("deleted", "It was deleted.")
_PAUSE_CUT_SHORT = Reason(
    "pause_interrupted", "Its pause was cut short, so its processes are gone. Its files are whole."
)


@dataclasses.dataclass(frozen=True, slots=True)
class Stopper:
    """Ends sessions and deletes sandboxes."""

    _settings: Settings
    _catalog: Catalog
    _host: Host
    _reclaimer: Reclaimer
    _admission: Admission
    _pool: Pool
    _history: CommandHistory
    _mounts: Mounts
    _snapshots: Snapshots
    _previews: Previews
    _saver: Saver
    _instances: dict[str, Instance]
    _live: dict[str, LiveSession]
    _traffic: dict[str, Summary] = dataclasses.field(default_factory=dict)
    _dying: dict[str, Instance] = dataclasses.field(default_factory=dict)
    """The instances that were killed without waiting, and have yet to be destroyed."""

    async def stop(self, session: Session, reason: Reason, *, failed: bool = False) -> None:
        """End a session, saving its files if it is persistent. At a deadline it may pause."""
        if session.ending or not session.volume:
            await self.finish(session)
            return
        sandbox = self._catalog.read.sandboxes.one(id=session.sandbox_id)
        saves, live = sandbox.config.persistent, self._live.get(session.id)
        pauses = saves and session.pausable and sandbox.config.pausable
        if live and pauses and reason.code in ("idle", "timeout"):
            try:
                await self.pause(live, Ending(reason, "automatic"))
                return
            except Exception as error:  # Whatever it is, or the session would outlive its deadline.
                if live.record.ending:
                    raise
                is_bug = not isinstance(error, PinfoldError | OSError)
                log.warning(
                    "session %s could not be paused: %s", session.id, error, exc_info=is_bug
                )
                reason = Reason(reason.code, f"{reason.message} It could not be paused. {error}")
        await self.end(session, Ending(reason, "automatic" if saves else None, failed=failed))

    async def pause(self, live: LiveSession, ending: Ending) -> None:
        """End a session with its processes in its snapshot. If they cannot be saved, it runs on."""

        async def pause() -> None:
            async with self._saver.killed(live) as memory:
                await self.end(live.record, dataclasses.replace(ending, pauses=True), memory)

        if live.record.rolled_back and ending.snapshot != "manual":
            raise ConflictError(
                "The sandbox has been rolled back, so it will not resume these processes. Stop it."
            )
        await uninterrupted(pause())

    def dropping_pause(
        self, session: Session, reason: Reason
    ) -> Callable[[Transaction], None] | None:
        """If a sandbox's latest session is paused, return the change that makes it stopped."""
        if not (session.ending and session.is_paused):
            return None
        ending = dataclasses.replace(session.ending, reason=reason, pauses=False)
        stopped = dataclasses.replace(session, ending=ending)
        lost = self._history.cut_short(session, reason)

        def record(tables: Transaction) -> None:
            end_pause(tables, session, lost)
            tables.sessions.update(session.id, ending=ending, updated_at=now_ms())
            what = f"is no longer paused. {reason.message}"
            tables.notices.append(notices.of_session("session.stopped", stopped, what))

        return record

    async def stop_if_crashed(self, session: Session) -> None:
        """End a session whose guest is gone, or finish an ending that was cut short."""
        instance = self._instances.get(session.id)
        if instance and instance.guest.closed.done():
            await self.stop(session, crashed(instance.guest.closed.result()), failed=True)
        else:
            await self.finish(session)

    async def delete(self, sandbox: Sandbox, session: Session, snapshots: SnapshotDisposal) -> None:
        """Delete a sandbox with its history and output, ending its session if that still runs."""
        if snapshots == "keep":
            await self._catalog.write(lambda tables: keep_history(tables, sandbox))
        if session.volume:
            await self.end(session, Ending.of_deletion(_DELETED, snapshots))
        else:
            released = await self._catalog.write(
                lambda t: self._record_deletion(t, sandbox, snapshots)
            )
            await self._clean_up(released, dying=None, deleted=sandbox.id)

    async def end(self, session: Session, ending: Ending, memory: Memory | None = None) -> None:
        """Record how a session is to end, and carry that out."""
        instance, now = self._instances.get(session.id), now_ms()
        session = dataclasses.replace(
            session,
            status="snapshotting" if ending.snapshot == "manual" else "stopping",
            ending=ending,
            requested_stop_at=now,
            updated_at=now,
            cpu_ms=instance.cpu_ms() if instance else session.cpu_ms,
        )
        if live := self._live.get(session.id):
            live.record = session
        if live and ending.delete_sandbox and not live.has_drives:
            # With nothing to save, the next step is the last. A crash before it deletes nothing.
            await self.finish(session)
            return
        try:
            await self._catalog.write(lambda t: _record_start(t, session), sync=False)
        except Exception:
            # Kill the session even if the disk is too full to record its ending.
            await self._kill(session, ending)
            raise
        await self.finish(session, memory)

    async def finish(self, session: Session, memory: Memory | None = None) -> None:
        """Carry out the session's recorded ending, if any of that is left to do."""
        if not (ending := session.ending) or not (volume := session.volume):
            return
        if ending.pauses and not memory:
            ending = dataclasses.replace(ending, reason=_PAUSE_CUT_SHORT, pauses=False)
            session = dataclasses.replace(session, ending=ending)
        await self._kill(session, ending)
        if not ending.delete_sandbox:
            await self._history.close_session(session, ending.reason)
        saved = await self._seal(session, volume, ending)
        if saved and memory:
            drive_bytes = await self._mounts.seal_saved(memory)
            saved = dataclasses.replace(saved, id=memory.id, memory=memory, drive_bytes=drive_bytes)
        # Killed processes may use the volume for a moment after it has lost its name.
        with self._reclaimer.pinned(volume):
            async with self._mounts.sealed(session) as (commits, troubles):
                session = _with_troubles(session, troubles)
                released = await self._catalog.write(
                    lambda tables: self._record_end(tables, session, ending, saved, commits)
                )
            if self._live.pop(session.id, None):
                self._admission.release(session.project, session.resources)
            self._traffic.pop(session.id, None)
            if saved and ending.reason.code in GRACEFUL and not session.pausable:
                image = BaseImage(session.image_name, session.image_digest)
                self._pool.expect(Recipe(session.engine, image, session.resources, saved.volume))
            log.info("session %s ended: %s", session.id, ending.reason.code)
            deleted = session.sandbox_id if ending.delete_sandbox else None
            await self._clean_up(released, dying=self._dying.pop(session.id, None), deleted=deleted)

    async def _kill(self, session: Session, ending: Ending) -> None:
        """Kill a session's processes, waiting for them to die only if files are to be saved."""
        host, live = self._host, self._live.get(session.id)
        has_drives = live.has_drives if live else True
        mounts = [] if ending.snapshot or not has_drives else self._mounts.of_session(session.id)
        wait = bool(ending.snapshot) or any(mount.lease for mount in mounts)
        keeps_writes = bool(ending.snapshot) or any(mount.commits for mount in mounts)
        is_graceful = ending.reason.code in GRACEFUL and not ending.pauses
        if live:
            await live.prepare_to_end(ending.reason)
            is_kept = keeps_writes or not ending.delete_sandbox
            if live.stop_services and is_kept and is_graceful:
                await first_of(live.stop_services(), asyncio.shield(live.killed))
        if instance := self._instances.get(session.id):
            is_killed = live and live.killed.done()
            if keeps_writes and is_graceful and not is_killed:
                await instance.guest.terminate(self._settings.engine.stop_grace)
            end = host.destroy if wait else host.kill
            self._traffic[session.id] = await end(session.id, instance)
            del self._instances[session.id]
            if not wait:
                self._dying[session.id] = instance
        if live:
            await live.end_commands(ending.reason)

    async def _clean_up(
        self, volumes: list[str], *, dying: Instance | None, deleted: str | None
    ) -> None:
        """Queue the deletion of an instance and volumes, and of a `deleted` sandbox's output."""
        pins = contextlib.ExitStack()
        for volume in volumes:
            pins.enter_context(self._reclaimer.pinned(volume))
        if deleted:
            self._previews.expose(deleted, ())

        async def work() -> None:
            with pins:
                if dying:
                    await dying.destroy()
            await self._reclaimer.release(volumes)
            if deleted:
                await self._history.drop_output(deleted)

        await self._reclaimer.defer(work)

    async def _seal(self, session: Session, volume: str, ending: Ending) -> SavedFiles | None:
        """Seal the session's own volume, which becomes the snapshot, so that nothing is copied."""
        if ending.snapshot is None:
            return None
        host = self._host
        try:
            await host.seal_volume(volume, "layer")
        except NotFoundError:
            if session.parent_snapshot_id:
                log.error("the files of session %s are gone; its last snapshot stands", session.id)
                return None
            # The machine crashed before anything in a new volume had been synced.
            await host.create_volume(volume, "layer", limit_bytes=session.resources.disk_bytes)
            await host.seal_volume(volume, "layer")
        size = await host.volumes.size(volume)
        return SavedFiles(volume, size, ending.snapshot, ending.expiration_ms, label=ending.label)

    def _record_end(
        self,
        tables: Transaction,
        session: Session,
        ending: Ending,
        saved: SavedFiles | None,
        commits: list[Commit],
    ) -> list[str]:
        """Add what the session saved and mark it as ended. Return the volumes that it released."""
        assert session.volume
        tables.released.append(session.volume)
        self._mounts.commit(tables, session, commits)
        if saved:
            self._snapshots.record(tables, session, saved)
        what = f"no longer runs. {ending.reason.message}"
        tables.notices.append(notices.of_session("session.stopped", session, what))
        sandbox, now = tables.sandboxes.one(id=session.sandbox_id), now_ms()
        if ending.delete_sandbox:
            return self._record_deletion(tables, sandbox, ending.snapshots_to_delete)
        if ending.pauses:
            tables.notices.append(notices.of_session("sandbox.paused", session, "was paused."))
        record_traffic(tables, session, self._traffic.get(session.id, Summary()))
        status: SessionStatus = "failed" if ending.failed else "stopped"
        # The ending is written again, since a full disk may have kept it from being recorded.
        changes = _ending_fields(session) | {"status": status, "updated_at": now}
        tables.sessions.update(session.id, **changes, volume=None, env={}, stopped_at=now)
        tables.sandboxes.update(
            sandbox.id,
            status=status,
            updated_at=now,
            status_updated_at=now,
            total_cpu_ms=sandbox.total_cpu_ms + (session.cpu_ms or 0),
            total_duration_ms=sandbox.total_duration_ms + max(0, now - session.created_at),
        )
        return tables.released

    def _record_deletion(
        self, tables: Transaction, sandbox: Sandbox, snapshots: SnapshotDisposal
    ) -> list[str]:
        if sandbox.status == "stopped":
            end_pause(tables, tables.sessions.one(id=sandbox.session_id), [])
        tables.commands.delete(sandbox_id=sandbox.id)
        tables.network_logs.delete(sandbox_id=sandbox.id)
        tables.sessions.delete(sandbox_id=sandbox.id)
        tables.sandboxes.delete(id=sandbox.id)
        tables.notices.append(notices.of_sandbox("sandbox.deleted", sandbox))
        self._snapshots.delete_own(tables, sandbox, snapshots)
        return tables.released


def end_pause(tables: Transaction, session: Session, lost: list[Command]) -> None:
    """Record the commands that a pause has `lost`. Only a manual snapshot keeps its memory."""
    for command in lost:
        record_end(tables, command)
    if session.ending and session.is_paused and session.ending.snapshot == "automatic":
        drop_memory(tables, session.latest_snapshot_id or "")


def crashed(how: str) -> Reason:
    return Reason("crashed", f"It crashed: {how}.")


def _with_troubles(session: Session, troubles: list[Reason]) -> Session:
    """Add what went wrong with a session's drives to the reason why it ended."""
    assert session.ending
    if not troubles:
        return session
    reason = session.ending.reason
    for trouble in troubles:
        log.warning("session %s: %s", session.id, trouble.message)
        if trouble.message not in reason.message:
            code = trouble.code if reason.code == "stopped" else reason.code
            reason = Reason(code, f"{reason.message} {trouble.message}")
    return dataclasses.replace(session, ending=dataclasses.replace(session.ending, reason=reason))


def _ending_fields(session: Session) -> dict[str, object]:
    fields = ("status", "ending", "requested_stop_at", "updated_at", "cpu_ms")
    return {name: getattr(session, name) for name in fields}


def _record_start(tables: Tables, session: Session) -> None:
    tables.sessions.update(session.id, **_ending_fields(session))
    tables.sandboxes.update(
        session.sandbox_id, status=session.status, status_updated_at=session.updated_at
    )
