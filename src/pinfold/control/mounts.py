"""Drives in sessions: the writer's lease and its commit, and the readers' frozen copies."""

import contextlib
import dataclasses
from collections.abc import AsyncIterator, Mapping
from dataclasses import dataclass

from pinfold.control.catalog import Tables
from pinfold.control.context import Context
from pinfold.control.drives import Drives, add_version
from pinfold.model.errors import ConflictError, NotFoundError
from pinfold.model.records import Drive, Mount, MountRequest, Session, new_id
from pinfold.model.units import now_ms


@dataclass(frozen=True, slots=True)
class Commit:
    """A sealed volume that is about to become a drive's next version."""

    mount: Mount
    volume: str
    size_bytes: int


class Mounts:
    def __init__(self, context: Context, drives: Drives) -> None:
        self._context = context
        self._drives = drives
        self._rows = context.catalog.read.mounts
        self._volumes = context.host.volumes

    def of_session(self, session_id: str) -> list[Mount]:
        return self._rows.all(session_id=session_id)

    def check(self, project: str, requests: Mapping[str, MountRequest], *, resuming: bool) -> None:
        """Refuse early what `acquire` would, before a session is booted for nothing."""
        try:
            for request in requests.values():
                drive = self._drives.get(project, request.drive)
                if request.writable:
                    self._drives.require_free(drive)
                if request.version:
                    self._drives.version(drive, request.version)
        except NotFoundError as error:
            if not resuming:
                raise
            # To a client, a 404 on resuming means that the sandbox is gone.
            advice = "Or change the sandbox's mounts."
            raise ConflictError(f"{error.message} {advice}", code="drive_missing") from None

    async def acquire(self, session: Session, requests: Mapping[str, MountRequest]) -> list[Mount]:
        """After a failure, `abandon` gives back those that were taken."""
        # In one order, so that of two sessions that want the same drives, one gets them all.
        for path, request in sorted(requests.items(), key=lambda item: item[1].drive):
            name = self._drives.get(session.project, request.drive).name
            async with self._context.drive_locks.hold(session.project, name):
                await self._acquire(session, path, request)
        return self.of_session(session.id)

    async def abandon(self, session_id: str) -> None:
        """For a session that never ran a command."""
        if mounts := self.of_session(session_id):
            await self._context.catalog.write(lambda t: t.mounts.delete(session_id=session_id))
            await self._context.reclaimer.release(mount.volume for mount in mounts)

    @contextlib.asynccontextmanager
    async def sealed(self, session: Session) -> AsyncIterator[list[Commit]]:
        """What an ended session leaves to its drives. Pass it to `commit` inside the block."""
        async with contextlib.AsyncExitStack() as stack:
            commits = []
            for mount in self.of_session(session.id):
                if mount.lease and mount.keep_paths != ():
                    spare = await stack.enter_async_context(self._context.reclaimer.new_volume())
                    drive = self._drives.get(session.project, mount.drive_id)
                    async with self._context.drive_locks.hold(drive.project, drive.name):
                        volume = await self._seal(drive, mount, spare)
                    if volume:
                        # An estimate would miss the kept paths, whose data is shared in.
                        size = await self._volumes.size(volume, exact=bool(mount.keep_paths))
                        commits.append(Commit(mount, volume, size))
            yield commits

    def commit(self, tables: Tables, session_id: str, commits: list[Commit]) -> list[str]:
        """Within a transaction: add the versions, free the leases. Returns the volumes let go."""
        released: list[str] = []
        for each in commits:
            drive_id, writer = each.mount.drive_id, each.mount.sandbox_name
            released += add_version(
                tables, drive_id, each.volume, each.size_bytes, "session", writer
            )
        for mount in tables.mounts.all(session_id=session_id):
            tables.drives.update(mount.drive_id, last_used_at=now_ms())
            released.append(mount.volume)
        if released:
            tables.mounts.delete(session_id=session_id)
        return released

    async def _seal(self, drive: Drive, mount: Mount, spare: str) -> str | None:
        """The volume to commit: the writer's own, or `spare` with the paths that it keeps."""
        host = self._context.host
        try:
            await host.seal_volume(mount.volume, "drive")
        except NotFoundError:
            return None  # The machine crashed before anything in a new drive had been synced.
        if not mount.keep_paths:
            return mount.volume
        # Each of the two sources was within the limit, so together they are within twice that.
        await self._start_volume(drive, None, spare, 2 * self._context.settings.limits.drive_size)
        await host.keep_paths(mount.volume, spare, mount.keep_paths)
        await host.seal_volume(spare, "drive")
        return spare

    async def _acquire(self, session: Session, path: str, request: MountRequest) -> None:
        # The holder first: with none, and the lock held, the latest version cannot change.
        drive = self._drives.get(session.project, request.drive)
        holder = self._rows.first(lease=drive.id)
        drive = self._drives.get(session.project, drive.id)
        async with self._context.reclaimer.new_volume() as volume:
            mount = Mount(
                new_id("mnt"), session.id, session.sandbox_name, drive.id, path, volume, None
            )
            if request.writable:
                if holder:
                    self._drives.require_free(drive)
                    drive = self._drives.get(session.project, drive.id)
                await self._start_volume(drive, request.version, volume, drive.max_size_bytes)
                mount = dataclasses.replace(mount, lease=drive.id, keep_paths=request.keep_paths)
            elif holder and holder.keep_paths is None and not request.version:
                await self._copy_under_writer(holder, volume)
            else:
                committed = self._drives.version(drive, request.version).volume
                mount = dataclasses.replace(mount, volume=committed)

            def insert(tables: Tables) -> None:
                tables.mounts.insert(mount)
                tables.drives.update(drive.id, last_used_at=now_ms())

            with self._context.reclaimer.pinned(mount.volume):
                # The session's own record follows, and syncs this one with it.
                await self._context.catalog.write(insert, sync=False)

    async def _start_volume(
        self, drive: Drive, number: int | None, volume: str, limit: int
    ) -> None:
        if not drive.head and not number:
            await self._context.host.create_volume(volume, "drive", limit_bytes=limit)
            return
        source = self._drives.version(drive, number).volume
        with self._context.reclaimer.pinned(source):
            await self._volumes.clone(source, volume, limit_bytes=limit)

    async def _copy_under_writer(self, holder: Mount, volume: str) -> None:
        writer = self._context.instances.get(holder.session_id)
        with self._context.reclaimer.pinned(holder.volume):
            await self._volumes.clone(
                holder.volume,
                volume,
                limit_bytes=None,
                hold_still=writer.frozen if writer else None,
            )
