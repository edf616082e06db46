"""This module carries out what callers can do to a sandbox that already exists."""

import asyncio
import contextlib
import dataclasses
from collections.abc import AsyncIterator, Sequence

from pinfold.control.catalog import Catalog, Transaction
from pinfold.control.catalog.search import SandboxFilter, search_sandboxes
from pinfold.control.concurrency import KeyedLocks
from pinfold.control.events import notices
from pinfold.control.network.egress import Egress
from pinfold.control.network.previews import Previews
from pinfold.control.sandboxes.configuration import ConfigChanges, apply_changes, check_timeout
from pinfold.control.sandboxes.pending import PendingBoots
from pinfold.control.sandboxes.policies import Policies
from pinfold.control.sandboxes.stops import Stop, stops_of
from pinfold.control.sessions.boot import Booter, draft_session
from pinfold.control.sessions.engines import require_changeable, require_same_engine
from pinfold.control.sessions.live import LiveSession
from pinfold.control.sessions.registry import Sessions
from pinfold.control.sessions.saving import Saver
from pinfold.control.sessions.stop import Stopper
from pinfold.control.settings import Settings
from pinfold.control.storage.memories import Memories
from pinfold.control.storage.reclaim import Reclaimer
from pinfold.control.storage.snapshots import SavedFiles, Snapshots, keep_for_good, keep_history
from pinfold.model.egress.policy import without_secrets
from pinfold.model.errors import (
    ConflictError,
    InvalidRequestError,
    NotFoundError,
    SandboxStoppedError,
)
from pinfold.model.machine.execution import ROOT
from pinfold.model.protocol.choices import SnapshotDisposal
from pinfold.model.records import (
    NEVER,
    BaseImage,
    Ending,
    Memory,
    Page,
    PageRequest,
    Reason,
    Sandbox,
    Session,
    Snapshot,
    SnapshotMethod,
    new_id,
)
from pinfold.model.units import format_duration, now_ms

_INDEXED_ORDERS = ("created_at", "name")
_CREATE_PATIENCE_S = 1
_STOPPED = Reason("stopped", "It was stopped on request.")
_PAUSED = Reason("paused", "It was paused on request.")
_ROLLED_BACK = Reason("stopped", "It was rolled back while it was paused.")
_SNAPSHOTTED = Reason("snapshot", "It was stopped to take a snapshot.")


@dataclasses.dataclass(frozen=True, slots=True)
class Sandboxes:
    """Finds, resumes, changes, snapshots, stops and deletes sandboxes, each under its lock."""

    _settings: Settings
    _catalog: Catalog
    _locks: KeyedLocks
    _pending: PendingBoots
    _reclaimer: Reclaimer
    _snapshots: Snapshots
    _memories: Memories
    _policies: Policies
    _egress: Egress
    _previews: Previews
    _sessions: Sessions
    _booter: Booter
    _stopper: Stopper
    _saver: Saver

    def get(self, project: str, name: str) -> Sandbox:
        if found := self._catalog.read.sandboxes.first(project=project, name=name):
            return found
        raise NotFoundError(f"There is no sandbox {name!r}. `pinfold ls` lists them.")

    async def look_up(self, project: str, name: str) -> Sandbox:
        """Find a sandbox as `get` does, or one that is still being created.

        Most creates are quick, so this waits up to a second for one to finish.
        """
        boot = self._pending.find(project, name)
        if boot and boot.sandbox.status == "pending":
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(boot.is_over.wait(), _CREATE_PATIENCE_S)
            if not boot.is_over.is_set():
                return boot.sandbox
        return self.get(project, name)

    def session_of(self, sandbox: Sandbox) -> Session:
        """Return a sandbox's latest session, or for a pending one the session that it will have."""
        if sandbox.status == "pending":
            return draft_session(sandbox, sandbox.session_id, None, sandbox.cwd)
        return self._sessions.get(sandbox.project, sandbox.session_id)

    def by_id(self, sandbox_id: str) -> Sandbox | None:
        return self._catalog.read.sandboxes.first(id=sandbox_id)

    def stops(self, sandboxes: Sequence[Sandbox]) -> list[Stop]:
        return stops_of(self._catalog.read, sandboxes)

    def is_paused(self, sandbox: Sandbox) -> bool:
        return self.stops([sandbox])[0].is_paused

    async def page(self, project: str, page: PageRequest, wanted: SandboxFilter) -> Page[Sandbox]:
        """List sandboxes. Those still being created come first, on top of the page's limit."""
        pending = [] if page.cursor else self._pending.being_created(project)
        if wanted == SandboxFilter() and page.sort_by in _INDEXED_ORDERS:
            found = self._catalog.read.sandboxes.page(page, project=project)
        else:
            found = await self._catalog.scan(
                lambda tables: search_sandboxes(tables, project, page, wanted)
            )
        matching = [each for each in pending if wanted.matches(each) and not self.by_id(each.id)]
        return Page(matching + found.items, found.next)

    async def resume(
        self, project: str, name: str, *, only_if_paused: bool = False
    ) -> tuple[Sandbox, bool]:
        """Make sure that a sandbox runs. Return it, and whether that took a new session."""
        async with self.settled(project, name) as sandbox:
            if sandbox.status == "running":
                return sandbox, False
            last = self.session_of(sandbox)
            if only_if_paused and not last.is_paused:
                return sandbox, False
            if sandbox.snapshot_id is None:
                raise SandboxStoppedError(
                    f"The sandbox {name!r} has stopped, and was not persistent, so its files are "
                    "gone. Delete it and create another.",
                    code="snapshot_not_found",
                )
            restores = last.is_paused or (last.rolled_back and sandbox.config.pausable)
            try:
                async with (
                    self._snapshots.pinned(project, sandbox.snapshot_id) as snapshot,
                    self._memories.pinned(snapshot.id if restores else None) as memory,
                ):
                    with self._pending.booting(sandbox):
                        return await self._booter.boot(sandbox, snapshot, memory=memory), True
            except NotFoundError as error:
                # To a client, a 404 here means that the sandbox is gone.
                advice = "Or change the sandbox's mounts."
                raise ConflictError(f"{error.message} {advice}", code="drive_missing") from None

    async def update(
        self, project: str, name: str, changes: ConfigChanges, *, snapshot_id: str | None
    ) -> Sandbox:
        async with self.settled(project, name) as sandbox:
            config = apply_changes(sandbox.config, changes, self._settings)
            require_changeable(sandbox.config, config)
            if config.pausable and not sandbox.config.pausable:
                await self._booter.prepare_pausing(project, config.engine)
            live, last = self._sessions.live.get(sandbox.session_id), self.session_of(sandbox)
            idle_changes = config.idle_ms != sandbox.config.idle_ms
            drop_pause = self._stopper.dropping_pause(last, _ROLLED_BACK) if snapshot_id else None

            def change(tables: Transaction) -> None:
                if live and idle_changes:
                    self._restart_timeout(tables, live.record.id, config.timeout_ms)
                if live:
                    tables.sessions.update(live.record.id, network=without_secrets(config.network))
                tables.sandboxes.update(sandbox.id, config=config, updated_at=now_ms())
                if config.keep_all or config.keep_last or config.snapshot_expiration_ms == NEVER:
                    keep_history(tables, sandbox)
                if snapshot_id:
                    will_save = bool(live and config.persistent)
                    self._roll_back(tables, sandbox, snapshot_id, will_save=will_save)
                if drop_pause:
                    drop_pause(tables)
                # A longer expiry is meant above all for the snapshot with the sandbox's files.
                expiration_ms = changes.fields.get("snapshot_expiration_ms")
                current = tables.snapshots.first(id=snapshot_id or sandbox.snapshot_id)
                if current and expiration_ms is not None and current.expires_before(expiration_ms):
                    tables.snapshots.update(current.id, expiration_ms=expiration_ms)
                tables.notices.append(notices.of_sandbox("sandbox.updated", sandbox))

            with self._previews.exposing(sandbox.id, config.ports):
                base = BaseImage(sandbox.image_name, sandbox.image_digest)
                config = await self._policies.applied(project, config, changes.network, base)
                released = await self._sessions.update(sandbox.session_id, change)
            sandbox = self.get(project, name)
            if live:
                live.persistent = config.persistent
                if idle_changes:
                    live.keep_alive.change_idle(config.idle_ms)
                if changes.network:
                    await self._egress.apply(live.record.id, sandbox)
                    await self._egress.extend_trust(live.files(ROOT).guest, live.image, sandbox)
            await self._reclaimer.release(released)
            return sandbox

    def _restart_timeout(self, tables: Transaction, session_id: str, from_now_ms: int) -> None:
        """Move a session's deadline, even to an earlier time, within the longest session."""
        wanted_ms = now_ms() - tables.sessions.one(id=session_id).created_at + from_now_ms
        timeout_ms = min(wanted_ms, self._settings.limits.timeout)
        tables.sessions.update(session_id, timeout_ms=timeout_ms, timeout_is_default=False)

    def _roll_back(
        self, tables: Transaction, sandbox: Sandbox, snapshot_id: str, *, will_save: bool
    ) -> None:
        """Have a sandbox resume from another snapshot.

        `will_save` is set if the sandbox is running, and will save its files when it stops.
        """
        snapshot = tables.snapshots.first(id=snapshot_id, project=sandbox.project)
        if snapshot is None or snapshot.volume is None:
            raise NotFoundError(
                f"currentSnapshotId: {snapshot_id!r} does not exist, or was deleted."
            )
        require_same_engine(sandbox.config.engine, snapshot)
        keep_for_good(tables, snapshot.id)
        if sandbox.snapshot_id and not will_save:
            keep_for_good(tables, sandbox.snapshot_id)  # It holds the only copy of its files.
        self._snapshots.make_current(tables, sandbox, snapshot)
        tables.sessions.update(sandbox.session_id, rolled_back=True)

    async def delete(self, project: str, name: str, *, snapshots: SnapshotDisposal) -> Sandbox:
        """Stop and delete a sandbox, cancelling any create or resume of it that is under way."""
        with self._pending.refusing_resumes(project, name):
            if boot := self._pending.find(project, name):
                boot.cancel()
                await boot.is_over.wait()
                if boot.sandbox.status == "pending" and not self.by_id(boot.sandbox.id):
                    return dataclasses.replace(boot.sandbox, status="stopped")
            async with self._locks.hold(project, name):
                sandbox = self.get(project, name)
                await self._stopper.delete(sandbox, self.session_of(sandbox), snapshots)
                return dataclasses.replace(sandbox, status="stopped")

    async def delete_if_unchanged(self, sandbox: Sandbox) -> None:
        """Delete a sandbox, unless it has changed since the caller read it."""
        async with self._locks.hold(sandbox.project, sandbox.name):
            if self.by_id(sandbox.id) == sandbox:
                await self._stopper.delete(sandbox, self.session_of(sandbox), "none")

    async def stop(
        self, project: str, session_id: str, reason: Reason = _STOPPED, *, failed: bool = False
    ) -> tuple[Sandbox, Session]:
        async with self._session_lock(project, session_id) as session:
            await self._stopper.stop(session, reason, failed=failed)
            sandbox = self.get(project, session.sandbox_name)
            is_asked_of_latest = reason is _STOPPED and sandbox.session_id == session_id
            if is_asked_of_latest and session.pausable:
                session = self._sessions.get(project, session_id)
                if drop_pause := self._stopper.dropping_pause(session, reason):
                    await self._reclaimer.commit(drop_pause)
            return sandbox, self._sessions.get(project, session_id)

    async def pause(self, project: str, session_id: str) -> tuple[Sandbox, Session]:
        """Stop a session with its processes saved, unless it is paused already."""
        async with self._session_lock(project, session_id) as session:
            sandbox = self.get(project, session.sandbox_name)
            if not (session.id == sandbox.session_id and self.is_paused(sandbox)):
                live = self._sessions.running(project, session_id)
                if not sandbox.config.persistent:
                    raise InvalidRequestError(
                        f"The sandbox {sandbox.name!r} is not persistent, so it keeps nothing "
                        "when it stops. Update it to be persistent first.",
                        code="not_pausable",
                    )
                await self._stopper.pause(live, Ending(_PAUSED, "automatic"))
            return self.get(project, sandbox.name), self._sessions.get(project, session_id)

    async def stop_if_overdue(self, live: LiveSession) -> None:
        """Stop a session, unless it is extended or used while this waits for the lock."""
        async with self._session_lock(live.record.project, live.record.id) as session:
            if live.keep_alive.is_overdue():
                await self._stopper.stop(session, live.keep_alive.reason_to_stop())

    async def extend(self, project: str, session_id: str, duration_ms: int) -> Session:
        async with self._session_lock(project, session_id):
            live = self._sessions.running(project, session_id)
            timeout_ms, now = live.record.timeout_ms + duration_ms, now_ms()
            check_timeout("duration", timeout_ms, self._settings)
            what = f"got {format_duration(duration_ms)} more."

            def change(tables: Transaction) -> None:
                tables.sessions.update(session_id, timeout_ms=timeout_ms, updated_at=now)
                tables.notices.append(notices.of_session("session.extended", live.record, what))

            await self._sessions.update(session_id, change)
            return live.record

    async def snapshot(
        self,
        project: str,
        session_id: str,
        *,
        expiration_ms: int | None,
        stop: bool,
        label: str | None = None,
        with_memory: bool = False,
    ) -> tuple[Snapshot, Session]:
        async with self._session_lock(project, session_id):
            live = self._sessions.running(project, session_id)
            session, ending = (
                live.record,
                Ending(_SNAPSHOTTED, "manual", expiration_ms, label=label),
            )
            if stop and with_memory:
                await self._stopper.pause(live, ending)
            elif stop:
                await self._stopper.end(session, ending)
            elif with_memory:
                async with (
                    self._saver.copied(live, new_id("snap")) as (volume, size, plain),
                    self._memories.stored(plain) as memory,
                ):
                    saved = SavedFiles(
                        volume, size, "manual", expiration_ms, memory.id, label, memory
                    )
                    await self._add_snapshot(session, saved)
            else:
                await self.snapshot_running(session, new_id("snap"), "manual", expiration_ms, label)
            session = self._sessions.get(project, session_id)
            return self._snapshots.get(project, session.latest_snapshot_id or ""), session

    async def snapshot_running(
        self,
        session: Session,
        snapshot_id: str,
        method: SnapshotMethod,
        expiration_ms: int | None,
        label: str | None = None,
    ) -> None:
        """Snapshot a session that goes on running. The caller holds its sandbox's lock."""
        async with self._snapshots.copy_running(session) as (volume, size):
            saved = SavedFiles(volume, size, method, expiration_ms, snapshot_id, label)
            await self._add_snapshot(session, saved)

    @contextlib.asynccontextmanager
    async def lend_memory(self, sandbox: Sandbox, snapshot_id: str) -> AsyncIterator[Memory]:
        """Snapshot a running sandbox for a fork, whose boot in the block restores its processes.

        They are never stored. The caller holds the sandbox's lock until the block begins.
        """
        live = self._sessions.running(sandbox.project, sandbox.session_id)
        async with self._saver.copied(live, snapshot_id) as (volume, size, memory):
            await self._add_snapshot(
                live.record, SavedFiles(volume, size, "fork", NEVER, memory.id)
            )
            yield memory

    async def _add_snapshot(self, session: Session, saved: SavedFiles) -> None:
        evicted = await self._sessions.update(
            session.id, lambda tables: self._snapshots.record(tables, session, saved)
        )
        await self._reclaimer.release(evicted)

    @contextlib.asynccontextmanager
    async def settled(self, project: str, name: str) -> AsyncIterator[Sandbox]:
        """Lock and yield a sandbox, first ending a crashed or half-stopped session."""
        async with self._locks.hold(project, name):
            await self._stopper.stop_if_crashed(self.session_of(self.get(project, name)))
            yield self.get(project, name)

    @contextlib.asynccontextmanager
    async def _session_lock(self, project: str, session_id: str) -> AsyncIterator[Session]:
        name = self._sessions.get(project, session_id).sandbox_name
        async with self._locks.hold(project, name):
            yield self._sessions.get(project, session_id)
