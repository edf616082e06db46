"""A cache mount is a drive of the project, so it has a drive's limits, expiry and commands.

Each step works on its own copy of the latest version, and commits that when it ends. So no build
ever sees another's half-written files.
"""

import contextlib
import hashlib
import re
from collections.abc import AsyncIterator
from dataclasses import dataclass, field
from typing import NamedTuple

from pinfold.control.builds.dockerfile.steps import CacheMount
from pinfold.control.builds.steps.job import Job, StepFailedError
from pinfold.control.concurrency import KeyedLocks
from pinfold.control.storage.drives import DriveOptions, Drives, add_version
from pinfold.control.storage.reclaim import Reclaimer
from pinfold.host.machine import Host
from pinfold.model.errors import ConflictError, NotFoundError
from pinfold.model.records import Drive
from pinfold.model.units import DAY_MS

PREFIX = "build-cache-"
_OPTIONS = DriveOptions(keep_versions=1, idle_expiration_ms=30 * DAY_MS)
_NEARLY_FULL = 0.9
"""A cache that fills this share of its limit starts afresh, or it would fail every later build."""


class LentCache(NamedTuple):
    """This is one step's copy of a cache."""

    volume: str
    is_new: bool


def drive_name(mount: CacheMount) -> str:
    """Name a cache's drive. As in Docker, another owner or mode makes another cache."""
    key = repr((mount.id, mount.uid, mount.gid, mount.mode, mount.source)).encode()
    readable = "-".join(re.findall("[a-z0-9]+", mount.id.lower()))[-24:].strip("-") or "id"
    return f"{PREFIX}{readable}-{hashlib.sha256(key).hexdigest()[:16]}"


@dataclass(frozen=True, slots=True)
class Caches:
    """Lends a project's caches to its steps."""

    _host: Host
    _reclaimer: Reclaimer
    _drives: Drives
    _turns: KeyedLocks = field(default_factory=KeyedLocks)

    @contextlib.asynccontextmanager
    async def lent(
        self, job: Job, name: str, *, locked: bool, writable: bool
    ) -> AsyncIterator[LentCache]:
        """Lend a copy of a cache. Its sandbox must be gone by the end of the block.

        What a failed command downloaded is kept too. Take several caches in the order of their
        names, so that no two steps wait for each other.
        """
        turn = self._turns.hold(job.project, name) if locked else contextlib.nullcontext()
        async with turn, self._reclaimer.new_volume() as volume:
            drive, _ = await self._drives.get_or_create(job.project, name, _OPTIONS)
            is_fresh = job.fresh_caches and name not in job.used_caches
            source = await self._copy(job, drive, volume, is_fresh=is_fresh)
            try:
                yield LentCache(volume, is_new=source is None)
            except StepFailedError as error:
                if writable and error.exit_code is not None:
                    await self._commit(job, drive, volume)
                raise
            if writable:
                await self._commit(job, drive, volume)

    async def _copy(self, job: Job, drive: Drive, volume: str, *, is_fresh: bool) -> str | None:
        """Make `volume`, and return the volume that it is a copy of, if any."""
        async with self._drives.locked(job.project, drive.id) as drive:
            limit = min(drive.max_size_bytes, job.config.resources.disk_bytes)
            size = self._drives.status(drive).size_bytes
            if is_fresh or not drive.head or size > limit * _NEARLY_FULL:
                await self._host.create_volume(volume, "drive", limit_bytes=limit)
                return None
            async with self._drives.pinned(drive) as latest:
                await self._host.volumes.clone(latest.volume, volume, limit_bytes=limit)
                return latest.volume

    async def _commit(self, job: Job, drive: Drive, volume: str) -> None:
        await self._host.seal_volume(volume, "drive")
        size = await self._host.volumes.size(volume)
        # A user may have deleted the drive meanwhile, or have it mounted to write.
        with contextlib.suppress(NotFoundError, ConflictError):
            async with self._drives.locked(job.project, drive.id):
                self._drives.require_free(drive)
                await self._reclaimer.commit(
                    lambda tables: add_version(tables, drive.id, volume, size, "session", "build")
                )
                job.used_caches.add(drive.name)
