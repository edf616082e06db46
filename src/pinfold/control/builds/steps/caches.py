"""A cache mount is a drive of the project, so it has a drive's limits, expiry and commands.

Each step works on its own copy of the latest version, and commits that when it ends. So no build
ever sees another's half-written files.
"""

import contextlib
import hashlib
import re
from collections.abc import AsyncIterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from pinfold.control.builds.dockerfile.steps import CacheMount, FromImage, FromStage, Scratch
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
_PLAIN_WRITER = "build"
_NEARLY_FULL = 0.9
"""A cache that fills this share of its limit starts afresh, or it would fail every later build."""


class LentCache(NamedTuple):
    """This is one step's copy of a cache."""

    volume: str
    is_new: bool


def drive_name(mount: CacheMount) -> str:
    """Name a cache's drive. As in Docker, another owner or mode makes another cache."""
    source = None if isinstance(mount.origin, Scratch) else mount.source
    key = repr((mount.id, mount.uid, mount.gid, mount.mode, source)).encode()
    readable = "-".join(re.findall("[a-z0-9]+", mount.id.lower()))[-24:].strip("-") or "id"
    return f"{PREFIX}{readable}-{hashlib.sha256(key).hexdigest()[:16]}"


def _writer(job: Job, mount: CacheMount) -> str:
    """Say who writes a version, and what its `from` held, since other files need a new cache."""
    if not isinstance(mount.origin, FromStage | FromImage):
        return _PLAIN_WRITER
    layer = job.layer_of(mount.origin)
    return f"build from {layer.volume or layer.image.digest}"


@dataclass(frozen=True, slots=True)
class Caches:
    """Lends a project's caches to its steps."""

    _host: Host
    _reclaimer: Reclaimer
    _drives: Drives
    _turns: KeyedLocks = field(default_factory=KeyedLocks)

    @contextlib.asynccontextmanager
    async def lent(self, job: Job, mounts: Sequence[CacheMount]) -> AsyncIterator[LentCache]:
        """Lend a copy of the cache that `mounts` share. Its sandbox must end within the block.

        What a failed command downloaded is kept too. Take several caches in the order of their
        names, so that no two steps wait for each other.
        """
        name, writer = drive_name(mounts[0]), _writer(job, mounts[0])
        locked = any(each.sharing == "locked" for each in mounts)
        writable = any(each.writable for each in mounts)
        turn = self._turns.hold(job.project, name) if locked else contextlib.nullcontext()
        async with turn, self._reclaimer.new_volume() as volume:
            drive, _ = await self._drives.get_or_create(job.project, name, _OPTIONS)
            source = await self._copy(job, drive, volume, writer)
            try:
                yield LentCache(volume, is_new=source is None)
            except StepFailedError as error:
                if writable and error.exit_code is not None:
                    await self._commit(job, drive, volume, writer)
                raise
            if writable:
                await self._commit(job, drive, volume, writer)

    async def _copy(self, job: Job, drive: Drive, volume: str, writer: str) -> str | None:
        """Make `volume`, and return the volume that it is a copy of, if any."""
        async with self._drives.locked(job.project, drive.id) as drive:
            limit = min(drive.max_size_bytes, job.config.resources.disk_bytes)
            is_fresh = job.fresh_caches and drive.name not in job.used_caches
            if drive.head and not is_fresh:
                async with self._drives.pinned(drive) as latest:
                    is_stale = writer != _PLAIN_WRITER and latest.source != writer
                    if not is_stale and latest.size_bytes <= limit * _NEARLY_FULL:
                        await self._host.volumes.clone(latest.volume, volume, limit_bytes=limit)
                        return latest.volume
            await self._host.create_volume(volume, "drive", limit_bytes=limit)
            return None

    async def _commit(self, job: Job, drive: Drive, volume: str, writer: str) -> None:
        await self._host.seal_volume(volume, "drive")
        size = await self._host.volumes.size(volume)
        # A user may have deleted the drive meanwhile, or have it mounted to write.
        with contextlib.suppress(NotFoundError, ConflictError):
            async with self._drives.locked(job.project, drive.id):
                self._drives.require_free(drive)
                await self._reclaimer.commit(
                    lambda tables: add_version(tables, drive.id, volume, size, "session", writer)
                )
                job.used_caches.add(drive.name)
