"""Quotas bound what each project may run and store."""

import contextlib
from collections import Counter, defaultdict
from collections.abc import AsyncIterator
from typing import NamedTuple

import sqlalchemy as sa

from pinfold.control.capacity.nameless_images import nameless_images
from pinfold.control.catalog import Catalog, Tables, schema
from pinfold.control.concurrency import KeyedLocks
from pinfold.control.settings import Settings
from pinfold.host.images.store import ImageStore
from pinfold.host.storage import Storage
from pinfold.model.errors import CapacityError, InvalidRequestError, StorageFullError
from pinfold.model.machine.execution import Resources
from pinfold.model.units import MIB, format_size

_CODE = "quota_exceeded"
_NOUNS = {
    "sessions": "running sandboxes",
    "vcpus": "vCPUs",
    "memory": "of memory",
    "sandboxes": "sandboxes, running or not",
    "drives": "drives",
    "storage": "of snapshots, drives, images and build cache",
}

_snapshots, _drives, _versions = schema.snapshots.c, schema.drives.c, schema.drive_versions.c
_STORED = sa.select(
    sa.select(sa.func.total(_snapshots.size_bytes))
    .where(_snapshots.project == sa.bindparam("project"), _snapshots.volume > "")
    .scalar_subquery()
    + sa.select(sa.func.total(_versions.size_bytes))
    .where(_drives.project == sa.bindparam("project"))
    .where(_versions.drive_id == _drives.id, _versions.number == _drives.head)
    .scalar_subquery()
    + sa.select(sa.func.total(schema.build_cache.c.size_bytes))
    .where(schema.build_cache.c.project == sa.bindparam("project"))
    .scalar_subquery()
)


class Allowance(NamedTuple):
    """An allowance is a project's use of one quota, with its limit if it has one."""

    used: int
    limit: int | None


class Quotas:
    """Checks projects against their quotas, and reserves for them what is not yet recorded."""

    def __init__(self, settings: Settings, catalog: Catalog, images: ImageStore) -> None:
        self._quotas = settings.quotas
        self._read = catalog.read
        self._images = images
        self._counting = KeyedLocks()
        self._running: dict[str, Counter[str]] = defaultdict(Counter)
        """The resources of each project's sessions, summed from their admission to their end."""
        self._unrecorded: set[tuple[str, str]] = set()

    def claim(self, project: str, resources: Resources) -> None:
        """Reserve a session's share of the project's quotas until `release`, or refuse it."""
        asked, held = _shares(resources), self._running.get(project, Counter())
        for key, amount in asked.items():
            limit, setting = self._quotas.of(project, key)
            if limit is not None and amount > limit:
                raise InvalidRequestError(
                    f"{_rule(project, key, limit)}, and this sandbox alone takes "
                    f"{_shown(key, amount)}. Ask for less, or raise {setting} in config.toml.",
                    code=_CODE,
                    details={"quota": key},
                )
        for key, amount in asked.items():
            limit, _ = self._quotas.of(project, key)
            if limit is not None and held[key] + amount > limit:
                message = self.describe_use(project, key, held[key])
                raise CapacityError(message, code=_CODE, details={"quota": key})
        self.add(project, resources)

    def add(self, project: str, resources: Resources) -> None:
        """Count a session without checking quotas, since one that already runs must be counted."""
        self._running[project].update(_shares(resources))

    def release(self, project: str, resources: Resources) -> None:
        self._running[project].subtract(_shares(resources))
        if not self._running[project]["sessions"]:
            del self._running[project]

    @contextlib.asynccontextmanager
    async def new_sandbox(self, project: str, name: str) -> AsyncIterator[None]:
        """Reserve a place for a sandbox until it is recorded. The caller holds its name's lock."""
        limit, setting = self._quotas.of(project, "sandboxes")
        async with self._counting.hold(project):
            if limit is not None:
                # The query skips starting sandboxes, since one may be recorded at any moment.
                starting = [each for owner, each in self._unrecorded if owner == project]
                rows = self._read.sandboxes
                recorded = rows.count(rows.c.name.not_in(starting), project=project)
                if recorded + len(starting) >= limit:
                    raise _too_many(project, "sandboxes", limit, setting)
            self._unrecorded.add((project, name))
        try:
            yield
        finally:
            self._unrecorded.remove((project, name))

    def require_drive(self, tables: Tables, project: str) -> None:
        """Refuse a drive past the quota. The answer is final only in the transaction adding it."""
        limit, setting = self._quotas.of(project, "drives")
        if limit is not None and tables.drives.count(project=project) >= limit:
            raise _too_many(project, "drives", limit, setting)

    def require_storage(self, project: str) -> None:
        """Refuse work past the storage quota. A stop is never refused: it must save files."""
        limit, setting = self._quotas.of(project, "storage")
        if limit is not None and (stored := self._stored_bytes(self._read, project)) >= limit:
            raise StorageFullError(
                f"{_rule(project, 'storage', limit)}, and has {format_size(stored)}. Delete some "
                f"(`pinfold df` shows their sizes), or raise {setting} in config.toml.",
                details={"quota": "storage"},
            )

    def projects(self) -> list[str]:
        """List the projects that have something, or quotas of their own."""
        read = self._read
        tables = (read.sandboxes, read.drives, read.snapshots, read.images, read.build_cache)
        found = {project for rows in tables for (project,) in rows.values("project") if project}
        return sorted(found | self._running.keys() | self._quotas.projects.keys())

    def of(self, project: str) -> dict[str, Allowance]:
        read = self._read
        used = {
            **self._running.get(project, {}),
            "sandboxes": read.sandboxes.count(project=project),
            "drives": read.drives.count(project=project),
            "storage": self._stored_bytes(read, project),
        }
        return {key: self._allowance(project, key, used.get(key, 0)) for key in _NOUNS}

    def running(self) -> dict[tuple[str, str], Allowance]:
        """Return what sessions hold, by project and quota."""
        return {
            (project, key): self._allowance(project, key, used)
            for project, held in self._running.items()
            for key, used in held.items()
        }

    def stored(self, tables: Tables) -> dict[tuple[str, str], Allowance]:
        """Return what is stored, by project and quota, where one applies. It reads whole tables."""
        found = {}
        for key, rows in (("sandboxes", tables.sandboxes), ("drives", tables.drives)):
            if self._is_set(key):
                counts = sa.select(rows.c.project, sa.func.count()).group_by(rows.c.project)
                for project, count in tables.connection.execute(counts):
                    found[project, key] = self._allowance(project, key, count)
        if self._is_set("storage"):
            holders = (
                tables.sandboxes,
                tables.drives,
                tables.snapshots,
                tables.images,
                tables.build_cache,
            )
            projects = {project for rows in holders for (project,) in rows.values("project")}
            for project in projects:
                if project and self._quotas.of(project, "storage")[0] is not None:
                    used = self._stored_bytes(tables, project)
                    found[project, "storage"] = self._allowance(project, "storage", used)
        return found

    def _is_set(self, key: str) -> bool:
        tables = (self._quotas, *self._quotas.projects.values())
        return any(getattr(each, key) is not None for each in tables)

    def _allowance(self, project: str, key: str, used: int) -> Allowance:
        return Allowance(used, self._quotas.of(project, key)[0])

    def describe_use(self, project: str, key: str, used: int) -> str:
        """Say how much of one of its quotas a project uses, and how to get more room."""
        limit, setting = self._quotas.of(project, key)
        assert limit is not None
        remedy = "Stop a sandbox" if key in ("sessions", "vcpus", "memory") else "Delete some"
        return (
            f"{_rule(project, key, limit)}, and has {_shown(key, used)}. {remedy}, or raise "
            f"{setting} in config.toml."
        )

    def _stored_bytes(self, tables: Tables, project: str) -> int:
        saved = int(tables.connection.execute(_STORED, {"project": project}).scalar_one())
        saved += sum(each.size_bytes for each in nameless_images(tables, self._images, project))
        saved += _kept_by_memories(tables, project)
        images = tables.images.all(project=project)
        return saved + sum(self._images.get(each.digest).size_bytes for each in images)


def _kept_by_memories(tables: Tables, project: str) -> int:
    """Add up the files of read-only mounts that saved processes keep, and no drive has any more."""
    is_ours = sa.exists().where(
        _snapshots.id == schema.memories.c.id, _snapshots.project == project
    )
    sizes = {
        mount.volume: mount.size_bytes
        for (mounts,) in tables.memories.values("mounts", where=is_ours)
        for mount in mounts
        if mount.size_bytes
    }
    return sum(size for volume, size in sizes.items() if not tables.versions.exists(volume=volume))


def require_disk_space(volumes: Storage) -> None:
    """Refuse new work if the server's disk is down to its reserve."""
    if (room := volumes.room()).level != "ok":
        raise StorageFullError(
            f"The server's disk has only {format_size(room.free_bytes)} free, so it takes no "
            "new work. Delete sandboxes, snapshots or drives; `pinfold df` shows their sizes."
        )


def _shares(resources: Resources) -> dict[str, int]:
    return {"sessions": 1, "vcpus": resources.vcpus, "memory": resources.memory_mib * MIB}


def _too_many(project: str, key: str, limit: int, setting: str) -> InvalidRequestError:
    return InvalidRequestError(
        f"{_rule(project, key, limit)}. Delete some, or raise {setting} in config.toml.",
        code=_CODE,
        details={"quota": key},
    )


def _rule(project: str, key: str, limit: int) -> str:
    return f"The project {project!r} has a quota of {_shown(key, limit)} {_NOUNS[key]}"


def _shown(key: str, amount: int) -> str:
    return format_size(amount) if key in ("memory", "storage") else f"{amount:,}"
