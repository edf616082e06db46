"""How a session ends. Callers hold the sandbox's lock.

The ending is recorded, the processes are asked to exit and then killed, the files are sealed, and
one transaction then adds the snapshot and the drive versions and frees the leases. Each step can be
repeated, so a failure or a crash at any point is mended by calling `finish` again. The caller does
not wait for what is no longer needed to be deleted nor, if there is nothing to save, for the
processes to die.
"""

import contextlib
import dataclasses
import logging

from pinfold.control.catalog import Tables
from pinfold.control.commands.history import CommandHistory
from pinfold.control.context import Context
from pinfold.control.monitoring import notices
from pinfold.control.monitoring.notices import News
from pinfold.control.network.egress import record_traffic
from pinfold.control.sessions.registry import Sessions
from pinfold.control.storage.mounts import Commit, Mounts
from pinfold.control.storage.snapshots import SavedFiles, Snapshots
from pinfold.host.engines.contract import Instance
from pinfold.host.network import Summary
from pinfold.model.errors import NotFoundError
from pinfold.model.records import Ending, Reason, Sandbox, Session, SessionStatus, SnapshotsToDelete
from pinfold.model.units import now_ms

log = logging.getLogger(__name__)

_GRACEFUL = ("stopped", "snapshot", "deleted", "timeout", "server_stopped")
"""The other reasons are crashes and limits, where more time would only let the harm grow."""


class Endings:
    def __init__(
        self,
        context: Context,
        sessions: Sessions,
        history: CommandHistory,
        mounts: Mounts,
        snapshots: Snapshots,
    ) -> None:
        self._context = context
        self._sessions = sessions
        self._history = history
        self._mounts = mounts
        self._snapshots = snapshots
        self._traffic: dict[str, Summary] = {}
        self._dying: dict[str, Instance] = {}

    async def stop(self, session: Session, reason: Reason, *, failed: bool = False) -> None:
        """End it, saving its files if its sandbox is persistent."""
        if session.ending or not session.volume:
            await self.finish(session)
            return
        sandbox = self._context.catalog.read.sandboxes.one(id=session.sandbox_id)
        saves = sandbox.config.persistent
        await self.end(session, Ending(reason, "automatic" if saves else None, failed=failed))

    async def end(self, session: Session, ending: Ending) -> None:
        instance, now = self._context.instances.get(session.id), now_ms()
        session = dataclasses.replace(
            session,
            status="snapshotting" if ending.snapshot == "manual" else "stopping",
            ending=ending,
            requested_stop_at=now,
            updated_at=now,
            cpu_ms=instance.cpu_ms() if instance else session.cpu_ms,
        )
        if live := self._sessions.live.get(session.id):
            live.record = session
        try:
            await self._context.catalog.write(lambda t: _record_start(t, session), sync=False)
        except Exception:
            # A deadline holds even when the disk is too full to say so.
            await self._kill(session, wait=self._saves_files(session, ending))
            raise
        await self.finish(session)

    async def finish(self, session: Session) -> None:
        """Carry out the session's recorded ending, if any of that is left to do."""
        if not (ending := session.ending) or not session.volume:
            return
        await self._kill(session, wait=self._saves_files(session, ending))
        if not ending.delete_sandbox:
            await self._history.close_session(session, ending.reason)
        saved = await self._seal(session, session.volume, ending)
        async with self._mounts.sealed(session) as (commits, troubles):
            session = _noting(session, troubles)
            released = await self._context.commit(
                lambda tables, news: self._record_end(tables, news, session, ending, saved, commits)
            )
        if self._sessions.live.pop(session.id, None):
            self._sessions.admission.ended(session)
        self._traffic.pop(session.id, None)
        if ending.delete_sandbox:
            self._context.previews.expose(session.sandbox_id, ())
        log.info("session %s ended: %s", session.id, ending.reason.code)
        await self._clear_up(
            [session.volume, *released],
            dying=self._dying.pop(session.id, None),
            deleted=session.sandbox_id if ending.delete_sandbox else None,
        )

    async def delete_stopped(self, sandbox: Sandbox, *, snapshots: SnapshotsToDelete) -> None:
        released = await self._context.commit(
            lambda tables, news: self._delete(tables, news, sandbox, snapshots)
        )
        self._context.previews.expose(sandbox.id, ())
        await self._clear_up(released, dying=None, deleted=sandbox.id)

    def _saves_files(self, session: Session, ending: Ending) -> bool:
        return bool(ending.snapshot) or any(m.lease for m in self._mounts.of_session(session.id))

    def _deserves_grace(self, session: Session, ending: Ending) -> bool:
        """Say whether anything that its processes write as they exit would be kept."""
        if ending.reason.code not in _GRACEFUL:
            return False
        return bool(ending.snapshot) or any(
            mount.lease and mount.keep_paths != () for mount in self._mounts.of_session(session.id)
        )

    async def _kill(self, session: Session, *, wait: bool) -> None:
        assert session.ending
        host, live = self._context.host, self._sessions.live.get(session.id)
        if live:
            await live.prepare_to_end(session.ending.reason)
        if instance := self._context.instances.get(session.id):
            if wait and self._deserves_grace(session, session.ending):
                await instance.guest.terminate(self._context.settings.engine.stop_grace)
            end = host.destroy if wait else host.kill
            self._traffic[session.id] = await end(session.id, instance)
            del self._context.instances[session.id]
            if not wait:
                self._dying[session.id] = instance
        if live:
            await live.end_commands(session.ending.reason)

    async def _clear_up(
        self, volumes: list[str | None], *, dying: Instance | None, deleted: str | None
    ) -> None:
        reclaimer, pins = self._context.reclaimer, contextlib.ExitStack()
        for volume in filter(None, volumes):
            pins.enter_context(reclaimer.pinned(volume))

        async def work() -> None:
            with pins:
                if dying:
                    await dying.destroy()
            await reclaimer.release(volumes)
            if deleted:
                await self._history.drop_output(deleted)

        await self._context.teardown.defer(work)

    async def _seal(self, session: Session, volume: str, ending: Ending) -> SavedFiles | None:
        """The session's own volume becomes the snapshot, so nothing is copied."""
        if ending.snapshot is None:
            return None
        host = self._context.host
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
        tables: Tables,
        news: News,
        session: Session,
        ending: Ending,
        saved: SavedFiles | None,
        commits: list[Commit],
    ) -> list[str | None]:
        released: list[str | None] = [*self._mounts.commit(tables, news, session, commits)]
        if saved:
            released += self._snapshots.record(tables, news, session, saved)[1]
        what = f"no longer runs. {ending.reason.message}"
        news.append(notices.of_session("session.stopped", session, what))
        sandbox, now = tables.sandboxes.one(id=session.sandbox_id), now_ms()
        if ending.delete_sandbox:
            return released + self._delete(tables, news, sandbox, ending.snapshots_to_delete)
        record_traffic(tables, session, self._traffic.get(session.id, Summary()))
        status: SessionStatus = "failed" if ending.failed else "stopped"
        # With how it began to end, which a full disk may have kept from being recorded.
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
        return released

    def _delete(
        self, tables: Tables, news: News, sandbox: Sandbox, snapshots: SnapshotsToDelete
    ) -> list[str | None]:
        tables.commands.delete(sandbox_id=sandbox.id)
        tables.network_logs.delete(sandbox_id=sandbox.id)
        tables.sessions.delete(sandbox_id=sandbox.id)
        tables.sandboxes.delete(id=sandbox.id)
        news.append(notices.of_sandbox("sandbox.deleted", sandbox))
        return self._snapshots.delete_own(tables, news, sandbox, snapshots)


def _noting(session: Session, troubles: list[Reason]) -> Session:
    """Adds what went wrong with its drives to why it ended."""
    assert session.ending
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
