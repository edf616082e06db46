"""A session mounts a drive as its one writer, who holds the lease, or reads a frozen copy."""

import contextlib
import dataclasses
from collections.abc import AsyncIterator, Mapping, Sequence
from dataclasses import dataclass

from pinfold.control.catalog import Catalog, Tables, Transaction
from pinfold.control.events import notices
from pinfold.control.settings import Settings
from pinfold.control.storage.drives import UPLOADER, Drives, add_version
from pinfold.control.storage.reclaim import Reclaimer
from pinfold.host.cancellation import uninterrupted
from pinfold.host.engines.contract import Instance
from pinfold.host.engines.pausing import RestoreError
from pinfold.host.machine import Host
from pinfold.model.errors import NotFoundError, PinfoldError, StorageFullError
from pinfold.model.records import (
    Drive,
    Memory,
    Mount,
    MountRequest,
    Reason,
    SavedMount,
    Session,
    new_id,
)
from pinfold.model.units import MIB, format_size, now_ms

_SLACK = MIB
"""How far a drive may pass its limit, since the drivers let a full one grow to be mounted."""


@dataclass(frozen=True, slots=True)
class Commit:
    """A commit is a sealed volume that is about to become a drive's next version."""

    mount: Mount
    volume: str
    size_bytes: int


@dataclass(frozen=True, slots=True)
class Mounts:
    """Gives a session its own volume of each drive, and commits writable ones when it ends."""

    _settings: Settings
    _catalog: Catalog
    _host: Host
    _reclaimer: Reclaimer
    _drives: Drives
    _instances: Mapping[str, Instance]

    def of_session(self, session_id: str) -> list[Mount]:
        return self._catalog.read.mounts.all(session_id=session_id)

    def check(self, project: str, requests: Mapping[str, MountRequest]) -> None:
        """Refuse early what `acquire` would, before a session is booted for nothing."""
        for request in requests.values():
            drive = self._drives.get(project, request.drive)
            if request.writable:
                self._drives.require_free(drive)
            if request.version:
                self._drives.version(drive, request.version)

    async def acquire(
        self, session: Session, requests: Mapping[str, MountRequest], memory: Memory | None = None
    ) -> list[Mount]:
        """Make a session's mounts. After a failure, `abandon` gives back those that were made.

        With a pinned `memory` they are as its processes had them, or this raises `RestoreError`.
        """
        saved = {each.path: each for each in memory.mounts} if memory else {}
        if memory and saved.keys() != requests.keys():
            raise RestoreError("They had other drives mounted.")
        # Drives are taken in one order, so that one of two competing sessions gets them all.
        for path, request in sorted(requests.items(), key=lambda item: item[1].drive):
            async with self._drives.locked(session.project, request.drive) as drive:
                holder = session.id, session.sandbox_name
                await self._acquire(*holder, drive, path, request, saved.get(path))
        return self.of_session(session.id) if requests else []

    def to_save(self, session_id: str) -> tuple[SavedMount, ...]:
        """Describe a session's mounts for a memory, which keeps each that no version will hold."""
        return tuple(
            SavedMount(
                each.path,
                each.drive_id,
                bool(each.lease),
                each.keep_paths,
                None if each.lease and each.keep_paths is None else each.volume,
            )
            for each in self.of_session(session_id)
        )

    async def measured(self, mounts: tuple[SavedMount, ...]) -> tuple[SavedMount, ...]:
        """Add the sizes of read-only mounts, whose files a memory keeps after their versions go."""

        async def measure(mount: SavedMount) -> SavedMount:
            if mount.writable or not mount.volume:
                return mount
            size = await self._host.volumes.size(mount.volume)
            return dataclasses.replace(mount, size_bytes=size)

        return tuple([await measure(each) for each in mounts])

    async def seal_saved(self, memory: Memory) -> int:
        """Seal the writable volumes that a memory keeps of an ended session. Return their size."""
        volumes = [each.volume for each in memory.mounts if each.volume and each.writable]
        for volume in volumes:
            await self._host.seal_volume(volume, "drive")
        return sum([await self._host.volumes.size(volume) for volume in volumes])

    @contextlib.asynccontextmanager
    async def uploading(self, drive: Drive) -> AsyncIterator[str]:
        """Take a drive's lease for no session, and yield a volume to commit if the block succeeds.

        The mount is one that discards. So readers see none of it, and recovery throws it away.
        """
        holder, request = new_id("upl"), MountRequest(drive.id, writable=True, keep_paths=())
        try:
            async with self._drives.locked(drive.project, drive.id) as drive:
                await self._acquire(holder, UPLOADER, drive, "/", request)
            [mount] = self.of_session(holder)
            yield mount.volume
            await self._commit_upload(drive, mount)
        finally:
            await uninterrupted(self.abandon(holder))

    async def _commit_upload(self, drive: Drive, mount: Mount) -> None:
        await self._host.seal_volume(mount.volume, "drive")
        async with self._drives.locked(drive.project, drive.id) as drive:
            if drive.head and await self._is_latest(drive, mount.volume, None):
                return
            size = await self._size(drive, mount.volume)
            if self._outgrew(drive, size):
                raise StorageFullError(
                    f"The drive {drive.name!r} would pass its limit of "
                    f"{format_size(drive.max_size_bytes)}. Delete files there, or raise the limit."
                )

            def add(tables: Transaction) -> None:
                add_version(tables, drive.id, mount.volume, size, "upload", None)
                committed = tables.drives.one(id=drive.id)
                tables.notices.append(notices.of_commit(committed, None, source="an upload"))

            await self._reclaimer.commit(add)

    async def wait_for_readers(self, session: Session) -> None:
        """Wait for readers to finish copying the drives that this session is about to write.

        A copy that began before the session had an instance could not freeze it.
        """
        for mount in self.of_session(session.id):
            if mount.lease:
                async with self._drives.locked(session.project, mount.drive_id):
                    pass

    async def abandon(self, session_id: str) -> None:
        """Delete the mounts of a session that never ran a command, committing nothing."""
        if mounts := self.of_session(session_id):
            await self._catalog.write(lambda t: t.mounts.delete(session_id=session_id))
            await self._reclaimer.release(mount.volume for mount in mounts)

    @contextlib.asynccontextmanager
    async def sealed(self, session: Session) -> AsyncIterator[tuple[list[Commit], list[Reason]]]:
        """Seal an ended session's drives, and yield the commits and what went wrong with any.

        Pass the commits to `commit` inside the block.
        """
        async with contextlib.AsyncExitStack() as stack:
            outcomes = []
            for mount in self.of_session(session.id):
                if mount.commits:
                    spare = await stack.enter_async_context(self._reclaimer.new_volume())
                    async with self._drives.locked(session.project, mount.drive_id) as drive:
                        outcomes.append(await self._seal(session, drive, mount, spare))
            yield [c for c, _ in outcomes if c], [trouble for _, trouble in outcomes if trouble]

    def commit(self, tables: Transaction, session: Session, commits: list[Commit]) -> None:
        """Add an ended session's drive versions, and free its leases."""
        for each in commits:
            drive_id, writer = each.mount.drive_id, each.mount.sandbox_name
            add_version(tables, drive_id, each.volume, each.size_bytes, "session", writer)
            tables.notices.append(notices.of_commit(tables.drives.one(id=drive_id), session))
        for mount in tables.mounts.all(session_id=session.id):
            tables.drives.update(mount.drive_id, last_used_at=now_ms())
            tables.mounts.delete(id=mount.id)
            tables.released.append(mount.volume)

    async def _seal(
        self, session: Session, drive: Drive, mount: Mount, spare: str
    ) -> tuple[Commit | None, Reason | None]:
        try:
            await self._host.seal_volume(mount.volume, "drive")
        except NotFoundError:
            return None, None  # The machine crashed before anything in a new drive was synced.
        if await self._changed_nothing(session, drive, mount):
            return None, None
        if not mount.keep_paths:
            size = await self._size(drive, mount.volume)
            # An oversized volume is still committed: it is the writer's work, and can be trimmed.
            trouble = past_limit(drive) if self._outgrew(drive, size) else None
            return Commit(mount, mount.volume, size), trouble
        try:
            await self._merge(drive, mount, spare)
            # The writer may have changed only what is not kept of the directories above the paths.
            if drive.head and await self._is_latest(drive, spare, mount.keep_paths):
                return None, None
            # An estimate would miss the kept paths, whose data is shared, not copied.
            size = await self._host.volumes.size(spare, exact=True)
        except PinfoldError as error:
            # A full disk is worth a retry. Other errors would recur for ever, and hold the lease.
            deleting = session.ending and session.ending.delete_sandbox
            if isinstance(error, StorageFullError) and not deleting:
                raise
            return None, _not_committed(drive, error.message)
        if self._outgrew(drive, size):
            return None, _not_committed(drive, "With the kept paths it would be past its limit.")
        return Commit(mount, spare, size), None

    async def _changed_nothing(self, session: Session, drive: Drive, mount: Mount) -> bool:
        """Say whether what a writer would commit is still the drive's latest version.

        A drive's first writer always commits, since readers need a version to mount.
        """
        if not drive.head:
            return False
        latest = self._drives.version(drive).volume
        # After a crash of the machine, the filesystem's own record of changes may be behind.
        crashed = session.ending and session.ending.reason.code == "host_crashed"
        untouched = None if crashed else await self._host.volumes.is_untouched(mount.volume, latest)
        if untouched is None or (mount.keep_paths and not untouched):
            return await self._is_latest(drive, mount.volume, mount.keep_paths)
        return untouched

    async def _is_latest(self, drive: Drive, volume: str, paths: Sequence[str] | None) -> bool:
        """Say whether a sealed volume equals the latest version. If in doubt, it does not."""
        return await self._host.are_identical(self._drives.version(drive).volume, volume, paths)

    async def _merge(self, drive: Drive, mount: Mount, volume: str) -> None:
        """Fill `volume` with the latest version plus the writer's kept paths, and seal it."""
        assert mount.keep_paths
        host = self._host
        await self._start_volume(drive, None, volume, 2 * self._settings.limits.drive_size)
        await host.keep_paths(mount.volume, volume, mount.keep_paths)
        await host.seal_volume(volume, "drive")

    async def _size(self, drive: Drive, volume: str) -> int:
        """Estimate a volume's size, and measure it exactly only if it seems past the limit."""
        size = await self._host.volumes.size(volume)
        if self._outgrew(drive, size):
            return await self._host.volumes.size(volume, exact=True)
        return size

    def _outgrew(self, drive: Drive, size: int) -> bool:
        return size > max(drive.max_size_bytes, self._drives.status(drive).size_bytes) + _SLACK

    async def _acquire(
        self,
        session_id: str,
        sandbox_name: str,
        drive: Drive,
        path: str,
        request: MountRequest,
        saved: SavedMount | None = None,
    ) -> None:
        """Make and record one mount. The caller holds the drive's lock."""
        async with (
            self._reclaimer.find_and_pin(
                lambda: self._catalog.read.mounts.first(lease=drive.id)
            ) as holder,
            self._reclaimer.new_volume() as volume,
            contextlib.AsyncExitStack() as pins,
        ):
            if holder and request.writable:
                self._drives.require_free(drive)
            # A writer commits without the lock. With none left, the latest version cannot change.
            drive = self._drives.get(drive.project, drive.id)
            mount = Mount(new_id("mnt"), session_id, sandbox_name, drive.id, path, volume, None)
            if saved:
                self._require_as_saved(drive, request, saved)
            if request.writable:
                limit = drive.max_size_bytes
                if saved and saved.volume:
                    await self._host.volumes.clone(saved.volume, volume, limit_bytes=limit)
                else:
                    await self._start_volume(drive, request.version, volume, limit)
                mount = dataclasses.replace(mount, lease=drive.id, keep_paths=request.keep_paths)
            elif saved and saved.volume:
                mount = dataclasses.replace(mount, volume=saved.volume)
            elif holder and holder.keep_paths is None and not request.version:
                writer = self._instances.get(holder.session_id)
                frozen = writer.frozen if writer else None
                await self._host.volumes.clone(
                    holder.volume, volume, limit_bytes=None, hold_still=frozen
                )
            else:
                version = await pins.enter_async_context(
                    self._drives.pinned(drive, request.version)
                )
                mount = dataclasses.replace(mount, volume=version.volume)

            def insert(tables: Tables) -> None:
                tables.mounts.insert(mount)
                tables.drives.update(drive.id, last_used_at=now_ms())

            # The session's synced write follows, and makes this write durable too.
            await self._catalog.write(insert, sync=False)

    def _require_as_saved(self, drive: Drive, request: MountRequest, saved: SavedMount) -> None:
        asked = drive.id, request.writable, request.keep_paths if request.writable else None
        if asked != (saved.drive_id, saved.writable, saved.keep_paths):
            raise RestoreError(f"They had another drive, or another mode, at {saved.path}.")
        if request.commits and drive.head != saved.head:
            raise RestoreError(f"The drive {drive.name!r}, which they write, has changed since.")
        if request.version and (request.commits or not request.writable):
            seen = saved.volume or self._drives.version(drive).volume
            if self._drives.version(drive, request.version).volume != seen:
                raise RestoreError(f"They had another version of the drive {drive.name!r}.")

    async def _start_volume(
        self, drive: Drive, number: int | None, volume: str, limit: int
    ) -> None:
        if not drive.head and not number:
            await self._host.create_volume(volume, "drive", limit_bytes=limit)
            return
        async with self._drives.pinned(drive, number) as source:
            await self._host.volumes.clone(source.volume, volume, limit_bytes=limit)


def past_limit(drive: Drive) -> Reason:
    return Reason(
        "drive_limit",
        f"The drive {drive.name!r} grew past its limit of {format_size(drive.max_size_bytes)}. "
        "Delete files there, or raise the limit.",
    )


def _not_committed(drive: Drive, why: str) -> Reason:
    return Reason("drive_not_committed", f"Nothing was committed to {drive.name!r}. {why}")
