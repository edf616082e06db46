"""A drive is a named directory with numbered versions, which sandboxes mount.

A version names a sealed volume, which never changes. So a fork or a restore copies nothing: it is
a new name for the same volume.
"""

import contextlib
import dataclasses
from collections.abc import AsyncIterator, Mapping
from dataclasses import dataclass
from typing import Any, Literal

import sqlalchemy as sa

from pinfold.control.capacity.quotas import Quotas
from pinfold.control.catalog import Catalog, Tables, Transaction, schema
from pinfold.control.concurrency import KeyedLocks
from pinfold.control.events import notices
from pinfold.control.settings import Settings
from pinfold.control.storage.reclaim import Reclaimer
from pinfold.host.engines.contract import Instance
from pinfold.host.machine import Host
from pinfold.model.errors import ConflictError, InvalidRequestError, NotFoundError
from pinfold.model.machine.storage import TreeDiff
from pinfold.model.records import (
    DEFAULT_REGION,
    NEVER,
    Drive,
    DriveVersion,
    Mount,
    Page,
    PageRequest,
    new_id,
)
from pinfold.model.units import format_size, now_ms

UPLOADER = "(upload)"
"""What stands for a sandbox's name while an upload holds a drive. No sandbox can have it."""
_NAMES_SHOWN = 5
_IS_BOOTING = ~sa.exists().where(schema.sessions.c.id == schema.mounts.c.session_id)
"""The condition that selects the mounts whose session has yet to be recorded."""


@dataclass(frozen=True, slots=True)
class DriveOptions:
    """Drive options are the settings that a caller can choose. None leaves one as it would be."""

    region: str | None = None
    max_size_bytes: int | None = None
    keep_versions: int | None = None
    idle_expiration_ms: int | None = None


@dataclass(frozen=True, slots=True)
class DriveStatus:
    """A drive's status is the drive with its size, its writer and the number of its readers."""

    drive: Drive
    size_bytes: int
    """The size of the drive's latest version."""
    holder: Mount | None
    readers: int


@dataclass(frozen=True, slots=True)
class Drives:
    """Finds, creates, changes and deletes drives, each under its lock."""

    _settings: Settings
    _catalog: Catalog
    _host: Host
    _reclaimer: Reclaimer
    _quotas: Quotas
    _instances: Mapping[str, Instance]
    _locks: KeyedLocks = dataclasses.field(default_factory=KeyedLocks)

    @contextlib.asynccontextmanager
    async def locked(self, project: str, name_or_id: str) -> AsyncIterator[Drive]:
        """Hold a drive's lock, and yield the drive's record, reread under the lock."""
        async with self._locks.hold(project, self.get(project, name_or_id).name):
            yield self.get(project, name_or_id)

    def pinned(
        self, drive: Drive, number: int | None = None
    ) -> contextlib.AbstractAsyncContextManager[DriveVersion]:
        """Find a version as `version` does, and pin its files during a block."""
        return self._reclaimer.find_and_pin(lambda: self.version(drive, number))

    def get(self, project: str, name_or_id: str) -> Drive:
        rows = self._catalog.read.drives
        found = rows.first(project=project, name=name_or_id)
        if found := found or rows.first(project=project, id=name_or_id):
            return found
        raise NotFoundError(f"There is no drive {name_or_id!r}. `pinfold drive create` makes one.")

    def status(self, drive: Drive) -> DriveStatus:
        head = self._catalog.read.versions.first(drive_id=drive.id, number=drive.head)
        mounts = self._catalog.read.mounts.all(drive_id=drive.id)
        holder = next((mount for mount in mounts if mount.lease), None)
        return DriveStatus(
            drive, head.size_bytes if head else 0, holder, len(mounts) - bool(holder)
        )

    def page(self, project: str, prefix: str | None, page: PageRequest) -> Page[Drive]:
        rows = self._catalog.read.drives
        return rows.page(page, *rows.starting_with("name", prefix), project=project)

    def versions(self, drive: Drive, page: PageRequest) -> Page[DriveVersion]:
        return self._catalog.read.versions.page(page, drive_id=drive.id)

    def version(self, drive: Drive, number: int | None = None) -> DriveVersion:
        """Find a drive's version by its number, or else the latest."""
        if not drive.head:
            raise ConflictError(
                f"Nothing has been committed to the drive {drive.name!r} yet. Mount it read-write "
                "in a sandbox, and stop that.",
                code="drive_not_initialized",
            )
        rows = self._catalog.read.versions
        if found := rows.first(drive_id=drive.id, number=number or drive.head):
            return found
        raise NotFoundError(
            f"version: the drive {drive.name!r} has no version {number}. "
            "`pinfold drive versions` lists those that are kept."
        )

    def require_free(self, drive: Drive) -> None:
        if holder := self._catalog.read.mounts.first(lease=drive.id):
            who = f"the sandbox {holder.sandbox_name!r}"
            raise ConflictError(
                f"The drive {drive.name!r} is held by "
                f"{'an upload' if holder.sandbox_name == UPLOADER else who}. "
                "Stop that, wait for it, or mount the drive read-only.",
                code="drive_attached",
                details={"drive": drive.name, "holder": holder.sandbox_name},
            )

    async def get_or_create(
        self, project: str, name: str, options: DriveOptions
    ) -> tuple[Drive, bool]:
        """Return a drive, and whether it is new. An existing drive is left as it is."""
        async with self._locks.hold(project, name):
            if existing := self._catalog.read.drives.first(project=project, name=name):
                return existing, False
            drive = self.draft(project, name, options)
            return await self._catalog.write(lambda tables: self._insert(tables, drive)), True

    async def update(self, project: str, name: str, options: DriveOptions) -> Drive:
        async with self.locked(project, name) as drive:
            changes = self._checked(options)

            def change(tables: Transaction) -> None:
                tables.notices.append(notices.of_drive("drive.updated", drive))
                tables.drives.update(drive.id, **changes, updated_at=now_ms())
                _trim_versions(tables, drive.id)

            await self._reclaimer.commit(change)
            holder = self._catalog.read.mounts.first(lease=drive.id)
            if holder and options.max_size_bytes and holder.session_id in self._instances:
                await self._host.volumes.set_limit(holder.volume, options.max_size_bytes)
            return self.get(project, drive.id)

    async def delete(
        self, project: str, name: str, *, unless_used_since: int | None = None
    ) -> Drive:
        """Delete a drive, unless a sandbox writes it or would need it to resume.

        Any other sandboxes that read it keep their frozen files until they end.
        """
        async with self.locked(project, name) as drive:
            self.require_free(drive)
            if unless_used_since is not None and drive.last_used_at > unless_used_since:
                raise ConflictError(f"The drive {drive.name!r} has just been used.")

            def remove(tables: Transaction) -> None:
                if names := sandboxes_mounting(tables, drive):
                    raise _still_mounted(drive, names)
                tables.released += {each.volume for each in tables.versions.all(drive_id=drive.id)}
                tables.versions.delete(drive_id=drive.id)
                tables.drives.delete(id=drive.id)
                tables.notices.append(notices.of_drive("drive.deleted", drive))

            await self._reclaimer.commit(remove)
            return drive

    async def fork(self, project: str, source: str, name: str, number: int | None) -> Drive:
        async with self._locks.hold(project, name):
            parent = self.get(project, source)
            async with self.pinned(parent, number) as version:
                self._quotas.require_storage(project)
                options = DriveOptions(parent.region, None, parent.keep_versions)
                drive = dataclasses.replace(
                    self.draft(project, name, options),
                    max_size_bytes=parent.max_size_bytes,
                    parent_id=parent.id,
                    root_id=parent.root_id or parent.id,
                )
                return await self._add(
                    drive, version.volume, version.size_bytes, "fork", parent.name
                )

    async def add_imported(
        self, project: str, name: str, options: DriveOptions, volume: str, size_bytes: int
    ) -> Drive:
        """Add a drive whose first version is a sealed volume that the caller has pinned."""
        async with self._locks.hold(project, name):
            drive = self.draft(project, name, options)
            return await self._add(drive, volume, size_bytes, "import", None)

    async def restore(self, project: str, name: str, number: int) -> Drive:
        """Make an earlier version the latest, as a new one: nothing in between is lost."""
        async with self.locked(project, name) as drive:
            self.require_free(drive)
            # A writer commits without the lock, so it may have added a version until now.
            old = self.version(self.get(project, drive.id), number)

            def add(tables: Transaction) -> None:
                add_version(tables, drive.id, old.volume, old.size_bytes, "restore", str(number))
                tables.notices.append(notices.of_commit(tables.drives.one(id=drive.id), None))

            await self._reclaimer.commit(add)
            return self.get(project, drive.id)

    async def diff(
        self, drive: Drive, old: int | None, new: int | None, *, limit: int
    ) -> tuple[int, int, TreeDiff]:
        """Compare two versions, by default the latest two. Version 0 is the empty drive."""
        async with self.pinned(drive, new) as after:
            old = after.number - 1 if old is None else old
            async with self.pinned(drive, old) if old else contextlib.nullcontext() as before:
                found = await self._host.diff(
                    before.volume if before else None, after.volume, limit
                )
                return old, after.number, found

    def draft(self, project: str, name: str, options: DriveOptions) -> Drive:
        """Build a new drive's unsaved record, or raise. Hold the name's lock to keep it free."""
        settings = self._settings
        if self._catalog.read.drives.first(project=project, name=name):
            raise ConflictError(f"name: there is already a drive {name!r}. Pick another.")
        self._quotas.require_drive(self._catalog.read, project)
        now = now_ms()
        drive = Drive(
            id=new_id("drv"),
            project=project,
            name=name,
            region=DEFAULT_REGION,
            max_size_bytes=min(settings.defaults.drive_size, settings.limits.drive_size),
            keep_versions=settings.retention.drive_versions,
            idle_expiration_ms=NEVER,
            created_at=now,
            updated_at=now,
            last_used_at=now,
        )
        return dataclasses.replace(drive, **self._checked(options))

    async def _add(
        self,
        drive: Drive,
        volume: str,
        size_bytes: int,
        origin: Literal["fork", "import"],
        source: str | None,
    ) -> Drive:
        """Add a draft with a sealed volume as its first version."""

        def insert(tables: Transaction) -> Drive:
            self._insert(tables, drive)
            add_version(tables, drive.id, volume, size_bytes, origin, source)
            return tables.drives.one(id=drive.id)

        return await self._catalog.write(insert)

    def _insert(self, tables: Transaction, drive: Drive) -> Drive:
        # The quota is checked again within the transaction, where no other drive can come between.
        self._quotas.require_drive(tables, drive.project)
        tables.notices.append(notices.of_drive("drive.created", drive))
        return tables.drives.insert(drive)

    def _checked(self, options: DriveOptions) -> dict[str, Any]:
        most = self._settings.limits.drive_size
        if (options.max_size_bytes or 0) > most:
            raise InvalidRequestError(
                f"maxSizeBytes: at most {format_size(most)} (limits.drive_size in config.toml)."
            )
        return {k: v for k, v in dataclasses.asdict(options).items() if v is not None}


def add_version(
    tables: Transaction,
    drive_id: str,
    volume: str,
    size_bytes: int,
    origin: Literal["session", "restore", "fork", "import", "upload"],
    source: str | None,
) -> None:
    """Make a sealed volume a drive's latest version, and delete versions past its limit."""
    number, now = tables.drives.one(id=drive_id).head + 1, now_ms()
    tables.versions.insert(
        DriveVersion(new_id("ver"), drive_id, number, volume, size_bytes, origin, source, now)
    )
    tables.drives.update(drive_id, head=number, updated_at=now, last_used_at=now)
    _trim_versions(tables, drive_id)


def _trim_versions(tables: Transaction, drive_id: str) -> None:
    """Drop the versions past a drive's limit that no sandbox mounts.

    The limit counts distinct volumes. A restore reuses a volume, so it never causes the deletion
    of the only copy of any contents.
    """
    drive, rows = tables.drives.one(id=drive_id), tables.versions
    seen: set[str] = set()
    excess: dict[int, str] = {}
    stored = rows.values("number", "volume", where=rows.c.drive_id == drive_id)
    for place, (number, volume) in enumerate(sorted(stored, reverse=True)):
        if place >= drive.keep_versions and (volume in seen or len(seen) >= drive.keep_versions):
            excess[number] = volume
        seen.add(volume)
    if not excess:
        return
    doomed = excess.keys() - _mounted_versions(tables, drive)
    rows.delete(rows.c.number.in_(doomed), drive_id=drive_id)
    tables.released += (excess[number] for number in doomed)


def _still_mounted(drive: Drive, names: list[str]) -> ConflictError:
    shown = ", ".join(map(repr, names[:_NAMES_SHOWN]))
    if len(names) > _NAMES_SHOWN:
        shown += f" and {len(names) - _NAMES_SHOWN:,} more"
    who, them = ("sandbox", "it") if len(names) == 1 else ("sandboxes", "them")
    return ConflictError(
        f"The {who} {shown} could not resume without the drive {drive.name!r}. Delete {them} "
        "first, or change the mounts. A fork has the same files and no mounts.",
        code="drive_mounted",
        details={"drive": drive.name, "sandboxes": names[:_NAMES_SHOWN]},
    )


def sandboxes_mounting(tables: Tables, drive: Drive) -> list[str]:
    """Name the sandboxes that would mount a drive when they resume, and those now booting."""
    # Booting ones are read first, so that one recorded between the two reads is not missed.
    booting = {mount.sandbox_name for mount in tables.mounts.all(_IS_BOOTING, drive_id=drive.id)}
    return sorted(booting | {name for name, _ in _resumable_mounts(tables, drive)})


def _mounted_versions(tables: Tables, drive: Drive) -> set[int]:
    """Return the numbers of a drive's versions that some sandbox mounts by number."""
    mounts, versions = tables.mounts.c, tables.versions
    being_mounted = sa.exists().where(mounts.volume == versions.c.volume, _IS_BOOTING)
    booting = versions.values("number", where=(versions.c.drive_id == drive.id) & being_mounted)
    named = {number for _, number in _resumable_mounts(tables, drive) if number}
    return named | {number for (number,) in booting}


def _resumable_mounts(tables: Tables, drive: Drive) -> list[tuple[str, int | None]]:
    """List the sandboxes whose next resume would mount a drive, each with its pinned version."""
    mount, sandbox = schema.sandbox_mounts.c, tables.sandboxes.c
    snapshot = tables.snapshots.c
    has_snapshot = sa.exists().where(
        snapshot.id == sandbox.snapshot_id, snapshot.volume.is_not(None)
    )
    will_have_one = sandbox.status.not_in(("stopped", "failed")) & (
        sa.func.json_extract(sandbox.config, "$.persistent") == 1
    )
    query = sa.select(sandbox.name, mount.version).where(
        mount.project == drive.project,
        mount.drive.in_((drive.name, drive.id)),
        sandbox.id == mount.sandbox_id,
        has_snapshot | will_have_one,
    )
    return [(name, number) for name, number in tables.connection.execute(query)]
