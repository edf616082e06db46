"""What callers can do to a sandbox that exists. Each change holds its lock."""

import asyncio
import contextlib
import dataclasses
import functools
from collections.abc import AsyncIterator

from pinfold.control.capacity.quotas import require_storage
from pinfold.control.catalog import Tables
from pinfold.control.catalog.search import search_sandboxes
from pinfold.control.context import Context
from pinfold.control.monitoring import notices
from pinfold.control.monitoring.notices import News
from pinfold.control.network.egress import Egress
from pinfold.control.network.policies import Policies
from pinfold.control.sandboxes.configuration import (
    ConfigChanges,
    apply_changes,
    check_timeout,
)
from pinfold.control.sessions.boot import Booting, draft_session
from pinfold.control.sessions.engines import require_changeable, require_same_engine
from pinfold.control.sessions.registry import Sessions
from pinfold.control.sessions.stop import Endings
from pinfold.control.storage.snapshots import (
    SavedFiles,
    Snapshots,
    keep_for_good,
    keep_history,
)
from pinfold.model.errors import (
    ConflictError,
    NotFoundError,
    SandboxStoppedError,
)
from pinfold.model.network import without_secrets
from pinfold.model.records import (
    NEVER,
    Base,
    Ending,
    Page,
    PageRequest,
    Reason,
    Sandbox,
    Session,
    Snapshot,
    SnapshotMethod,
    SnapshotsToDelete,
    new_id,
)
from pinfold.model.units import format_duration, now_ms

_INDEXED_ORDERS = ("created_at", "name")
_CREATE_PATIENCE_S = 1
_STOPPED = Reason("stopped", "It was stopped on request.")
_SNAPSHOTTED = Reason("snapshot", "It was stopped to take a snapshot.")
_DELETED = Reason("deleted", "It was deleted.")


class Sandboxes:
    def __init__(
        self,
        context: Context,
        sessions: Sessions,
        booting: Booting,
        endings: Endings,
        snapshots: Snapshots,
        egress: Egress,
        policies: Policies,
    ) -> None:
        self._context = context
        self._sessions = sessions
        self._booting = booting
        self._endings = endings
        self._snapshots = snapshots
        self._egress = egress
        self._policies = policies
        self._rows = context.catalog.read.sandboxes

    def get(self, project: str, name: str) -> Sandbox:
        if found := self._rows.first(project=project, name=name):
            return found
        raise NotFoundError(f"There is no sandbox {name!r}. `pinfold ls` lists them.")

    async def look_up(self, project: str, name: str) -> Sandbox:
        """Like `get`, but also find one that is still being created.

        Most creates take a moment, so this waits that long in order to show the outcome.
        """
        arrival = self._context.arrivals.find(project, name)
        if arrival and arrival.sandbox.status == "pending":
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(arrival.is_over.wait(), _CREATE_PATIENCE_S)
            if not arrival.is_over.is_set():
                return arrival.sandbox
        return self.get(project, name)

    def session_of(self, sandbox: Sandbox) -> Session:
        """Return a sandbox's latest session, or for a pending one the session that it will have."""
        if sandbox.status == "pending":
            return draft_session(sandbox, sandbox.session_id, None)
        return self._sessions.get(sandbox.project, sandbox.session_id)

    def by_id(self, sandbox_id: str) -> Sandbox | None:
        return self._rows.first(id=sandbox_id)

    async def page(
        self, project: str, page: PageRequest, *, prefix: str | None, tags: list[tuple[str, str]]
    ) -> Page[Sandbox]:
        """List sandboxes. Those still being created come first, on top of the page's limit."""
        pending = [] if page.cursor else self._context.arrivals.pending(project)
        if not prefix and not tags and page.sort_by in _INDEXED_ORDERS:
            found = self._rows.page(page, project=project)
        else:
            found = await self._context.catalog.scan(
                lambda tables: search_sandboxes(tables, project, page, prefix, tags)
            )
        matching = [
            each
            for each in pending
            if each.name.startswith(prefix or "")
            and set(tags) <= each.config.tags.items()
            and not self.by_id(each.id)
        ]
        return Page(matching + found.items, found.next)

    async def resume(self, project: str, name: str) -> tuple[Sandbox, bool]:
        """Also says whether that took a new session."""
        async with self.settled(project, name) as sandbox:
            if sandbox.status == "running":
                return sandbox, False
            if sandbox.snapshot_id is None:
                raise SandboxStoppedError(
                    f"The sandbox {name!r} has stopped, and was not persistent, so its files are "
                    "gone. Delete it and create another.",
                    code="snapshot_not_found",
                )
            snapshot = self._snapshots.usable(project, sandbox.snapshot_id)
            cwd = self._context.host.images.get(sandbox.image_digest).cwd
            sandbox = dataclasses.replace(sandbox, cwd=cwd)
            try:
                with self._context.arrivals.expecting(sandbox):
                    return await self._booting.boot(sandbox, snapshot, is_new=False), True
            except NotFoundError as error:
                # To a client, a 404 here means that the sandbox is gone.
                advice = "Or change the sandbox's mounts."
                raise ConflictError(f"{error.message} {advice}", code="drive_missing") from None

    async def update(
        self, project: str, name: str, changes: ConfigChanges, *, snapshot_id: str | None
    ) -> Sandbox:
        async with self.settled(project, name) as sandbox:
            config = apply_changes(sandbox.config, changes, self._context.settings)
            require_changeable(sandbox.config, config)
            self._context.previews.require_room(sandbox.id, config.ports)
            base = Base(sandbox.image_name, sandbox.image_digest)
            config = await self._policies.applied(project, config, changes.network, base)
            live = self._sessions.live.get(sandbox.session_id)

            def change(tables: Tables, news: News) -> list[str | None]:
                released: list[str | None] = []
                if live:
                    tables.sessions.update(live.record.id, network=without_secrets(config.network))
                tables.sandboxes.update(sandbox.id, config=config, updated_at=now_ms())
                if config.keep_all or config.keep_last or config.snapshot_expiration_ms == NEVER:
                    keep_history(tables, sandbox)
                if snapshot_id:
                    snapshot = tables.snapshots.first(id=snapshot_id, project=project)
                    if snapshot is None or snapshot.volume is None:
                        raise NotFoundError(
                            f"currentSnapshotId: {snapshot_id!r} does not exist, or was deleted."
                        )
                    require_same_engine(config.engine, snapshot)
                    keep_for_good(tables, snapshot.id)
                    if sandbox.snapshot_id and not (live and config.persistent):
                        keep_for_good(tables, sandbox.snapshot_id)  # No stop will save its files.
                    released = self._snapshots.make_current(tables, news, sandbox, snapshot)
                    tables.sessions.update(sandbox.session_id, rolled_back=True)
                # Whoever lengthens it means above all the snapshot that holds the sandbox's files.
                expiration_ms = changes.fields.get("snapshot_expiration_ms")
                current = tables.snapshots.first(id=snapshot_id or sandbox.snapshot_id)
                if current and expiration_ms is not None and current.expires_before(expiration_ms):
                    tables.snapshots.update(current.id, expiration_ms=expiration_ms)
                return released

            released = await self._context.commit(change)
            self._sessions.reload(sandbox.session_id)
            self._context.previews.expose(sandbox.id, config.ports)
            sandbox = self.get(project, name)
            self._context.events.publish(notices.of_sandbox("sandbox.updated", sandbox))
            if live:
                live.persistent = config.persistent
                if changes.network:
                    await self._egress.apply(live.record.id, sandbox)
            await self._context.reclaimer.release(released)
            return sandbox

    async def delete(
        self, project: str, name: str, *, snapshots: SnapshotsToDelete, keep: bool = False
    ) -> Sandbox:
        """Stop a sandbox and remove it. If it is being created or resumed, that fails.

        With `keep`, the snapshots that it leaves stay until someone deletes them.
        """
        context = self._context
        with context.arrivals.refusing_resumes(project, name):
            if arrival := context.arrivals.find(project, name):
                arrival.cancel()
                await arrival.is_over.wait()
                if arrival.sandbox.status == "pending" and not self.by_id(arrival.sandbox.id):
                    return dataclasses.replace(arrival.sandbox, status="stopped")
            async with context.sandbox_locks.hold(project, name):
                sandbox = self.get(project, name)
                if keep:
                    await context.catalog.write(lambda tables: keep_history(tables, sandbox))
                await self._delete(sandbox, snapshots)
                return dataclasses.replace(sandbox, status="stopped")

    async def delete_if_unchanged(self, sandbox: Sandbox) -> None:
        """Delete a sandbox, unless it has changed since the caller read it."""
        async with self._context.sandbox_locks.hold(sandbox.project, sandbox.name):
            if self.by_id(sandbox.id) == sandbox:
                await self._delete(sandbox, "none")

    async def _delete(self, sandbox: Sandbox, snapshots: SnapshotsToDelete) -> None:
        session = self._sessions.get(sandbox.project, sandbox.session_id)
        if not session.volume:
            await self._endings.delete_stopped(sandbox, snapshots=snapshots)
            return
        ending = Ending(
            _DELETED,
            delete_sandbox=True,
            delete_snapshots=snapshots == "all",
            delete_automatic_snapshots=snapshots == "automatic",
        )
        await self._endings.end(session, ending)

    async def stop(
        self, project: str, session_id: str, reason: Reason = _STOPPED, *, failed: bool = False
    ) -> tuple[Sandbox, Session]:
        async with self._session_lock(project, session_id) as session:
            await self._endings.stop(session, reason, failed=failed)
            return self.get(project, session.sandbox_name), self._sessions.get(project, session_id)

    async def stop_if_overdue(self, project: str, session_id: str, reason: Reason) -> None:
        async with self._session_lock(project, session_id) as session:
            if now_ms() >= session.deadline:
                await self._endings.stop(session, reason)

    async def extend(self, project: str, session_id: str, duration_ms: int) -> Session:
        async with self._session_lock(project, session_id):
            live = self._sessions.running(project, session_id)
            timeout_ms, now = live.record.timeout_ms + duration_ms, now_ms()
            check_timeout("duration", timeout_ms, self._context.settings)
            await self._context.catalog.write(
                lambda t: t.sessions.update(session_id, timeout_ms=timeout_ms, updated_at=now)
            )
            self._sessions.reload(session_id)
            what = f"got {format_duration(duration_ms)} more."
            self._context.events.publish(notices.of_session("session.extended", live.record, what))
            return live.record

    async def snapshot(
        self,
        project: str,
        session_id: str,
        *,
        expiration_ms: int | None,
        stop: bool,
        label: str | None = None,
    ) -> tuple[Snapshot, Session]:
        async with self._session_lock(project, session_id):
            session = self._sessions.running(project, session_id).record
            if stop:
                ending = Ending(_SNAPSHOTTED, "manual", expiration_ms, label=label)
                await self._endings.end(session, ending)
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
        context = self._context
        context.require_room()
        require_storage(context, session.project)
        assert session.volume
        async with context.reclaimer.new_volume() as volume:
            frozen = functools.partial(context.instances[session.id].frozen, flushed=True)
            volumes = context.host.volumes
            await volumes.clone(session.volume, volume, limit_bytes=None, hold_still=frozen)
            size = await volumes.size(volume)
            saved = SavedFiles(volume, size, method, expiration_ms, snapshot_id, label)
            _, evicted = await context.commit(
                lambda tables, news: self._snapshots.record(tables, news, session, saved)
            )
        self._sessions.reload(session.id)
        await context.reclaimer.release(evicted)

    @contextlib.asynccontextmanager
    async def settled(self, project: str, name: str) -> AsyncIterator[Sandbox]:
        """The sandbox, locked, and either running or wholly stopped."""
        async with self._context.sandbox_locks.hold(project, name):
            session = self._sessions.get(project, self.get(project, name).session_id)
            instance = self._context.instances.get(session.id)
            if instance and instance.guest.closed.done():
                await self._endings.stop(
                    session, crashed(instance.guest.closed.result()), failed=True
                )
            else:
                await self._endings.finish(session)
            yield self.get(project, name)

    @contextlib.asynccontextmanager
    async def _session_lock(self, project: str, session_id: str) -> AsyncIterator[Session]:
        name = self._sessions.get(project, session_id).sandbox_name
        async with self._context.sandbox_locks.hold(project, name):
            yield self._sessions.get(project, session_id)


def crashed(how: str) -> Reason:
    return Reason("crashed", f"It crashed: {how}.")
