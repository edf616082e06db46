"""Drives and their versions.

A version names a sealed volume, which never changes. So a fork or a restore copies nothing: it is
a new name for the same volume.
"""

import dataclasses
from dataclasses import dataclass
from typing import Any, Literal

from pinfold.control.capacity.quotas import require_drive, require_storage
from pinfold.control.catalog import Tables
from pinfold.control.context import Context
from pinfold.control.monitoring import notices
from pinfold.control.monitoring.notices import News
from pinfold.control.storage.pinning import pinned_versions, sandboxes_mounting
from pinfold.model.errors import ConflictError, InvalidRequestError, NotFoundError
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
from pinfold.model.storage import TreeDiff
from pinfold.model.units import format_size, now_ms

_NAMES_SHOWN = 5


@dataclass(frozen=True, slots=True)
class DriveOptions:
    """None leaves a setting as it is, or at its default."""

    region: str | None = None
    max_size_bytes: int | None = None
    keep_versions: int | None = None
    idle_expiration_ms: int | None = None


@dataclass(frozen=True, slots=True)
class DriveStatus:
    drive: Drive
    size_bytes: int
    """Of the latest version."""
    holder: Mount | None
    readers: int


class Drives:
    def __init__(self, context: Context) -> None:
        self._context = context
        self._read = context.catalog.read

    def get(self, project: str, name_or_id: str) -> Drive:
        rows = self._read.drives
        found = rows.first(project=project, name=name_or_id)
        if found := found or rows.first(project=project, id=name_or_id):
            return found
        raise NotFoundError(f"There is no drive {name_or_id!r}. `pinfold drive create` makes one.")

    def status(self, drive: Drive) -> DriveStatus:
        head = self._read.versions.first(drive_id=drive.id, number=drive.head)
        mounts = self._read.mounts.all(drive_id=drive.id)
        holder = next((mount for mount in mounts if mount.lease), None)
        return DriveStatus(
            drive, head.size_bytes if head else 0, holder, len(mounts) - bool(holder)
        )

    def page(self, project: str, prefix: str | None, page: PageRequest) -> Page[Drive]:
        rows = self._read.drives
        return rows.page(page, *rows.starting_with("name", prefix), project=project)

    def versions(self, drive: Drive, page: PageRequest) -> Page[DriveVersion]:
        return self._read.versions.page(page, drive_id=drive.id)

    def version(self, drive: Drive, number: int | None = None) -> DriveVersion:
        """The latest, unless a number is given."""
        if not drive.head:
            raise ConflictError(
                f"Nothing has been committed to the drive {drive.name!r} yet. Mount it read-write "
                "in a sandbox, and stop that.",
                code="drive_not_initialized",
            )
        if found := self._read.versions.first(drive_id=drive.id, number=number or drive.head):
            return found
        raise NotFoundError(
            f"version: the drive {drive.name!r} has no version {number}. "
            "`pinfold drive versions` lists those that are kept."
        )

    def require_free(self, drive: Drive) -> None:
        if holder := self._read.mounts.first(lease=drive.id):
            raise ConflictError(
                f"The drive {drive.name!r} is held by the sandbox {holder.sandbox_name!r}. "
                "Stop that, wait for it, or mount the drive read-only.",
                code="drive_attached",
                details={"drive": drive.name, "holder": holder.sandbox_name},
            )

    async def get_or_create(
        self, project: str, name: str, options: DriveOptions
    ) -> tuple[Drive, bool]:
        """Also says whether it is new. An existing drive is left as it is."""
        async with self._context.drive_locks.hold(project, name):
            if existing := self._read.drives.first(project=project, name=name):
                return existing, False
            drive = self.draft(project, name, options)
            return await self._context.commit(lambda t, news: self._insert(t, news, drive)), True

    async def update(self, project: str, name: str, options: DriveOptions) -> Drive:
        async with self._context.drive_locks.hold(project, self.get(project, name).name):
            drive, changes = self.get(project, name), self._checked(options)

            def change(tables: Tables, news: News) -> tuple[str, ...]:
                news.append(notices.of_drive("drive.updated", drive))
                tables.drives.update(drive.id, **changes, updated_at=now_ms())
                return _trim_versions(tables, drive.id)

            await self._context.reclaimer.release(await self._context.commit(change))
            holder = self._read.mounts.first(lease=drive.id)
            if holder and options.max_size_bytes and holder.session_id in self._context.instances:
                await self._context.host.volumes.set_limit(holder.volume, options.max_size_bytes)
            return self.get(project, drive.id)

    async def delete(
        self, project: str, name: str, *, unless_used_since: int | None = None
    ) -> Drive:
        """Delete a drive, unless a sandbox writes it or would need it to resume.

        Other readers keep their frozen files until they end.
        """
        async with self._context.drive_locks.hold(project, self.get(project, name).name):
            drive = self.get(project, name)
            self.require_free(drive)
            if unless_used_since is not None and drive.last_used_at > unless_used_since:
                raise ConflictError(f"The drive {drive.name!r} has just been used.")

            def remove(tables: Tables, news: News) -> set[str]:
                if names := sandboxes_mounting(tables, drive):
                    raise _still_mounted(drive, names)
                volumes = {version.volume for version in tables.versions.all(drive_id=drive.id)}
                tables.versions.delete(drive_id=drive.id)
                tables.drives.delete(id=drive.id)
                news.append(notices.of_drive("drive.deleted", drive))
                return volumes

            await self._context.reclaimer.release(await self._context.commit(remove))
            return drive

    async def fork(self, project: str, source: str, name: str, number: int | None) -> Drive:
        async with self._context.drive_locks.hold(project, name):
            parent = self.get(project, source)
            version = self.version(parent, number)
            require_storage(self._context, project)
            options = DriveOptions(parent.region, None, parent.keep_versions)
            drive = dataclasses.replace(
                self.draft(project, name, options),
                max_size_bytes=parent.max_size_bytes,
                parent_id=parent.id,
                root_id=parent.root_id or parent.id,
            )
            with self._context.reclaimer.pinned(version.volume):
                return await self.add(
                    drive, version.volume, version.size_bytes, "fork", parent.name
                )

    async def restore(self, project: str, name: str, number: int) -> Drive:
        """Make an earlier version the latest, as a new one: nothing in between is lost."""
        async with self._context.drive_locks.hold(project, self.get(project, name).name):
            self.require_free(self.get(project, name))
            drive = self.get(project, name)
            old = self.version(drive, number)
            evicted = await self._context.catalog.write(
                lambda t: add_version(
                    t, drive.id, old.volume, old.size_bytes, "restore", str(number)
                )
            )
            drive = self.get(project, drive.id)
            self._context.events.publish(notices.of_commit(drive, None))
            await self._context.reclaimer.release(evicted)
            return drive

    async def diff(
        self, drive: Drive, old: int | None, new: int | None, *, limit: int
    ) -> tuple[int, int, TreeDiff]:
        """By default the latest version against the one before. Version 0 is the empty drive."""
        after = self.version(drive, new)
        old = after.number - 1 if old is None else old
        before = self.version(drive, old).volume if old else None
        pinned = self._context.reclaimer.pinned
        with pinned(after.volume), pinned(before or after.volume):
            return old, after.number, await self._context.host.diff(before, after.volume, limit)

    def draft(self, project: str, name: str, options: DriveOptions) -> Drive:
        """A drive that is yet to be added. Hold the lock of its name."""
        settings = self._context.settings
        if self._read.drives.first(project=project, name=name):
            raise ConflictError(f"name: there is already a drive {name!r}. Pick another.")
        require_drive(settings, self._read, project)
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

    async def add(
        self,
        drive: Drive,
        volume: str,
        size_bytes: int,
        origin: Literal["fork", "import"],
        source: str | None,
    ) -> Drive:
        """Add a draft with a sealed volume as its first version."""

        def insert(tables: Tables, news: News) -> Drive:
            self._insert(tables, news, drive)
            add_version(tables, drive.id, volume, size_bytes, origin, source)
            return tables.drives.one(id=drive.id)

        return await self._context.commit(insert)

    def _insert(self, tables: Tables, news: News, drive: Drive) -> Drive:
        # Again within the transaction, where no other new drive can come between.
        require_drive(self._context.settings, tables, drive.project)
        news.append(notices.of_drive("drive.created", drive))
        return tables.drives.insert(drive)

    def _checked(self, options: DriveOptions) -> dict[str, Any]:
        most = self._context.settings.limits.drive_size
        if (options.max_size_bytes or 0) > most:
            raise InvalidRequestError(
                f"maxSizeBytes: at most {format_size(most)} (limits.drive_size in config.toml)."
            )
        return {k: v for k, v in dataclasses.asdict(options).items() if v is not None}


def add_version(
    tables: Tables,
    drive_id: str,
    volume: str,
    size_bytes: int,
    origin: Literal["session", "restore", "fork", "import"],
    source: str | None,
) -> tuple[str, ...]:
    """Within a transaction. Returns the volumes of the versions that it pushed out."""
    number, now = tables.drives.one(id=drive_id).head + 1, now_ms()
    tables.versions.insert(
        DriveVersion(new_id("ver"), drive_id, number, volume, size_bytes, origin, source, now)
    )
    tables.drives.update(drive_id, head=number, updated_at=now, last_used_at=now)
    return _trim_versions(tables, drive_id)


def _trim_versions(tables: Tables, drive_id: str) -> tuple[str, ...]:
    """Drop the versions past a drive's limit that no sandbox mounts, and return their volumes.

    The limit counts different contents. A restore names a volume again, so it pushes out nothing
    that would otherwise be lost.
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
        return ()
    doomed = excess.keys() - pinned_versions(tables, drive)
    rows.delete(rows.c.number.in_(doomed), drive_id=drive_id)
    return tuple(excess[number] for number in doomed)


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
